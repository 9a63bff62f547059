"""`maintain --erase` and `keep`, where the table's columns, key or masks have not always been the same."""

import time

import pytest

from harness.modes import entries, select
from harness.privacy import KEY, SECRET, assert_hidden
from harness.scenarios import PARTITIONED, column, create
from harness.targets import configure, configure_modes, set_mask_key


@pytest.mark.parametrize("kind", ["append", "changelog", "history", "soft_delete"])
@pytest.mark.long
def test_erase_reaches_a_dropped_column_of_a_current_row(db, wd, kind):
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, ssn text); INSERT INTO t VALUES (1, '{SECRET}'), (2, 'x')")
    configure(wd, "t")
    configure_modes(wd, "t", kind)
    wd.once()
    db.sql("ALTER TABLE t DROP ssn")
    wd.once()

    wd.run("maintain", "--erase", f"ssn={SECRET}")

    assert_hidden(wd)
    wd.run("verify")


@pytest.mark.parametrize(
    ("sql_type", "value", "options"),
    [
        ("char(12)", SECRET, {}),
        ("char(12)", SECRET + "   ", {}),
        ("char(12)", SECRET + "   ", {"mask": {"v": "hash"}}),
        ("timestamptz", "2024-01-02 03:04:05+00", {"mask": {"v": "hash"}}),
        ("timestamptz", "2024-01-02 03:04:05+00", {"types": {"v": "string"}}),
        ("float8", "1e+20", {"mask": {"v": "hash"}}),
    ],
)
def test_erase_takes_the_text_of_the_source(db, wd, sql_type, value, options):
    db.sql(
        f"CREATE TABLE t (id int PRIMARY KEY, v {sql_type}); INSERT INTO t VALUES (1, '{value}'), (2, NULL)"
    )
    set_mask_key(wd, KEY)
    configure(wd, "t", mode="history", **options)
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")

    wd.run("maintain", "--erase", f"v={value}")

    assert column(wd, "t") == [2]


