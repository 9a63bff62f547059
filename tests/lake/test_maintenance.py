"""Compaction, vacuum and log clean-up, ours and another engine's."""

import os
import shutil
import threading
import time

import pyarrow.parquet
import pytest

from harness import other_engine
from harness.commit_log import CommitLog
from harness.faults import assert_equal_without_rebuild, change, count, create_tables, kill_at, versions
from harness.oracle import assert_equal, lake_rows
from harness.proxies import after, before, commits, deletes, hold, writes
from harness.system import eventually

pytest_plugins = ["harness.store_fixtures"]


def make_small_files(wd, rounds=3):
    for _ in range(rounds + 1):
        change(wd.db)
        wd.sync()


def change_until(db, what, condition, timeout=60):
    eventually(what, lambda: condition() or change(db), timeout)


def data_files(wd, table="t"):
    return len(wd.location(table).open().file_uris())


def kinds(wd, table="t"):
    return [commit.get("waldelta", {}).get("kind") for commit in wd.commits(table)]


def app_id(wd):
    return next(a["txn"]["appId"] for a in other_engine.actions(wd.location("t")) if "txn" in a)


def test_maintain_merges_small_files_and_changes_no_row(db, wd):
    create_tables(db)
    make_small_files(wd)
    table = wd.location("t")
    version, files, rows = table.open().version(), data_files(wd), lake_rows(table)

    wd.run("maintain")

    assert data_files(wd) < files
    assert lake_rows(table) == lake_rows(table, version=version) == rows
    new = other_engine.actions(table)[len(other_engine.actions(table, version)) :]
    assert {a[kind]["dataChange"] for a in new for kind in ("add", "remove") if kind in a} == {False}
    change(db)
    assert_equal_without_rebuild(wd)


def test_vacuum_keeps_a_file_that_was_staged_long_before_its_commit(db, wd):
    create_tables(db)
    wd.config["lake"]["retention"] = "1h"
    wd.once()
    wd.run("resync", "t", "--range", "id=1..3")
    wd.once()
    wd.run("resync", "t")
    wd.once()
    table, log = wd.location("t"), CommitLog(wd.location("t").uri)
    rows, stray = lake_rows(table, version=1), log.table / "wd-stray.parquet"
    stray.touch()

    def backdate(file, hours):
        os.utime(file, (time.time() - hours * 3600,) * 2)

    for file in (stray, *(log.table / add["path"] for add in log.read(1).actions("add"))):
        backdate(file, 4)
    backdate(log.file(0), 3)
    backdate(log.file(1), 0.5)
    wd.run("maintain")

    assert not stray.exists()
    assert lake_rows(table, version=1) == rows


def test_maintain_works_through_the_running_service_on_the_named_table_only(db, wd):
    create_tables(db)
    service = wd.start()
    make_small_files(wd)

    wd.run("maintain", "public.t")

    assert "compact" in kinds(wd, "t") and "compact" not in kinds(wd, "bag")
    assert service.log().count("streaming from") == 1


def test_purge_erases_deleted_rows_from_storage(db, wd):
    create_tables(db)
    db.sql("UPDATE t SET v = 'secret' WHERE id IN (50, 51)")
    wd.once()
    db.sql("DELETE FROM t WHERE id = 50; UPDATE t SET v = 'public' WHERE id = 51")
    wd.once()

    wd.run("maintain", "--purge")

    for path in (wd.lake / "public/t").glob("*.parquet"):
        assert "secret" not in pyarrow.parquet.read_table(path)["v"].to_pylist()
    change(db)
    wd.assert_equal("t", "bag")


def test_mostly_deleted_file_is_rewritten_in_the_background(db, wd):
    create_tables(db, rows=5000)
    service = wd.start()
    wd.sync()

    db.sql("DELETE FROM t WHERE id % 10 <> 0")

    service.wait_for_log("compacted")
    eventually("the commit shows", lambda: "compact" in kinds(wd))
    assert sum(pyarrow.parquet.read_metadata(f).num_rows for f in wd.location("t").open().file_uris()) == 500
    change(db)
    assert_equal_without_rebuild(wd)


