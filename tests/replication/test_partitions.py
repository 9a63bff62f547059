"""A partitioned table is one Delta table, whatever happens to its leaves."""

import pytest

from harness.scenarios import BIG, assert_all_equal, column, folders, published, reason
from harness.system import eventually

# The root's key, and the identity of its leaves. The root's own identity is always DEFAULT.
LAYOUTS = {
    "keyed": (", PRIMARY KEY (id)", "DEFAULT"),
    "keyed, full leaves": (", PRIMARY KEY (id)", "FULL"),
    "keyless, full leaves": ("", "FULL"),
}

ROOT = """
    CREATE TABLE {t} (id int NOT NULL, n int, v text {key}) PARTITION BY RANGE (id);
    CREATE TABLE {t}_a PARTITION OF {t} FOR VALUES FROM (0) TO (100);
    CREATE TABLE {t}_b (v text, gone int, n int, id int NOT NULL); ALTER TABLE {t}_b DROP gone;
    ALTER TABLE {t} ATTACH PARTITION {t}_b FOR VALUES FROM (100) TO (200);
    ALTER TABLE {t}_a REPLICA IDENTITY {identity}; ALTER TABLE {t}_b REPLICA IDENTITY {identity};
    INSERT INTO {t} SELECT i, i, 'v' || i FROM unnest(ARRAY[1, 2, 3, 101, 102, 103]) i"""

# Each case has a root of its own, named after it, and is a list of transactions.
CHANGES = {
    "new_leaf": [
        """CREATE TABLE {t}_c PARTITION OF {t} DEFAULT; ALTER TABLE {t}_c REPLICA IDENTITY {identity};
           INSERT INTO {t} VALUES (201, 0, 'c'), (202, 0, 'c')""",
        "DELETE FROM {t} WHERE id = 202",
    ],
    "attach_filled": [
        """CREATE TABLE {t}_c (n int, v text, id int NOT NULL); ALTER TABLE {t}_c REPLICA IDENTITY {identity};
           INSERT INTO {t}_c VALUES (0, 'c', 201)""",
        "ALTER TABLE {t} ATTACH PARTITION {t}_c FOR VALUES FROM (200) TO (300)",
    ],
    "attach_filled_at_once": [
        """CREATE TABLE {t}_c (LIKE {t}); ALTER TABLE {t}_c REPLICA IDENTITY {identity};
           INSERT INTO {t}_c VALUES (201, 0, 'c');
           ALTER TABLE {t} ATTACH PARTITION {t}_c FOR VALUES FROM (200) TO (300)"""
    ],
    "detach": ["ALTER TABLE {t} DETACH PARTITION {t}_b", "UPDATE {t}_b SET n = 0"],
    "detach_concurrently": ["ALTER TABLE {t} DETACH PARTITION {t}_b CONCURRENTLY"],
    "detach_change_attach": [
        "ALTER TABLE {t} DETACH PARTITION {t}_b",
        "UPDATE {t}_b SET v = 'changed'; DELETE FROM {t}_b WHERE id = 102",
        "ALTER TABLE {t} ATTACH PARTITION {t}_b FOR VALUES FROM (100) TO (200)",
    ],
    "drop_leaf": ["DROP TABLE {t}_b"],
    "leaf_comes_and_goes": [
        """CREATE TABLE {t}_c PARTITION OF {t} DEFAULT; ALTER TABLE {t}_c REPLICA IDENTITY {identity};
           INSERT INTO {t} VALUES (201, 0, 'c')""",
        "DROP TABLE {t}_c",
    ],
    "truncate_leaf": ["TRUNCATE {t}_b", "INSERT INTO {t} VALUES (150, 0, 'after')"],
    "truncate_root": ["TRUNCATE {t}; INSERT INTO {t} VALUES (1, 0, 'after'), (150, 0, 'after')"],
    "vacuum_leaf": ["VACUUM FULL {t}_b"],
    "rename_leaf": ["ALTER TABLE {t}_b RENAME TO {t}_renamed"],
    "add_column": ["ALTER TABLE {t} ADD w int"],
    "add_constant_column": ["ALTER TABLE {t} ADD w int DEFAULT 7; ALTER TABLE {t} ALTER w DROP DEFAULT"],
    "same_type_using": ["ALTER TABLE {t} ALTER v TYPE text USING upper(v)"],
}


