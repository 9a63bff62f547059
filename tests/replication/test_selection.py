"""Which tables are replicated, where they go, and how they are rebuilt on request."""

import time

import pytest

from harness import oracle
from harness.scenarios import (
    BIG,
    PG18,
    churn,
    column,
    connect_as_owner,
    copiers,
    create,
    create_bulky,
    folders,
    in_state,
    published,
    reason,
    row_counts,
    wait_for_copy,
)
from harness.system import eventually

SHOP = ["public.orders", "public.order_lines", "public.users", "audit.orders", "audit.logins"]
PARTITIONED = """CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                 CREATE TABLE p_a PARTITION OF p FOR VALUES FROM (0) TO (100);
                 CREATE TABLE p_b (v text, id int NOT NULL); ALTER TABLE p ATTACH PARTITION p_b DEFAULT;
                 INSERT INTO p VALUES (1, 'a'), (2, 'a'), (101, 'b'), (102, 'b')"""


def choose(wd, *names):
    wd.config["tables"] = [{"name": name} for name in names]


def publications(db):
    """All that an ALTER PUBLICATION would change."""
    return db.sql("""SELECT p.pubname, p.xmin::text, r.oid FROM pg_publication p
                     LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid ORDER BY 1, 3""")


@pytest.fixture
def wd18(new_cluster, new_waldelta):
    """On a server that has row filters and column lists."""
    return new_waldelta(new_cluster(binaries=PG18).database())


@pytest.mark.parametrize(
    ("names", "exclude", "chosen"),
    [
        ([], [], SHOP),
        (["public.users", "audit.orders"], [], ["public.users", "audit.orders"]),
        (["public.order*"], [], ["public.orders", "public.order_lines"]),
        (["*.orders", "public.orders"], [], ["public.orders", "audit.orders"]),
        ([], ["audit.*", "public.users"], ["public.orders", "public.order_lines"]),
        (["audit.*"], ["*.orders"], ["audit.logins"]),
    ],
    ids=["no list", "list", "glob", "matched twice", "exclude", "glob and exclude"],
)
def test_only_the_chosen_tables_are_published_and_replicated(db, wd, names, exclude, chosen):
    db.sql("CREATE SCHEMA audit")
    create(db, *SHOP)
    if names:
        choose(wd, *names)
    wd.config["exclude"] = exclude
    wd.once()
    db.sql("".join(map(churn, SHOP)))
    wd.once()
    assert folders(wd) == {name.replace(".", "/") for name in chosen}
    in_publication = db.sql("SELECT schemaname || '.' || tablename FROM pg_publication_tables")
    assert sorted(name for (name,) in in_publication) == sorted(chosen)
    for name in chosen:
        oracle.assert_equal(db, tuple(name.split(".")), wd.location(name.replace(".", "/")))


def test_a_named_table_that_does_not_exist_refuses_the_first_run(db, wd):
    create(db, "t")
    choose(wd, "public.t", "public.absent")
    assert "public.absent" in wd.once(code=3)
    assert not publications(db) and not folders(wd)


def test_a_glob_that_matches_nothing_yet_takes_tables_later(db, wd):
    choose(wd, "public.later_*")
    wd.once()
    create(db, "later_1", "other")
    wd.assert_equal("later_1")
    assert folders(wd) == {"public/later_1"}


def test_one_table_feeds_two_targets_with_their_own_options(db, wd):
    create(db, "t")
    wd.config["tables"] = [
        {"name": "public.t", "target": "gold/sales/t"},
        {"name": "public.t", "target": "raw/t", "types": {"id": "string"}},
    ]
    wd.once()
    db.sql(churn("t"))
    wd.once()
    oracle.assert_equal(db, ("public", "t"), wd.location("gold/sales/t"))
    assert column(wd, "raw/t") == ["2", "3", "5"]
    assert folders(wd) == {t["target"] for t in wd.status()["tables"]} == {"gold/sales/t", "raw/t"}


