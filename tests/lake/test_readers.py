"""What other engines find in the files and the log."""

import json
import math
import struct
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import chdb
import polars
import pyarrow.parquet
import pytest

from harness import duck, filters
from harness.commit_log import CommitLog, statistics
from harness.system import eventually


@pytest.fixture
def log(wd):
    return CommitLog(wd.location("t").uri)


@pytest.fixture
def copied(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text);
              INSERT INTO t SELECT i, md5(i::text) FROM generate_series(1, 5000) i""")
    wd.once()


def added(log, after=-1):
    return [add for commit in log.commits(after) for add in commit.actions("add")]


def test_clickhouse_reads_a_table_with_deletion_vectors(db, wd, log, copied, monkeypatch):
    for divisor in (7, 11):
        db.sql(f"""UPDATE t SET v = 'changed by {divisor}' WHERE id % {divisor} = 0;
                   DELETE FROM t WHERE id % {divisor} = 1""")
        wd.once()
    assert any(add.get("deletionVector") for add in added(log))

    monkeypatch.chdir(wd.lake)  # embedded ClickHouse reads files under its working directory

    def clickhouse(columns):
        result = chdb.query(f"SELECT {columns} FROM deltaLakeLocal('{log.table}')", "JSONCompact")
        return sorted(map(tuple, json.loads(result.bytes())["data"]))

    assert clickhouse("id, v") == db.sql("SELECT id, v FROM t ORDER BY id")
    assert clickhouse("toInt32(count())") == db.sql("SELECT count(*) FROM t")


def test_copied_and_streamed_files_are_zstd_parquet(db, wd, log, copied):
    db.sql("INSERT INTO t VALUES (0, 'streamed')")
    wd.once()
    assert len(added(log)) >= 2
    for add in added(log):
        file = log.table / add["path"]
        footer = pyarrow.parquet.read_metadata(file)
        groups = map(footer.row_group, range(footer.num_row_groups))
        assert {group.column(n).compression for group in groups for n in range(group.num_columns)} == {"ZSTD"}
        assert add["size"] == file.stat().st_size


def test_update_rewrites_no_data_file(db, wd, log, copied):
    before = {Path(uri).name: Path(uri).read_bytes() for uri in wd.location("t").open().file_uris()}
    version = log.latest()

    db.sql("UPDATE t SET v = 'changed' WHERE id % 500 = 0; DELETE FROM t WHERE id = 1")
    wd.assert_equal("t")

    assert before.keys() <= {Path(uri).name for uri in wd.location("t").open().file_uris()}
    assert all((log.table / name).read_bytes() == content for name, content in before.items())
    adds = added(log, after=version)
    assert sum(statistics(add)["numRecords"] for add in adds if add["path"] not in before) == 10
    assert sum(add["deletionVector"]["cardinality"] for add in adds if add["path"] in before) == 11


AWKWARD_COLUMNS = """id int PRIMARY KEY, big bigint, exact numeric(38,10), single real, wide float8,
                     day date, zoned timestamptz, plain timestamp, words text"""
AWKWARD_ROWS = [
    """9007199254740993, 9999999999999999999999999999.9999999999, 0.1, 'NaN', '9999-12-31',
       '2024-05-06 07:08:09.123999+00', '9999-12-31 23:59:59.999999', repeat('z', 300) || 'a'""",
    """-9223372036854775807, 0, 'NaN', 0.1, '0001-01-01',
       '1969-12-31 23:59:59.999001+00', '2024-05-06 07:08:09.000001', repeat('é', 300)""",
    """0, -1234567890123456789012345678.0000000001, '-Infinity', 1e308, '1970-01-01',
       '2024-05-06 07:08:09.123001+00', '1969-12-31 23:59:59.999999', repeat(chr(1114111), 100)""",
    "NULL, 0.0000000001, 16777217, '-0', NULL, NULL, NULL, ''",
]


@pytest.fixture
def awkward(db, wd):
    """The rows lie together in a copied file, and again each alone in a streamed one."""
    db.sql(f"CREATE TABLE t ({AWKWARD_COLUMNS})")
    for number, row in enumerate(AWKWARD_ROWS * 2):
        db.sql(f"INSERT INTO t VALUES ({number}, {row})")
        if number >= len(AWKWARD_ROWS) - 1:
            wd.once()
    db.sql("DELETE FROM t WHERE id = 3")
    wd.once()


def bound(value, column_type):
    """A statistic as a reader takes it for a column of that type."""
    if pyarrow.types.is_timestamp(column_type):
        moment = datetime.fromisoformat(value)
        return moment if column_type.tz else moment.replace(tzinfo=None)
    if pyarrow.types.is_date(column_type):
        return date.fromisoformat(value)
    if pyarrow.types.is_decimal(column_type):
        return Decimal(value)
    if pyarrow.types.is_float32(column_type):
        return struct.unpack("f", struct.pack("f", float(value)))[0]
    return float(value) if pyarrow.types.is_float64(column_type) else value


def ordered(value):
    """NaN sorts above every number, in Delta as in Postgres."""
    return (1, 0) if isinstance(value, float) and math.isnan(value) else (0, value)


def test_statistics_are_true_bounds_or_absent(log, awkward):
    for add in added(log):
        stats, data = statistics(add), pyarrow.parquet.read_table(log.table / add["path"])
        assert stats["numRecords"] == data.num_rows
        assert "id" in stats["minValues"] and "id" in stats["maxValues"]
        if add.get("deletionVector"):
            assert stats["tightBounds"] is False
        for name, column in zip(data.column_names, data.columns, strict=True):
            values = [ordered(value) for value in column.drop_null().to_pylist()]
            assert stats["nullCount"].get(name) in (None, column.null_count), name
            if (low := stats["minValues"].get(name)) is not None:
                assert all(ordered(bound(low, column.type)) <= value for value in values), (name, low)
            if (high := stats["maxValues"].get(name)) is not None:
                assert all(ordered(bound(high, column.type)) >= value for value in values), (name, high)


def test_filtering_on_any_stored_value_finds_its_rows(db, wd, awkward):
    location = wd.location("t")
    rows = location.scan().collect()
    assert rows.height == db.value("SELECT count(*) FROM t")
    for name, column_type in rows.schema.items():
        for value in rows[name].drop_nulls().unique():
            condition = polars.col(name) == polars.lit(value, column_type)
            found = location.scan().filter(condition).collect()
            assert sorted(found["id"]) == sorted(rows.filter(condition)["id"]), (name, value)


def test_decimal_bounds_are_true_after_a_trip_through_a_double(db, wd, log):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, rate numeric(38,18))")
    rates = [Decimal("0.123456789012345678"), Decimal("0.123456789012345671"), Decimal("-99999.9")]
    for number, rate in enumerate(rates):
        db.sql("INSERT INTO t VALUES (%s, %s)", [number, rate])
        wd.once()

    for add, rate in zip(added(log), rates, strict=True):
        low, high = (statistics(add)[side]["rate"] for side in ("minValues", "maxValues"))
        assert Decimal(float(low)) <= rate <= Decimal(float(high)) and high - low < abs(rate) / 10**12
    # No reader takes the widened bounds for the extremes.
    assert wd.location("t").query("SELECT max(rate) AS m FROM t")["m"].to_pylist() == [rates[0]]
    assert wd.location("t").scan().select(polars.max("rate")).collect().item() == rates[0]
    assert duck.shared().execute("SELECT max(rate) FROM delta_scan(?)", [str(log.table)]).fetchone() == (
        rates[0],
    )


def test_files_have_no_column_index_and_name_their_calendar(db, wd, log):
    """tests/readers shows what Trino and Spark do with files that are otherwise."""
    wd.config["defaults"] = {"change_feed": True}
    db.sql("CREATE TABLE t (id int PRIMARY KEY, day date); INSERT INTO t VALUES (1, '1500-01-01'), (2, NULL)")
    wd.once()
    db.sql("UPDATE t SET day = '-infinity' WHERE id = 2")
    wd.once()
    wd.run("changes", "t", "--format", "parquet", "--output", str(wd.lake / "changes.parquet"))

    footers = [pyarrow.parquet.read_metadata(file) for file in wd.lake.rglob("*.parquet")]
    assert len(footers) >= 4
    for footer in footers:
        chunks = [footer.row_group(0).column(n) for n in range(footer.num_columns)]
        assert {(chunk.has_column_index, chunk.has_offset_index) for chunk in chunks} == {(False, True)}
        assert footer.metadata[b"org.apache.spark.version"] == b"3.0.0"


@pytest.mark.long
def test_duckdb_answers_random_filters_in_every_mode(wd):
    chosen = [
        "mirror_plain",
        "soft_delete_partitioned",
        "history_rewritten",
        "append_clustered",
        "changelog_plain",
    ]
    filters.build(wd, {target: filters.targets()[target] for target in chosen})
    drawn = filters.Filters(wd, filters.Dialect(naive="TIMESTAMP", zoned="TIMESTAMPTZ"), seed=1)

    with closing(duck.connect()) as duckdb:
        duckdb.execute(wd.run("catalog", "--dialect", "duckdb").stdout)
        for target in chosen:
            drawn.assert_answers(
                target, f"public.{target}", lambda query: duckdb.execute(query).fetchone(), 39
            )


def test_properties_follow_the_retention_also_in_an_idle_table(db, wd, copied):
    def durations():
        properties = wd.location("t").open().metadata().configuration
        return {properties[f"delta.{name}RetentionDuration"] for name in ("deletedFile", "log")}

    assert durations() == {"interval 7 days"}
    wd.config["lake"]["retention"] = "30d"
    wd.once()
    wd.once()

    assert durations() == {"interval 30 days"}
    assert (wd.location("t").open().version(), wd.copies("t")) == (1, 1)
    wd.assert_equal("t")


@pytest.mark.long
def test_delta_checkpoint_keeps_the_position_without_the_commits_before_it(db, wd, log, copied):
    wd.config["batch"]["interval"] = "10ms"
    process = wd.start()
    while log.latest() < 26:
        db.sql("UPDATE t SET v = v || '.' WHERE id = 1")
        wd.sync()
    pointer = log.folder / "_last_checkpoint"
    eventually("a Delta checkpoint is written", pointer.exists)
    process.stop()

    version = json.loads(pointer.read_text())["version"]
    txns = [(commit.version, txn) for commit in log.commits() for txn in commit.actions("txn")]
    then, now = [txn for number, txn in txns if number <= version][-1], txns[-1][1]
    stored = pyarrow.parquet.read_table(log.folder / f"{version:020}.checkpoint.parquet")["txn"]
    assert [(txn["appId"], txn["version"]) for txn in stored.to_pylist() if txn] == [
        (then["appId"], then["version"])
    ]

    for old in range(version):
        log.file(old).unlink()
    assert wd.location("t").open(version).transaction_version(then["appId"]) == then["version"]
    assert wd.location("t").open().transaction_version(now["appId"]) == now["version"]
    db.sql("UPDATE t SET v = 'last' WHERE id IN (1, 2)")
    wd.assert_equal("t")
    assert "copy" not in {commit.kind for commit in log.commits()}
