"""Formats as people save them, and the types that their values get."""

import gzip
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import pyarrow
import pytest
from pyarrow import parquet

from harness.oracle import READERS
from harness.pipes import FilePipe, lines

CLEAN = "id,unit_price,sold_on,zip,note\n1,1234.5,2026-01-31,01067,Müller\n2,0.25,2026-02-01,10115,\n"
GERMAN = "id;unit_price;sold_on;zip;note\n1;1.234,50;31.01.2026;01067;Müller\n2;0,25;01.02.2026;10115;\n"
CSV_FILES = {
    "clean": CLEAN,
    "bom_crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old_mac": CLEAN.replace("\n", "\r"),
    "utf16_tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "german": GERMAN,
    "header": CLEAN.replace("id,unit_price,sold_on,zip", " ID ,Unit Price,Sold-On,ZIP"),
    "empty_rows": "\n" + CLEAN.replace("\n2", "\n\n,,,,\n2") + ",,,,\n\n",
    "title": "Sales, January;;;;\n;;;;\n" + GERMAN,
    "sep_line": "sep=;\n" + GERMAN,
    "american": 'id,unit_price,sold_on,zip,note\n1,"1,234.50",1/31/2026,01067,Müller\n2,0.25,2/1/2026,10115,',
    "trailing": CLEAN.replace("\n", ",\n"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
}
ORDERS = [{"id": 1, "user": {"name": "Zoë"}, "tags": ["a"]}, {"id": 2, "user": {"name": "]}"}, "tags": []}]
JSON_FILES = {
    "lines": lines(ORDERS),
    "bom_crlf": "\ufeff" + lines(ORDERS).decode().replace("\n", "\r\n\r\n"),
    "array": json.dumps(ORDERS, indent=2, ensure_ascii=False),
    "pretty": "\n".join(json.dumps(order, indent=4) for order in ORDERS),
    "joined": "".join(map(json.dumps, ORDERS)),
    "commas": lines(ORDERS).replace(b"\n", b",\n"),
    "utf16": json.dumps(ORDERS, ensure_ascii=False).encode("utf-16"),
}


def load_each(wd, files, code=0, **options):
    pipes = {name: FilePipe(wd, f"raw.{name}", **options) for name in files}
    for name, content in files.items():
        pipes[name].put("file", content)
    wd.once(code)
    return pipes


def test_a_csv_as_people_save_it_gives_the_rows_of_a_clean_one(wd):
    for name, pipe in load_each(wd, CSV_FILES, format="csv").items():
        assert pipe.rows("id", "unit_price", "sold_on", "zip", "note", "_rescued") == [
            (1, 1234.5, date(2026, 1, 31), "01067", "Müller", None),
            (2, 0.25, date(2026, 2, 1), "10115", None, None),
        ], name
        assert len(pipe.types()) == 6, name


def test_json_as_people_save_it_gives_the_rows_of_json_lines(wd):
    for name, pipe in load_each(wd, JSON_FILES).items():
        assert pipe.rows("id", "user", "tags") == [tuple(order.values()) for order in ORDERS], name


@pytest.mark.parametrize(
    ("content", "option", "value", "expected"),
    [
        ("id,v\n1,01/02/2026\n", "date_format", "%d/%m/%Y", date(2026, 2, 1)),
        ("id;v\n1;1.234\n", "decimal", ",", 1234),
        ('id,v\n1,"1,234"\n', "decimal", ".", 1234),
        ("Report,,May,\nid,v,a,b\n1,x,y,z\n", "skip_rows", 1, "x"),
        ("id;v;a,b,c\n1;x;y,z,z\n", "delimiter", ";", "x"),
        ("id,v,größe\n1,é,1\n".encode("cp1252"), "encoding", "windows-1252", "é"),
    ],
)
def test_an_ambiguous_csv_waits_with_a_message_that_names_the_option(wd, content, option, value, expected):
    pipe = FilePipe(wd, format="csv")
    assert f"csv.{option}" in pipe.load(content, "doubt.csv", code=3)
    assert "doubt.csv" in pipe.status()["reason"] and pipe.status()["rows"] == 0

    pipe.options["csv"] = {option: value}
    wd.once()

    assert pipe.rows("id", "v") == [(1, expected)]


def test_a_bad_csv_row_is_rejected_with_its_bytes_and_costs_no_other(wd):
    pipe = FilePipe(wd, format="csv")
    pipe.load(b'id,v\n1,a\n2,b,c\n3\n4,\xe9\n5,"two\nlines"\nid,v\n6,"open\n7,x\n')

    assert pipe.rows("id", "v") == [(1, "a"), (5, "two\nlines")]
    assert [row["record"] for row in pipe.rejected()] == [b"2,b,c", b"3", b"4,\xe9", b'6,"open\n7,x']
    assert "csv.encoding" in pipe.rejected()[2]["reason"] and pipe.status()["rejected"] == 4


def test_codes_and_long_ids_are_never_retyped_into_other_values(wd):
    pipe = FilePipe(wd, format="csv")
    pipe.load("n,code,huge,id,x\n1,007,12345678901234567890123,9007199254740993,0.5\n")
    pipe.load("n,code,huge,id,x\n2,8,1,1.23457E+15,9007199254740993\n3,+49,2,0042,0.1234567890123456789\n")

    assert pipe.rows("n", "code", "huge", "id", "x") == [
        (1, "007", "12345678901234567890123", 9007199254740993, 0.5),
        (2, "8", "1", None, None),
        (3, "+49", "2", None, None),
    ]
    assert pipe.rescued() == [
        {"id": "0042", "x": "0.1234567890123456789"},
        {"id": "1.23457E+15", "x": "9007199254740993"},
    ]


def test_declared_types_hold_their_values_exactly_and_the_rest_is_rescued(wd):
    schema = {
        "n": "integer",
        "price": "decimal(20,2)",
        "at": "timestamp",
        "ms": "epoch_millis",
        "doc": "json",
    }
    pipe = FilePipe(wd, schema=schema | {"raw": "binary", "at_home": "struct<lat: double, open: boolean>"})
    pipe.load(
        '{"n": "07", "price": 123456789012345678.99, "at": "2026-01-31T13:00:00+01:00", "ms": 1500,'
        ' "doc": {"a": [1.10]}, "raw": "AAE=", "at_home": {"lat": 1, "open": "yes"}}\n'
        '{"n": 3000000000, "price": 0.005, "at": "soon", "doc": "x", "at_home": 4}'
    )

    assert pipe.rows("n", "price", "at", "ms", "doc", "raw", "at_home") == [
        (
            7,
            Decimal("123456789012345678.99"),
            datetime(2026, 1, 31, 12, tzinfo=UTC),
            datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC),
            '{"a": [1.10]}',
            b"\0\1",
            {"lat": 1.0, "open": True},
        ),
        (None, None, None, None, '"x"', None, None),
    ]
    assert pipe.rescued() == [{"n": "3000000000", "price": "0.005", "at": "soon", "at_home": "4"}]


