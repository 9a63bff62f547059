"""Pipes: files against DuckDB's conversion to Parquet, and topics, requests and upserts against files."""

import itertools
import json
import os
import random
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import quantiles
from typing import Any

import duckdb
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from bench.measure import Run, cpu_seconds, resident_memory, timed
from bench.report import Figure, mebibytes, memory, ratio, seconds
from bench.testbed import Testbed
from harness.kafka import Broker
from harness.pipes import TOKEN, FilePipe, HttpPipe, Pipe
from harness.service import Waldelta

EVENTS = """SELECT n AS id, (hash(n) % 1000000)::int AS user_id,
                   ['view', 'click', 'cart', 'buy'][n % 4 + 1] AS kind,
                   '/products/' || hash(n, 1) % 50000 AS page, md5(n::text)[:12] AS session,
                   hash(n, 2) % 100000 / 100 AS amount, n % 3 = 0 AS mobile,
                   strftime(timestamp '2026-01-01' + to_seconds(n), '%Y-%m-%dT%H:%M:%SZ') AS "at"
            FROM range(?, ?) events(n)"""
FILES = 10
CLIENTS = 16
REQUEST_RECORDS = 10_000
# The broker keeps 5 MiB of each partition.
PARTITION_RECORDS = 20_000


@cache
def events(home: Path, count: int, kind: str) -> Path:
    """A folder of files."""
    folder, share = home / f"{count}-{kind}", count // FILES
    folder.mkdir()
    for number in range(FILES):
        duckdb.execute(
            f"COPY ({EVENTS}) TO '{folder}/{number}.{kind}'", [number * share, (number + 1) * share]
        )
    return folder


def event_lines(bed: Testbed, count: int) -> Iterator[bytes]:
    for file in sorted(events(bed.home, count, "json").iterdir()):
        with file.open("rb") as lines:
            yield from lines


def new_waldelta(bed: Testbed) -> Waldelta:
    shutil.rmtree(bed.home / "piped", ignore_errors=True)
    wd = Waldelta(None, bed.home / "piped")
    wd.config["batch"] = {}
    bed.cleanup.callback(wd.close)
    return wd


def check(pipe: Pipe, count: int) -> None:
    digest = 'SELECT count(*), sum(id), sum(user_id), sum(length(page)), count("at") FROM '
    found = tuple(column[0].as_py() for column in pipe.location().query(digest + "t").columns)
    if found != duckdb.execute(f"{digest} ({EVENTS})", [0, count]).fetchone():
        raise AssertionError(f"{pipe.name} has {found}, which is not the {count} events")


def load(bed: Testbed, count: int, **options: Any) -> Run:
    wd = new_waldelta(bed)
    pipe = Pipe(wd, **options)
    run = timed(wd.command("run", "--once"), wd.environment)
    check(pipe, count)
    return run


def load_files(bed: Testbed, count: int, kind: str, **options: Any) -> Run:
    return load(bed, count, files={"url": str(events(bed.home, count, kind))}, format=kind, **options)


def convert(bed: Testbed, count: int, kind: str) -> float:
    folder, output = events(bed.home, count, kind), bed.home / "converted.parquet"
    os.sync()
    started = time.perf_counter()
    duckdb.execute(f"COPY (FROM '{folder}/*.{kind}') TO '{output}'")
    elapsed = time.perf_counter() - started
    output.unlink()
    return elapsed


def rate(label: str, count: int, runs: list[Run]) -> Figure:
    return Figure(label, [count / run.seconds for run in runs], "/s")


def flatness(label: str, runs: list[Run], tenth: Run) -> Iterator[Figure]:
    yield memory([run.peak for run in runs], f"{label}: peak resident memory")
    yield mebibytes(f"{label}: the same for a tenth of the input", [tenth.peak])


