"""`resync --range` copies one slice again and swaps it in, while the stream goes on."""

import contextlib
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pyarrow
import pytest
from pyarrow import parquet

from harness import oracle
from harness.commit_log import CommitLog
from harness.scenarios import churn, column, create, create_bulky, row_counts, wait_for_copy
from harness.system import eventually
from harness.targets import Replica, assert_targets_equal, configure, set_mask_key


def damage(wd, edit, target="t"):
    """Passes each copied row through `edit`, which may return None, as if the copy had gone wrong.

    No commit records it: the files are replaced and the first log entry is made to fit them.
    """
    log = CommitLog(wd.location(target).uri)
    commit = log.read(0)
    for add in commit.actions("add"):
        file = log.table / add["path"]
        stored = parquet.ParquetFile(file).read()
        rows = [row for row in map(edit, stored.to_pylist()) if row]
        parquet.write_table(pyarrow.Table.from_pylist(rows, stored.schema), file, compression="zstd")
        add |= {"size": file.stat().st_size, "stats": json.dumps({"numRecords": len(rows)})}
    log.file(0).write_text("".join(json.dumps(line) + "\n" for line in commit.lines))
    shutil.rmtree(wd.cache, ignore_errors=True)


def differences(wd):
    (table,) = json.loads(wd.run("verify", "--json", code=4).stdout)["tables"]
    return sorted((int(d["key"]["id"]), d["kind"]) for d in table["differences"])


def resync(wd, bounds, code=0):
    return wd.run("resync", "public.t", "--range", bounds, code=code)


def test_wrong_lost_and_extra_rows_are_mended_inside_the_range_only(db, wd):
    create(db, "t", rows=100)
    db.sql("DELETE FROM t WHERE id = 35")
    wd.once()
    wrong = {n: {"id": n, "v": "wrong"} for n in (19, 20, 39, 40)}
    planted = wrong | {25: None, 70: None, 30: {"id": 35, "v": "extra"}}
    damage(wd, lambda row: planted.get(row["id"], row))
    assert len(differences(wd)) == 8

    resync(wd, "id=20..40")
    assert "copied a range" in wd.once()
    assert differences(wd) == [(19, "changed"), (40, "changed"), (70, "missing")]

    resync(wd, "id=..20")
    resync(wd, "id=40..")
    wd.assert_equal("t")
    db.sql("UPDATE t SET v = 'later' WHERE id % 5 = 0")
    wd.assert_equal("t")
    assert wd.copies("t") == 1
    assert wd.table("t")["rows"] == 99


def test_ranges_of_decimals_dates_and_times_include_their_start_and_not_their_end(db, wd):
    db.sql(f"""ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo';
               CREATE TABLE t (id int PRIMARY KEY, v text, amount numeric(6,2), day date, at timestamptz);
               INSERT INTO t SELECT g, 'right', g / 2.0 - 1, date '2024-01-01' + g,
                                    timestamptz '2024-01-01Z' + g * interval '1 hour'
               FROM generate_series(1, 9) g;
               INSERT INTO t VALUES (10, 'right')""")
    wd.once()
    damage(wd, lambda row: row | {"v": "wrong"})
    wd.start()
    mended = set()
    for bounds, ids in {
        "amount=-0.5..0.5": {1, 2},
        "day=2024-01-05..2024-01-07": {4, 5},
        "at=2024-01-01 07:00:00..2024-01-01 09:00:00": {7, 8},
        "day=2024-01-10..": {9},
        "amount=500..600": set(),
    }.items():
        resync(wd, bounds)
        wd.sync()
        mended |= ids
        assert column(wd, "t", "v") == ["right" if n in mended else "wrong" for n in range(1, 11)], bounds


def test_a_row_whose_wrong_value_lies_outside_the_range_is_not_duplicated(db, wd):
    db.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT g, g FROM generate_series(1, 9) g"
    )
    wd.once()
    damage(wd, lambda row: row | {"n": 99} if row["id"] == 3 else row)
    resync(wd, "n=1..5")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


