"""The source or the writer is replaced: gaps, restores, standbys and second instances."""

import re
import shutil
import signal
import subprocess
import threading

import pytest

from harness.faults import (
    assert_equal_without_rebuild,
    change,
    create_tables,
    lsn,
    refuse,
    restart_on_a_new_timeline,
    set_wal_sender_timeout,
    slot_position,
    versions,
    wait_for_feedback,
    wait_until_slots_are_free,
    wal_end,
    write_elsewhere,
)
from harness.proxies import TcpProxy, commits, writes
from harness.scenarios import create_bulky, has_recorded_pages
from harness.system import TOOLS, eventually

pytest_plugins = ["harness.store_fixtures"]

PG18 = TOOLS / "pg18/bin"


def replicated(cluster, new_waldelta):
    db = cluster.create_database("shop")
    create_tables(db)
    wd = new_waldelta(db)
    wd.once()
    wait_until_slots_are_free(db)
    return wd


def assert_gap_stops_then_heals(wd, remedy):
    old = versions(wd)
    message = wd.once(code=3)
    assert "resync --all" in message and "on_gap" in message
    assert versions(wd) == old

    if remedy == "resync":
        wd.run("resync", "--all")
    else:
        wd.config["source"]["on_gap"] = "resync"
    wd.assert_equal("t", "bag")
    change(wd.db)
    wd.assert_equal("t", "bag")
    assert (wd.copies("t"), wd.copies("bag")) == (2, 2)


def standby_of(primary, new_cluster, *options):
    settings = {"hot_standby_feedback": "on"}
    standby = new_cluster(settings, start=False, binaries=primary.bin)
    source = primary.database().url()
    standby.program("pg_basebackup", "-D", standby.data, "-d", source, "-R", "-c", "fast", "-N", *options)
    return standby.start()


@pytest.mark.parametrize("remedy", ["resync", "on_gap"])
@pytest.mark.parametrize("fault", ["dropped", "recreated", "advanced"])
def test_tampered_slot_is_a_gap(db, wd, fault, remedy):
    create_tables(db)
    wd.once()
    wait_until_slots_are_free(db)
    change(db)

    if fault == "advanced":
        db.sql("SELECT pg_replication_slot_advance('waldelta', pg_current_wal_lsn())")
    else:
        db.sql("SELECT pg_drop_replication_slot('waldelta')")
    if fault == "recreated":
        db.sql("SELECT pg_create_logical_replication_slot('waldelta', 'pgoutput')")

    assert_gap_stops_then_heals(wd, remedy)


def test_invalidated_slot_is_a_gap(new_cluster, new_waldelta):
    wd = replicated(new_cluster({"max_slot_wal_keep_size": "16MB"}), new_waldelta)

    for _ in range(3):
        change(wd.db)
        wd.db.sql("SELECT pg_switch_wal()")
    wd.db.sql("CHECKPOINT")

    assert wd.db.value("SELECT wal_status FROM pg_replication_slots") == "lost"
    assert_gap_stops_then_heals(wd, "on_gap")


@pytest.mark.parametrize("remedy", ["resync", "on_gap"])
@pytest.mark.long
def test_another_cluster_with_lower_positions_is_a_gap(db, wd, new_cluster, remedy):
    for _ in range(3):
        write_elsewhere(db)
        db.sql("SELECT pg_switch_wal()")
    create_tables(db)
    wd.once()

    wd.db = new_cluster().create_database(db.name)
    create_tables(wd.db, rows=50)
    wd.config["source"]["url"] = wd.db.url()

    assert wal_end(wd.db) < lsn(wd.status()["lsn"])
    assert_gap_stops_then_heals(wd, remedy)


@pytest.mark.parametrize("restore", ["behind", "grown_past", "new_timeline"])
@pytest.mark.long
def test_restore_that_diverged_is_a_gap_though_it_has_the_slot(new_cluster, new_waldelta, restore):
    cluster = new_cluster()
    wd = replicated(cluster, new_waldelta)
    db, backup = wd.db, cluster.home / "backup"
    db.close()
    cluster.stop()
    subprocess.run(["cp", "-a", cluster.data, backup], check=True)
    cluster.start()
    write_elsewhere(db, 500_000)
    change(db)
    wd.once()

    db.close()
    cluster.stop("immediate")
    shutil.rmtree(cluster.data)
    backup.rename(cluster.data)
    cluster.start()
    if restore == "new_timeline":
        restart_on_a_new_timeline(db)
    db.sql("UPDATE t SET v = 'another history'")
    if restore != "behind":
        write_elsewhere(db, 2_000_000)

    assert (wal_end(db) < lsn(wd.status()["lsn"])) == (restore == "behind")
    assert_gap_stops_then_heals(wd, "on_gap")


