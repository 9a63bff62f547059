"""Backlogs in which names mean other columns or tables than they do now."""

import pytest

from harness import modes
from harness.modes import entries, rows_of, select
from harness.oracle import Rescued
from harness.privacy import SECRET, assert_hidden
from harness.scenarios import BIG, PARTITIONED, THREE_ROWS, column
from harness.targets import Timeline, replicate, replicate_in_modes


def test_column_that_takes_a_renamed_ones_name_is_not_taken_for_it(db, wd):
    replicate(wd, THREE_ROWS, mode="append")

    db.sql("ALTER TABLE t RENAME v TO old; ALTER TABLE t ADD v text; INSERT INTO t VALUES (4, 'old', 'new')")
    db.sql("ALTER TABLE t ADD later int")
    wd.once()

    assert rows_of(wd, "t", 4, "old", "v") == {("old", "new")}


def test_same_names_for_other_columns_are_followed(db, wd):
    replicate(wd, "CREATE TABLE t (id int PRIMARY KEY, previous text, latest text)", mode="append")

    db.sql(
        "ALTER TABLE t DROP previous; ALTER TABLE t RENAME latest TO previous; ALTER TABLE t ADD latest text"
    )
    db.sql("INSERT INTO t VALUES (1, 'previous', 'latest')")
    wd.once()

    assert rows_of(wd, "t", 1, "previous", "latest") == {("previous", "latest")}


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("ALTER TABLE t RENAME v TO old; ALTER TABLE t ADD v text", "ALTER TABLE t ADD later int"),
        ("ALTER TABLE t DROP v, ADD draft text", "ALTER TABLE t RENAME draft TO secret"),
    ],
)
def test_new_masked_column_is_not_taken_for_an_older_one_that_is_shown(db, wd, first, later):
    entry = replicate(wd, THREE_ROWS, mode="changelog")

    name, values = ("v", f"'shown', '{SECRET}'") if "old" in first else ("secret", f"'{SECRET}'")
    db.sql(f"{first}; INSERT INTO t VALUES (4, {values})")
    db.sql(later)
    entry["mask"] = {name: "null"}
    log = wd.once()

    assert_hidden(wd, log)


def test_column_that_was_added_and_renamed_unseen_has_its_values_and_can_be_masked(db, wd):
    entry = replicate(wd, THREE_ROWS, mode="append")

    db.sql(f"ALTER TABLE t ADD mail text; INSERT INTO t VALUES (4, 'v4', '{SECRET}')")
    db.sql("ALTER TABLE t RENAME mail TO email")
    wd.once()
    before = rows_of(wd, "t", 4, "email", "mail")

    entry["mask"] = {"email": "null"}
    log = wd.once()
    wd.run("maintain", "--purge")

    assert_hidden(wd, log)
    assert before == {(SECRET, None)}


def replace_with_a_copy(db):
    """Fills a new table from `t` and gives it that name. The first table goes on as `old`."""
    db.sql("CREATE TABLE fresh (LIKE t INCLUDING ALL); INSERT INTO fresh SELECT * FROM t")
    db.sql("ALTER TABLE t RENAME TO old; ALTER TABLE fresh RENAME TO t")


@pytest.mark.parametrize("kind", ["append", "history"])
def test_filling_a_table_that_later_takes_the_name_repeats_no_row(db, wd, kind):
    db.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    wd.config["source"]["publication"] = "everything"
    replicate_in_modes(wd, THREE_ROWS, kind)

    replace_with_a_copy(db)
    wd.once()

    assert column(wd, f"t_{kind}") == [1, 2, 3]


def test_changes_to_a_table_that_has_given_up_the_name_are_not_recorded(db, wd):
    replicate_in_modes(wd, THREE_ROWS, "changelog", "append")

    replace_with_a_copy(db)
    db.sql("DELETE FROM old WHERE id = 1; INSERT INTO old VALUES (9, 'never in t')")
    wd.once()

    assert (column(wd, "t_append"), {op for (op,) in entries(wd, "t_changelog")}) == (
        [1, 2, 3],
        {"copy", "truncate"},
    )


