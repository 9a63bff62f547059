import contextlib
import itertools

import psycopg
import pytest

from harness.postgres import Cluster
from harness.service import Waldelta
from harness.system import eventually

numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the long tail of the suite")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        tail = {item for item in items if is_in_long_tail(item)}
        config.hook.pytest_deselected(items=list(tail))
        items[:] = [item for item in items if item not in tail]


def is_in_long_tail(item):
    """A long test is, but for the first of its cases if it has several."""
    is_first_case = hasattr(item, "callspec") and not any(item.callspec.indices.values())
    return item.get_closest_marker("long") is not None and not is_first_case


@pytest.fixture(scope="session")
def cluster():
    """Shared by the tests of one worker. A test that reconfigures or stops a server takes `new_cluster`."""
    shared = Cluster()
    try:
        yield shared.init().start()
    finally:
        shared.destroy()


@pytest.fixture
def new_cluster():
    made = []

    def make(settings=None, *, start=True, **options):
        made.append(Cluster(settings, **options))
        return made[-1].init().start() if start else made[-1]

    yield make
    for one in made:
        one.destroy()


@pytest.fixture
def db(cluster):
    database = cluster.create_database(f"db{next(numbers)}")
    yield database
    database.close()
    admin = cluster.database()

    def slots_are_gone():
        admin.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE active")
        # A temporary slot can vanish or be taken between the look and the drop.
        with contextlib.suppress(psycopg.errors.UndefinedObject, psycopg.errors.ObjectInUse):
            admin.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active")
        return not admin.value("SELECT count(*) FROM pg_replication_slots")

    eventually("the slots are dropped", slots_are_gone)
    admin.sql(f"DROP DATABASE {database.name} WITH (FORCE)")
    admin.close()


@pytest.fixture
def new_waldelta(tmp_path):
    made = []

    def make(database):
        made.append(Waldelta(database, tmp_path / str(len(made))))
        return made[-1]

    yield make
    for one in made:
        for process in one.processes:
            print(f"--- {process.log_file}\n{process.log()[-6000:]}")
        one.close()


@pytest.fixture
def wd(db, new_waldelta):
    service = new_waldelta(db)
    yield service
    service.close()
