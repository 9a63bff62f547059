"""Kills the service while producers write to a pipe of each kind and retry, and while the broker and the
store go down. At the end each table must hold every acknowledged record exactly once.
"""

import argparse
import json
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from harness.kafka import Broker
from harness.pipes import TOKEN, HttpPipe, Pipe, lines
from harness.service import Waldelta
from harness.stores import Minio
from harness.system import eventually

PARTITIONS = 16
KEYS = 500


def parcel(source: str, number: int) -> tuple[list[dict[str, Any]], bytes]:
    """A few records, now and then with a new field, and their lines with a broken one among them."""
    dice = random.Random(f"{source} {number}")
    records: list[dict[str, Any]] = [
        {"id": f"{source}/{number}/{row}", "key": dice.randrange(KEYS), "at": dice.randrange(1 << 40)}
        | {"nested": {f"f{number // 200}": row}}
        for row in range(dice.randint(1, 8))
    ]
    return records, lines(records) + (f"broken {source}/{number}\n".encode() if number % 10 == 0 else b"")


class Producer:
    """Sends its parcels in order, each until it is acknowledged."""

    def __init__(self, name: str, send: Callable[[int, bytes], object], pause: float) -> None:
        self.name, self.send, self.pause = name, send, pause
        self.acknowledged = self.retries = 0

    def run(self, done: threading.Event) -> None:
        while not done.wait(self.pause):
            while True:
                try:
                    self.send(self.acknowledged, parcel(self.name, self.acknowledged)[1])
                    break
                except (OSError, HTTPException):
                    self.retries += 1
                    time.sleep(0.05)
            self.acknowledged += 1

    def lines(self) -> list[bytes]:
        return [
            line for number in range(self.acknowledged) for line in parcel(self.name, number)[1].splitlines()
        ]


def post(pipe: HttpPipe, channel: str, number: int, body: bytes) -> None:
    with closing(HTTPConnection(pipe.wd.config["ingest"]["listen"], timeout=150)) as connection:
        path = f"/v1/pipes/{pipe.name}/rows?channel={channel}&offset={number}"
        connection.request("POST", path, body, {"Authorization": f"Bearer {TOKEN}"})
        response = connection.getresponse()
        answer = response.read()
    if response.status in (429, 503):
        raise ConnectionError
    assert response.status == 200, answer


def upload(store: Minio, bucket: str, number: int, body: bytes) -> None:
    """A retry overwrites the file with the same bytes."""
    try:
        store.signed("PUT", f"/{bucket}/drop/{random.Random(number).random()}.json", body)
    except AssertionError as refusal:
        raise ConnectionError from refusal


def produce(client: Any, number: int, body: bytes) -> None:
    failures = []
    for line in body.splitlines():
        client.produce(
            "events", line, partition=number % PARTITIONS, on_delivery=lambda it, _: failures.append(it)
        )
    assert client.flush(120) == 0 and not any(failures), failures


