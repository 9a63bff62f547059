"""Retained rows, when types, keys, masks and columns change."""

import json
from collections import Counter
from decimal import Decimal

import pytest

from harness.faults import wait_until_slots_are_free
from harness.modes import entries, rows, select
from harness.privacy import KEY, SECRET, assert_hidden
from harness.scenarios import BIG, column
from harness.targets import (
    assert_targets_equal,
    configure,
    replicate,
    replicate_in_modes,
    set_mask_key,
    status,
)


def test_backlog_of_a_number_that_became_money_is_not_taken_for_cents(db, wd):
    table = "CREATE TABLE t (id int PRIMARY KEY, price int); INSERT INTO t VALUES (1, 12)"
    replicate(wd, table, mode="append")

    db.sql("INSERT INTO t VALUES (2, 12)")
    db.sql("ALTER TABLE t ALTER price TYPE money")
    wd.once()

    assert column(wd, "t", "price") == [Decimal(12), None]
    assert select(wd, "t", "_rescued", "id = 2") == Counter([('{"(price)":"12"}',)])


def test_value_that_cannot_be_cast_to_a_time_is_null_and_not_the_year_9999(db, wd):
    table = "CREATE TABLE t (id int PRIMARY KEY, at bigint); INSERT INTO t VALUES (1, 1700000000)"
    replicate(wd, table, mode="append")

    db.sql("ALTER TABLE t ALTER at TYPE timestamptz USING to_timestamp(at)")
    wd.once()

    assert column(wd, "t", "at") == [None]


def test_newly_hashed_old_rows_have_the_hash_that_new_ones_get_or_erase_refuses(db, wd):
    scale = -2 if db.cluster.version >= 15 else 0
    set_mask_key(wd, KEY)
    types = {"a": "double", "b": "decimal(10,4)", "c": "decimal(12,2)", "d": "timestamp"}
    table = f"""CREATE TABLE t (id int PRIMARY KEY, m money, n numeric, a numeric(6,2), b numeric(6,2), c int,
                                d timestamp, e box[], f numeric(4,{scale}), g float4, h money[]);
                INSERT INTO t VALUES (1, 1234.5, 1.5, 1.5, 1.5, 7, '2024-01-02',
                                      '{{(1,1),(0,0);(2,2),(0,0)}}', 1200, 1e7, '{{1}}')"""
    entry = replicate(wd, table, mode="append", types=types)

    names = list("mnabcdefgh")
    del entry["types"]
    entry["mask"] = dict.fromkeys(names, "hash")
    wd.once()
    db.sql(f"INSERT INTO t SELECT 2, {', '.join(names)} FROM t")
    wd.once()

    old, new = rows(wd, "t", "append")
    differing = [name for name in names if old[name] != new[name]]
    assert differing == list("mabcdeh")
    for name, value in zip("mabcd", ("1", "1", "1", "1", "2020-01-01"), strict=True):
        assert "another column" in wd.run("maintain", "--erase", f"{name}={value}", code=2).stderr


NEW_KEYS = {
    "added": "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD uid uuid PRIMARY KEY DEFAULT gen_random_uuid()",
    "replaced": """ALTER TABLE t ADD uid uuid NOT NULL DEFAULT gen_random_uuid(); ALTER TABLE t DROP id;
                   ALTER TABLE t RENAME uid TO id; ALTER TABLE t ADD PRIMARY KEY (id)""",
    "retyped": "ALTER TABLE t ALTER id TYPE uuid USING md5(id::text)::uuid",
}


@pytest.mark.parametrize("change", ["mask key", *NEW_KEYS])
@pytest.mark.long
def test_append_is_not_doubled_when_its_key_has_changed(db, wd, change):
    set_mask_key(wd, KEY)
    table = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')"
    replicate(wd, table, mode="append", mask={"id": "hash"})

    if change == "mask key":
        set_mask_key(wd, f"another {KEY}")
    else:
        db.sql(NEW_KEYS[change])
    wd.once()

    wd.run("verify", "--repair", code=None)

    assert select(wd, "t", "v") == Counter([("a",), ("b",)])


