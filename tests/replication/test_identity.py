"""Finding the row that a change refers to, and keeping the out-of-line values that it does not carry."""

import shutil

import pytest

from harness.scenarios import (
    BIG,
    assert_all_equal,
    churn,
    column,
    create,
    folders,
    in_state,
    published,
    reason,
)
from harness.system import eventually

# Each makes a table, named after it, that has the columns `id` and `code` identify its rows.
IDENTITIES = {
    "by_key": "ALTER TABLE {t} ADD PRIMARY KEY (id)",
    "by_two_columns": "ALTER TABLE {t} ADD PRIMARY KEY (code, id)",
    "by_key_with_include": "ALTER TABLE {t} ADD PRIMARY KEY (id) INCLUDE (n)",
    "by_index": """CREATE UNIQUE INDEX {t}_i ON {t} (code);
                   ALTER TABLE {t} REPLICA IDENTITY USING INDEX {t}_i""",
    "by_index_beside_key": """CREATE UNIQUE INDEX {t}_i ON {t} (code) INCLUDE (n);
                              ALTER TABLE {t} ADD PRIMARY KEY (id), REPLICA IDENTITY USING INDEX {t}_i""",
    "full_with_key": "ALTER TABLE {t} ADD PRIMARY KEY (id), REPLICA IDENTITY FULL",
    "full_without_key": "ALTER TABLE {t} REPLICA IDENTITY FULL",
}
BIG_VALUES = f"""{BIG}, jsonb_build_object('k', {BIG}), convert_to({BIG}, 'UTF8'),
                 ARRAY(SELECT md5(g::text) FROM generate_series(1, 2000) g)"""


def on_each(db, statements):
    db.sql(";".join(statements.format(t=table) for table in IDENTITIES))


def insert(ids):
    return f"INSERT INTO {{t}} SELECT i, 'c' || i, 0, {BIG_VALUES} FROM unnest(ARRAY{ids}) i"


@pytest.fixture
def identities(db, wd):
    """A table for each identity, with BIG values that were copied (ids 1, 2) and streamed (3, 4)."""
    columns = "id int NOT NULL, code text NOT NULL, n int, txt text, doc jsonb, bin bytea, list text[]"
    for table, identity in IDENTITIES.items():
        db.sql(f"CREATE TABLE {table} ({columns}); {identity.format(t=table)}")
    on_each(db, insert([1, 2]))
    wd.once()
    on_each(db, insert([3, 4]))
    wd.once()


def assert_equal_without_rebuild(wd):
    assert_all_equal(wd, IDENTITIES)
    assert [table for table in IDENTITIES if wd.copies(table) != 1] == []


def test_big_values_survive_an_update_in_the_same_batch(db, wd, identities):
    on_each(db, insert([5]) + "; UPDATE {t} SET n = 1 WHERE id = 5; UPDATE {t} SET n = 2 WHERE id = 5")
    on_each(db, insert([6]))
    on_each(db, "UPDATE {t} SET n = 3 WHERE id = 6")
    assert_equal_without_rebuild(wd)


@pytest.mark.long
def test_big_values_survive_updates_in_later_batches_and_a_lost_cache(db, wd, identities):
    on_each(db, "UPDATE {t} SET n = 1 WHERE id IN (2, 4)")
    assert_equal_without_rebuild(wd)
    shutil.rmtree(wd.cache)
    on_each(db, "UPDATE {t} SET n = n + 1; UPDATE {t} SET n = NULL WHERE id = 1")
    assert_equal_without_rebuild(wd)


def test_a_real_null_or_a_new_value_replaces_a_big_one(db, wd, identities):
    on_each(db, "UPDATE {t} SET txt = NULL, bin = NULL WHERE id IN (1, 3)")
    on_each(db, "UPDATE {t} SET doc = NULL, list = NULL, txt = reverse(txt) WHERE id IN (2, 4)")
    on_each(db, "UPDATE {t} SET n = 1")
    assert_equal_without_rebuild(wd)


@pytest.mark.long
def test_big_values_follow_their_row_through_key_changes(db, wd, identities):
    def move(old, new):
        return f"UPDATE {{t}} SET id = {new}, code = 'c{new}' WHERE id = {old};"

    on_each(db, "UPDATE {t} SET txt = id || txt")
    wd.once()
    on_each(db, move(1, 10))
    on_each(db, move(2, 20) + move(20, 21) + move(21, 22))
    on_each(db, move(3, 0) + move(4, 3) + move(0, 4))
    assert_equal_without_rebuild(wd)
    on_each(db, "DELETE FROM {t} WHERE id = 3;" + move(10, 3) + move(22, 2) + move(2, 22) + insert([10]))
    assert_equal_without_rebuild(wd)


def test_big_values_survive_in_a_transaction_that_outgrows_the_memory_budget(db, wd):
    create(db, "t", rows=0)
    db.sql("ALTER TABLE t ADD COLUMN n int")
    wd.config["batch"]["memory"] = "1MiB"
    wd.once()
    db.sql(f"""INSERT INTO t SELECT i, i || {BIG} FROM generate_series(1, 60) i;
               UPDATE t SET n = 1; UPDATE t SET id = -id WHERE id % 2 = 0; DELETE FROM t WHERE id % 5 = 0""")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


