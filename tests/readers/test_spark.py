"""Spark's Parquet reader finds the source's rows, and its parser and catalog take the SQL of `catalog`."""

import json
import os

import pytest

from harness import every_type, filters, joined
from harness.postgres import quote
from harness.scenarios import create
from harness.spark import as_json, register

DIALECT = filters.Dialect(naive="TIMESTAMP_NTZ", zoned="TIMESTAMP")
SEED = int(os.environ.get("SEED", "1"))


@pytest.mark.parametrize("target", filters.targets())
def test_random_filters_give_the_rows_of_the_source(paged, spark, target, tmp_path):
    register(spark, target, paged.location(target), tmp_path)
    drawn = filters.Filters(paged, DIALECT, SEED * 1000 + list(filters.targets()).index(target))
    drawn.assert_answers(target, target, lambda query: spark.sql(query).first(), count=13)


@pytest.mark.parametrize("calendar", ["EXCEPTION", "LEGACY"])
def test_every_type_has_its_value_whichever_calendar_spark_assumes(wd, spark, calendar, tmp_path):
    every_type.build(wd)
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInRead", calendar)
    try:
        for table in every_type.TABLES:
            register(spark, table, wd.location(table), tmp_path)
            every_type.assert_same_as_source(wd, table, as_json(spark.table(table)))
    finally:
        spark.conf.unset("spark.sql.parquet.datetimeRebaseModeInRead")


def test_each_row_group_of_a_joined_file_is_found_by_its_old_date(wd, spark):
    joined.build(wd)
    table = spark.read.parquet(*wd.location("t").open().file_uris())
    for number in range(joined.FILES):
        found = table.where(f"day = DATE '1500-01-0{number + 1}'").selectExpr("count(*)", "min(id)")
        assert as_json(found) == [[joined.ROWS, number * joined.ROWS]]


def test_old_dates_are_right_in_change_files_and_in_exported_changes(db, wd, spark):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, day date); INSERT INTO t VALUES (1, '1500-01-01')")
    wd.config["defaults"] = {"change_feed": True}
    wd.once()
    db.sql("DELETE FROM t")
    wd.once()
    exported = wd.home / "changes.parquet"
    wd.run("changes", "t", "--from", "1", "--format", "parquet", "--output", str(exported))

    for file in (exported, *wd.lake.glob("public/t/_change_data/*")):
        assert as_json(spark.read.parquet(str(file)).select("day")) == [["1500-01-01"]]


def test_the_script_has_names_that_spark_takes(db, wd, spark):
    db.sql('CREATE SCHEMA "My Shop"')
    names = [
        ("My Shop", "order lines"),
        ("public", "größe"),
        ("public", "U"),
        ("public", "u"),
        ("public", "select"),
    ]
    for rows, name in enumerate(names, 1):
        create(db, quote(*name), rows=rows)
    wd.once()

    def statements(*args):
        return json.loads(wd.run("catalog", "--dialect", "spark", "--json", *args).stdout)["statements"]

    # With no deleted row, the Parquet files are the whole table.
    for statement in statements() * 2:
        spark.sql(statement.replace("USING DELTA", "USING PARQUET"))
    for statement in statements("--at", "now"):
        spark._jsparkSession.sessionState().sqlParser().parsePlan(statement)

    schemas = [schema.name for schema in spark.catalog.listDatabases()]
    tables = [f"{s}.`{t.name}`" for s in schemas for t in spark.catalog.listTables(s) if not t.isTemporary]
    assert sorted(spark.table(table).count() for table in tables) == [1, 2, 3, 4, 5]
