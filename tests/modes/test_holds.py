"""Rebuilds of retaining targets while the source goes on."""

import re
import time
from datetime import datetime, timedelta

from harness.faults import limit_files, spawn_for_full_disk
from harness.modes import entries
from harness.privacy import KEY
from harness.proxies import commits, delay
from harness.scenarios import PARTITIONED, column, create, create_bulky
from harness.system import eventually
from harness.targets import assert_targets_equal, configure, set_mask_key

pytest_plugins = ["harness.store_fixtures"]


def assert_rebuild_lands_under_writes_to(db, wd, table):
    service = wd.start()

    def landed_or_gave_up():
        db.sql(f"UPDATE {table} SET v = 'stray' WHERE id = 1")
        return wd.copies("t") == 2 or service.log().count("different for a while") >= 3

    eventually("the rebuild lands", landed_or_gave_up)
    assert wd.copies("t") == 2


def test_rebuild_lands_though_the_table_that_gave_up_the_name_is_still_written(db, wd):
    create_bulky(db, "t", 1)
    wd.config["defaults"] = {"mode": "changelog"}
    wd.once()
    wd.config["copy"] = {"max_rate": "1MiB/s"}
    db.sql("CREATE TABLE fresh (LIKE t INCLUDING ALL); INSERT INTO fresh SELECT * FROM t")
    db.sql("ALTER TABLE t RENAME TO old; ALTER TABLE fresh RENAME TO t")

    assert_rebuild_lands_under_writes_to(db, wd, "old")


def test_rebuild_lands_though_a_detached_partition_is_still_written(db, wd):
    db.sql(PARTITIONED)
    db.sql("""CREATE TABLE p2 PARTITION OF t FOR VALUES FROM (10) TO (9999);
              INSERT INTO t SELECT g, repeat(md5(g::text), 32) FROM generate_series(10, 1000) g""")
    wd.config["defaults"] = {"mode": "changelog"}
    wd.once()
    wd.config["copy"] = {"max_rate": "1MiB/s"}
    db.sql("ALTER TABLE t DETACH PARTITION p1; ALTER TABLE t ALTER v TYPE text USING v || ''")

    assert_rebuild_lands_under_writes_to(db, wd, "p1")


def test_full_spool_disk_under_a_hold_is_retried_with_pauses(db, wd):
    create(db, "t")
    configure(wd, "t", mode="changelog")
    wd.once()
    db.sql(
        """ALTER TABLE t ALTER id TYPE bigint;
           INSERT INTO t SELECT g, repeat(md5(g::text), 32) FROM generate_series(10, 1000) g"""
    )
    service = spawn_for_full_disk(wd, "run")
    limit_files(service, 100_000)

    def attempts():
        failures = re.findall(r"(?m)^(\S+) .*retrying a copy.*cannot spool", service.log())
        return len(failures) >= 4 and [datetime.fromisoformat(moment) for moment in failures]

    moments = eventually("the spool has failed four times", attempts)
    assert wd.table("t")["holds_wal_from"]
    limit_files(service)

    assert_targets_equal(wd)
    assert [key for op, key in entries(wd, "t", "id") if op == "insert"] == list(range(10, 1001))
    # The pauses start at 0.2 s and double, and a slow machine only lengthens them.
    assert moments[3] - moments[0] > timedelta(seconds=1)


def test_keep_stays_in_force_for_a_target_that_is_listed_again(db, wd):
    create(db, "t", "other")
    entry = configure(wd, "t", mode="history")
    configure(wd, "other")
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")
    wd.once()
    wd.config["tables"].remove(entry)
    wd.once()
    entry |= {"keep": "1s", "paused": True}
    wd.config["tables"].append(entry)
    wd.once()
    entry["paused"] = False
    wd.once()
    time.sleep(1)
    wd.run("maintain")
    assert column(wd, "t") == [1, 2, 3]


def test_updates_work_on_a_table_that_a_blocked_hold_has_left_behind(db, wd):
    create(db, "t")
    configure(wd, "t", mode="history", exclude_columns=["v"])
    wd.once()
    db.sql("ALTER TABLE t RENAME TO old; CREATE TABLE t (id int PRIMARY KEY)")
    db.sql("ALTER TABLE old DROP CONSTRAINT t_pkey")
    wd.once(code=3)
    db.sql("UPDATE old SET v = 'works'")


def test_failed_target_of_a_dropped_table_lets_go_of_the_slot(db, wd):
    db.sql("CREATE TABLE t (id int); INSERT INTO t VALUES (1)")
    wd.config["defaults"] = {"mode": "append"}
    wd.once()
    wd.run("resync", "--all")
    wd.once(code=3)
    db.sql("INSERT INTO t VALUES (2); DROP TABLE t")
    wd.run("run", "--once", code=None)
    assert (column(wd, "t"), wd.table("t").get("holds_wal_from")) == ([1, 2], None)


def test_mask_key_change_and_resync_repeats_no_row_of_append(db, wd):
    create(db, "t")
    set_mask_key(wd, KEY)
    configure(wd, "t", mode="append", mask={"id": "hash"})
    wd.once()
    set_mask_key(wd, KEY + "other")
    wd.once()
    wd.run("resync", "--all")
    wd.run("run", "--once", code=None)
    assert sorted(column(wd, "t", "v")) == ["v1", "v2", "v3"]


def test_wait_returns_only_after_the_backlog_of_a_dropped_table(db, wd, proxy):
    create(db, "t", rows=1)
    wd.config["defaults"] = {"mode": "changelog"}
    wd.once()
    wd.start()
    wd.sync()
    proxy.on(commits("t"), delay(2))

    db.sql("INSERT INTO t VALUES (2, 'last'); DROP TABLE t")
    wd.sync()

    assert entries(wd, "t", "id") == [("copy", 1), ("insert", 2)]


def test_replay_for_a_hold_is_no_gap_where_a_partition_was_attached(db, wd):
    db.sql(PARTITIONED + "; CREATE TABLE p2 (LIKE t INCLUDING ALL)")
    create(db, "held")
    configure(wd, "t", on_schema_change="stop")
    configure(wd, "held", mode="history", on_schema_change="stop")
    service = wd.start()
    wd.sync()
    db.sql("INSERT INTO p2 VALUES (11, 'before')")
    wd.sync()
    db.sql("ALTER TABLE held RENAME v TO w")
    service.wait_for_log("table failed")
    db.sql("ALTER TABLE t ATTACH PARTITION p2 FOR VALUES FROM (10) TO (20)")
    db.sql("INSERT INTO t VALUES (12, 'after')")
    eventually("the ATTACH is noticed", lambda: wd.table("t")["state"] == "failed")
    wd.run("resync", "t")
    eventually("it is rebuilt", lambda: wd.copies("t") == 2)
    db.sql("INSERT INTO t VALUES (13, 'later')")
    wd.run("wait", code=3)
    service.stop()

    db.sql("INSERT INTO t VALUES (14, 'after the restart')")
    assert "some tables have failed" in wd.once(code=3)
    assert column(wd, "t") == [1, 2, 11, 12, 13, 14]
