"""Scenarios on the large table that time a whole process, from its start to its exit."""

import shutil
from collections.abc import Iterator

from bench import debezium
from bench.backlog import Backlog, borrowed_slot
from bench.measure import Run, timed
from bench.replica import Replica
from bench.report import Figure, mebibytes, memory, ratio, seconds
from bench.testbed import Testbed
from harness.system import clean_environment


def apply_updates(replica: Replica, count: int) -> Run:
    replica.orders.commit(replica.orders.updates(replica.orders.live_keys(count)))
    return replica.timed("run", "--once")


def copy(bed: Testbed) -> Iterator[Figure]:
    """The first copy, index included, against psql discarding the table; and restarts against that copy.

    A restart applies updates all over the table. With one only, most of a lost index would stay unbuilt.
    """
    command = [bed.cluster.bin / "psql", "-X", bed.orders.db.url(), "--command", "COPY orders TO STDOUT"]
    count = max(bed.rows // 10_000, 1)
    baseline, warm, cold = [], [], []
    for _ in range(bed.runs):
        baseline.append(timed(command, clean_environment()))
        replica = bed.copy_anew()
        warm.append(apply_updates(replica, count))
        shutil.rmtree(replica.wd.cache)
        cold.append(apply_updates(replica, count))
        replica.check()
    yield (first := seconds("first copy", bed.first_copies, bar="waldelta, index included"))
    yield (psql := seconds("psql, COPY to /dev/null", baseline, bar="psql to /dev/null"))
    yield ratio("first copy / psql", first, psql, at_most=1.1)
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
    yield ratio("catching up / pg_recvlogical", ours, discard, at_most=0.6)
    yield Figure("decoding inside the server alone", [backlog.decoding_seconds], "s")
    yield mebibytes("in the stream", [backlog.bytes])
    yield mebibytes("written to the lake", backlog.written[replica])
    yield memory([run.peak for run in runs])
    yield Figure("copied data files rewritten, worst run", [max(rewritten)], at_most=0)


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

    Runs that earlier scenarios made on the large table count.
    """
    while len(catch_ups := bed.backlog.runs[bed.replica]) < bed.runs:
        bed.backlog.replay(bed.replica)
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
    """One INSERT of half as many rows as the large table has. It runs once, since its target is memory."""
    orders = bed.new_orders(1)
    replica = bed.new_replica(orders)
    version = replica.log.latest()
    orders.commit(orders.inserts(bed.rows // 2))
    run = replica.timed("run", "--once")
    replica.check()
    kinds = [commit.kind for commit in replica.log.commits(version) if commit.kind != "compact"]
    if kinds != ["batch"]:
        raise AssertionError(f"one transaction landed as the commits {kinds}")
    yield seconds(f"{bed.rows // 2:,} rows in one commit", [run])
    yield memory([run.peak])
