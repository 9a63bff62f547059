"""A copy or a backlog in binary stores just what the same values' text would."""

import random
import re
from functools import partial

import pytest

from harness.samples import NUMBERS, STRINGS, TIMES, USER_TYPES
from harness.scenarios import assert_all_equal
from harness.shortcuts import READ_IN_BULK, read_in_bulk
from harness.targets import configure, set_mask_key

BINARY = re.compile(r"(bool|int\d|float|numeric|date|timestamp|text|(var)?char|bytea|uuid|jsonb?$)")


def random_numeric(dice, digits, scale):
    whole = dice.choice([0, 1, dice.randrange(digits + 1)])
    return f"{dice.choice('+-')}{dice.randrange(10 ** min(digits, whole + scale))}e{-scale}"


def binary_columns():
    """Literals by type."""
    dice, count = random.Random(1), 300
    days = partial(dice.randint, -2_451_000, 5_000_000)
    samples = [*NUMBERS, *TIMES, *STRINGS]
    columns = {one.postgres: one.literals() for one in samples if BINARY.match(one.postgres)}
    columns["mood"] = ["'so, so'", "''"]
    columns["float8"].append("'Infinity'::float8 - 'Infinity'")
    for digits, scale in [(1, 0), (4, 4), (9, 3), (16, 2), (18, 5), (19, 0), (20, 1), (38, 18)]:
        columns[f"numeric({digits},{scale})"] = [random_numeric(dice, digits, scale) for _ in range(count)]
    columns["numeric"] += [f"{dice.randrange(10**9)}e{dice.randint(-30, 30)}" for _ in range(count)]
    columns["date"] += [f"date '2000-01-01' + {days()}" for _ in range(count)]
    for kind in ("timestamp", "timestamptz"):
        steps = [f"{days()} days {dice.randrange(10**8)} ms" for _ in range(count)]
        columns[kind] += [f"{kind} '2000-01-01' + interval '{step}'" for step in steps]
    return columns


def create(db, columns):
    db.sql(f"""{USER_TYPES};
               CREATE TABLE t ({", ".join(f"c{n} {kind}" for n, kind in enumerate(columns))});
               ALTER TABLE t REPLICA IDENTITY FULL; ALTER DATABASE {db.name} SET log_statement = 'all'""")


def insert(db, columns):
    for row in range(max(map(len, columns.values()))):
        cells = (values[row] if row < len(values) else "NULL" for values in columns.values())
        db.sql(f"INSERT INTO t VALUES ({', '.join(cells)})")


def test_every_type_with_a_binary_form_is_stored_as_its_text_is(db, wd):
    create(db, columns := binary_columns())
    insert(db, columns)

    logged = len(db.cluster.log())
    assert_all_equal(wd, ["t"])
    assert set(re.findall(r"FORMAT (\w+)", db.cluster.log()[logged:])) == {"binary"}
    wd.run("verify")
    # Without a key, the stream's text must find each row by all its values.
    db.sql("DELETE FROM t")
    assert_all_equal(wd, ["t"])
    assert wd.copies("t") == 1


@pytest.mark.parametrize("has_floats", [False, True])
@pytest.mark.long
def test_backlog_is_read_in_binary_only_where_that_gives_the_servers_very_text(db, wd, has_floats):
    columns = {kind: it for kind, it in binary_columns().items() if has_floats or "float" not in kind}
    create(db, columns)
    read_in_bulk(db, "1MB")
    set_mask_key(wd, "a mask key for the tests")
    configure(wd, "t")
    configure(wd, "t", "hashed", mask={f"c{n}": "hash" for n in range(len(columns))})
    wd.once()
    insert(db, columns)

    logged = len(db.cluster.log())
    assert READ_IN_BULK in wd.once()
    assert set(re.findall(r"'binary', E?'(\w+)'", db.cluster.log()[logged:])) == {str(not has_floats).lower()}
    wd.assert_equal("t")
    wd.run("verify")


def test_column_of_another_type_that_takes_a_name_after_the_snapshot_only_delays_the_copy(db, wd):
    db.sql("""CREATE TABLE a (id int PRIMARY KEY, v text);
              INSERT INTO a SELECT g, repeat('x', 100) FROM generate_series(1, 1000) g;
              CREATE TABLE b (id int PRIMARY KEY, n int, pad text, wide bigint);
              INSERT INTO b SELECT g, g, repeat('x', 200), g FROM generate_series(1, 1000) g; ANALYZE""")
    wd.config["copy"] = {"workers": 1, "max_rate": "100KB"}
    wd.spawn("run").wait_for_log("copying")

    db.sql("ALTER TABLE b DROP n; ALTER TABLE b RENAME wide TO n; ALTER TABLE b ADD wide bigint")

    assert_all_equal(wd, ["a", "b"])
