"""`mode = "history"`, `soft_delete` and `sync_columns`, and options that contradict a mode."""

import json
import shutil
from collections import Counter

import pytest

from harness import audit, modes
from harness.modes import IDENTITIES, create_identities, on_each, select
from harness.scenarios import BIG, create, create_bulky, delta_types
from harness.targets import (
    Timeline,
    assert_feeds_give_tables,
    assert_targets_equal,
    configure,
    configure_modes,
)

KEYED = ["keyed", "indexed", "keyed_full"]


@pytest.mark.long
def test_history_as_of_each_commit_is_the_source_then_under_each_identity(db, wd):
    create_identities(db, "v text, big text")
    db.sql(on_each(f"INSERT INTO {{t}} SELECT g, 'old', {BIG} || g FROM generate_series(1, 4) g"))
    for table in IDENTITIES:
        audit.watch(db, table)
        configure_modes(wd, table, "history", "soft_delete")
    wd.once()
    timeline = Timeline(wd)

    timeline.commit(
        on_each(f"""UPDATE {{t}} SET v = 'passing' WHERE id = 1; UPDATE {{t}} SET v = 'last' WHERE id = 1;
                    DELETE FROM {{t}} WHERE id = 2; UPDATE {{t}} SET id = 30 WHERE id = 3;
                    INSERT INTO {{t}} VALUES (5, 'passing', {BIG}); UPDATE {{t}} SET v = NULL WHERE id = 5""")
    )
    timeline.commit(on_each("UPDATE {t} SET v = 'same batch' WHERE id IN (1, 5, 30)"))
    timeline.commit(on_each("DELETE FROM {t} WHERE id = 5"))
    wd.once()
    shutil.rmtree(wd.cache)
    timeline.commit(on_each("INSERT INTO {t} VALUES (2, 'again'); UPDATE {t} SET v = 'lost' WHERE id = 4"))
    assert_targets_equal(wd)
    wd.run("verify")
    timeline.commit(on_each("UPDATE {t} SET v = 'before the end' WHERE id = 2"))
    timeline.commit(on_each("TRUNCATE {t}; INSERT INTO {t} VALUES (4, 'new')"))
    assert_targets_equal(wd)

    timeline.check()
    for table in KEYED:
        audit.assert_history(wd, table, f"{table}_history")
        audit.assert_tombstones(wd, table, f"{table}_soft_delete")
    assert not select(wd, "keyless_history", "id", "v = 'passing'")
    assert {wd.copies(entry["target"]) for entry in wd.config["tables"]} == {1}


@pytest.mark.long
def test_each_layout_has_the_same_versions_and_tombstones_and_a_feed_that_gives_them(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, part text, n int);
              INSERT INTO t SELECT g, (ARRAY['a/b', 'c d%', '', NULL])[1 + g % 4], 0
              FROM generate_series(1, 12) g""")
    audit.watch(db, "t")
    wd.config["defaults"] = {"change_feed": True}
    for kind, end in [("history", "_valid_to"), ("soft_delete", "_deleted_at")]:
        options = modes.RETAINING[kind]
        configure(wd, "t", f"{kind}_clustered", **options, cluster_by=[end, "id"])
        configure(wd, "t", f"{kind}_by_day", **options, partition_by=[f"day({end})"])
        configure(wd, "t", f"{kind}_rewritten", **options, deletion_vectors=False)
    plain = list(wd.config["tables"])
    configure_modes(wd, "t", "history", "soft_delete", "append", partition_by=["part"])
    wd.start()
    wd.sync()
    timeline = Timeline(wd)

    timeline.commit("UPDATE t SET part = 'e=f' WHERE id <= 4; DELETE FROM t WHERE id BETWEEN 4 AND 8")
    wd.sync()
    wd.run("maintain")
    timeline.commit("UPDATE t SET n = 1, part = '' WHERE id % 2 = 1; INSERT INTO t VALUES (6, NULL, 2)")
    assert_targets_equal(wd)

    timeline.check()
    assert_feeds_give_tables(wd)
    wd.run("verify")
    for row in modes.rows(wd, "history_by_day", "history"):
        assert row["_valid_to_day"] == (row["_valid_to"] and row["_valid_to"].date())
    assert not modes.has_deletion_vectors(wd, "history_rewritten")
    wd.config["tables"] = plain
    audit.assert_all_recorded(wd)


def test_transaction_far_above_the_memory_leaves_only_its_last_state(db, wd):
    create_bulky(db, "t", 1)
    db.sql(f"ALTER TABLE t ADD big text; UPDATE t SET big = {BIG} || id WHERE id <= 3")
    audit.watch(db, "t")
    configure_modes(wd, "t", "history", "soft_delete", change_feed=True)
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()
    timeline = Timeline(wd)

    timeline.commit("UPDATE t SET v = 'small, and just before' WHERE id IN (1, 10)")
    timeline.commit("""DELETE FROM t WHERE id % 4 = 3; INSERT INTO t VALUES (0, 'passing');
                       UPDATE t SET v = reverse(v); UPDATE t SET v = upper(v) || '.';
                       INSERT INTO t VALUES (7, 'again'); UPDATE t SET v = v || '!'""")
    timeline.commit("DELETE FROM t WHERE id IN (0, 2)")
    assert_targets_equal(wd)

    timeline.check()
    audit.assert_all_recorded(wd)
    assert_feeds_give_tables(wd)


def test_added_columns_name_the_commit_that_made_or_ended_a_row(db, wd):
    create(db, "t")
    configure(wd, "t", "plain")
    configure(wd, "t", "synced", sync_columns=True)
    configure(wd, "t", "both", sync_columns=True, soft_delete=True)
    configure(wd, "t", "appended", sync_columns=True, mode="append")
    configure(wd, "t", "history", mode="history")
    wd.once()
    [(copy_lsn, copied)] = select(wd, "history", "_lsn, _valid_from")

    first = modes.commit(db, "UPDATE t SET v = 'new' WHERE id = 1; INSERT INTO t VALUES (4, 'v4')")
    second = modes.commit(db, "DELETE FROM t WHERE id = 2; UPDATE t SET id = 40 WHERE id = 4")
    wd.once()

    def stamps(target, columns, where="true"):
        """With each `_lsn`, which comes first, replaced by its commit's number, and by 0 if earlier."""
        numbers = dict.fromkeys(first.lsns, 1) | dict.fromkeys(second.lsns, 2)
        rows = select(wd, target, f"_lsn, {columns}", where).elements()
        return Counter((0 if lsn < first.lsns.start else numbers[lsn], *rest) for lsn, *rest in rows)

    assert copy_lsn < first.lsns.start and copied < first.time
    assert stamps("history", "id, _valid_from, _valid_to") == Counter([
        (0, 1, copied, first.time), (0, 2, copied, second.time), (0, 3, copied, None),
        (1, 1, first.time, None), (1, 4, first.time, second.time), (2, 40, second.time, None),
    ])  # fmt: skip
    live = Counter([(1, 1, first.time), (2, 40, second.time)])
    assert stamps("synced", "id, _committed_at", "id <> 3") == live
    assert stamps("both", "id, _committed_at", "id <> 3 AND _deleted_at IS NULL") == live
    assert select(wd, "both", "id, v, _deleted_at", "_deleted_at IS NOT NULL") == Counter(
        [(2, "v2", second.time), (4, "v4", second.time)]
    )
    assert stamps("appended", "id") == Counter([(0, 1), (0, 2), (0, 3), (1, 4)])
    assert list(delta_types(wd, "history")) == ["id", "v", "_valid_from", "_valid_to", "_lsn"]
    assert list(delta_types(wd, "synced")) == ["id", "v", "_lsn", "_committed_at"]
    formats = {
        target: wd.location(target).open().metadata().configuration["waldelta.format"]
        for target in ("plain", "synced", "appended", "history")
    }
    assert formats == {"plain": "1", "synced": "2", "appended": "2", "history": "2"}
    assert json.loads(max(wd.lake.glob("_waldelta/*/checkpoint/*.json")).read_text())["format"] == 2