def test_a_second_pipeline_runs_new_options_beside_the_first_and_outlives_it(db, wd, new_waldelta):
    create(db, "t")
    old = wd.start()
    wd.sync()
    second = new_waldelta(db)
    second.config |= {"name": "second", "tables": [{"name": "public.t", "types": {"id": "string"}}]}
    second.start()
    second.sync()
    db.sql(churn("t"))
    for pipeline, ids in ((wd, [2, 3, 5]), (second, ["2", "3", "5"])):
        pipeline.sync()
        pipeline.run("verify")
        assert column(pipeline, "t") == ids

    old.stop()
    wd.run("teardown", "--yes")
    db.sql(churn("t"))
    second.sync()
    assert (column(second, "t"), second.copies("t")) == (["3", "5", "7"], 1)


def test_a_new_target_is_copied_and_the_old_one_stays(db, wd):
    create(db, "t")
    wd.once()
    wd.config["tables"] = [{"name": "public.t", "target": "moved/t"}]
    db.sql(churn("t"))
    wd.once()
    oracle.assert_equal(db, ("public", "t"), wd.location("moved/t"))
    assert column(wd, "t") == [1, 2, 3]


@pytest.mark.parametrize(
    "targets",
    [("../outside", "b"), ("same/t", "same/t")],
    ids=["above the lake", "used twice"],
)
def test_an_unusable_target_is_refused(db, wd, targets):
    create(db, "a", "b")
    wd.config["tables"] = [{"name": f"public.{n}", "target": t} for n, t in zip("ab", targets, strict=True)]
    assert targets[0] in wd.once(code=2)
    assert not publications(db) and not list(wd.home.rglob("_delta_log"))


def test_defaults_hold_for_each_table_that_does_not_override_them(db, wd):
    create(db, "strict", "lenient")
    db.sql(PARTITIONED)
    wd.config["defaults"] = {"on_schema_change": "stop", "on_partition_drop": "keep"}
    choose(wd, "public.strict", "public.p", "public.lenient")
    wd.config["tables"][-1]["on_schema_change"] = "rebuild"
    wd.once()
    db.sql("ALTER TABLE strict DROP v; ALTER TABLE lenient DROP v; DROP TABLE p_b")
    wd.once(code=3)
    assert in_state(wd, "failed") == {"strict"}
    oracle.assert_equal(db, ("public", "lenient"), wd.location("lenient"))
    assert column(wd, "p") == [1, 2, 101, 102]


def test_tables_appear_and_vanish_while_running(db, wd):
    create(db, "t")
    wd.config["exclude"] = ["public.tmp_*"]
    wd.start()
    wd.sync()
    create(db, "fresh", "tmp_1", "fleeting")
    db.sql("DROP TABLE fleeting")
    eventually("the new table streams, unprompted", lambda: in_state(wd, "streaming") == {"t", "fresh"})
    db.sql(churn("fresh"))
    wd.assert_equal("fresh")
    db.sql(f"DROP TABLE fresh; {churn('t')}")
    eventually("the dropped table is skipped", lambda: "fresh" in in_state(wd, "skipped"))
    wd.assert_equal("t")
    assert column(wd, "fresh") == [2, 3, 5]
    assert published(db) == {"t"}
    assert wd.copies("t") == 1


def test_a_table_that_is_dropped_during_its_copy_stops_nothing(db, wd):
    create(db, "other")
    wd.once()
    create_bulky(db, "t", 2)
    wd.config["copy"] = {"max_rate": "32KiB/s"}
    wd.start()
    wait_for_copy(db)
    db.sql(f"SET LOCAL lock_timeout = '30s'; DROP TABLE t; {churn('other')}")
    wd.assert_equal("other")


def test_new_tables_ignore_takes_later_tables_only_by_name(db, wd):
    create(db, "t")
    wd.config["new_tables"] = "ignore"
    process = wd.start()
    wd.sync()
    create(db, "later", "wanted")
    wd.sync()
    process.stop()
    wd.assert_equal("t")
    assert published(db) == {"t"} and folders(wd) == {"public/t"}
    choose(wd, "public.*", "public.wanted")
    wd.assert_equal("t", "wanted")
    assert folders(wd) == {"public/t", "public/wanted"}