def test_rows_that_change_during_a_compaction_are_not_resurrected(db, wd, proxy):
    create_tables(db)
    wd.start()
    make_small_files(wd)

    def change_meanwhile(_, forward):
        with db.connect() as other:
            other.execute("UPDATE t SET v = 'meanwhile' WHERE id % 3 = 0; DELETE FROM t WHERE id % 5 = 0")
        # A writer may let the batch wait for the compaction, so this cannot insist on it.
        wd.run("wait", "--timeout", "3s", code=None)
        return forward()

    compaction = proxy.on(writes("/t/wd-"), change_meanwhile, times=1)
    wd.run("maintain", "public.t")

    assert compaction.hits
    assert_equal_without_rebuild(wd)
    db.sql("UPDATE t SET v = 'afterwards'")
    assert_equal_without_rebuild(wd)


@pytest.mark.long
def test_hundreds_of_tiny_commits_leave_few_files_and_a_short_log(db, wd):
    create_tables(db)
    wd.config["batch"]["interval"] = "10ms"
    wd.config["lake"]["retention"] = "1s"
    service = wd.start()
    wd.sync()
    folder = wd.lake / "public/t"

    def log_entries():
        return [int(path.stem) for path in folder.glob("_delta_log/[0-9]*.json")]

    change_until(db, "there are 300 commits", lambda: max(log_entries()) >= 300, timeout=180)
    wd.sync()

    eventually("small files are merged", lambda: data_files(wd) <= 30)
    eventually("old files are vacuumed", lambda: len(list(folder.iterdir())) <= 100)
    eventually("the log is cleaned up", lambda: len(log_entries()) <= 75)
    eventually("the state is cleaned up", lambda: len(list(wd.lake.glob("_waldelta/*/checkpoint/*"))) <= 150)
    eventually("the cache is cleaned up", lambda: len(list(wd.cache.rglob("*.idx"))) <= 100)
    service.stop()
    assert "vacuumed" in service.log() and "rebuilding" not in service.log()
    wd.assert_equal("t", "bag")


def test_vacuum_keeps_what_versions_inside_the_retention_need(db, wd):
    create_tables(db)
    make_small_files(wd)
    table = wd.location("t")
    history = {version: lake_rows(table, version=version) for version in range(versions(wd)[0] + 1)}

    wd.run("maintain")
    wd.run("maintain")

    assert {version: lake_rows(table, version=version) for version in history} == history


def test_a_command_reads_a_table_whose_checkpoint_is_vacuumed_under_it(db, wd, proxy):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'first')")
    wd.once()
    db.sql("UPDATE t SET v = 'second'")
    wd.run("maintain", "--purge")
    db.sql("UPDATE t SET v = 'third'")
    wd.once()
    release = threading.Event()
    read = proxy.on(lambda request: request.path.endswith(".checkpoint.parquet"), hold(release), times=1)
    query = wd.spawn("query", "SELECT v FROM t")
    read.wait()

    wd.run("maintain", "--purge")
    release.set()

    assert query.popen.wait(60) == 0 and "third" in query.log()


