"""Dynamic tables in the running service, in several processes, and in the commands."""

import json
import re
import signal
import threading
import time
from urllib.parse import unquote

import pytest

from harness import duck, dynamic
from harness.commit_log import CommitLog
from harness.dynamic import assert_answers, define, statuses
from harness.operating import Endpoints, lake_files, reload, source_objects
from harness.proxies import commits, delay, hold
from harness.system import eventually

pytest_plugins = ["harness.store_fixtures"]

TOTALS = "SELECT k, count(*) AS n, sum(v) AS total FROM t GROUP BY k"


@pytest.fixture
def wd(wd):
    wd.db.sql("""CREATE TABLE t (id int PRIMARY KEY, k int, v int);
                 INSERT INTO t SELECT g, g % 10, g FROM generate_series(1, 100) g;
                 CREATE TABLE u (id int PRIMARY KEY, v int);
                 INSERT INTO u VALUES (1, 0)""")
    return wd


def total(wd, name):
    table = dynamic.location(wd, name)
    return CommitLog(table.uri).latest() >= 0 and table.query("SELECT sum(total) AS s FROM t")["s"][0].as_py()


def await_state(wd, name, state):
    return eventually(f"{name} is {state}", lambda: (it := statuses(wd)[name])["state"] == state and it)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"a": "SELECT k,\n  nope FROM t"}, 'public.a: column "nope" does not exist (line 2, column 3)'),
        ({"a": "SELECT 1 FROM absent"}, 'no table "absent"'),
        ({"a": "SELECT k FROM t WHERE"}, "syntax error"),
        ({"a": "DROP TABLE t"}, "one SELECT"),
        ({"a": "SELECT * FROM b", "b": "SELECT * FROM a"}, "public.a reads public.b reads public.a (line 1"),
        ({"a": "SELECT 1", "public.a": "SELECT 2"}, "the same name"),
        ({"t": "SELECT 1"}, "clashes with that of the replicated table public/t"),
        ({"a": "SELECT k, k FROM t"}, 'two columns named "k"'),
        ({"a": "SELECT random() FROM t"}, "volatile function"),
    ],
)
def test_bad_definitions_are_refused_before_anything_is_written(wd, tables, message):
    for name, sql in tables.items():
        define(wd, name, sql, refresh="incremental")
    before = source_objects(wd.db)
    for command in (["run"], ["run", "--once"]):
        assert message in wd.run(*command, code=2).stderr
    assert source_objects(wd.db) == before and not lake_files(wd)
    assert not json.loads(wd.run("check", "--json", code=3).stdout)["ok"]


def test_each_table_follows_its_target_lag(wd):
    for name, lag in {"quick": "0s", "slow": "1h", "manual": "manual", "step": "downstream"}.items():
        define(wd, name, TOTALS, target_lag=lag)
    define(wd, "paused", TOTALS, paused=True)
    wd.start()
    wd.sync()
    assert {name: it["state"] for name, it in statuses(wd).items()} == {
        "manual": "stale", "paused": "paused", "quick": "fresh", "slow": "fresh", "step": "fresh"
    }  # fmt: skip
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 50")
    eventually("the quick table follows", lambda: total(wd, "quick") == 5000)
    assert eventually("its lag shows", lambda: statuses(wd)["slow"]["lag_seconds"]) > 0
    assert [total(wd, name) for name in ("slow", "manual", "step", "paused")] == [5050, False, 5050, False]

    wd.run("wait", "slow", "--timeout", "60s")
    assert [total(wd, name) for name in ("slow", "step")] == [5000, 5050]
    define(wd, "above", "SELECT * FROM manual UNION ALL SELECT * FROM step")
    assert "reloaded" in reload(wd, wd.processes[0])
    eventually("its ancestors are brought along", lambda: total(wd, "above") == 10000)
    assert "paused" in wd.run("refresh", "paused", code=3).stderr


