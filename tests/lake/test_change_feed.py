"""Delta's Change Data Feed, as Python deltalake reads it."""

import shutil
from collections import Counter

import pytest

from harness import change_feed, oracle
from harness.change_feed import AFTER, BEFORE, DELETE, INSERT, assert_replay_gives_source, newest
from harness.commit_log import CommitLog
from harness.faults import assert_equal_without_rebuild, change, create_tables, kill_at
from harness.proxies import after, before, commits
from harness.scenarios import BIG, create, create_bulky

pytest_plugins = ["harness.store_fixtures"]

IDENTITIES = {
    "by_key": "ALTER TABLE {t} ADD PRIMARY KEY (id)",
    "by_index": "CREATE UNIQUE INDEX ON {t} (id); ALTER TABLE {t} REPLICA IDENTITY USING INDEX {t}_id_idx",
    "full_with_key": "ALTER TABLE {t} ADD PRIMARY KEY (id), REPLICA IDENTITY FULL",
}


@pytest.fixture(autouse=True)
def with_feed(wd):
    wd.config["defaults"] = {"change_feed": True}


def changes_of(wd, statements, *targets, columns=("id", "v")):
    """Runs one transaction, and returns what it adds to the feed of each target."""
    versions = {target: newest(wd, target) for target in targets}
    wd.db.sql(statements)
    wd.sync()
    return {target: change_feed.since(wd, target, version, columns) for target, version in versions.items()}


def assert_shows(wd, statements, expected, targets=("t",)):
    assert changes_of(wd, statements, *targets) == dict.fromkeys(targets, Counter(expected))


def on_each(statements):
    return ";".join(statements.format(t=table) for table in IDENTITIES)


def create_identities(db, more_columns=""):
    for table, identity in IDENTITIES.items():
        db.sql(f"CREATE TABLE {table} (id int NOT NULL, v text{more_columns}); {identity.format(t=table)}")


def test_each_identity_shows_the_net_changes_of_a_commit_with_true_old_rows(db, wd):
    create_identities(db)
    db.sql(on_each("INSERT INTO {t} SELECT g, 'v' || g FROM generate_series(1, 6) g"))
    wd.once()

    statements = """INSERT INTO {t} VALUES (7, 'new'); UPDATE {t} SET v = NULL WHERE id = 1;
                    DELETE FROM {t} WHERE id = 2; UPDATE {t} SET id = 30 WHERE id = 3"""
    expected = [(INSERT, 7, "new"), (BEFORE, 1, "v1"), (AFTER, 1, None), (DELETE, 2, "v2")]
    assert_shows(wd, on_each(statements), [*expected, (DELETE, 3, "v3"), (INSERT, 30, "v3")], IDENTITIES)

    statements = """UPDATE {t} SET v = 'passing' WHERE id IN (4, 7); UPDATE {t} SET v = 'last' WHERE id = 7;
                    INSERT INTO {t} VALUES (8, 'passing'), (9, 'passing');
                    UPDATE {t} SET v = 'last' WHERE id = 8; DELETE FROM {t} WHERE id IN (4, 9)"""
    expected = [(BEFORE, 7, "new"), (AFTER, 7, "last"), (INSERT, 8, "last"), (DELETE, 4, "v4")]
    assert_shows(wd, on_each(statements), expected, IDENTITIES)
    for table in IDENTITIES:
        assert_replay_gives_source(wd, table)


def test_big_values_are_whole_in_old_and_new_rows_after_a_lost_cache(db, wd):
    create_identities(db, ", big text")
    db.sql(on_each(f"INSERT INTO {{t}} SELECT g, 'old', {BIG} FROM generate_series(1, 3) g"))
    wd.once()
    shutil.rmtree(wd.cache)
    big = db.value(f"SELECT {BIG}")

    statements = """UPDATE {t} SET v = 'new' WHERE id = 1; DELETE FROM {t} WHERE id = 2;
                    UPDATE {t} SET id = 30 WHERE id = 3"""
    found = changes_of(wd, on_each(statements), *IDENTITIES, columns=["id", "big"])

    expected = [(BEFORE, 1, big), (AFTER, 1, big), (DELETE, 2, big), (DELETE, 3, big), (INSERT, 30, big)]
    assert found == dict.fromkeys(IDENTITIES, Counter(expected))
    for table in IDENTITIES:
        assert_replay_gives_source(wd, table)


def test_keyless_table_shows_one_of_several_equal_rows_as_deleted_and_inserted(db, wd):
    db.sql("""CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t VALUES (1, NULL), (1, NULL), (1, NULL)""")
    wd.once()
    one = "ctid = (SELECT ctid FROM t WHERE v IS NULL LIMIT 1)"

    statements = f"DELETE FROM t WHERE {one}; UPDATE t SET v = 'set' WHERE {one}"
    assert_shows(wd, statements, [(DELETE, 1, None), (DELETE, 1, None), (INSERT, 1, "set")])
    assert_replay_gives_source(wd, "t")


def test_transaction_far_above_the_memory_shows_each_key_once_in_one_commit(db, wd):
    create_bulky(db, "t", 4)
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()
    version = newest(wd)

    db.sql("""INSERT INTO t SELECT -id, v FROM t WHERE id <= 2048; UPDATE t SET v = reverse(v);
              UPDATE t SET v = upper(v) || '.'; DELETE FROM t WHERE id % 4 = 0""")
    wd.once()

    expected = Counter()
    for key in range(1, 4097):
        expected.update([(DELETE, key)] if key % 4 == 0 else [(BEFORE, key), (AFTER, key)])
    expected.update((INSERT, -key) for key in range(1, 2049) if key % 4)
    assert list(change_feed.read(wd.location("t"), version + 1, ["id"]).values()) == [expected]
    assert_replay_gives_source(wd, "t")