def test_passing_column_is_not_taken_for_a_later_one_of_its_name(db, wd):
    replicate(wd, "CREATE TABLE t (id int PRIMARY KEY)", mode="history")

    db.sql("ALTER TABLE t ADD x text; INSERT INTO t VALUES (1, 'passing'); ALTER TABLE t DROP x")
    wd.once()
    db.sql("ALTER TABLE t ADD x text")
    wd.once()

    (row,) = wd.location("t").read().to_pylist()
    assert (row["id"], row["x"], row["_valid_to"]) == (1, None, None)
    assert json.loads(row["_rescued"]) == {"(x)": "passing"}
    wd.run("verify")


def test_rescued_value_of_a_passing_column_outlives_a_later_one_of_its_name(db, wd):
    replicate(wd, "CREATE TABLE t (id int PRIMARY KEY, v text)", mode="append")

    db.sql("ALTER TABLE t ADD x text; INSERT INTO t VALUES (1, 'v', 'passing'); ALTER TABLE t DROP x")
    wd.once()
    db.sql("ALTER TABLE t ADD x text; ALTER TABLE t RENAME v TO w")
    wd.once()

    assert "passing" in str(rows(wd, "t", "append"))


@pytest.mark.parametrize("gone", ["dropped", "passing"])
def test_new_list_of_columns_leaves_out_those_that_the_source_no_longer_has(db, wd, gone):
    entry = replicate(wd, "CREATE TABLE t (id int PRIMARY KEY, v text)", mode="append")

    db.sql(f"ALTER TABLE t ADD ssn text; INSERT INTO t VALUES (1, 'v', '{SECRET}')")
    if gone == "dropped":
        wd.once()
    db.sql("ALTER TABLE t DROP ssn")
    wd.once()

    entry["columns"] = ["id"]
    wd.once()
    wd.run("maintain", "--purge")

    assert_hidden(wd)


def test_filter_on_an_unchanged_big_value_loses_no_entry(db, wd):
    table = f"CREATE TABLE t (id int PRIMARY KEY, n int, big text); INSERT INTO t VALUES (1, 0, {BIG})"
    replicate(wd, table, mode="changelog", filter="big <> ''")

    for n in (1, 2, 3):
        db.sql(f"UPDATE t SET n = {n}")
    wd.once()

    log = entries(wd, "t", "n")
    assert [n for op, n in log if op == "update"] == [1, 2, 3] or status(wd)["t"].get("gaps"), log


def test_feed_does_not_write_again_what_a_renamed_column_now_hides(db, wd):
    set_mask_key(wd, KEY)
    table = f"CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, '{SECRET}')"
    entry = replicate(wd, table, mode="history", change_feed=True)

    db.sql("ALTER TABLE t RENAME email TO old_email; ALTER TABLE t ADD email text")
    entry["mask"] = {"old_email": "hash"}
    wd.once()
    wd.run("maintain", "--purge")

    assert_hidden(wd)


def test_dedupe_by_another_time_column_starts_its_own_window(db, wd):
    table = """CREATE TABLE t (k int, loaded timestamptz, happened timestamptz);
               INSERT INTO t VALUES (1, now(), '2020-01-01')"""
    entry = replicate(wd, table, mode="append", dedupe={"key": ["k"], "time": "loaded", "lookback": "1d"})

    entry["dedupe"]["time"] = "happened"
    wd.once()
    db.sql("INSERT INTO t SELECT 2, now(), '2020-01-02' FROM generate_series(1, 2)")
    wd.once()

    assert select(wd, "t", "k") == Counter([(1,), (2,)])


def test_keyless_history_ends_the_right_row_before_a_column_is_dropped(db, wd):
    table = """CREATE TABLE t (id int, x text); ALTER TABLE t REPLICA IDENTITY FULL;
               INSERT INTO t VALUES (1, 'a'), (1, 'b'), (2, 'a'), (2, 'b')"""
    replicate(wd, table, mode="history")

    db.sql("DELETE FROM t WHERE (id, x) IN ((1, 'a'), (2, 'b'))")
    db.sql("ALTER TABLE t DROP x")
    wd.once()

    assert select(wd, "t", "id, x", "_valid_to IS NOT NULL") == Counter([(1, "a"), (2, "b")])


def test_keyless_backlog_after_a_column_with_a_default_ends_its_rows(db, wd):
    table = """CREATE TABLE t (id int, n int); ALTER TABLE t REPLICA IDENTITY FULL;
               INSERT INTO t VALUES (1, 0), (2, 0)"""
    replicate_in_modes(wd, table, "soft_delete")

    db.sql("ALTER TABLE t ADD x int DEFAULT 5")
    wd.once()

    assert select(wd, "t_soft_delete", "id", "_deleted_at IS NOT NULL") == Counter()