@pytest.mark.long
def test_no_version_of_a_diamond_shows_half_a_transaction(wd):
    define(wd, "left_side", "SELECT sum(v) AS total FROM t")
    define(wd, "right_side", "SELECT sum(v) AS total FROM u", target_lag="300ms")
    define(
        wd,
        "whole",
        """SELECT l.total + r.total AS total, r.total AS moved FROM left_side l, right_side r
           WHERE l.total = (SELECT sum(v) FROM t)""",
    )
    wd.config["batch"]["interval"] = "10ms"
    service = wd.start()
    wd.sync()
    for number in range(400):
        wd.db.sql(f"UPDATE t SET v = v - 1 WHERE id = {number % 100 + 1}; UPDATE u SET v = v + 1")
        time.sleep(0.01)
        if number % 130 == 129:
            service.kill()
            service = wd.start()
    cut = json.loads(wd.run("cut", "--json").stdout)["tables"]
    assert wd.location("whole").read(version=cut["public/whole"])["moved"].to_pylist() == [400]
    versions = [wd.location("whole").read(version=version) for version in range(cut["public/whole"] + 1)]
    assert len(versions) > 3 and {tuple(it["total"].to_pylist()) for it in versions} == {(5050,)}


def test_an_error_in_the_data_fails_a_table_and_its_dependants_alone(wd):
    define(wd, "ratios", "SELECT id, 100 / v AS total FROM t")
    define(wd, "above", "SELECT sum(total) AS total FROM ratios")
    define(wd, "totals", TOTALS)
    endpoints = Endpoints.start(wd)
    wd.sync()
    before = total(wd, "above")
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 50")
    assert "public.ratios: division by zero" in wd.run("wait", code=3).stderr
    assert await_state(wd, "above", "failed")["reason"] == "its input public/ratios has failed"
    failed = await_state(wd, "ratios", "failed")
    assert "Correct the rows of its inputs" in failed["reason"] and failed["lag_seconds"] > 0
    assert (total(wd, "above"), total(wd, "totals")) == (before, 5000)
    endpoints.wait_for_metric(1, "dynamic_table_state", "ratios", state="failed")
    endpoints.wait_for_metric(1, "dynamic_refreshes_total", "totals", kind="incremental")
    assert len(json.loads(endpoints.ask("/status")[1])["dynamic_tables"]) == 3

    wd.db.sql("DELETE FROM t WHERE id = 50")
    await_state(wd, "above", "fresh")
    assert_answers(wd)


def test_a_slow_table_delays_no_other_and_sighup_replaces_it(wd):
    define(wd, "totals", TOTALS)
    define(
        wd,
        "endless",
        """WITH million AS (SELECT v + g AS x FROM t, generate_series(1, 10000) g)
           SELECT count(*) AS total FROM million a, million b WHERE a.x + b.x < 9""",
    )
    service = wd.start()
    assert "rows read" in eventually(
        "it shows progress",
        lambda: (
            (it := statuses(wd)["endless"])["state"] == "building"
            and "read" in (it["reason"] or "")
            and it["reason"]
        ),
    )
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 50")
    eventually("the other table follows", lambda: total(wd, "totals") == 5000)
    assert "timed out" in wd.run("wait", "--timeout", "1s", code=1).stderr

    define(wd, "endless", "SELECT nope FROM t")
    assert 'column \\"nope\\" does not exist' in reload(wd, service)
    define(wd, "endless", "SELECT count(*) AS total FROM t")
    assert "reloaded" in reload(wd, service)
    wd.sync()
    assert_answers(wd)
    service.stop()


@pytest.mark.long
def test_a_table_with_a_slow_input_is_not_starved_by_its_quick_parent(wd, proxy):
    define(wd, "totals", TOTALS)
    define(wd, "both_sums", "SELECT sum(total) AS total, (SELECT sum(v) FROM u) AS steps FROM totals")
    wd.start()
    wd.sync()
    proxy.on(commits("u", "batch"), delay(2))
    both, steps = dynamic.location(wd, "both_sums"), set()

    def has_followed_twice():
        wd.db.sql("UPDATE t SET v = v + 1 WHERE id = 1; UPDATE u SET v = v + 1")
        (row,) = both.read().to_pylist()
        assert row["total"] == 5050 + row["steps"]
        steps.add(row["steps"])
        return len(steps) > 2

    eventually("the table that reads both follows", has_followed_twice, timeout=90)


