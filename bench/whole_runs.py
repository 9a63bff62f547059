"""Scenarios on the large table that time a whole process, from its start to its exit."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from bench import debezium
from bench.backlog import Backlog, borrowed_slot
from bench.measure import Run, timed
from bench.network import ROUND_TRIP
from bench.replica import Replica
from bench.report import Figure, mebibytes, memory, ratio, seconds
from bench.testbed import Testbed
from harness.postgres import Database
from harness.shortcuts import read_in_bulk, slot_statistic
from harness.system import clean_environment

WORKERS = 4


def discard_table(bed: Testbed) -> float:
    """The seconds in which as many psql processes as a copy has workers discard a share of it each."""
    db = bed.orders.db
    share = db.value("SELECT pg_relation_size('orders') / current_setting('block_size')::int") // WORKERS + 1

    def discard(number: int) -> Run:
        pages = f"ctid >= '({number * share},0)' AND ctid < '({(number + 1) * share},0)'"
        query = f"COPY (SELECT * FROM orders WHERE {pages}) TO STDOUT (FORMAT binary)"
        command = [bed.cluster.bin / "psql", "-X", db.url(), "--command", query]
        return timed(command, clean_environment(), sync=False)

    os.sync()
    started = time.perf_counter()
    with ThreadPoolExecutor(WORKERS) as threads:
        list(threads.map(discard, range(WORKERS)))
    return time.perf_counter() - started


def apply_updates(replica: Replica, count: int) -> Run:
    replica.orders.commit(replica.orders.updates(replica.orders.live_keys(count)))
    return replica.timed("run", "--once")


def copy(bed: Testbed) -> Iterator[Figure]:
    """The first copy, index included, against psql discarding the table; and restarts against that copy.

    A restart applies updates all over the table. With one only, most of a lost index would stay unbuilt.
    """
    count = max(bed.rows // 10_000, 1)
    baseline, warm, cold = [], [], []
    for _ in range(bed.runs):
        baseline.append(discard_table(bed))
        replica = bed.copy_anew()
        warm.append(apply_updates(replica, count))
        shutil.rmtree(replica.wd.cache)
        cold.append(apply_updates(replica, count))
        replica.check()
    yield (first := seconds("first copy", bed.first_copies, bar="waldelta, index included"))
    label = f"{WORKERS} psql to /dev/null"
    yield (psql := Figure(f"{label}, binary COPY", baseline, "s", bar=label))
    yield ratio("first copy / psql", first, psql, at_most=1.25)
    yield memory([run.peak for run in bed.first_copies])
    for label, runs, target in (("warm cache", warm, 1 / 20), ("no cache", cold, 1 / 3)):
        yield (restart := seconds(f"restart and {count:,} updates, {label}", runs))
        yield ratio(f"{label} / first copy", restart, first, at_most=target)
        yield memory([run.peak for run in runs], f"{label}: peak resident memory")


def verify(bed: Testbed) -> Iterator[Figure]:
    """With no service running. It must exit 0, and so agree with our own check."""
    runs = []
    for _ in range(bed.runs):
        if len(bed.first_copies) < bed.runs:
            bed.copy_anew().check()
        runs.append(bed.replica.timed("verify"))
    yield (ours := seconds("verify", runs))
    yield (first := seconds("first copy", bed.first_copies))
    yield ratio("verify / first copy", ours, first, at_most=1.5)
    yield memory([run.peak for run in runs])


def catch_up(bed: Testbed) -> Iterator[Figure]:
    backlog, replica = bed.backlog, bed.replica
    copied = replica.data_files(version=0) & replica.data_files()
    baseline, runs, rewritten = [], [], []
    for _ in range(bed.runs):
        baseline.append(backlog.discard())
        runs.append(backlog.replay(replica))
        rewritten.append(len(copied - replica.data_files()))
    yield (ours := seconds(f"catching up on {backlog.changes:,} changes", runs, bar="waldelta"))
    yield (discard := seconds("pg_recvlogical to /dev/null", baseline, bar="pg_recvlogical, discarding"))
    yield ratio("catching up / pg_recvlogical", ours, discard, at_most=0.45)
    yield Figure("decoding inside the server alone", [backlog.decoding_seconds], "s")
    yield mebibytes("in the stream", [backlog.bytes])
    yield mebibytes("written to the lake", backlog.written[replica])
    yield memory([run.peak for run in runs])
    yield Figure("copied data files rewritten, worst run", [max(rewritten)], at_most=0)


def other_links(bed: Testbed) -> Iterator[Figure]:
    """The same backlog over loopback, with a delay, and as a role without `temp_file_limit` reads it."""
    backlog, replica = bed.backlog, bed.replica
    links: dict[str, Callable[[], AbstractContextManager[None]]] = {
        "never in bulk": partial(streamed, replica.db)
    }
    if bed.network:
        links |= {
            "loopback": bed.network.over_loopback,
            f"{ROUND_TRIP * 1000:g} ms away": bed.network.with_delay,
        }
    for label, link in links.items():
        with link():
            pairs = [(backlog.discard(), backlog.replay(replica)) for _ in range(bed.runs)]
        yield (ours := seconds(f"{label}: catching up", [run for _, run in pairs]))
        yield (discard := seconds(f"{label}: pg_recvlogical", [run for run, _ in pairs]))
        yield ratio(f"{label}: catching up / pg_recvlogical", ours, discard)
    replica.wd.config["source"]["url"] = replica.db.url()


@contextmanager
def streamed(db: Database) -> Iterator[None]:
    read_in_bulk(db, "0")
    try:
        yield
    finally:
        db.sql(f"ALTER DATABASE {db.name} RESET temp_file_limit")


def beside_debezium(bed: Testbed) -> Iterator[Figure]:
    backlog, replica = bed.backlog, bed.replica
    baseline, runs = [], []
    for _ in range(bed.runs):
        with borrowed_slot(replica, replica.saved) as slot:
            baseline.append(debezium.discard(replica.db, slot, replica.name, backlog.changes, bed.home))
        runs.append(backlog.replay(replica))
    yield (ours := seconds(f"catching up on {backlog.changes:,} changes", runs, bar="waldelta"))
    yield (theirs := seconds("Debezium, discarding its records", baseline, bar="Debezium, discarding"))
    yield ratio("waldelta's rate / Debezium's", theirs, ours, at_least=4)
    yield memory([run.peak for run in runs])
    yield mebibytes("Debezium's peak resident memory", [run.peak for run in baseline])


def heap(bed: Testbed) -> Iterator[Figure]:
    """Anonymous memory with the large table and with a tenth of it, for as many changes.

    First copies that earlier scenarios made count. Their catching up does not: some was over other links.
    """
    catch_ups = [bed.backlog.replay(bed.replica) for _ in range(bed.runs)]
    while len(bed.first_copies) < bed.runs:
        bed.copy_anew().check()

    orders = bed.new_orders(bed.rows // 10)
    replicas = [bed.new_replica(orders) for _ in range(bed.runs)]
    for replica in replicas:
        replica.check()
    backlog = Backlog(replicas[:1], orders.mixtures(bed.changes))
    for label, large, small in (
        ("first copy", bed.first_copies, [replica.first_copy for replica in replicas]),
        ("catching up", catch_ups, [backlog.replay(replicas[0]) for _ in range(bed.runs)]),
    ):
        yield (whole := mebibytes(f"{label}: heap with {bed.rows:,} rows", [run.heap for run in large]))
        yield (tenth := mebibytes(f"{label}: heap with {bed.rows // 10:,} rows", [run.heap for run in small]))
        yield ratio(f"{label}: large table / small table", whole, tenth, at_most=1.25)


def big_transaction(bed: Testbed) -> Iterator[Figure]:
    """One INSERT of a fifth as many rows as the large table has. pg_recvlogical reads it in protocol 1."""
    orders = bed.new_orders(1)
    replica, db = bed.new_replica(orders), orders.db
    backlog = Backlog([replica], (orders.inserts(count) for count in [bed.rows // 5]))
    version = replica.log.latest()
    temporary = "SELECT temp_bytes FROM pg_stat_database WHERE datname = current_database()"
    baseline, runs, spilled, written = [], [], [], []
    for _ in range(bed.runs):
        baseline.append(backlog.discard())
        before = db.value(temporary)
        runs.append(backlog.replay(replica))
        spilled.append(slot_statistic(db, "spill_bytes", replica.name))
        written.append(db.value(temporary) - before)
        kinds = [commit.kind for commit in replica.log.commits(version) if commit.kind != "compact"]
        if kinds != ["batch"]:
            raise AssertionError(f"one transaction landed as the commits {kinds}")
    yield (ours := seconds(f"{bed.rows // 5:,} rows in one commit", runs))
    yield (discard := seconds("pg_recvlogical to /dev/null", baseline))
    yield ratio("one commit / pg_recvlogical", ours, discard, at_most=0.35)
    yield Figure("the slot's spill_bytes, worst run", [max(spilled)], at_most=0)
    yield mebibytes("temporary files on the source", written)
    yield memory([run.peak for run in runs])