def test_timeline_that_forked_after_the_position_is_followed(new_cluster, new_waldelta):
    wd = replicated(new_cluster(), new_waldelta)
    change(wd.db)

    restart_on_a_new_timeline(wd.db)

    change(wd.db)
    assert_equal_without_rebuild(wd)


@pytest.mark.parametrize("on_gap", ["stop", "resync"])
def test_gap_that_opens_between_two_connections_is_noticed(db, wd, on_gap):
    create_tables(db)
    with TcpProxy(db.cluster.port) as network:
        wd.config["source"] |= {"url": db.url(port=network.port), "on_gap": on_gap}
        service = wd.start()
        wd.sync()

        network.refusing = True
        network.drop()
        wait_until_slots_are_free(db)
        change(db)
        db.sql("SELECT pg_replication_slot_advance('waldelta', pg_current_wal_lsn())")
        network.refusing = False

        if on_gap == "stop":
            assert service.popen.wait(60) == 3
        else:
            eventually("the table is rebuilt", lambda: wd.copies("t") == 2)
            wd.assert_equal("t", "bag")


def start_with_a_standby(new_cluster, new_waldelta, **config):
    """Returns waldelta, its process and the standby's database, once that has the slot."""
    primary = new_cluster(binaries=PG18)
    db = primary.create_database("shop")
    create_tables(db)
    standby = standby_of(primary, new_cluster, "--create-slot", "--slot=standby")
    db.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    db.sql("SELECT pg_reload_conf()")
    replica = standby.database("shop")
    replica.sql("ALTER SYSTEM SET sync_replication_slots = on")
    replica.sql("SELECT pg_reload_conf()")
    wd = new_waldelta(db)
    wd.config["source"]["url"] = replica.url().replace("/shop", f",127.0.0.1:{primary.port}/shop")
    wd.config |= config
    service = wd.start()

    def slot_is_on_the_standby():
        db.sql("SELECT pg_log_standby_snapshot()")
        change(db)
        wd.sync()
        return replica.value("SELECT synced AND NOT temporary FROM pg_replication_slots")

    eventually("the slot is synchronized", slot_is_on_the_standby)
    return wd, service, replica


def fail_over(wd, replica):
    wd.db.cluster.stop("immediate")
    assert replica.value("SELECT pg_promote()")
    wd.db = replica


def test_promoted_standby_is_followed_without_a_rebuild(new_cluster, new_waldelta):
    wd, service, replica = start_with_a_standby(new_cluster, new_waldelta)
    change(wd.db)
    wd.sync()
    change(wd.db)
    fail_over(wd, replica)
    change(replica)

    assert_equal_without_rebuild(wd)
    assert service.running


@pytest.mark.long
def test_a_copy_goes_on_from_the_promoted_standby(new_cluster, new_waldelta):
    wd, service, replica = start_with_a_standby(
        new_cluster, new_waldelta, copy={"max_rate": "1MiB/s", "workers": 1}
    )
    create_bulky(wd.db, "huge", 12)
    eventually("some pages are recorded", lambda: has_recorded_pages(wd))
    wd.db.sql("UPDATE huge SET id = -id WHERE id % 1000 = 7; DELETE FROM huge WHERE id % 89 = 2")
    fail_over(wd, replica)
    replica.sql("UPDATE huge SET v = 'short' WHERE id % 97 = 1")
    wd.assert_equal("huge")

    assert int(re.findall(r"resuming a copy.*rows=(\d+)", service.log())[-1]) > 1000
    assert_equal_without_rebuild(wd)


def test_url_of_a_standby_is_refused_with_the_fix(new_cluster, new_waldelta):
    primary = new_cluster()
    create_tables(primary.create_database("shop"))
    wd = new_waldelta(standby_of(primary, new_cluster).database("shop"))

    message = wd.once(code=3)

    assert "standby" in message and "primary" in message


