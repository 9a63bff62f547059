"""Rebuilds that would discard or show something happen only when `resync` names the table."""

import pytest

from harness.operating import Check
from harness.privacy import SECRET, assert_hidden
from harness.scenarios import PARTITIONED, column, create, delta_types, reason
from harness.targets import configure

REBUILDS = [("verify", "--repair"), ("resync", "--all")]


@pytest.fixture
def keeping(db, wd):
    db.sql(f"{PARTITIONED}; CREATE TABLE p2 PARTITION OF t DEFAULT; INSERT INTO t VALUES (11, 'v11')")
    entry = configure(wd, "t", on_partition_drop="keep")
    wd.once()
    return entry


def assert_rows_are_kept_until_resync(wd):
    wd.once(code=3)
    assert "discard" in reason(wd, "t", "failed") and column(wd, "t") == [1, 2, 11]
    wd.run("resync", "t")
    wd.assert_equal("t")


@pytest.mark.parametrize("command", REBUILDS)
def test_hidden_column_that_was_renamed_stays_hidden(db, wd, command):
    create(db, "t")
    db.sql(f"UPDATE t SET v = '{SECRET}'")
    configure(wd, "t", mask={"v": "null"})
    wd.once()
    db.sql("ALTER TABLE t RENAME v TO w; ALTER TABLE t ADD v text")

    done = wd.run(*command, code=4 if "verify" in command else 0)

    assert_hidden(wd, done.stdout + wd.once(code=3))
    assert "repaired" not in done.stdout


@pytest.mark.parametrize("command", REBUILDS)
def test_kept_rows_outlast_a_rebuild_that_does_not_name_their_table(db, wd, keeping, command):
    db.sql("DROP TABLE p1")
    wd.once()
    db.sql("ALTER TABLE t ADD n serial")

    wd.run(*command, code=None)

    assert_rows_are_kept_until_resync(wd)


def test_resync_of_all_passes_over_a_table_with_kept_rows_which_streams_on(db, wd, keeping):
    db.sql("DROP TABLE p1")
    wd.once()

    done = wd.run("resync", "--all")
    db.sql("INSERT INTO t VALUES (12, 'v12')")
    wd.once()

    assert "passed over" in done.stderr and "to be rebuilt" not in done.stdout
    assert column(wd, "t") == [1, 2, 11, 12]


def test_repair_says_that_it_passes_over_a_table_with_kept_rows(db, wd, keeping):
    db.sql("DROP TABLE p1")
    wd.once()
    before = set(wd.lake.rglob("*.parquet"))
    db.sql("INSERT INTO t VALUES (12, 'v12')")
    wd.once()
    (set(wd.lake.rglob("*.parquet")) - before).pop().unlink()

    done = wd.run("verify", "--repair", code=4)

    assert "passed over" in done.stderr and "repaired" not in done.stdout
    assert all(file.exists() for file in before) and wd.table("t")["state"] == "streaming"


@pytest.mark.parametrize("cause", ["pause", "ddl", "options"])
@pytest.mark.long
def test_partition_that_leaves_just_before_a_rebuild_is_kept(db, wd, keeping, cause):
    if cause == "pause":
        keeping["paused"] = True
        wd.once()
        keeping["paused"] = False
    elif cause == "ddl":
        db.sql("ALTER TABLE t ADD n serial")
    else:
        keeping["change_feed"] = True

    db.sql("DROP TABLE p1")

    assert_rows_are_kept_until_resync(wd)


def test_check_says_that_resuming_would_discard_kept_rows(db, wd, keeping):
    db.sql("DROP TABLE p1")
    wd.once()
    keeping["paused"] = True
    wd.once()

    keeping["paused"] = False

    assert "discard" in Check(wd).says("public.t")
    assert_rows_are_kept_until_resync(wd)


def test_ddl_during_a_pause_stops_the_table_and_another_pause_does_not_hide_that(db, wd):
    create(db, "t")
    entry = configure(wd, "t", on_schema_change="stop")
    wd.once()
    entry["paused"] = True
    wd.once()
    db.sql("ALTER TABLE t DROP v")

    for entry["paused"] in (False, True):
        assert Check(wd).subjects("error") == {"public.t"}
        assert "on_schema_change" in wd.once(code=3)

    assert "v" in delta_types(wd, "t")


def test_check_refuses_a_pause_that_leaves_out_the_mode(db, wd):
    create(db, "t")
    wd.config["tables"] = [{"name": "public.*", "mode": "history"}]
    wd.once()

    wd.config["tables"].append({"name": "public.t", "paused": True})

    assert "--discard-history" in Check(wd).says("public.t")
