"""Topics, with confluent-kafka as the producer."""

import base64
import json
from datetime import date, datetime
from decimal import Decimal

import pytest
from confluent_kafka import Consumer, TopicPartition

from harness.certificates import Certificate
from harness.kafka import Front, Registry
from harness.pipes import FilePipe, Pipe
from harness.privacy import SECRET, assert_hidden
from harness.system import eventually


def test_every_codec_is_read_once_and_the_group_shows_the_offsets(wd, broker):
    pipe = Pipe(wd, kafka=broker.create("t", 20), source_columns=True)
    for number, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        broker.send("t", {"id": number, "pad": "x" * 999}, b"{broken", codec=codec, partition=number % 2)
        wd.once()
    wd.spawn("run")
    broker.send("t", [{"id": 5}, {"id": 6}], partition=0)
    wd.sync()

    places = [(0, 0), (1, 0), (0, 2), (1, 2), (0, 4), (0, 6), (0, 6)]
    assert pipe.rows("id", "_partition", "_offset") == [(n, *place) for n, place in enumerate(places)]
    assert [row["record"] for row in pipe.rejected()] == [b"{broken"] * 5
    assert pipe.rejected()[0]["origin"].endswith("partition 0, offset 1") and pipe.status()["lag"] == 0
    group = Consumer(broker.settings(group_id="waldelta.raw.t"))
    eventually("the group has it", lambda: group.committed([TopicPartition("t", 0)], 10)[0].offset == 7)
    group.close()


def test_tombstones_delete_and_older_records_replace_no_newer_one(wd, broker):
    pipe = Pipe(wd, kafka=broker.create("t"), key=["id"], order_by="at")
    broker.send("t", *({"id": n, "at": 5, "v": "first"} for n in range(5)), {"id": 0, "at": 4, "v": "late"})
    wd.once()
    broker.send("t", {"id": 0, "at": 3, "v": "late"}, {"id": 1, "at": 5, "v": "second"}, {"at": 9}, {"id": 1})
    for key in ("2", '{"id": 3}', "99", "not a number"):
        broker.send("t", None, key=key)
    broker.send("t", {"id": 3, "at": 1, "v": "back"})
    wd.once()

    assert pipe.rows("id", "v") == [(0, "first"), (1, "second"), (3, "back"), (4, "first")]
    assert len(pipe.rejected()) == 3


def test_a_new_table_starts_at_an_offset_a_time_or_the_end(wd, broker):
    starts = [("earliest", 0), ("latest", 4), ("1", 1), ("2026-01-01T01:00:00+01:00", 2)]
    starts.append(("2099-01-01T00:00:00Z", 4))
    with Front(broker) as front:
        front.offsets_at[1_767_225_600_000] = 2
        kafka = broker.create("t")
        broker.send("t", *({"id": number} for number in range(4)))
        pipes = [Pipe(wd, f"raw.t{n}", kafka=kafka | {"start": it}) for n, (it, _) in enumerate(starts)]
        wd.once()
        broker.send("t", {"id": 4})
        wd.once()

    for pipe, (_, first) in zip(pipes, starts, strict=True):
        assert pipe.rows("id") == list(range(first, 5))


def test_a_partition_that_is_added_is_read_from_its_beginning(wd, broker):
    with Front(broker) as front:
        pipe = Pipe(wd, kafka=broker.create("t", 2) | {"start": "latest"})
        broker.send("t", {"id": 1}, partition=1)
        front.hides_second_partition = True
        wd.spawn("run")
        wd.sync()
        broker.send("t", {"id": 0}, partition=0)
        wd.sync()
        assert pipe.rows("id") == [0]

        front.hides_second_partition = False

        eventually("it is found", lambda: pipe.rows("id") == [0, 1])


@pytest.mark.parametrize(
    ("gap", "words"), [("expired", "offsets 1 to 1 of partition 0"), ("anew", "made anew")]
)
def test_a_gap_stops_the_pipe_until_it_is_accepted_and_then_leaves_a_trace(wd, broker, gap, words):
    pipe = Pipe(wd, kafka=broker.create("t"))
    broker.send("t", {"id": 0})
    wd.once()
    if gap == "expired":
        broker.send("t", {"id": 1})
        broker.send("t", {"id": 2}, {"id": 3})
        broker.expire("t", 0, before=2)
    else:
        broker.delete("t")
        broker.create("t")
        broker.send("t", {"id": 2}, {"id": 3})

    assert words in wd.once(code=3) and words in wd.run("check", code=3).stdout
    assert "--discard-history" in wd.run("resync", "raw.t", code=3).stderr
    assert (pipe.rows("id"), pipe.status()["state"]) == ([0], "failed")
    pipe.options["kafka"]["on_gap"] = "skip"
    wd.once()
    wd.once()
    assert pipe.rows("id") == [0, 2, 3] and [words in row["reason"] for row in pipe.rejected()] == [True]
    wd.run("resync", "raw.t", "--discard-history")
    assert pipe.rows("id") == [2, 3]


def test_a_topic_that_is_made_anew_under_a_running_pipe_is_not_read_on(wd, broker):
    pipe = Pipe(wd, kafka=broker.create("t"))
    broker.send("t", {"id": 0})
    wd.spawn("run")
    wd.sync()

    broker.delete("t")
    broker.create("t")
    broker.send("t", {"id": 1}, {"id": 2})

    assert "made anew" in pipe.wait_for_state("failed")
    assert pipe.rows("id") == [0]


