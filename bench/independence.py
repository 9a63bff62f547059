"""How long one table's changes take to reach the lake, while another table has trouble."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from statistics import quantiles
from threading import Event

from bench.measure import CommitWatcher
from bench.replica import Replica
from bench.report import MIB, Figure, ratio
from bench.testbed import Testbed
from bench.workload import Orders, Transaction, commit_all
from harness.postgres import Database
from harness.proxies import TcpProxy
from harness.service import Process, Waldelta
from harness.system import eventually

TRANSACTIONS_PER_SECOND = 100
QUIET_SECONDS = 5
LOCKED_TABLES = 5


def delay_during(replica: Replica, service: Process, trouble: Callable[[], object]) -> float:
    """The p99 from the source's commit to the Delta commit, in milliseconds, while `trouble` runs."""
    orders = replica.orders
    transactions: list[Transaction] = []
    with CommitWatcher(replica.log, service) as watcher, ThreadPoolExecutor(1) as thread:
        running, started = thread.submit(trouble), time.perf_counter()
        while not running.done() or len(transactions) < TRANSACTIONS_PER_SECOND:
            transactions.append(orders.commit(orders.mixture(10)))
            time.sleep(max(0, started + len(transactions) / TRANSACTIONS_PER_SECOND - time.perf_counter()))
        running.result()
        delays = [1000 * (watcher.arrival(one.inner_lsn) - one.committed_at) for one in transactions]
    return quantiles(delays, n=100, method="inclusive")[98]


class Dam(TcpProxy):
    """While closed, it passes only the first MiB of each connection's replies, which keeps a copy running."""

    def __init__(self, upstream: int, host: str) -> None:
        self.open, self.reached = Event(), Event()
        super().__init__(upstream, host)

    def changed(self, reply: bytes, relayed: int) -> bytes:
        if relayed > MIB:
            self.reached.set()
            self.open.wait()
        return reply


def lock_new_tables(db: Database) -> None:
    names = [f"locked_{time.monotonic_ns()}_{n}" for n in range(LOCKED_TABLES)]
    create = "".join(f"CREATE TABLE {name} (id int PRIMARY KEY);" for name in names)
    with db.connect() as connection:
        connection.execute(f"BEGIN; {create} COMMIT; BEGIN; LOCK {', '.join(names)} IN SHARE MODE")
        time.sleep(2 * QUIET_SECONDS)
        connection.execute("COMMIT")


def copy_again(wd: Waldelta, table: str) -> None:
    wd.run("resync", table)
    wd.sync()


def rebuild_while_busy(wd: Waldelta, history: Orders) -> None:
    """The table takes 100 changes a second, so some are waiting for a commit when the rebuild begins."""
    with ThreadPoolExecutor(1) as thread:
        history.commit(history.mixture(10))
        rebuilding = thread.submit(copy_again, wd, history.name)
        while wait([rebuilding], timeout=0.1).not_done:
            history.commit(history.mixture(10))
        rebuilding.result()


def delay_during_replay(replica: Replica, spooled: Orders, changes: int) -> float:
    """The clock starts once the changes are spooled, since they delay whatever follows them in the WAL."""
    wd = replica.wd
    with Dam(wd.db.cluster.port, wd.db.cluster.host) as dam:
        wd.config["source"]["copy_url"] = wd.db.url(port=dam.port)
        service = wd.start()
        wd.run("resync", spooled.name)
        eventually("the copy is under way", dam.reached.is_set)
        commit_all(spooled.db, spooled.mixtures(changes))
        with CommitWatcher(replica.log, service) as watcher:
            watcher.arrival(replica.orders.commit(replica.orders.mixture(10)).inner_lsn)

        def replay() -> None:
            dam.open.set()
            wd.sync()

        delay = delay_during(replica, service, replay)
        service.stop()
    del wd.config["source"]["copy_url"]
    return delay


def independence(bed: Testbed) -> Iterator[Figure]:
    """One table takes 1,000 changes a second. Each trouble lasts until its table is up to date again."""
    db = bed.new_database()
    rows, changes = bed.rows // 5, bed.changes * 3 // 2
    # The history is written from another thread, which needs a connection of its own.
    history = Orders(Database(db.cluster, db.name), rows, name="history")
    others = {"mirror": Orders(db, rows, name="mirror"), "history": history}
    spooled = Orders(db, max(changes // 3, 20_000), name="spooled")
    wd = bed.new_waldelta(db)
    wd.config["batch"] = {"interval": "100ms"}
    wd.config["tables"] = [{"name": "history", "mode": "history"}, {"name": "public.*"}]
    replica = bed.own(Replica(wd, Orders(db, bed.rows // 100)))
    troubles: dict[str, Callable[[], object]] = {
        "alone": partial(time.sleep, QUIET_SECONDS),
        f"while {LOCKED_TABLES} new tables are locked": partial(lock_new_tables, db),
        f"while {rows:,} rows are copied": partial(copy_again, wd, "mirror"),
        f"while a busy history of {rows:,} rows is rebuilt": partial(rebuild_while_busy, wd, history),
    }
    delays: dict[str, list[float]] = defaultdict(list)
    for _ in range(bed.runs):
        service = wd.start()
        replica.orders.commit(replica.orders.mixture(10))
        for label, trouble in troubles.items():
            wd.sync()
            os.sync()
            delays[label].append(delay_during(replica, service, trouble))
        service.stop()
        delays[f"while {changes:,} changes are replayed"].append(
            delay_during_replay(replica, spooled, changes)
        )
    wd.once()
    replica.check()
    spooled.check(wd.location("spooled"))
    for mode, orders in others.items():
        orders.check(wd.location(orders.name), mode)

    yield (alone := Figure("p99 alone", delays.pop("alone"), "ms"))
    for label, samples in delays.items():
        yield (ours := Figure(f"p99 {label}", samples, "ms"))
        yield ratio("that / alone", ours, alone, at_most=2)