def test_a_table_that_leaves_the_list_is_unpublished_and_keeps_its_data(db, wd):
    create(db, "t", "other")
    wd.once()
    choose(wd, "public.other")
    wd.once()
    db.sql(churn("t") + churn("other"))
    wd.assert_equal("other")
    assert published(db) == in_state(wd, "streaming") == {"other"}
    assert column(wd, "t") == [1, 2, 3]


def test_a_parent_and_its_children_each_hold_only_their_own_rows(db, wd):
    create(db, "parent")
    db.sql("""CREATE TABLE child (extra int, PRIMARY KEY (id)) INHERITS (parent);
              INSERT INTO child VALUES (1, 'same key', 1), (10, 'c', 2)""")
    wd.assert_equal("parent", "child")
    db.sql("UPDATE parent SET v = 'both'; DELETE FROM parent WHERE id = 1; INSERT INTO child VALUES (2)")
    wd.assert_equal("parent", "child")
    db.sql("TRUNCATE ONLY parent; ALTER TABLE parent ADD w int DEFAULT 7")
    wd.assert_equal("parent", "child")


def test_choosing_a_parent_does_not_publish_its_children(db, wd):
    create(db, "parent")
    db.sql("CREATE TABLE child () INHERITS (parent); INSERT INTO child VALUES (10, 'c')")
    choose(wd, "public.parent")
    wd.once()
    db.sql("UPDATE parent SET v = 'both'")
    wd.assert_equal("parent")
    assert published(db) == {"parent"}


def test_a_dbas_publication_is_followed_and_needs_no_ownership(db, wd):
    role = connect_as_owner(wd)
    create(db, "t", "later")
    db.sql(f"""CREATE PUBLICATION by_dba FOR TABLE t; GRANT SELECT ON t, later TO {role};
               REVOKE CREATE ON DATABASE {db.name} FROM {role}""")
    wd.config["source"]["publication"] = "by_dba"
    before = publications(db)
    wd.start()
    db.sql(churn("t"))
    wd.assert_equal("t")
    assert folders(wd) == {"public/t"}
    assert publications(db) == before
    db.sql(f"ALTER PUBLICATION by_dba SET TABLE later; {churn('later')}")
    wd.assert_equal("later")
    assert in_state(wd, "streaming") == {"later"}


def test_a_dbas_publication_that_does_not_exist_is_not_created(db, wd):
    create(db, "t")
    wd.config["source"]["publication"] = "by_dba"
    done = wd.run("run", "--once", code=None)
    assert done.returncode in (2, 3) and "by_dba" in done.stderr
    assert not publications(db)


def test_a_publication_for_all_tables_brings_new_tables_and_honours_exclude(db, wd):
    create(db, "t", "unwanted")
    db.sql(f"{PARTITIONED}; CREATE TABLE no_key (id int); CREATE PUBLICATION by_dba FOR ALL TABLES")
    wd.config["source"]["publication"] = "by_dba"
    wd.config["exclude"] = ["public.unwanted"]
    wd.once()
    create(db, "later")
    db.sql("".join(map(churn, ["t", "p", "later", "unwanted"])) + "INSERT INTO no_key VALUES (1)")
    wd.assert_equal("t", "p", "later")
    assert folders(wd) == {"public/t", "public/p", "public/later"}
    assert "replica identity" in reason(wd, "no_key", "skipped")


@pytest.mark.parametrize("via_root", ["true", "false"])
def test_a_dbas_partitioned_table_is_one_table_either_way(db, wd, via_root):
    db.sql(PARTITIONED)
    db.sql(f"CREATE PUBLICATION by_dba FOR TABLE p WITH (publish_via_partition_root = {via_root})")
    wd.config["source"]["publication"] = "by_dba"
    wd.once()
    db.sql(f"UPDATE p SET id = 150 WHERE id = 2; {churn('p')}")
    wd.assert_equal("p")
    assert wd.copies("p") == 1
    db.sql("INSERT INTO p VALUES (3, 'stays'); TRUNCATE p_b")
    wd.assert_equal("p")
    assert folders(wd) == {"public/p"}