@pytest.mark.parametrize("meanwhile", ["changes", "a purge", "other SQL"])
@pytest.mark.long
def test_refreshes_go_on_beside_routine_maintenance(wd, proxy, meanwhile):
    """The eighth file makes a compaction due. It waits behind the vacuum, whose listing is held up."""
    define(wd, "picked", "SELECT id, v FROM t")
    for number in range(7):
        wd.once()
        wd.db.sql(f"INSERT INTO t VALUES ({1000 + number}, 1, 1), ({2000 + number}, 1, 1)")
    wd.run("run", "--once", "--only", "replication")
    release, picked = threading.Event(), dynamic.location(wd, "picked")
    listing = proxy.on(
        lambda request: re.search(r"prefix=lake/public/picked/(&|$)", unquote(request.target)) is not None,
        hold(release),
        times=1,
    )
    service = wd.start()
    listing.wait()
    assert len(picked.open().file_uris()) == 8

    wd.db.sql("DELETE FROM t WHERE id IN (3, 1001, 1004, 2004); UPDATE t SET v = -1 WHERE id IN (50, 2006)")
    if meanwhile == "other SQL":
        define(wd, "picked", "SELECT id, -v AS v FROM t")
        reload(wd, service)
    dynamic.refresh(wd)
    assert_answers(wd)
    assert not listing.finished

    purge = wd.spawn("maintain", "public.t", "--purge") if meanwhile == "a purge" else None
    release.set()
    if purge:
        assert purge.popen.wait(60) == 0
        assert picked.open().get_add_actions().num_rows == 1
    if meanwhile == "changes":
        eventually("it is compacted", lambda: wd.commits("picked")[-1]["waldelta"]["kind"] == "compact")
        assert len(picked.open().file_uris()) == 2
    assert_answers(wd)
    wd.db.sql("DELETE FROM t WHERE id IN (4, 2001)")
    dynamic.refresh(wd)
    assert_answers(wd)
    assert "maintenance of a dynamic table failed" not in service.log()


def test_a_table_fails_once_another_inherits_from_its_input(wd):
    define(wd, "totals", TOTALS)
    wd.once()
    wd.db.sql("CREATE TABLE heir () INHERITS (t); INSERT INTO heir VALUES (1, 1, 1); DELETE FROM ONLY t")
    wd.run("run", "--once", code=None)
    assert "Write ONLY t" in statuses(wd)["totals"]["reason"] and total(wd, "totals") == 5050


def test_a_table_can_be_removed_and_added_again_by_reloads(wd):
    define(wd, "totals", TOTALS)
    define(wd, "other", "SELECT id FROM u")
    service = wd.start()
    wd.sync()
    del wd.config["dynamic_tables"][0]
    reload(wd, service)
    eventually("its record has gone", lambda: "totals" not in statuses(wd))
    define(wd, "totals", TOTALS)
    reload(wd, service)
    wd.sync()
    assert_answers(wd)


def test_a_full_refresh_that_changes_a_table_reaches_those_that_read_it(wd):
    define(wd, "lucky", "SELECT (random() * 1e9)::int AS total FROM u")
    define(wd, "above", "SELECT total FROM lucky")
    wd.start()
    wd.sync()
    before = total(wd, "above")
    wd.run("refresh", "lucky", "--full")
    eventually("it follows", lambda: total(wd, "above") == total(wd, "lucky") != before)


def test_a_table_waits_for_an_input_that_is_paused(wd):
    define(wd, "both_tables", "SELECT sum(t.v + u.v) AS total FROM t, u")
    define(wd, "totals", TOTALS)
    service = wd.start()
    wd.sync()
    wd.config["tables"] = [{"name": "public.u", "paused": True}, {"name": "public.t"}]
    reload(wd, service)
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 50; UPDATE u SET v = 1")
    eventually("the other table follows", lambda: total(wd, "totals") == 5000)
    assert "public/u" in await_state(wd, "both_tables", "stale")["reason"]
    assert total(wd, "both_tables") == 5050
    del wd.config["tables"]
    reload(wd, service)
    eventually("it catches up", lambda: total(wd, "both_tables") == 5100)


def refresher(wd, new_waldelta, **config):
    other = new_waldelta(wd.db)
    other.config = wd.config | {"cache_dir": str(other.cache), "http": {"listen": "127.0.0.1:0"}} | config
    return Endpoints(other.spawn("run", "--only", "dynamic_tables"))