def create_root(db, table="p", layout="keyed"):
    key, identity = LAYOUTS[layout]
    db.sql(ROOT.format(t=table, key=key, identity=identity))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_leaves_with_another_column_order_make_one_table(db, wd, layout):
    create_root(db, layout=layout)
    wd.assert_equal("p")
    db.sql("INSERT INTO p VALUES (4, 4, 'root'); INSERT INTO p_b (id, n, v) VALUES (104, 4, 'leaf')")
    db.sql("UPDATE p SET n = -n WHERE id % 2 = 0; DELETE FROM p_b WHERE id = 101; DELETE FROM p WHERE id = 1")
    wd.assert_equal("p")
    assert folders(wd) == {"public/p"}
    assert wd.copies("p") == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_big_value_survives_updates_and_moves_between_leaves(db, wd, layout):
    create_root(db, layout=layout)
    db.sql(f"UPDATE p SET v = id || {BIG}")
    wd.once()
    db.sql(f"INSERT INTO p VALUES (4, 4, {BIG}); UPDATE p SET n = 0")
    db.sql("UPDATE p SET id = id + 150 WHERE id IN (1, 4); UPDATE p SET id = id - 50 WHERE id IN (101, 151)")
    wd.assert_equal("p")
    db.sql("UPDATE p SET n = 1; UPDATE p SET id = 199 - id WHERE id <> 51")
    wd.assert_equal("p")
    assert wd.copies("p") == 1


def test_equal_rows_in_a_keyless_root_are_counted(db, wd):
    create_root(db, layout="keyless, full leaves")
    db.sql("INSERT INTO p SELECT 150 FROM generate_series(1, 3)")
    wd.once()
    db.sql("DELETE FROM p_b WHERE ctid = (SELECT max(ctid) FROM p_b)")
    db.sql("UPDATE p SET id = 50 WHERE id = 150 AND ctid = (SELECT max(ctid) FROM p_b)")
    wd.assert_equal("p")


def test_nested_partitions_in_other_schemas_make_one_table(db, wd):
    db.sql("""CREATE SCHEMA leaves;
              CREATE TABLE p (id int, region text, PRIMARY KEY (id, region)) PARTITION BY LIST (region);
              CREATE TABLE leaves.eu PARTITION OF p FOR VALUES IN ('eu') PARTITION BY HASH (id);
              CREATE TABLE leaves.eu0 PARTITION OF leaves.eu FOR VALUES WITH (MODULUS 2, REMAINDER 0);
              CREATE TABLE leaves.eu1 PARTITION OF leaves.eu FOR VALUES WITH (MODULUS 2, REMAINDER 1);
              CREATE TABLE leaves.rest PARTITION OF p DEFAULT;
              INSERT INTO p SELECT g, (ARRAY['eu', 'us'])[g % 2 + 1] FROM generate_series(1, 20) g""")
    wd.once()
    db.sql("UPDATE p SET region = 'eu' WHERE id < 8; UPDATE p SET id = -id WHERE id > 12")
    wd.assert_equal("p")
    db.sql("TRUNCATE leaves.eu")
    wd.assert_equal("p")
    assert folders(wd) == {"public/p"}


def test_leaves_that_are_keyed_under_a_root_without_a_key_make_one_table(db, wd):
    db.sql(ROOT.format(t="p", key="", identity="DEFAULT"))
    db.sql("ALTER TABLE p_a ADD PRIMARY KEY (id); ALTER TABLE p_b ADD PRIMARY KEY (id)")
    wd.once()
    db.sql("UPDATE p SET n = 0; UPDATE p SET id = 150 WHERE id = 1; DELETE FROM p WHERE id = 102")
    wd.assert_equal("p")


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
@pytest.mark.parametrize("layout", ["keyed", "keyless, full leaves"])
@pytest.mark.long
def test_the_root_follows_each_change_to_its_leaves(db, wd, layout, running):
    for table in CHANGES:
        create_root(db, table, layout)
    if running:
        wd.start()
    wd.sync()
    for table, transactions in CHANGES.items():
        for transaction in transactions:
            db.sql(transaction.format(t=table, identity=LAYOUTS[layout][1]))
    assert_all_equal(wd, [*CHANGES, "detach_b"])
    for table in CHANGES:
        db.sql(f"UPDATE {table} SET n = -1; DELETE FROM {table} WHERE id IN (2, 103)")
    assert_all_equal(wd, CHANGES)
    if layout == "keyed":
        assert (wd.copies("new_leaf"), wd.copies("add_column")) == (1, 1)


