"""Catching up on other tables, changes, options and stores. Each is sized to a few seconds a run."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from urllib.parse import unquote

from bench.backlog import Backlog
from bench.measure import Run
from bench.replica import Pipeline, Replica
from bench.report import MIB, Figure, mebibytes, memory, ratio, seconds
from bench.testbed import Testbed
from bench.workload import CENTS, TEXT, TRANSACTION_SIZE, Column, Shape
from harness import proxies
from harness.proxies import HttpProxy

DELAY = proxies.delay(0.03)

UUID = Column("uid", "uuid", "md5(i::text)::uuid", TEXT.format("CAST({0} AS text)"))
EMAIL = Column("email", "text", "left(md5(i::text), 8) || '.' || i || '@example.com'", TEXT)
WIDE = tuple(
    column
    for n in range(23)
    for column in (
        Column(f"count{n}", "int", f"hashint8(i + {n}) & 1023"),
        Column(f"reference{n}", "bigint", f"hashint8(i * {n + 2}) & 16777215"),
        Column(f"price{n}", "numeric(12,2)", f"(hashint8(i * {n + 30}) & 65535) * 0.01", CENTS),
        Column(f"label{n}", "text", f"'label-' || to_hex(hashint8(i * {n + 60}))", TEXT),
    )
)
# 100 KB that Postgres cannot compress, and so stores out of line.
BODY = Column(
    "body",
    "text",
    "(SELECT string_agg(encode(sha512(int8send(i * 800 + n)), 'hex'), '') FROM generate_series(1, 800) n)",
    "octet_length({0}) + ascii(md5({0}))",
)


def some(count: int) -> int:
    """At least one transaction's worth."""
    return max(count, TRANSACTION_SIZE)


def stream(backlog: Backlog, baseline: Sequence[Run]) -> Iterator[Figure]:
    yield mebibytes(f"{backlog.changes:,} changes: in the stream", [backlog.bytes])
    yield seconds("pg_recvlogical to /dev/null", baseline)


def costs(
    label: str, runs: Sequence[Run], written: Sequence[int], backlog: Backlog, baseline: Sequence[Run]
) -> Iterator[Figure]:
    rates = [(backlog.bytes + size) / MIB / run.seconds for run, size in zip(runs, written, strict=True)]
    yield (ours := seconds(f"{label}: catching up", runs))
    yield ratio(f"{label} / pg_recvlogical", ours, seconds("", baseline))
    yield mebibytes(f"{label}: written to the lake", written)
    yield Figure(f"{label}: stream and written bytes", rates, "MiB/s")
    yield memory([run.peak for run in runs], f"{label}: peak resident memory")


def race(bed: Testbed, pipelines: Mapping[str, Pipeline], transactions: Iterable[str]) -> Iterator[Figure]:
    backlog = Backlog(list(pipelines.values()), transactions)
    baseline = []
    for _ in range(bed.runs):
        baseline.append(backlog.discard())
        for pipeline in pipelines.values():
            backlog.replay(pipeline)
    yield from stream(backlog, baseline)
    for label, pipeline in pipelines.items():
        yield from costs(label, backlog.runs[pipeline], backlog.written[pipeline], backlog, baseline)


