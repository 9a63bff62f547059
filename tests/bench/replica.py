"""A lake fed from one `Orders`, which can go back to a saved moment and take the same stream again."""

import os
import shutil
from pathlib import Path

from bench.measure import Run, timed
from bench.workload import Orders
from harness.commit_log import CommitLog
from harness.service import Waldelta
from harness.system import eventually


class Replica:
    """Making one runs the first copy."""

    def __init__(self, orders: Orders, home: Path, **table_options: object) -> None:
        self.orders = orders
        self.name = home.name
        self.wd = Waldelta(orders.db, home)
        self.wd.config["name"] = self.name
        self.wd.config["batch"] = {}
        self.wd.config["defaults"] = table_options
        self.location = self.wd.location("orders")
        self.log = CommitLog(self.location.uri)
        self.first_copy = self.timed("run", "--once")
        self.copied_files = self.data_files()
        self.check()

    def timed(self, *args: str) -> Run:
        self._wait_until_free(self.name)
        return timed(self.wd.command(*args), self.wd.environment)

    def check(self) -> None:
        self.orders.check(self.location)

    def data_files(self) -> dict[str, os.stat_result]:
        """Those of the current version."""
        return {file: os.stat(file) for file in self.location.open().file_uris()}

    def rewritten_files(self) -> int:
        """How many of the first copy's files have left the table or were written to."""
        now = {file: stat.st_mtime_ns for file, stat in self.data_files().items()}
        return sum(now.get(file) != stat.st_mtime_ns for file, stat in self.copied_files.items())

    def save(self) -> None:
        self._wait_until_free(self.name)
        self.orders.db.sql("SELECT pg_copy_logical_replication_slot(%s, 'saved')", [self.name])
        self._copy_folders(self.wd.home, self.wd.home / "saved")

    def saved_slot(self, name: str) -> None:
        """Puts the slot `name` where ours was at `save`."""
        self.drop_slot(name)
        self.orders.db.sql("SELECT pg_copy_logical_replication_slot('saved', %s)", [name])

    def rewind(self) -> None:
        self.saved_slot(self.name)
        self._copy_folders(self.wd.home / "saved", self.wd.home)

    def forget_saved(self) -> None:
        self.drop_slot("saved")
        shutil.rmtree(self.wd.home / "saved")

    def drop_slot(self, name: str) -> None:
        self._wait_until_free(name)
        self.orders.db.sql(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s",
            [name],
        )

    def discard(self) -> None:
        self.drop_slot(self.name)
        self.orders.db.sql(f"DROP PUBLICATION IF EXISTS {self.name}, {self.name}_inserts")
        shutil.rmtree(self.wd.home)

    def _wait_until_free(self, slot: str) -> None:
        active = "SELECT active FROM pg_replication_slots WHERE slot_name = %s"
        eventually(f"the slot {slot} is free", lambda: not self.orders.db.value(active, [slot]))

    @staticmethod
    def _copy_folders(source: Path, destination: Path) -> None:
        """Files in a lake never change, so links stand in for copies of them."""
        for folder in ("lake", "cache"):
            shutil.rmtree(destination / folder, ignore_errors=True)
        shutil.copytree(source / "lake", destination / "lake", copy_function=os.link)
        shutil.copytree(source / "cache", destination / "cache")
