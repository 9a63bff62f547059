"""Any name that Postgres accepts is replicated, and stays a name: never SQL, never a path."""

import json
import re

from harness import oracle
from harness.postgres import quote
from harness.scenarios import churn, column, create, delta_types, folders

TABLES = [
    ("public", "Orders"),
    ("public", "orders"),
    ("public", "select"),
    ("public", "with-dash"),
    ("public", "a b"),
    ("public", "a_b"),
    ("public", "a/b"),
    ("public", "a\\b"),
    ("public", "a%2Fb"),
    ("public", "a\nb"),
    ("public", "a*b?#"),
    ("public", "größe 漢字"),
    ("public", "é" * 31),
    ("public", "it's"),
    ("public", 'x"; DROP TABLE bystander; --'),
    ("public", "x'); DROP TABLE bystander; --"),
    ("public", "."),
    ("public", ".."),
    ("public", "../../outside"),
    ("..", "outside"),
    ("a.b", "c"),
    ("a", "b.c"),
    ('My "Schema"', "t"),
    ("_waldelta", "waldelta"),
]

KEPT = ["Mixed", "select", "a_b", "a.b", "a/b", "it's", 'say"so', "größe", "1st"]
RENAMED = [
    *("a b", "a,b", "a;b", "a{b}", "a(b)", "a=b", "a\tb", "a\nb", 'x" int); DROP TABLE t; --'),
    *("_change_type", "_commit_version", "_commit_timestamp", "_rescued"),
]


def source_names(wd, target):
    """The name in Postgres of each Delta column."""
    fields = wd.location(target).open().schema().fields
    return {f.name: f.metadata.get("waldelta.source_name", f.name) for f in fields}


def test_any_table_name_gets_a_folder_of_its_own_inside_the_lake(db, wd):
    create(db, "bystander")
    for number, name in enumerate(TABLES):
        db.sql(f"CREATE SCHEMA IF NOT EXISTS {quote(name[0])}")
        create(db, quote(*name))
        db.sql(f"UPDATE {quote(*name)} SET v = '{number}'")
    wd.once()
    db.sql("".join(churn(quote(*name)) for name in TABLES))
    wd.assert_equal("bystander")

    targets = {t["target"] for t in wd.status()["tables"]} - {"public/bystander"}
    found = {TABLES[int(column(wd, target, "v")[0])]: target for target in targets}
    assert set(found) == set(TABLES)
    for name, target in found.items():
        assert re.fullmatch(r"[\w-]+(\.[0-9a-f]+)?/[\w-]+(\.[0-9a-f]+)?", target, re.ASCII), target
        assert not target.startswith("_waldelta/")
        oracle.assert_equal(db, name, wd.location(target))
    for plain in ("Orders", "orders", "select", "with-dash", "a_b"):
        assert found["public", plain] == f"public/{plain}"
    assert folders(wd) == targets | {"public/bystander"}
    assert all(wd.lake in file.parents for file in wd.home.parent.rglob("*.parquet"))
    assert all(wd.cache in file.parents for file in wd.home.parent.rglob("*.idx"))
    wd.run("verify")


def test_a_safe_folder_name_does_not_depend_on_the_other_tables(db, wd):
    create(db, '"a b"')
    wd.once()
    target = wd.table("a b")["target"]
    assert re.fullmatch(r"public/a_b\.[0-9a-f]+", target)
    create(db, '"a  b"', '"a!b"', "a_b")
    wd.run("resync", "public.a b")
    wd.once()
    assert wd.table("a b")["target"] == target
    assert wd.copies(target) == 2


def test_a_table_with_an_odd_name_can_be_chosen_in_the_configuration(db, wd):
    db.sql('CREATE SCHEMA "My Shop"')
    create(db, '"My Shop"."Order Lines"', '"My Shop"."order lines"')
    wd.config["tables"] = [{"name": "My Shop.Order Lines", "target": "shop/lines"}]
    wd.once()
    db.sql(churn('"My Shop"."Order Lines"'))
    wd.once()
    oracle.assert_equal(db, ("My Shop", "Order Lines"), wd.location("shop/lines"))
    assert folders(wd) == {"shop/lines"}


