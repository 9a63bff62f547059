"""`partition_by`, `cluster_by` and copy-on-write, as readers meet them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import chdb
import polars
import pyarrow.compute
import pytest
from pyarrow import parquet

from harness import oracle
from harness.other_engine import actions, live_files
from harness.scenarios import BIG, create, delta_types, reason
from harness.system import eventually
from harness.targets import Replica, assert_targets_equal, configure, expected_rows

LAYOUTS = {
    "partitioned": {"partition_by": ["part"]},
    "clustered": {"cluster_by": ["n"]},
    "rewritten": {"deletion_vectors": False},
    "combined": {"partition_by": ["part"], "cluster_by": ["n"], "deletion_vectors": False},
}


def files(wd, target="t"):
    return {Path(uri) for uri in wd.location(target).open().file_uris()}


def files_read(wd, query, target="t"):
    """Counts the data files without which a query fails."""
    query()
    needed = 0
    for file in files(wd, target):
        aside = file.rename(wd.home / "aside")
        try:
            query()
        except Exception:
            needed += 1
        finally:
            aside.rename(file)
    return needed


def clickhouse(wd, target, columns):
    source = f"deltaLakeLocal('{wd.location(target).uri}')"
    result = chdb.query(f"SELECT {columns} FROM {source} ORDER BY id", "JSONCompact")
    return list(map(tuple, json.loads(result.bytes())["data"]))


@pytest.mark.parametrize("vectors", [True, False], ids=["deletion vectors", "copy-on-write"])
@pytest.mark.long
def test_rows_move_between_partitions_with_their_toast_values(db, wd, vectors):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, part text, big text);
               INSERT INTO t SELECT g, 'p' || g % 3, g || {BIG} FROM generate_series(1, 6) g;
               CREATE TABLE bag (part int, n int); ALTER TABLE bag REPLICA IDENTITY FULL;
               INSERT INTO bag VALUES (1, 1), (1, 1), (2, 1), (NULL, 1)""")
    for table in ("t", "bag"):
        configure(wd, table, partition_by=["part"], deletion_vectors=vectors)
    wd.once()

    db.sql("""UPDATE t SET part = 'new' WHERE id < 3; UPDATE t SET part = NULL WHERE id = 3;
              UPDATE t SET part = 'p1' WHERE id = 1; UPDATE t SET id = 7 WHERE id = 4;
              UPDATE bag SET part = 2 WHERE ctid = '(0,1)'; DELETE FROM bag WHERE part IS NULL""")
    assert_targets_equal(wd)
    shutil.rmtree(wd.cache)
    db.sql("""UPDATE t SET id = -id; DELETE FROM t WHERE part = 'p2';
              DELETE FROM bag WHERE part = 1; UPDATE bag SET part = NULL WHERE ctid = '(0,3)'""")
    assert_targets_equal(wd)

    wd.run("verify")
    assert wd.location("t").open().metadata().partition_columns == ["part"]
    assert (wd.copies("t"), wd.copies("bag")) == (1, 1)


HOSTILE = [
    None, "", " ", "a b ", "a/b", "../../up", "100%", "%2F", "a=b", "a+b", "q?x#y", "it's \"so\"",
    "back\\slash", "tab\tline\n", "é日本🙂", "A", "a", "null", "x" * 300,
]  # fmt: skip


