"""`mode = "append"`: every inserted row, whatever the source does to it later, and `dedupe`."""

import shutil
from collections import Counter

import pytest

from harness import audit, modes
from harness.faults import kill_at
from harness.modes import select
from harness.proxies import after, before, commits
from harness.scenarios import BIG, PARTITIONED, column, create, reason
from harness.targets import assert_feeds_give_tables, assert_targets_equal, configure, set_mask_key, status

pytest_plugins = ["harness.store_fixtures"]

DEDUPE = {"key": ["event"], "time": "at", "lookback": "3d"}
EVENTS = "CREATE TABLE t (id int, event text, at timestamptz)"


def send(db, *events):
    """Inserts `(id, event, day of January 2020)` in one transaction."""
    values = ", ".join(["(%s, %s, '2019-12-31Z'::timestamptz + %s::int * interval '24h')"] * len(events))
    db.sql(f"INSERT INTO t VALUES {values}", [value for event in events for value in event])


def test_rows_stay_as_inserted_and_the_source_needs_no_identity(db, wd):
    create(db, "keyed")
    db.sql(f"CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'twin'), (1, 'twin'), (2, {BIG})")
    for table in ("t", "keyed"):
        audit.watch(db, table)
        configure(wd, table, mode="append", change_feed=True)
    configure(wd, "t", "shaped", mode="append", filter="id > 1", partition_by=["id"], cluster_by=["v"])
    configure(wd, "keyed", "mirror")
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()

    for table in ("t", "keyed"):
        db.sql(f"""INSERT INTO {table} VALUES (4, 'as inserted'), (5, {BIG}); UPDATE {table} SET v = 'later';
                   DELETE FROM {table} WHERE id IN (1, 4); INSERT INTO {table} VALUES (1, 'twin')""")
    assert_targets_equal(wd)
    db.sql("""TRUNCATE t, keyed; INSERT INTO keyed VALUES (1, 'after');
              INSERT INTO t SELECT g % 3, repeat(md5(g::text), 32) FROM generate_series(1, 2000) g""")
    wd.run("maintain")
    assert_targets_equal(wd)

    wd.run("verify")
    assert_feeds_give_tables(wd)
    assert db.sql("SELECT pubname FROM pg_publication_tables WHERE tablename = 't'") == [
        ("waldelta_inserts",)
    ]
    for target in ("t", "keyed", "shaped"):
        assert (wd.copies(target), modes.has_deletion_vectors(wd, target)) == (1, False)


def test_pruned_partitions_stay_and_a_moved_row_is_there_twice_or_with_dedupe_once(db, wd):
    db.sql("CREATE TABLE t (id int, part int, at date DEFAULT '2020-01-01') PARTITION BY LIST (part)")
    for part in range(1, 5):
        db.sql(
            f"""CREATE TABLE t{part} PARTITION OF t FOR VALUES IN ({part});
                   INSERT INTO t VALUES ({part}, {part})"""
        )
    configure(wd, "t", mode="append")
    configure(wd, "t", "deduped", mode="append", dedupe=DEDUPE | {"key": ["id"]})
    wd.start()
    wd.sync()

    db.sql("UPDATE t SET part = 2 WHERE id = 1")
    db.sql("DROP TABLE t2; ALTER TABLE t DETACH PARTITION t3; TRUNCATE t4")
    wd.sync()
    db.sql("CREATE TABLE t5 PARTITION OF t FOR VALUES IN (5); INSERT INTO t VALUES (5, 5)")
    wd.sync()

    once = Counter((n, n) for n in range(1, 6))
    assert select(wd, "deduped", "id, part") == once
    assert select(wd, "t", "id, part") == once + Counter([(1, 2)])
    assert (wd.copies("t"), wd.copies("deduped")) == (1, 1)


