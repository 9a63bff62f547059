"""What DDL, an interrupted copy and many tenants cost."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator

from bench.backlog import Backlog
from bench.measure import Run
from bench.replica import Pipeline, Replica
from bench.report import Figure, memory, ratio, seconds
from bench.testbed import Testbed
from bench.workload import TRANSACTION_SIZE, Orders, Shape, compare

TENANTS = 1000
PARTITIONS = 10
# Each step has its DDL, a condition that holds for all rows after it, and its target.
STEPS = {
    "add a column with a default": ("ADD flag boolean NOT NULL DEFAULT false", "NOT flag", 1 / 3),
    "rename a column": ("RENAME flag TO renamed", "NOT renamed", 1 / 3),
    "drop a column": ("DROP renamed", "true", 1 / 20),
}


def follow(replica: Replica, ddl: str) -> Run:
    """Times a whole process that finds the DDL, and follows it."""
    replica.db.sql(ddl)
    run = replica.timed("run", "--once")
    replica.check()
    if replica.wd.copies("orders") != 1:
        raise AssertionError(f"the table was copied again after: {ddl}")
    return run


def migrations(bed: Testbed) -> Iterator[Figure]:
    """The three steps leave the large table as it was."""
    runs: dict[str, list[Run]] = defaultdict(list)
    copies = []
    for _ in range(bed.runs):
        replica = bed.copy_anew()
        copies.append(replica.first_copy)
        for label, (ddl, condition, _) in STEPS.items():
            runs[label].append(follow(replica, f"ALTER TABLE orders {ddl}"))
            compare(replica.location, f"SELECT count(*) FROM t WHERE ({condition}) IS NOT TRUE", [0])
    yield (first := seconds("first copy", copies))
    for label, (_, _, target) in STEPS.items():
        yield (step := seconds(label, runs[label]))
        yield ratio(f"{label} / first copy", step, first, at_most=target)
    yield memory([run.peak for each in runs.values() for run in each])


def killed_copy(bed: Testbed) -> Iterator[Figure]:
    """kill -9 comes at 80% of the time that the copy before it took."""
    whole, both, peaks = [], [], []
    for _ in range(bed.runs):
        whole.append(bed.copy_anew().first_copy)
        wd = bed.new_waldelta(bed.orders.db)
        os.sync()
        started, process = time.perf_counter(), wd.spawn("run", "--once")
        time.sleep(0.8 * whole[-1].seconds)
        process.kill()
        elapsed = time.perf_counter() - started
        if (wd.lake / "public/orders/_delta_log" / f"{0:020}.json").exists():
            raise AssertionError("the copy had ended before the kill")
        resumed = bed.own(Replica(wd, bed.orders))
        resumed.check()
        resumed.discard()
        both.append(elapsed + resumed.first_copy.seconds)
        peaks.append(resumed.first_copy.peak)
    yield (first := seconds("first copy", whole))
    yield (ours := Figure("killed at 80%, and resumed", both, "s"))
    yield ratio("both runs / first copy", ours, first, at_most=1.25)
    yield memory(peaks)


def dropped_partition(bed: Testbed) -> Iterator[Figure]:
    """The oldest of ten partitions is dropped, and made again for the next run."""
    orders = bed.new_orders(bed.rows, Shape(partitions=PARTITIONS))
    copies, drops = [], []
    for _ in range(bed.runs):
        replica = bed.new_replica(orders)
        copies.append(replica.first_copy)
        drops.append(follow(replica, orders.drop_first_partition()))
        replica.discard()
        orders.restore_first_partition()
    yield (first := seconds(f"first copy of {PARTITIONS} partitions", copies))
    yield (drop := seconds("drop a partition", drops))
    yield ratio("drop a partition / first copy", drop, first, at_most=1 / 20)
    yield memory([run.peak for run in copies + drops])


def tenants(bed: Testbed) -> Iterator[Figure]:
    """As many rows and changes as the large table's backlog has. Each transaction is one tenant's."""
    baseline = [bed.backlog.replay(bed.replica) for _ in range(bed.runs)]
    db = bed.new_database()
    count = min(TENANTS, bed.rows // 1000)
    db.sql("".join(f"CREATE SCHEMA tenant_{n};" for n in range(count)))
    each = [Orders(db, bed.rows // count, name=f"tenant_{n}.orders") for n in range(count)]
    union = " UNION ALL ".join(f"SELECT {n} AS tenant, * FROM tenant_{n}.orders" for n in range(count))
    db.sql(f"CREATE VIEW everyone AS {union}")
    wd = bed.new_waldelta(db)
    wd.config["tables"] = [{"name": "tenant_*.orders", "target": "all/orders", "merge": True}]

    def check() -> None:
        each[0].check_against("everyone", wd.location("all/orders"))
        weighted = "SELECT sum(quantity * CAST(substr(split_part(_source, '.', 1), 8) AS bigint)) FROM t"
        compare(
            wd.location("all/orders"), weighted, [db.value("SELECT sum(quantity * tenant) FROM everyone")]
        )

    merged = bed.own(Pipeline(wd, check))
    transactions = range(bed.changes // TRANSACTION_SIZE)
    backlog = Backlog([merged], (each[n % count].mixture(TRANSACTION_SIZE) for n in transactions))
    runs = [backlog.replay(merged) for _ in range(bed.runs)]
    yield (one := seconds(f"{bed.backlog.changes:,} changes to one table", baseline))
    yield (ours := seconds(f"{backlog.changes:,} changes to {count:,} merged tenants", runs))
    yield ratio("merged tenants / one table", ours, one, at_most=1.5)
    yield seconds(f"first copy of {count:,} tenants", [merged.first_copy])
    yield memory([run.peak for run in [*runs, merged.first_copy]])