def test_every_reader_finds_hostile_partition_values(db, wd, monkeypatch):
    insert = "INSERT INTO t SELECT id + %s, part FROM unnest(%s::text[]) WITH ORDINALITY u (part, id)"
    db.sql("CREATE TABLE t (id int PRIMARY KEY, part text)")
    db.sql(insert, [0, HOSTILE])
    configure(wd, "t", partition_by=["part"])
    wd.once()
    db.sql(insert, [100, HOSTILE])
    db.sql(insert, [200, HOSTILE])
    wd.once()
    db.sql("DELETE FROM t WHERE id BETWEEN 100 AND 110; UPDATE t SET part = '' WHERE id = 201")
    assert_targets_equal(wd)
    wd.run("maintain")
    db.sql("UPDATE t SET id = -id WHERE id % 2 = 0")
    assert_targets_equal(wd)
    wd.run("verify")

    monkeypatch.chdir(wd.lake)  # embedded ClickHouse reads files under its working directory
    assert clickhouse(wd, "t", "id, part") == db.sql("SELECT id, nullif(part, '') FROM t ORDER BY id")
    for value in filter(None, HOSTILE):
        found = wd.location("t").scan().filter(polars.col("part") == value).collect()
        assert sorted(found["id"]) == [
            i for (i,) in db.sql("SELECT id FROM t WHERE part = %s ORDER BY 1", [value])
        ]
    assert all(file.is_relative_to(wd.lake / "public/t") for file in wd.home.rglob("*.parquet"))
    assert wd.copies("t") == 1


def test_partitions_by_each_type_and_by_parts_of_a_time_in_utc(db, wd, monkeypatch):
    db.sql(f"""ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo';
               CREATE TABLE t (id int PRIMARY KEY, small int2, big int8, flag bool, day date, at timestamptz,
                               plain timestamp);
               INSERT INTO t VALUES
                 (1, -1, 9007199254740993, true, '2024-02-29', '2024-01-01 00:30+02',
                  '2024-12-31 23:59:59.999999'),
                 (2, 0, -1, false, '1969-12-31', '1969-12-31 23:59:59.5Z', '1970-01-01'),
                 (3, NULL, NULL, NULL, NULL, NULL, NULL)""")
    configure(wd, "t", "typed", partition_by=["flag", "day", "small", "big"])
    configure(wd, "t", "zoned", partition_by=["year(at)", "month(at)", "day(at)", "hour(at)"])
    configure(wd, "t", "mixed", partition_by=["month(day)", "hour(plain)", "flag"])
    assert_targets_equal(wd)

    db.sql("""INSERT INTO t SELECT id + 10, small, big, flag, day, at, plain FROM t;
              UPDATE t SET day = day + 1, at = at + interval '2 hours', flag = NOT flag WHERE id < 10""")
    assert_targets_equal(wd)
    wd.run("verify")

    derived = [("at_year", "integer"), ("at_month", "string"), ("at_day", "date"), ("at_hour", "string")]
    assert list(delta_types(wd, "zoned").items())[-4:] == derived
    monkeypatch.chdir(wd.lake)
    in_utc = "SELECT id, (at AT TIME ZONE 'UTC')::date::text FROM t ORDER BY id"
    assert clickhouse(wd, "zoned", "id, toString(at_day)") == db.sql(in_utc)


def test_an_infinite_time_lies_in_the_partition_of_the_nearest_bound(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, at timestamptz); INSERT INTO t VALUES (1, 'infinity')")
    configure(wd, "t", partition_by=["year(at)"])
    wd.once()
    db.sql("INSERT INTO t VALUES (2, '-infinity')")
    wd.run("verify")
    rows = wd.location("t").query("SELECT at_year, _rescued FROM t ORDER BY id").to_pylist()
    found = [(row["at_year"], json.loads(row["_rescued"])["at"]) for row in rows]
    assert found == [(9999, "infinity"), (1, "-infinity")]


