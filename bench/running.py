"""Scenarios that feed a running service and watch its commits appear."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import quantiles

import pyarrow
from deltalake import DeltaTable, QueryBuilder, write_deltalake

from bench.measure import CommitWatcher, bytes_added, file_sizes, resident_memory
from bench.replica import Replica
from bench.report import MIB, Figure, memory, ratio
from bench.testbed import Testbed
from bench.workload import TRANSACTION_SIZE, Orders, Transaction, array
from harness.oracle import Location

CHANGES_PER_SECOND = 5000
SMALL_FILE = 16 * MIB


@contextmanager
def serving(replica: Replica, interval: str, keys: list[int], peaks: list[int]) -> Iterator[CommitWatcher]:
    """Runs the service, caught up, and warmed by an update of `keys`. Adds its peak memory to `peaks`."""
    wd = replica.wd
    wd.config["batch"] = {"interval": interval}
    try:
        service = wd.start()
        replica.orders.commit(replica.orders.updates(keys))
        wd.sync()
        os.sync()
        with CommitWatcher(replica.log, service) as watcher:
            yield watcher
        if service.running:
            wd.sync()
            peaks.append(resident_memory(service.popen.pid)[0])
            service.stop()
    finally:
        wd.close()
        wd.config["batch"] = {}


@dataclass
class Costs:
    milliseconds: list[float] = field(default_factory=list)
    mebibytes: list[float] = field(default_factory=list)

    def add(self, seconds: float, written: int) -> None:
        self.milliseconds.append(seconds * 1000)
        self.mebibytes.append(written / MIB)


def stream_update(replica: Replica, keys: list[int], costs: Costs, peaks: list[int]) -> None:
    with serving(replica, "1ms", keys[:1], peaks) as watcher:
        before = file_sizes(replica.wd.lake)
        transaction = replica.orders.commit(replica.orders.updates(keys))
        elapsed = watcher.arrival(transaction.inner_lsn) - transaction.committed_at
        replica.wd.sync()
        costs.add(elapsed, bytes_added(replica.wd.lake, before))


def commit_batch(replica: Replica, keys: list[int]) -> float:
    """Milliseconds from where MERGE starts: the table is open, and the batch in memory. A stop commits it."""
    with serving(replica, "1h", keys[:1], []) as watcher:
        folder = Path(replica.location.uri)
        before = file_sizes(folder)
        transaction = replica.orders.commit(replica.orders.updates(keys))
        time.sleep(1)
        if bytes_added(folder, before):
            raise AssertionError("the table was written to before the clock started")
        os.sync()
        started = time.perf_counter()
        watcher.service.stop()
        return (watcher.arrival(transaction.inner_lsn) - started) * 1000


def merge_update(replica: Replica, keys: list[int], folder: Path, costs: Costs) -> None:
    """Only the MERGE is timed: the table is open, and the batch is in memory."""
    table = DeltaTable(folder)
    schema = pyarrow.schema(table.schema().to_arrow())
    rows = replica.orders.db.sql(f"SELECT * FROM orders WHERE id = ANY ({array(keys)})")
    batch = pyarrow.table([list(column) for column in zip(*rows, strict=True)], schema=schema)
    before = file_sizes(folder)
    os.sync()
    started = time.perf_counter()
    merge = table.merge(batch, "t.id = s.id", source_alias="s", target_alias="t")
    updated = merge.when_matched_update_all().execute()["num_target_rows_updated"]
    costs.add(time.perf_counter() - started, bytes_added(folder, before))
    if updated != len(keys):
        raise AssertionError(f"MERGE updated {updated} of {len(keys)} rows")


def small_update(bed: Testbed) -> Iterator[Figure]:
    """To the Delta commit, from a batch and from the source's COMMIT, against MERGE.

    MERGE has a table that deltalake wrote.
    """
    count = bed.changes // 100
    large, small = bed.replica, bed.new_replica(bed.new_orders(bed.rows // 10))
    large.settle()
    folder = bed.home / "merged"
    bed.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    write_deltalake(folder, QueryBuilder().register("t", large.location.open()).execute("SELECT * FROM t"))
    into_large, into_small, merged = Costs(), Costs(), Costs()
    batches: list[float] = []
    peaks: list[int] = []
    for _ in range(bed.runs):
        keys = large.orders.live_keys(count)
        batches.append(commit_batch(large, keys))
        stream_update(large, keys, into_large, peaks)
        stream_update(small, small.orders.live_keys(count), into_small, [])
        merge_update(large, keys, folder, merged)
    large.check()
    small.check()
    large.orders.check(Location(str(folder)))

    label = f"{count:,} updates into {bed.rows:,} rows"
    yield (batch := Figure(f"{label}, from the batch", batches, "ms", bar="waldelta, from the batch"))
    yield (
        ours := Figure(
            "the same from the source's commit", into_large.milliseconds, "ms", bar="from the source's commit"
        )
    )
    yield (tenth := Figure(f"the same into {bed.rows // 10:,} rows", into_small.milliseconds, "ms"))
    yield ratio("large table / small table", ours, tenth, at_most=1.5)
    yield (merge := Figure("MERGE into the large table", merged.milliseconds, "ms", bar="deltalake's MERGE"))
    yield ratio("MERGE / waldelta, both from the batch", merge, batch, at_least=50)
    yield ratio("MERGE / waldelta from the source's commit", merge, ours)
    yield (ours := Figure("written by waldelta", into_large.mebibytes, "MiB"))
    yield (merge := Figure("written by MERGE", merged.mebibytes, "MiB"))
    yield ratio("written by MERGE / by waldelta", merge, ours, at_least=200)
    yield memory(peaks)


def steady_load(orders: Orders, count: int) -> list[Transaction]:
    """Commits that many transactions of mixed changes, at `CHANGES_PER_SECOND`."""
    started, transactions = time.perf_counter(), []
    for number in range(1, count + 1):
        transactions.append(orders.commit(orders.mixture(TRANSACTION_SIZE)))
        time.sleep(max(0, started + number * TRANSACTION_SIZE / CHANGES_PER_SECOND - time.perf_counter()))
    return transactions


def latency(bed: Testbed) -> Iterator[Figure]:
    """Mixed changes at a steady rate, each run for a twentieth of the changes: 10 s by default."""
    replica, orders = bed.replica, bed.orders
    count = max(bed.changes // 20 // TRANSACTION_SIZE, 10)
    rates, medians, tails = [], [], []
    peaks: list[int] = []
    with serving(replica, "100ms", orders.live_keys(1), peaks) as watcher:
        for _ in range(bed.runs):
            started = time.perf_counter()
            transactions = steady_load(orders, count)
            rates.append(count * TRANSACTION_SIZE / (time.perf_counter() - started))
            delays = [1000 * (watcher.arrival(one.inner_lsn) - one.committed_at) for one in transactions]
            percentiles = quantiles(delays, n=100, method="inclusive")
            medians.append(percentiles[49])
            tails.append(percentiles[98])
    replica.check()
    yield Figure("changes written to the source", rates, "/s")
    yield Figure("source commit to Delta commit, p50", medians, "ms")
    yield Figure("source commit to Delta commit, p99", tails, "ms", at_most=250)
    yield Figure("compactions meanwhile", [watcher.compactions], at_least=1)
    yield memory(peaks)


def open_and_scan(location: Location) -> float:
    started = time.perf_counter()
    for _ in QueryBuilder().register("t", location.open()).execute("SELECT * FROM t"):
        pass
    return (time.perf_counter() - started) * 1000


def wear(label: str, worn: Replica, fresh: Replica, runs: int) -> Iterator[Figure]:
    worn.check()
    small = sum(file.stat().st_size < SMALL_FILE for file in worn.data_files())
    yield Figure(f"{label}: data files under {SMALL_FILE // MIB} MiB", [small], at_most=100)
    yield Figure(f"{label}: files in the log", [len(os.listdir(worn.log.folder))])
    scans = [(open_and_scan(worn.location), open_and_scan(fresh.location)) for _ in range(runs)]
    yield (ours := Figure(f"{label}: open and scan", [pair[0] for pair in scans], "ms"))
    yield (baseline := Figure("fresh copy: open and scan", [pair[1] for pair in scans], "ms"))
    yield ratio(f"{label} / fresh copy", ours, baseline, at_most=1.5)


def many_commits(bed: Testbed) -> Iterator[Figure]:
    """Commits of ten mixed changes to a fresh copy. They are made once; only the scans are repeated."""
    count = bed.changes // 50
    replica = bed.copy_anew()
    peaks: list[int] = []
    with serving(replica, "1ms", replica.orders.live_keys(1), peaks) as watcher:
        started = time.perf_counter()
        for _ in range(count):
            watcher.arrival(replica.orders.commit(replica.orders.mixture(10)).inner_lsn)
        elapsed = time.perf_counter() - started
    yield Figure(f"{count:,} commits, one after another", [elapsed], "s")
    yield memory(peaks)

    fresh = bed.new_replica(replica.orders)
    fresh.check()
    yield from wear("default retention", replica, fresh, bed.runs)
    replica.wd.config["lake"]["retention"] = "1s"
    time.sleep(1)
    replica.wd.run("maintain", timeout=600)
    yield from wear("after maintain", replica, fresh, bed.runs)
