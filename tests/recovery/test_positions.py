"""No transaction is lost or applied twice, wherever the service or the server stops."""

import shutil
import subprocess

import pytest

from harness.faults import (
    assert_equal_without_rebuild,
    change,
    count,
    create_tables,
    kill_at,
    lsn,
    set_wal_sender_timeout,
    slot_position,
    versions,
    wait_for_feedback,
    wait_until_slots_are_free,
    wal_end,
    write_elsewhere,
)
from harness.proxies import after, before, checkpoints, commits, delay, fail, writes
from harness.system import TOOLS, eventually

pytest_plugins = ["harness.store_fixtures"]

SLOTS = "SELECT slot_name, plugin, database, restart_lsn, confirmed_flush_lsn FROM pg_replication_slots"
PUBLICATIONS = "SELECT oid, xmin::text, pubname FROM pg_publication ORDER BY 1"


@pytest.mark.parametrize("refused", ["", "/bag/", "/checkpoint/"], ids=["all", "one_table", "checkpoint"])
@pytest.mark.long
def test_slot_holds_while_the_store_refuses_writes(db, wd, proxy, refused):
    create_tables(db)
    set_wal_sender_timeout(db, "3s")
    service = wd.start()
    wd.sync()

    outage = proxy.on(writes(refused), fail())
    change(db)
    committed = wal_end(db)
    write_elsewhere(db)
    outage.wait()
    wait_for_feedback(db)
    service.kill()
    outage.lift()

    assert slot_position(db) < committed
    assert slot_position(db) <= lsn(wd.status()["lsn"])
    assert_equal_without_rebuild(wd)


@pytest.mark.parametrize(
    ("when", "request_"),
    [(after, writes("/bag/wd-")), (before, commits("bag")), (after, commits("bag"))],
    ids=["after_the_data_file", "before_the_commit", "after_the_commit"],
)
@pytest.mark.long
def test_kill_around_a_commit_duplicates_nothing(db, wd, proxy, when, request_):
    create_tables(db)
    wd.once()
    change(db)

    kill_at(wd, proxy, when, request_, "run", "--once")

    change(db)
    assert_equal_without_rebuild(wd)


@pytest.mark.parametrize("when", [before, after])
def test_kill_around_the_checkpoint_of_a_batch_duplicates_nothing(db, wd, proxy, when):
    create_tables(db)
    wd.once()
    change(db)
    earlier = proxy.count(commits("bag"))

    kill_at(
        wd, proxy, when, lambda r: checkpoints(r) and proxy.count(commits("bag")) > earlier, "run", "--once"
    )

    change(db)
    assert_equal_without_rebuild(wd)


def test_kill_between_the_commits_of_two_tables_duplicates_nothing(db, wd, proxy):
    create_tables(db)
    db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL")
    wd.once()
    old = versions(wd)
    change(db)

    def either(request):
        return commits("t")(request) or commits("bag")(request)

    first = proxy.on(either, delay(0), times=1)
    kill_at(
        wd, proxy, lambda kill: before(lambda: (first.wait_until_finished(), kill())), either, "run", "--once"
    )

    assert sum(versions(wd)) == sum(old) + 1
    change(db)
    assert_equal_without_rebuild(wd)


def test_no_reader_sees_part_of_a_large_transaction(db, wd, proxy):
    create_tables(db)
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()
    old = versions(wd)
    db.sql("""INSERT INTO t SELECT g, repeat(md5(g::text), 8) FROM generate_series(101, 30000) g;
              UPDATE t SET v = 'again' WHERE id % 3 = 0;
              DELETE FROM t WHERE id % 5 = 0""")

    kill_at(wd, proxy, after, writes("/t/wd-"), "run", "--once")

    assert versions(wd) == old
    assert_equal_without_rebuild(wd)
    assert [c["waldelta"]["kind"] for c in wd.commits("t")].count("batch") == 1


def test_transaction_that_began_before_a_restart_and_commits_after_it_arrives(db, wd):
    create_tables(db)
    service = wd.start()
    wd.sync()

    with db.connect(autocommit=False) as early:
        early.execute("INSERT INTO bag VALUES (100, 'began first')")
        db.sql("INSERT INTO bag VALUES (101, 'committed first')")
        wd.assert_equal("bag")
        service.kill()
        wd.start()

    assert_equal_without_rebuild(wd)


