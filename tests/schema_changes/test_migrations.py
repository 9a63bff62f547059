"""Migrations that the lake follows by itself, without reading a row of the source."""

import json
import threading

import pytest

from harness import dynamic, modes
from harness.faults import kill_at
from harness.privacy import KEY, SECRET, assert_hidden
from harness.proxies import after, commits, hold, writes
from harness.reads import Reads
from harness.scenarios import BIG, assert_all_equal, churn, column, create, delta_types, follows_attachments
from harness.system import eventually
from harness.targets import assert_feeds_give_tables, assert_targets_equal, configure, set_mask_key

pytest_plugins = ["harness.store_fixtures"]

PLAIN = "CREATE TABLE {t} ({columns})"
PARTITIONED = """CREATE TABLE {t} ({columns}) PARTITION BY RANGE (id);
                 CREATE TABLE {t}_a PARTITION OF {t} FOR VALUES FROM (0) TO (5);
                 CREATE TABLE {t}_b (last date, mood {t}_mood, price numeric(6,2), n int, v text, part int,
                                     id int NOT NULL);
                 ALTER TABLE {t} ATTACH PARTITION {t}_b DEFAULT"""
COLUMNS = "id int PRIMARY KEY, part int, v text, n int, price numeric(6,2), mood {t}_mood, last date"
ROWS = """INSERT INTO {t} SELECT g, g % 2, CASE g WHEN 7 THEN {big} ELSE 'v' || g END, g, g + 0.25, 'ok',
                                 date '2020-01-01' + g FROM generate_series(1, 9) g"""

# Each case is a list of transactions, on a table that is named after it.
MIGRATIONS = {
    "add_constant": ["ALTER TABLE {t} ADD w boolean NOT NULL DEFAULT false"],
    "add_stable": ["ALTER TABLE {t} ADD w timestamptz DEFAULT now()"],
    "add_array": [
        """ALTER TABLE {t} ADD w text[] DEFAULT '{{a,"b c",NULL}}', ADD x text DEFAULT 'it''s, "x"'"""
    ],
    "add_unfit": ["ALTER TABLE {t} ADD w numeric(5,2) DEFAULT 'NaN'"],
    "default_changed": ["ALTER TABLE {t} ADD w int DEFAULT 7", "ALTER TABLE {t} ALTER w SET DEFAULT 8"],
    "domain_default": ["CREATE DOMAIN {t}_d int DEFAULT 7; ALTER TABLE {t} ADD w {t}_d"],
    "renamed": ["ALTER TABLE {t} RENAME v TO w"],
    "dropped": ["ALTER TABLE {t} DROP v"],
    "dropped_last": ["ALTER TABLE {t} DROP last"],
    "added_again": ["ALTER TABLE {t} DROP v", "ALTER TABLE {t} ADD v text"],
    "again_at_once": ["ALTER TABLE {t} DROP v, ADD v text DEFAULT 'new'"],
    "widened_numeric": ["ALTER TABLE {t} ALTER price TYPE numeric(12,2)"],
    "new_labels": [
        "ALTER TYPE {t}_mood ADD VALUE 'glad'; ALTER TYPE {t}_mood ADD VALUE 'mad'",
        "UPDATE {t} SET mood = 'glad' WHERE id = 8; UPDATE {t} SET mood = 'mad' WHERE id = 9",
    ],
    "key_moved": ["ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, ADD CONSTRAINT {t}_new PRIMARY KEY (id)"],
    "several": [
        "ALTER TABLE {t} ADD w int DEFAULT 1",
        "ALTER TABLE {t} DROP n",
        "ALTER TABLE {t} RENAME v TO x",
    ],
}

OPTIONS = {
    "mirror": {},
    "feed": {"change_feed": True},
    "laid out": {"partition_by": ["part"], "cluster_by": ["id"], "deletion_vectors": False},
    "sync columns": {"sync_columns": True},
    "history": {"mode": "history"},
    "changelog": {"mode": "changelog"},
    "soft_delete": {"soft_delete": True},
}


def create_case(db, table, shape=PLAIN):
    statements = f"CREATE TYPE {{t}}_mood AS ENUM ('sad', 'ok'); {shape}; {ROWS}"
    db.sql(statements.format(t=table, columns=COLUMNS.format(t=table), big=BIG))