@pytest.mark.parametrize(
    "operations", ["insert", "insert, update", "insert, update, delete", "update, delete"]
)
def test_a_publication_of_only_some_operations_never_drifts_silently(db, wd, operations):
    create(db, "t")
    db.sql(f"CREATE PUBLICATION by_dba FOR TABLE t WITH (publish = '{operations}')")
    wd.config["source"]["publication"] = "by_dba"
    choose(wd, "public.t")
    for change in ("SELECT", churn("t"), "TRUNCATE t; INSERT INTO t VALUES (9)"):
        db.sql(change)
        done = wd.run("run", "--once", code=None)
        if done.returncode:
            assert done.returncode == 3 and "publi" in done.stderr
            return
        oracle.assert_equal(db, ("public", "t"), wd.location("t"))


def test_a_row_filter_holds_for_copy_stream_and_verify(wd18):
    wd, db = wd18, wd18.db

    def assert_holds(where):
        wd.once()
        oracle.assert_equal(db, ("public", "t"), wd.location("t"), where=where)

    create(db, "t", rows=10)
    db.sql(f"UPDATE t SET v = {BIG} WHERE id = 2; CREATE PUBLICATION by_dba FOR TABLE t WHERE (id > 5)")
    wd.config["source"]["publication"] = "by_dba"
    assert_holds("id > 5")
    db.sql("""INSERT INTO t VALUES (0, 'out'), (11, 'in'); DELETE FROM t WHERE id IN (3, 7);
              UPDATE t SET id = 21 WHERE id = 1; UPDATE t SET id = -6 WHERE id = 6""")
    assert_holds("id > 5")
    assert wd.copies("t") == 1
    db.sql("UPDATE t SET id = 22 WHERE id = 2")
    assert_holds("id > 5")
    db.sql("ALTER PUBLICATION by_dba SET TABLE t WHERE (id % 2 = 0)")
    assert_holds("id % 2 = 0")
    wd.run("verify")


def test_a_column_list_holds_for_copy_stream_and_verify(wd18):
    wd, db = wd18, wd18.db

    def assert_holds(*columns):
        wd.once()
        oracle.assert_equal(db, ("public", "t"), wd.location("t"), list(columns))

    db.sql("""CREATE TABLE t (secret text, id int PRIMARY KEY, v text);
              INSERT INTO t VALUES ('s', 1, 'a'), ('s', 2, 'b');
              CREATE PUBLICATION by_dba FOR TABLE t (v, id)""")
    role = connect_as_owner(wd)
    db.sql(f"ALTER TABLE t OWNER TO postgres; GRANT SELECT (id, v) ON t TO {role}")
    wd.config["source"]["publication"] = "by_dba"
    assert_holds("id", "v")
    db.sql(f"ALTER TABLE t ADD w int DEFAULT 7; UPDATE t SET secret = 'x'; {churn('t')}")
    assert_holds("id", "v")
    db.sql(f"GRANT SELECT (w) ON t TO {role}; ALTER PUBLICATION by_dba SET TABLE t (id, w)")
    assert_holds("id", "w")
    wd.run("verify")


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
@pytest.mark.long
def test_resync_rebuilds_what_it_names_once(db, wd, running):
    def copies():
        return [wd.copies(table) for table in "abc"]

    create(db, "a", "b", "c")
    if running:
        wd.start()
    wd.sync()
    for arguments, expected in [(["public.a", "public.b"], [2, 2, 1]), (["--all"], [3, 3, 2])]:
        wd.run("resync", *arguments)
        db.sql("".join(map(churn, "abc")))
        wd.assert_equal("a", "b", "c")
        assert copies() == expected
    wd.sync()
    assert copies() == [3, 3, 2]
    assert set(row_counts(wd, "a")) == {3}


def test_resync_of_an_unknown_table_or_of_nothing_is_wrong_usage(db, wd):
    create(db, "t")
    wd.once()
    assert "public.absent" in wd.run("resync", "public.t", "public.absent", code=2).stderr
    wd.run("resync", code=2)
    wd.once()
    assert wd.copies("t") == 1


