"""What replication costs the application."""

import os
import re
import time
from collections.abc import Iterator
from functools import partial

from bench.backlog import borrowed_slot, recvlogical
from bench.measure import resident_memory
from bench.replica import Pipeline
from bench.report import Figure, memory, ratio
from bench.testbed import Testbed
from bench.workload import commit_all, compare
from harness.postgres import Database
from harness.service import Process, Waldelta
from harness.system import clean_environment, eventually

CLIENTS = 4
DIGESTS = {
    "pgbench_accounts": "abalance * (aid % 251 + 1)",
    "pgbench_branches": "bbalance * CAST(bid AS bigint)",
    "pgbench_tellers": "tbalance * CAST(tid AS bigint)",
    "pgbench_history": "delta * (aid % 251 + 1)",
}


def check(wd: Waldelta) -> None:
    for table, term in DIGESTS.items():
        digest = f"SELECT count(*), sum({term}) FROM "
        compare(wd.location(table), digest + "t", [int(total) for total in wd.db.sql(digest + table)[0]])


def run_pgbench(db: Database, *args: object) -> str:
    process = db.pgbench(*args)
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(output)
    return output


def throughput(db: Database, duration: int) -> float:
    output = run_pgbench(db, "--no-vacuum", "--protocol=prepared", "--client", CLIENTS, "--time", duration)
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


def beside_recvlogical(pipeline: Pipeline, duration: int) -> float:
    with borrowed_slot(pipeline, pipeline.name) as slot:
        reader = Process(recvlogical(pipeline, slot), clean_environment(), pipeline.wd.home / "baseline.log")
        try:
            active = "SELECT active FROM pg_replication_slots WHERE slot_name = %s"
            eventually("pg_recvlogical has the slot", lambda: pipeline.db.value(active, [slot]))
            rate = throughput(pipeline.db, duration)
            if not reader.running:
                raise RuntimeError(f"pg_recvlogical ended early: {reader.log()}")
        finally:
            reader.kill()
    return rate


def pgbench(bed: Testbed, backlog: int = 0) -> Iterator[Figure]:
    """pgbench's usual transaction, at full speed, on the same cores. Each run starts vacuumed, and with
    `backlog` updates still to read.

    A run lasts a little over two of waldelta's batches, so that it has as many commits as its share.
    """
    db = bed.new_database()
    duration = min(max(bed.changes // 90_000, 1), 11)
    run_pgbench(db, "--initialize", "--scale", max(bed.rows // 1_000_000, 1))
    db.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    wd = bed.new_waldelta(db)
    pipeline = bed.own(Pipeline(wd, partial(check, wd)))
    baseline, rates, lags, peaks = [], [], [], []

    def prepare() -> None:
        db.sql("VACUUM")
        pipeline.settle()
        update = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid > {0} AND aid <= {0} + 100"
        commit_all(db, map(update.format, range(0, backlog, 100)))
        os.sync()

    for _ in range(bed.runs):
        prepare()
        baseline.append(beside_recvlogical(pipeline, duration))

        prepare()
        service = wd.start()
        rates.append(throughput(db, duration))
        ended = time.perf_counter()
        wd.sync()
        lags.append(time.perf_counter() - ended)
        peaks.append(resident_memory(service.popen.pid)[0])
        service.stop()
        pipeline.check()
    yield (ours := Figure(f"{CLIENTS} clients for {duration} s, beside waldelta", rates, "tps"))
    yield (theirs := Figure("the same beside pg_recvlogical", baseline, "tps"))
    yield ratio("beside waldelta / beside pg_recvlogical", ours, theirs, at_least=0.9)
    yield Figure("from pgbench's end until the lake has it all", lags, "s")
    yield memory(peaks)


def pgbench_behind(bed: Testbed) -> Iterator[Figure]:
    """Both readers start behind, and catch up beside pgbench."""
    return pgbench(bed, bed.changes)