def write(table):
    return f"{churn(table)} UPDATE {table} SET part = 1 - part WHERE id = 7;"


def migrate_all(db):
    for table, transactions in MIGRATIONS.items():
        db.sql(write(table))
        for transaction in transactions:
            db.sql(transaction.format(t=table))
            db.sql(write(table))


@pytest.mark.parametrize(
    ("options", "shape", "running"),
    [
        *((name, PLAIN, False) for name in OPTIONS),
        *((name, PLAIN, True) for name in ("mirror", "feed", "history")),
        ("mirror", PARTITIONED, False),
        ("feed", PARTITIONED, True),
    ],
    ids=lambda it: {PLAIN: "plain", PARTITIONED: "partitioned", True: "running", False: "down"}.get(it, it),
)
@pytest.mark.long
def test_a_migration_reads_no_row_of_the_source(db, wd, options, shape, running):
    for table in MIGRATIONS:
        create_case(db, table, shape)
        configure(wd, table, **OPTIONS[options])
    with Reads(wd).during(running=running) as read:
        migrate_all(db)
    assert read == {}
    assert_targets_equal(wd)
    db.sql("".join(map(write, MIGRATIONS)))
    assert_targets_equal(wd)
    assert {wd.copies(table) for table in MIGRATIONS} == {1}
    if options == "feed":
        assert_feeds_give_tables(wd)
    wd.run("verify")


def test_an_append_table_is_migrated_with_the_rows_that_its_source_has_lost(db, wd):
    create(db, "t")
    configure(wd, "t", mode="append")
    with Reads(wd).during(running=False) as read:
        db.sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (4, 'v4')")
        db.sql("ALTER TABLE t RENAME v TO x; ALTER TABLE t ADD w int DEFAULT 7")
        db.sql("INSERT INTO t VALUES (5, 'v5', 8)")
    assert read == {}
    assert column(wd, "t", "x") == ["v1", "v2", "v3", "v4", "v5"]
    assert column(wd, "t", "w") == [7, 7, 7, 7, 8]


def test_a_keyless_table_finds_its_rows_after_each_migration(db, wd):
    db.sql("""CREATE TABLE t (id int, v text, n int); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t SELECT g / 2, 'v', g FROM generate_series(1, 20) g""")
    with Reads(wd).during(running=False) as read:
        for step in ["ADD w int8 DEFAULT 7", "DROP n", "RENAME v TO x"]:
            for transaction in (churn("t"), f"ALTER TABLE t {step}", churn("t")):
                db.sql(transaction)
    assert read == {}
    db.sql("UPDATE t SET w = id WHERE id < 7; DELETE FROM t WHERE id = 8")
    wd.assert_equal("t")


@pytest.mark.parametrize("options", [{}, {"mode": "history"}], ids=str)
@pytest.mark.parametrize("dropped", ["n", "last"])
@pytest.mark.long
def test_a_running_keyless_table_finds_its_rows_after_a_drop(db, wd, options, dropped):
    db.sql("""CREATE TABLE t (id int, n int, last date); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t SELECT g, g, '2020-01-01' FROM generate_series(1, 9) g""")
    configure(wd, "t", **options)
    wd.start()
    for transaction in ["SELECT", churn("t"), f"ALTER TABLE t DROP {dropped}; UPDATE t SET id = -id"]:
        db.sql(transaction)
        assert_targets_equal(wd)
    assert wd.copies("t") == 1


def test_a_dropped_column_stays_in_a_history(db, wd):
    create(db, "t")
    configure(wd, "t", mode="history")
    wd.once()
    db.sql("UPDATE t SET v = 'last' WHERE id = 1; ALTER TABLE t DROP v; INSERT INTO t VALUES (4)")
    wd.once()
    assert modes.rows_of(wd, "t", 1, "v") == {("v1",), ("last",)}


def test_a_default_goes_through_masks_and_filters(db, wd):
    set_mask_key(wd, KEY)
    create(db, "t")
    db.sql("ALTER TABLE t ADD w text, ADD x text, ADD y text")
    configure(wd, "t", mask={"w": "hash", "x": "null"}, exclude_columns=["y"], filter="id > 1")
    with Reads(wd).during(running=False) as read:
        for name in "wxy":
            db.sql(f"ALTER TABLE t DROP {name}, ADD {name} text DEFAULT '{SECRET}'")
    assert read == {}
    assert_targets_equal(wd)
    assert_hidden(wd)