@pytest.mark.parametrize("options", [{}, {"key": ["id"], "change_feed": True}])
def test_nested_values_stay_nested_and_gain_fields_for_every_reader(wd, options):
    pipe = FilePipe(wd, **options)
    pipe.load([{"id": 1, "user": {"name": "a", "age": 3}, "lines": [{"sku": "x"}], "z": 1}])
    pipe.load([{"id": 2, "User": {"vip": True, "age": "old"}, "lines": [{"n": 2}, None], "z": 9, "new": 1.5}])

    expected = [
        (1, {"name": "a", "age": 3, "vip": None}, [{"sku": "x", "n": None}], None),
        (2, {"name": None, "age": None, "vip": True}, [{"sku": None, "n": 2}, None], 1.5),
    ]
    for step in ("as written", "compacted"):
        for reader in READERS:
            assert pipe.rows("id", "user", "lines", "new", reader=reader) == expected, (step, reader)
        # The statistics of a column after a struct are its own.
        assert pipe.location().query("SELECT id FROM t WHERE z = 9").to_pylist() == [{"id": 2}]
        wd.run("maintain")
    assert len(pipe.location().open().file_uris()) == 1
    assert pipe.rescued() == [{"user": '{"vip": true, "age": "old"}'}]


def test_new_columns_can_be_rescued_or_stop_their_file(wd):
    rescuing = FilePipe(wd, "raw.rescuing", schema={"id": "long"}, new_columns="rescue")
    stopping = FilePipe(wd, "raw.stopping", new_columns="stop")
    stopping.load([{"id": 1}])
    rescuing.put("a", [{"id": 1, "extra": [1]}])

    assert '"extra"' in stopping.load([{"id": 2, "extra": 1}], code=3)
    assert (rescuing.rescued(), stopping.rows("id")) == ([{"extra": "[1]"}], [1])
    stopping.options["schema"] = {"extra": "long"}
    wd.once()
    assert stopping.rows("id", "extra") == [(1, None), (2, 1)]


def test_odd_names_and_records_past_the_limits_lose_nothing(wd):
    pipe = FilePipe(wd)
    deep, too_deep = ("[" * levels + "]" * levels for levels in (190, 50_000))
    pipe.load(
        f'{{"id": 1, "a b": 1, "ID": 2, "_rescued": 3, "": 4, "deep": {deep}}}\n'
        + json.dumps({"id": 2} | {f"c{n}": n for n in range(1500)})
        + f'\n{{"id": "{"x" * (20 << 20)}"}}\n[1]\n{{"id": NaN}}\n{{"id": 3}}'
        + f'\n{{"id": 4, "deep": {too_deep}}}\n{{"id": 5, "half": "\\ud83d"}}'
    )

    assert pipe.rows("id", "a_b") == [(1, 1), (2, None), (3, None)]
    odd, wide = pipe.rescued()
    assert odd == {"ID (again)": "2", "_rescued": "3", "": "4"}
    assert len(pipe.types()) == 1001 and len(wide) == 1500 - 997 and wide["c1499"] == "1499"
    assert [row["reason"][:20] for row in pipe.rejected()] == [
        "it is longer than 16",
        "it is not a JSON obj",
        *["it is not valid JSON"] * 3,
    ]


