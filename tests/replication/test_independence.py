"""No table waits for another: not for its lock, its copy, its commit or its rebuild."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from harness import audit, oracle
from harness.faults import refuse, set_wal_sender_timeout, slot_position, wal_end
from harness.operating import Endpoints
from harness.proxies import TcpProxy, commits, delay, hold, writes
from harness.scenarios import PG18, churn, column, create, create_bulky, in_state, published, wait_for_copy
from harness.system import clean_environment, eventually
from harness.targets import assert_targets_equal, configure, configure_modes

pytest_plugins = ["harness.store_fixtures"]


def assert_streams_on(wd, table="other"):
    """Changes a table a few times, and finds each change in the lake, whatever the others are doing."""
    for _ in range(3):
        wd.db.sql(churn(table))
        wd.run("wait", table, "--timeout", "30s")
        oracle.assert_equal(wd.db, ("public", table), wd.location(table))


@contextmanager
def open_transaction(db, statement="SELECT txid_current()"):
    with db.connect(autocommit=False) as connection:
        connection.execute(statement)
        yield connection


@contextmanager
def held(proxy, match):
    """The first request that matches hangs until the block ends."""
    release = Event()
    try:
        yield proxy.on(match, hold(release), times=1)
    finally:
        release.set()


@pytest.mark.long
def test_new_tables_that_are_locked_delay_neither_old_ones_nor_other_new_ones(db, wd):
    create(db, "other")
    service = wd.start()
    wd.sync()
    locked = [f"locked{n}" for n in range(5)]
    service.popen.send_signal(signal.SIGSTOP)
    create(db, *locked, "unlocked")

    with open_transaction(db, f"LOCK {', '.join(locked)} IN SHARE MODE"):
        service.popen.send_signal(signal.SIGCONT)
        service.wait_for_log("cannot publish the table yet")
        assert_streams_on(wd)
        assert_streams_on(wd, "unlocked")
        assert in_state(wd, "copying") == set(locked)
    wd.assert_equal(*locked)


def test_changes_that_a_waiting_snapshot_will_hold_do_not_fill_the_spool(db, wd):
    create(db, "other")
    wd.config["copy"] = {"max_spool": "1MiB"}
    service = wd.start()
    wd.sync()

    with open_transaction(db.cluster.database()):
        create_bulky(db, "t", 1)
        service.wait_for_log("waiting for transactions to end")
        for _ in range(5):
            db.sql("UPDATE t SET v = md5(v) || substr(v, 33)")
        assert_streams_on(wd)
    db.sql("DELETE FROM t WHERE id % 3 = 0")
    wd.assert_equal("t")
    assert service.log().count('copying table="public.t"') == 1


@pytest.mark.parametrize("ending", ["release", "kill"])
@pytest.mark.long
def test_commit_that_hangs_keeps_only_its_table_and_the_slot_waiting(db, wd, proxy, ending):
    create(db, "slow", "other")
    service = wd.start()
    wd.sync()

    with held(proxy, commits("slow", "batch")) as rule:
        before = wal_end(db)
        db.sql(churn("slow"))
        rule.wait()
        for _ in range(3):
            db.sql(churn("slow") + churn("other"))
            cut = json.loads(wd.run("cut", "other", "--json").stdout)
            assert list(cut["tables"]) == ["public/other"]
            assert wd.location("other").read(version=cut["tables"]["public/other"]).num_rows == 3
        assert "timed out" in wd.run("wait", "slow", "--timeout", "1s", code=1).stderr
        assert slot_position(db) <= before + 1000
        if ending == "kill":
            service.kill()
    rule.wait_until_finished()
    wd.sync()
    for table in ("slow", "other"):
        oracle.assert_equal(db, ("public", table), wd.location(table))


def test_rebuild_of_a_history_that_is_slow_to_read_delays_no_other_table(db, wd, proxy):
    create(db, "t", "other", rows=1000)
    configure(wd, "t", mode="history")
    configure(wd, "other")
    service = wd.start()
    wd.sync()

    with held(proxy, lambda r: r.method == "GET" and "/t/wd-" in r.path) as rule:
        wd.run("resync", "t")
        rule.wait()
        for _ in range(3):
            db.sql("UPDATE t SET v = md5(v)")
            assert_streams_on(wd)
        assert in_state(wd, "copying") == {"t"}
    assert_targets_equal(wd)
    assert wd.location("t").read().num_rows == 4 * 1000
    assert service.log().count("streaming from") == 1


@pytest.mark.parametrize(
    "cause",
    ["ALTER TABLE t ALTER v TYPE text USING v || ''", "ALTER TABLE t ADD n float8 DEFAULT random()", None],
)
@pytest.mark.parametrize(("width", "connections"), [(50, 1), (3600, 2)], ids=["in memory", "too large"])
@pytest.mark.long
def test_rebuild_reads_the_stream_again_only_for_changes_that_memory_lacks(db, wd, cause, width, connections):
    """The wide update is more than a quarter of a batch, and its three copies still do not fill one."""
    create(db, "t", "other", rows=100)
    audit.watch(db, "t")
    configure_modes(wd, "t", "history", "changelog", "soft_delete")
    configure(wd, "other")
    wd.config["batch"] |= {"interval": "1h", "memory": "4MiB"}
    service = Endpoints.start(wd)
    wd.sync()
    db.sql(churn("t"))
    wd.sync()

    db.sql(f"UPDATE t SET v = repeat('x', {width}); {churn('other')}")
    eventually("the update waits for a commit", lambda: service.metrics().get("lag_seconds"))
    db.sql("TRUNCATE t; INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    if cause:
        db.sql(f"{churn('t')} {cause}; {churn('t')}")
    else:
        wd.run("resync", "t")
    db.sql(churn("t"))
    assert_targets_equal(wd)
    audit.assert_all_recorded(wd)
    assert service.process.log().count("rebuilding") >= 3
    assert service.process.log().count("streaming from") == connections


@pytest.mark.long
def test_large_copy_stops_neither_the_cuts_of_other_tables_nor_the_copy_of_a_small_one(db, wd):
    create(db, "a", "b")
    wd.config["copy"] = {"max_rate": "256KiB/s"}
    wd.start()
    wd.sync()
    create_bulky(db, "large", 32)
    wait_for_copy(db)

    create(db, "small")
    assert_streams_on(wd, "small")
    cuts = []
    for value in ("first", "second"):
        db.sql(f"UPDATE a SET v = '{value}'; UPDATE b SET v = '{value}'")
        cuts.append(json.loads(wd.run("cut", "a", "b", "--json").stdout))
    for cut, value in zip(cuts, ("first", "second"), strict=True):
        assert (
            json.loads(wd.run("cut", "a", "b", "--at", cut["lsn"], "--json").stdout)["tables"]
            == cut["tables"]
        )
        for target, version in cut["tables"].items():
            assert wd.location(target).read(version=version)["v"].to_pylist() == [value] * 3
    assert in_state(wd, "copying") == {"large"}
    assert list(json.loads(wd.run("cut", "--at", cuts[1]["lsn"], "--json").stdout)["tables"]) == [
        "public/a",
        "public/b",
    ]
    wd.run("cut", "large", "--at", cuts[1]["lsn"], code=3)


def test_waiting_for_some_tables_is_refused_only_for_faults_of_their_own(db, wd):
    create(db, "good", "gone")
    configure(wd, "good")
    configure(wd, "gone")
    wd.start()
    wd.sync()
    db.sql("DROP TABLE gone")

    assert_streams_on(wd, "good")
    assert "public.gone" in wd.run("wait", "gone", code=3).stderr
    assert "no replicated table matches" in wd.run("wait", "typo", code=2).stderr


@pytest.mark.long
def test_waiting_for_a_glob_includes_a_table_that_the_checkpoint_has_yet_to_name(db, wd, proxy):
    create(db, "old")
    wd.start()
    wd.sync()
    proxy.on(lambda r: writes("checkpoint")(r) and b"new" in r.body, delay(1))

    for table, asked in (("new0", "public.*"), ("new1", "new1")):
        create(db, table)
        wd.run("wait", asked)
        oracle.assert_equal(db, ("public", table), wd.location(table))


def test_waiting_for_a_busy_table_with_slow_commits_ends_though_another_hangs(db, wd, proxy):
    create(db, "slow", "hung")
    wd.start()
    wd.sync()
    proxy.on(commits("slow", "batch"), delay(1))

    with held(proxy, commits("hung", "batch")) as rule, ThreadPoolExecutor(1) as thread:
        db.sql(churn("hung"))
        rule.wait()
        db.sql("INSERT INTO slow VALUES (-1, 'awaited')")
        waiting = thread.submit(wd.run, "cut", "slow", "--json")
        while not waiting.done():
            db.sql("UPDATE slow SET v = md5(v) WHERE id > 0")
        version = json.loads(waiting.result().stdout)["tables"]["public/slow"]
        assert "awaited" in wd.location("slow").read(version=version)["v"].to_pylist()


def test_table_that_is_unpublished_by_hand_between_two_polls_is_published_again(db, wd):
    create(db, "other")
    wd.start()
    wd.sync()

    with open_transaction(db.cluster.database()):
        create(db, "t")
        eventually("the table is published", lambda: "t" in published(db))
        publication = db.value("SELECT pubname FROM pg_publication_tables WHERE tablename = 't'")
        db.sql(f'ALTER PUBLICATION "{publication}" DROP TABLE t')
    db.sql(churn("t"))
    wd.assert_equal("t")


@pytest.mark.long
def test_copy_that_cannot_be_written_does_not_outgrow_the_spool(db, wd, proxy):
    create_bulky(db, "t", 1)
    wd.config["copy"] = {"max_spool": "1MiB"}
    service = wd.start()
    wd.sync()

    rule = proxy.on(commits("t", "copy"), refuse, times=6)
    wd.run("resync", "t")
    rule.wait(3)
    for _ in range(3):
        db.sql("UPDATE t SET v = md5(v) || substr(v, 33)")
    service.wait_for_log("passed copy.max_spool")
    wd.assert_equal("t")


class SlowListing(TcpProxy):
    """Holds back the first reply that names the table `seen_slowly`."""

    is_slow = False

    def changed(self, reply, relayed):
        if self.is_slow and b"seen_slowly" in reply:
            self.is_slow = False
            time.sleep(4)
        return reply


@pytest.mark.long
def test_slow_catalog_poll_does_not_put_off_the_next(db, wd):
    create(db, "t")
    with SlowListing(db.cluster.port) as network:
        wd.config["source"]["url"] = db.url(port=network.port)
        service = wd.start()
        wd.sync()
        network.is_slow = True
        # It has no key, so that no copy follows, whose cut would bring a poll of its own.
        db.sql("CREATE TABLE seen_slowly (id int)")
        service.wait_for_log("table skipped")
        assert not network.is_slow

        db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
        eventually("the table is unpublished", lambda: "t" not in published(db), timeout=20)
        db.sql("UPDATE t SET v = 'the application goes on'")


def test_table_that_a_lock_keeps_published_without_a_key_is_reported_loudly(db, wd):
    create(db, "t", "other")
    http = Endpoints.start(wd)
    wd.sync()
    http.process.popen.send_signal(signal.SIGSTOP)
    db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")

    # The lock that CREATE INDEX CONCURRENTLY holds.
    with open_transaction(db, "LOCK t IN SHARE UPDATE EXCLUSIVE MODE"):
        http.process.popen.send_signal(signal.SIGCONT)
        http.wait_for_metric(1, "unpublish_blocked_tables")
        assert_streams_on(wd)
        errors = [line for line in http.process.log().splitlines() if "cannot unpublish" in line]
        assert len(errors) == 1 and "ERROR" in errors[0] and "public.t" in errors[0]
    http.wait_for_metric(0, "unpublish_blocked_tables")
    db.sql("UPDATE t SET v = 'the application goes on'")


def test_table_that_loses_its_key_while_publishing_waits_for_it_is_not_published(db, wd):
    create(db, "other")
    service = wd.start()
    wd.sync()
    service.popen.send_signal(signal.SIGSTOP)
    create(db, "t")

    with open_transaction(db, "ALTER TABLE t DROP CONSTRAINT t_pkey") as altering:
        service.popen.send_signal(signal.SIGCONT)
        waits = """SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'
                   AND query LIKE '%1200%ALTER PUBLICATION%' AND now() - query_start < '600 ms'"""
        eventually("publishing waits for the lock", lambda: db.value(waits))
        altering.commit()
    while not service.log().count("table skipped"):
        db.sql("UPDATE t SET v = 'never refused'")


@pytest.mark.long
def test_wal_sender_that_is_silent_but_busy_is_waited_for(db, wd):
    """The lock stands in for a long stretch of WAL with nothing to send. Only the sender needs it."""
    db.sql("CREATE TABLE t (id int PRIMARY KEY, dictionary regdictionary)")
    set_wal_sender_timeout(db, "1s")
    service = wd.start()
    wd.sync()
    dictionary = db.value("SELECT 'simple'::regdictionary::oid")

    with open_transaction(db, "LOCK pg_ts_dict"):
        db.sql(f"INSERT INTO t VALUES (1, {dictionary})")
        service.wait_for_log("silent, but busy")
    wd.sync()
    assert column(wd, "t") == [1]
    assert service.log().count("streaming from") == 1


def test_service_stops_without_waiting_for_the_snapshot_of_verify(db, wd, proxy):
    create(db, "t")
    service = wd.start()
    wd.sync()

    with db.connect(autocommit=False) as blocker:
        pins = writes("/requests/")
        proxy.on(pins, lambda _, forward: blocker.execute("SELECT txid_current()") and forward(), times=1)
        verify = wd.spawn("verify")
        verify.wait_for_log("waiting for transactions to end")
        service.stop()
        assert proxy.count(pins) == 1, "it has sat out its patience, and answered"


@pytest.mark.parametrize("mode", ["mirror", "history"])
@pytest.mark.parametrize("fault", ["commit", "connection"])
@pytest.mark.long
def test_finished_copy_is_kept_through_a_fault(db, wd, proxy, mode, fault):
    create(db, "t", rows=1000)
    configure(wd, "t", mode=mode)
    service = wd.start()
    wd.sync()

    def break_something(request, forward):
        with db.connect() as connection:
            connection.execute("UPDATE t SET v = 'meanwhile' WHERE id % 2 = 0")
            if fault == "connection":
                connection.execute("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                                      WHERE datname = current_database() AND application_name = 'waldelta'""")
        return refuse(request, forward)

    rule = proxy.on(commits("t", "copy"), break_something, times=2)
    wd.run("resync", "t")
    rule.wait(2)
    db.sql("DELETE FROM t WHERE id % 3 = 0")
    assert_targets_equal(wd)
    assert service.log().count('copying table="public.t"') == 2
    assert wd.copies("t") == 2


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.long
def test_restore_of_the_sources_own_dump_succeeds(new_cluster, new_waldelta, jobs):
    db = new_cluster(binaries=PG18).create_database("shop")
    # It makes the restore last longer than a catalog poll.
    db.sql("""CREATE FUNCTION slow(int) RETURNS boolean LANGUAGE sql IMMUTABLE
              RETURN current_setting('application_name') <> 'pg_restore' OR pg_sleep(1) IS NOT NULL;
              CREATE TABLE t (id int PRIMARY KEY CHECK (slow(id)));
              INSERT INTO t SELECT generate_series(1, 5)""")
    wd = new_waldelta(db)
    wd.config["source"]["on_gap"] = "resync"
    wd.start()
    wd.sync()
    dump = wd.home / "dump"

    for program, *arguments in (["pg_dump", "-Fc", "-f", dump], ["pg_restore", "--clean", f"-j{jobs}", dump]):
        command = [db.cluster.bin / program, "-d", db.url(), *arguments]
        done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    db.sql("INSERT INTO t VALUES (6)")
    wd.assert_equal("t")
