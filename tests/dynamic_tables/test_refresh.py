"""What a refresh reads and writes, and how it follows new SQL, new columns and damage."""

import json
import re
import shutil
from collections import Counter
from decimal import Decimal

import pytest

from harness import change_feed, dynamic, other_engine
from harness.commit_log import CommitLog
from harness.dynamic import assert_answers, define, refresh, statuses
from harness.privacy import SECRET, assert_hidden
from harness.targets import configure

pytest_plugins = ["harness.store_fixtures"]

TOTALS = "SELECT k, count(*) AS n, sum(v) AS total FROM t GROUP BY k"


@pytest.fixture
def wd(wd):
    wd.db.sql("""CREATE TABLE t (id int PRIMARY KEY, k int, v int, note text);
                 INSERT INTO t SELECT g, g % 10, g, 'note' FROM generate_series(1, 100) g""")
    return wd


def last(wd, name):
    return statuses(wd)[name]["last_refresh"]


@pytest.mark.long
def test_a_refresh_reads_only_the_rows_that_the_change_needs(wd):
    wd.db.sql("""CREATE TABLE kinds (k int PRIMARY KEY, name text);
                 INSERT INTO kinds SELECT g, 'kind ' || g FROM generate_series(0, 9) g;
                 INSERT INTO t SELECT g, g % 10, g FROM generate_series(101, 100000) g;
                 ANALYZE""")
    limits = {
        """SELECT name, sum(v), avg(v), max(v), count(DISTINCT v % 7)
           FROM t JOIN kinds USING (k) GROUP BY 1""": 20,
        "SELECT id, name FROM t LEFT JOIN kinds USING (k)": 10,
        "SELECT id, rank() OVER (PARTITION BY id / 20 ORDER BY v) FROM t": 50,
        "SELECT id FROM t WHERE v NOT IN (SELECT k FROM kinds)": 10,
        "SELECT id, v FROM t ORDER BY v DESC LIMIT 5": 10,
        "SELECT a.id FROM t a WHERE EXISTS (SELECT FROM t b WHERE b.v = a.id + 1)": 20,
        "SELECT v / 2 AS half, sum(v::float8) FROM t GROUP BY 1": 20,
    }
    for number, sql in enumerate(limits):
        define(wd, f"q{number}", sql)
    wd.once()
    wd.db.sql("UPDATE t SET v = v + 1, k = 3 WHERE id = 5000")
    wd.once()
    assert_answers(wd)
    for (name, table), limit in zip(statuses(wd).items(), limits.values(), strict=True):
        assert (
            table["last_refresh"]["kind"] == "incremental" and table["last_refresh"]["rows_read"] <= limit
        ), name

    wd.db.sql("UPDATE t SET v = v + 1 WHERE id % 2 = 0")
    wd.once()
    assert_answers(wd)
    assert last(wd, "q0")["kind"] == "full" and "100000 inserts and deletes" in last(wd, "q0")["reason"]
    assert last(wd, "q1")["kind"] == "full" and last(wd, "q1")["rows_changed"] == 0


def test_unchanged_inputs_and_compaction_cost_nothing(wd):
    define(wd, "totals", TOTALS)
    wd.once()
    files = set(wd.lake.rglob("*.parquet")), CommitLog(wd.lake / "public/totals").latest()
    wd.once()
    assert refresh(wd) == {"public.totals": None}
    assert files == (set(wd.lake.rglob("*.parquet")), CommitLog(wd.lake / "public/totals").latest())

    for number in range(3):
        wd.db.sql(f"UPDATE t SET v = 0 WHERE id = {number + 1}")
        wd.run("run", "--once", "--only", "replication")
    wd.run("maintain", "public.t")
    assert wd.commits("t")[-1]["waldelta"]["kind"] == "compact"
    wd.once()
    assert_answers(wd)
    assert last(wd, "totals")["kind"] == "incremental" and last(wd, "totals")["rows_read"] < 20


def test_a_commit_records_its_inputs_and_a_full_refresh_writes_only_the_difference(wd):
    define(wd, "totals", TOTALS, refresh="full", change_feed=True)
    wd.once()
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 10")
    wd.once()
    assert last(wd, "totals") | {"seconds": 0} == {
        "kind": "full", "reason": 'refresh is "full"', "seconds": 0, "rows_read": 100, "rows_changed": 2
    }  # fmt: skip
    offsets = {
        txn["appId"].split("@")[0]: txn["version"]
        for txn in CommitLog(wd.lake / "public/totals").read(1).actions("txn")
    }
    assert offsets["waldelta-0/public/t"] == wd.table("t")["version"]
    records = [json.loads(line) for line in wd.run("changes", "totals", "--from", "1").stdout.splitlines()]
    assert sorted((it["_change_type"], it["total"]) for it in records) == [("delete", 550), ("insert", 540)]


