"""A change to one partition reads that partition at most."""

import pytest

from harness import oracle
from harness.operating import Endpoints
from harness.postgres import system_pg_bin
from harness.reads import Reads
from harness.scenarios import BIG, PG18, assert_all_equal, create, follows_attachments, wait_for_copy
from harness.system import eventually
from harness.targets import assert_feeds_give_tables, assert_targets_equal, configure

# `a` is a range of its own, `b` is split into lists, and `rest` takes what is left. Each leaf has ten rows.
TREE = """
    CREATE TABLE {t} (id int, kind text, v text, PRIMARY KEY (id, kind)) PARTITION BY RANGE (id);
    CREATE TABLE {t}_a PARTITION OF {t} FOR VALUES FROM (0) TO (100);
    CREATE TABLE {t}_b PARTITION OF {t} FOR VALUES FROM (100) TO (200) PARTITION BY LIST (kind);
    CREATE TABLE {t}_bx PARTITION OF {t}_b FOR VALUES IN ('x', 'it''s');
    CREATE TABLE {t}_by PARTITION OF {t}_b DEFAULT;
    CREATE TABLE {t}_rest PARTITION OF {t} DEFAULT;
    INSERT INTO {t} SELECT start + g, kind, 'v' || g FROM generate_series(0, 9) g,
        (VALUES (0, 'x'), (100, 'it''s'), (100, 'y'), (900, 'x')) leaves (start, kind)"""
FILLED = """CREATE TABLE aside.{t} (v text, kind text NOT NULL, id int NOT NULL);
            INSERT INTO aside.{t} SELECT 'new', 'x', generate_series({start}, {start} + 4)"""

# Each case has its transactions, and the one leaf that may be read.
CHANGES = {
    "drop_range": (["DROP TABLE {t}_a"], None),
    "detach_range": (["ALTER TABLE {t} DETACH PARTITION {t}_a", "UPDATE {t}_a SET v = 'outside'"], None),
    "drop_list": (["DROP TABLE {t}_bx"], None),
    "drop_inner_default": (["DROP TABLE {t}_by"], None),
    "drop_default": (["DROP TABLE {t}_rest"], None),
    "drop_subtree": (["DROP TABLE {t}_b"], None),
    "range_to_default": (["DROP TABLE {t}_a", "INSERT INTO {t} VALUES (1, 'x', 'again')"], None),
    "range_to_new_leaf": (
        [
            """DROP TABLE {t}_a; CREATE TABLE {t}_c PARTITION OF {t} FOR VALUES FROM (0) TO (50);
               INSERT INTO {t} VALUES (1, 'x', 'again')"""
        ],
        None,
    ),
    "truncated": (["TRUNCATE {t}_bx", "INSERT INTO {t} VALUES (100, 'x', 'after')"], "{t}_bx"),
    "attached": (
        [
            FILLED.replace("{start}", "200"),
            "ALTER TABLE {t} ATTACH PARTITION aside.{t} FOR VALUES FROM (200) TO (300)",
        ],
        "aside.{t}",
    ),
    "exchanged": (
        [
            FILLED.replace("{start}", "8"),
            "DROP TABLE {t}_a; ALTER TABLE {t} ATTACH PARTITION aside.{t} FOR VALUES FROM (0) TO (100)",
        ],
        "aside.{t}",
    ),
}
WRITE = f"""UPDATE {{t}} SET v = {BIG} WHERE id % 100 = 3; DELETE FROM {{t}} WHERE id % 100 = 4;
            UPDATE {{t}} SET id = id + 10 WHERE id % 10 = 3;"""