def topic_lines(broker: Broker) -> list[bytes]:
    """All that the topic has, which includes what a producer's retry has doubled."""
    consumer = Consumer(broker.settings(group_id="judge", enable_partition_eof=True))
    consumer.assign([TopicPartition("events", number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
    values, ends = [], 0
    while ends < PARTITIONS:
        message = consumer.poll(30)
        assert message is not None
        ends += bool(message.error())
        values += [] if message.error() else [message.value() or b""]
    consumer.close()
    return values


def check(pipe: Pipe, sent: list[bytes]) -> None:
    records = [json.loads(line) for line in sent if line.startswith(b"{")]
    if "key" in pipe.options:
        records = list({it["key"]: it for it in sorted(records, key=lambda it: it["at"])}.values())
    found = pipe.rows("id", "key", "at", "nested", "_rescued")
    stored = Counter(
        (*row[:3], *((k, v) for k, v in row[3].items() if v is not None), row[4]) for row in found
    )
    expected = Counter((it["id"], it["key"], it["at"], *it["nested"].items(), None) for it in records)
    assert stored == expected, (pipe.name, list(expected - stored)[:5], list(stored - expected)[:5])
    broken = Counter(line for line in sent if not line.startswith(b"{"))
    assert Counter(row["record"] for row in pipe.rejected()) == broken, pipe.name
    print(f"{pipe.name}: {len(found)} rows and {broken.total()} rejected records, as sent")


def await_progress(producer: Producer) -> None:
    before = producer.acknowledged
    eventually("a request is acknowledged", lambda: producer.acknowledged > before)


def disturb(
    wd: Waldelta, broker: Broker, store: Minio, producer: Producer, kills: int, dice: random.Random
) -> Counter[str]:
    outages: Counter[str] = Counter()
    for number in range(1, kills + 1):
        process = wd.spawn("run")
        # However slow the machine is, most kills must hit a process that is loading.
        if number % 4:
            await_progress(producer)
        # Some rounds are long enough for compaction and vacuum.
        time.sleep(dice.uniform(1, 3) if number % 10 == 0 else dice.uniform(0, 0.4))
        if dice.random() < 0.08:
            server: Broker | Minio = broker if dice.random() < 0.5 else store
            outages[type(server).__name__] += 1
            server.stop()
            time.sleep(dice.uniform(0.1, 2))
            server.start()
            time.sleep(dice.uniform(0, 1))
        assert process.running, process.log()
        process.kill()
        assert "panicked" not in process.log() and "has failed" not in process.log(), process.log()
        if dice.random() < 0.1:
            # The lock stays, or each of these would cost a wait for the lease.
            for folder in filter(Path.is_dir, wd.cache.glob("pipes-*/*")):
                shutil.rmtree(folder)
        if number % 50 == 0:
            print(f"{number} kills", flush=True)
    return outages


def soak(wd: Waldelta, broker: Broker, store: Minio, kills: int, seed: int) -> None:
    bucket, kafka = store.attach(wd), broker.create("events", PARTITIONS)
    wd.config["lake"]["retention"] = "30s"
    upserts = {"key": ["key"], "order_by": "at"}
    topics = [Pipe(wd, "raw.topic", kafka=kafka), Pipe(wd, "raw.topic_upserts", kafka=kafka, **upserts)]
    files = Pipe(wd, "raw.files", files={"url": f"s3://{bucket}/drop", "interval": "200ms"})
    requests = [
        HttpPipe(wd, "raw.requests"),
        HttpPipe(wd, "raw.request_upserts", change_feed=True, **upserts),
    ]
    to_topic = Producer("kafka", partial(produce, broker.producer(enable_idempotence=True)), 0.03)
    to_files = Producer("files", partial(upload, store, bucket), 0.2)
    channels = {
        pipe: [Producer(name, partial(post, pipe, name), 0.02) for name in "abc"] for pipe in requests
    }
    producers, done = (
        [to_topic, to_files, *(it for own in channels.values() for it in own)],
        threading.Event(),
    )

    threads = ThreadPoolExecutor(len(producers))
    running = [threads.submit(producer.run, done) for producer in producers]
    try:
        outages = disturb(wd, broker, store, producers[-1], kills, random.Random(seed))
    finally:
        done.set()
        service = wd.spawn("run")
        for thread in running:
            thread.result(180)
    wd.sync()
    service.stop()

    in_topic = topic_lines(broker)
    assert set(in_topic) == set(to_topic.lines())
    for pipe in topics:
        check(pipe, in_topic)
    check(files, to_files.lines())
    for pipe, own in channels.items():
        check(pipe, [line for producer in own for line in producer.lines()])
    retries = sum(producer.retries for producer in producers)
    print(f"{kills} kills, {retries} retries, and these outages: {dict(outages)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.pipe_soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    home = Path(tempfile.mkdtemp(prefix="waldelta-soak-"))
    print(f"seed {args.seed}; after a failure the logs stay in {home}", flush=True)
    with ExitStack() as cleanup:
        wd, store = Waldelta(None, home), Minio()
        cleanup.callback(store.destroy)
        cleanup.callback(wd.close)
        soak(wd, cleanup.enter_context(Broker()), store.start(), args.kills, args.seed)
    shutil.rmtree(home)


if __name__ == "__main__":
    main()