@pytest.mark.parametrize("store", ["minio", "azurite"])
@pytest.mark.long
def test_every_layout_on_every_store(wd, store, request):
    request.getfixturevalue(store).attach(wd)
    sql = "SELECT id, k, date '2026-01-01' + v AS day, 'x' || k % 2 AS name FROM t"
    define(wd, "parted", sql, partition_by=["name", "month(day)"], change_feed=True)
    define(wd, "rewritten", TOTALS, deletion_vectors=False, cluster_by=["total"])
    define(wd, "above", "SELECT name, max(day) AS day FROM parted JOIN rewritten USING (k) GROUP BY 1")
    for statement in [
        "SELECT",
        "UPDATE t SET k = k + 1, v = v + 40 WHERE id % 9 = 0",
        "DELETE FROM t WHERE id > 80",
    ]:
        wd.db.sql(statement)
        wd.once()
        assert_answers(wd)
    assert {table["last_refresh"]["kind"] for table in statuses(wd).values()} == {"incremental"}
    assert change_feed.replay(wd.location("parted").open(), 0, Counter()).total() == 80


def test_it_reads_every_mode_and_other_pipelines(wd, new_waldelta):
    configure(wd, "t", "t_history", mode="history")
    configure(wd, "t", "t_log", mode="changelog")
    wd.db.sql(
        "CREATE TABLE prices (k int PRIMARY KEY, price numeric); INSERT INTO prices VALUES (1, 9), (2, 10.5)"
    )
    other = new_waldelta(wd.db)
    other.config |= {"name": "other", "lake": wd.config["lake"], "tables": [{"name": "public.prices"}]}
    other.once()
    define(
        wd,
        "current",
        """SELECT max(price) AS most, count(*) AS n
           FROM t_history JOIN prices USING (k) WHERE _valid_to IS NULL""",
    )
    define(wd, "operations", "SELECT _op, count(*) AS n FROM t_log GROUP BY 1")
    wd.once()
    wd.db.sql("UPDATE t SET k = 2 WHERE id = 3; UPDATE prices SET price = 100 WHERE k = 1")
    other.once()
    wd.once()
    assert dynamic.rows_of(wd.location("current").read()) == [(Decimal(100), 21)]
    assert ("update", 1) in dynamic.rows_of(wd.location("operations").read())
    assert {table["last_refresh"]["kind"] for table in statuses(wd).values()} == {"incremental"}


def test_a_numeric_without_a_scale_keeps_every_digit(wd):
    wd.db.sql("CREATE TABLE m (id int PRIMARY KEY, x numeric); INSERT INTO m VALUES (1, 9), (2, 10.5)")
    define(wd, "sums", "SELECT sum(x) AS total, max(x) AS most FROM m")
    wd.once()
    wd.db.sql("INSERT INTO m VALUES (3, 1 / 3.0)")
    wd.once()
    assert dynamic.rows_of(wd.location("sums").read()) == wd.db.sql("SELECT sum(x), max(x) FROM m")
    wd.db.sql("DELETE FROM m WHERE id = 1")
    wd.once()
    assert last(wd, "sums")["kind"] == "incremental"
    wd.db.sql("INSERT INTO m VALUES (4, 'NaN')")
    assert 'column "x" of public/m' in wd.once(code=3)


def test_new_sql_replaces_the_table_in_one_commit_and_its_old_hidden_tables_go(wd):
    define(wd, "totals", TOTALS)
    define(wd, "top", "SELECT max(total) AS most FROM totals")
    wd.once()
    hidden = wd.lake / "_waldelta/waldelta/hidden/public/totals"
    before = set(hidden.rglob("*.parquet"))
    define(wd, "totals", "SELECT k % 2 AS k, sum(v) AS total, min(note) AS note FROM t GROUP BY 1")
    assert [it["name"] for it in json.loads(wd.run("check", "--json").stdout)["rebuilds"]] == [
        "public.totals"
    ]
    wd.once()
    assert_answers(wd)
    assert [wd.location("totals").read(version=version).num_rows for version in (0, 1)] == [10, 2]
    assert before and not before & set(hidden.rglob("*.parquet"))

    del wd.config["dynamic_tables"][1]
    service = wd.start()
    wd.sync()
    service.stop()
    assert list(statuses(wd)) == ["totals"] and wd.location("top").read().num_rows == 1


def test_a_new_column_that_the_sql_does_not_read_costs_nothing(wd):
    define(wd, "pairs", "SELECT a.k, sum(b.v) AS total FROM t a JOIN t b ON b.id = a.v GROUP BY 1")
    wd.once()
    wd.db.sql("ALTER TABLE t ADD extra int; UPDATE t SET extra = 1, v = 3 WHERE id = 1")
    wd.once()
    assert_answers(wd)
    assert last(wd, "pairs")["kind"] == "incremental"