@pytest.mark.parametrize(
    ("options", "running"),
    [
        ({}, False),
        ({}, True),
        ({"change_feed": True, "partition_by": ["kind"]}, False),
        ({"mode": "history"}, False),
        ({"mode": "changelog"}, False),
        ({"mode": "changelog", "partition_by": ["_op"]}, True),
        ({"soft_delete": True}, True),
    ],
    ids=str,
)
@pytest.mark.long
def test_only_the_part_is_read(db, wd, options, running):
    db.sql("CREATE SCHEMA aside")
    changes = {name: it for name, it in CHANGES.items() if follows_attachments(db) or it[1] != "aside.{t}"}
    for table in changes:
        db.sql(TREE.format(t=table))
        configure(wd, table, **options)
    with Reads(wd).during(running=running) as read:
        for table, (transactions, _) in changes.items():
            for transaction in [WRITE, *transactions, WRITE]:
                db.sql(transaction.format(t=table))
    allowed = {leaf.format(t=table) for table, (_, leaf) in changes.items() if leaf}
    assert set(read) == allowed and max(read.values()) <= 10
    assert_targets_equal(wd)
    assert {wd.copies(table) for table in changes} == {1}
    if options.get("change_feed"):
        assert_feeds_give_tables(wd)


def test_a_changelog_records_the_rows_of_a_part_that_leaves_as_deleted(db, wd):
    db.sql("""CREATE TABLE t (day int, v text) PARTITION BY LIST (day);
              CREATE TABLE a PARTITION OF t FOR VALUES IN (1); ALTER TABLE a REPLICA IDENTITY FULL;
              CREATE TABLE b PARTITION OF t FOR VALUES IN (2); ALTER TABLE b REPLICA IDENTITY FULL;
              INSERT INTO t VALUES (1, 'twice'), (1, 'twice'), (1, 'gone'), (2, 'twice'), (2, 'twice')""")
    configure(wd, "t", mode="changelog")
    wd.once()
    db.sql("DELETE FROM t WHERE v = 'gone'; DROP TABLE a")
    assert_targets_equal(wd)
    names, rows = oracle.lake_rows(wd.location("t"))
    entries = [dict(zip(names, row, strict=True)) for row in rows.elements()]
    deleted = sorted(entry["v"] for entry in entries if (entry["_op"], entry["day"]) == ("delete", 1))
    assert deleted == ["gone", "twice", "twice"]
    assert len({(entry["_lsn"], entry["_seq"]) for entry in entries}) == len(entries)
    assert wd.copies("t") == 1


@pytest.mark.parametrize(
    "then",
    [
        "UPDATE t SET v = 'changed' WHERE id = 1; DELETE FROM t WHERE id = 2; DROP TABLE t_a",
        """CREATE TABLE c PARTITION OF t FOR VALUES FROM (900) TO (1000);
           INSERT INTO t VALUES (900, 'x', 'again')""",
    ],
    ids=["grows", "shrinks"],
)
def test_a_truncated_default_partition_is_not_judged_by_its_later_bounds(db, wd, then):
    db.sql(TREE.format(t="t"))
    configure(wd, "t", mode="changelog")
    wd.once()
    db.sql("TRUNCATE t_rest")
    db.sql(then)
    assert_targets_equal(wd)