def test_copy_url_moves_the_copy_to_a_standby(new_cluster, new_waldelta):
    primary = new_cluster({"log_statement": "all"}, binaries=PG18)
    db = primary.create_database("shop")
    create_tables(db)
    standby = standby_of(primary, new_cluster)
    wd = new_waldelta(db)
    wd.config["source"]["copy_url"] = standby.database("shop").url()
    wd.start()

    change(db)

    assert_equal_without_rebuild(wd)
    assert "TO STDOUT" in standby.log().upper()
    assert "TO STDOUT" not in primary.log().upper()


def test_copy_url_of_another_cluster_is_refused(db, wd, new_cluster):
    create_tables(db)
    stranger = new_cluster(binaries=PG18).create_database(db.name)
    create_tables(stranger, rows=5)
    wd.config["source"]["copy_url"] = stranger.url()

    done = wd.run("run", "--once", code=None)

    assert done.returncode in (2, 3) and "copy_url" in done.stderr
    assert not list(wd.lake.glob("public/*/_delta_log/*.json"))


def test_stalled_table_holds_the_slot_while_the_others_go_on(db, wd, proxy):
    create_tables(db)
    set_wal_sender_timeout(db, "3s")
    service = wd.start()
    wd.sync()

    outage = proxy.on(writes("/t/"), refuse)
    change(db)
    committed = wal_end(db)
    service.wait_for_log("retrying")
    db.sql("INSERT INTO bag VALUES (100, 'later')")
    eventually("bag goes on", lambda: wd.location("bag").query("SELECT 1 FROM t WHERE id = 100").num_rows)
    wait_for_feedback(db)

    assert slot_position(db) < committed
    outage.lift()
    assert_equal_without_rebuild(wd)


@pytest.mark.long
def test_stalled_table_lets_go_past_max_retained_wal_and_is_rebuilt(db, wd, proxy):
    create_tables(db)
    wd.config["source"]["max_retained_wal"] = "4MiB"
    service = wd.start()
    wd.sync()

    outage = proxy.on(writes("/t/"), refuse)
    change(db)
    committed = wal_end(db)
    write_elsewhere(db, 8_000_000)
    service.wait_for_log("letting go")
    eventually("the slot moves on", lambda: slot_position(db) > committed)
    outage.lift()

    eventually("the table is rebuilt", lambda: wd.copies("t") == 2)
    wd.assert_equal("t", "bag")
    assert wd.copies("bag") == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_second_instance_stands_by_and_takes_over(db, wd, how):
    create_tables(db)
    first = wd.start()
    wd.config["cache_dir"] = str(wd.home / "second-cache")
    second = wd.spawn("run")
    second.wait_for_log("standing by")
    change(db)
    wd.assert_equal("t", "bag")
    assert "streaming from" not in second.log()

    first.popen.send_signal(how)
    change(db)

    second.wait_for_log("streaming from")
    assert_equal_without_rebuild(wd)


@pytest.mark.parametrize("at", [writes("/bag/wd-"), commits("bag")], ids=["data_file", "commit"])
@pytest.mark.long
def test_paused_writer_cannot_commit_over_its_successor(db, wd, proxy, at):
    create_tables(db)
    set_wal_sender_timeout(db, "3s")
    first = wd.start()
    wd.sync()
    wd.config["cache_dir"] = str(wd.home / "second-cache")
    second = wd.spawn("run")
    second.wait_for_log("standing by")
    resumed = threading.Event()

    def pause(_, forward):
        first.popen.send_signal(signal.SIGSTOP)
        resumed.wait(120)
        return forward()

    paused = proxy.on(at, pause, times=1)
    change(db)
    paused.wait()
    second.wait_for_log("streaming from")
    change(db)
    wd.assert_equal("t", "bag")
    old, logged = versions(wd), len(first.log())

    resumed.set()
    paused.wait_until_finished()
    first.popen.send_signal(signal.SIGCONT)

    eventually("the old writer stands by", lambda: "standing by" in first.log()[logged:])
    assert versions(wd) == old
    second.stop()
    change(db)
    assert_equal_without_rebuild(wd)
