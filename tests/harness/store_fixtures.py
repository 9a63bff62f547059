"""A pytest plugin: object stores that the tests of one worker share, and a proxy before the lake."""

from collections.abc import Iterator

import pytest

from harness.proxies import HttpProxy
from harness.service import Waldelta
from harness.stores import Azurite, Minio, Store


def serving(store: Store) -> Iterator[Store]:
    try:
        yield store.start()
    finally:
        store.destroy()


@pytest.fixture(scope="session")
def minio() -> Iterator[Store]:
    yield from serving(Minio())


@pytest.fixture(scope="session")
def azurite() -> Iterator[Store]:
    yield from serving(Azurite())


@pytest.fixture
def proxy(wd: Waldelta, minio: Minio) -> Iterator[HttpProxy]:
    """Moves the lake of `wd` to MinIO, behind this proxy."""
    with HttpProxy(minio.port) as front:
        minio.attach(wd, front.port)
        yield front