def test_shards_refresh_their_own_graphs_on_other_machines(wd, new_waldelta):
    for number in range(6):
        define(wd, f"base{number}", TOTALS)
        define(wd, f"top{number}", f"SELECT sum(total) AS total FROM base{number}")
    # They start on an empty lake, where only the source can show that their SQL fits.
    shards = [refresher(wd, new_waldelta, shard=f"{number}/2") for number in (1, 2)]
    for shard in shards:
        shard.wait_for("/readyz", 200)
    wd.spawn("run", "--only", "replication").wait_for_log("streaming from")
    wd.sync()
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 50")
    eventually("all follow unasked", lambda: all(total(wd, f"top{number}") == 5000 for number in range(6)))
    shares = [
        {labels["table"] for name, labels, _ in it.metrics().samples if name == "dynamic_table_rows"}
        for it in shards
    ]
    assert all(shares) and sorted(map(len, shares)) in ([2, 10], [4, 8], [6, 6]) and not shares[0] & shares[1]
    assert all((f"public.base{n}" in shares[0]) == (f"public.top{n}" in shares[0]) for n in range(6))
    assert [it.ask("/readyz")[0] for it in shards] == [200, 200]
    assert wd.db.value("SELECT count(*) FROM pg_stat_replication WHERE state <> 'startup'") == 1


@pytest.mark.long
def test_a_standby_takes_over_and_a_writer_that_slept_does_no_harm(wd, new_waldelta):
    define(wd, "totals", TOTALS)
    wd.spawn("run", "--only", "replication").wait_for_log("streaming from")
    first = refresher(wd, new_waldelta)
    wd.sync()
    second = refresher(wd, new_waldelta)
    second.process.wait_for_log("standing by")
    first.process.popen.send_signal(signal.SIGSTOP)
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 50")
    eventually("the standby follows", lambda: total(wd, "totals") == 5000)
    first.process.popen.send_signal(signal.SIGCONT)
    first.wait_for_metric(0, "dynamic_tables_writer")
    second.process.stop()
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 100")
    wd.sync()
    assert_answers(wd)
    assert statuses(wd)["totals"]["last_refresh"]["kind"] == "incremental"


def test_commands_know_dynamic_tables_and_need_no_configuration(wd):
    define(wd, "gold.totals", TOTALS)
    define(wd, "gold.lucky", "SELECT k, random() AS luck FROM gold.totals", target_lag="manual")
    assert "adds the changes to the stored groups" in wd.run("explain", "gold.totals").stdout
    assert "full, since it has a volatile function" in wd.run("explain", "gold.lucky").stdout
    assert wd.run("explain").stdout.splitlines()[2].split() == ["gold.lucky", "manual", "full", "gold.totals"]
    wd.once()
    first = json.loads(wd.run("cut", "--json").stdout)
    wd.db.sql("UPDATE t SET v = 0 WHERE id = 50")

    with_file = wd.command
    wd.command = lambda *args: [*with_file(*args)[:-2], "--source", wd.db.url(), "--lake", wd.lake]
    assert "incremental" in wd.run("refresh", "gold.totals").stdout
    assert "it was asked for" in wd.run("refresh", "--full").stdout
    assert "gold.totals    fresh" in wd.run("status").stdout
    sql = "SELECT sum(total)::int, (SELECT sum(v)::int FROM t, (SELECT FROM u) u) AS own FROM gold.totals"
    assert dynamic.query(wd, sql)[1] == [(5000, 5000)]
    assert dynamic.query(wd, sql, "--at", first["lsn"])[1] == [(5050, 5050)]
    assert json.loads(wd.run("cut", "--at", first["lsn"], "--json").stdout)["tables"] == first["tables"]
    assert set(json.loads(wd.run("cut", "gold.totals", "--json").stdout)["tables"]) == {
        "gold/totals",
        "public/t",
    }
    for flags, expected in [((), 5000), (("--at", first["lsn"]), 5050)]:
        engine = duck.connect()
        engine.execute(wd.run("catalog", "--dialect", "duckdb", *flags).stdout)
        assert engine.execute("SELECT sum(total) FROM gold.totals").fetchall() == [(expected,)]
    wd.run("verify")
    assert "no dynamic table" in wd.run("refresh", "absent", code=2).stderr