def test_many_old_rows_that_the_source_sent_are_paired_with_their_new_ones(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t SELECT g, 'old' FROM generate_series(0, 9999) g""")
    wd.once()

    statements = "DELETE FROM t WHERE id % 10 = 0; UPDATE t SET v = 'new'; INSERT INTO t VALUES (-1, 'new')"
    deletes = [(DELETE, n, "old") for n in range(0, 10000, 10)]
    updates = [row for n in range(10000) if n % 10 for row in ((BEFORE, n, "old"), (AFTER, n, "new"))]
    assert_shows(wd, statements, [*deletes, *updates, (INSERT, -1, "new")])


def test_truncate_shows_the_rows_that_were_still_there_as_deleted(db, wd):
    create(db, "t")
    wd.once()
    assert_shows(wd, "DELETE FROM t WHERE id = 1", [(DELETE, 1, "v1")])

    statements = "INSERT INTO t VALUES (4, 'passing'); TRUNCATE t; INSERT INTO t VALUES (5, 'new')"
    assert_shows(wd, statements, [(DELETE, 2, "v2"), (DELETE, 3, "v3"), (INSERT, 5, "new")])
    assert_shows(wd, "TRUNCATE t", [(DELETE, 5, "new")])
    assert_replay_gives_source(wd, "t")


def test_inserts_need_no_change_files_and_compaction_shows_nothing(db, wd):
    create(db, "t")
    wd.once()
    assert_shows(wd, "INSERT INTO t VALUES (4, 'v4')", [(INSERT, 4, "v4")])
    log = CommitLog(wd.location("t").uri)
    assert not any(commit.actions("cdc") for commit in log.commits())
    assert_shows(wd, "DELETE FROM t WHERE id = 1", [(DELETE, 1, "v1")])
    feed = change_feed.read(wd.location("t"), 0, ["id", "v"])

    wd.run("maintain")

    assert log.commits()[-1].kind == "compact"
    assert change_feed.read(wd.location("t"), 0, ["id", "v"]) == feed
    assert_shows(wd, "UPDATE t SET v = 'new' WHERE id = 4", [(BEFORE, 4, "v4"), (AFTER, 4, "new")])


def test_rebuilds_bring_a_consumer_to_the_new_rows(db, wd):
    create_tables(db, rows=20)
    wd.once()
    change(db)
    wd.once()

    change(db)
    wd.run("resync", "--all")
    wd.once()
    db.sql("ALTER TABLE t ALTER v TYPE text USING upper(v)")
    change(db)
    wd.once()

    assert (wd.copies("t"), wd.copies("bag")) == (3, 2)
    assert_replay_gives_source(wd, "t")
    assert_replay_gives_source(wd, "bag")


def test_rebuild_that_changes_columns_shows_the_old_rows_in_the_new_columns(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, gone int, v text); INSERT INTO t VALUES (1, 0, 'a')")
    wd.once()

    statements = "ALTER TABLE t DROP gone, ADD n int DEFAULT 7; INSERT INTO t VALUES (2, 'b')"
    found = changes_of(wd, statements, "t", columns=["id", "v", "n"])["t"]

    assert change_feed.apply(Counter([(1, "a", None)]), found) == Counter([(1, "a", 7), (2, "b", 7)])


def test_partitioned_and_copy_on_write_targets_show_only_the_rows_that_changed(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text);
              INSERT INTO t SELECT g, (ARRAY['a/b', 'c d%', NULL])[1 + g % 3] FROM generate_series(0, 8) g""")
    layouts = {
        "partitioned": {"partition_by": ["v"]},
        "rewritten": {"deletion_vectors": False},
        "both": {"partition_by": ["v"], "deletion_vectors": False},
    }
    wd.config["tables"] = [{"name": "public.t", "target": f"public/{t}", **o} for t, o in layouts.items()]
    wd.once()

    statements = """UPDATE t SET v = 'c d%' WHERE id = 0; UPDATE t SET v = NULL WHERE id = 1;
                    DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (9, 'e=f')"""
    moves = [(BEFORE, 0, "a/b"), (AFTER, 0, "c d%"), (BEFORE, 1, "c d%"), (AFTER, 1, None)]
    assert_shows(wd, statements, [*moves, (DELETE, 2, None), (INSERT, 9, "e=f")], layouts)
    assert_shows(wd, "DELETE FROM t WHERE id = 9", [(DELETE, 9, "e=f")], layouts)
    for target in layouts:
        assert_replay_gives_source(wd, "t", target)
        oracle.assert_equal(db, ("public", "t"), wd.location(target))


def test_kills_around_commits_neither_repeat_nor_lose_a_change(db, wd, proxy):
    create_tables(db)
    wd.once()

    for when, table in [(before, "t"), (after, "t"), (after, "bag")]:
        change(db)
        kill_at(wd, proxy, when, commits(table), "run", "--once")

    assert_equal_without_rebuild(wd)
    assert_replay_gives_source(wd, "t")
    assert_replay_gives_source(wd, "bag")