def test_a_hash_partition_is_read_with_its_siblings_and_no_others(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
              CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (100);
              CREATE TABLE b PARTITION OF t FOR VALUES FROM (100) TO (200) PARTITION BY HASH (id);
              CREATE TABLE b0 PARTITION OF b FOR VALUES WITH (MODULUS 2, REMAINDER 0);
              CREATE TABLE b1 PARTITION OF b FOR VALUES WITH (MODULUS 2, REMAINDER 1);
              INSERT INTO t SELECT generate_series(0, 199)""")
    with Reads(wd).during(running=False) as read:
        db.sql("TRUNCATE b0")
    assert set(read) == {"b1"}
    wd.assert_equal("t")


def test_a_range_of_text_is_not_judged_by_the_lakes_order(new_cluster, new_waldelta):
    wd = new_waldelta(db := new_cluster(binaries=PG18).create_database("shop"))
    db.sql("""CREATE TABLE t (id text COLLATE "en-x-icu" PRIMARY KEY) PARTITION BY RANGE (id);
              CREATE TABLE a PARTITION OF t FOR VALUES FROM ('a') TO ('c');
              CREATE TABLE z PARTITION OF t DEFAULT;
              INSERT INTO t VALUES ('a'), ('B'), ('b'), ('C'), ('d')""")
    wd.once()
    db.sql("DROP TABLE a")
    wd.assert_equal("t")


def assert_equal_with_sources(db, wd, table):
    wd.sync()
    source = "(SELECT relnamespace::regnamespace || '.' || relname FROM pg_class WHERE oid = {}.tableoid)"
    names, rows = oracle.source_rows(db, ("public", table), computed={"_source": source.format(table)})
    wanted = [names[-1], *names[:-1]], type(rows)((row[-1], *row[:-1]) for row in rows.elements())
    oracle.assert_same(table, oracle.lake_rows(wd.location(table)), wanted)


def test_pg_partman_turns_its_partitions_over_without_a_read(new_cluster, new_waldelta):
    db = new_cluster(binaries=system_pg_bin()).create_database("shop")
    wd = new_waldelta(db)
    is_old = db.value("SELECT default_version < '5' FROM pg_available_extensions WHERE name = 'pg_partman'")
    how = "p_type := 'native', p_interval := 'daily'" if is_old else "p_interval := '1 day'"
    db.sql(f"""CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman;
               CREATE TABLE events (id int NOT NULL, at timestamptz NOT NULL, v text) PARTITION BY RANGE (at);
               CREATE TABLE partman.model (LIKE events, PRIMARY KEY (id));
               SELECT partman.create_parent(p_parent_table := 'public.events', p_control := 'at', {how},
                                            p_template_table := 'partman.model');
               INSERT INTO events SELECT id, now() + day * interval '1 day', 'v'
               FROM generate_series(1, 5) id, generate_series(-4, 4) day""")
    wd.config["tables"] = [{"name": "public.events"}]
    with Reads(wd).during(running=False) as read:
        db.sql("UPDATE events SET v = 'changed' WHERE id = 1")
        db.sql("UPDATE partman.part_config SET retention = '2 days', retention_keep_table = false")
        db.sql("SELECT partman.run_maintenance()")
        db.sql("INSERT INTO events VALUES (1, now() + interval '6 days'); DELETE FROM events WHERE id = 2")
    assert not db.value("SELECT count(*) FROM events WHERE at < now() - interval '3 days'")
    # A leaf whose key is its own is published once it has that key, and is read until then.
    assert read.total() <= 1
    assert_equal_with_sources(db, wd, "events")
    assert wd.copies("events") == 1


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
def test_a_key_that_only_the_leaves_have_is_kept_apart_by_leaf(db, wd, running):
    db.sql("CREATE TABLE t (id int NOT NULL, day int, v text) PARTITION BY LIST (day)")
    for day in (1, 2, 3):
        db.sql(f"""CREATE TABLE t{day} PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN ({day});
                   INSERT INTO t SELECT generate_series(1, 3), {day}, 'v'""")
    with Reads(wd).during(running=running) as read:
        db.sql("UPDATE t SET v = 'w' WHERE (id, day) = (1, 1); DELETE FROM t WHERE (id, day) = (2, 2)")
        db.sql("UPDATE t SET day = 2 WHERE (id, day) = (2, 1); DROP TABLE t3")
    assert read == {}
    assert_equal_with_sources(db, wd, "t")
    wd.run("verify")


def test_a_leaf_that_cannot_be_published_is_reported_and_later_copied_alone(db, wd):
    db.sql("""CREATE TABLE t (id int) PARTITION BY RANGE (id);
              CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (10); ALTER TABLE a REPLICA IDENTITY FULL;
              INSERT INTO t VALUES (1), (2)""")
    reads = Reads(wd)
    wd.once()
    reads.so_far()
    db.sql("SELECT pg_stat_reset()")
    service = Endpoints.start(wd)
    db.sql("CREATE TABLE b PARTITION OF t DEFAULT; INSERT INTO t VALUES (3), (11), (12)")
    db.sql("DELETE FROM b WHERE id = 12")
    service.wait_for_metric(1, "table_left_out_parts", "t")
    wd.sync()
    oracle.assert_equal(db, ("public", "t"), wd.location("t"), where="id < 10")
    assert "lacks the rows of a part" in wd.run("status").stdout
    assert "public.b" in wd.run("check", code=3).stdout
    db.sql("ALTER TABLE b REPLICA IDENTITY FULL")
    service.wait_for_metric(0, "table_left_out_parts", "t")
    wd.assert_equal("t")
    wd.processes[-1].stop()
    assert reads.so_far() == {"b": 1}


@pytest.mark.long
def test_a_copy_of_1500_partitions_holds_few_locks(new_cluster, new_waldelta):
    db = new_cluster().create_database("shop")
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, a int, b int, c int) PARTITION BY LIST (id);
              CREATE INDEX ON t (a); CREATE INDEX ON t (b); CREATE INDEX ON t (c)""")
    for first in range(0, 1500, 100):
        leaf = "CREATE TABLE t{0} PARTITION OF t FOR VALUES IN ({0}); INSERT INTO t{0} VALUES ({0});"
        db.sql("".join(map(leaf.format, range(first, first + 100))))
    wd = new_waldelta(db)
    process, most = wd.spawn("run", "--once"), 0
    query = """SELECT coalesce(max(count), 0) FROM (SELECT count(*) FROM pg_locks WHERE relation >= 16384
               AND pid IN (SELECT pid FROM pg_stat_activity WHERE query ~* 'copy|lock table')
               GROUP BY pid) s"""
    while process.running:
        most = max(most, db.value(query))
    assert process.popen.returncode == 0, process.log()
    assert 0 < most < 50
    assert sorted(wd.location("t").read()["id"].to_pylist()) == list(range(1500))


