"""What tables without changes cost."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from pyarrow import parquet

from bench.backlog import Backlog
from bench.measure import cpu_seconds, resident_memory
from bench.replica import Pipeline
from bench.report import Figure, memory, ratio, seconds
from bench.testbed import Testbed
from bench.workload import TRANSACTION_SIZE, Orders, commit_all
from harness import oracle
from harness.commit_log import CommitLog
from harness.proxies import HttpProxy
from harness.service import Waldelta

BUSY = 20
CHANGES_TO_ONE = 20
IDLE_SECONDS = 10


def check_busy(wd: Waldelta, tables: list[Orders]) -> None:
    for orders in tables:
        orders.check(wd.location(orders.name))


def check_idle(wd: Waldelta, names: list[str]) -> None:
    """They all have the same rows, in one commit. A Delta reader would take too long to open them all."""
    expected = wd.db.sql(f"SELECT * FROM {names[0]} ORDER BY id")
    for name in names:
        log = CommitLog(wd.location(name).uri)
        files = [log.table / add["path"] for commit in log.commits() for add in commit.actions("add")]
        rows = [row for file in files for row in parquet.ParquetFile(file).read().to_pylist()]
        if sorted(tuple(row.values())[: len(expected[0])] for row in rows) != expected:
            raise AssertionError(f"{log.table} differs from the source")


def many_tables(bed: Testbed) -> Iterator[Figure]:
    """Pipelines of all tables and of the busy ones take the same changes, from one database.

    A third, of all tables, has its lake in MinIO, where the requests of one whole run are counted.
    """
    db = bed.new_database()
    total = min(max(bed.rows // 1000, 2 * BUSY), 1000)
    busy = [Orders(db, max(bed.rows // 10 // BUSY, 1000), name=f"busy_{n}") for n in range(BUSY)]
    idle = [Orders(db, 10, name=f"idle_{n}").name for n in range(total - BUSY)]
    store = bed.new_minio()
    proxy = bed.cleanup.enter_context(HttpProxy(store.port))

    configured = [bed.new_waldelta(db) for _ in range(3)]
    configured[0].config["tables"] = [{"name": "busy_*"}]
    store.attach(configured[2])
    alone, among, remote = (bed.own(Pipeline(wd, partial(check_busy, wd, busy))) for wd in configured)
    transactions = range(bed.changes // TRANSACTION_SIZE)
    backlog = Backlog([alone, among], (busy[n % BUSY].mixture(TRANSACTION_SIZE) for n in transactions))
    for _ in range(bed.runs):
        backlog.replay(alone)
        backlog.replay(among)
    check_idle(among.wd, idle)
    yield (baseline := seconds(f"{backlog.changes:,} changes to {BUSY} tables alone", backlog.runs[alone]))
    yield (ours := seconds(f"the same among {total:,} tables", backlog.runs[among]))
    yield ratio(f"{total:,} tables / {BUSY} tables", ours, baseline, at_most=1.2)
    yield memory([run.peak for run in backlog.runs[among]])
    yield seconds(f"first copy of {total:,} tables", [among.first_copy])
    yield memory([among.first_copy.peak], "first copy: peak resident memory")

    remote.wd.config["lake"]["options"] = store.options(proxy.port)
    remote.timed("run", "--once")
    remote.check()
    for kind, target in (("busy", None), ("idle", 0)):
        count = sum(f"/{kind}_" in unquote(request.target) for request in proxy.requests)
        yield Figure(f"store requests for {kind} tables, start-up included", [count], at_most=target)
    yield Figure("store requests in all", [len(proxy.requests)])


def bytes_written(pid: int) -> int:
    """To files, however soon they are deleted. The process's sockets do not count."""
    return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0])


def costs_of(bed: Testbed, count: int) -> dict[str, float]:
    db, names = bed.new_database(), [f"small_{n}" for n in range(count)]
    table = """CREATE TABLE {0} (id int PRIMARY KEY, name text, amount int);
               INSERT INTO {0} SELECT g, md5(g::text), g FROM generate_series(1, 10) g"""
    commit_all(db, map(table.format, names))
    wd = bed.new_waldelta(db)
    pipeline = Pipeline(wd, partial(check_idle, wd, names))
    try:
        pipeline.check()
        service = wd.start()
        pid = service.popen.pid

        def change() -> None:
            db.sql("UPDATE small_7 SET amount = amount + 1 WHERE id = 1")
            wd.sync()

        change()
        before = bytes_written(pid)
        for _ in range(CHANGES_TO_ONE):
            change()
        written = (bytes_written(pid) - before) / CHANGES_TO_ONE
        oracle.assert_equal(db, ("public", "small_7"), wd.location("small_7"))

        # A source that commits anything at all has each catalog poll read every table's signature.
        backends = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND application_name = 'waldelta'"
        pids = [backend for (backend,) in db.sql(backends, [db.name])]
        busy = -sum(map(cpu_seconds, pids))
        for _ in range(IDLE_SECONDS):
            db.sql("SELECT txid_current()")
            time.sleep(1)
        busy += sum(map(cpu_seconds, pids))
        peak = max(pipeline.first_copy.peak, resident_memory(pid)[0])
        service.stop()
    finally:
        pipeline.discard()
    run = pipeline.first_copy
    return {
        "time": run.seconds,
        "cpu": run.cpu,
        "written": written,
        "peak": peak,
        "polls": busy / IDLE_SECONDS,
    }


def small_tables(bed: Testbed) -> Iterator[Figure]:
    """One run with a table of ten rows for each 1,000 rows of the large table, and one with a tenth."""
    most = bed.rows // 1000
    few, many = costs_of(bed, most // 10), costs_of(bed, most)
    for key, label, unit, scale, target in (
        ("time", "first copy", "s", 1, None),
        ("cpu", "CPU for the first copy", "s", 1, 12),
        ("written", "written for a change to one", "KiB", 1 / 1024, 1.5),
    ):
        yield (baseline := Figure(f"{label} of {most // 10:,} tables", [few[key] * scale], unit))
        yield (ours := Figure(f"the same of {most:,} tables", [many[key] * scale], unit))
        yield ratio(f"{most:,} tables / {most // 10:,} tables", ours, baseline, at_most=target)
    yield Figure(f"the source's CPU for polling {most:,} tables", [100 * many["polls"]], "%")
    yield memory([int(many["peak"])])