def test_bulk_load_and_back_to_back_transactions_survive_restarts(db, wd):
    create_tables(db)
    wd.config["batch"]["interval"] = "10ms"
    wd.once()

    with db.connect() as connection:
        for _ in range(4):
            service = wd.start()
            rows = count(wd, "bag")
            with connection.cursor().copy("COPY bag FROM STDIN") as copy:
                copy.write("5\tloaded\n" * 2000)
            for _ in range(100):
                connection.execute("INSERT INTO bag VALUES (6, 'single')")
            eventually("a batch lands", lambda rows=rows: count(wd, "bag") > rows)
            service.kill()

    assert_equal_without_rebuild(wd)


def test_commit_that_starts_exactly_at_the_stored_position_is_applied(db, wd):
    create_tables(db)
    wd.once()

    def commit_right_behind_the_position():
        """False if the server happened to log something else in between."""
        service = wd.start()
        wd.sync()
        rows = count(wd, "bag")
        with db.connect(autocommit=False) as second:
            second.execute("INSERT INTO bag VALUES (100, 'second')")
            db.sql("INSERT INTO bag VALUES (101, 'first')")
            eventually("the first lands", lambda: count(wd, "bag") > rows)
            service.kill()
            position = lsn(wd.commits("bag")[-1]["waldelta"]["to"])
            return position == wal_end(db)

    eventually("two commit records are adjacent", commit_right_behind_the_position)

    assert_equal_without_rebuild(wd)


def test_runs_on_an_idle_database_commit_nothing(db, wd):
    create_tables(db)
    wd.once()
    old = versions(wd)

    wd.once()
    write_elsewhere(db)
    db.sql("CHECKPOINT")
    wd.once()
    wd.start().stop()

    assert_equal_without_rebuild(wd)
    assert versions(wd) == old


def test_positions_past_a_0_are_ordered_as_numbers(new_cluster, new_waldelta):
    cluster = new_cluster(start=False).init()
    cluster.program("pg_resetwal", "-l", "0000000100000009000000FF", cluster.data)
    db = cluster.start().create_database("shop")
    create_tables(db)
    wd = new_waldelta(db)
    wd.once()
    assert wd.status()["lsn"].startswith("9/")

    for _ in range(2):
        change(db)
        db.sql("SELECT pg_switch_wal()")
        change(db)
        assert_equal_without_rebuild(wd)
    assert wd.status()["lsn"].startswith("A/")


def test_source_that_is_itself_a_subscriber_is_replicated(db, new_cluster, new_waldelta):
    create_tables(db, rows=0)
    db.sql("CREATE PUBLICATION upstream FOR TABLE t, bag")
    subscriber = new_cluster().create_database("shop")
    create_tables(subscriber, rows=0)
    wd = new_waldelta(subscriber)
    wd.once()
    subscriber.sql(
        f"CREATE SUBSCRIPTION feed CONNECTION '{db.url()}' PUBLICATION upstream WITH (copy_data = off)"
    )

    for n in (1, 2):
        db.sql(f"INSERT INTO t VALUES ({n}, 'relayed'); INSERT INTO bag VALUES (1, 'relayed')")
        eventually("the subscriber has it", lambda n=n: subscriber.value("SELECT count(*) FROM t") == n)
        assert_equal_without_rebuild(wd)
    subscriber.sql("DROP SUBSCRIPTION feed")


@pytest.mark.parametrize("on_gap", ["stop", "resync"])
@pytest.mark.parametrize("owner", ["database", "plugin", "standby", "consumer", "publication", "lake"])
def test_slot_or_publication_of_another_owner_is_neither_used_nor_dropped(
    db, wd, new_waldelta, owner, on_gap
):
    create_tables(db)
    logical = "SELECT pg_create_logical_replication_slot('waldelta', %s)"
    match owner:
        case "database":
            with db.cluster.database().connect() as other:
                other.execute(logical, ["pgoutput"])
        case "plugin":
            db.sql(logical, ["test_decoding"])
        case "standby":
            db.sql("SELECT pg_create_physical_replication_slot('waldelta', true)")
        case "consumer":
            db.sql(logical, ["pgoutput"])
        case "publication":
            db.sql("CREATE PUBLICATION waldelta FOR TABLE t")
        case "lake":
            new_waldelta(db).once()
    wait_until_slots_are_free(db)
    change(db)
    found = db.sql(SLOTS), db.sql(PUBLICATIONS)
    wd.config["source"]["on_gap"] = on_gap

    message = wd.once(code=3)

    assert "slot" in message or "publication" in message
    assert (db.sql(SLOTS), db.sql(PUBLICATIONS)) == found
    assert not (wd.lake / "public").exists()


