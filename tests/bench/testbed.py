"""What the scenarios share: one server, and tables and first copies that are made on first need."""

import itertools
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from bench.measure import Run, timed
from bench.replica import Replica
from bench.workload import Orders
from harness.postgres import Cluster
from harness.system import clean_environment

SETTINGS = {
    "fsync": "on",
    "shared_buffers": "2GB",
    "maintenance_work_mem": "512MB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "autovacuum": "off",
    "wal_init_zero": "off",
}


class Testbed:
    def __init__(self, rows: int, changes: int, runs: int, cleanup: ExitStack) -> None:
        self.rows, self.changes, self.runs = rows, changes, runs
        self.home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="waldelta-bench-")))
        self.cluster = Cluster(SETTINGS)
        cleanup.callback(self.cluster.destroy)
        self.cluster.init().start()
        self.first_copies: list[Run] = []
        self._cleanup = cleanup
        self._numbers = itertools.count()
        self._replica: Replica | None = None

    def new_orders(self, rows: int) -> Orders:
        db = self.cluster.create_database(f"shop{next(self._numbers)}")
        self._cleanup.callback(db.close)
        return Orders(db, rows)

    def new_replica(self, orders: Orders, **table_options: object) -> Replica:
        replica = Replica(orders, self.home / f"bench{next(self._numbers)}", **table_options)
        self._cleanup.callback(replica.wd.close)
        return replica

    @cached_property
    def orders(self) -> Orders:
        return self.new_orders(self.rows)

    def copy_anew(self) -> Replica:
        """Replaces the replica of `orders` by a first copy, and adds its time to `first_copies`."""
        if self._replica:
            self._replica.discard()
        self._replica = self.new_replica(self.orders)
        self.first_copies.append(self._replica.first_copy)
        return self._replica

    @property
    def replica(self) -> Replica:
        return self._replica or self.copy_anew()

    @cached_property
    def small_replica(self) -> Replica:
        """Of another table, with a tenth of the rows."""
        return self.new_replica(self.new_orders(self.rows // 10))

    def client(self, program: str, *args: str) -> float:
        """Times one of Postgres's programs on the database of `orders`."""
        command = [self.cluster.bin / program, "--dbname", self.orders.db.url(), *args]
        return timed(command, clean_environment()).seconds
