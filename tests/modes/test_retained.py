"""Rebuilds, holds and gaps of the targets that keep what the source no longer has."""

import shutil
from collections import Counter

import pytest

from harness import audit
from harness.faults import kill_at, lsn, slot_position, wait_until_slots_are_free, wal_end, write_elsewhere
from harness.modes import RETAINING, entries, rows_of, select
from harness.oracle import Rescued
from harness.privacy import KEY, SECRET, assert_hidden
from harness.proxies import after, before, commits
from harness.scenarios import column, create, create_bulky, delta_types, wait_for_copy
from harness.system import eventually
from harness.targets import (
    Timeline,
    assert_feeds_give_tables,
    assert_targets_equal,
    configure,
    configure_modes,
    expected_rows,
    set_mask_key,
    status,
)

pytest_plugins = ["harness.store_fixtures"]

TARGETS = [f"t_{kind}" for kind in RETAINING]


def change(db, n):
    """Leaves, in three transactions, a row and a version that no later copy can find. `n` counts from 1."""
    db.sql(f"INSERT INTO t (id, v) VALUES (-{n}, 'passing'); UPDATE t SET v = 'passing {n}' WHERE id = 1")
    db.sql(f"DELETE FROM t WHERE id = -{n}")
    db.sql(f"UPDATE t SET v = 'lasting {n}' WHERE id = 1")


def assert_nothing_lost(wd):
    assert_targets_equal(wd)
    audit.assert_all_recorded(wd)
    assert not [entry for entry in status(wd).values() if entry.get("gaps") or entry.get("holds_wal_from")]


@pytest.mark.long
def test_rebuild_by_request_or_for_options_keeps_what_the_source_has_pruned(db, wd):
    create(db, "t")
    audit.watch(db, "t")
    targets = configure_modes(wd, "t", change_feed=True)
    wd.once()
    timeline = Timeline(wd)
    timeline.commit("DELETE FROM t WHERE id = 2")
    wd.once()

    timeline.commit("INSERT INTO t VALUES (4, 'passing'); UPDATE t SET v = 'passing' WHERE id = 1")
    wd.run("resync", "--all")
    timeline.commit("DELETE FROM t WHERE id = 4; UPDATE t SET v = 'lasting' WHERE id = 1")
    assert_nothing_lost(wd)
    assert_feeds_give_tables(wd)
    rebuilt = entries(wd, "t_changelog", "_seq", "id")[-3:]
    assert rebuilt[0] == ("truncate", 0, None) and {(op, key) for op, _, key in rebuilt[1:]} == {
        ("copy", 1),
        ("copy", 3),
    }

    timeline.commit("DELETE FROM t WHERE id = 3")
    for entry in targets:
        entry["partition_by"] = ["id"]
    assert_nothing_lost(wd)
    timeline.check()
    wd.run("verify")
    for target in TARGETS:
        assert wd.location(target).open().metadata().partition_columns == ["id"]
    for target in TARGETS[1:]:
        wd.run("resync", f"public/{target}", "--range", "id=1..2", code=2)


def test_rebuild_closes_and_opens_only_the_rows_that_differ(db, wd):
    create(db, "t")
    db.sql(
        "CREATE TABLE bag AS SELECT t.* FROM t, generate_series(1, 2); ALTER TABLE bag REPLICA IDENTITY FULL"
    )
    for table in ("t", "bag"):
        configure_modes(wd, table, "history", "soft_delete")
    wd.once()
    started = db.value("SELECT clock_timestamp()")

    for table in ("t", "bag"):
        db.sql(f"ALTER TABLE {table} ALTER v TYPE text USING replace(v, 'v2', 'rewritten')")
    assert_targets_equal(wd)

    for table, copies in [("t", 1), ("bag", 2)]:
        [(time,)] = select(wd, f"{table}_history", "_valid_from", "v = 'rewritten'")
        assert started < time < db.value("SELECT clock_timestamp()")
        versions = [("v1", None), ("v2", time), ("rewritten", None), ("v3", None)]
        assert select(wd, f"{table}_history", "v, _valid_to") == Counter(versions * copies)
    assert not select(wd, "t_soft_delete", "id", "_deleted_at IS NOT NULL")


