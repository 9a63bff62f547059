"""What tables without changes cost."""

from collections.abc import Iterator
from functools import partial
from urllib.parse import unquote

from pyarrow import parquet

from bench.backlog import Backlog
from bench.replica import Pipeline
from bench.report import Figure, memory, ratio, seconds
from bench.testbed import Testbed
from bench.workload import TRANSACTION_SIZE, Orders
from harness.commit_log import CommitLog
from harness.proxies import HttpProxy
from harness.service import Waldelta

BUSY = 20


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
