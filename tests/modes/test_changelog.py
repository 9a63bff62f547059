"""`mode = "changelog"`: one entry for each change, in order."""

import shutil

import pytest

from harness import audit, modes
from harness.modes import IDENTITIES, create_identities, entries, on_each
from harness.scenarios import BIG, create, create_bulky, delta_types
from harness.targets import Timeline, assert_feeds_give_tables, assert_targets_equal, configure

ADDED = {"_op": "string", "_lsn": "long", "_seq": "long", "_committed_at": "timestamp"}


@pytest.mark.long
def test_entries_are_what_a_trigger_saw_under_each_identity_with_big_values_whole(db, wd):
    create_identities(db, "v text, big text")
    db.sql(on_each(f"INSERT INTO {{t}} SELECT g, 'old', {BIG} || g FROM generate_series(1, 4) g"))
    for table in IDENTITIES:
        audit.watch(db, table)
        configure(wd, table, mode="changelog")
    wd.once()
    timeline = Timeline(wd)

    timeline.commit(
        on_each(f"""UPDATE {{t}} SET v = 'once' WHERE id = 1; UPDATE {{t}} SET v = 'twice' WHERE id = 1;
                    DELETE FROM {{t}} WHERE id = 2; UPDATE {{t}} SET id = 30 WHERE id = 3;
                    SAVEPOINT s; DELETE FROM {{t}}; ROLLBACK TO s;
                    INSERT INTO {{t}} VALUES (2, 'again', {BIG}); UPDATE {{t}} SET v = NULL WHERE id = 2""")
    )
    timeline.commit(on_each("UPDATE {t} SET v = 'same batch' WHERE id = 30"))
    wd.once()
    timeline.commit(on_each("UPDATE {t} SET v = 'next run'"))
    wd.once()
    shutil.rmtree(wd.cache, ignore_errors=True)
    timeline.commit(on_each("UPDATE {t} SET id = -id, v = 'lost cache'"))
    assert_targets_equal(wd)
    wd.run("verify")
    timeline.commit(
        on_each("DELETE FROM {t} WHERE id = -1; TRUNCATE {t}; INSERT INTO {t} VALUES (-4, 'new')")
    )
    assert_targets_equal(wd)

    audit.assert_all_recorded(wd)
    timeline.check()
    assert {wd.copies(table) for table in IDENTITIES} == {1}


def test_added_columns_have_the_commit_and_each_layout_the_same_entries(db, wd):
    create(db, "t", "other", rows=2)
    audit.watch(db, "t")
    configure(wd, "other", mode="changelog")
    configure(wd, "t", mode="changelog", change_feed=True)
    configure(wd, "t", "by_day", mode="changelog", partition_by=["day(_committed_at)", "_op"])
    configure(wd, "t", "by_v", mode="changelog", partition_by=["v"], cluster_by=["_lsn"], change_feed=True)
    wd.start()
    wd.sync()

    first = modes.commit(db, "DELETE FROM t WHERE id = 1; DELETE FROM other; UPDATE t SET v = 'a/b'")
    wd.sync()
    wd.run("maintain")
    second = modes.commit(db, "UPDATE t SET v = NULL")
    assert_targets_equal(wd)

    rows = modes.rows(wd, "t", "changelog")
    assert [row["_op"] for row in rows] == ["copy", "copy", "delete", "update", "update"]
    assert rows[0]["_lsn"] == rows[1]["_lsn"] < first.lsns.start and rows[0]["_committed_at"] < first.time
    for row, commit, seq in zip(rows[2:], [first, first, second], [0, 1, 0], strict=True):
        assert (row["_lsn"] in commit.lsns, row["_seq"], row["_committed_at"]) == (True, seq, commit.time)
    for target in ("t", "by_day", "by_v"):
        audit.assert_changelog(wd, "t", target)
        assert not modes.has_deletion_vectors(wd, target)
    for row in modes.rows(wd, "by_day", "changelog", "polars"):
        assert row["_committed_at_day"] == row["_committed_at"].date()
    assert_feeds_give_tables(wd)
    assert list(delta_types(wd, "t").items()) == [("id", "integer"), ("v", "string"), *ADDED.items()]


def test_transaction_far_above_the_memory_keeps_its_order_and_its_big_values(db, wd):
    create_bulky(db, "t", 1)
    db.sql(f"ALTER TABLE t ADD big text; UPDATE t SET big = {BIG} || id WHERE id <= 2")
    audit.watch(db, "t")
    configure(wd, "t", mode="changelog")
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()
    version = wd.location("t").open().version()

    db.sql(f"""INSERT INTO t VALUES (0, 'new', {BIG}); UPDATE t SET v = reverse(v);
               UPDATE t SET id = -id WHERE id % 100 = 1; UPDATE t SET v = upper(v) || '.';
               DELETE FROM t WHERE id % 4 = 3; UPDATE t SET v = 'last' WHERE big IS NOT NULL""")
    assert_targets_equal(wd)

    audit.assert_all_recorded(wd)
    assert [commit["waldelta"]["kind"] for commit in wd.commits("t")[version + 1 :]].count("batch") == 1


def test_rows_enter_and_leave_a_filter_and_those_outside_leave_no_entry(db, wd):
    for table in ("keyed", "keyed_full"):
        db.sql(f"""CREATE TABLE {table} (id int NOT NULL, n int); {IDENTITIES[table].format(t=table)};
                   INSERT INTO {table} VALUES (1, 1), (2, -2), (3, -3), (4, 4)""")
        configure(wd, table, mode="changelog", filter="n > 0")
    wd.once()

    for table in ("keyed", "keyed_full"):
        db.sql(f"""UPDATE {table} SET n = -n WHERE id = 1; UPDATE {table} SET n = -n WHERE id = 2;
                   UPDATE {table} SET n = -30 WHERE id = 3; DELETE FROM {table} WHERE id = 3;
                   INSERT INTO {table} VALUES (5, NULL); UPDATE {table} SET n = 40 WHERE id = 4;
                   UPDATE {table} SET n = -10 WHERE id = 1; UPDATE {table} SET n = 10 WHERE id = 1""")
    assert_targets_equal(wd)

    for table in ("keyed", "keyed_full"):
        changes = [(0, "delete", 1), (1, "insert", 2), (2, "update", 4), (3, "insert", 1)]
        assert [(seq, op, key) for op, seq, key in entries(wd, table, "_seq", "id")[2:]] == changes


def test_source_columns_named_like_added_ones_get_other_names(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, _op text, "_LSN" text, _valid_to text);
              INSERT INTO t VALUES (1, 'a', 'b', 'c')""")
    configure(wd, "t", mode="changelog")
    configure(wd, "t", "history", mode="history")
    wd.once()

    db.sql("UPDATE t SET _op = 'delete'")
    assert_targets_equal(wd)

    names = modes.lake_names(wd.location("t").open())
    assert entries(wd, "t", names["_op"], names["_LSN"]) == [("copy", "a", "b"), ("update", "delete", "b")]
    assert list(delta_types(wd, "t"))[4:] == list(ADDED)
    wd.run("verify")