@pytest.mark.parametrize("emptied", ["t", "p1"])
def test_partitions_that_are_truncated_and_reloaded_have_no_overlapping_versions(db, wd, emptied):
    replicate(wd, PARTITIONED, mode="history")

    timeline = Timeline(wd)

    timeline.commit(f"TRUNCATE {emptied}; INSERT INTO t VALUES (1, 'reloaded'), (2, 'v2')")
    wd.once()

    timeline.check()


@pytest.mark.parametrize("end", ["ALTER TABLE t DETACH PARTITION p2", "DROP TABLE t"])
def test_rows_of_a_partition_that_came_and_left_unseen_are_kept_or_a_gap_says_so(db, wd, end):
    db.sql(PARTITIONED)
    wd.config["defaults"] = {"mode": "append"}
    wd.once()

    db.sql("CREATE TABLE p2 PARTITION OF t FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (11, 'v11')")
    db.sql(end)
    wd.once()

    assert column(wd, "t") == [1, 2, 11] or wd.table("t").get("gaps")


def test_backlog_from_before_the_key_was_given_up_ends_versions_at_their_time(db, wd):
    replicate_in_modes(wd, THREE_ROWS, "changelog", "history")

    db.sql("UPDATE t SET v = 'new' WHERE id = 1")
    db.sql("DELETE FROM t WHERE id = 2")
    db.sql("ALTER TABLE t REPLICA IDENTITY FULL, DROP CONSTRAINT t_pkey")
    wd.once()

    assert ("delete", 1, "new") not in entries(wd, "t_changelog", "id", "v")
    old, new = sorted(
        (r for r in modes.rows(wd, "t_history", "history") if r["id"] == 1), key=lambda r: r["_lsn"]
    )
    assert old["_valid_to"] == new["_valid_from"]


def test_backlog_from_before_the_key_was_widened_ends_versions_at_their_time(db, wd):
    replicate(wd, THREE_ROWS, mode="history")

    timeline = Timeline(wd)

    timeline.commit("UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2")
    db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v)")
    wd.once()

    timeline.check()


def test_append_that_gains_a_key_column_repeats_no_row_at_a_resync(db, wd):
    replicate(wd, "CREATE TABLE t (n int); INSERT INTO t VALUES (1), (2)", mode="append")

    db.sql("ALTER TABLE t ADD id serial PRIMARY KEY")
    wd.once()

    wd.run("resync", "public.t")
    wd.run("run", "--once", code=None)

    assert sorted(column(wd, "t", "n")) == [1, 2]


def test_paused_target_records_its_last_changes_and_lets_go_when_its_table_goes(db, wd):
    entry = replicate(wd, THREE_ROWS, mode="changelog")

    entry["paused"] = True
    wd.once()

    db.sql("DELETE FROM t WHERE id = 1; DROP TABLE t")
    wd.run("run", "--once", code=None)

    assert entries(wd, "t", "id")[-1] == ("delete", 1)
    assert "holds_wal_from" not in wd.table("t")


def test_row_that_enters_the_filter_without_its_big_value_says_so(db, wd):
    table = f"""CREATE TABLE t (id int PRIMARY KEY, shown bool, big text);
                INSERT INTO t VALUES (1, false, {BIG})"""
    replicate_in_modes(wd, table, "changelog", "history", filter="shown = true")

    db.sql("UPDATE t SET shown = true")
    wd.once()

    expected = {(None, '{"(big was not sent)":""}'), (db.value("SELECT big FROM t"), None)}
    for target in ("t_changelog", "t_history"):
        rows = wd.location(target).query("SELECT big, _rescued FROM t WHERE id = 1").to_pylist()
        assert {tuple(row.values()) for row in rows} == expected


def test_column_and_its_successor_that_are_sent_together_both_keep_their_values(db, wd):
    replicate(wd, THREE_ROWS, mode="append")

    db.sql("ALTER TABLE t ADD v_new text")
    db.sql("INSERT INTO t VALUES (4, 'only old', NULL), (5, 'old', 'new')")
    db.sql("ALTER TABLE t DROP v; ALTER TABLE t RENAME v_new TO v")
    wd.once()

    assert rows_of(wd, "t", 4, "v", "(v)") == {("only old", None)}
    assert rows_of(wd, "t", 5, "v", "(v)") == {("new", Rescued("old"))}


