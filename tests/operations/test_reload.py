"""Changing a running service: SIGHUP, paused tables and scheduled verification."""

import threading
from contextlib import contextmanager

import pytest
from pyarrow import parquet

from harness.faults import assert_equal_without_rebuild, change, create_tables
from harness.operating import Endpoints, reload
from harness.scenarios import churn, column, create, create_bulky, in_state, published, reason
from harness.system import eventually
from harness.targets import assert_targets_equal, configure, set_mask_key, status

RELOADED, KEPT = "reloaded the configuration", "keeping the old configuration"


def test_sighup_changes_the_tables_and_their_options(db, wd):
    create(db, "steady", "leaving", "joining", "reshaped")
    configure(wd, "steady")
    leaving, reshaped = configure(wd, "leaving"), configure(wd, "reshaped")
    process = wd.start()
    wd.sync()

    wd.config["tables"].remove(leaving)
    configure(wd, "joining")
    set_mask_key(wd, "a key that was not there at the start")
    reshaped |= {"filter": "id > 1", "mask": {"v": "hash"}}
    log = reload(wd, process)
    assert RELOADED in log and "restart" not in log
    db.sql("".join(churn(table) for table in ("steady", "leaving", "joining", "reshaped")))
    assert_targets_equal(wd)
    assert published(db) == {"steady", "joining", "reshaped"}
    assert column(wd, "leaving") == [1, 2, 3]
    assert (wd.copies("steady"), wd.copies("reshaped")) == (1, 2)

    wd.config["batch"]["interval"] = "200ms"
    wd.config["exclude"] = ["joining"]
    wd.config["tables"] = [{"name": "public.*"}]
    assert RELOADED in reload(wd, process)
    process.wait_for_log("restart")
    wd.assert_equal("steady", "leaving", "reshaped")
    assert in_state(wd, "streaming") == {"steady", "leaving", "reshaped"}


def test_bad_file_keeps_the_old_configuration(db, wd):
    create(db, "t", "other")
    entry = configure(wd, "t")
    service = Endpoints.start(wd)
    process = service.process
    service.wait_for("/readyz", 200)
    wd.sync()
    good = wd.command()[-1].read_text()

    assert KEPT in reload(wd, process, f'{good}\npassword = "never closed')
    log = reload(wd, process, f"{good}\nexclud = []")
    assert KEPT in log and "`exclude`" in log
    configure(wd, "other")
    entry["filter"] = "no_such_column = 1"
    log = reload(wd, process)
    assert KEPT in log and "no_such_column" in log
    service.wait_for_metric(0, "config_reload_success")
    assert "never closed" not in process.log()

    db.sql(churn("t"))
    wd.assert_equal("t")
    assert in_state(wd, "streaming") == published(db) == {"t"}

    del entry["filter"]
    assert RELOADED in reload(wd, process)
    service.wait_for_metric(1, "config_reload_success")
    wd.assert_equal("t", "other")
    assert wd.copies("t") == 1


@contextmanager
def under_load(db):
    stop, writer = threading.Event(), db.cluster.database(db.name)

    def write():
        while not stop.wait(0.02):
            change(writer)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
        writer.close()


@pytest.mark.long
def test_reloads_under_load_lose_and_repeat_nothing(db, wd):
    create_tables(db)
    steady = [configure(wd, "t"), configure(wd, "bag")]
    process = wd.start()
    wd.sync()
    with under_load(db):
        for n in range(6):
            wd.config["tables"] = [*steady]
            configure(wd, "bag", "extra", filter=f"id <> {n}")
            assert RELOADED in reload(wd, process)
            assert KEPT in reload(wd, process, "[")
            if n % 2:
                wd.sync()
    assert_equal_without_rebuild(wd)
    assert_targets_equal(wd)


def test_standby_reloads_and_takes_over_with_the_new_tables(db, wd):
    create(db, "t", "later")
    configure(wd, "t")
    writer = wd.start()
    standby = Endpoints.start(wd)
    assert standby.wait_for("/readyz", 200) == "standby"
    configure(wd, "later")
    assert RELOADED in reload(wd, standby.process)
    writer.stop()
    standby.process.wait_for_log("streaming from")
    wd.assert_equal("t", "later")


def test_paused_mirror_stays_as_it_is_and_is_rebuilt_on_resume(db, wd):
    create(db, "t", "other")
    entry = configure(wd, "t")
    configure(wd, "other")
    process = wd.start()
    wd.sync()

    entry["paused"] = True
    reload(wd, process)
    wd.sync()
    version = wd.location("t").open().version()
    db.sql(churn("t") + churn("other"))
    wd.assert_equal("other")
    assert "paused" in reason(wd, "t", "skipped")
    process.stop()
    wd.once()
    assert (wd.location("t").open().version(), column(wd, "t")) == (version, [1, 2, 3])

    process = wd.start()
    entry["paused"] = False
    reload(wd, process)
    wd.assert_equal("t", "other")
    assert (wd.copies("t"), wd.copies("other")) == (2, 1)