def test_a_big_value_that_was_rescued_survives_an_update(db, wd):
    grid = "ARRAY(SELECT ARRAY[md5(g::text), 'x'] FROM generate_series(1, 2000) g)"
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, n int, v text[]); INSERT INTO t VALUES (1, 0, {grid})")
    wd.once()
    db.sql(f"INSERT INTO t VALUES (2, 0, {grid}); UPDATE t SET n = 1")
    wd.assert_equal("t")
    db.sql("UPDATE t SET id = -id")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_key_that_is_out_of_line_still_finds_its_row(db, wd, identity):
    # Long enough to leave the row, and short enough for a B-tree.
    key = f"left({BIG}, 2500)"
    db.sql(f"""CREATE TABLE t (k text PRIMARY KEY, n int, v text);
               ALTER TABLE t ALTER k SET STORAGE EXTERNAL, REPLICA IDENTITY {identity};
               INSERT INTO t SELECT {key} || i, i, {BIG} FROM generate_series(1, 3) i""")
    wd.once()
    db.sql(f"INSERT INTO t SELECT {key} || i, i, {BIG} FROM generate_series(4, 6) i")
    db.sql("UPDATE t SET n = n * 10")
    wd.assert_equal("t")
    db.sql("UPDATE t SET k = k || 'x' WHERE n IN (10, 40); DELETE FROM t WHERE n IN (20, 50)")
    db.sql("UPDATE t SET n = n + 1")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


def test_keys_of_two_columns_that_join_to_the_same_text_stay_apart(db, wd):
    db.sql("""CREATE TABLE t (a text, b text, n int, PRIMARY KEY (a, b));
              INSERT INTO t VALUES ('ab', 'c', 1), ('a', 'bc', 2), ('', 'abc', 3), ('abc', '', 4)""")
    wd.once()
    db.sql("DELETE FROM t WHERE n = 2; UPDATE t SET n = 30 WHERE n = 3")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
@pytest.mark.long
def test_the_identity_changes_between_writes(db, wd, running):
    create(db, "t", rows=20)
    db.sql(f"""ALTER TABLE t ADD COLUMN code serial, ADD COLUMN big text; UPDATE t SET big = {BIG};
               CREATE UNIQUE INDEX by_code ON t (code)""")
    wd.once()
    if running:
        wd.start()
    for change in [
        "REPLICA IDENTITY FULL",
        "REPLICA IDENTITY USING INDEX by_code",
        "REPLICA IDENTITY DEFAULT",
        "DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (code)",
        "DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL",
        "ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT",
    ]:
        db.sql(f"{churn('t')} ALTER TABLE t {change}; {churn('t')} UPDATE t SET code = -code")
        wd.assert_equal("t")


def test_an_identity_that_changes_and_changes_back_while_down_loses_nothing(db, wd):
    create(db, "t", rows=9)
    db.sql("ALTER TABLE t ADD COLUMN code serial; CREATE UNIQUE INDEX by_code ON t (code)")
    wd.once()
    db.sql(f"ALTER TABLE t REPLICA IDENTITY USING INDEX by_code; {churn('t')}")
    db.sql(f"ALTER TABLE t REPLICA IDENTITY DEFAULT; {churn('t')}")
    wd.assert_equal("t")


def test_a_deferrable_key_is_no_identity(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, v text); INSERT INTO t VALUES (1, 'a')")
    wd.once()
    assert "replica identity" in reason(wd, "t", "skipped")
    db.sql("UPDATE t SET v = 'b'")