def files(bed: Testbed) -> Iterator[Figure]:
    count = bed.rows
    for kind in ("json", "csv"):
        rounds = [
            (
                convert(bed, count, kind),
                load_files(bed, count, kind),
                load_files(bed, count, kind, key=["id"]),
            )
            for _ in range(bed.runs)
        ]
        baseline, appends, upserts = map(list, zip(*rounds, strict=True))
        yield (ours := seconds(f"{kind}: loading {count:,} records", appends))
        yield (theirs := Figure(f"{kind}: DuckDB converts them to Parquet", baseline, "s"))
        yield ratio(f"{kind}: loading / converting", ours, theirs, at_most=1.25)
        yield (appended := rate(f"{kind}: appended", count, appends))
        yield (upserted := rate(f"{kind}: upserted", count, upserts))
        yield ratio(f"{kind}: upserted / appended", upserted, appended, at_least=0.7)
        yield from flatness(f"{kind} appends", appends, load_files(bed, count // 10, kind))
        yield from flatness(f"{kind} upserts", upserts, load_files(bed, count // 10, kind, key=["id"]))


def beside_files(bed: Testbed, label: str, run: Callable[[], Run], tenth: Run) -> Iterator[Figure]:
    pairs = [(load_files(bed, bed.rows, "json"), run()) for _ in range(bed.runs)]
    yield (ours := rate(label, bed.rows, [own for _, own in pairs]))
    yield (baseline := rate("the same records from files", bed.rows, [run for run, _ in pairs]))
    yield ratio(f"{label} / files", ours, baseline, at_least=0.7)
    yield from flatness(label, [own for _, own in pairs], tenth)


def fill_topic(bed: Testbed, broker: Broker, count: int) -> dict[str, Any]:
    kafka, producer = broker.create(f"events{count}", -(-count // PARTITION_RECORDS)), broker.producer()
    for number, line in enumerate(event_lines(bed, count)):
        producer.produce(kafka["topic"], line, partition=number // PARTITION_RECORDS)
        if number % PARTITION_RECORDS == 0:
            producer.flush()
    producer.flush()
    return kafka


def discard_topic(broker: Broker, topic: str, count: int) -> float:
    consumer = Consumer(broker.settings(group_id="discard", fetch_queue_backoff_ms=10))
    started = time.perf_counter()
    consumer.assign(
        [TopicPartition(topic, it, OFFSET_BEGINNING) for it in range(-(-count // PARTITION_RECORDS))]
    )
    while count > 0:
        count -= len(consumer.consume(min(count, 10_000), 60))
    elapsed = time.perf_counter() - started
    consumer.close()
    return elapsed


def kafka(bed: Testbed) -> Iterator[Figure]:
    with Broker() as broker:
        whole, tenth = (fill_topic(bed, broker, count) for count in (bed.rows, bed.rows // 10))
        small = load(bed, bed.rows // 10, kafka=tenth)
        yield from beside_files(bed, "from Kafka", partial(load, bed, bed.rows, kafka=whole), small)
        elapsed = discard_topic(broker, whole["topic"], bed.rows)
        yield Figure("confluent-kafka discards them", [bed.rows / elapsed], "/s")


def post(pipe: HttpPipe, body: bytes) -> None:
    with closing(HTTPConnection(pipe.wd.config["ingest"]["listen"], timeout=120)) as connection:
        connection.request("POST", f"/v1/pipes/{pipe.name}/rows", body, {"Authorization": f"Bearer {TOKEN}"})
        response = connection.getresponse()
        if response.status != 200:
            raise AssertionError(response.read())


def bodies(lines: Iterator[bytes], records: int) -> list[bytes]:
    return list(iter(lambda: b"".join(itertools.islice(lines, records)), b""))


def post_all(bed: Testbed, count: int, requests: list[bytes]) -> Run:
    pipe = HttpPipe(new_waldelta(bed))
    del pipe.wd.config["ingest"]["interval"]
    service = pipe.start()
    os.sync()
    started, pid = time.perf_counter(), service.popen.pid
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(partial(post, pipe), requests))
    run = Run(time.perf_counter() - started, *resident_memory(pid), cpu_seconds(pid))
    service.stop()
    check(pipe, count)
    return run


def acknowledgements(bed: Testbed, pipe: HttpPipe, requests: list[bytes]) -> list[float]:
    """The p99 of each run, in milliseconds. A request is due each 10 ms, and is timed from then."""

    def send(due: float, body: bytes) -> float:
        time.sleep(max(due - time.perf_counter(), 0))
        post(pipe, body)
        return 1000 * (time.perf_counter() - due)

    tails = []
    for _ in range(bed.runs):
        started = time.perf_counter() + 0.1
        with ThreadPoolExecutor(4 * CLIENTS) as clients:
            delays = list(clients.map(send, (started + it / 100 for it in itertools.count()), requests))
        tails.append(quantiles(delays, n=100, method="inclusive")[98])
    return tails


def http(bed: Testbed) -> Iterator[Figure]:
    count = bed.rows // 10
    whole, tenth = (bodies(event_lines(bed, it), REQUEST_RECORDS) for it in (bed.rows, count))
    yield from beside_files(
        bed, "over HTTP", partial(post_all, bed, bed.rows, whole), post_all(bed, count, tenth)
    )

    lines = list(event_lines(bed, count))
    for interval in ("1ms", "100ms"):
        appends, upserts = HttpPipe(wd := new_waldelta(bed)), HttpPipe(wd, "raw.keyed", key=["id"])
        wd.config["ingest"]["interval"] = interval
        service = upserts.start()
        for body in tenth:
            post(upserts, body)
        tails = acknowledgements(bed, appends, bodies(iter(lines[: count // 2]), 1000))
        yield Figure(f"100,000 appends/s, interval {interval}: p99", tails, "ms", at_most=10)
        updates = iter(random.Random(1).sample(lines, count * 3 // 20))
        tails = acknowledgements(bed, upserts, bodies(updates, 300))
        yield Figure(f"30,000 random upserts/s, interval {interval}: p99", tails, "ms", at_most=50)
        yield memory([resident_memory(service.popen.pid)[0]])
        service.stop()
        check(upserts, count)


def many_files(bed: Testbed) -> Iterator[Figure]:
    """Each has one record."""
    count, wd = bed.rows // 10, new_waldelta(bed)
    pipe = FilePipe(wd)
    for number in range(count):
        (folder := pipe.folder / str(number // 1000)).mkdir(exist_ok=True)
        (folder / f"{number}.json").write_text(json.dumps({"id": number}))
    first = timed(wd.command("run", "--once"), wd.environment)
    pipe.put("one more", [{"id": count}])
    second = timed(wd.command("run", "--once"), wd.environment)
    if pipe.rows("id") != list(range(count + 1)):
        raise AssertionError("a file is missing or doubled")
    yield seconds(f"loading {count:,} files", [first])
    yield seconds("finding and loading one more", [second])
    yield mebibytes("the record of loaded files", [sum(it.stat().st_size for it in wd.lake.rglob("*.files"))])
    yield memory([first.peak, second.peak])
