"""Where a lake would mislead its user, waldelta keeps the harm out, or says so with the fix."""

import json
import re
import shutil
import subprocess
import tomllib

import pytest

from harness.change_feed import newest
from harness.operating import Check, invoke, psql
from harness.postgres import PASSWORD, system_pg_bin
from harness.privacy import SECRET, assert_hidden
from harness.scenarios import PG18, churn, column, create, published
from harness.system import clean_environment, eventually
from harness.targets import configure


def targets(wd):
    return {table["target"] for table in wd.status()["tables"]}


def test_pg_repacks_log_does_not_take_masked_text_into_the_lake(new_cluster, new_waldelta):
    db = new_cluster(binaries=system_pg_bin()).database()
    wd = new_waldelta(db)
    db.sql("CREATE EXTENSION pg_repack")
    create(db, "t")
    configure(wd, "t", mask={"v": "null"})
    wd.config["tables"].append({"name": "*.*"})
    wd.start()
    wd.sync()

    # pg_repack waits for a transaction that is older than its own. A snapshot waits only for one that wrote.
    with db.connect(autocommit=False) as older:
        older.execute("SELECT")
        command = [db.cluster.bin / "pg_repack", "--table", "t", "--dbname", db.name]
        login = {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(db.cluster.port),
            "PGUSER": "postgres",
            "PGPASSWORD": PASSWORD,
        }
        repack = subprocess.Popen(command, env=clean_environment() | login)
        log = "SELECT count(*) FROM pg_tables WHERE schemaname = 'repack' AND tablename LIKE 'log%'"
        eventually("pg_repack has made its log", lambda: db.value(log))
        db.sql(f"UPDATE t SET v = '{SECRET}'")
        wd.sync()
        assert db.value(log) and targets(wd) == {"public/t"}
    assert repack.wait(60) == 0

    wd.sync()
    assert column(wd, "t") == [1, 2, 3]
    assert_hidden(wd)


@pytest.fixture
def with_extension(db):
    """An extension that has a table in public, and a schema in which it makes tables later."""
    create(db, "t", "lookup", "pgosc_at_t_1a2b")
    db.sql("""CREATE EXTENSION hstore; CREATE SCHEMA own; ALTER EXTENSION hstore ADD SCHEMA own;
              ALTER EXTENSION hstore ADD TABLE lookup""")
    create(db, "own.chunk")


def test_globs_pass_over_what_extensions_and_repack_tools_keep(db, wd, with_extension):
    wd.once()
    assert targets(wd) == {"public/t"} and published(db) == {"t"}

    wd.config["tables"] = [{"name": name} for name in ("public.*", "own.*", "public.lookup")]
    wd.assert_equal("t", "lookup")
    assert targets(wd) == {"public/t", "public/lookup", "own/chunk"}


def test_table_that_a_glob_now_passes_over_is_said_to_be_unwritten(db, wd):
    create(db, "t", "lookup")
    wd.once()
    db.sql("CREATE EXTENSION hstore; ALTER EXTENSION hstore ADD TABLE lookup")

    assert re.search("public/lookup is no longer written.*extensions", wd.once())
    assert [target["target"] for target in wd.status()["unwritten"]] == ["public/lookup"]


def test_target_that_an_entry_takes_from_a_glob_is_said_to_be_unwritten(db, wd):
    create(db, "orders", "other")
    wd.config["tables"] = [{"name": "public.*"}]
    wd.once()
    configure(wd, "orders", "orders_history", mode="history")
    notice = r'public/orders is no longer written.*public/orders_history.*target = "public/orders"'

    assert re.search(notice, Check(wd).says("public.orders"))
    assert re.search(notice, wd.once())
    wd.once()
    assert re.search(notice, wd.run("status").stdout) and re.search(notice, Check(wd).says("public.orders"))
    (unwritten,) = wd.status()["unwritten"]
    assert (unwritten["name"], unwritten["target"], unwritten["version"]) == (
        "public.orders",
        "public/orders",
        0,
    )
    assert "public/orders'" not in wd.run("catalog", "--dialect", "duckdb").stdout

    db.sql(churn("orders"))
    kept = configure(wd, "orders")
    wd.assert_equal("orders")
    assert "unwritten" not in wd.status()

    wd.config["tables"].remove(kept)
    wd.once()
    assert wd.status()["unwritten"]
    shutil.rmtree(wd.lake / "public/orders")
    assert "unwritten" not in wd.status() and "no longer" not in Check(wd).says("public.orders")


def test_table_that_leaves_the_selection_is_logged_once_and_stays_in_status(db, wd):
    create(db, "t", "gone")
    wd.once()
    wd.config["exclude"] = ["gone"]

    assert "no longer selects" in Check(wd).says("public.gone")
    assert "public/gone is no longer written" in wd.once()
    assert "no longer written" not in wd.once() + wd.run("check").stdout
    assert "public/gone is no longer written" in wd.run("status").stdout


def test_parent_whose_rows_lie_in_inheriting_tables_gets_a_warning_whose_fix_works(db, wd):
    db.sql("""CREATE TABLE readings (id int PRIMARY KEY, v text); CREATE SCHEMA chunks;
              CREATE TABLE chunks.first (PRIMARY KEY (id)) INHERITS (readings);
              INSERT INTO chunks.first VALUES (1, 'a')""")
    configure(wd, "readings")

    assert "public.readings" in (report := Check(wd)).subjects("warning")
    for text in (report.says("public.readings"), wd.once(), wd.run("verify").stderr):
        advice = re.search(r'inherit from it, such as chunks.first.* glob such as "(.*)"', text)
        assert advice, text

    wd.config["tables"].append({"name": advice[1]})
    wd.once()
    assert column(wd, "chunks/first") == [1]


