"""Scenarios that time dynamic tables over the large table of orders."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import quantiles

import duckdb

from bench.measure import CommitWatcher, HeapWatcher
from bench.replica import Replica
from bench.report import MIB, Figure, ratio
from bench.running import serving, steady_load
from bench.testbed import Testbed
from bench.workload import TRANSACTION_SIZE, Transaction
from harness import duck, dynamic
from harness.commit_log import Commit, CommitLog
from harness.service import Waldelta

DAILY_REVENUE = (
    "SELECT updated_at::date AS day, count(*) AS orders, sum(amount) AS revenue FROM orders GROUP BY 1"
)
REVENUE_BY_REGION = """SELECT c.region, o.status, count(*) AS orders, sum(o.amount) AS revenue
                       FROM orders o JOIN customers c ON c.id = o.customer_id GROUP BY 1, 2"""
THREE_LEVELS = {
    "by_customer": "SELECT customer_id, count(*) AS n, sum(amount) AS spent FROM orders GROUP BY 1",
    "by_segment": """SELECT customer_id % 1000 AS segment, sum(n) AS n, sum(spent) AS spent
                     FROM by_customer GROUP BY 1""",
    "totals": "SELECT sum(n) AS n, sum(spent) AS spent, max(spent) AS most FROM by_segment",
}


def heap(sizes: list[int]) -> Figure:
    return Figure("most heap", [max(sizes) / MIB], "MiB", at_most=1024)


def duckdb_on(wd: Waldelta, *tables: str) -> duckdb.DuckDBPyConnection:
    """DuckDB on all cores, with a view of each of these Delta tables."""
    connection = duck.connect()
    connection.execute(f"SET threads = {os.cpu_count()}")
    for table in tables:
        connection.execute(f"CREATE VIEW {table} AS FROM delta_scan('{wd.location(table).uri}')")
    return connection


def seconds_of(connection: duckdb.DuckDBPyConnection, sql: str) -> float:
    started = time.perf_counter()
    connection.execute(sql).to_arrow_table()
    return time.perf_counter() - started


def orders_version(commit: Commit) -> int:
    """The version of the mirror that a dynamic table's commit stands for."""
    (version,) = (txn["version"] for txn in commit.actions("txn") if "/public/orders@" in txn["appId"])
    return int(version)


class Chain:
    """Follows a source transaction through the mirror and the dynamic tables that come from it."""

    def __init__(self, mirror: CommitWatcher, levels: list[CommitWatcher]) -> None:
        self.mirror, self.levels = mirror, levels

    def delays(self, transaction: Transaction) -> list[float]:
        """Milliseconds from the source's commit to the mirror's, and to each level's. Ask in order."""
        arrivals = [self.mirror.arrival(transaction.inner_lsn)]
        arrivals += [level.arrival(self.mirror.version - 1) for level in self.levels]
        return [1000 * (arrival - transaction.committed_at) for arrival in arrivals]


@contextmanager
def chain(replica: Replica, interval: str, tables: dict[str, str], heaps: list[int]) -> Iterator[Chain]:
    """Runs the service with these dynamic tables, built and up to date, and checks them at the end."""
    wd = replica.wd
    wd.config["dynamic_tables"] = []
    for name, sql in tables.items():
        dynamic.define(wd, name, sql)
    with serving(replica, interval, replica.orders.live_keys(1), []) as mirror, ExitStack() as watching:
        watching.enter_context(HeapWatcher(mirror.service, heaps))
        logs = [CommitLog(wd.location(name).uri) for name in tables]
        levels = [watching.enter_context(CommitWatcher(log, mirror.service, orders_version)) for log in logs]
        yield Chain(mirror, levels)
    dynamic.assert_answers(wd)


