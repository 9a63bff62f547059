"""Scenarios that time a whole process, from its start to its exit."""

import shutil
from collections.abc import Iterator

from bench.measure import Run
from bench.report import Figure, memory, ratio
from bench.testbed import Testbed

TRANSACTION_SIZE = 100


def seconds(label: str, runs: list[Run]) -> Figure:
    return Figure(label, [run.seconds for run in runs], "s")


def copy(bed: Testbed) -> Iterator[Figure]:
    """The first copy, index included, against psql discarding the table."""
    baseline = []
    for _ in range(bed.runs):
        baseline.append(bed.client("psql", "--no-psqlrc", "--command", "COPY orders TO STDOUT"))
        bed.copy_anew()
    yield (ours := seconds("first copy", bed.first_copies))
    yield (psql := Figure("psql, COPY to /dev/null", baseline, "s"))
    yield ratio("first copy / psql", ours, psql, at_most=1.1)
    yield memory([run.peak for run in bed.first_copies])


def verify(bed: Testbed) -> Iterator[Figure]:
    """With no service running. It exits 0 only if it agrees with the check of the first copy."""
    runs = [bed.replica.timed("verify") for _ in range(bed.runs)]
    yield (ours := seconds("verify", runs))
    yield (first := seconds("first copy", bed.first_copies))
    yield ratio("verify / first copy", ours, first, at_most=1.5)
    yield memory([run.peak for run in runs])


def restart(bed: Testbed) -> Iterator[Figure]:
    """Each run applies one update, so it has to find a row through the index."""
    replica, orders = bed.replica, bed.orders

    def apply_one_change() -> Run:
        orders.commit(orders.updates(orders.live_keys(1)))
        return replica.timed("run", "--once")

    warm, cold = [], []
    for _ in range(bed.runs):
        warm.append(apply_one_change())
        shutil.rmtree(replica.wd.cache)
        cold.append(apply_one_change())
    replica.check()
    yield (first := seconds("first copy", bed.first_copies))
    for label, runs, target in (("warm cache", warm, 1 / 20), ("no cache", cold, 1 / 3)):
        yield (ours := seconds(label, runs))
        yield ratio(f"{label} / first copy", ours, first, at_most=target)
        yield memory([run.peak for run in runs], f"{label}, peak resident memory")


def catch_up(bed: Testbed) -> Iterator[Figure]:
    """The stream is written once. Every run of either program starts from a copy of the same slot."""
    replica, orders = bed.replica, bed.orders
    orders.db.sql("CHECKPOINT")
    replica.wd.once()
    replica.save()
    for _ in range(bed.changes // TRANSACTION_SIZE):
        orders.commit(orders.mixture(TRANSACTION_SIZE), flush=False)
    orders.db.sql("CHECKPOINT")
    end = orders.db.value("SELECT pg_current_wal_flush_lsn()::text")
    options = ["--option=proto_version=1", f"--option=publication_names={replica.name}", f"--endpos={end}"]

    baseline, runs, rewritten = [], [], []
    for _ in range(bed.runs):
        replica.saved_slot("baseline")
        baseline.append(
            bed.client("pg_recvlogical", "--start", "--no-loop", "--slot=baseline", "-f/dev/null", *options)
        )
        replica.rewind()
        runs.append(replica.timed("run", "--once"))
        replica.check()
        rewritten.append(replica.rewritten_files())
    replica.drop_slot("baseline")
    replica.forget_saved()

    yield (ours := seconds(f"catching up on {bed.changes:,} changes", runs))
    yield (discard := Figure("pg_recvlogical to /dev/null", baseline, "s"))
    yield ratio("catching up / pg_recvlogical", ours, discard, at_most=0.6)
    yield memory([run.peak for run in runs])
    yield Figure("copied data files rewritten, worst run", [max(rewritten)], at_most=0)


def big_transaction(bed: Testbed) -> Iterator[Figure]:
    """One INSERT of half as many rows as the main table has. It runs once, since its target is memory."""
    orders = bed.new_orders(1)
    replica = bed.new_replica(orders)
    version = replica.log.latest()
    orders.commit(orders.inserts(bed.rows // 2))
    run = replica.timed("run", "--once")
    replica.check()
    kinds = [commit.kind for commit in replica.log.commits(version) if commit.kind != "compact"]
    if kinds != ["batch"]:
        raise AssertionError(f"one transaction landed as the commits {kinds}")
    replica.discard()
    yield seconds(f"{bed.rows // 2:,} rows in one commit", [run])
    yield memory([run.peak])