def test_a_masked_column_that_is_renamed_stays_out_of_the_lake(db, wd):
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, '{SECRET}')")
    configure(wd, "t", mask={"v": "null"})
    wd.once()
    db.sql(f"ALTER TABLE t RENAME v TO w; ALTER TABLE t ADD v text; INSERT INTO t VALUES (2, '{SECRET}')")
    assert_hidden(wd, wd.once(code=3))


def test_purge_removes_the_bytes_of_a_dropped_column(db, wd):
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, '{SECRET}')")
    wd.once()
    files = set(wd.location("t").open().file_uris())
    db.sql("ALTER TABLE t DROP v")
    wd.assert_equal("t")
    assert set(wd.location("t").open().file_uris()) == files
    wd.run("maintain", "--purge")
    assert_hidden(wd)
    wd.assert_equal("t")


def test_a_dynamic_table_follows_the_values_under_a_name(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 1, 10), (2, 2, 20)")
    dynamic.define(wd, "gold.sums", "SELECT id % 2 AS odd, sum(a) AS a, count(b) AS b FROM t GROUP BY 1")
    wd.once()
    for step in [
        "ALTER TABLE t ADD c int DEFAULT 5",
        "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME c TO a",
        "ALTER TABLE t DROP b; ALTER TABLE t ADD b int",
        "ALTER TABLE t DROP x",
    ]:
        db.sql(f"{step}; INSERT INTO t (id) SELECT max(id) + 1 FROM t")
        wd.once()
        dynamic.assert_answers(wd)
    assert wd.copies("t") == 1


def test_check_says_what_each_change_will_cost(db, wd):
    create(db, "same", "dropped", "renamed", "retyped")
    db.sql("CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE leaf AS SELECT 1 AS id")
    wd.config["exclude"] = ["public.leaf"]
    wd.once()
    db.sql("""ALTER TABLE dropped DROP v; ALTER TABLE renamed RENAME v TO w;
              ALTER TABLE retyped ALTER v TYPE int USING id;
              ALTER TABLE leaf ALTER id SET NOT NULL;
              ALTER TABLE p ATTACH PARTITION leaf FOR VALUES IN (1)""")
    report = json.loads(wd.run("check", "--json").stdout)
    costs = {change["name"].removeprefix("public."): change["cost"] for change in report["changes"]}
    attached = "partial_copy" if follows_attachments(db) else "copy"
    assert costs == {"dropped": "nothing", "renamed": "rewrite", "p": attached, "retyped": "copy"}
    rebuilt = {rebuild["name"].removeprefix("public.") for rebuild in report["rebuilds"]}
    assert rebuilt == {name for name, cost in costs.items() if cost == "copy"}
    assert 'rewrites public/renamed in the lake, with no copy: column "v"' in wd.run("check").stdout
    assert_all_equal(wd, costs)
    assert json.loads(wd.run("check", "--json").stdout)["changes"] == []


@pytest.mark.parametrize("ddl", ["RENAME v TO w", "ADD w int DEFAULT 7"])
@pytest.mark.long
def test_changes_keep_landing_during_a_rewrite(db, wd, proxy, ddl):
    create(db, "t")
    wd.start()
    wd.sync()
    release = threading.Event()
    try:
        rule = proxy.on(writes(".parquet"), hold(release), times=1)
        db.sql(f"ALTER TABLE t {ddl}")
        rule.wait()
        db.sql(churn("t"))
        eventually("the change has landed", lambda: column(wd, "t") == [2, 3, 5])
        assert "w" not in delta_types(wd, "t")
    finally:
        release.set()
    eventually("the table has its new column", lambda: "w" in delta_types(wd, "t"))
    wd.assert_equal("t")
    assert wd.copies("t") == 1


