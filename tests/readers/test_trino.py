"""Trino runs the SQL that `catalog` prints, and finds the source's rows. `SEED` picks the filters."""

import os
import re

import pytest

from harness import every_type, filters, joined
from harness.postgres import quote
from harness.scenarios import create
from harness.trino import TrinoError

DIALECT = filters.Dialect(naive="TIMESTAMP", zoned="TIMESTAMP", nan_is_greatest=False)
PARTITIONED_WITH_VECTORS = ["mirror_partitioned", "soft_delete_partitioned", "history_partitioned"]
SEED = int(os.environ.get("SEED", "1"))


@pytest.mark.parametrize("target", filters.targets())
def test_random_filters_give_the_rows_of_the_source(paged, trino, target):
    trino.register(paged, only=target)
    drawn = filters.Filters(paged, DIALECT, SEED * 1000 + list(filters.targets()).index(target))
    refused = []

    def ask(query):
        try:
            return trino.sql(query)[0]
        except TrinoError as error:
            # Before 446, Trino fails on a partition column of a file that has a deletion vector.
            assert target in PARTITIONED_WITH_VECTORS and re.search(r"out of bounds.*\bpart\b", str(error))
            refused.append(query)

    drawn.assert_answers(target, f"public.{target}", ask, count=39)
    assert len(refused) < 10


def test_every_type_has_its_value(wd, trino):
    every_type.build(wd)
    trino.register(wd)
    for table in every_type.TABLES:
        # Trino has Delta's `timestamp` in milliseconds.
        rows = trino.sql(f"SELECT * FROM public.{table}")
        every_type.assert_same_as_source(wd, table, rows, every_type.in_milliseconds)


def test_rows_keep_their_numbers_when_a_filter_could_skip_pages(db, wd, trino):
    create(db, "t", rows=100_000)
    wd.once()
    db.sql("UPDATE t SET v = 'new' WHERE id = 50000; DELETE FROM t WHERE id = 50001")
    wd.once()
    trino.register(wd)

    found = trino.sql("SELECT * FROM public.t WHERE id BETWEEN 50000 AND 50002 ORDER BY id")

    assert found == [[50000, "new"], [50002, "v50002"]]


def test_each_row_group_of_a_joined_file_is_found_by_its_statistics(wd, trino):
    joined.build(wd)
    trino.register(wd)
    for number in range(joined.FILES):
        found = trino.sql(f"SELECT count(*), min(id) FROM public.t WHERE price = {number - 3}")
        assert found == [[joined.ROWS, number * joined.ROWS]]


@pytest.mark.parametrize("rate", ["0.123456789012345678", "0.123456789012345671", "-12345678901234567890.5"])
def test_a_decimal_that_is_its_files_bound_is_found(db, wd, trino, rate):
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, rate numeric(38,18)); INSERT INTO t VALUES (1, {rate})")
    wd.once()
    trino.register(wd)
    assert trino.sql(f"SELECT id FROM public.t WHERE rate = DECIMAL '{rate}'") == [[1]]


def test_the_script_can_be_run_again_and_beside_that_of_a_cut(db, wd, trino):
    db.sql('CREATE SCHEMA "My Shop"')
    names = [("public", "t"), ("My Shop", "größe 2"), ("public", "a$b"), ("public", "U"), ("public", "u")]
    for rows, name in enumerate(names, 1):
        create(db, quote(*name), rows=rows)
    wd.once()

    for at in ([], [], ["--at", "now"], ["--at", "now"], []):
        if not at:
            trino.register(wd)
            continue
        # This release has no time travel, which only the views at the script's end need.
        with pytest.raises(TrinoError, match="does not support versioned tables, in: CREATE OR REPLACE VIEW"):
            trino.register(wd, *at)

    tables = trino.sql("SELECT table_schema, table_name FROM information_schema.tables")
    ours = [quote(*name) for name in tables if name[0] != "information_schema"]
    assert sorted(trino.sql(f"SELECT count(*) FROM {name}")[0][0] for name in ours) == [1, 2, 3, 4, 5]
    db.sql("ALTER TABLE t ADD n int; UPDATE t SET n = 7")
    wd.once()
    assert trino.sql("SELECT n FROM public.t") == [[7]]


def test_the_script_stops_before_it_would_drop_a_table_of_trinos_own(db, wd, trino):
    create(db, "t")
    wd.once()
    trino.sql("CREATE SCHEMA public")
    trino.sql("CREATE TABLE public.t AS SELECT 'precious' AS v")

    with pytest.raises(TrinoError, match="public.t exists, and is not known"):
        trino.register(wd)

    assert trino.sql("SELECT * FROM public.t") == [["precious"]]