def test_a_filter_on_a_partition_column_reads_only_that_partition(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, at timestamptz);
              INSERT INTO t SELECT g, make_timestamptz(2020 + g % 5, 6, 1, 0, 0, 0)
              FROM generate_series(1, 100) g""")
    configure(wd, "t", partition_by=["year(at)"])
    wd.once()
    location = wd.location("t")

    def in_deltalake():
        assert location.query("SELECT id FROM t WHERE at_year = 2022").num_rows == 20

    def in_polars():
        assert location.scan().filter(polars.col("at_year") == 2022).collect().height == 20

    assert (len(files(wd)), files_read(wd, in_deltalake), files_read(wd, in_polars)) == (5, 1, 1)


def test_compaction_clusters_rows_so_that_a_filter_reads_one_file(db, wd):
    db.sql("""CREATE TABLE t (id, n, v) AS SELECT g, g * 7919 % 100000, md5(g::text) || md5((-g)::text)
              FROM generate_series(1, 100000) g; ALTER TABLE t ADD PRIMARY KEY (id)""")
    wd.config["batch"]["memory"] = "8MiB"
    entry = configure(wd, "t")
    wd.once()
    entry["cluster_by"] = ["n"]
    db.sql("DELETE FROM t WHERE id % 1000 = 1; UPDATE t SET n = -n WHERE id % 1000 = 2")
    wd.once()
    wd.run("maintain")
    location = wd.location("t")

    stored = sorted(parquet.read_table(file)["n"].to_pylist() for file in files(wd))
    assert len(stored) >= 3
    assert [n for one in stored for n in one] == [n for (n,) in db.sql("SELECT n FROM t ORDER BY n")]

    def in_deltalake():
        assert location.query("SELECT id FROM t WHERE n = 50000")["id"].to_pylist() == [50000]

    def in_polars():
        assert location.scan().filter(polars.col("n") == 50000).collect()["id"].to_list() == [50000]

    assert (files_read(wd, in_deltalake), files_read(wd, in_polars)) == (1, 1)

    clustered = files(wd)
    wd.run("maintain")
    assert files(wd) == clustered
    db.sql("DELETE FROM t WHERE id % 1000 = 3; UPDATE t SET v = 'changed' WHERE id % 1000 = 4")
    wd.run("verify")
    summary = "SELECT count(*) AS a, sum(id) AS b, sum(n) AS c, sum(length(v)) AS d FROM t"
    assert tuple(location.query(summary).to_pylist()[0].values()) == db.sql(summary)[0]
    assert wd.copies("t") == 1


def test_copy_on_write_opens_in_pyarrow_and_rewrites_only_the_files_with_changed_rows(db, wd):
    create(db, "t", rows=100)
    entry = configure(wd, "t", deletion_vectors=False)
    wd.once()
    (first,) = files(wd)
    for low in (101, 201):
        db.sql(f"INSERT INTO t SELECT g, 'v' || g FROM generate_series({low}, {low + 99}) g")
        wd.once()
    by_first_id = {min(parquet.read_table(file)["id"].to_pylist()): file for file in files(wd)}
    assert by_first_id.keys() == {1, 101, 201} and by_first_id[1] == first

    db.sql("UPDATE t SET v = 'changed' WHERE id = 150; DELETE FROM t WHERE id = 151")
    wd.once()
    assert set(by_first_id.values()) - files(wd) == {by_first_id[101]}
    db.sql("UPDATE t SET v = 'again' WHERE id IN (150, 152); DELETE FROM t WHERE id > 200")
    assert_targets_equal(wd)
    assert set(by_first_id.values()) & files(wd) == {first}

    table = wd.location("t").open()
    names, rows = oracle.ordered_rows(table, table.to_pyarrow_table().to_pydict())
    oracle.assert_same("pyarrow", (names, Counter(rows)), expected_rows(wd, entry))
    assert len(list(table.to_pyarrow_dataset().get_fragments(pyarrow.compute.field("id") == 50))) == 1
    assert "deletionVectors" not in (table.protocol().reader_features or [])
    assert not any(action.get("add", {}).get("deletionVector") for action in actions(wd.location("t")))
    assert wd.copies("t") == 1


@pytest.mark.long
def test_compaction_purge_and_truncate_under_each_layout(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, part int, n int, v text);
              INSERT INTO t SELECT g, nullif(g % 3, 0), g * 7 % 50, 'v' FROM generate_series(1, 300) g;
              UPDATE t SET v = 'erased' WHERE id IN (50, 51)""")
    for target, options in LAYOUTS.items():
        configure(wd, "t", target, change_feed=True, **options)
    wd.start()
    wd.sync()
    for step in range(1, 4):
        db.sql(f"""INSERT INTO t VALUES (-{step}, 1, {step}, 'new'); DELETE FROM t WHERE id = {47 + step};
                   UPDATE t SET part = 2, v = 'moved' WHERE id = {48 + step + step % 3 * 10}""")
        wd.sync()
        db.sql(f"INSERT INTO t VALUES ({1000 + step}, 1, NULL, 'new')")
        wd.sync()
    before = {target: len(files(wd, target)) for target in LAYOUTS}

    wd.run("maintain")

    assert_targets_equal(wd)
    for target in LAYOUTS:
        assert len(files(wd, target)) < before[target], target
        oracle.assert_same(
            target, Replica(wd.location(target)).catch_up(), oracle.source_rows(db, ("public", "t"))
        )

    wd.run("maintain", "--purge")

    for file in (wd.lake / "public").rglob("*.parquet"):
        assert "erased" not in repr(parquet.ParquetFile(file).read().to_pydict()), file
    db.sql("UPDATE t SET part = 1, n = -n WHERE id % 2 = 0")
    assert_targets_equal(wd)
    db.sql("TRUNCATE t; INSERT INTO t VALUES (1, 5, 1, 'last')")
    assert_targets_equal(wd)
    # The purge took the first copy out of the log, and no other has come since.
    assert {wd.copies(target) for target in LAYOUTS} == {0}


