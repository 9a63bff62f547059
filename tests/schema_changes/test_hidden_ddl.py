"""Sequences of DDL that leave little trace in the catalog."""

import psycopg
import pytest

from harness.scenarios import PG18, column

ROOT = """CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
          CREATE TABLE p_a PARTITION OF p FOR VALUES FROM (0) TO (100);
          INSERT INTO p VALUES (1, 'a')"""


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
def test_attaching_a_filled_partitioned_table_brings_its_rows(db, wd, running):
    db.sql(ROOT)
    if running:
        wd.start()
    wd.sync()
    db.sql("""CREATE TABLE m (id int PRIMARY KEY, v text) PARTITION BY HASH (id);
              CREATE TABLE m0 PARTITION OF m FOR VALUES WITH (MODULUS 1, REMAINDER 0);
              INSERT INTO m VALUES (101, 'loaded')""")
    db.sql("ALTER TABLE p ATTACH PARTITION m FOR VALUES FROM (100) TO (200)")
    wd.assert_equal("p")


def test_writes_to_a_detached_partition_leave_the_kept_rows_alone(db, wd):
    db.sql(ROOT)
    db.sql("CREATE TABLE p_b PARTITION OF p DEFAULT; INSERT INTO p VALUES (101, 'b'), (102, 'b')")
    wd.config["defaults"] = {"on_partition_drop": "keep"}
    wd.once()
    db.sql("ALTER TABLE p DETACH PARTITION p_b")
    wd.once()
    db.sql("DELETE FROM p_b; INSERT INTO p_b VALUES (1, 'never in p')")
    wd.once()
    assert (column(wd, "p"), column(wd, "p", "v")) == ([1, 101, 102], ["a", "b", "b"])


def test_a_leaf_that_was_made_and_detached_leaves_no_rows_in_its_root(db, wd):
    db.sql(ROOT)
    db.sql("CREATE PUBLICATION dba FOR ALL TABLES WITH (publish_via_partition_root)")
    wd.config["source"]["publication"] = "dba"
    wd.once()
    db.sql("CREATE TABLE p_b PARTITION OF p DEFAULT; INSERT INTO p VALUES (101, 'b')")
    db.sql("ALTER TABLE p DETACH PARTITION p_b")
    wd.assert_equal("p_b", "p")


def test_a_table_that_was_a_partition_for_a_while_gets_its_changes(db, wd):
    db.sql(ROOT)
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    db.sql("CREATE PUBLICATION dba FOR ALL TABLES WITH (publish_via_partition_root)")
    wd.config["source"]["publication"] = "dba"
    wd.once()
    db.sql("ALTER TABLE p ATTACH PARTITION t DEFAULT")
    db.sql("INSERT INTO p VALUES (101, 'b')")
    db.sql("ALTER TABLE p DETACH PARTITION t")
    wd.assert_equal("t", "p")


MIGRATIONS = {
    "enum_array": [
        "ALTER TABLE t ADD w mood[]; UPDATE t SET w = '{sad}'",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
    ],
    "composite": ["ALTER TABLE t ADD w pair; UPDATE t SET w = (1, 2)", "ALTER TYPE pair DROP ATTRIBUTE a"],
    "label_reused": [
        "ALTER TYPE mood ADD VALUE 'new'",
        "UPDATE t SET m = 'new'",
        "ALTER TYPE mood RENAME VALUE 'new' TO 'old'; ALTER TYPE mood ADD VALUE 'new'",
    ],
}


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_a_type_that_is_altered_after_its_first_use_is_noticed(db, wd, migration):
    db.sql("""CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a int, b int);
              CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)""")
    if migration == "label_reused":
        db.sql("ALTER TABLE t ADD m mood")
    wd.once()
    for transaction in MIGRATIONS[migration]:
        db.sql(transaction)
    wd.assert_equal("t")


def test_a_column_that_only_a_leaf_generates_is_not_streamed_as_null(db, wd):
    db.sql("""CREATE TABLE p (id int PRIMARY KEY, twice int) PARTITION BY RANGE (id);
              CREATE TABLE p_a (id int NOT NULL, twice int GENERATED ALWAYS AS (id * 2) STORED)""")
    attach = "ALTER TABLE p ATTACH PARTITION p_a DEFAULT"
    if db.cluster.version >= 16:
        with pytest.raises(psycopg.errors.DatatypeMismatch):
            db.sql(attach)
    else:
        db.sql(attach)
        wd.once()
        assert (wd.table("p")["state"], "generated" in wd.table("p")["reason"]) == ("skipped", True)


def test_duplicates_while_an_identity_index_was_away_are_told_apart(db, wd):
    db.sql("""CREATE TABLE t (id int NOT NULL, v text); CREATE UNIQUE INDEX i ON t (id);
              ALTER TABLE t REPLICA IDENTITY USING INDEX i; INSERT INTO t VALUES (1, 'old')""")
    wd.once()
    db.sql("""ALTER TABLE t REPLICA IDENTITY FULL; DROP INDEX i;
              INSERT INTO t VALUES (1, 'new'); DELETE FROM t WHERE v = 'old';
              CREATE UNIQUE INDEX i ON t (id); ALTER TABLE t REPLICA IDENTITY USING INDEX i""")
    wd.assert_equal("t")


def test_a_publication_from_before_postgres_18_does_not_break_updates(new_cluster, new_waldelta):
    db = new_cluster(binaries=PG18).create_database("app")
    wd = new_waldelta(db)
    db.sql("CREATE TABLE first (id int PRIMARY KEY)")
    wd.once()
    # As pg_upgrade leaves a publication that was made on 14 to 17.
    db.sql("ALTER PUBLICATION waldelta SET (publish_generated_columns = none)")
    db.sql("""CREATE TABLE t (id int, twice int GENERATED ALWAYS AS (id * 2) STORED);
              ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1); UPDATE t SET id = 2""")
    wd.once()
    db.sql("UPDATE t SET id = 3")


def test_one_label_that_is_not_utf8_fails_only_its_table(new_cluster, new_waldelta):
    db = new_cluster().create_database("app", "ENCODING 'SQL_ASCII' TEMPLATE template0")
    wd = new_waldelta(db)
    db.sql("CREATE TABLE good (id int PRIMARY KEY); INSERT INTO good VALUES (1)")
    db.sql(r"CREATE TYPE drink AS ENUM (E'caf\xe9'); CREATE TABLE bad (id int PRIMARY KEY, d drink)")
    log = wd.run("run", "--once", code=None).stderr
    assert (wd.lake / "public/good").exists(), log


@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
def test_a_table_that_was_written_to_before_it_was_attached_streams_afterwards(db, wd, running):
    """Postgres 14 goes on taking such a table for unpublished."""
    db.sql(ROOT)
    wd.config["tables"] = [{"name": "p"}]
    wd.once()
    if running:
        wd.start()
    db.sql("CREATE TABLE late (id int PRIMARY KEY, v text); INSERT INTO late VALUES (101, 'before')")
    db.sql("ALTER TABLE p ATTACH PARTITION late DEFAULT")
    if not running:
        wd.start()
    wd.assert_equal("p")
    db.sql("INSERT INTO p VALUES (102, 'after')")
    wd.assert_equal("p")
