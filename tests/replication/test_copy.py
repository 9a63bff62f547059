"""The copy of a table, and its hand-over to the stream."""

import contextlib
import itertools
import re
import signal
import threading
import time

import pytest

from harness import oracle
from harness.scenarios import (
    churn,
    column,
    connect_as_owner,
    create,
    create_bulky,
    folders,
    reason,
    row_counts,
    wait_for_copy,
)
from harness.system import eventually


@contextlib.contextmanager
def constant_writes(db, *tables):
    """Updates rows all over each table, and inserts and deletes some, until the block ends."""
    done, errors = threading.Event(), []

    def write():
        try:
            with db.connect() as connection:
                for n in itertools.count():
                    for table in tables:
                        connection.execute(f"""UPDATE {table} SET v = 'w{n}' WHERE id = {n * 389 % 2048};
                                               INSERT INTO {table} VALUES ({-n - 1}, 'new');
                                               DELETE FROM {table} WHERE id = {n * 577 % 2048}""")
                    if done.wait(0.005):
                        return
        except Exception as error:
            errors.append(error)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join()
    assert not errors


def open_transaction(db):
    """A connection whose transaction has an id, so that the creation of a slot waits for it."""
    connection = db.connect(autocommit=False)
    connection.execute("SELECT pg_current_xact_id()")
    return connection


def wait_until_it_blocks(db, connection):
    query = "SELECT count(*) FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
    eventually("somebody waits for the transaction", lambda: db.value(query, [connection.info.backend_pid]))


def test_writes_during_the_first_copy_arrive_once(db, wd):
    create_bulky(db, "t", 2)
    db.sql("CREATE TABLE keyless AS TABLE t; ALTER TABLE keyless REPLICA IDENTITY FULL")
    wd.config["copy"] = {"max_rate": "3MiB/s"}
    with constant_writes(db, "t", "keyless"):
        wd.start()
        wd.sync()
    wd.assert_equal("t", "keyless")
    assert (wd.copies("t"), wd.copies("keyless")) == (1, 1)


def test_writes_while_a_table_is_added_arrive_once(db, wd):
    create(db, "old")
    wd.config["copy"] = {"max_rate": "2MiB/s"}
    wd.start()
    wd.sync()
    create_bulky(db, "t", 2)
    with constant_writes(db, "old", "t"):
        wd.sync()
    wd.assert_equal("old", "t")
    assert (wd.copies("old"), wd.copies("t")) == (1, 1)


def test_a_parallel_copy_of_a_table_with_holes_takes_each_row_once(db, wd):
    create_bulky(db, "t", 24)
    db.sql("DELETE FROM t WHERE id BETWEEN 4000 AND 15000 OR id % 7 = 0")
    db.sql("VACUUM ANALYZE t")
    db.sql("INSERT INTO t SELECT -g, repeat('x', 1000) FROM generate_series(1, 16000) g")
    wd.config["copy"] = {"workers": 4}
    wd.config["batch"]["memory"] = "4MiB"
    wd.assert_equal("t")
    assert len(wd.commits("t")) == 1


def test_an_empty_table_is_readable_and_then_fills(db, wd):
    create(db, "t", rows=0)
    wd.assert_equal("t")
    db.sql("INSERT INTO t VALUES (1, 'a')")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


def begin_slow_copy(db, wd, rebuild, rate):
    """Has `t` copied, for the first time or again, while `other` streams and moves the slot on."""
    create(db, "other")
    if rebuild:
        create_bulky(db, "t", 2)
        wd.once()
        wd.run("resync", "public.t")
    else:
        wd.once()
        create_bulky(db, "t", 2)
    wd.config["copy"] = {"max_rate": rate}
    process = wd.start()
    wait_for_copy(db)
    del wd.config["copy"]
    db.sql(churn("t"))
    written = db.value("SELECT pg_current_wal_insert_lsn()::text")
    db.sql(churn("other"))
    passed = "SELECT confirmed_flush_lsn > %s::pg_lsn FROM pg_replication_slots WHERE slot_name = 'waldelta'"
    eventually("the slot has passed the change to t", lambda: db.value(passed, [written]))
    return process


@pytest.mark.parametrize("rebuild", [False, True], ids=["first copy", "rebuild"])
def test_a_kill_during_a_copy_redoes_only_that_table(db, wd, rebuild):
    begin_slow_copy(db, wd, rebuild, "32KiB/s").kill()
    if rebuild:
        assert column(wd, "t") == list(range(1, 2049))
    else:
        assert folders(wd) == {"public/other"}
    wd.assert_equal("t", "other")
    assert (wd.copies("t"), wd.copies("other")) == (1 + rebuild, 1)


@pytest.mark.parametrize("rebuild", [False, True], ids=["first copy", "rebuild"])
@pytest.mark.long
def test_a_kill_as_a_copy_is_about_to_commit_loses_nothing(db, wd, rebuild):
    process = begin_slow_copy(db, wd, rebuild, "1MiB/s")
    folder = wd.lake / "public/t"
    before = set(folder.glob("wd-*.parquet"))
    # The commit follows the data file within milliseconds, so this polls faster than `eventually`.
    deadline = time.monotonic() + 10
    while set(folder.glob("wd-*.parquet")) == before and time.monotonic() < deadline:
        time.sleep(0.0002)
    process.kill()
    db.sql(churn("t"))
    wd.assert_equal("t", "other")
    assert wd.copies("other") == 1
    assert 0 not in row_counts(wd, "t")


