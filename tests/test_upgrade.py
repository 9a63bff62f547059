"""A lake that an earlier release wrote opens whole, and goes on."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from harness.change_feed import assert_replay_gives_source
from harness.faults import lsn, wal_end
from harness.modes import select
from harness.targets import assert_targets_equal, configure

FIXTURE = Path(__file__).parent / "fixtures/format-1"
CHANGES = """UPDATE orders SET region = 'us' WHERE id = 2; DELETE FROM orders WHERE id IN (1, 4);
             DELETE FROM bag WHERE ctid = (SELECT ctid FROM bag WHERE id = 1 LIMIT 1)"""


@pytest.fixture(autouse=True)
def old_lake(db, wd):
    """The fixture's lake and configuration, and a source with the same rows."""
    for script in ("before.sql", "after.sql"):
        db.sql((FIXTURE / script).read_text())
    shutil.copytree(FIXTURE / "lake", wd.lake)
    wd.config["lake"]["retention"] = "36500d"
    configure(wd, "orders", change_feed=True, partition_by=["region"])
    configure(wd, "bag")


def checkpoint(wd):
    return max(wd.lake.glob("_waldelta/waldelta/checkpoint/*.json"))


def move_to_this_source(wd, scratch):
    """Gives the old checkpoint the identifiers and positions of this server, and leaves the rest of it.

    They come from a pipeline into a `scratch` lake, whose slot and publications the old one takes over.
    """
    old = json.loads(checkpoint(wd).read_text())["body"]
    while wal_end(wd.db) < lsn(old["lsn"]):
        wd.db.sql("SELECT pg_logical_emit_message(true, 'padding', ''), pg_switch_wal()")
    scratch.config["tables"] = wd.config["tables"]
    scratch.once()
    new = json.loads(checkpoint(scratch).read_text())["body"]

    def take(into, source, *keys):
        into.update({key: source[key] for key in keys})

    take(old["source"], new["source"], "identity")
    take(old, new, "lsn", "last_transaction", "cut", "copied_at")
    for target, entry in old["targets"].items():
        was, now = entry["status"]["streaming"], new["targets"][target]["status"]["streaming"]
        take(was, now, "position")
        take(was["definition"], now["definition"], "oid", "key_constraint", "storage", "membership")
        for columns in zip(was["definition"]["columns"], now["definition"]["columns"], strict=True):
            take(*columns, "xmin")
    body = json.dumps(old)
    checkpoint(wd).write_text(f'{{"format": 1, "crc32": {zlib.crc32(body.encode())}, "body": {body}}}')
    for name, comment in wd.db.sql("SELECT pubname, obj_description(oid) FROM pg_publication"):
        wd.db.sql(f"COMMENT ON PUBLICATION {name} IS '{comment.replace(new['pipeline'], old['pipeline'])}'")


def changes(wd, *args):
    rows = map(json.loads, wd.run("changes", "public.orders", *args).stdout.splitlines())
    return sorted((row["_commit_version"], row["_change_type"], row["id"]) for row in rows)


def test_status_changes_consumers_and_cuts_read_the_old_lake(wd):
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


def test_old_lake_streams_on_with_no_rebuild_and_stays_in_its_format(db, wd, new_waldelta):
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


def test_old_lake_crosses_a_gap_and_its_mirror_becomes_a_history(db, wd):
    wd.once(code=3)
    wd.config["tables"][0]["mode"] = "history"
    wd.run("resync", "--all")
    wd.once()

    db.sql(CHANGES)
    assert_targets_equal(wd)

    assert set(select(wd, "orders", "id", "_valid_to IS NOT NULL")) == {(1,), (2,), (4,)}
    assert wd.location("orders").open().metadata().configuration["waldelta.format"] == "2"
