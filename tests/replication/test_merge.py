"""Many tables in one target: `merge`, `children` and target templates."""

import json
from contextlib import closing

import pytest

from harness import duck, dynamic, oracle
from harness.faults import kill_at
from harness.merging import assert_merged
from harness.modes import select
from harness.proxies import after, commits
from harness.reads import Reads
from harness.scenarios import BIG, churn, create, folders
from harness.targets import Replica

pytest_plugins = ["harness.store_fixtures"]

RULE = {"name": "tenant_*.invoices", "target": "all/invoices", "merge": True}


def add_tenants(db, *names):
    for name in names:
        db.sql(f"CREATE SCHEMA tenant_{name}")
        create(db, f"tenant_{name}.invoices")


def assert_invoices(wd, *but):
    wd.sync()
    schemas = wd.db.sql("SELECT schemaname::text FROM pg_tables WHERE tablename = 'invoices'")
    members = [(schema, "invoices") for (schema,) in schemas if schema not in but]
    assert_merged(wd, "all/invoices", members, wd.config["tables"][0])


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
@pytest.mark.parametrize(
    "options", [{}, {"change_feed": True}, {"mode": "history"}, {"mode": "changelog"}], ids=str
)
@pytest.mark.long
def test_tenants_come_and_go_and_only_the_new_one_is_read(db, wd, options, running):
    add_tenants(db, "a", "b", "c", "d")
    wd.config["tables"] = [RULE | options]
    with Reads(wd).during(running=running) as read:
        db.sql(f"UPDATE tenant_a.invoices SET v = {BIG}; {churn('tenant_b.invoices')}")
        db.sql("UPDATE tenant_a.invoices SET id = -id")
        db.sql("UPDATE tenant_c.invoices SET v = 'last'; DROP SCHEMA tenant_c CASCADE")
        add_tenants(db, "e")
        db.sql("TRUNCATE tenant_d.invoices; INSERT INTO tenant_d.invoices VALUES (1)")
        db.sql(churn("tenant_e.invoices"))
    assert set(read) <= {"tenant_d.invoices", "tenant_e.invoices"}
    assert_invoices(wd)
    assert wd.copies("all/invoices") == 1
    wd.run("verify")
    if options.get("change_feed"):
        Replica(wd.location("all/invoices")).assert_is_the_table()


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
@pytest.mark.parametrize("ddl", ["ADD w int", "ADD w int DEFAULT 7", "RENAME v TO w", "DROP v"])
@pytest.mark.long
def test_tenants_are_migrated_one_at_a_time(db, wd, ddl, running):
    add_tenants(db, "a", "b", "c")
    wd.config["tables"] = [RULE]
    reads = Reads(wd)
    for name in "abc":
        with reads.during(running=running) as read:
            db.sql("".join(churn(f"tenant_{each}.invoices") for each in "abc"))
            db.sql(f"ALTER TABLE tenant_{name}.invoices {ddl}")
            db.sql("".join(churn(f"tenant_{each}.invoices") for each in "abc"))
        assert set(read) <= ({f"tenant_{name}.invoices"} if ddl != "ADD w int" else set())
        assert_invoices(wd)
    assert wd.copies("all/invoices") == 1


def test_a_tenant_whose_type_conflicts_is_refused_with_both_names(db, wd):
    add_tenants(db, "a", "b")
    wd.config["tables"] = [RULE]
    wd.once()
    db.sql("""CREATE SCHEMA tenant_c; CREATE TABLE tenant_c.invoices (id int PRIMARY KEY, v date);
              INSERT INTO tenant_c.invoices VALUES (1, '2020-01-01')""")
    db.sql(churn("tenant_a.invoices"))
    wd.start()
    assert_invoices(wd, "tenant_c")
    [reason] = wd.status()["tables"][0]["left_out"]
    assert "tenant_c.invoices" in reason and "tenant_a.invoices" in reason and '"v"' in reason
    db.sql("ALTER TABLE tenant_c.invoices ALTER v TYPE text")
    assert_invoices(wd)


def test_tenants_that_conflict_from_the_start_fail_only_their_target(db, wd):
    add_tenants(db, "a", "b")
    create(db, "other")
    db.sql("ALTER TABLE tenant_b.invoices ALTER v TYPE int USING id")
    wd.config["tables"] = [RULE, {"name": "public.*"}]
    log = wd.once(code=3)
    assert "tenant_a.invoices" in log and "tenant_b.invoices" in log
    oracle.assert_equal(db, ("public", "other"), wd.location("other"))