def test_a_kill_during_the_very_first_copy_leaves_no_helper_slot(db, wd):
    create_bulky(db, "t", 2)
    wd.config["copy"] = {"max_rate": "32KiB/s"}
    process = wd.spawn("run")
    wait_for_copy(db)
    process.kill()
    del wd.config["copy"]
    db.sql(churn("t"))
    wd.assert_equal("t")
    slots = "SELECT slot_name::text FROM pg_replication_slots"
    eventually("only the main slot is left", lambda: db.sql(slots) == [("waldelta",)])


def test_a_copy_gives_way_to_alter_table(db, wd):
    create_bulky(db, "t", 2)
    wd.config["copy"] = {"max_rate": "1MiB/s"}
    process = wd.spawn("run")
    wait_for_copy(db)
    db.sql("SET LOCAL lock_timeout = '30s'; ALTER TABLE t ADD COLUMN w int DEFAULT 7")
    process.wait_for_log("giving way")
    wd.assert_equal("t")


@pytest.mark.long
def test_a_copy_that_keeps_giving_way_fails_its_table_until_a_restart(db, wd):
    create(db, "other")
    wd.once()
    create_bulky(db, "t", 2)
    wd.config["copy"] = {"max_rate": "32KiB/s"}
    process = wd.start()

    def fails_after_another_lock():
        db.sql("SET LOCAL lock_timeout = '20s'; LOCK TABLE t")
        return any(t["name"] == "public.t" and t["state"] == "failed" for t in wd.status()["tables"])

    eventually("the table has failed", fails_after_another_lock)
    assert "lock" in reason(wd, "t", "failed")
    db.sql("INSERT INTO other VALUES (4, 'streams on')")
    eventually("the other table streams on", lambda: 4 in column(wd, "other"))
    process.stop()
    del wd.config["copy"]
    wd.assert_equal("t", "other")


def test_the_timeouts_of_the_role_are_overridden(db, wd):
    create_bulky(db, "t", 12)
    role = connect_as_owner(wd)
    timeouts = ["statement", "lock", "idle_in_transaction_session", "idle_session"]
    for timeout in timeouts + ["transaction"] * (db.cluster.version >= 17):
        db.sql(f"ALTER ROLE {role} SET {timeout}_timeout = '1s'")
    wd.config["copy"] = {"max_rate": "4MiB/s", "workers": 1}
    logged = len(db.cluster.log())
    assert "retrying" not in wd.once()
    assert not re.search("due to .*timeout", db.cluster.log()[logged:])
    db.sql(churn("t"))
    wd.assert_equal("t")


def test_row_security_fails_the_table_and_never_gives_a_short_copy(db, wd):
    create(db, "guarded", "other")
    db.sql("""ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
              CREATE POLICY only_one ON guarded USING (id = 1)""")
    role = connect_as_owner(wd)
    assert "guarded" in wd.once(code=3)
    assert "security" in reason(wd, "guarded", "failed")
    assert folders(wd) == {"public/other"}
    oracle.assert_equal(db, ("public", "other"), wd.location("other"))
    db.sql(f"ALTER ROLE {role} BYPASSRLS")
    wd.assert_equal("guarded", "other")


@pytest.mark.parametrize(
    "rewrite",
    [
        "ALTER TABLE t ALTER v TYPE text USING v || '!'",
        "ALTER TABLE t ADD COLUMN w float8 DEFAULT random()",
        "TRUNCATE t; INSERT INTO t VALUES (9, 'after')",
    ],
    ids=["retyped", "volatile default", "truncated"],
)
@pytest.mark.long
def test_a_rewrite_between_snapshot_and_copy_never_gives_an_empty_table(db, wd, rewrite):
    create(db, "t")
    wd.once()
    wd.run("resync", "public.t")
    # A new slot waits for two generations of transactions. One that begins during the second wait is
    # outside the snapshot, and its lock holds the copy back until it has committed.
    with open_transaction(db) as first:
        process = wd.spawn("run", "--once")
        wait_until_it_blocks(db, first)
        with open_transaction(db) as second, db.connect(autocommit=False) as application:
            first.commit()
            wait_until_it_blocks(db, second)
            application.execute(rewrite)
            second.commit()
            wait_until_it_blocks(db, application)
    assert process.popen.wait(60) == 0
    wd.assert_equal("t")
    assert 0 not in row_counts(wd, "t")


def test_an_open_transaction_is_named_and_its_rows_arrive_when_it_commits(db, wd):
    create(db, "t")
    with db.connect(autocommit=False) as application:
        application.execute("INSERT INTO t VALUES (4, 'late')")
        process = wd.spawn("run")
        process.wait_for_log("waiting for transactions")
        process.wait_for_log(str(application.info.backend_pid))
    process.wait_for_log("streaming from")
    wd.assert_equal("t")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_an_interrupt_while_slot_creation_is_blocked_leaves_no_slot(db, wd, how):
    create(db, "t")
    with open_transaction(db):
        process = wd.spawn("run")
        process.wait_for_log("waiting for transactions")
        process.stop(how)
        eventually("no slot is left", lambda: not db.sql("SELECT 1 FROM pg_replication_slots"))
    wd.assert_equal("t")