def test_changelog_backlog_never_fills_a_big_value_from_another_row(db, wd):
    table = f"""CREATE TABLE t (id int PRIMARY KEY, n int, big text);
                INSERT INTO t SELECT g, 0, g || {BIG} FROM generate_series(1, 3) g"""
    replicate(wd, table, mode="changelog")

    db.sql("UPDATE t SET n = 1 WHERE id = 1; UPDATE t SET n = 1 WHERE id = 2")
    db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD uid uuid PRIMARY KEY DEFAULT gen_random_uuid()")
    wd.once()

    assert not select(wd, "t", "_op, id, left(big, 1) AS first", "left(big, 1) <> CAST(id AS varchar)")


@pytest.mark.parametrize("kind", ["history", "soft_delete"])
def test_backlog_from_before_the_key_was_narrowed_touches_no_other_row(db, wd, kind):
    table = f"""CREATE TABLE t (a int, b int, n int, big text, PRIMARY KEY (a, b));
                INSERT INTO t SELECT 1, g, 0, g || {BIG} FROM generate_series(1, 3) g"""
    replicate(wd, table, **({"mode": kind} if kind == "history" else {kind: True}))

    db.sql("UPDATE t SET n = 1 WHERE b = 2")
    db.sql("DELETE FROM t WHERE b < 3")
    db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a)")

    assert_targets_equal(wd)
    assert not select(wd, "t", "b, left(big, 1) AS first", "left(big, 1) <> CAST(b AS varchar)")


def test_backlog_of_a_dropped_money_column_is_rescued(db, wd):
    table = "CREATE TABLE t (id int PRIMARY KEY, price money); INSERT INTO t VALUES (1, 12)"
    replicate(wd, table, mode="append")

    db.sql("INSERT INTO t VALUES (2, 12); ALTER TABLE t DROP price, ALTER id TYPE bigint")
    wd.once()

    assert column(wd, "t", "price") == [Decimal(12), None]
    assert select(wd, "t", "_rescued", "id = 2") == Counter([('{"price":"$12.00"}',)])


def test_dedupe_takes_an_empty_partition_value_for_a_key(db, wd):
    dedupe = {"key": ["tenant", "k"], "time": "at", "lookback": "1d"}
    table = "CREATE TABLE t (tenant text, k int, at date)"
    replicate(wd, table, mode="append", dedupe=dedupe, partition_by=["tenant"])

    db.sql("INSERT INTO t SELECT '', 1, '2024-01-01' FROM generate_series(1, 2)")
    wd.once()

    assert select(wd, "t", "k") == Counter([(1,)])


def test_append_whose_key_was_widened_still_gets_its_missing_rows(db, wd):
    table = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)"
    entry = replicate(wd, table, mode="append", filter="id > 1")

    db.sql("ALTER TABLE t ALTER id TYPE bigint")
    wd.once()
    del entry["filter"]
    wd.once()

    assert (column(wd, "t"), wd.table("t").get("gaps")) == ([1, 2], None)


@pytest.mark.parametrize("time", ["at", "received"])
def test_resync_after_a_new_column_doubles_no_row_that_dedupe_cannot_judge(db, wd, time):
    table = """CREATE TABLE t (event int, at timestamptz, v text);
               INSERT INTO t VALUES (1, now(), 'a'), (NULL, now(), 'b'), (2, NULL, 'c')"""
    entry = replicate(wd, table, mode="append", dedupe={"key": ["event"], "time": "at", "lookback": "3d"})

    db.sql("ALTER TABLE t ADD received timestamptz DEFAULT now()")
    entry["dedupe"]["time"] = time
    wd.once()

    wd.run("resync", "public.t")
    wd.once(code=0 if time == "at" else 3)

    assert select(wd, "t", "v") == Counter([("a",), ("b",), ("c",)])


def test_soft_delete_that_gains_a_key_deletes_no_row(db, wd):
    table = "CREATE TABLE t (v text); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES ('a'), ('b')"
    replicate(wd, table, soft_delete=True)

    db.sql("ALTER TABLE t ADD id serial PRIMARY KEY")
    wd.once()

    assert select(wd, "t", "id, v, _deleted_at") == Counter([(1, "a", None), (2, "b", None)])


