"""A lake that an earlier release wrote opens whole, and goes on."""

import json

import pytest
from pyarrow import parquet

from harness import old_lakes
from harness.change_feed import assert_replay_gives_source
from harness.commit_log import CommitLog
from harness.modes import entries, select
from harness.old_lakes import checkpoint, move_to_this_source
from harness.targets import assert_targets_equal

CHANGES = """UPDATE orders SET region = 'us' WHERE id = 2; DELETE FROM orders WHERE id IN (1, 4);
             DELETE FROM bag WHERE ctid = (SELECT ctid FROM bag WHERE id = 1 LIMIT 1)"""


@pytest.fixture
def format_1(wd):
    old_lakes.load(wd, "format-1")


@pytest.fixture
def format_2(db, wd, new_waldelta):
    old_lakes.load(wd, "format-2")
    move_to_this_source(wd, new_waldelta(db))


def changes(wd, *args):
    rows = map(json.loads, wd.run("changes", "public.orders", *args).stdout.splitlines())
    return sorted((row["_commit_version"], row["_change_type"], row["id"]) for row in rows)


def test_status_changes_consumers_and_cuts_read_the_old_lake(wd, format_1):
    orders = wd.table("orders")
    assert (orders["state"], orders["version"], orders["rows"]) == ("streaming", 1, 5)
    assert orders["consumers"] == [{"name": "billing", "version": 0, "lag_versions": 1}]

    second = [(1, "delete", 3), (1, "insert", 6), (1, "update_postimage", 1), (1, "update_preimage", 1)]
    assert changes(wd, "--from", "0") == [(0, "insert", key) for key in range(1, 6)] + second
    assert changes(wd, "--consumer", "billing") == second

    cuts = [json.loads(file.read_text())["body"] for file in sorted(wd.lake.glob("_waldelta/*/cuts/*"))]
    assert [cut["versions"]["public/bag"] for cut in cuts] == [0, 1]
    for cut in cuts:
        assert (
            json.loads(wd.run("cut", "--json", "--at", cut["id"]["lsn"]).stdout)["tables"] == cut["versions"]
        )
    views = wd.run("catalog", "--dialect", "spark", "--at", cuts[0]["id"]["lsn"]).stdout
    assert views.count("VERSION AS OF 0") == 2


def test_old_lake_streams_on_with_no_rebuild_and_stays_in_its_format(db, wd, new_waldelta, format_1):
    move_to_this_source(wd, new_waldelta(db))

    db.sql(CHANGES)
    assert_targets_equal(wd)
    wd.run("maintain")
    wd.run("verify")

    assert_replay_gives_source(wd, "orders")
    assert json.loads(checkpoint(wd).read_text())["format"] == 1
    for table in ("orders", "bag"):
        assert wd.copies(table) == 1
        assert wd.location(table).open().metadata().configuration["waldelta.format"] == "1"


def test_old_lake_crosses_a_gap_and_its_mirror_becomes_a_history(db, wd, format_1):
    wd.once(code=3)
    wd.config["tables"][0]["mode"] = "history"
    wd.run("resync", "--all")
    wd.once()

    db.sql(CHANGES)
    assert_targets_equal(wd)

    assert set(select(wd, "orders", "id", "_valid_to IS NOT NULL")) == {(1,), (2,), (4,)}
    assert wd.location("orders").open().metadata().configuration["waldelta.format"] == "2"


def contents(wd):
    """Each target's rows, with all their columns."""
    targets = [entry["target"] for entry in wd.config["tables"]]
    return {target: sorted(map(repr, wd.location(target).read().to_pylist())) for target in targets}


def test_every_mode_of_format_2_streams_on_with_no_rebuild(db, wd, format_2):
    db.sql("""UPDATE orders SET region = 'eu' WHERE id = 2; DELETE FROM orders WHERE id = 1;
              INSERT INTO orders VALUES (6, 'us', 1, NULL, '2024-01-06 00:00Z');
              INSERT INTO plain VALUES (2, now())""")
    wd.once()
    wd.run("verify")

    assert select(wd, "orders", "id, region").keys() == {(2, "eu"), (4, "us"), (5, "eu"), (6, "us")}
    assert select(wd, "orders_soft_delete", "id", "_deleted_at IS NOT NULL").keys() == {(1,), (3,)}
    assert sorted(select(wd, "orders_append", "id").elements()) == [(n,) for n in range(1, 7)]
    assert select(wd, "orders_history", "id", "_valid_to IS NOT NULL") == {(1,): 1, (2,): 2, (3,): 1}
    assert entries(wd, "orders_changelog", "id")[4:] == [
        ("update", 2), ("delete", 3), ("insert", 5), ("update", 2), ("delete", 1), ("insert", 6),
    ]  # fmt: skip
    assert {wd.copies(entry["target"]) for entry in wd.config["tables"]} == {1}
    assert json.loads(checkpoint(wd).read_text())["format"] == 2


def test_an_old_mirror_is_migrated_without_a_copy(db, wd, format_2):
    db.sql("ALTER TABLE pages RENAME v TO w; ALTER TABLE pages ADD n int DEFAULT 7")
    db.sql("UPDATE pages SET n = 8 WHERE id = 1")

    wd.assert_equal("pages")

    assert wd.copies("pages") == 1


def test_maintain_rewrites_the_files_that_readers_misread_and_no_others(wd, format_2):
    before, sound = contents(wd), wd.location("plain").open().file_uris()

    wd.run("maintain")

    assert contents(wd) == before
    assert wd.location("plain").open().file_uris() == sound
    for target in before:
        table = wd.location(target).open()
        assert table.metadata().configuration["delta.logRetentionDuration"] == "interval 18250 days"
        assert not any(
            action["dataChange"]
            for commit in CommitLog(wd.location(target).uri).commits(after=1)
            for action in commit.actions("add") + commit.actions("remove")
        )
    for target in ("pages", "orders", "orders_history", "orders_soft_delete", "orders_append"):
        for footer in map(parquet.read_metadata, wd.location(target).open().file_uris()):
            assert footer.metadata[b"org.apache.spark.version"] == b"3.0.0", target
            assert not footer.row_group(0).column(0).has_column_index, target

    assert "rewriting" not in wd.run("maintain").stderr
    wd.run("verify")