def test_a_template_names_each_target_and_merges_those_of_one_name(db, wd):
    add_tenants(db, "a", "b")
    create(db, "tenant_a.lines", "t")
    wd.config["tables"] = [
        {"name": "tenant_*.*", "target": "all/{table}", "merge": True},
        {"name": "public.*", "target": "shard2/{schema}/{table}"},
    ]
    assert_invoices(wd)
    assert folders(wd) == {"all/invoices", "all/lines", "shard2/public/t"}
    oracle.assert_equal(db, ("public", "t"), wd.location("shard2/public/t"))


def test_a_table_that_would_take_anothers_target_is_refused_with_both_names(db, wd):
    db.sql("CREATE SCHEMA older")
    create(db, "older.invoices", rows=7)
    add_tenants(db, "b")
    wd.config["tables"] = [{"name": "tenant_*.*", "target": "all/{table}"}]
    wd.once()
    db.sql("ALTER SCHEMA older RENAME TO tenant_a")
    db.sql(churn("tenant_b.invoices"))
    done = wd.run("check", "--json", code=None)
    messages = " ".join(finding["message"] for finding in json.loads(done.stdout)["findings"])
    assert "tenant_a.invoices" in messages and "tenant_b.invoices" in messages
    wd.run("run", "--once", code=None)
    oracle.assert_equal(db, ("tenant_b", "invoices"), wd.location("all/invoices"))


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
def test_children_are_part_of_their_parent(db, wd, running):
    create(db, "t")
    for child, parent in [("a", "t"), ("b", "t"), ("aa", "a")]:
        db.sql(f"""CREATE TABLE {child} (PRIMARY KEY (id), own_{child} int) INHERITS ({parent});
                   INSERT INTO {child} (id, own_{child}) VALUES (1, 1), (2, 2)""")
    wd.config["tables"] = [{"name": "public.t", "children": True}]
    with Reads(wd).during(running=running) as read:
        db.sql("UPDATE t SET v = 'w' WHERE id = 1; ALTER TABLE b NO INHERIT t; UPDATE b SET v = 'outside'")
        db.sql("CREATE TABLE c (PRIMARY KEY (id)) INHERITS (t); INSERT INTO c VALUES (1)")
    assert set(read) <= {"c"}
    assert_merged(wd, "t", [("public", name) for name in ("t", "a", "aa", "c")], {})


def test_a_target_may_have_any_letters(db, wd):
    db.sql("CREATE SCHEMA 销售")
    create(db, "销售.订单", "销售.客户")
    wd.config["tables"] = [{"name": "销售.订单", "target": "销售/订单"}, {"name": "销售.客户"}]
    wd.once()
    targets = {table["name"]: table["target"] for table in wd.status()["tables"]}
    assert targets["销售.订单"] == "销售/订单"
    with closing(duck.connect()) as engine:
        engine.execute(wd.run("catalog", "--dialect", "duckdb").stdout)
        for name, target in targets.items():
            assert wd.location(target).read().num_rows == wd.location(target).read("polars").num_rows == 3
            assert engine.execute(f"SELECT count(*) FROM {name}").fetchone() == (3,)


def test_two_databases_share_a_lake_and_a_dynamic_table_unites_them(db, wd, new_cluster, new_waldelta):
    other = new_waldelta(new_cluster().create_database("us"))
    other.config["lake"] = wd.config["lake"]
    for name, each in [("eu", wd), ("us", other)]:
        create(each.db, "orders")
        each.config |= {"name": name, "tables": [{"name": "public.*", "target": name + "/{table}"}]}
    sql = "SELECT 'eu' AS region, * FROM eu.orders UNION ALL SELECT 'us', * FROM us.orders"
    dynamic.define(wd, "gold.orders", sql)
    for ids in ([1, 2, 3], [2, 3, 5]):
        other.once()
        wd.once()
        rows = dynamic.location(wd, "gold.orders").query("SELECT region, id FROM t ORDER BY 1, 2")
        assert dynamic.rows_of(rows) == [("eu", n) for n in (1, 2, 3)] + [("us", n) for n in ids]
        other.db.sql(churn("orders"))


def add_partitioned_tenant(db):
    db.sql("""CREATE SCHEMA tenant_p;
              CREATE TABLE tenant_p.invoices (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
              CREATE TABLE tenant_p.low PARTITION OF tenant_p.invoices FOR VALUES FROM (0) TO (10);
              CREATE TABLE tenant_p.high PARTITION OF tenant_p.invoices FOR VALUES FROM (10) TO (20);
              INSERT INTO tenant_p.invoices VALUES (1, 'v1'), (11, 'v11')""")