@contextlib.contextmanager
def rows_crossing_the_range(db, rows):
    """Changes `n` and keys all over `t` until the block ends. The number of rows stays the same."""
    done = Event()

    def write():
        with db.connect() as connection:
            for step in itertools.count():
                moved, rekeyed = step * 389 % rows + 1, step * 577 % rows + 1
                connection.execute(f"""UPDATE t SET n = (n + 1) % 3 WHERE abs(id) = {moved};
                                       UPDATE t SET id = -id, v = 'w{step}' WHERE abs(id) = {rekeyed}""")
                if done.wait(0.005):
                    return

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            yield
        finally:
            done.set()
        writer.result()


@pytest.mark.parametrize("kill", [False, True], ids=["undisturbed", "killed"])
@pytest.mark.long
def test_rows_that_cross_the_range_during_its_copy_are_there_once_in_every_version(db, wd, kill):
    create_bulky(db, "t", 2)
    db.sql("ALTER TABLE t ADD n int; UPDATE t SET n = id % 3")
    wd.config["batch"]["interval"] = "200ms"
    wd.once()
    damage(wd, lambda row: row | {"v": "wrong"} if row["n"] == 1 and row["id"] < 10 else row)
    wd.config["copy"] = {"max_rate": "1MiB/s"}
    service = wd.start()

    with rows_crossing_the_range(db, 2048):
        resync(wd, "n=1..")
        wait_for_copy(db)
        if kill:
            service.kill()
            assert "copied a range" not in service.log()
            service = wd.start()
        service.wait_for_log("copied a range")
        wd.sync()

    wd.assert_equal("t")
    assert set(row_counts(wd, "t")) == {2048}
    assert wd.copies("t") == 1


def test_other_tables_stream_while_a_range_is_copied_and_wait_waits_for_it(db, wd):
    create_bulky(db, "t", 2)
    create(db, "other")
    wd.once()
    wd.config["copy"] = {"max_rate": "50KiB/s"}
    service = wd.start()
    resync(wd, "id=1..")
    wait_for_copy(db)

    db.sql(churn("other"))

    eventually("the other table follows", lambda: column(wd, "other") == [2, 3, 5])
    wd.run("wait", "--timeout", "300ms", code=1)
    assert "copied a range" not in service.log()


def test_a_range_keeps_the_options_of_each_target(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, part int, v text);
              INSERT INTO t SELECT g, g % 3, 'v' || g FROM generate_series(1, 30) g""")
    set_mask_key(wd, "a mask key for the tests")
    configure(wd, "t", "private", mask={"v": "hash"}, filter="part = 1 OR id = 12")
    configure(wd, "t", "partitioned", partition_by=["part"])
    configure(wd, "t", "rewritten", deletion_vectors=False)
    configure(wd, "t", "fed", change_feed=True)
    targets = [entry["target"] for entry in wd.config["tables"]]
    wd.once()
    for target in targets:
        damage(wd, lambda row: row | {"v": "wrong"} if row["id"] == 13 else row, target)

    resync(wd, "id=10..20")
    db.sql("UPDATE t SET part = 1 WHERE id IN (11, 21); DELETE FROM t WHERE id = 16")

    assert_targets_equal(wd)
    oracle.assert_same(
        "feed", Replica(wd.location("fed")).catch_up(), oracle.source_rows(db, ("public", "t"))
    )
    assert {wd.copies(target) for target in targets} == {1}


def test_a_bad_range_is_refused_and_asks_for_nothing(db, wd):
    create(db, "t")
    db.sql("CREATE TABLE bag (id int); ALTER TABLE bag REPLICA IDENTITY FULL")
    wd.once()
    for bounds in ("id", "id=1", "=1..2", "id=one..two", "id=1..2; DELETE FROM t", "absent=1..2", "v=a..b"):
        assert resync(wd, bounds, code=2).stderr
    assert "key" in wd.run("resync", "public.bag", "--range", "id=1..2", code=2).stderr
    assert "copying" not in wd.once()
    assert column(wd, "t") == [1, 2, 3]
