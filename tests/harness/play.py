"""Plays a generator's steps against the service, with the mode and layout that the seed picks."""

import os
import re
import shutil
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from harness import audit, modes, oracle, shortcuts
from harness.generator import Generator, Restart, Step, Table
from harness.merging import assert_merged
from harness.scenarios import assert_all_equal, assert_nothing_was_mended, has_recorded_pages
from harness.service import Waldelta
from harness.targets import Replica

# Seeds take both lists in turn, as the options of all their tables. Any 42 in a row cover every pair.
LAYOUTS: list[dict[str, Any]] = [
    {},
    {"change_feed": True, "cluster_by": ["id"]},
    {"partition_by": ["part"]},
    {"deletion_vectors": False, "partition_by": ["part"], "cluster_by": ["tag", "id"], "change_feed": True},
    {},
    {"change_feed": True, "partition_by": ["part"], "cluster_by": ["id"]},
    {"deletion_vectors": False},
]
MODES: list[dict[str, Any]] = [{"sync_columns": True}, {}, *modes.RETAINING.values()]

TENANTS: dict[str, Any] = {"name": "tenant_*.merged", "target": "all/merged", "merge": True}
# The columns that no migration touches, and so can be compared with what they were.
STABLE = ["id", "part"]


class Judge:
    """Compares the lake with the source after each round, and checks that the past stays as it was."""

    def __init__(self, wd: Waldelta) -> None:
        self.wd = wd
        self.options = wd.config["defaults"]
        self.kind = modes.kind(self.options)
        self.replicas: dict[str, Replica] = {}
        self.past: list[tuple[str, datetime, modes.Rows]] = []

    def check(self, tables: list[Table]) -> None:
        wd = self.wd
        tenants = [(table.name.partition(".")[0], "merged") for table in tables if "." in table.name]
        tables = [table for table in tables if "." not in table.name]
        if self.kind == "mirror" and not self.options.get("sync_columns"):
            assert_all_equal(wd, [table.name for table in tables])
        else:
            wd.sync()
            for table in tables:
                self.check_implied_rows(table)
        if self.kind in ("history", "changelog"):
            self.check_the_past(tables)
        if tenants:
            assert_merged(wd, TENANTS["target"], tenants, self.options)
        targets = [table.name for table in tables] + [TENANTS["target"] for _ in tenants[:1]]
        for target in targets if self.options.get("change_feed") else []:
            self.replicas.setdefault(target, Replica(wd.location(target))).assert_is_the_table()

    def check_implied_rows(self, table: Table) -> None:
        if self.kind == "append":
            wanted = oracle.source_rows(self.wd.db, ("audit", table.name), STABLE, audit.inserted(table.name))
        else:
            wanted = oracle.source_rows(self.wd.db, ("public", table.name))
        for reader in oracle.READERS:
            stored = modes.Stored(self.wd.location(table.name), self.options, reader)
            found = stored.implied(wanted[0], ["id"] if table.keyed else [])
            oracle.assert_same(f"{table.name} in {reader}", found, wanted)

    def check_the_past(self, tables: list[Table]) -> None:
        """By `id` alone, since a changelog's deletes may lack the other columns."""
        for name, moment, rows in self.past:
            found = modes.Stored(self.wd.location(name), self.options).implied(["id"], [], moment)
            oracle.assert_same(f"{name} as of {moment}", found, rows)
        now = self.wd.db.value("SELECT clock_timestamp()")
        self.past += [
            (t.name, now, oracle.source_rows(self.wd.db, ("public", t.name), ["id"])) for t in tables
        ]


def wait_briefly(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def restart(wd: Waldelta, how: Restart) -> None:
    process = wd.processes[-1]
    if how is Restart.KILL_AT_WORK:
        seen = len(process.log())
        wait_briefly(lambda: re.search("migrating|its parts|copying", process.log()[seen:]), 0.3)
    elif how is Restart.KILL_COPY:
        wait_briefly(lambda: has_recorded_pages(wd), 6)
    if how is Restart.STOP:
        process.stop()
    else:
        process.kill()
    if how is Restart.LOSE_CACHE:
        shutil.rmtree(wd.cache, ignore_errors=True)
    wd.config.pop("copy", None)
    if how is Restart.COPY_SLOWLY:
        wd.once()
        # A copy would hide what went wrong before it.
        wd.run("verify")
        wd.run("resync", "--all")
        wd.config["copy"] = {"max_rate": "8KiB/s", "workers": 2}
    if how is not Restart.STAY_DOWN:
        wd.start()


def play(wd: Waldelta, seed: int, rounds: int = 4, kind: type[Generator] = Generator) -> None:
    """Runs a seed, and compares every table after each round. `steps.sql` in `wd.home` has what was done.

    Three seeds of five force the stream's shortcuts on, and with `SHORTCUTS=1` all do.
    """
    options = wd.config["defaults"] = LAYOUTS[seed % len(LAYOUTS)] | MODES[seed % len(MODES)]
    appends = modes.kind(options) == "append"
    generator, judge = kind(seed, streamed_only=appends), Judge(wd)
    wd.config["batch"] = {
        "interval": generator.random.choice(["20ms", "100ms", "1s"]),
        "memory": generator.random.choice(["1MiB", "64MiB"]),
    }
    wd.config["exclude"] = ["audit.*"]
    if seed % 5 < 3 or os.environ.get("SHORTCUTS"):
        shortcuts.force(wd.db, streams_all=seed % 5 % 2 == 0)

    def record(line: str) -> None:
        with (wd.home / "steps.sql").open("a") as script:
            script.write(f"{line}\n")

    def take(step: Step) -> None:
        if isinstance(step, str):
            record(f"{step};")
            wd.db.sql(step)
        elif wd.processes[-1].running:
            record(f"-- {step.value}")
            restart(wd, step)

    record(f"-- table options: {options}")
    for statement in generator.setup():
        take(statement)
    if any("." in table.name for table in generator.tables):
        wd.config["tables"] = [TENANTS, {"name": "public.*"}]
    for table in generator.tables if appends else []:
        audit.watch(wd.db, table.name, STABLE)
    wd.start()
    if appends:
        wd.sync()
    for number in range(rounds):
        record(f"-- seed {seed}, round {number}")
        for step in generator.round():
            take(step)
        if not wd.processes[-1].running:
            assert wd.processes[-1].popen.returncode == -9, f"it exited:\n{wd.processes[-1].log()}"
            wd.start()
        if options and number % 2:
            record("-- maintain")
            wd.run("maintain")
        judge.check(generator.tables)
    assert_nothing_was_mended(wd)
    # To `verify`, a key that an update has changed is missing from an `append` table.
    if not appends:
        wd.run("verify")