def test_column_that_came_and_went_is_not_taken_for_a_later_one_of_its_type(db, wd):
    replicate(wd, "CREATE TABLE t (id int PRIMARY KEY, ssn text)", mode="append")

    db.sql("ALTER TABLE t ADD brief text; INSERT INTO t VALUES (4, NULL, 'x')")
    db.sql("ALTER TABLE t DROP brief, ADD country text")
    wd.once()

    assert rows_of(wd, "t", 4, "country", "(brief)") == {(None, Rescued("x"))}


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE t ADD backup text; UPDATE t SET backup = ssn; ALTER TABLE t DROP backup, DROP ssn",
        "ALTER TABLE t RENAME ssn TO ssn_old; UPDATE t SET n = 2; ALTER TABLE t DROP ssn_old",
        "ALTER TABLE t DROP fax; ALTER TABLE t RENAME ssn TO x; UPDATE t SET n = 2; ALTER TABLE t DROP x",
        """ALTER TABLE t DROP fax; ALTER TABLE t RENAME ssn TO x; ALTER TABLE t ALTER x TYPE varchar;
           UPDATE t SET n = 2; ALTER TABLE t DROP x""",
    ],
)
def test_masked_column_under_a_passing_name_is_not_taken_for_a_later_one(db, wd, migration):
    table = f"""CREATE TABLE t (id int PRIMARY KEY, n int, fax varchar, ssn text);
                INSERT INTO t VALUES (1, 1, 'fax', '{SECRET}')"""
    entry = replicate(wd, table, mode="changelog", mask={"ssn": "null"})

    db.sql(f"{migration}; ALTER TABLE t ADD note text")
    del entry["mask"]

    assert_hidden(wd, wd.once())


def test_row_that_may_be_from_before_or_after_its_columns_rotated_is_listed_as_a_gap(db, wd):
    replicate(wd, "CREATE TABLE t (id int PRIMARY KEY, previous text, latest text)", mode="append")

    db.sql("""INSERT INTO t VALUES (1, 'previous', 'latest'); ALTER TABLE t DROP previous;
              ALTER TABLE t RENAME latest TO previous; ALTER TABLE t ADD latest text""")
    wd.once()

    assert rows_of(wd, "t", 1, "previous", "latest") == {("latest", None)}
    assert "leave open" in str(wd.table("t")["gaps"])


@pytest.mark.parametrize(
    "end", ["DROP TABLE t", "ALTER TABLE t RENAME TO old", "ALTER TABLE t DROP CONSTRAINT t_pkey"]
)
def test_last_changes_after_a_dropped_column_keep_their_columns(db, wd, end):
    table = "CREATE TABLE t (id int PRIMARY KEY, note text, ssn text, town text, zip text)"
    replicate(wd, table, mode="changelog", mask={"ssn": "null"})

    db.sql(f"ALTER TABLE t DROP note; INSERT INTO t VALUES (1, '{SECRET}', 'Oslo', '0150')")
    db.sql(f"ALTER TABLE t RENAME town TO city; INSERT INTO t VALUES (2, '{SECRET}', 'Bergen', '5003')")
    db.sql(end)
    wd.run("run", "--once", code=None)

    assert_hidden(wd)
    assert select(wd, "t", "id, note, town, zip").keys() == {
        (1, None, "Oslo", "0150"),
        (2, None, "Bergen", "5003"),
    }


def test_last_rows_of_a_table_that_dropped_its_key_all_stay(db, wd):
    table = "CREATE TABLE t (id int PRIMARY KEY, note text, ssn text, city text)"
    replicate_in_modes(wd, table, "changelog", "history", exclude_columns=["ssn"])

    db.sql("ALTER TABLE t DROP id")
    db.sql(f"INSERT INTO t VALUES ('a', '{SECRET}', 'Oslo'), ('a', '{SECRET}', 'Oslo'), ('b', '', 'Bergen')")
    wd.run("run", "--once", code=None)

    assert_hidden(wd)
    for target in ("t_changelog", "t_history"):
        assert select(wd, target, "id, note, city") == {(None, "a", "Oslo"): 2, (None, "b", "Bergen"): 1}


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_successor_of_a_column_gives_later_entries_and_tombstones_their_value(db, wd, identity):
    table = f"""CREATE TABLE t (id int PRIMARY KEY, n int, big text);
                ALTER TABLE t REPLICA IDENTITY {identity};
                INSERT INTO t VALUES (1, 1, 'old' || {BIG})"""
    replicate_in_modes(wd, table, "changelog", "history", "soft_delete")

    db.sql("""ALTER TABLE t ADD next text; UPDATE t SET next = 'new' || big;
              ALTER TABLE t DROP big; ALTER TABLE t RENAME next TO big""")
    db.sql("UPDATE t SET n = 2")
    db.sql("DELETE FROM t")
    wd.once()

    for target in ("t_changelog", "t_history", "t_soft_delete"):
        assert select(wd, target, "left(big, 3)", "n = 2").keys() == {("new",)}, target


