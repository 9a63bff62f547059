"""Large transactions, which the server sends while they are still open."""

import pytest

from harness import audit
from harness.faults import count, slot_position, wait_until_slots_are_free, wal_end
from harness.scenarios import BIG, assert_nothing_was_mended, create
from harness.shortcuts import force, slot_statistic, stream_early
from harness.system import eventually
from harness.targets import assert_feeds_give_tables, assert_targets_equal, configure, configure_modes

AGAIN = "without streaming it"


def insert(first, rows=1000):
    return f"INSERT INTO t (id, v) SELECT g, md5(g::text) FROM generate_series({first}, {first + rows - 1}) g"


def in_every_mode(db, wd):
    create(db, "t", "small")
    audit.watch(db, "t")
    configure(wd, "t", change_feed=True)
    configure(wd, "small")
    configure_modes(wd, "t")
    wd.once()


@pytest.mark.parametrize("in_bulk", [False, True])
@pytest.mark.long
def test_rolled_back_savepoints_and_aborts_leave_no_trace_in_any_mode(db, wd, in_bulk):
    force(db, streams_all=False) if in_bulk else stream_early(db)
    in_every_mode(db, wd)
    db.sql(f"BEGIN; {insert(90_000)}; ROLLBACK")
    db.sql(f"""BEGIN; {insert(1000)}; UPDATE t SET v = {BIG} WHERE id = 1;
               SAVEPOINT a; {insert(2000)}; DELETE FROM t WHERE id < 1500;
               SAVEPOINT b; {insert(3000)}; RELEASE b; TRUNCATE t; {insert(4000)}; ROLLBACK TO a;
               SAVEPOINT c; UPDATE t SET id = -id; SAVEPOINT d; {insert(5000)}; ROLLBACK TO d; RELEASE c;
               {insert(2000)}; COMMIT""")

    log = wd.once()

    assert_targets_equal(wd)
    audit.assert_all_recorded(wd)
    assert_feeds_give_tables(wd)
    assert count(wd, "t") == 2003 and wd.copies("t") == 1
    assert in_bulk or (slot_statistic(db, "stream_txns") and AGAIN not in log)


def test_open_transactions_delay_no_other_and_land_in_the_order_of_their_commits(db, wd):
    stream_early(db)
    create(db, "t", "small")
    configure(wd, "t", mode="changelog")
    configure(wd, "small")
    wd.start()
    wd.sync()
    with db.connect(autocommit=False) as first, db.connect(autocommit=False) as second:
        for start in (1000, 3000):
            first.execute(insert(start))
            second.execute(insert(start + 1000))
        db.sql("UPDATE small SET v = 'meanwhile'")
        assert_targets_equal(wd)
        second.commit()
        assert_targets_equal(wd)
        first.execute("DELETE FROM t WHERE id BETWEEN 2000 AND 2500")

    assert_targets_equal(wd)
    eventually("the server reports both", lambda: slot_statistic(db, "stream_txns") >= 2)
    assert slot_statistic(db, "spill_bytes") == 0


def test_ddl_inside_counts_only_where_it_was_not_rolled_back(db, wd):
    stream_early(db)
    create(db, "t")
    configure(wd, "t")
    configure_modes(wd, "t", "changelog", "history", "soft_delete")
    wd.start()
    wd.sync()
    with db.connect(autocommit=False) as large:
        large.execute(f"{insert(1000)}; SAVEPOINT a; ALTER TABLE t RENAME v TO w; ALTER TABLE t ADD v int")
        large.execute("UPDATE t SET v = 7")
        wd.sync()
        large.execute(f"ROLLBACK TO a; {insert(2000)}; ALTER TABLE t ADD n int; {insert(3000)}")
        large.execute("UPDATE t SET n = id WHERE id % 2 = 0")
    db.sql("UPDATE t SET n = 0 WHERE id < 3")

    assert_targets_equal(wd)
    assert wd.copies("t") == 1
    assert_nothing_was_mended(wd)


def test_savepoint_that_the_server_has_spilled_before_streaming_it_is_rolled_back_too(db, wd):
    """Postgres sends no abort for it, since none of its changes were in memory when the block ended."""
    stream_early(db)
    create(db, "t", "small")
    wd.once()
    with db.connect(autocommit=False) as large:
        large.execute(f"{insert(1000, 10)}; SAVEPOINT a; {insert(2000, 10_000)}")
        large.execute(f"SAVEPOINT b; {insert(20_000, 2000)}")
        db.sql("UPDATE small SET v = 'meanwhile'")
        end = wal_end(db)
        wd.once()
        wait_until_slots_are_free(db)
        assert slot_position(db) >= end
        large.execute(f"{insert(30_000, 2000)}; ROLLBACK TO a; {insert(40_000, 10)}")

    log = wd.once()

    assert AGAIN not in log or "did not report a subtransaction" in log
    wd.assert_equal("t", "small")
    assert count(wd, "t") == 23 and wd.copies("t") == 1


def test_kill_in_the_midst_of_one_loses_and_repeats_nothing(db, wd):
    stream_early(db)
    in_every_mode(db, wd)
    service = wd.start()
    with db.connect(autocommit=False) as large:
        large.execute(insert(1000))
        db.sql("UPDATE small SET v = 'meanwhile'")
        wd.sync()
        service.kill()
        wd.start()
        large.execute(f"{insert(2000)}; UPDATE t SET v = 'changed' WHERE id % 3 = 0")

    assert_targets_equal(wd)
    audit.assert_all_recorded(wd)


def test_one_that_outgrows_the_spool_is_left_to_the_server(db, wd):
    stream_early(db)
    create(db, "t")
    wd.config["copy"] = {"max_spool": "100KiB"}
    wd.once()
    db.sql(insert(1000, 5000))

    log = wd.once()

    assert log.count(AGAIN) == 1 and "copy.max_spool" in log
    wd.assert_equal("t")
    assert wd.copies("t") == 1


def test_many_subtransactions_are_not_spilled_on_the_source(db, wd):
    stream_early(db)
    create(db, "t")
    wd.once()
    db.sql("""DO $$BEGIN FOR n IN 10..6009 LOOP
                  BEGIN
                      INSERT INTO t VALUES (n, repeat(md5(n::text), 32));
                      IF n % 3 = 0 THEN RAISE EXCEPTION 'no'; END IF;
                  EXCEPTION WHEN raise_exception THEN NULL;
                  END;
              END LOOP; END$$""")

    assert AGAIN not in wd.once()

    wait_until_slots_are_free(db)
    assert slot_statistic(db, "spill_bytes") == 0
    wd.assert_equal("t")
    assert count(wd, "t") == 4003


def test_rolled_back_text_that_the_server_cannot_send_is_no_gap(new_cluster, new_waldelta):
    db = new_cluster().create_database("shop", "ENCODING 'WIN1252' TEMPLATE template0")
    stream_early(db)
    create(db, "t")
    wd = new_waldelta(db)
    wd.once()
    with db.connect(autocommit=False) as large:
        large.execute(f"{insert(1000)}; SAVEPOINT a; INSERT INTO t VALUES (0, chr(129)); {insert(2000)}")
        large.execute("ROLLBACK TO a")

    assert "has no equivalent" in wd.once()

    wd.assert_equal("t")
    assert wd.copies("t") == 1