@pytest.mark.parametrize("service", ["running", "down"])
@pytest.mark.long
def test_old_rows_take_the_new_shape_and_changes_around_ddl_are_all_recorded(db, wd, service):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text, n text, gone text, a text, b text);
              INSERT INTO t VALUES (1, 'v1', '1', 'g1', 'a1', 'b1'), (2, 'v2', 'two', 'g2', 'a2', 'b2')""")
    configure_modes(wd, "t")
    wd.once()
    if service == "running":
        wd.start()

    for transaction in [
        "INSERT INTO t VALUES (3, 'v3', '3', 'g3', 'a3', 'b3')",
        "DELETE FROM t WHERE id > 1; ALTER TABLE t RENAME v TO w",
        "INSERT INTO t VALUES (4, 'v4', 'four', 'g4', 'a4', 'b4')",
        "DELETE FROM t WHERE id > 1",
        """ALTER TABLE t ALTER n TYPE int USING n::int, DROP gone;
           INSERT INTO t VALUES (5, 'v5', 5, 'a5', 'b5')""",
        "DELETE FROM t WHERE id > 1; ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO a",
        "INSERT INTO t VALUES (6, 'v6', 6, 'b6')",
    ]:
        db.sql(transaction)
    wd.sync()

    wanted = {
        2: ("v2", Rescued("two"), "g2", "a2", "b2"),
        3: ("v3", 3, "g3", "a3", "b3"),
        4: ("v4", Rescued("four"), "g4", "a4", "b4"),
        5: ("v5", 5, None, "a5", "b5"),
        6: ("v6", 6, None, None, "b6"),
    }
    for target in TARGETS:
        found = {key: rows_of(wd, target, key, "w", "n", "gone", "a_dropped", "a") for key in wanted}
        assert found == {key: {row} for key, row in wanted.items()}, target
        assert delta_types(wd, target)["n"] == "integer" and not {"v", "b"} & set(delta_types(wd, target))
    assert column(wd, "t_append") == [1, 2, 3, 4, 5, 6]
    assert [entry for entry in entries(wd, "t_changelog", "id") if entry[0] in ("insert", "delete")] == [
        ("insert", 3), ("delete", 2), ("delete", 3), ("insert", 4), ("delete", 4),
        ("insert", 5), ("delete", 5), ("insert", 6),
    ]  # fmt: skip
    wd.run("verify")

    db.sql("ALTER TABLE t ADD gone text; INSERT INTO t (id, gone) VALUES (7, 'g7')")
    wd.sync()
    for target in TARGETS:
        earlier = "gone" if target == "t_append" else "gone_dropped"
        assert rows_of(wd, target, 2, earlier) | rows_of(wd, target, 7, "gone") == {("g2",), ("g7",)}, target
    wd.run("verify")


def test_column_that_came_and_went_unseen_is_rescued_unless_the_target_hides_columns(db, wd):
    create(db, "t")
    configure_modes(wd, "t")
    configure(wd, "t", "hiding", mode="changelog", columns=["id", "v"])
    wd.once()

    db.sql("ALTER TABLE t ADD brief text; INSERT INTO t VALUES (4, 'v4', 'unseen')")
    db.sql("DELETE FROM t WHERE id = 4; ALTER TABLE t DROP brief")
    wd.once()

    for target in TARGETS:
        assert rows_of(wd, target, 4, "v", "(brief)") == {("v4", Rescued("unseen"))}, target
    assert rows_of(wd, "hiding", 4, "v", "(brief)") == {("v4", None)}


def test_newly_hidden_columns_are_hidden_in_old_rows_and_no_file_keeps_their_text(db, wd):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, email text, phone text, note text, amount numeric(4,1),
                               at timestamptz, tags text[]);
               INSERT INTO t SELECT g, '{SECRET}', '{SECRET}', '{SECRET}', 'NaN', 'infinity',
                                    '{{{{{SECRET}}}}}' FROM generate_series(1, 2) g;
               INSERT INTO t VALUES (3, '', NULL, NULL, 1.5, '2024-01-02 03:04:05.5Z', '{{"a b",NULL}}')""")
    audit.watch(db, "t")
    set_mask_key(wd, KEY)
    targets = configure_modes(wd, "t")
    wd.once()
    db.sql("DELETE FROM t WHERE id > 1")
    wd.once()

    db.sql(f"INSERT INTO t (id, email, phone, note) VALUES (4, '{SECRET}', '{SECRET}', '{SECRET}')")
    db.sql("DELETE FROM t WHERE id = 4")
    masks = dict.fromkeys(["email", "amount", "at", "tags"], "hash") | {"phone": "null"}
    for entry in targets:
        entry |= {"mask": masks, "exclude_columns": ["note"]}
    log = wd.once()

    assert_targets_equal(wd)
    names, inserted = expected_rows(wd, targets[0])
    for target in TARGETS:
        assert set().union(*(rows_of(wd, target, key, *names) for key in range(1, 5))) == set(inserted), (
            target
        )
        assert "note" not in delta_types(wd, target)
    wd.run("maintain", "--purge")
    assert_hidden(wd, log)


