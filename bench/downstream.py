"""Scenarios that time a job which reads the lake."""

import runpy
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bench.measure import Run, timed
from bench.replica import Replica
from bench.report import Figure, memory, ratio, seconds
from bench.running import serving
from bench.testbed import Testbed
from bench.workload import TRANSACTION_SIZE, commit_all
from harness.oracle import Location
from harness.system import ROOT, clean_environment

EXAMPLE = ROOT / "docs/examples/daily_revenue.py"
DAILY_REVENUE = """SELECT (updated_at AT TIME ZONE 'UTC')::date, count(*), sum(amount)
                   FROM orders GROUP BY 1 ORDER BY 1"""


@dataclass
class Refreshes:
    """waldelta's runs, and after each the example's time: as a process, and called in a running Python."""

    runs: list[Run] = field(default_factory=list)
    process: list[float] = field(default_factory=list)
    call: list[float] = field(default_factory=list)

    def add(self, replica: Replica, run: Run, expected: list[Any]) -> None:
        self.runs.append(run)
        by_process, by_call = (Location(str(replica.wd.home / name)) for name in ("revenue", "revenue2"))
        command = [sys.executable, EXAMPLE, replica.location.uri, by_process.uri, "--time=updated_at"]
        self.process.append(timed(command, clean_environment()).seconds)

        refresh = runpy.run_path(str(EXAMPLE))["refresh"]
        started = time.perf_counter()
        refresh(replica.location.uri, by_call.uri, "updated_at")
        self.call.append(time.perf_counter() - started)

        for revenue in (by_process, by_call):
            found = revenue.query("SELECT day, orders, revenue FROM t ORDER BY day").to_pylist()
            if [tuple(row.values()) for row in found] != expected:
                raise AssertionError(f"{revenue.uri} differs from the source")

    def total(self, label: str, job: list[float], bar: str = "") -> Figure:
        return Figure(label, [run.seconds + s for run, s in zip(self.runs, job, strict=True)], "s", bar=bar)


def incremental(bed: Testbed) -> Iterator[Figure]:
    """Mixed changes to 0.5% of the rows, at random keys, get from the source to a table of revenue by day.

    The clock starts after the last of them is committed. Either waldelta is then started, or it has been
    running and is waited for. Its interval is so long that it has received the changes and written none.

    The baseline is waldelta's own first copy, with no change feed, and a sum of all of it. Old rows for the
    feed come with the stream under identity FULL, and are read from the lake under the default.
    """
    orders, db = bed.orders, bed.orders.db
    changes = max(bed.rows // 200, TRANSACTION_SIZE)
    replica = bed.new_replica(orders, change_feed=True)
    bed.cleanup.callback(db.sql, "ALTER TABLE orders REPLICA IDENTITY DEFAULT")

    def change(refreshes: Refreshes, *command: str) -> None:
        commit_all(db, orders.mixtures(changes))
        run = timed(replica.wd.command(*command), replica.wd.environment, sync=False)
        refreshes.add(replica, run, db.sql(DAILY_REVENUE))

    afresh = Refreshes()
    peaks: list[int] = []
    updates = {identity: (Refreshes(), Refreshes()) for identity in ("FULL", "DEFAULT")}
    for _ in range(bed.runs):
        for identity, (stopped, running) in updates.items():
            db.sql(f"ALTER TABLE orders REPLICA IDENTITY {identity}")
            replica.settle()
            Refreshes().add(replica, replica.first_copy, db.sql(DAILY_REVENUE))
            change(stopped, "run", "--once")
            with serving(replica, "1h", orders.live_keys(1), peaks):
                change(running, "wait")
        fresh = bed.new_replica(orders)
        afresh.add(fresh, fresh.first_copy, db.sql(DAILY_REVENUE))
        fresh.discard()
    if replica.wd.copies("orders") != 1:
        raise AssertionError("the table was rebuilt, so its feed held every row")
    replica.check()

    yield seconds("afresh: copy", afresh.runs)
    yield Figure("afresh: summing every row in a running Python", afresh.call, "s")
    yield Figure("afresh: the same as a process", afresh.process, "s")
    warm = afresh.total("afresh: copy and sum", afresh.call, bar="a fresh copy and sum")
    cold = afresh.total("", afresh.process)
    for identity, (stopped, running) in updates.items():
        label = f"identity {identity}"
        yield seconds(f"{label}: `wait` for {changes:,} changes", running.runs)
        yield (merge := Figure(f"{label}: merging the feed in a running Python", running.call, "s"))
        yield (both := running.total(f"{label}: both", running.call, bar=f"feed, {label}"))
        yield ratio(f"afresh / {label}, services running", warm, both, at_least=45)
        yield ratio(f"afresh / {label}, the merge alone", warm, merge)
        yield seconds(f"{label}: `run --once` for them", stopped.runs)
        yield Figure(f"{label}: merging the feed as a process", stopped.process, "s")
        yield ratio(
            f"afresh / {label}, all started anew", cold, stopped.total("", stopped.process), at_least=45
        )
        peaks += [run.peak for run in stopped.runs]
    yield memory(peaks)
    yield warm