def keyed_by(key: Column, bed: Testbed) -> Iterator[Figure]:
    """The keys are in no order, so every data file spans all of them."""
    orders = bed.new_orders(bed.rows // 10, Shape((key,), key))
    return race(bed, {f"{key.type} keys": bed.new_replica(orders)}, orders.mixtures(bed.changes // 5))


uuid_keys, text_keys = partial(keyed_by, UUID), partial(keyed_by, EMAIL)


def wide(bed: Testbed) -> Iterator[Figure]:
    orders = bed.new_orders(some(bed.rows // 100), Shape(WIDE))
    return race(bed, {"100 columns": bed.new_replica(orders)}, orders.mixtures(some(bed.changes // 20)))


def toast(bed: Testbed) -> Iterator[Figure]:
    """Half of the rows are updated. Their large values are not in the stream, and come from the lake."""
    orders = bed.new_orders(some(bed.rows // 5000), Shape((BODY,)))
    replica, keys = bed.new_replica(orders), orders.live_keys(orders.last_key // 2)
    parts = (keys[start : start + TRANSACTION_SIZE] for start in range(0, len(keys), TRANSACTION_SIZE))
    return race(bed, {"unchanged 100 KB values": replica}, map(orders.updates, parts))


def hot_key(bed: Testbed) -> Iterator[Figure]:
    orders = bed.new_orders(bed.rows // 10)
    transactions = (
        f"DO $$BEGIN FOR n IN 1..{TRANSACTION_SIZE} LOOP {orders.updates([1])}; END LOOP; END$$"
        for _ in range(bed.changes // 5 // TRANSACTION_SIZE)
    )
    return race(bed, {"one hot key": bed.new_replica(orders)}, transactions)


def one_row(bed: Testbed) -> Iterator[Figure]:
    """The usual mixture, with each change in a transaction of its own."""
    orders = bed.new_orders(bed.rows // 10)

    def transactions() -> Iterator[str]:
        for _ in range(bed.changes // 200):
            yield from (orders.updates([key]) for key in orders.live_keys(6))
            yield orders.deletes(orders.live_keys(1))
            yield from (orders.inserts(1) for _ in range(3))

    return race(bed, {"one-row transactions": bed.new_replica(orders)}, transactions())


def modes(bed: Testbed) -> Iterator[Figure]:
    """The plain mirror is the yardstick for the other variants too. The identity is the default."""
    orders = bed.new_orders(bed.rows // 10)
    replicas = {
        "mirror": bed.new_replica(orders),
        "change feed": bed.new_replica(orders, change_feed=True),
        "history": bed.new_replica(orders, mode="history"),
        "changelog": bed.new_replica(orders, mode="changelog"),
    }
    return race(bed, replicas, orders.mixtures(bed.changes // 5))


def append(bed: Testbed) -> Iterator[Figure]:
    """Postgres sends `append` only the inserts of a mixture. Inserts alone give both modes the same bytes."""
    orders = bed.new_orders(bed.rows // 10)
    mirror, appended = bed.new_replica(orders), bed.new_replica(orders, mode="append")
    inserts = (orders.inserts(TRANSACTION_SIZE) for _ in range(bed.changes // 2 // TRANSACTION_SIZE))
    for label, transactions in (("inserts", inserts), ("mixed changes", orders.mixtures(bed.changes // 5))):
        backlog = Backlog([mirror, appended], transactions)
        for _ in range(bed.runs):
            backlog.replay(mirror)
            backlog.replay(appended)
        yield (baseline := seconds(f"{backlog.changes:,} {label}: mirror", backlog.runs[mirror]))
        yield (ours := seconds(f"{backlog.changes:,} {label}: append", backlog.runs[appended]))
        yield ratio(f"{label}: append / mirror", ours, baseline, at_most=1)
        yield memory([run.peak for run in backlog.runs[appended]], f"{label}: append's peak resident memory")


def requests_for_each_commit(replica: Replica, proxy: HttpProxy) -> Iterator[Figure]:
    """A running service that is never idle, over 25 commits: that takes in one Delta checkpoint."""
    replica.wd.config["batch"] = {"interval": "100ms"}
    service = replica.wd.start()
    proxy.rules.clear()
    commits = proxy.on(proxies.commits("orders", "batch"), DELAY)
    proxy.on(proxies.anything, DELAY)

    def feed_until(count: int) -> tuple[int, float]:
        while len(commits.hits) < count:
            if not service.running:
                raise RuntimeError(service.log()[-4000:])
            replica.orders.commit(replica.orders.mixture(10))
            time.sleep(0.02)
        return len(proxy.requests), time.perf_counter()

    (first, started), (last, ended) = feed_until(2), feed_until(27)
    replica.wd.sync()
    service.stop()
    replica.check()
    own = sum("/_waldelta/" not in unquote(request.target) for request in proxy.requests[first:last])
    yield Figure("streaming: requests for each commit", [own / 25], at_most=6)
    yield Figure("streaming: requests for each batch's checkpoint and cut", [(last - first - own) / 25])
    yield Figure("streaming: from one commit to the next", [1000 * (ended - started) / 25], "ms")


def minio(bed: Testbed) -> Iterator[Figure]:
    """Each request waits 30 ms. A bucket cannot be rewound, so each run has its own, with its own slot."""
    orders, store = bed.new_orders(bed.rows // 10), bed.new_minio()
    proxy = bed.cleanup.enter_context(HttpProxy(store.port))
    replicas = []
    for _ in range(bed.runs):
        store.attach(wd := bed.new_waldelta(orders.db), proxy.port)
        replicas.append(bed.own(Replica(wd, orders)))
    local = bed.new_replica(orders)
    for replica in replicas:
        replica.settle()
    backlog = Backlog([local], orders.mixtures(bed.changes // 5))

    proxy.on(proxies.anything, DELAY)
    baseline, runs, written, requests, commits = [], [], [], [], []
    for replica in replicas:
        baseline.append(backlog.discard())
        version = replica.location.open().version()
        proxy.requests.clear()
        runs.append(replica.timed("run", "--once"))
        requests.append(len(proxy.requests))
        written.append(sum(int(request.headers.get("content-length", 0)) for request in proxy.requests))
        commits.append(replica.location.open().version() - version)
        replica.check()
    yield from stream(backlog, baseline)
    yield from costs("MinIO, 30 ms away", runs, written, backlog, baseline)
    yield Figure("catching up: requests, start-up included", requests)
    yield Figure("catching up: commits", commits)
    yield from requests_for_each_commit(replicas[-1], proxy)