def test_other_tables_stream_and_readers_keep_the_old_rows_during_a_rebuild(db, wd):
    create(db, "other")
    create_bulky(db, "t", 2)
    wd.once()
    wd.config["copy"] = {"max_rate": "32KiB/s"}
    wd.start()
    wd.run("resync", "public.t")
    wait_for_copy(db)
    db.sql("INSERT INTO other VALUES (4, 'streams on')")
    eventually("the other table streams on", lambda: 4 in column(wd, "other"))
    eventually("status shows the copy", lambda: in_state(wd, "copying") == {"t"})
    assert row_counts(wd, "t") == [2048]


def test_copies_keep_to_the_workers_and_the_rate(db, wd):
    tables = [f"t{number}" for number in range(6)]
    for table in tables:
        create_bulky(db, table, 1)
    wd.config["copy"] = {"workers": 2, "max_rate": "2MiB/s"}
    began, seen = time.monotonic(), set()
    process = wd.spawn("run", "--once")
    eventually("the run has ended", lambda: seen.add(copiers(db)) or not process.running)
    assert process.popen.returncode == 0
    assert max(seen) in (1, 2)
    # Three seconds at that rate, less a first burst. A slow machine cannot fail this.
    assert time.monotonic() - began > 1.8
    wd.assert_equal(*tables)


def test_a_full_spool_pauses_reading_and_loses_nothing(db, wd):
    create_bulky(db, "t", 3)
    wd.config["batch"]["memory"] = "1MiB"
    wd.config["copy"] = {"max_rate": "1MiB/s", "max_spool": "1MiB"}
    process = wd.start()
    wait_for_copy(db)
    for part in range(8):
        db.sql(f"UPDATE t SET v = v || '!' WHERE id % 4 = {part % 4}")
    process.wait_for_log("spool is full")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


def test_one_failed_table_holds_back_neither_the_others_nor_the_slot(db, wd):
    create(db, "t", "other")
    choose(wd, "public.t", "public.other")
    process = wd.start()
    wd.sync()
    db.sql("DROP TABLE t")
    written = db.value("SELECT pg_current_wal_insert_lsn()::text")
    db.sql("INSERT INTO other VALUES (4, 'streams on')")
    assert "public.t" in wd.run("wait", "--timeout", "60s", code=3).stderr
    assert reason(wd, "t", "failed")
    eventually("the other table streams on", lambda: 4 in column(wd, "other"))
    passed = "SELECT confirmed_flush_lsn > %s::pg_lsn FROM pg_replication_slots WHERE slot_name = 'waldelta'"
    eventually("the slot moves on", lambda: db.value(passed, [written]))
    assert process.running
    create(db, "t", rows=5)
    wd.assert_equal("t", "other")


def test_a_later_table_that_the_role_does_not_own_awaits_a_grant_alone(db, wd):
    create(db, "other")
    role = connect_as_owner(wd)
    wd.once()
    create(db, "t")
    db.sql(churn("other"))
    wd.once()
    assert "awaiting a grant" in reason(wd, "t", "skipped")
    oracle.assert_equal(db, ("public", "other"), wd.location("other"))
    db.sql(f"ALTER TABLE t OWNER TO {role}")
    wd.assert_equal("t", "other")


def test_another_shard_is_refused_and_no_table_leaves_the_publication(db, wd):
    create(db, *(f"t{n}" for n in range(8)))
    wd.config["shard"] = "1/2"
    wd.once()
    before = published(db)

    wd.config["shard"] = "1/3"

    assert "`shard`" in wd.run("check", code=3).stdout
    assert "`shard`" in wd.once(code=2)
    assert published(db) == before


@pytest.mark.parametrize("shard", ["1/2", "2/2"])
def test_nested_targets_are_refused_in_every_shard(db, wd, shard):
    create(db, "a", "b")
    wd.config |= {"shard": shard, "tables": [{"name": "a", "target": "x"}, {"name": "b", "target": "x/y"}]}

    assert "overlaps" in wd.once(code=2)