def test_a_command_names_a_log_that_stays_unreadable(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    wd.once()
    log = CommitLog(wd.lake / "public/t")
    log.file(log.latest()).write_text("damaged")

    message = wd.run("query", "SELECT * FROM t", code=1).stderr

    assert "cannot read the Delta log" in message and "public/t" in message and "written" not in message


@pytest.mark.long
def test_table_idle_for_longer_than_the_retention_keeps_its_position(db, wd):
    create_tables(db)
    wd.config["batch"]["interval"] = "10ms"
    service = wd.start()
    wd.sync()
    name, log = app_id(wd), wd.lake / "public/t/_delta_log"
    change_until(db, "there is a Delta checkpoint", (log / "_last_checkpoint").exists)
    wd.sync()
    service.stop()
    position = wd.location("t").open().transaction_version(name)

    wd.config["lake"]["retention"] = "1s"
    idle_since = time.monotonic()
    eventually("the retention passes", lambda: time.monotonic() - idle_since > 2)
    wd.run("maintain")

    assert not (log / f"{0:020}.json").exists()
    assert wd.location("t").open().transaction_version(name) == position
    shutil.rmtree(wd.cache)
    change(db)
    assert "copying" not in wd.once()
    wd.assert_equal("t", "bag")


@pytest.mark.parametrize(
    ("when", "step"),
    [(before, "checkpoint.parquet"), (after, "checkpoint.parquet"), (after, "_last_checkpoint")],
)
@pytest.mark.long
def test_kill_during_a_delta_checkpoint_leaves_the_table_and_its_position(db, wd, proxy, when, step):
    create_tables(db)
    wd.config["batch"]["interval"] = "10ms"
    service = wd.start()
    wd.sync()

    proxy.on(lambda r: writes("/bag/_delta_log/")(r) and r.path.endswith(step), when(service.kill), times=1)
    change_until(db, "the service is killed", lambda: not service.running)

    assert service.popen.returncode == -9
    assert count(wd, "bag") > 100
    assert_equal_without_rebuild(wd)


@pytest.mark.parametrize("when", [before, after])
@pytest.mark.parametrize(
    "step",
    [writes("/bag/wd-"), commits("bag", "compact"), deletes("/bag/wd-")],
    ids=["compacted_file", "compaction_commit", "vacuum"],
)
@pytest.mark.long
def test_kill_during_maintenance_leaves_the_table_and_its_position(db, wd, proxy, when, step):
    create_tables(db)
    make_small_files(wd, rounds=1)

    kill_at(wd, proxy, when, step, "maintain", "--purge")

    assert_equal(db, ("public", "bag"), wd.location("bag"))
    change(db)
    assert "copying" not in wd.once()
    wd.run("maintain", "--purge")
    wd.assert_equal("t", "bag")


@pytest.mark.parametrize("running", [False, True], ids=["down", "running"])
def test_compaction_and_vacuum_by_another_engine_are_absorbed(db, wd, running):
    create_tables(db)
    if running:
        wd.start()
    make_small_files(wd, rounds=1)

    for table in ("t", "bag"):
        other_engine.compact(wd.location(table))
        other_engine.vacuum(wd.location(table))
    change(db)

    assert_equal_without_rebuild(wd)


@pytest.mark.parametrize("running", [False, True], ids=["down", "running"])
@pytest.mark.parametrize("edit", [other_engine.append, other_engine.delete, other_engine.restore])
@pytest.mark.long
def test_rows_changed_by_another_engine_fail_the_table_until_a_resync(db, wd, edit, running):
    create_tables(db)
    if running:
        wd.start()
    make_small_files(wd, rounds=1)

    edit(wd.location("t"))
    change(db)

    wd.once(code=3)
    assert wd.table("t")["state"] == "failed" and wd.table("t")["reason"]
    assert wd.table("bag")["state"] == "streaming"
    wd.run("resync", "public.t")
    wd.assert_equal("t", "bag")
    assert (wd.copies("t"), wd.copies("bag")) == (2, 1)


@pytest.mark.parametrize("lost", ["*.parquet", "deletion_vector_*", "folder"])
def test_table_whose_files_were_deleted_is_rebuilt(db, wd, lost):
    create_tables(db)
    make_small_files(wd, rounds=1)
    folder = wd.lake / "public/t"

    shutil.rmtree(wd.cache)
    if lost == "folder":
        shutil.rmtree(folder)
    for path in folder.glob(lost):
        path.unlink()
    change(db)

    wd.assert_equal("t", "bag")
    assert wd.copies("bag") == 1