@pytest.mark.parametrize(
    "options", [{"mask": {"email": "null"}}, {"mask": {"email": "hash"}}, {"exclude_columns": ["email"]}]
)
@pytest.mark.long
def test_hiding_a_name_hides_the_column_that_had_it_before(db, wd, options):
    set_mask_key(wd, KEY)
    table = f"CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, '{SECRET}')"
    entry = replicate(wd, table, mode="history")

    db.sql("ALTER TABLE t ADD next text; UPDATE t SET next = email")
    wd.once()
    db.sql("ALTER TABLE t DROP email; ALTER TABLE t RENAME next TO email")
    wd.once()

    entry |= options
    wd.once()
    wd.run("maintain", "--purge")

    assert_hidden(wd)
    wd.run("verify")


def test_column_whose_own_name_ends_in_dropped_is_not_hidden_with_its_neighbour(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, n int, n_dropped int); INSERT INTO t VALUES (1, 10, 7)")
    configure(wd, "t", "left_out", mode="append", exclude_columns=["n"])
    configure(wd, "t", "masked", mode="append", mask={"n": "null"})
    wd.once()

    db.sql("ALTER TABLE t DROP n_dropped")
    wd.once()

    assert select(wd, "left_out", "n_dropped") == select(wd, "masked", "n_dropped") == {(7,): 1}


def test_hiding_a_name_reaches_the_dropped_column_that_had_it(db, wd):
    table = f"CREATE TABLE t (id int PRIMARY KEY, a text, b text); INSERT INTO t VALUES (1, '{SECRET}', 'b')"
    entry = replicate(wd, table, mode="history")

    db.sql("ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO a")
    wd.once()
    assert select(wd, "t", "a_dropped") == {(SECRET,): 1}

    entry["exclude_columns"] = ["a"]
    wd.run("run", "--once")
    wd.run("maintain", "--purge")

    assert_hidden(wd)


@pytest.mark.parametrize("change", NEW_KEYS)
def test_row_that_another_with_its_values_replaced_unseen_has_a_tombstone_after_a_new_key(db, wd, change):
    table = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')"
    replicate(wd, table, soft_delete=True)

    db.sql("DELETE FROM t WHERE id = 2")
    db.sql(NEW_KEYS[change])
    wd.once()
    wait_until_slots_are_free(db)

    db.sql("SELECT pg_drop_replication_slot('waldelta')")
    db.sql(f"UPDATE t SET {'uid' if change == 'added' else 'id'} = gen_random_uuid()")
    wd.run("resync", "--all")
    wd.once()

    assert select(wd, "t", "v, _deleted_at IS NULL") == {("a", True): 1, ("a", False): 1, ("b", False): 1}


def test_key_that_was_added_in_place_and_filled_unseen_leaves_no_tombstones(db, wd):
    table = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')"
    replicate(wd, table, soft_delete=True)

    db.sql("ALTER TABLE t ADD uid uuid; INSERT INTO t VALUES (2, 'b')")
    wd.once()
    wait_until_slots_are_free(db)

    db.sql("SELECT pg_drop_replication_slot('waldelta')")
    db.sql(
        "UPDATE t SET uid = gen_random_uuid(); ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (uid)"
    )
    wd.run("resync", "--all")
    wd.once()

    assert select(wd, "t", "v, _deleted_at IS NULL") == {("a", True): 1, ("b", True): 1}


@pytest.mark.parametrize("change", NEW_KEYS)
def test_backlog_of_an_empty_table_lacks_a_new_key_as_stored_rows_would(db, wd, change):
    replicate_in_modes(wd, "CREATE TABLE t (id int PRIMARY KEY, v text)", "soft_delete", "append")

    db.sql("INSERT INTO t VALUES (1, 'a')")
    db.sql(NEW_KEYS[change])
    wd.once()

    assert select(wd, "t_soft_delete", "v, _deleted_at IS NULL") == {("a", True): 1}
    wd.run("resync", "public/t_append")
    wd.once(code=3)
    assert column(wd, "t_append", "v") == ["a"]


def test_append_that_was_empty_when_its_key_changed_can_copy_missing_rows(db, wd):
    replicate(wd, "CREATE TABLE t (id int PRIMARY KEY, v text)", mode="append")

    db.sql(NEW_KEYS["added"])
    wd.once()
    db.sql("INSERT INTO t VALUES (1, 'a')")
    wd.once()

    wd.run("resync", "t")
    wd.once()

    assert column(wd, "t") == [1]