def test_columns_keep_their_names_unless_readers_would_refuse_them(db, wd):
    names = KEPT + RENAMED
    values = ", ".join(str(number) for number in range(len(names)))
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, {", ".join(f"{quote(name)} int" for name in names)});
               INSERT INTO t VALUES (1, {values}), (2, {values})""")
    wd.assert_equal("t")
    db.sql(f"INSERT INTO t VALUES (3, {values}); {churn('t')}")
    wd.assert_equal("t")
    mapping = source_names(wd, "t")
    assert [name for name, source in mapping.items() if name == source] == ["id", *KEPT]
    assert all(re.fullmatch(r"\w+", name) for name, source in mapping.items() if name != source)
    wd.run("verify")


def test_columns_that_differ_only_by_case_stay_apart(db, wd):
    db.sql("""CREATE TABLE t ("Id" int, id int, "ID" int, "_Change_Type" int, PRIMARY KEY ("Id", id));
              INSERT INTO t VALUES (1, 2, 3, 4), (2, 1, 3, 4)""")
    wd.once()
    db.sql('DELETE FROM t WHERE "Id" = 1; UPDATE t SET "ID" = 9')
    wd.assert_equal("t")
    lowered = {name.lower() for name in delta_types(wd, "t")}
    assert len(lowered) == 4 and "_change_type" not in lowered


def test_safe_column_names_outlive_new_columns_and_rebuilds(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, gone int, "a b" int); INSERT INTO t VALUES (1, 2, 3)""")
    wd.once()
    before = source_names(wd, "t")
    db.sql('ALTER TABLE t ADD a_b int, ADD "a=b" int, ADD "ID" int; UPDATE t SET "a=b" = 4, "ID" = 5')
    wd.assert_equal("t")
    assert before.items() <= source_names(wd, "t").items()
    db.sql("ALTER TABLE t DROP gone")
    wd.assert_equal("t")
    del before["gone"]
    assert before.items() <= source_names(wd, "t").items()


def test_rescued_values_are_keyed_by_the_delta_name(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, "due on" date, _rescued text);
              INSERT INTO t VALUES (1, 'infinity', 'mine')""")
    wd.once()
    db.sql("INSERT INTO t VALUES (2, 'infinity', 'mine')")
    wd.assert_equal("t")
    (safe,) = (name for name, source in source_names(wd, "t").items() if source == "due on")
    assert re.fullmatch(r"due_on_[0-9a-f]+", safe)
    assert [json.loads(text) for text in column(wd, "t", "_rescued")] == [{safe: "infinity"}] * 2


def test_odd_names_of_leaves_types_and_indexes_do_no_harm(db, wd):
    db.sql("""CREATE SCHEMA "s'"" x"; CREATE TYPE "s'"" x"."t'"" y" AS ENUM ('it''s');
              CREATE TABLE p ("k'"" z" int, v "s'"" x"."t'"" y") PARTITION BY RANGE ("k'"" z");
              CREATE TABLE "s'"" x"."l'""; --" PARTITION OF p DEFAULT;
              ALTER TABLE "s'"" x"."l'""; --" REPLICA IDENTITY FULL;
              INSERT INTO p VALUES (1, 'it''s'), (2, NULL);
              CREATE TABLE t ("k'"" z" int NOT NULL); CREATE UNIQUE INDEX "i'"" w" ON t ("k'"" z");
              ALTER TABLE t REPLICA IDENTITY USING INDEX "i'"" w"; INSERT INTO t VALUES (1)""")
    wd.once()
    db.sql("""DELETE FROM p WHERE v IS NULL; UPDATE t SET "k'"" z" = 2""")
    wd.assert_equal("p", "t")


def test_a_publication_with_an_odd_name_is_used(db, wd):
    name = """The DBA's, "own" one"""
    create(db, "t")
    db.sql(f"CREATE PUBLICATION {quote(name)} FOR TABLE t")
    wd.config["source"]["publication"] = name
    wd.once()
    db.sql(churn("t"))
    wd.assert_equal("t")
