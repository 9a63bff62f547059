"""A lake with its slot, which can go back to a saved moment and take the same stream again."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import polars

from bench.measure import Run, timed
from bench.workload import Orders
from harness.commit_log import CommitLog
from harness.service import Waldelta
from harness.system import eventually


class Pipeline:
    """Making one runs the first copy. `check` compares the lake with the source."""

    def __init__(self, wd: Waldelta, check: Callable[[], None]) -> None:
        self.wd, self.db, self.check = wd, wd.db, check
        self.name: str = wd.config["name"]
        self.saved = f"{self.name}_saved"
        self.first_copy = self.timed("run", "--once")

    def timed(self, *args: str) -> Run:
        self._wait_until_free(self.name)
        self.wd.config["source"]["url"] = self.db.url()
        return timed(self.wd.command(*args), self.wd.environment)

    def publications(self) -> list[str]:
        query = "SELECT pubname FROM pg_publication WHERE pubname IN (%s, %s)"
        return [name for (name,) in self.db.sql(query, [self.name, f"{self.name}_inserts"])]

    def settle(self) -> None:
        """Catches up, until the next run will not have to read older WAL again.

        Decoding starts at the slot's `restart_lsn`, which trails its position by some checkpoints.
        """
        now = self.db.value("SELECT pg_current_wal_lsn()::text")
        moved = "SELECT restart_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"

        def settled() -> bool:
            self.db.sql("CHECKPOINT")
            self.timed("run", "--once")
            self._wait_until_free(self.name)
            return bool(self.db.value(moved, [now, self.name]))

        eventually(f"the slot {self.name} lets go of old WAL", settled, timeout=300)

    def save(self) -> None:
        self.copy_slot(self.name, self.saved)
        self._copy_folders(self.wd.home, self.wd.home / "saved")

    def rewind(self) -> None:
        self.copy_slot(self.saved, self.name)
        self._copy_folders(self.wd.home / "saved", self.wd.home)

    def copy_slot(self, source: str, destination: str) -> None:
        self._wait_until_free(source)
        self.drop_slot(destination)
        self.db.sql("SELECT pg_copy_logical_replication_slot(%s, %s)", [source, destination])

    def drop_slot(self, name: str) -> None:
        self._wait_until_free(name)
        self.db.sql(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s",
            [name],
        )

    def discard(self) -> None:
        """It may be called again."""
        self.wd.close()
        self.wd.processes.clear()
        self.drop_slot(self.name)
        self.drop_slot(self.saved)
        self.db.sql(f"DROP PUBLICATION IF EXISTS {self.name}, {self.name}_inserts")
        shutil.rmtree(self.wd.home, ignore_errors=True)

    def _wait_until_free(self, slot: str) -> None:
        active = "SELECT active FROM pg_replication_slots WHERE slot_name = %s"
        eventually(f"the slot {slot} is free", lambda: not self.db.value(active, [slot]))

    @staticmethod
    def _copy_folders(source: Path, destination: Path) -> None:
        """Files in a lake never change, so links stand in for copies of them."""
        for folder in ("lake", "cache"):
            shutil.rmtree(destination / folder, ignore_errors=True)
        shutil.copytree(source / "lake", destination / "lake", copy_function=os.link)
        if (source / "cache").exists():  # a mode without an index has none
            shutil.copytree(source / "cache", destination / "cache")


class Replica(Pipeline):
    """The pipeline of one table of orders."""

    def __init__(self, wd: Waldelta, orders: Orders) -> None:
        self.orders = orders
        self.location = wd.location(orders.name)
        self.log = CommitLog(self.location.uri)
        super().__init__(wd, self._check)

    def _check(self) -> None:
        options = self.wd.config["defaults"]
        self.orders.check(self.location, options.get("mode", "mirror"))
        if options.get("change_feed"):
            self._check_feed()

    def _check_feed(self) -> None:
        """What the feed has added since the first copy, less what it has taken away, is the source's gain."""
        if not self.log.latest():
            return
        feed = polars.DataFrame(self.location.open().load_cdf(1, columns=["quantity", "_change_type"]))
        new = polars.col("_change_type").is_in(["insert", "update_postimage"])
        gain = feed.select((polars.when(new).then(1).otherwise(-1) * polars.col("quantity")).sum()).item()
        copied = self.location.query("SELECT sum(quantity) FROM t", version=0)[0][0].as_py()
        if copied + gain != self.db.value(f"SELECT sum(quantity) FROM {self.orders.name}"):
            raise AssertionError(f"the change feed of {self.location.uri} does not lead to the source")

    def data_files(self, version: int | None = None) -> set[Path]:
        return set(map(Path, self.location.open(version).file_uris()))