@pytest.mark.long
def test_scheduled_verify_finds_a_lake_that_went_wrong(db, wd):
    create(db, "sound", "t")
    wd.once()
    assert not wd.table("sound").get("verified")
    wd.run("verify", "sound")
    assert wd.table("sound")["verified"]["equal"] is True
    assert not wd.table("t").get("verified")

    wd.config["verify"] = {"interval": "1 s"}
    service = Endpoints.start(wd)
    service.wait_for_metric(1, "verify_equal", "t")
    first = service.metrics().get("verify_timestamp_seconds", "t")

    (file,), draft = (wd.lake / "public/t").glob("wd-*.parquet"), wd.home / "edited.parquet"
    rows = parquet.read_table(file)
    parquet.write_table(rows.set_column(1, rows.field("v"), rows["v"].take([2, 1, 0])), draft)
    draft.replace(file)
    service.wait_for_metric(0, "verify_equal", "t")
    assert service.metrics().get("verify_equal", "sound") == 1
    assert service.metrics().get("verify_timestamp_seconds", "t") >= first > 1e9
    assert wd.table("t")["verified"]["equal"] is False
    assert wd.copies("t") == 1

    service.process.stop()
    del wd.config["verify"]
    service = Endpoints.start(wd)
    service.wait_for_metric(0, "verify_equal", "t")
    wd.run("verify", "--repair")
    service.wait_for_metric(1, "verify_equal", "t")


def test_command_that_began_before_a_reload_does_not_undo_it(db, wd):
    create(db, "t")
    create_bulky(db, "big", 1)
    entry = configure(wd, "t")
    configure(wd, "big")
    service = wd.start()
    wd.sync()
    wd.config["copy"] = {"max_rate": "1KB"}
    wd.config["log"] = {"level": "debug"}
    verify = wd.spawn("verify", "big")
    verify.wait_for_log("standing by")

    del wd.config["copy"], wd.config["log"]
    entry["mask"] = {"v": "null"}
    reload(wd, service)
    wd.sync()
    service.stop()

    verify.wait_for_log("changed since this command began")
    assert set(column(wd, "t", "v")) == {None}


@pytest.mark.long
def test_rebuild_waits_while_a_scheduled_verify_has_the_last_slot(new_cluster, new_waldelta):
    db = new_cluster({"max_replication_slots": "2"}).create_database("shop")
    wd = new_waldelta(db)
    create(db, "t", "other")
    configure(wd, "t")
    wd.config["verify"] = {"interval": "1s"}
    service = wd.start()
    wd.sync()

    with db.connect(autocommit=False) as blocker:
        blocker.execute("INSERT INTO other VALUES (9, 'x')")
        service.wait_for_log("waiting for transactions")
        wd.run("resync", "t")
        service.wait_for_log("waiting for a temporary replication slot")

    assert_targets_equal(wd)


def test_scheduled_verify_compares_only_the_target_that_is_due(db, wd):
    create(db, "t")
    wd.config["tables"] = [{"name": "public.t", "target": target} for target in ("t", "old")]
    wd.once()
    wd.config["tables"][1]["paused"] = True
    wd.once()
    db.sql("INSERT INTO t VALUES (9, 'x')")
    wd.config["verify"] = {"interval": "1h"}

    service = wd.start()

    def verified():
        return {target: table["verified"] for target, table in status(wd).items() if table.get("verified")}

    assert list(eventually("a table is verified", verified)) == ["t"]
    assert "differs" not in service.log()


@pytest.mark.parametrize("setting", ["filter", "shard"])
def test_standby_that_could_not_take_over_exits(db, wd, setting):
    create(db, "t", "a", "b", "c")
    if setting == "shard":
        wd.config["shard"] = "1/2"
    wd.start()

    wd.config |= {"shard": "2/2"} if setting == "shard" else {"defaults": {"filter": "missing = 1"}}

    assert setting in wd.run("run", code=2, timeout=30).stderr


def test_verify_that_began_before_a_reload_reports_no_difference(db, wd):
    create(db, "t")
    entry = configure(wd, "t")
    service = wd.start()
    wd.sync()

    with db.connect(autocommit=False) as blocker:
        blocker.execute("SELECT txid_current()")
        verify = wd.spawn("verify")
        verify.wait_for_log("waiting for")
        entry["filter"] = "id > 1"
        reload(wd, service)

    assert verify.popen.wait(60) == 2 and "Run it again" in verify.log()
    assert "verified" not in wd.table("t")