@pytest.mark.long
def test_a_copy_finishes_while_partitions_keep_coming(db, wd):
    create(db, "other")
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
              CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (10000);
              INSERT INTO t SELECT g, repeat(md5(g::text), 32) FROM generate_series(1, 4096) g""")
    wd.config["copy"] = {"max_rate": "512KiB/s"}
    process = wd.start()
    wait_for_copy(db)
    ids = iter(range(10000, 20000))

    def is_copied():
        n = next(ids)
        db.sql(f"""SET LOCAL lock_timeout = '5s';
                   CREATE TABLE t{n} PARTITION OF t FOR VALUES FROM ({n}) TO ({n + 1});
                   INSERT INTO t VALUES ({n}, 'new')""")
        return wd.table("t")["state"] == "streaming"

    eventually("the copy has ended", is_copied)
    assert_all_equal(wd, ["t", "other"])
    assert wd.copies("t") == 1 and "giving way" not in process.log()


def test_a_default_partition_that_shrinks_and_then_leaves_takes_all_its_rows(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
              CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (250), (900)""")
    wd.once()
    wd.config["batch"] = {"interval": "1h"}
    process = wd.start()
    db.sql("DELETE FROM t WHERE id = 250")
    db.sql("CREATE TABLE c PARTITION OF t FOR VALUES FROM (200) TO (300); INSERT INTO t VALUES (251)")
    checkpoints = wd.lake / "_waldelta/waldelta/checkpoint"
    eventually("the new bounds are recorded", lambda: '"300"' in max(checkpoints.glob("0*")).read_text())
    process.kill()
    db.sql("DROP TABLE rest")
    wd.assert_equal("t")


def test_a_partition_that_leaves_and_returns_just_before_its_copy_keeps_its_rows(db, wd):
    db.sql(TREE.format(t="t"))
    wd.start()
    wd.sync()
    turn = (
        "ALTER TABLE t DETACH PARTITION t_a; ALTER TABLE t ATTACH PARTITION t_a FOR VALUES FROM (0) TO (100)"
    )
    with db.connect(autocommit=False) as later:
        # The copy's snapshot waits for this transaction, and so shows the second turn.
        later.execute("SELECT pg_current_xact_id()")
        db.sql(turn)
        waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'transactionid'"
        eventually("the snapshot waits", lambda: db.value(waiting))
        later.execute(turn)
    wd.assert_equal("t")