def test_a_root_without_leaves_fills_when_it_gets_one(db, wd):
    db.sql("CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id)")
    wd.assert_equal("p")
    db.sql("CREATE TABLE p_a PARTITION OF p DEFAULT; INSERT INTO p VALUES (1)")
    wd.assert_equal("p")


def test_what_a_leaf_took_in_while_unlogged_arrives(db, wd):
    create_root(db)
    wd.once()
    db.sql("ALTER TABLE p_b SET UNLOGGED")
    db.sql("INSERT INTO p VALUES (150, 0, 'unseen'); DELETE FROM p WHERE id = 101")
    db.sql("ALTER TABLE p_b SET LOGGED")
    wd.assert_equal("p")


@pytest.mark.parametrize("layout", ["keyed", "keyless, full leaves"])
def test_a_root_with_a_leaf_without_identity_is_skipped_and_stays_writable(db, wd, layout):
    create_root(db, layout=layout)
    db.sql("ALTER TABLE p_b REPLICA IDENTITY NOTHING")
    wd.once()
    why = reason(wd, "p", "skipped")
    assert "p_b" in why and "replica identity" in why
    db.sql("UPDATE p SET n = 0")
    db.sql(f"ALTER TABLE p_b REPLICA IDENTITY {LAYOUTS[layout][1]}")
    wd.assert_equal("p")


def test_naming_a_root_with_a_leaf_without_identity_is_an_error(db, wd):
    create_root(db)
    db.sql("ALTER TABLE p_b REPLICA IDENTITY NOTHING")
    wd.config["tables"] = [{"name": "public.p"}]
    assert "p_b" in wd.once(code=3)
    db.sql("UPDATE p SET n = 0")


def test_a_new_leaf_of_a_keyless_root_is_writable_at_once(db, wd):
    create_root(db, layout="keyless, full leaves")
    wd.start()
    wd.sync()
    db.sql("CREATE TABLE p_c PARTITION OF p DEFAULT; INSERT INTO p VALUES (201); UPDATE p SET n = 0")
    wd.sync()
    assert "p_c" in str(wd.table("p")["left_out"])
    db.sql("UPDATE p SET n = 1; ALTER TABLE p_c REPLICA IDENTITY FULL")
    wd.assert_equal("p")


def test_a_root_is_unpublished_when_a_leaf_loses_its_identity(db, wd):
    create_root(db)
    process = wd.start()
    wd.sync()
    db.sql("ALTER TABLE p_b REPLICA IDENTITY NOTHING")
    process.wait_for_log("unpublished")
    eventually("nothing is published", lambda: not published(db))
    db.sql("UPDATE p SET n = 0")


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
@pytest.mark.parametrize("removal", ["DROP TABLE p_b", "ALTER TABLE p DETACH PARTITION p_b"])
@pytest.mark.long
def test_on_partition_drop_keep_holds_the_rows_until_resync(db, wd, removal, running):
    create_root(db)
    wd.config["tables"] = [{"name": "public.p", "on_partition_drop": "keep"}]
    if running:
        wd.start()
    wd.sync()
    db.sql(removal)
    db.sql("INSERT INTO p VALUES (4); DELETE FROM p WHERE id = 1")
    wd.sync()
    kept = [2, 3, 4, 101, 102, 103]
    assert column(wd, "p") == kept
    wd.run("verify")
    db.sql("ALTER TABLE p ALTER n TYPE bigint")
    wd.once(code=3)
    assert "resync" in reason(wd, "p", "failed")
    assert column(wd, "p") == kept
    wd.run("resync", "public.p")
    wd.assert_equal("p")