def test_a_range_of_a_topic_is_backfilled(wd, broker):
    pipe = Pipe(wd, kafka=broker.create("t"), source_columns=True, exclude_columns=["v"])
    broker.send("t", *({"v": n} for n in range(3)))
    wd.once()
    broker.send("t", {"v": 3})
    del pipe.options["exclude_columns"]

    wd.run("resync", "raw.t", "--range", "_offset=2..")
    wd.once()

    assert pipe.rows("_offset", "v") == [(0, None), (1, None), (2, 2), (3, 3)]


@pytest.mark.long
def test_a_broker_that_is_down_stalls_only_its_own_pipe(wd, broker):
    topic, files = Pipe(wd, "raw.topic", kafka=broker.create("t")), FilePipe(wd)
    wd.spawn("run")
    wd.sync()
    broker.stop()
    assert "kafka.brokers" in topic.wait_for_state("stalled")

    files.put("a", [{"id": 1}])
    wd.run("wait", "raw.t", "--timeout", "60s")
    broker.start()
    broker.send("t", {"id": 2})
    wd.sync()

    assert (files.rows("id"), topic.rows("id")) == ([1], [2])


@pytest.mark.long
def test_tls_and_sasl_work_and_a_password_is_never_shown(wd, broker, tmp_path):
    authority = Certificate.self_signed(tmp_path, "authority")
    with Front(broker, authority.issue("broker", "subjectAltName=IP:127.0.0.1"), SECRET):
        broker.options = {"security.protocol": "SASL_SSL", "ssl.ca.location": str(authority.file)}
        broker.options |= {"sasl.mechanism": "PLAIN", "sasl.username": "lake", "sasl.password": SECRET}
        pipe = Pipe(wd, kafka=broker.create("t"))
        broker.send("t", {"id": 1})
        wd.config["log"] = {"level": "debug"}
        outputs = [wd.once()]
        for options, words in [
            ({"sasl.password": SECRET + "?"}, "SASL"),
            ({"sasl.pasword": SECRET}, "sasl.pasword"),
            ({"isolation.level": "read_uncommitted"}, "sets itself"),
        ]:
            pipe.options["kafka"]["options"] = broker.options | options
            done = wd.run("check", code=3)
            outputs += [done.stdout, done.stderr]
            assert words in done.stdout

    assert pipe.rows("id") == [1]
    assert_hidden(wd, *outputs)


def record(**fields):
    return {"type": "record", "name": "r", "fields": [{"name": k, "type": v} for k, v in fields.items()]}


def test_avro_follows_the_registrys_schemas_and_rejects_what_fits_none(wd, broker):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    first, second = record(id="long", price=price), record(id="long", price=price, note=["null", "string"])
    with Registry(f"lake:{SECRET}") as registry:
        kafka = broker.create("t") | {"schema_registry": registry.url.replace(SECRET, SECRET + "x")}
        pipe = Pipe(wd, kafka=kafka, format="avro", key=["id"])
        one, two, three = (registry.encode(first, {"id": n, "price": Decimal("1.25")}) for n in (1, 2, 3))
        newer = registry.encode(second, {"id": 4, "price": Decimal("-0.01"), "note": "new"})
        bad = [two[:-1], two + b"\x02", b"\0\0\0\0\x63\x02", b"plain"]
        broker.send("t", one, *bad, two, three, newer)
        broker.send("t", None, key=registry.encode(record(id="long"), {"id": 3}))
        process = wd.spawn("run")
        assert "401" in pipe.wait_for_state("stalled")
        process.stop()
        kafka["schema_registry"] = registry.url
        wd.once()

    old = Decimal("1.25")
    assert pipe.rows("id", "price", "note") == [(1, old, None), (2, old, None), (4, Decimal("-0.01"), "new")]
    assert [row["record"] for row in pipe.rejected()] == bad
    assert_hidden(wd)


def change(op, before=None, after=None):
    decimal = {"scale": "2", "connect.decimal.precision": "9"}
    fields = [
        {"field": "id", "type": "int32"},
        {
            "field": "total",
            "type": "bytes",
            "name": "org.apache.kafka.connect.data.Decimal",
            "parameters": decimal,
        },
        {"field": "day", "type": "int32", "name": "io.debezium.time.Date"},
        {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
        {"field": "doc", "type": "string"},
    ]
    schema = {"type": "struct", "fields": [{"field": it, "fields": fields} for it in ("before", "after")]}
    return {"schema": schema, "payload": {"op": op, "before": before, "after": after, "source": {}}}


def test_debeziums_records_keep_a_mirror(wd, broker):
    pipe = Pipe(wd, kafka=broker.create("t"), format="debezium", key=["id"])
    total = base64.b64encode((-1999).to_bytes(2, signed=True)).decode()
    row = {"total": total, "day": 1, "at": 1_500_000, "doc": "long"}
    broker.send("t", change("r", after=row | {"id": 0}), change("t"))
    broker.send("t", *(change("c", after=row | {"id": n}) for n in (1, 2, 3)))
    wd.once()
    broker.send(
        "t",
        change("u", after=row | {"id": 1, "day": 2, "doc": "__debezium_unavailable_value"}),
        change("u", {"id": 2}, row | {"id": 4}),
        change("d", {"id": 3, "doc": ""}),
        None,
        json.dumps({"op": "c", "after": {"id": 5}}).encode(),
        {"id": 6},
    )
    wd.once()

    at = datetime(1970, 1, 1, 0, 0, 1, 500_000)
    assert pipe.rows("id", "total", "day", "at", "doc") == [
        (1, Decimal("-19.99"), date(1970, 1, 3), at, "long"),
        (4, Decimal("-19.99"), date(1970, 1, 2), at, "long"),
        (5, None, None, None, None),
    ]
    assert [row["record"] for row in pipe.rejected()] == [b'{"id": 6}']
