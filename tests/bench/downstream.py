"""Scenarios that time a job which reads the lake."""

import runpy
import time
from collections.abc import Iterator

from bench.replica import Replica
from bench.report import Figure, memory, ratio
from bench.testbed import Testbed
from bench.whole_runs import TRANSACTION_SIZE, seconds
from harness.oracle import Location
from harness.system import ROOT

DAILY_REVENUE = """SELECT (updated_at AT TIME ZONE 'UTC')::date, count(*), sum(amount)
                   FROM orders GROUP BY 1 ORDER BY 1"""


def refresh_revenue(replica: Replica) -> float:
    """Times the daily-revenue example, without Python's start and imports, and checks its result."""
    refresh = runpy.run_path(str(ROOT / "docs/examples/daily_revenue.py"))["refresh"]
    revenue = Location(str(replica.wd.home / "revenue"))
    started = time.perf_counter()
    refresh(replica.location.uri, revenue.uri, "updated_at")
    elapsed = time.perf_counter() - started
    found = revenue.query("SELECT day, orders, revenue FROM t ORDER BY day").to_pylist()
    if [tuple(row.values()) for row in found] != replica.orders.db.sql(DAILY_REVENUE):
        raise AssertionError(f"{revenue.uri} differs from the source")
    return elapsed


def incremental(bed: Testbed) -> Iterator[Figure]:
    """Mixed changes to 0.5% of the rows, at random keys, reach a table of revenue by day.

    The baseline copies the source afresh, with no change feed, and sums all of it. Old rows for the feed
    are read from the lake under the default identity, and come with the stream under FULL.
    """
    orders = bed.orders
    transactions = max(bed.rows // 200 // TRANSACTION_SIZE, 1)
    copies, sums = [], []
    orders.settle()
    for _ in range(bed.runs):
        fresh = bed.new_replica(orders)
        copies.append(fresh.first_copy)
        sums.append(refresh_revenue(fresh))
        fresh.discard()
    yield seconds("fresh copy", copies)
    yield Figure("summing every row", sums, "s")
    afresh = Figure("afresh, in all", [run.seconds + s for run, s in zip(copies, sums, strict=True)], "s")
    yield afresh

    for identity in ("FULL", "DEFAULT"):
        orders.db.sql(f"ALTER TABLE orders REPLICA IDENTITY {identity}")
        replica = bed.new_replica(orders, change_feed=True)
        refresh_revenue(replica)
        runs, merges = [], []
        for _ in range(bed.runs):
            # Decoding restarts at a checkpoint: without a fresh one it would read the last run's WAL again.
            orders.db.sql("CHECKPOINT")
            replica.wd.once()
            for number in range(1, transactions + 1):
                orders.commit(orders.mixture(TRANSACTION_SIZE), flush=number == transactions)
            runs.append(replica.timed("run", "--once"))
            merges.append(refresh_revenue(replica))
        replica.check()
        replica.discard()

        label = f"identity {identity}"
        yield seconds(f"{label}: catching up on {transactions * TRANSACTION_SIZE:,}", runs)
        yield Figure(f"{label}: merging the feed", merges, "s")
        ours = Figure(f"{label}: in all", [run.seconds + s for run, s in zip(runs, merges, strict=True)], "s")
        yield ours
        yield ratio(f"afresh / {label}", afresh, ours, at_least=45)
        yield memory([run.peak for run in runs], f"{label}: peak resident memory")