@pytest.mark.parametrize("change", ["new key", "mask lifted", "mask lifted and put back"])
@pytest.mark.long
def test_erase_finds_rows_from_before_a_change_of_mask_or_refuses(db, wd, change):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, email text, name text);
               INSERT INTO t VALUES (1, 'a@b', '{SECRET}'), (2, 'c@d', 'x')""")
    set_mask_key(wd, KEY)
    entry = configure(wd, "t", mode="history", mask={"email": "hash"})
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")
    wd.once()
    hashed = select(wd, "t", "email", "id = 1")
    if change == "new key":
        set_mask_key(wd, f"another {KEY}")
    else:
        del entry["mask"]
    wd.once()
    if change == "mask lifted and put back":
        entry["mask"] = {"email": "hash"}
        wd.once()
    assert select(wd, "t", "email", "id = 1") == hashed

    done = wd.run("maintain", "--erase", "email=a@b", code=None)

    assert done.returncode == 2 or 1 not in column(wd, "t")


NEW_KEYS = {
    "added": "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD uid uuid PRIMARY KEY DEFAULT gen_random_uuid()",
    "swapped in": """CREATE TABLE n (uid uuid PRIMARY KEY DEFAULT gen_random_uuid(), id int, v text);
                     INSERT INTO n (id, v) SELECT * FROM t; DROP TABLE t; ALTER TABLE n RENAME TO t""",
}


@pytest.mark.parametrize("key", NEW_KEYS)
@pytest.mark.long
def test_keep_leaves_the_rows_at_the_cutoff_when_the_key_has_changed_since(db, wd, key):
    db.sql(
        """CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"""
    )
    configure(wd, "t", mode="changelog", keep="6s")
    wd.once()
    time.sleep(6)
    db.sql(NEW_KEYS[key])
    wd.once()

    wd.run("maintain")

    log = entries(wd, "t", "id")
    assert sorted(log[: log.index(("truncate", None))]) == [("copy", 1), ("copy", 2), ("copy", 3)]


@pytest.mark.parametrize("key", NEW_KEYS)
@pytest.mark.long
def test_erase_takes_no_other_rows_past_when_the_key_has_changed(db, wd, key):
    db.sql(
        """CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"""
    )
    configure(wd, "t", mode="changelog")
    wd.once()
    db.sql("UPDATE t SET v = 'd' WHERE id = 2; DELETE FROM t WHERE id = 1")
    wd.once()
    db.sql(NEW_KEYS[key])
    wd.once()
    others = [entry for entry in entries(wd, "t", "id", "v") if entry[1] != 1]

    wd.run("maintain", "--erase", "id=1")

    assert entries(wd, "t", "id", "v") == others


def test_a_purge_takes_a_file_that_was_given_up_after_the_last_commit(db, wd):
    """A compaction leaves such a file if all its inputs were replaced while it ran."""
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, '{SECRET}')")
    wd.once()
    (written,) = (file.read_bytes() for file in (wd.lake / "public/t").glob("*.parquet"))
    db.sql("UPDATE t SET email = 'other'")
    wd.once()
    (wd.lake / "public/t/wd-given-up.parquet").write_bytes(written)

    wd.run("maintain", "--purge")

    assert_hidden(wd)
    wd.assert_equal("t")


@pytest.mark.long
def test_erase_leaves_no_text_under_any_layout(db, wd):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, email text, n int);
               INSERT INTO t VALUES (1, '{SECRET}', 0), (2, 'other', 0)""")
    layouts = {
        "plain": {},
        "cow": {"deletion_vectors": False},
        "by_email": {"partition_by": ["email"]},
        "by_id": {"partition_by": ["id"]},
        "sorted": {"cluster_by": ["email"]},
    }
    for name, layout in layouts.items():
        for feed in (False, True):
            for entry in configure_modes(wd, "t", change_feed=feed, **layout):
                entry["target"] += f"_{name}_{feed}"
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")

    wd.run("maintain", "--erase", f"email={SECRET}")

    assert_hidden(wd)
    wd.run("verify")


def test_erase_reaches_a_column_whose_name_a_renamed_one_took(db, wd):
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, '{SECRET}'), (2, 'x')")
    configure_modes(wd, "t", "append", "changelog", "history")
    wd.once()
    db.sql("ALTER TABLE t ADD new text; UPDATE t SET new = email")
    wd.once()
    db.sql("ALTER TABLE t DROP email; ALTER TABLE t RENAME new TO email")
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")

    wd.run("maintain", "--erase", f"email={SECRET}")

    assert_hidden(wd)