@pytest.mark.parametrize("later", ["SELECT", "ALTER TABLE t ALTER big SET NOT NULL"])
def test_big_value_from_before_its_column_was_rewritten_says_so(db, wd, later):
    table = f"""CREATE TABLE t (id int PRIMARY KEY, n int, big text);
                INSERT INTO t VALUES (1, 1, 'old' || {BIG})"""
    replicate(wd, table, mode="changelog")

    db.sql("ALTER TABLE t ALTER big TYPE text USING 'new' || big; UPDATE t SET n = 3")
    db.sql(later)
    wd.once()

    assert select(wd, "t", "_op, n, left(big, 3), _rescued", "n > 1").keys() == {
        ("update", 3, "old", '{"(big may be out of date)":""}'),
        ("copy", 3, "new", None),
    }


@pytest.mark.parametrize(
    ("ddl", "note"),
    [
        ("CREATE TABLE p2 PARTITION OF t DEFAULT", None),
        ("ALTER TABLE t ALTER n TYPE bigint", '{"(doc may be out of date)":""}'),
    ],
)
def test_tombstone_keeps_a_big_value_whose_column_was_only_renamed(db, wd, ddl, note):
    table = f"""CREATE TABLE t (id int PRIMARY KEY, n int, body text) PARTITION BY RANGE (id);
                CREATE TABLE p1 PARTITION OF t FOR VALUES FROM (0) TO (10);
                INSERT INTO t VALUES (1, 0, 'one' || {BIG}), (2, 0, 'two' || {BIG})"""
    replicate_in_modes(wd, table, "history", "soft_delete")

    db.sql(f"ALTER TABLE t RENAME body TO doc; {ddl}")
    db.sql("UPDATE t SET n = 1")
    db.sql("DELETE FROM t WHERE id = 1")
    wd.once()

    for target in ("t_history", "t_soft_delete"):
        rows = wd.location(target).query("SELECT * FROM t WHERE n = 1").to_pylist()
        assert sorted((row["doc"][:3], row.get("_rescued")) for row in rows) == [("one", note), ("two", note)]
    wd.run("verify")


def test_successor_with_a_default_lists_a_gap_for_a_table_without_a_key(db, wd):
    table = "CREATE TABLE t (v text); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES ('a')"
    replicate(wd, table, mode="history")

    db.sql("ALTER TABLE t ADD next text NOT NULL DEFAULT ''")
    db.sql("UPDATE t SET next = upper(v)")
    db.sql("ALTER TABLE t DROP v; ALTER TABLE t RENAME next TO v")
    wd.once()

    assert "took another's name" in str(wd.table("t")["gaps"])
    assert select(wd, "t", "v", "_valid_to IS NULL") == {("A",): 1}


@pytest.mark.parametrize(
    "migration",
    [
        "INSERT INTO t VALUES (1, 'eu'); ALTER TABLE t ALTER region TYPE text",
        """ALTER TABLE t ADD next text; INSERT INTO t VALUES (1, 'eu', 'us'), (2, 'eu', 'eu');
           UPDATE t SET next = 'eu'; DELETE FROM t WHERE id = 2;
           ALTER TABLE t DROP region; ALTER TABLE t RENAME next TO region""",
    ],
)
def test_filter_on_a_column_that_changed_loses_no_row_and_lists_a_gap(db, wd, migration):
    table = "CREATE TABLE t (id int PRIMARY KEY, region char(4))"
    replicate(wd, table, mode="append", filter="region = 'eu'")

    db.sql(migration)
    wd.once()

    assert column(wd, "t").count(1) == 1
    assert "filter" in str(wd.table("t")["gaps"])
