"""`verify` finds what differs, names it, mends it on request, and raises no false alarm."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pytest
from deltalake import write_deltalake
from pyarrow import parquet

from harness.scenarios import BIG, churn, column, create
from harness.system import eventually

running_or_not = pytest.mark.parametrize("running", [True, False], ids=["service running", "no service"])


def verify(wd, *arguments, code=0):
    """The report on each table, by its bare name."""
    report = json.loads(wd.run("verify", "--json", *arguments, code=code, timeout=300).stdout)
    assert report["lsn"]
    return {table["name"].removeprefix("public."): table for table in report["tables"]}


def findings(table):
    """Each difference as its kind and its key's text, with the columns if it is a changed row."""
    return sorted(
        (d["kind"], *d["key"].values(), *(d["columns"] if d["kind"] == "changed" else []))
        for d in table["differences"]
    )


def plant_change(wd, target, where, **values):
    wd.location(target).open().update(predicate=where, updates=values)


def plant_loss(wd, target, where):
    wd.location(target).open().delete(where)


def plant_duplicate(wd, target, where):
    location = wd.location(target)
    write_deltalake(location.uri, location.query(f"SELECT * FROM t WHERE {where} LIMIT 1"), mode="append")


@pytest.mark.long
def test_three_faults_in_a_million_rows_are_named_and_repaired(db, wd):
    db.sql("""CREATE TABLE t (id, n, v) AS SELECT g, g % 1000, 'v' || g FROM generate_series(1, 1000000) g;
              ALTER TABLE t ADD PRIMARY KEY (id)""")
    wd.once()
    plant_change(wd, "t", "id = 123456", v="'wrong'")
    plant_loss(wd, "t", "id = 500000")
    plant_duplicate(wd, "t", "id = 999999")

    report = verify(wd, code=4)["t"]
    assert findings(report) == [("changed", "123456", "v"), ("extra", "999999"), ("missing", "500000")]
    assert all(list(difference["key"]) == ["id"] for difference in report["differences"])
    assert (report["equal"], report["source_rows"], report["lake_rows"]) == (False, 1_000_000, 1_000_000)

    wd.run("verify", "--repair", timeout=300)
    summary = "SELECT count(*) AS a, count(DISTINCT id) AS b, sum(id) AS c, max(v) AS d FROM t"
    assert tuple(wd.location("t").query(summary).to_pylist()[0].values()) == db.sql(summary)[0]


@running_or_not
def test_equal_tables_pass_with_the_changes_made_since_the_last_batch(db, wd, running):
    create(db, "t")
    create(db, "empty", rows=0)
    wd.once()
    wd.config["batch"]["interval"] = "1h"
    if running:
        wd.start()
    db.sql(f"INSERT INTO t VALUES (4, {BIG}); {churn('t')}")
    report = verify(wd)
    for name, rows in {"t": 4, "empty": 0}.items():
        table = report[name]
        assert (table["equal"], table["differences"], table["target"]) == (True, [], f"public/{name}")
        assert table["source_rows"] == table["lake_rows"] == rows
        assert wd.location(name).read(version=table["version"]).num_rows == rows


@running_or_not
@pytest.mark.long
def test_repair_rebuilds_only_the_table_that_differs(db, wd, running):
    create(db, "t", "sound")
    wd.once()
    if running:
        wd.start()
    plant_change(wd, "t", "id = 2", v="NULL")
    report = verify(wd, code=4)
    assert (findings(report["t"]), report["sound"]["equal"]) == ([("changed", "2", "v")], True)
    assert column(wd, "t", "v") == ["v1", None, "v3"]
    assert all(table["equal"] for table in verify(wd, "--repair").values())
    db.sql(churn("t"))
    wd.assert_equal("t", "sound")
    assert (wd.copies("t"), wd.copies("sound")) == (2, 1)


def test_only_the_named_tables_are_compared(db, wd):
    create(db, "t", "sound")
    wd.once()
    plant_loss(wd, "t", "id = 1")
    assert list(verify(wd, "public.sound")) == ["sound"]
    assert "public.absent" in wd.run("verify", "public.absent", code=2).stderr


def test_the_report_names_each_column_of_the_key_and_each_that_differs(db, wd):
    db.sql("""CREATE TABLE t (region text, id int, price numeric(6,2), same int, note text,
                              PRIMARY KEY (region, id));
              INSERT INTO t VALUES ('eu', 4711, 1.5, 0, ''), ('us', 4711, 1.5, 0, '')""")
    wd.once()
    plant_change(wd, "t", "region = 'eu'", price="1.51", note="NULL")
    (difference,) = verify(wd, code=4)["t"]["differences"]
    assert difference == {
        "kind": "changed",
        "key": {"region": "eu", "id": "4711"},
        "columns": ["price", "note"],
    }
    text = wd.run("verify", code=4).stdout
    assert all(word in text for word in ("public.t", "4711", "price", "note"))


