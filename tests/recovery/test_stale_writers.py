"""Writers that outlive their turn, instances that start together, and tables whose log starts again."""

import shutil
import signal
import subprocess
import threading

import pytest

from harness.faults import (
    change,
    create_tables,
    lsn,
    wait_for_feedback,
    wait_until_slots_are_free,
    wal_end,
    write_elsewhere,
)
from harness.oracle import assert_equal
from harness.proxies import hold
from harness.system import eventually

pytest_plugins = ["harness.store_fixtures"]


@pytest.mark.long
def test_commits_that_a_failover_lost_do_not_reach_the_lake_after_the_takeover(new_cluster, new_waldelta):
    primary = new_cluster()
    old = primary.create_database("shop")
    create_tables(old)
    wd = new_waldelta(old)
    wd.config["batch"]["interval"] = "10m"
    wd.config["source"]["on_gap"] = "resync"
    wd.once()
    wait_until_slots_are_free(old)

    # A standby that has the slot, as with slot synchronisation.
    old.close()
    primary.stop()
    standby = new_cluster({"hot_standby_feedback": "on"}, start=False)
    subprocess.run(["cp", "-a", primary.data, standby.data], check=True)
    (standby.data / "standby.signal").touch()
    primary.start()
    standby.settings["primary_conninfo"] = primary.database().url()
    new = standby.start().database("shop")

    first = wd.start()
    change(old)
    wd.sync()
    end = old.value("SELECT pg_current_wal_flush_lsn()::text")
    eventually(
        "the standby is level", lambda: new.value("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", (end,))
    )
    assert new.value("SELECT pg_promote()")
    write_elsewhere(old, 500_000)
    old.sql("INSERT INTO t VALUES (1000, 'lost in the failover')")
    wait_for_feedback(old)

    wd.db, wd.config["source"]["url"] = new, new.url()
    wd.start()
    wd.sync()
    first.popen.send_signal(signal.SIGTERM)
    first.popen.wait(60)

    new.sql("INSERT INTO t VALUES (2000, 'committed on the new primary')")
    write_elsewhere(new, 2_000_000)
    wd.assert_equal("t", "bag")


def test_a_writer_that_slept_through_a_gap_leaves_the_rebuilt_tables_alone(db, wd):
    create_tables(db)
    wd.config["source"]["on_gap"] = "resync"
    wd.once()
    sleeper = wd.start()
    wd.sync()
    sleeper.popen.send_signal(signal.SIGSTOP)
    db.sql("INSERT INTO t VALUES (1000, 'once'); INSERT INTO bag VALUES (1000, 'once')")
    wd.run("wait", "--timeout", "1s", code=None)
    db.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE active")
    wait_until_slots_are_free(db)
    db.sql("SELECT pg_drop_replication_slot('waldelta')")
    wd.start()
    wd.sync()
    sleeper.popen.send_signal(signal.SIGCONT)
    sleeper.wait_for_log("standing by")
    change(db)
    wd.assert_equal("t", "bag")


def lose_the_folder(db, wd):
    create_tables(db)
    wd.once()
    for _ in range(3):
        change(db)
        wd.once()
    shutil.rmtree(wd.lake / "public/t")


def test_verify_repairs_a_table_whose_folder_is_gone(db, wd):
    lose_the_folder(db, wd)

    wd.run("verify", "--repair")

    assert_equal(db, ("public", "t"), wd.location("t"))
    assert wd.copies("t") == 1


def test_a_table_whose_folder_was_lost_is_rebuilt_once(db, wd):
    lose_the_folder(db, wd)
    for _ in range(3):
        change(db)
        wd.once()
    assert wd.copies("t") == 1
    assert wd.table("t")["version"] == wd.location("t").open().version()


def test_a_folder_that_is_deleted_between_two_quick_commits_is_rebuilt(db, wd):
    create_tables(db)
    wd.start()
    wd.sync()
    db.sql("INSERT INTO t VALUES (1000, 'a')")
    wd.sync()
    shutil.rmtree(wd.lake / "public/t")
    db.sql("INSERT INTO t VALUES (1001, 'b')")
    wd.assert_equal("t")


def test_a_slow_second_instance_does_not_take_the_first_start_for_a_gap(db, wd, proxy):
    create_tables(db)
    release = threading.Event()
    rule = proxy.on(lambda r: r.method == "GET" and "checkpoint" in r.target, hold(release), times=1)
    slow = wd.spawn("run")
    eventually("it reads the checkpoint", lambda: rule.hits)
    wd.start()
    release.set()
    slow.wait_for_log("standing by")


def test_wait_for_a_near_future_lsn_ends_with_state_in_postgres(db, wd):
    create_tables(db)
    wd.config["state"] = {"url": db.url()}
    wd.start()
    wd.sync()
    goal = wal_end(db) + 50_000
    asked = wal_end(db)
    waiting = wd.spawn("wait", "--lsn", f"{goal >> 32:X}/{goal & 0xFFFFFFFF:X}", "--timeout", "8s")
    eventually("the first cut is made", lambda: lsn(wd.status()["lsn"]) > asked)
    write_elsewhere(db, 60_000)
    assert waiting.popen.wait(30) == 0, waiting.log()