def test_hidden_column_that_is_renamed_or_dropped_in_the_backlog_leaks_nowhere(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, email text, note text[])")
    set_mask_key(wd, KEY)
    targets = configure_modes(wd, "t", mask={"email": "hash"}, exclude_columns=["note"])
    wd.once()

    db.sql(f"INSERT INTO t VALUES (1, '{SECRET}', '{{{{{SECRET}}}}}')")
    db.sql("ALTER TABLE t RENAME email TO mail; ALTER TABLE t RENAME note TO remark")
    db.sql(f"INSERT INTO t VALUES (2, '{SECRET}', '{{{SECRET}}}')")
    db.sql("DELETE FROM t; ALTER TABLE t DROP remark")
    logs = [wd.once(code=3)]
    assert_hidden(wd, *logs)
    for entry in targets:
        entry |= {"mask": {"mail": "hash"}, "exclude_columns": []}
    logs.append(wd.once())

    assert_hidden(wd, *logs)
    for target in TARGETS:
        [(digest,)] = rows_of(wd, target, 1, "mail")
        assert len(digest) == 64 and rows_of(wd, target, 2, "mail") == {(digest,)}, target


@pytest.mark.long
def test_rebuild_holds_the_slot_and_loses_nothing_when_killed_with_its_spool(db, wd):
    create_bulky(db, "t", 1)
    create(db, "other")
    audit.watch(db, "t")
    configure_modes(wd, "t")
    configure(wd, "other")
    wd.once()
    wd.config["copy"] = {"max_rate": "64KiB/s"}
    service = wd.start()

    change(db, 1)
    wd.run("resync", "public.t")
    wait_for_copy(db)
    committed = wal_end(db)
    change(db, 2)
    db.sql("DELETE FROM other WHERE id = 1")
    eventually("the other table streams on", lambda: column(wd, "other") == [2, 3])
    holds = [lsn(status(wd)[target]["holds_wal_from"]) for target in TARGETS]
    assert slot_position(db) <= min(holds) and max(holds) <= committed
    service.kill()
    shutil.rmtree(wd.cache, ignore_errors=True)
    change(db, 3)
    wd.config["copy"] = {"max_rate": "2MiB/s"}
    wd.start()
    change(db, 4)

    assert_nothing_lost(wd)
    eventually("the slot moves on", lambda: slot_position(db) > committed)
    assert wd.copies("other") == 1


@pytest.mark.long
def test_kills_around_batches_and_the_landing_of_rebuilds_neither_lose_nor_repeat(db, wd, proxy):
    create(db, "t")
    audit.watch(db, "t")
    configure_modes(wd, "t", change_feed=True)
    wd.once()
    numbers = iter(range(1, 99))

    for target in ("t_append", "t_history"):
        change(db, next(numbers))
        kill_at(wd, proxy, after, commits(target, "batch"), "run", "--once")
    for when, target in [(before, "t_history"), (after, "t_changelog")]:
        change(db, next(numbers))
        wd.run("resync", "public.t")
        kill_at(wd, proxy, when, commits(target, "copy"), "run", "--once")
    change(db, next(numbers))

    assert_nothing_lost(wd)
    assert_feeds_give_tables(wd)


@pytest.mark.parametrize("end", ["DROP TABLE t", "ALTER TABLE t DROP CONSTRAINT t_pkey"])
def test_backlog_is_recorded_before_a_table_is_given_up(db, wd, end):
    create(db, "t", rows=1)
    wd.config["defaults"] = {"mode": "changelog"}
    wd.once()

    db.sql("INSERT INTO t VALUES (2, 'last'); DELETE FROM t WHERE id = 1")
    db.sql(end)
    wd.once()

    assert entries(wd, "t", "id") == [("copy", 1), ("insert", 2), ("delete", 1)]
    assert wd.table("t")["state"] == "skipped"