def test_slot_that_a_crash_moved_back_replays_nothing(new_cluster, new_waldelta):
    cluster = new_cluster({"autovacuum": "off"})
    db = cluster.create_database("shop")
    create_tables(db)
    wd = new_waldelta(db)
    wd.once()
    wait_until_slots_are_free(db)
    db.sql("CHECKPOINT")
    slot, saved = cluster.data / "pg_replslot/waldelta", cluster.home / "slot"
    subprocess.run(["cp", "-a", slot, saved], check=True)
    change(db)
    committed = wal_end(db)
    wd.once()

    db.close()
    cluster.stop("immediate")
    shutil.rmtree(slot)
    saved.rename(slot)
    cluster.start()

    assert slot_position(db) < committed
    change(db)
    assert_equal_without_rebuild(wd)


def test_running_service_carries_on_after_postgres_crashes(new_cluster, new_waldelta):
    cluster = new_cluster()
    db = cluster.create_database("shop")
    create_tables(db)
    wd = new_waldelta(db)
    service = wd.start()
    wd.sync()
    change(db)
    wd.sync()
    change(db)

    db.close()
    cluster.stop("immediate")
    cluster.start()

    change(db)
    assert_equal_without_rebuild(wd)
    assert service.running


def test_table_that_left_the_configuration_is_rebuilt_on_its_return(db, wd):
    create_tables(db)
    wd.once()
    wd.config["exclude"] = ["public.t"]
    change(db)
    wd.once()
    change(db)

    del wd.config["exclude"]

    wd.assert_equal("t", "bag")
    assert (wd.copies("t"), wd.copies("bag")) == (2, 1)


@pytest.mark.parametrize("running", [False, True], ids=["down", "running"])
def test_table_that_left_the_publication_is_rebuilt_on_its_return(db, wd, running):
    create_tables(db)
    if running:
        wd.start()
    wd.sync()

    db.sql("""ALTER PUBLICATION waldelta DROP TABLE t;
              UPDATE t SET v = 'unseen';
              ALTER PUBLICATION waldelta ADD TABLE t""")

    wd.assert_equal("t", "bag")
    assert wd.copies("t") == 2


def test_savepoints_rolled_back_in_a_large_transaction_leave_no_rows(db, wd):
    create_tables(db)
    db.sql(f"ALTER DATABASE {db.name} SET logical_decoding_work_mem = '64kB'")
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()

    db.sql("""BEGIN;
              INSERT INTO bag SELECT g, repeat('kept', 50) FROM generate_series(1, 8000) g;
              SAVEPOINT a;
              INSERT INTO bag SELECT g, 'undone' FROM generate_series(1, 8000) g;
              SAVEPOINT b; DELETE FROM t; RELEASE b;
              ROLLBACK TO a;
              UPDATE t SET v = 'kept';
              COMMIT""")

    assert_equal_without_rebuild(wd)


def test_prepared_transactions_arrive_only_when_committed(db, wd):
    create_tables(db)
    wd.once()

    for name in ("kept", "undone"):
        db.sql(f"BEGIN; INSERT INTO bag VALUES (100, '{name}'); PREPARE TRANSACTION '{name}'")
    try:
        change(db)
        wd.assert_equal("t", "bag")
    finally:
        db.sql("COMMIT PREPARED 'kept'")
        db.sql("ROLLBACK PREPARED 'undone'")

    assert_equal_without_rebuild(wd)


def test_stray_stream_abort_of_postgres_18_is_ignored(new_cluster, new_waldelta):
    """Postgres 18 may send one, unasked, for a subtransaction of a large transaction that was rolled back."""
    cluster = new_cluster({"logical_decoding_work_mem": "64kB"}, binaries=TOOLS / "pg18/bin")
    db = cluster.create_database("shop")
    create_tables(db)
    wd = new_waldelta(db)
    wd.once()

    db.sql("""BEGIN;
              SAVEPOINT a; INSERT INTO bag VALUES (100, 'undone'); RELEASE a;
              INSERT INTO bag SELECT g, 'undone' FROM generate_series(1, 5000) g;
              ROLLBACK""")
    change(db)

    assert_equal_without_rebuild(wd)


def test_status_names_a_slot_that_is_past_the_lake(db, wd):
    create_tables(db)
    wd.once()
    assert wd.status()["problem"] is None

    change(db)
    wait_until_slots_are_free(db)
    db.sql("SELECT pg_replication_slot_advance('waldelta', pg_current_wal_flush_lsn())")

    assert "advanced or recreated" in wd.status()["problem"]