@pytest.fixture
def now_a_mirror(db, wd):
    create(db, "t", "other")
    wd.config["defaults"] = {"mode": "history"}
    wd.once()
    wd.config["defaults"] = {"mode": "mirror"}


@pytest.mark.parametrize("has_run", [False, True], ids=["before the next run", "after it"])
def test_resync_that_a_new_mode_keeps_from_rebuilding_is_refused(db, wd, now_a_mirror, has_run):
    if has_run:
        wd.once(code=3)
        place = ["--source", db.url(), "--lake", str(wd.lake)]
        assert "--discard-history" in invoke(wd, "resync", "t", *place, code=2).stderr

    refusal = wd.run("resync", "t", code=2)
    assert "--discard-history" in refusal.stderr and not refusal.stdout
    everything = wd.run("resync", "--all", "--json")
    assert json.loads(everything.stdout) == {"targets": []} and "--discard-history" in everything.stderr

    wd.run("resync", "t", "other", "--discard-history")
    wd.assert_equal("t", "other")


def test_resync_without_a_configuration_goes_by_the_modes_of_the_last_run(db, wd):
    create(db, "t")
    configure(wd, "t", mode="history")
    wd.once()
    invoke(wd, "resync", "t", "--source", db.url(), "--lake", str(wd.lake))
    wd.once()
    assert wd.copies("t") == 2


def test_resync_of_a_paused_table_says_that_it_waits(db, wd):
    create(db, "t")
    entry = configure(wd, "t")
    wd.once()
    entry["paused"] = True
    wd.once()
    assert re.search("not rebuilt while it is skipped.*paused", wd.run("resync", "t").stderr)
    wd.once()
    assert newest(wd) == 0


@pytest.mark.parametrize(("wrap", "most"), [("({})", 30_000), ("NOT {}", 500)])
def test_filter_may_be_as_deep_as_the_limit_and_no_deeper(db, wd, wrap, most):
    create(db, "t")
    entry = configure(wd, "t", filter="id > 1")
    for _ in range(200):
        entry["filter"] = wrap.format(entry["filter"])
    wd.once()
    assert column(wd, "t") == [2, 3]

    for levels in (1, most):
        for _ in range(levels):
            entry["filter"] = wrap.format(entry["filter"])
        assert "more than 200 levels" in wd.once(code=2)


def test_advice_fits_the_table_and_mends_it(new_cluster, new_waldelta):
    db = new_cluster(binaries=PG18).database()
    wd = new_waldelta(db)
    virtual = "twice int GENERATED ALWAYS AS (id * 2) VIRTUAL"
    db.sql(f"""CREATE TABLE keyed (id int PRIMARY KEY, {virtual}); ALTER TABLE keyed REPLICA IDENTITY FULL;
               CREATE TABLE unnamed (id int PRIMARY KEY); ALTER TABLE unnamed REPLICA IDENTITY NOTHING;
               CREATE TABLE keyless (id int, {virtual}); CREATE MATERIALIZED VIEW sums AS SELECT 1 AS n""")
    report = Check(wd)

    assert "it is a materialized view" in report.says("public.sums")
    assert "Add a primary key" in report.says("public.keyless") and "FULL" not in report.says(
        "public.keyless"
    )
    for table in ("keyed", "unnamed"):
        assert "primary key" not in (advice := report.says(f"public.{table}"))
        psql(db, re.search("ALTER .*;", advice)[0])
    wd.assert_equal("keyed", "unnamed")


@pytest.mark.long
def test_no_command_prints_a_control_character_from_a_name(db, wd):
    name = "red\x1b[31m\x9b\x7f\\"
    db.sql(f"""CREATE SCHEMA "{name}"; CREATE TABLE "{name}"."{name}" (id int PRIMARY KEY, "{name}" numeric);
               CREATE TABLE "{name}"."{name}2" () INHERITS ("{name}"."{name}")""")
    script = wd.run("init", "--sql", "--role", f"{db.name}{name}").stdout
    psql(db, script)
    wd.config["source"]["url"] = db.url()
    outputs = [script, invoke(wd, "init", "--stdout", "--source", db.url(), "--lake", "lake").stdout]
    assert tomllib.loads(outputs[1])
    commands = [
        ["run", "--once"],
        ["run", "--once", "--log-format", "json"],
        ["check"],
        ["verify"],
        ["status"],
    ]
    commands += [[*command, "--json"] for command in commands[2:]]
    for dialect in ("duckdb", "spark", "databricks", "trino", "clickhouse"):
        commands += [["catalog", "--dialect", dialect, *more] for more in ([], ["--json"], ["--at", "now"])]
    outputs += [(done := wd.run(*command)).stdout + done.stderr for command in commands]

    assert [text for text in outputs if re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)] == []
    assert wd.status()["tables"][0]["name"] == f"{name}.{name}"
    assert db.value(
        "SELECT has_table_privilege(%s, %s, 'SELECT')", [f"{db.name}{name}", f'"{name}"."{name}"']
    )