def test_a_deferrable_key_may_collide_under_identity_full(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, v text);
              ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t SELECT g, 'v' || g FROM generate_series(1, 5) g""")
    wd.once()
    db.sql("UPDATE t SET id = id + 1")
    db.sql("INSERT INTO t VALUES (3, 'twin'); DELETE FROM t WHERE v = 'v2'")
    db.sql(
        "INSERT INTO t VALUES (4, 'v3'); DELETE FROM t WHERE ctid = (SELECT max(ctid) FROM t WHERE id = 4)"
    )
    wd.assert_equal("t")
    assert wd.copies("t") == 1


@pytest.mark.parametrize("arrival", ["copy", "earlier batch", "same batch"])
def test_of_three_equal_rows_one_is_deleted_and_one_updated(db, wd, arrival):
    db.sql("CREATE TABLE t (id int, v text, w text); ALTER TABLE t REPLICA IDENTITY FULL")
    if arrival != "copy":
        wd.once()
    db.sql("INSERT INTO t SELECT 1, NULL, NULL FROM generate_series(1, 3)")
    if arrival != "same batch":
        wd.once()
    db.sql("DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t)")
    db.sql("UPDATE t SET v = 'changed' WHERE ctid = (SELECT min(ctid) FROM t)")
    wd.assert_equal("t")
    assert sorted(column(wd, "t", "v"), key=str) == [None, "changed"]
    assert wd.copies("t") == 1


def test_keyless_rows_that_only_look_alike_stay_apart(db, wd):
    db.sql("""CREATE TABLE t (a text, b text, f float8, n numeric); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t VALUES (NULL, '', 0, 1), ('', NULL, 0, 1), ('', '', 0, 1), (NULL, NULL, 0, 1),
                                   ('z', 'z', 0, 1), ('z', 'z', '-0', 1), ('z', 'z', 0, 1.0)""")
    wd.once()
    db.sql("DELETE FROM t WHERE (a = '' AND b IS NULL) OR f::text = '-0' OR n::text = '1.0'")
    wd.assert_equal("t")
    assert wd.copies("t") == 1


WITHOUT_IDENTITY = """
    CREATE TABLE no_key (id int, v text);
    CREATE TABLE only_unique (id int NOT NULL UNIQUE, v text);
    CREATE TABLE set_to_nothing (id int PRIMARY KEY, v text);
    ALTER TABLE set_to_nothing REPLICA IDENTITY NOTHING;
    CREATE TABLE index_dropped (id int NOT NULL, v text);
    CREATE UNIQUE INDEX gone ON index_dropped (id);
    ALTER TABLE index_dropped REPLICA IDENTITY USING INDEX gone;
    DROP INDEX gone;
    CREATE TABLE child () INHERITS (parent)"""


def test_tables_without_identity_are_skipped_and_stay_writable(db, wd):
    tables = ["no_key", "only_unique", "set_to_nothing", "index_dropped", "child"]
    create(db, "parent")
    db.sql(WITHOUT_IDENTITY)
    wd.once()
    assert published(db) == {"parent"}
    for table in tables:
        assert "replica identity" in reason(wd, table, "skipped")
        db.sql(f"INSERT INTO {table} VALUES (7, 'a'), (8, 'b'); {churn(table)}")
    db.sql("UPDATE parent SET v = 'parent and child'")
    wd.assert_equal("parent")
    assert folders(wd) == {"public/parent"}


def test_a_skipped_table_is_replicated_once_it_has_an_identity(db, wd):
    db.sql("CREATE TABLE t AS SELECT 1 AS id")
    wd.start()
    wd.sync()
    db.sql("ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET id = 2")
    wd.assert_equal("t")


@pytest.mark.parametrize("table", ["no_key", "child"])
def test_naming_a_table_without_identity_is_an_error_that_creates_nothing(db, wd, table):
    create(db, "parent")
    db.sql(WITHOUT_IDENTITY)
    wd.config["tables"] = [{"name": "public.parent"}, {"name": f"public.{table}"}]
    log = wd.once(code=3)
    assert table in log and "REPLICA IDENTITY" in log
    assert not db.sql("SELECT 1 FROM pg_publication UNION ALL SELECT 1 FROM pg_replication_slots")
    assert not folders(wd)


def test_relations_that_cannot_be_replicated_are_skipped_with_the_reason(db, wd):
    create(db, "t")
    db.sql("""CREATE UNLOGGED TABLE a (id int PRIMARY KEY);
              CREATE FOREIGN DATA WRAPPER inert; CREATE SERVER nowhere FOREIGN DATA WRAPPER inert;
              CREATE FOREIGN TABLE b (id int) SERVER nowhere;
              CREATE VIEW c AS TABLE t;
              CREATE MATERIALIZED VIEW d AS TABLE t;
              CREATE TABLE e (); ALTER TABLE e REPLICA IDENTITY FULL; INSERT INTO e DEFAULT VALUES""")
    wd.assert_equal("t")
    for name, word in {"a": "unlogged", "b": "foreign", "c": "view", "d": "view", "e": "column"}.items():
        assert word in reason(wd, name, "skipped")
    assert published(db) == {"t"}


def test_our_own_state_tables_are_skipped(db, wd):
    create(db, "t")
    wd.config["state"] = {"url": db.url()}
    wd.once()
    db.sql(churn("t"))
    wd.assert_equal("t")
    assert "state" in reason(wd, "waldelta.checkpoints", "skipped")
    assert published(db) == {"t"}
    assert folders(wd) == {"public/t"}


@pytest.mark.parametrize(
    "loss", ["REPLICA IDENTITY NOTHING", "DROP CONSTRAINT t_pkey"], ids=["nothing", "key dropped"]
)
@pytest.mark.long
def test_a_table_that_loses_its_identity_is_unpublished_until_it_has_one_again(db, wd, loss):
    create(db, "t", "other")
    process = wd.start()
    wd.sync()
    db.sql(f"ALTER TABLE t {loss}")
    process.wait_for_log("unpublished")
    eventually("only the other table is published", lambda: published(db) == {"other"})
    db.sql(churn("t") + churn("other"))
    wd.assert_equal("other")
    assert in_state(wd, "skipped") == {"t"}
    assert column(wd, "t") == [1, 2, 3]
    db.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    wd.assert_equal("t")