# Each case has a table `{t}` of three rows, and steps that could pass for harmless ones.
DECEPTIONS = {
    "key_gap": [
        "ALTER TABLE {t} REPLICA IDENTITY FULL",
        """ALTER TABLE {t} DROP CONSTRAINT {t}_pkey; UPDATE {t} SET id = id + 1;
           ALTER TABLE {t} ADD PRIMARY KEY (id)""",
    ],
    "label_reused": [
        "CREATE TYPE {t}_e AS ENUM ('a', 'b'); ALTER TABLE {t} ADD w {t}_e DEFAULT 'a'",
        "INSERT INTO {t} VALUES (9)",
        "ALTER TYPE {t}_e RENAME VALUE 'a' TO 'old'; ALTER TYPE {t}_e ADD VALUE 'a'",
    ],
    "name_reused": [
        """BEGIN; SAVEPOINT s; ALTER TABLE {t} DROP v; RELEASE s; ALTER TABLE {t} ADD v text;
           INSERT INTO {t} VALUES (9, 'new'); COMMIT""",
        "ALTER TABLE {t} RENAME v TO w",
    ],
}


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
def test_steps_that_only_look_harmless_leave_the_right_rows(db, wd, running):
    create(db, *DECEPTIONS)
    db.sql("CREATE TABLE leafless (id int PRIMARY KEY) PARTITION BY RANGE (id)")
    if running:
        wd.start()
    wd.sync()
    db.sql("".join(map(churn, DECEPTIONS)))
    wd.sync()
    for table, transactions in DECEPTIONS.items():
        for transaction in transactions:
            db.sql(transaction.format(t=table))
    db.sql("""CREATE TABLE leaf PARTITION OF leafless DEFAULT; INSERT INTO leafless VALUES (1);
              ALTER TABLE leafless ADD w int DEFAULT 7""")
    assert_all_equal(wd, [*DECEPTIONS, "leafless"])


def test_a_column_that_takes_a_dropped_ones_name_keeps_its_values(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v text, w text); INSERT INTO t VALUES (1, 'a', 'A')")
    configure(wd, "t", mode="append")
    wd.start()
    wd.sync()
    db.sql("INSERT INTO t VALUES (2, 'b', 'B')")
    wd.sync()
    db.sql("ALTER TABLE t DROP v; ALTER TABLE t RENAME w TO v; INSERT INTO t VALUES (3, 'C')")
    wd.sync()
    assert (column(wd, "t", "v"), column(wd, "t", "v_dropped")) == (["A", "B", "C"], ["a", "b", None])


def test_a_partition_column_that_gets_another_name_in_the_lake_costs_a_copy(db, wd):
    db.sql('CREATE TABLE t (id int PRIMARY KEY, "Part" int, part int); INSERT INTO t VALUES (1, 5, 6)')
    configure(wd, "t", partition_by=["part"])
    wd.once()
    db.sql('ALTER TABLE t DROP "Part"')
    assert_targets_equal(wd)


@pytest.mark.parametrize(
    ("before", "afterwards", "copies"),
    [
        ("ADD w int DEFAULT 7", "ALTER TABLE t RENAME w TO x", 1),
        ("RENAME v TO w", "ALTER TABLE t RENAME w TO v", 1),
        ("DROP v", "ALTER TABLE t ADD v date", 1),
        ("ADD w mood DEFAULT 'ok'", "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'", 2),
    ],
)
@pytest.mark.long
def test_a_crash_between_a_migrations_commit_and_the_checkpoint(db, wd, proxy, before, afterwards, copies):
    db.sql("CREATE TYPE mood AS ENUM ('ok')")
    create(db, "t")
    wd.once()
    db.sql(f"{churn('t')} ALTER TABLE t {before}")
    kill_at(wd, proxy, after, commits("t"), "run", "--once")
    db.sql(afterwards)
    wd.assert_equal("t")
    assert wd.copies("t") == copies


def test_a_new_label_that_an_older_transaction_renames_and_replaces_is_not_taken_for_its_successor(db, wd):
    db.sql("CREATE TYPE mood AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, w mood)")
    wd.once()
    db.sql("ALTER TYPE mood ADD VALUE 'x'")
    with db.connect() as older:
        older.execute("BEGIN; ALTER TYPE mood RENAME VALUE 'x' TO 'y'; ALTER TYPE mood ADD VALUE 'x'")
        db.sql("INSERT INTO t VALUES (1, 'x')")
        older.execute("COMMIT")
    db.sql("VACUUM pg_enum")
    wd.assert_equal("t")