@pytest.mark.parametrize("mode", ["mirror", "append"])
@pytest.mark.long
def test_erase_leaves_no_partition_value_in_a_checkpoint(db, wd, mode):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, email text, v text);
               INSERT INTO t SELECT g, '{SECRET}', encode(sha512(g::text::bytea), 'hex')
               FROM generate_series(1, 150000) g""")
    configure(wd, "t", mode=mode, partition_by=["email"])
    wd.once()
    db.sql("DELETE FROM t")
    wd.run("maintain", "--erase", f"email={SECRET}")
    db.sql("INSERT INTO t VALUES (0, 'other')")

    wd.run("maintain", "--purge")

    assert_hidden(wd)


@pytest.mark.parametrize("kind", ["history", "soft_delete", "changelog"])
@pytest.mark.long
def test_erase_reaches_the_rows_of_a_kept_partition(db, wd, kind):
    db.sql(f"{PARTITIONED}; CREATE TABLE p2 PARTITION OF t DEFAULT; INSERT INTO t VALUES (11, 'x')")
    configure_modes(wd, "t", kind, on_partition_drop="keep")
    wd.once()
    db.sql(f"UPDATE t SET v = '{SECRET}' WHERE id = 2")
    wd.once()
    db.sql("DROP TABLE p1")
    wd.once()

    assert "still has" in wd.run("maintain", "--erase", "v=x", code=2).stderr
    wd.run("maintain", "--erase", f"v={SECRET}")

    assert_hidden(wd)
    assert column(wd, f"t_{kind}") == ([1, 2, 11] if kind == "history" else [1, 11])


@pytest.mark.parametrize("value", [SECRET, SECRET.upper()])
@pytest.mark.long
def test_erase_reaches_both_a_column_and_its_successor(db, wd, value):
    other = value.swapcase()
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, '{value}')")
    configure_modes(wd, "t", "changelog", "history")
    wd.once()
    db.sql(f"""ALTER TABLE t ADD next text; UPDATE t SET next = '{other}';
               ALTER TABLE t DROP email; ALTER TABLE t RENAME next TO email""")
    wd.once()
    db.sql(f"DELETE FROM t WHERE email = '{SECRET}'")

    wd.run("maintain", "--erase", f"email={SECRET}")

    assert_hidden(wd)
    wd.run("verify")


@pytest.mark.parametrize(("old", "new"), [("char(12)", "text"), ("text", "char(12)")])
def test_erase_reaches_rows_from_before_a_retype_padded_or_trimmed_them(db, wd, old, new):
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, v {old}); INSERT INTO t VALUES (1, '{SECRET}'), (2, 'x')")
    configure(wd, "t", mode="history")
    wd.once()
    db.sql(f"ALTER TABLE t ALTER v TYPE {new}")
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")

    wd.run("maintain", "--erase", f"v={SECRET}")

    assert set(column(wd, "t")) == {2}


def retype_from_char(db, wd, **options):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v char(9)); INSERT INTO t VALUES (1, 'ann')")
    configure(wd, "t", **options)
    wd.once()
    db.sql("ALTER TABLE t ALTER v TYPE text")
    wd.once()
    db.sql("DELETE FROM t")


def test_erase_refuses_a_column_that_was_hashed_while_it_was_padded(db, wd):
    set_mask_key(wd, KEY)
    retype_from_char(db, wd, mode="history", mask={"v": "hash"})

    assert "another column" in wd.run("maintain", "--erase", "v=ann", code=2).stderr


def test_erase_finds_a_hash_after_a_retype_that_kept_the_text(db, wd):
    db.sql("CREATE EXTENSION citext")
    create(db, "t")
    set_mask_key(wd, KEY)
    configure(wd, "t", mode="history", mask={"v": "hash"})
    wd.once()
    db.sql("ALTER TABLE t ALTER v TYPE citext; DELETE FROM t WHERE id = 1")

    wd.run("maintain", "--erase", "v=v1")

    assert column(wd, "t") == [2, 3]


def test_erase_takes_no_row_that_the_source_has_with_other_padding(db, wd):
    retype_from_char(db, wd, mode="append")
    db.sql("INSERT INTO t VALUES (2, 'ann ')")

    assert "still has" in wd.run("maintain", "--erase", "v=ann", code=2).stderr


def test_erase_reaches_a_replaced_value_after_its_column_was_renamed(db, wd):
    create(db, "t")
    configure(wd, "t", mode="history")
    wd.once()
    db.sql(f"ALTER TABLE t ADD next text; INSERT INTO t VALUES (9, '{SECRET}', 'other')")
    db.sql("ALTER TABLE t DROP v; ALTER TABLE t RENAME next TO v")
    wd.once()
    db.sql("ALTER TABLE t RENAME v TO w")
    wd.once()

    wd.run("maintain", "--erase", f"w={SECRET}")

    assert_hidden(wd)


def test_erase_does_what_it_can_and_names_a_target_that_cannot_be_purged(db, wd):
    create(db, "t")
    configure(wd, "t", "versions", mode="history")
    other = configure(wd, "t", "current", exclude_columns=["v"])
    wd.once()
    other["paused"] = True
    db.sql("DELETE FROM t WHERE id = 1")
    wd.once()

    assert "NOT REACHED: public/current" in wd.run("maintain", "--erase", "v=v1", code=3).stdout

    assert 1 not in column(wd, "versions")