def test_missing_rows_are_added_by_key_and_a_table_without_one_waits_for_the_operator(db, wd):
    for table, key in [("keyed", "PRIMARY KEY"), ("t", "")]:
        db.sql(f"""CREATE TABLE {table} (id int {key}, at date DEFAULT '2020-01-01');
                   INSERT INTO {table} VALUES (1), (2), (3), (4)""")
    targets = [
        configure(wd, "keyed", mode="append", filter="id <> 3"),
        configure(wd, "t", "deduped", mode="append", filter="id <> 3", dedupe=DEDUPE | {"key": ["id"]}),
        configure(wd, "t", mode="append", filter="id <> 3"),
    ]
    wd.once()

    for table in ("keyed", "t"):
        db.sql(f"INSERT INTO {table} VALUES (5), (6); DELETE FROM {table} WHERE id IN (1, 5)")
    for entry in targets:
        del entry["filter"]
    wd.once(code=3)

    assert column(wd, "keyed") == column(wd, "deduped") == [1, 2, 3, 4, 5, 6]
    failed = status(wd)["t"]
    assert (failed["state"], "resync" in failed["reason"], "holds_wal_from" in failed) == (
        "failed",
        True,
        True,
    )

    db.sql("INSERT INTO t VALUES (7); DELETE FROM t WHERE id = 7")
    wd.once(code=3)
    wd.run("resync", "public/t")
    wd.once()
    assert column(wd, "t") == [1, 2, 4, 5, 6, 7]
    assert column(wd, "deduped") == [1, 2, 3, 4, 5, 6, 7]