def as_parquet(table):
    parquet.write_table(table, output := io.BytesIO())
    return output.getvalue()


def test_parquet_keeps_its_types_and_a_later_file_may_have_others(wd):
    pipe = FilePipe(wd, format="parquet")
    first = {
        "id": pyarrow.array([1], pyarrow.int32()),
        "big": pyarrow.array([2**64 - 1], pyarrow.uint64()),
        "at": pyarrow.array([1000], pyarrow.timestamp("ns", "Europe/Berlin")),
        "kind": pyarrow.array(["a"]).dictionary_encode(),
        "point": [{"x": float("inf"), "raw": b"\xff"}],
        "prices": pyarrow.array([[Decimal("1.50")]]),
    }
    pipe.load(as_parquet(pyarrow.table(first)))
    second = first | {
        "id": pyarrow.array([2], pyarrow.int64()),
        "at": pyarrow.array([1001], pyarrow.timestamp("ns", "UTC")),
        "tags": pyarrow.array([[("k", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    }
    pipe.load(as_parquet(pyarrow.table(second)))

    at = datetime(1970, 1, 1, 0, 0, 0, 1, UTC)
    same = (2**64 - 1, at, "a", {"x": float("inf"), "raw": b"\xff"}, [Decimal("1.50")])
    assert pipe.rows(*second) == [(1, *same, None), (2, *same, [{"key": "k", "value": 1}])]
    assert pipe.rescued() == [{"at": "1970-01-01T00:00:00.000001001Z"}]


@pytest.mark.long
def test_avro_and_compressed_files_load_and_damaged_ones_wait(wd):
    avro, text, columnar = (FilePipe(wd, f"raw.{it}", format=it) for it in ("avro", "json", "parquet"))
    schema = {"type": "record", "name": "r", "fields": [{"name": "id", "type": "long"}]}
    fastavro.writer(output := io.BytesIO(), schema, [{"id": n} for n in range(9000)], codec="deflate")
    packed = gzip.compress(lines({"id": n} for n in range(200_000)))
    avro.put("whole", output.getvalue())
    avro.put("cut", output.getvalue()[:-100])
    text.put("a.json.zst", pyarrow.compress(lines([{"id": -1}]), "zstd", asbytes=True))
    text.put("b.json.gz", packed[:-1000])
    text.put("c.json.gz", gzip.compress(lines([{"id": -2}])) + gzip.compress(lines([{"id": -3}])))
    text.put("bomb.json.zst", pyarrow.compress(b"\n" * (80 << 20), "zstd", asbytes=True))
    columnar.put("cut", as_parquet(pyarrow.table({"id": [1]}))[:-5])

    log = wd.once(code=3)

    assert "cut short" in log and "1,000 times its size" in log and "as Parquet" in log
    assert (avro.rows("id"), text.rows("id")) == (list(range(9000)), [-3, -2, -1])
    text.load(packed, "b.json.gz", code=3)
    assert text.rows("id") == list(range(-3, 200_000))


def test_sparks_times_empty_arrays_stray_quotes_and_boms_change_no_value(wd):
    spark, empty = FilePipe(wd, "raw.spark", format="parquet"), FilePipe(wd, "raw.empty")
    quotes = FilePipe(wd, "raw.quotes", format="csv", csv={"encoding": "windows-1252"})
    ends = [datetime(1, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)]
    table = pyarrow.table({"id": range(10_000), "span": [{"at": ends[n % 2]} for n in range(10_000)]})
    parquet.write_table(table, output := io.BytesIO(), use_deprecated_int96_timestamps=True)
    spark.put("a", output.getvalue())
    empty.put("a", [{"id": 1, "tags": [], "user": {"id": 1, "roles": []}}])
    quotes.load('\ufeffid,v\n1,"say ""Müller"""\n2,"Heroes" (live)\n3,"abc\n4,"d\n5,5" nail\n')

    assert spark.rows("id", "span")[:2] == [(0, {"at": ends[0]}), (1, {"at": ends[1]})]
    assert len(spark.location().open().file_uris()) == 1
    assert empty.rows("user", "_rescued") == [({"id": 1}, None)]
    assert quotes.rows("id", "v") == [(1, 'say "Müller"'), (5, '5" nail')] and len(quotes.rejected()) == 2
