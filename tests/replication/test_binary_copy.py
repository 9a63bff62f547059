"""A copy in binary stores just what the same values' text would."""

import random
import re
from functools import partial

from harness.samples import NUMBERS, STRINGS, TIMES, USER_TYPES
from harness.scenarios import assert_all_equal

BINARY = re.compile(r"(bool|int\d|float|numeric|date|timestamp|text|(var)?char|bytea|uuid|jsonb?$)")


def random_numeric(dice, digits, scale):
    whole = dice.choice([0, 1, dice.randrange(digits + 1)])
    return f"{dice.choice('+-')}{dice.randrange(10 ** min(digits, whole + scale))}e{-scale}"


def test_every_type_with_a_binary_form_is_stored_as_its_text_is(db, wd):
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
    db.sql(f"""{USER_TYPES};
               CREATE TABLE t ({", ".join(f"c{n} {kind}" for n, kind in enumerate(columns))});
               ALTER TABLE t REPLICA IDENTITY FULL; ALTER DATABASE {db.name} SET log_statement = 'all'""")
    for row in range(max(map(len, columns.values()))):
        cells = (values[row] if row < len(values) else "NULL" for values in columns.values())
        db.sql(f"INSERT INTO t VALUES ({', '.join(cells)})")

    logged = len(db.cluster.log())
    assert_all_equal(wd, ["t"])
    assert set(re.findall(r"FORMAT (\w+)", db.cluster.log()[logged:])) == {"binary"}
    wd.run("verify")
    # Without a key, the stream's text must find each row by all its values.
    db.sql("DELETE FROM t")
    assert_all_equal(wd, ["t"])
    assert wd.copies("t") == 1


def test_column_of_another_type_that_takes_a_name_after_the_snapshot_only_delays_the_copy(db, wd):
    db.sql("""CREATE TABLE a (id int PRIMARY KEY, v text);
              INSERT INTO a SELECT g, repeat('x', 100) FROM generate_series(1, 1000) g;
              CREATE TABLE b (id int PRIMARY KEY, n int, pad text, wide bigint);
              INSERT INTO b SELECT g, g, repeat('x', 200), g FROM generate_series(1, 1000) g; ANALYZE""")
    wd.config["copy"] = {"workers": 1, "max_rate": "100KB"}
    wd.spawn("run").wait_for_log("copying")

    db.sql("ALTER TABLE b DROP n; ALTER TABLE b RENAME wide TO n; ALTER TABLE b ADD wide bigint")

    assert_all_equal(wd, ["a", "b"])