@pytest.mark.parametrize("options", [{"mode": "append"}, {"on_partition_drop": "keep"}], ids=str)
def test_a_tenant_that_is_kept_has_its_last_rows_and_others_still_come(db, wd, options):
    add_tenants(db, "a", "b")
    wd.config["tables"] = [RULE | options]
    wd.once()
    db.sql("INSERT INTO tenant_b.invoices VALUES (4, 'last')")
    db.sql("DROP SCHEMA tenant_b CASCADE")
    wd.once()
    add_tenants(db, "c")
    wd.once()
    counts = {"tenant_a.invoices": 3, "tenant_b.invoices": 4, "tenant_c.invoices": 3}
    assert select(wd, "all/invoices", "_source") == {(name,): count for name, count in counts.items()}


def test_a_partitioned_tenant_that_becomes_unfit_keeps_its_rows(db, wd):
    add_tenants(db, "a")
    add_partitioned_tenant(db)
    wd.config["tables"] = [RULE]
    wd.once()
    db.sql("CREATE UNLOGGED TABLE tenant_p.rest PARTITION OF tenant_p.invoices DEFAULT")
    assert "tenant_p.invoices" in wd.run("run", "--once", code=None).stderr
    assert select(wd, "all/invoices", "_source")[("tenant_p.invoices",)] == 2


def test_a_tenant_that_loses_a_partition_keeps_the_others(db, wd):
    add_tenants(db, "a")
    add_partitioned_tenant(db)
    wd.config["tables"] = [RULE]
    with Reads(wd).during(running=False) as read:
        db.sql("UPDATE tenant_p.invoices SET v = 'w'; DROP TABLE tenant_p.low")
    assert set(read) == {"tenant_p.high"}
    assert_invoices(wd)


def test_a_history_has_every_version_of_a_tenant_that_changes_its_shape_and_goes(db, wd):
    add_tenants(db, "a")
    add_partitioned_tenant(db)
    wd.config["tables"] = [RULE | {"mode": "history"}]
    wd.once()
    for number, ddl in enumerate([
        "CREATE TABLE tenant_p.rest PARTITION OF tenant_p.invoices DEFAULT",
        "DROP SCHEMA tenant_p CASCADE",
    ]):  # fmt: skip
        for value in "xy":
            db.sql(f"UPDATE tenant_p.invoices SET v = '{value}{number}' WHERE id = 11")
        db.sql(ddl)
        assert_invoices(wd)
    versions = select(wd, "all/invoices", "v", "_source = 'tenant_p.invoices'")
    assert versions == {(v,): 1 for v in ("v1", "v11", "x0", "y0", "x1", "y1")}


def test_an_append_table_has_the_rows_that_a_tenant_deleted_before_its_migration(db, wd):
    add_tenants(db, "a", "b")
    wd.config["tables"] = [RULE | {"mode": "append"}]
    wd.once()
    db.sql("INSERT INTO tenant_a.invoices VALUES (4, 'brief'); DELETE FROM tenant_a.invoices WHERE id = 4")
    db.sql("ALTER TABLE tenant_a.invoices ADD w int DEFAULT 7")
    wd.once()
    assert select(wd, "all/invoices", "_source", "id = 4") == {("tenant_a.invoices",): 1}


def test_a_tenants_generated_column_that_becomes_plain_has_its_values(db, wd):
    add_tenants(db, "a")
    db.sql("ALTER TABLE tenant_a.invoices ADD twice int GENERATED ALWAYS AS (id * 2) STORED")
    wd.config["tables"] = [RULE]
    wd.once()
    db.sql("ALTER TABLE tenant_a.invoices ALTER twice DROP EXPRESSION")
    assert_invoices(wd)


def test_a_new_column_keeps_its_values_though_a_crash_has_the_columns_numbered_anew(db, wd, proxy):
    add_tenants(db, "a", "b")
    wd.config["tables"] = [RULE]
    wd.once()
    db.sql("ALTER TABLE tenant_b.invoices ADD x int; UPDATE tenant_b.invoices SET x = id")
    kill_at(wd, proxy, after, commits("invoices"), "run", "--once")
    db.sql("ALTER TABLE tenant_a.invoices ADD y int; UPDATE tenant_a.invoices SET y = id")
    assert_invoices(wd)
    assert wd.copies("all/invoices") == 1
