"""A large backlog is read with one SQL call, on a temporary copy of the slot."""

import re
import threading

import pytest

from harness.faults import count, wait_until_slots_are_free
from harness.operating import Check, Endpoints, psql
from harness.postgres import PASSWORD
from harness.proxies import TcpProxy
from harness.scenarios import PG18, connect_as_owner, create
from harness.shortcuts import READ_IN_BULK, bulk_reads, read_in_bulk, slot_statistic, stream_early
from harness.system import eventually
from harness.targets import assert_targets_equal, configure

NOT_IN_BULK = "cannot read the backlog in bulk"


def write_backlog(db, first=1000, transactions=40, width=1):
    """About 25 kB of WAL in each transaction."""
    for start in range(first, first + 100 * transactions, 100):
        db.sql(f"""INSERT INTO t (id, v) SELECT g, repeat(md5(g::text), {width})
                   FROM generate_series({start}, {start + 99}) g;
                   UPDATE t SET v = 'changed' WHERE id BETWEEN {start - 20} AND {start + 9};
                   DELETE FROM t WHERE id = {start - 50}""")


def replicated(db, wd, limit="4MB"):
    """A changelog shows any change that is lost or repeated."""
    read_in_bulk(db, limit)
    create(db, "t")
    configure(wd, "t", mode="changelog")
    wd.once()


def slots(db):
    return [name for (name,) in db.sql("SELECT slot_name::text FROM pg_replication_slots")]


@pytest.mark.parametrize(("limit", "least_calls"), [("4MB", 1), ("256kB", 3)])
@pytest.mark.long
def test_backlog_is_read_in_bounded_calls_and_the_stream_goes_on(db, wd, limit, least_calls):
    replicated(db, wd, limit)
    write_backlog(db)

    service = Endpoints.start(wd)
    service.process.wait_for_log("streaming from")
    assert_targets_equal(wd)
    write_backlog(db, 10_000, 2)
    assert_targets_equal(wd)

    metrics = service.metrics()
    assert bulk_reads(wd) >= least_calls and metrics.get("bulk_read_bytes_total") > 300_000
    assert metrics.get("retries_total") == metrics.get("replays_total") == 0
    assert slots(db) == ["waldelta"] and wd.copies("t") == 1


@pytest.mark.long
def test_huge_transaction_is_spilled_neither_in_the_call_nor_by_the_next_sender(db, wd):
    stream_early(db)
    replicated(db, wd, "1GB")
    db.sql("INSERT INTO t SELECT g, repeat(md5(g::text), 40) FROM generate_series(10, 60009) g")

    wd.start().wait_for_log(READ_IN_BULK)
    wd.sync()
    db.sql("DELETE FROM t WHERE id = 1")
    wd.sync()
    wd.processes[-1].stop()

    wait_until_slots_are_free(db)
    assert slot_statistic(db, "spill_bytes") == 0
    assert count(wd, "t") == 60_004


def test_call_that_outgrows_temp_file_limit_is_streamed_instead(db, wd):
    replicated(db, wd, "2MB")
    write_backlog(db, transactions=4, width=1500)

    log = wd.once()

    assert NOT_IN_BULK in log and re.search("exceeds.*temp_file_limit", log) and "retrying" not in log
    assert_targets_equal(wd)


def test_role_reads_in_bulk_only_once_it_has_a_limit_on_temporary_files(db, wd):
    create(db, "t")
    role = connect_as_owner(wd)
    assert "no temp_file_limit" in Check(wd).says("backlog")
    psql(db, wd.run("init", "--sql").stdout)
    assert "2048 MiB" in Check(wd).says("backlog")

    db.sql(f"ALTER ROLE {role} SET temp_file_limit = '4MB'")
    psql(db, wd.run("init", "--sql").stdout)
    wd.once()
    write_backlog(db)

    assert READ_IN_BULK in wd.once()
    wd.assert_equal("t")


def test_last_free_slot_is_left_for_a_copy(new_cluster, new_waldelta):
    db = new_cluster({"max_replication_slots": "2"}).create_database("shop")
    replicated(db, wd := new_waldelta(db))
    write_backlog(db)

    assert "in bulk" not in wd.once()
    assert_targets_equal(wd)


@pytest.mark.long
def test_nothing_is_read_past_a_standby_that_the_slot_waits_for(new_cluster, new_waldelta):
    db = new_cluster(binaries=PG18).create_database("shop")
    replicated(db, wd := new_waldelta(db))
    db.sql("SELECT pg_create_physical_replication_slot('standby', true)")
    write_backlog(db)
    db.sql("SELECT pg_replication_slot_advance('standby', pg_current_wal_flush_lsn())")
    entries = 3 + 40 * 131 - 21
    write_backlog(db, 10_000)
    db.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    db.sql("SELECT pg_reload_conf()")

    wd.start().wait_for_log(READ_IN_BULK)

    eventually("the standby's share lands", lambda: count(wd, "t") >= entries)
    wd.run("wait", "--timeout", "2s", code=1)
    assert count(wd, "t") == entries
    db.sql("ALTER SYSTEM RESET synchronized_standby_slots")
    db.sql("SELECT pg_reload_conf()")
    assert_targets_equal(wd)


def test_type_that_only_the_backlog_has_is_read_again_as_text(db, wd):
    replicated(db, wd)
    write_backlog(db, transactions=20)
    db.sql("ALTER TABLE t ADD span interval; UPDATE t SET span = '1 day' WHERE id < 3")
    write_backlog(db, 10_000, 20)
    db.sql("ALTER TABLE t DROP span")

    assert "only be read as text" in wd.once()
    assert_targets_equal(wd)


class Halfway(TcpProxy):
    """Holds back the first read in bulk, once some of it has passed."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self.reached, self.open, self.own = threading.Event(), threading.Event(), threading.local()

    def changed(self, reply, relayed):
        if b"PGCOPY" in reply:
            self.own.start = relayed
        if relayed > getattr(self.own, "start", relayed) + 100_000 and not self.open.is_set():
            self.reached.set()
            self.open.wait(60)
        return reply


@pytest.mark.parametrize("fault", ["kill", "cut", "lose the slot"])
@pytest.mark.long
def test_fault_in_the_midst_of_a_call_loses_and_repeats_nothing(db, wd, fault):
    replicated(db, wd)
    write_backlog(db)
    holder = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'waldelta'"
    with Halfway(db.cluster.port) as proxy:
        wd.config["source"]["url"] = db.url("postgres", PASSWORD, proxy.port)
        service = wd.start()
        assert proxy.reached.wait(60)
        wd.spawn("run").wait_for_log("standing by")
        wd.processes[-1].kill()

        if fault == "kill":
            service.kill()
        elif fault == "cut":
            proxy.drop()
        else:
            db.sql(f"SELECT pg_terminate_backend(({holder}))")
        if service.running:
            service.wait_for_log("retrying")
        proxy.open.set()

        assert_targets_equal(wd)
        eventually("the copy of the slot is gone", lambda: slots(db) == ["waldelta"])
    assert wd.copies("t") == 1