def test_vacuum_leaves_exactly_the_live_files_under_each_layout(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, part text, n int);
              INSERT INTO t SELECT g, 'a/%' || g % 3, -g FROM generate_series(1, 30) g""")
    for target, options in LAYOUTS.items():
        configure(wd, "t", target, **options)
    wd.config["lake"]["retention"] = "1s"
    wd.start()
    wd.sync()
    db.sql("UPDATE t SET part = 'moved' WHERE id % 3 = 0 OR id = 1; UPDATE t SET n = id")
    wd.sync()

    def only_live_files_remain():
        wd.run("maintain")
        stored = {file for file in wd.lake.rglob("*.parquet") if file.parent.name != "_delta_log"}
        return stored == {file for target in LAYOUTS for file in files(wd, target)}

    eventually("the replaced files are vacuumed", only_live_files_remain)
    db.sql("DELETE FROM t WHERE id < 5")
    assert_targets_equal(wd)


def test_a_changed_layout_rebuilds_the_target(db, wd):
    db.sql(
        "CREATE TABLE t (id int PRIMARY KEY, a int, b text); INSERT INTO t VALUES (1, 1, 'x'), (2, 1, 'y')"
    )
    entry = configure(wd, "t")
    wd.once()
    changes = [{"partition_by": ["a"]}, {"partition_by": ["b", "a"]}, {"partition_by": []}]
    for copies, change in enumerate([*changes, {"deletion_vectors": False}], start=2):
        entry |= change
        db.sql("UPDATE t SET a = a + 1 WHERE id = 1")
        assert_targets_equal(wd)
        assert wd.location("t").open().metadata().partition_columns == entry["partition_by"]
        assert wd.copies("t") == copies
    db.sql("DELETE FROM t WHERE id = 1")
    assert_targets_equal(wd)
    assert not any(add.get("deletionVector") for add in live_files(wd.location("t")))


def test_a_layout_that_cannot_be_is_refused_and_one_that_lost_its_column_fails(db, wd):
    db.sql(
        "CREATE TABLE t (id int PRIMARY KEY, ratio float8, region text); CREATE TABLE u (id int PRIMARY KEY)"
    )
    for table, option, value, word in [
        ("t", "partition_by", "absent", "absent"),
        ("t", "partition_by", "ratio", "ratio"),
        ("t", "partition_by", "day(region)", "region"),
        ("t", "partition_by", "week(id)", "week"),
        ("t", "cluster_by", "absent", "absent"),
        ("u", "partition_by", "id", "partition_by"),
    ]:
        wd.config["tables"] = [{"name": f"public.{table}", option: [value]}]
        assert word in wd.once(code=2), value
        assert not list(wd.lake.rglob("*.json")) and not db.sql("SELECT 1 FROM pg_replication_slots"), value

    wd.config["tables"] = [{"name": "public.t", "partition_by": ["region"]}]
    wd.once()
    db.sql("ALTER TABLE t RENAME region TO area")
    wd.once(code=3)
    assert "region" in reason(wd, "t", "failed")
