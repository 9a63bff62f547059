"""What the scenarios share: one server, and a large table whose copy and backlog are made on first need."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from bench.backlog import Backlog
from bench.measure import Run
from bench.network import Network
from bench.replica import Pipeline, Replica
from bench.workload import PLAIN, Orders, Shape
from harness.postgres import Cluster, Database
from harness.service import Waldelta
from harness.stores import Minio

SETTINGS = {
    "fsync": "on",
    "shared_buffers": "2GB",
    "maintenance_work_mem": "512MB",
    "work_mem": "512MB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "autovacuum": "off",
    "track_commit_timestamp": "off",
    "wal_init_zero": "off",
    "max_replication_slots": "100",
}

P = TypeVar("P", bound=Pipeline)


class Testbed:
    def __init__(self, rows: int, changes: int, runs: int, cleanup: ExitStack, link: str) -> None:
        self.rows, self.changes, self.runs = rows, changes, runs
        self.home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="waldelta-bench-")))
        self.cluster = Cluster(SETTINGS)
        cleanup.callback(self.cluster.destroy)
        self.cluster.init()
        self.network = cleanup.enter_context(Network(self.cluster)) if link == "network" else None
        if not self.network:
            self.cluster.start()
        self.first_copies: list[Run] = []
        self.cleanup = cleanup
        """Runs at the end of the current scenario."""
        self._last_cleanup = cleanup
        self._numbers = itertools.count()
        self._replica: Replica | None = None

    @contextmanager
    def scenario(self) -> Iterator[None]:
        """What is made meanwhile is removed afterwards, but for the large table and its replica."""
        with ExitStack() as self.cleanup:
            yield

    def new_database(self) -> Database:
        db = self.cluster.create_database(f"shop{next(self._numbers)}")
        self._last_cleanup.callback(db.close)
        return db

    def new_orders(self, rows: int, shape: Shape = PLAIN) -> Orders:
        orders = Orders(self.new_database(), rows, shape)
        orders.db.sql("CHECKPOINT")
        return orders

    def new_waldelta(self, db: Database, **table_options: object) -> Waldelta:
        """With default settings."""
        wd = Waldelta(db, self.home / f"bench{next(self._numbers)}")
        wd.config |= {"name": wd.home.name, "batch": {}, "defaults": table_options}
        return wd

    def own(self, pipeline: P) -> P:
        self.cleanup.callback(pipeline.discard)
        return pipeline

    def new_replica(self, orders: Orders, **table_options: object) -> Replica:
        return self.own(Replica(self.new_waldelta(orders.db, **table_options), orders))

    def new_minio(self) -> Minio:
        store = Minio()
        self.cleanup.callback(store.destroy)
        return store.start()

    @cached_property
    def orders(self) -> Orders:
        return self.new_orders(self.rows)

    def copy_anew(self) -> Replica:
        """Replaces the replica of `orders` by a first copy, and adds its time to `first_copies`."""
        if self._replica:
            self._replica.discard()
        self._replica = Replica(self.new_waldelta(self.orders.db), self.orders)
        self.first_copies.append(self._replica.first_copy)
        return self._replica

    @property
    def replica(self) -> Replica:
        return self._replica or self.copy_anew()

    @cached_property
    def backlog(self) -> Backlog:
        """Mixed changes for `replica`. The scenarios that use it must follow each other."""
        return Backlog([self.replica], self.orders.mixtures(self.changes))