def test_keyless_table_gathers_tombstones_for_deletes_but_none_for_updates(db, wd):
    db.sql("""CREATE TABLE t (v text); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t VALUES ('twin'), ('twin'), ('twin')""")
    configure_modes(wd, "t", "soft_delete", "history")
    wd.once()
    timeline = Timeline(wd)
    one = "ctid = (SELECT ctid FROM t WHERE v = 'twin' LIMIT 1)"

    first = timeline.commit(f"DELETE FROM t WHERE {one}; UPDATE t SET v = 'changed' WHERE {one}")
    timeline.commit("INSERT INTO t VALUES ('twin')")
    wd.once()
    second = timeline.commit(f"DELETE FROM t WHERE {one}")
    assert_targets_equal(wd)

    assert select(wd, "t_soft_delete", "v, _deleted_at") == Counter(
        [("twin", first.time), ("twin", second.time), ("twin", None), ("changed", None)]
    )
    timeline.check()


def test_verify_finds_a_current_row_that_is_wrong_or_missing_in_each_mode(db, wd):
    create(db, "t")
    configure_modes(wd, "t")
    wd.once()
    db.sql("UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (4, 'v4')")
    wd.run("verify")

    for entry in wd.config["tables"]:
        wd.location(entry["target"]).open().update(predicate="id = 1", updates={"v": "'wrong'"})
        wd.location(entry["target"]).open().delete("id = 3")
    report = json.loads(wd.run("verify", "--json", code=4).stdout)

    found = {
        t["target"]: sorted((d["kind"], d["key"]["id"]) for d in t["differences"]) for t in report["tables"]
    }
    assert found.pop("public/t_append") == [("missing", "3")]
    assert list(found.values()) == [[("changed", "1"), ("missing", "3")]] * 3


DEDUPE = {"key": ["id"], "time": "at", "lookback": "1d"}
BAD_OPTIONS = [
    ({"mode": "history", "soft_delete": True}, "soft_delete"),
    ({"mode": "append", "dedupe": DEDUPE | {"key": ["absent"]}}, "absent"),
    ({"mode": "append", "dedupe": DEDUPE | {"time": "label"}}, "label"),
    ({"mode": "append", "partition_by": ["day(_committed_at)"]}, "_committed_at"),
    ({"mode": "changelog", "cluster_by": ["_valid_to"]}, "_valid_to"),
]


def test_options_that_contradict_the_mode_are_refused_unless_only_inherited(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, at timestamptz, label text); INSERT INTO t VALUES (1)")

    for options, named in BAD_OPTIONS:
        wd.config["tables"] = [{"name": "public.t"} | options]
        assert named in wd.once(code=2), options
    assert not [file for file in wd.lake.rglob("*") if file.is_file()]
    assert db.sql("SELECT pubname FROM pg_publication UNION SELECT slot_name FROM pg_replication_slots") == []

    wd.config |= {"tables": [], "defaults": {"soft_delete": True, "sync_columns": True}}
    configure_modes(wd, "t", "history", "append")
    wd.once()
    assert list(delta_types(wd, "t_history"))[3:] == ["_valid_from", "_valid_to", "_lsn"]
    assert list(delta_types(wd, "t_append"))[3:] == ["_lsn", "_committed_at"]