def test_a_table_that_no_longer_fits_fails_alone_and_recovers(wd):
    define(wd, "everything", "SELECT * FROM t")
    define(wd, "totals", TOTALS)
    define(wd, "top", "SELECT max(total) AS most FROM totals")
    wd.once()
    wd.db.sql("ALTER TABLE t RENAME v TO amount; ALTER TABLE t ADD extra int")
    assert 'column "v" does not exist (line 1, column 30)' in wd.once(code=3)
    states = {name: (table["state"], table["version"]) for name, table in statuses(wd).items()}
    assert states == {"everything": ("fresh", 1), "totals": ("failed", 0), "top": ("failed", 0)}
    assert wd.location("everything").read().column_names == ["id", "k", "amount", "note", "extra"]
    wd.db.sql("ALTER TABLE t RENAME amount TO v; UPDATE t SET v = 1 WHERE id = 1")
    wd.once()
    assert_answers(wd)


@pytest.mark.parametrize("harm", ["hidden tables", "table", "input", "cache", "other engine", "data file"])
@pytest.mark.long
def test_damage_costs_a_full_refresh_at_most(wd, harm):
    wd.db.sql("INSERT INTO t SELECT g, g % 10, g FROM generate_series(101, 90000) g")
    define(wd, "totals", TOTALS)
    wd.once()
    wd.db.sql("UPDATE t SET v = 1 WHERE id = 1")
    wd.once()
    if harm == "hidden tables":
        shutil.rmtree(wd.lake / "_waldelta/waldelta/hidden")
    elif harm == "cache":
        assert (entries := list(wd.cache.rglob("*.arrow")))
        for entry in entries:
            content = entry.read_bytes()
            entry.write_bytes(content[:2000] + bytes(len(content) - 4000) + content[-2000:])
    elif harm == "other engine":
        other_engine.append(wd.location("totals"))
    elif harm == "data file":
        next((wd.lake / "_waldelta/waldelta/hidden").rglob("*.parquet")).unlink()
        shutil.rmtree(wd.cache)
    else:
        shutil.rmtree(wd.lake / "public" / ("t" if harm == "input" else "totals"))
    wd.db.sql("UPDATE t SET v = 2 WHERE id BETWEEN 40000 AND 40100")
    wd.once()
    assert_answers(wd)
    assert last(wd, "totals")["kind"] == ("incremental" if harm == "cache" else "full")


@pytest.mark.parametrize("regrown", [0, 3, 6])
@pytest.mark.long
def test_an_input_whose_log_lost_commits_costs_a_full_refresh(wd, regrown):
    def commit(count, change):
        for _ in range(count):
            wd.db.sql(f"UPDATE t SET v = v + {change} WHERE id = 1")
            wd.run("run", "--once", "--only", "replication")

    define(wd, "totals", TOTALS)
    define(wd, "above", "SELECT sum(total) AS total FROM totals")
    wd.once()
    commit(4, 1)
    wd.once()
    log = CommitLog(wd.lake / "public/t")
    for version in log.versions()[1:]:
        log.file(version).unlink()
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 2")
    commit(1 + regrown, 100)
    wd.once()
    assert_answers(wd)
    assert last(wd, "totals")["kind"] == "full"


def test_a_refresh_by_a_clock_that_was_ahead_is_done_again(wd):
    define(wd, "recent", "SELECT count(*) AS n FROM t WHERE now() < '2200-01-01'")
    wd.once()
    for commit in wd.lake.rglob("_delta_log/*.json"):
        commit.write_text(re.sub(r'(/time","version":)\d+', r"\g<1>9000000000000000", commit.read_text()))
    wd.once()
    assert_answers(wd)
    assert last(wd, "recent")["reason"] == "its last refresh lies in the future"


def test_a_lost_file_of_a_hidden_table_is_mended_when_the_next_stage_reads_it(wd):
    wd.db.sql("CREATE TABLE picks (k int PRIMARY KEY)")
    define(wd, "picked", f"SELECT total FROM ({TOTALS}) s JOIN picks USING (k)")
    wd.once()
    next((wd.lake / "_waldelta/waldelta/hidden").rglob("*.parquet")).unlink()
    shutil.rmtree(wd.cache)
    wd.db.sql("INSERT INTO picks VALUES (3)")
    wd.once()
    assert_answers(wd)


