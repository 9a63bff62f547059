"""Helper threads shape the chunks of a large input ahead of their turn, which must change no row."""

import json
from datetime import date

import pytest

from harness.kafka import Registry
from harness.pipes import FilePipe, Pipe

CHUNK = 4096
COUNT = 10 * CHUNK


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_records_keep_their_order_and_the_first_chunk_with_a_field_decides_its_type(wd, kind):
    late = {2 * CHUNK: 1, 3 * CHUNK - 1: 1.5, 3 * CHUNK: 2, 4 * CHUNK: 3, COUNT - 1: 4}
    records = [{"id": n % 1000, "n": n, "late": late.get(n)} for n in range(COUNT)]
    texts = [
        json.dumps(it) if kind == "json" else f"{it['id']},{it['n']},{it['late'] or ''}" for it in records
    ]
    broken = [5000, 15_000, 30_000]
    for n in broken:
        texts[n] = "broken"
    content = "\n".join(["id,n,late"] * (kind == "csv") + texts)
    appended, keyed = FilePipe(wd, format=kind), FilePipe(wd, "raw.keyed", format=kind, key=["id"])
    keyed.put("a", content)
    appended.load(content)

    assert appended.rows("n", "late") == [(n, late.get(n)) for n in range(COUNT) if n not in broken]
    assert sorted(int(it["origin"].split()[2]) - 1 for it in appended.rejected()) == broken
    assert keyed.rows("n") == list(range(COUNT - 1000, COUNT)) and not appended.rescued()


def test_the_chunks_after_one_that_shows_a_spelling_are_read_in_that_spelling(wd):
    # By themselves, the later cells would be a thousandth as much, or an error.
    cells = {2 * CHUNK: '"1.000,5",13/01/2026', 3 * CHUNK: "1.234,01/02/2026", 4 * CHUNK: "2.500,03/02/2026"}
    pipe = FilePipe(wd, format="csv", schema={"n": "long", "price": "double", "day": "date"})
    pipe.load("n,price,day\n" + "".join(f"{n},{cells.get(n, '7,')}\n" for n in range(COUNT)))

    assert [row[1:] for row in pipe.rows("n", "price", "day") if row[1:] != (7, None)] == [
        (1000.5, date(2026, 1, 13)),
        (1234, date(2026, 2, 1)),
        (2500, date(2026, 2, 3)),
    ]


def test_a_late_chunk_that_fails_keeps_the_whole_file_out(wd):
    pipe = FilePipe(wd, schema={"n": "long"}, new_columns="stop")
    records = [{"n": n} | ({"extra": 1} if n == 5 * CHUNK else {}) for n in range(COUNT)]

    assert '"extra"' in pipe.load(records, code=3) and pipe.rows("n") == []
    pipe.options["new_columns"] = "add"
    wd.once()
    assert pipe.rows("n") == list(range(COUNT))


def test_a_chunk_whose_rows_are_too_large_for_a_helper_is_loaded_in_its_turn(wd):
    sizes = {3 * CHUNK: 9 << 20, 6 * CHUNK: 9 << 20}
    pipe = FilePipe(wd)
    pipe.load([{"n": n, "text": "x" * sizes.get(n, 1)} for n in range(COUNT)])

    assert [(n, len(text)) for n, text in pipe.rows("n", "text")] == [
        (n, sizes.get(n, 1)) for n in range(COUNT)
    ]


def test_a_truncation_in_a_late_chunk_removes_only_the_rows_before_it(wd):
    changes = [{"op": "t"} if n == 5 * CHUNK + 9 else {"op": "c", "after": {"n": n}} for n in range(COUNT)]
    pipe = FilePipe(wd, format="debezium", key=["n"])
    pipe.load(changes)

    assert pipe.rows("n") == list(range(5 * CHUNK + 10, COUNT))


def test_a_topics_backlog_keeps_its_order_and_takes_up_a_late_schema(wd, broker):
    fields = [{"name": name, "type": "long"} for name in ("id", "n", "late")]
    first, second = ({"type": "record", "name": "r", "fields": fields[:count]} for count in (2, 3))
    with Registry("lake:password") as registry:
        pipe = Pipe(wd, kafka=broker.create("t") | {"schema_registry": registry.url}, format="avro")
        keyed = Pipe(wd, "raw.keyed", kafka=pipe.options["kafka"], format="avro", key=["id"])
        records = [{"id": n % 1000, "n": n, "late": n if n > 5 * CHUNK else None} for n in range(COUNT)]
        broker.send("t", *(registry.encode(second if it["late"] else first, it) for it in records))
        wd.once()

    assert pipe.rows("n", "late") == [(it["n"], it["late"]) for it in records]
    assert keyed.rows("n") == list(range(COUNT - 1000, COUNT))