def daily_revenue(bed: Testbed) -> Iterator[Figure]:
    """Mixed changes to 0.5% of the rows, at random keys, in 50 transactions that follow each other at once.

    The clock runs from the last COMMIT to the dynamic table's commit. The baseline is waldelta's own first
    copy of the plain table, and DuckDB's sum of it.
    """
    orders, replica = bed.orders, bed.new_replica(bed.orders)
    size = max(bed.rows // 200 // 50, 10)
    delays: dict[str, list[float]] = {"100ms": [], "10ms": []}
    afresh: list[float] = []
    heaps: list[int] = []
    for _ in range(bed.runs):
        for interval, samples in delays.items():
            with chain(replica, interval, {"daily_revenue": DAILY_REVENUE}, heaps) as levels:
                transactions = [orders.mixture(size) for _ in range(50)]
                samples.append(levels.delays([orders.commit(one) for one in transactions][-1])[-1])
        fresh = bed.new_replica(orders)
        afresh.append(
            1000 * (fresh.first_copy.seconds + seconds_of(duckdb_on(fresh.wd, "orders"), DAILY_REVENUE))
        )
        fresh.discard()
    yield (baseline := Figure("a fresh copy and DuckDB's sum", afresh, "ms"))
    for interval, samples in delays.items():
        yield (ours := Figure(f"last commit to daily revenue, interval {interval}", samples, "ms"))
        yield ratio(f"afresh / dynamic table, interval {interval}", baseline, ours, at_least=45)
    yield heap(heaps)


def join_refreshes(bed: Testbed, rows: int, heaps: list[int]) -> list[float]:
    orders = bed.new_orders(rows)
    customers = rows // 10
    orders.db.sql(f"""UPDATE orders SET customer_id = customer_id % {customers}
                          WHERE customer_id >= {customers};
                      CREATE TABLE customers AS SELECT i AS id, i % 50 AS region
                          FROM generate_series(0, {customers - 1}) i;
                      ALTER TABLE customers ADD PRIMARY KEY (id)""")
    replica = bed.new_replica(orders)
    dynamic.define(replica.wd, "revenue", REVENUE_BY_REGION, target_lag="manual")
    samples = []
    with serving(replica, "1h", orders.live_keys(1), []) as mirror, HeapWatcher(mirror.service, heaps):
        dynamic.refresh(replica.wd)
        for run in range(bed.runs):
            moved = (
                f"id IN (SELECT abs(hashint4(i + {run} * 1000)) % {customers} FROM generate_series(1, 100) i)"
            )
            orders.commit(f"""{orders.mixture(bed.changes // 200)};
                              UPDATE customers SET region = (region + 1) % 50 WHERE {moved}""")
            samples.append(1000 * dynamic.refresh(replica.wd)["public.revenue"]["seconds"])
    dynamic.assert_answers(replica.wd)
    replica.discard()
    return samples


def larger_table(bed: Testbed) -> Iterator[Figure]:
    """The same number of changes to both sides of a join under an aggregate, at two sizes of both."""
    heaps: list[int] = []
    sizes = [
        Figure(f"refresh of a join over {rows:,} orders", join_refreshes(bed, rows, heaps), "ms")
        for rows in (bed.rows // 10, bed.rows)
    ]
    yield from sizes
    yield ratio("large table / small table", sizes[1], sizes[0], at_most=1.5)
    yield heap(heaps)


def three_levels(bed: Testbed) -> Iterator[Figure]:
    """Mixed changes at a steady rate, with and without a chain of three dynamic tables."""
    replica = bed.new_replica(bed.orders)
    count = max(bed.changes // 20 // TRANSACTION_SIZE, 10)
    heaps: list[int] = []

    def tails(tables: dict[str, str]) -> list[float]:
        with chain(replica, "100ms", tables, heaps) as levels:
            delays = [levels.delays(transaction) for transaction in steady_load(replica.orders, count)]
        return [quantiles(level, n=100, method="inclusive")[98] for level in zip(*delays, strict=True)]

    runs = [(tails({}), tails(THREE_LEVELS)) for _ in range(bed.runs)]
    replica.check()
    yield (alone := Figure("the mirror alone, p99", [alone[0] for alone, _ in runs], "ms"))
    yield (beside := Figure("the mirror beside the graph, p99", [graph[0] for _, graph in runs], "ms"))
    yield ratio("beside the graph / alone", beside, alone, at_most=1.5)
    yield Figure(
        "source commit to the third level, p99", [graph[-1] for _, graph in runs], "ms", at_most=1000
    )
    yield heap(heaps)