def test_verify_finds_a_difference_and_repairs_it(wd):
    define(wd, "totals", "SELECT k, sum(v / 7.0::float8) AS total FROM t GROUP BY k", deletion_vectors=False)
    wd.once()
    assert [it["name"] for it in json.loads(wd.run("verify", "--json").stdout)["tables"]] == [
        "public.t",
        "public.totals",
    ]
    other_engine.append(wd.location("totals"))
    assert "another engine" in wd.run("verify", "totals", code=4).stdout
    assert "repaired" in wd.run("verify", "totals", "--repair").stdout
    assert_answers(wd)

    log = CommitLog(wd.lake / "public/totals")
    offset = f'"version":{wd.table("t")["version"]}}}'
    wd.db.sql("UPDATE t SET v = v + 1 WHERE id = 1")
    wd.run("run", "--once", "--only", "replication")
    forged = log.file(log.latest())
    forged.write_text(forged.read_text().replace(offset, f'"version":{wd.table("t")["version"]}}}'))
    differences = json.loads(wd.run("verify", "totals", "--json", code=4).stdout)["tables"][0]["differences"]
    assert sorted((it["kind"], it["key"]["k"]) for it in differences) == [("extra", "1"), ("missing", "1")]


@pytest.mark.parametrize("how", ["--purge", "--erase"])
@pytest.mark.long
def test_erasure_reaches_tables_hidden_tables_and_the_cache(wd, how):
    wd.db.sql(f"""INSERT INTO t SELECT g, g % 10, g, md5(g::text) FROM generate_series(101, 30000) g;
                  UPDATE t SET note = '{SECRET}' WHERE id = 7""")
    configure(wd, "t", **({"soft_delete": True} if how == "--erase" else {}))
    define(wd, "notes", "SELECT note, sum(v) AS total FROM t GROUP BY 1", change_feed=True)
    define(wd, "last", "SELECT upper(max(note)) AS note FROM notes", target_lag="manual")
    service = wd.start()
    wd.run("refresh")
    wd.db.sql("DELETE FROM t WHERE id = 7")
    wd.sync()
    assert any(SECRET.encode() in entry.read_bytes() for entry in wd.cache.rglob("*.arrow"))
    wd.run("maintain", "public.t", *([how] if how == "--purge" else [how, f"note={SECRET}"]))
    service.stop()
    assert_hidden(wd, texts=(SECRET, SECRET.upper()))
    wd.once()
    assert_answers(wd)


def test_a_purge_reaches_tables_whose_earlier_sql_read_the_purged_table(wd):
    wd.db.sql(f"UPDATE t SET note = '{SECRET}' WHERE id = 7; CREATE TABLE other (id int PRIMARY KEY)")
    define(wd, "above", "SELECT upper(note) AS note FROM notes")
    define(wd, "unrelated", "SELECT id FROM other", paused=True)
    for sql in ("note FROM t", "id::text AS note FROM other", "'x' AS note FROM other"):
        define(wd, "notes", f"SELECT {sql}")
        wd.once()
    wd.db.sql("DELETE FROM t WHERE id = 7")
    wd.run("maintain", "public.t", "--purge")
    assert_hidden(wd, texts=(SECRET, SECRET.upper()))


@pytest.mark.long
def test_a_join_that_outgrows_memory_spills_and_limits_end_in_an_error(wd):
    wd.db.sql("INSERT INTO t SELECT g, g, g, repeat(md5(g::text), 6) FROM generate_series(101, 120000) g")
    wd.config["sql"] = {"memory": "16MiB", "cache": "1MiB"}
    define(wd, "pairs", "SELECT count(*) AS n, max(a.note || b.note) AS most FROM t a JOIN t b ON a.id = b.v")
    wd.once()
    wd.db.sql("DELETE FROM t WHERE id = 500")
    wd.once()
    assert_answers(wd)
    assert last(wd, "pairs")["kind"] == "incremental"
    assert sum(entry.stat().st_size for entry in wd.cache.rglob("*.arrow")) <= 1 << 20

    assert "sql.memory" in wd.run("query", "SELECT length(string_agg(note, '')) FROM t", code=2).stderr
    wd.config["sql"] = {"timeout": "1s"}
    assert (
        "sql.timeout" in wd.run("query", "SELECT count(*) FROM t a, t b WHERE a.v + b.v = 7", code=2).stderr
    )


def test_words_keep_their_order_and_arrays_their_extremes_through_refreshes(wd):
    words = "regexp_split_to_table(note, '\\s+|-') word"
    define(wd, "titles", f"SELECT id, string_agg(initcap(word), ' ') AS title FROM t, {words} GROUP BY id")
    define(wd, "latest", "SELECT k, max(ARRAY[v, id]) AS most FROM t GROUP BY k")
    for change in ["SET note = 'the quick-brown  fox' WHERE id < 3", "SET v = 0, note = 'z y' WHERE id > 98"]:
        wd.db.sql(f"UPDATE t {change}")
        wd.once()
        assert_answers(wd)
    assert last(wd, "titles")["kind"] == "incremental"