def test_lost_slot_is_recorded_as_a_gap_and_the_past_stays(db, wd):
    create(db, "t")
    configure_modes(wd, "t")
    configure(wd, "t", "mirror")
    wd.once()
    db.sql("DELETE FROM t WHERE id = 3")
    wd.once()
    wait_until_slots_are_free(db)

    db.sql("SELECT pg_drop_replication_slot('waldelta')")
    db.sql("DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (4, 'v4')")
    unseen = wal_end(db)
    wd.once(code=3)
    wd.run("resync", "--all")
    wd.once()
    db.sql("INSERT INTO t VALUES (5, 'v5')")
    wd.run("verify")

    assert column(wd, "t_append") == column(wd, "t_history") == column(wd, "t_soft_delete") == [1, 2, 3, 4, 5]
    assert [op for (op,) in entries(wd, "t_changelog")][3:] == [
        "delete",
        "truncate",
        "copy",
        "copy",
        "insert",
    ]
    found = status(wd)
    assert not found["mirror"].get("gaps")
    for target in TARGETS:
        [gap] = found[target]["gaps"]
        assert lsn(gap["until"]) >= unseen and gap["time"] and gap["reason"]


def test_paused_targets_stay_as_they_are_and_those_that_retain_resume_without_a_copy(db, wd):
    create(db, "t", "other")
    audit.watch(db, "t")
    targets = [*configure_modes(wd, "t"), configure(wd, "t", "mirror")]
    configure(wd, "other")
    wd.once()
    versions = [wd.location(entry["target"]).open().version() for entry in targets]

    for entry in targets:
        entry["paused"] = True
    committed = wal_end(db)
    service = wd.start()
    change(db, 1)
    db.sql("DELETE FROM other WHERE id = 1")
    wd.assert_equal("other")
    service.kill()
    change(db, 2)
    wd.once()

    assert [wd.location(entry["target"]).open().version() for entry in targets] == versions
    for target, entry in status(wd).items():
        if target != "other":
            assert (entry["state"], "paused" in entry["reason"]) == ("skipped", True)
            assert ("holds_wal_from" in entry) == (target != "mirror")
    assert slot_position(db) <= committed
    for entry in targets:
        entry["paused"] = False
    assert_nothing_lost(wd)
    assert [wd.copies(entry["target"]) for entry in targets] == [1, 1, 1, 1, 2]
    assert wd.copies("other") == 1


def test_paused_target_lets_go_past_max_retained_wal_and_records_the_gap(db, wd):
    create(db, "t")
    entry = configure(wd, "t", mode="history")
    wd.config["source"]["max_retained_wal"] = "4MiB"
    wd.once()

    entry["paused"] = True
    service = wd.start()
    db.sql("DELETE FROM t WHERE id = 2")
    committed = wal_end(db)
    write_elsewhere(db, 8_000_000)
    eventually("the slot moves on", lambda: slot_position(db) > committed)
    service.stop()
    assert len(wd.table("t")["gaps"]) == 1
    entry["paused"] = False
    assert_targets_equal(wd)

    assert column(wd, "t") == [1, 2, 3] and len(wd.table("t")["gaps"]) == 2


@pytest.mark.long
@pytest.mark.parametrize("name", ["public/t_history", "public.t", "--all"])
def test_discarding_history_empties_the_named_targets_though_their_modes_stay(db, wd, name):
    create(db, "t")
    configure_modes(wd, "t")
    wd.once()
    change(db, 1)
    wd.once()

    wd.run("resync", name, "--discard-history")
    wd.once()
    discarded = [target for target in TARGETS if column(wd, target) == [1, 2, 3]]
    assert discarded == (["t_history"] if name == "public/t_history" else TARGETS)


@pytest.mark.long
def test_change_of_mode_that_would_discard_history_needs_confirmation(db, wd):
    create(db, "t")
    audit.watch(db, "t")
    original = [dict(entry) for entry in configure_modes(wd, "t")]
    others = [{"mode": "mirror"}, {"mode": "history"}, {"mode": "changelog"}, {"soft_delete": False}]
    changed = [entry | other for entry, other in zip(original, others, strict=True)]
    wd.once()
    versions = [wd.location(target).open().version() for target in TARGETS]

    change(db, 1)
    wd.config["tables"] = changed
    wd.once(code=3)
    assert all("--discard-history" in entry["reason"] for entry in status(wd).values())
    assert [wd.location(target).open().version() for target in TARGETS] == versions
    change(db, 2)
    wd.config["tables"] = original
    assert_nothing_lost(wd)
    assert {wd.copies(target) for target in TARGETS} == {1}

    wd.config["tables"] = changed
    wd.run("resync", "public.t", code=None)
    wd.once(code=3)
    wd.run("resync", "public.t", "--discard-history")
    assert_targets_equal(wd)
    assert [column(wd, target) for target in TARGETS] == [[1, 2, 3]] * 4

    changed[0]["mode"] = "history"
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")
    assert_targets_equal(wd)
    assert column(wd, "t_append") == [1, 2, 3]