def test_attached_partition_and_a_range_add_only_the_rows_that_are_missing(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
              CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (10);
              INSERT INTO t VALUES (1, 'first'), (2, 'first'), (3, 'first')""")
    configure(wd, "t", mode="append")
    wd.once()

    db.sql("""DELETE FROM t WHERE id = 1; UPDATE t SET v = 'later';
              CREATE TABLE t2 (LIKE t INCLUDING ALL); INSERT INTO t2 VALUES (11, 'first');
              ALTER TABLE t ATTACH PARTITION t2 FOR VALUES FROM (10) TO (20)""")
    wd.once()
    assert select(wd, "t", "id, v") == Counter((key, "first") for key in (1, 2, 3, 11))

    db.sql("UPDATE t SET id = 4 WHERE id = 3; UPDATE t SET id = 12 WHERE id = 11")
    wd.run("resync", "public.t", "--range", "id=0..10")
    wd.once()
    assert column(wd, "t") == [1, 2, 3, 4, 11]
    assert column(wd, "t", "v") == ["first", "first", "first", "later", "first"]


def test_ddl_copies_nothing_so_a_table_without_a_key_goes_on(db, wd):
    db.sql("CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'pruned'), (2, 'kept')")
    configure(wd, "t", mode="append")
    wd.once()

    db.sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3, 'before')")
    db.sql(
        "ALTER TABLE t RENAME v TO w; ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (4, 'after')"
    )
    wd.once()
    assert column(wd, "t", "w") == ["pruned", "kept", "before", "after"]

    db.sql("ALTER PUBLICATION waldelta_inserts DROP TABLE t")
    db.sql("INSERT INTO t VALUES (5, 'unseen')")
    wd.once(code=3)
    assert "resync" in reason(wd, "t", "failed")


def test_dedupe_keeps_the_first_of_a_key_within_the_window_across_restarts_and_a_lost_cache(db, wd):
    db.sql(EVENTS)
    send(db, (1, "a", 10), (-1, "a", 8), (2, "old", 1), (3, "old", 9), (4, None, 10), (5, None, 10))
    set_mask_key(wd, "a mask key for the tests")
    configure(wd, "t", mode="append", dedupe=DEDUPE, change_feed=True)
    configure(
        wd, "t", "hashed", mode="append", dedupe=DEDUPE, mask={"event": "hash"}, partition_by=["day(at)"]
    )
    wd.once()
    late_in_the_copy = status(wd)["t"]["late_rows"]

    def assert_kept(last, late):
        """Rows that must be dropped have negative ids."""
        wd.once()
        assert column(wd, "t") == column(wd, "hashed") == list(range(1, last + 1))
        assert status(wd)["t"]["late_rows"] - late_in_the_copy == late

    assert_kept(5, late=0)
    send(db, (-2, "a", 10), (6, "b", 7), (-3, "b", 10), (7, None, 10))
    assert_kept(7, late=0)
    send(db, (8, "a", 6), (9, "a", None), (-4, "b", 9))
    assert_kept(9, late=2)
    shutil.rmtree(wd.cache, ignore_errors=True)
    send(db, (-5, "a", 7), (-6, "old", 10), (10, "c", 6))
    assert_kept(10, late=3)
    wd.run("maintain")
    send(db, (11, "d", 13))
    send(db, (12, "b", 12), (-7, "a", 11), (-8, "b", 13), (13, "e", 9))
    assert_kept(13, late=4)
    assert_feeds_give_tables(wd)


def test_a_time_in_the_future_does_not_make_all_other_rows_late(db, wd):
    db.sql("CREATE TABLE t (id int, tenant int, event int, at timestamp DEFAULT (now() AT TIME ZONE 'UTC'))")
    configure(wd, "t", mode="append", dedupe=DEDUPE | {"key": ["tenant", "event"]})
    wd.once()

    db.sql("INSERT INTO t VALUES (1, 1, 1, '2999-01-01'), (2, 1, 2, 'infinity'), (3, 1, 3, DEFAULT)")
    wd.once()
    shutil.rmtree(wd.cache, ignore_errors=True)
    db.sql("INSERT INTO t VALUES (-1, 1, 1), (-2, 1, 2), (-3, 1, 3), (4, 2, 3), (5, NULL, 3), (6, NULL, 3)")
    wd.once()

    assert (column(wd, "t"), status(wd)["t"]["late_rows"]) == ([1, 2, 3, 4, 5, 6], 0)


def test_dedupe_spans_the_parts_of_a_transaction_far_above_the_memory(db, wd):
    db.sql(f"{EVENTS}; ALTER TABLE t ADD v text")
    configure(wd, "t", mode="append", dedupe=DEDUPE)
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()

    db.sql("""INSERT INTO t SELECT g, g % 1500, '2020-01-01', repeat(md5(g::text), 32)
              FROM generate_series(1, 4000) g""")
    wd.once()

    assert column(wd, "t") == list(range(1, 1501))


def test_kills_around_commits_keep_the_window_and_the_count_of_late_rows_exact(db, wd, proxy):
    db.sql(EVENTS)
    configure(wd, "t", mode="append", dedupe=DEDUPE)
    wd.once()

    for n, when in enumerate([before, after, before, after]):
        send(db, (2 * n + 1, f"e{n}", 10), (-1, "e0", 10), (2 * n + 2, "e0", 1))
        kill_at(wd, proxy, when, commits("t", "batch"), "run", "--once")
    wd.once()

    assert (column(wd, "t"), status(wd)["t"]["late_rows"]) == (list(range(1, 9)), 4)


@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.parametrize(
    "unlogged",
    [
        "CREATE UNLOGGED TABLE p2 PARTITION OF t DEFAULT",
        "ALTER TABLE p1 SET UNLOGGED",
    ],
)
def test_rows_that_a_partition_took_in_while_unlogged_are_a_gap_until_resync(db, wd, unlogged, has_key):
    db.sql(f"""CREATE TABLE t (id int {"PRIMARY KEY" if has_key else ""}) PARTITION BY RANGE (id);
               CREATE TABLE p1 PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1)""")
    configure(wd, "t", mode="append")
    wd.once()

    leaf, key = ("p2", 12) if "p2" in unlogged else ("p1", 2)
    db.sql(f"{unlogged}; INSERT INTO t VALUES ({key}); ALTER TABLE {leaf} SET LOGGED")
    wd.once()

    assert "UNLOGGED" in str(wd.table("t")["gaps"])
    if has_key:
        wd.run("resync", "t")
        wd.once()
        assert column(wd, "t") == [1, key]


def test_vacuum_full_of_a_partition_does_not_add_a_row_again_whose_key_was_updated(db, wd):
    db.sql(PARTITIONED)
    configure(wd, "t", mode="append")
    wd.once()
    db.sql("UPDATE t SET id = 3 WHERE id = 2")

    db.sql("VACUUM FULL p1")
    wd.once()

    assert column(wd, "t") == [1, 2]