def test_values_that_trade_places_are_found(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, a int, b int);
              INSERT INTO t VALUES (1, 1, 2), (2, 3, 0), (3, 4, 0)""")
    wd.once()
    plant_change(wd, "t", "id = 1", a="2", b="1")
    plant_change(wd, "t", "id > 1", a="7 - a")
    expected = [("changed", "1", "a", "b"), ("changed", "2", "a"), ("changed", "3", "a")]
    assert findings(verify(wd, code=4)["t"]) == expected


def test_a_file_that_was_edited_in_place_is_found(db, wd):
    create(db, "t")
    wd.once()
    (file,) = (wd.lake / "public/t").glob("wd-*.parquet")
    rows = parquet.read_table(file)
    edited = pyarrow.array([v.replace("v2", "xx") for v in rows["v"].to_pylist()], rows["v"].type)
    parquet.write_table(rows.set_column(1, rows.field("v"), edited), file)
    assert findings(verify(wd, code=4)["t"]) == [("changed", "2", "v")]
    wd.run("verify", "--repair")
    wd.assert_equal("t")


def test_at_most_a_hundred_differences_are_listed(db, wd):
    create(db, "t", rows=1000)
    wd.once()
    plant_loss(wd, "t", "id > 400")
    report = verify(wd, code=4)["t"]
    assert (report["source_rows"], report["lake_rows"], len(report["differences"])) == (1000, 400, 100)
    assert all(kind == "missing" and int(key) > 400 for kind, key in findings(report))


def test_a_keyless_table_is_compared_by_how_often_each_row_occurs(db, wd):
    db.sql("""CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t VALUES (1, NULL), (1, NULL), (2, 'b'), (3, 'c'), (3, 'c')""")
    wd.once()
    assert verify(wd)["t"]["equal"]
    # Rows come and go in pairs, which would cancel out in a checksum made with XOR.
    plant_loss(wd, "t", "id = 3")
    plant_duplicate(wd, "t", "id = 1")
    plant_duplicate(wd, "t", "id = 1")
    report = verify(wd, code=4)["t"]
    assert {(d["kind"], d["key"]["id"]) for d in report["differences"]} == {("extra", "1"), ("missing", "3")}
    assert report["source_rows"] == report["lake_rows"] == 5
    wd.run("verify", "--repair")
    wd.assert_equal("t")


def test_rescued_values_are_compared_by_their_exact_text(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, day date, n numeric(5,2));
              INSERT INTO t VALUES (1, 'infinity', 1), (2, '10000-01-01', 1), (3, '9999-12-31', 'NaN')""")
    wd.once()
    assert verify(wd)["t"]["equal"]
    plant_change(wd, "t", "id = 2", _rescued="""'{"day":"infinity"}'""")
    plant_change(wd, "t", "id = 3", _rescued="NULL")
    assert findings(verify(wd, code=4)["t"]) == [("changed", "2", "day"), ("changed", "3", "n")]
    wd.run("verify", "--repair")
    wd.assert_equal("t")


def test_a_schema_change_that_is_still_to_be_applied_is_no_difference(db, wd):
    create(db, "t", "u")
    wd.once()
    db.sql("ALTER TABLE t ADD w int; ALTER TABLE u ALTER v TYPE text USING upper(v)")
    assert [table["equal"] for table in verify(wd).values()] == [True, True]


@running_or_not
@pytest.mark.long
def test_nothing_false_is_reported_under_pgbench(db, wd, running):
    setup = db.pgbench("--initialize", "--quiet")
    output, _ = setup.communicate()
    assert setup.returncode == 0, output
    db.sql(
        "DELETE FROM pgbench_accounts WHERE aid % 4 <> 0; ALTER TABLE pgbench_history REPLICA IDENTITY FULL"
    )
    wd.once()
    if running:
        wd.start()
    history = []
    with db.pgbench("--no-vacuum", "--client=2", "--rate=300", "--time=600") as load:
        try:
            eventually("pgbench writes", lambda: db.value("SELECT count(*) FROM pgbench_history"))
            for _ in range(3):
                report = verify(wd)
                assert len(report) == 4
                assert all(t["equal"] and t["source_rows"] == t["lake_rows"] for t in report.values())
                history.append(report["pgbench_history"]["source_rows"])
            assert load.poll() is None
        finally:
            load.kill()
    assert history[0] < history[-1]
    assert [wd.copies(table) for table in report] == [1] * 4


@pytest.mark.long
def test_verify_outlasts_long_transactions_that_overlap(db, wd):
    create(db, "t")
    wd.start()
    wd.sync()
    done = threading.Event()

    def write(offset, seconds):
        done.wait(offset)
        with db.connect(autocommit=False) as connection:
            while not done.is_set():
                connection.execute("INSERT INTO t SELECT 4 + txid_current()")
                done.wait(seconds)
                connection.commit()

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, *timing) for timing in ((0, 8), (2.7, 8), (5.4, 8), (0, 0.1))]
        try:
            wd.run("verify")
        finally:
            done.set()
    assert [writer.exception() for writer in writers] == [None] * 4
