"""`query` gives Postgres's answer, or a refusal that says why."""

import csv
import io
import json
from pathlib import Path
from random import Random

import psycopg
import pytest

from harness import dynamic
from harness.postgres import Cluster
from harness.scenarios import PG18
from harness.service import Waldelta
from harness.system import seeds

SAMPLE = r"""
    CREATE EXTENSION citext;
    CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad');
    CREATE TABLE sample (
        id int PRIMARY KEY, sm smallint, i int, b bigint, n numeric(10,3), free numeric, r real, f float8,
        flag boolean, t text, v varchar(20), c char(4), d date, ts timestamp, tz timestamptz, tm time,
        iv interval, u uuid, doc jsonb, plain json, ints int[], bytes bytea, mood mood, ci citext);
    INSERT INTO sample VALUES
        (1, 3, 7, 9000000000, 12.345, 10, 0.1, 2.5, true, 'ab', 'ab ', 'ab', '2026-01-31',
         '2026-03-29 02:30:15.25', '2026-07-01 23:30:00+00', '13:14:15', '1 day',
         'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{"user": {"name": "Zoë"}, "n": 1.50, "tags": ["a", "b"]}',
         '{"a":  [1, 2]}', '{7,2}', '\x01ff', 'sad', 'Ann'),
        (2, -2, 0, -15, -2.5, 9.12345678, -1e7, '-0', false, 'aé 100% b7', '  pad', 'x y', '2024-12-30',
         '1969-12-31 23:59:59.5', '2026-01-01 00:00:00+00', '00:00:00.5', '-1 year 2 mons 3 days -04:05:06',
         '00000000-0000-0000-0000-000000000001', '{"n": 3, "user": null}', '"text"', '{}', '', 'glad', 'ANN'),
        (3, 0, -7, 0, 0.5, -0.001, 3, -1234.5678, true, '', '', '', '1999-02-28', '2000-02-29 12:00',
         '1999-12-31 22:00:00+00', '23:59:59', '24 hours', NULL, '{"tags": []}', 'null',
         '{NULL,2}', NULL, 'ok', NULL),
        (4, 1, 7, 1, 12.345, 2, 1, 0, NULL, 'b', 'B', 'ab', '2026-01-30', '2026-03-29 03:00',
         '2026-07-02 00:00:00+00', '01:00', '36 hours', NULL, NULL, NULL, '{1}', NULL, 'ok', NULL);
    INSERT INTO sample (id) VALUES (5);
    CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    ALTER TABLE sample ADD loose text COLLATE caseless;
    UPDATE sample SET loose = ci;
    CREATE TABLE parent (id int PRIMARY KEY);
    CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
    INSERT INTO parent VALUES (1);
    INSERT INTO child VALUES (2);
    CREATE TABLE odd (id int PRIMARY KEY, day date, "Mixed Case" int, cash money, i int);
    INSERT INTO odd VALUES (1, 'infinity', 1, 10), (2, '2026-01-01', 2, 0.05)"""


def lines_of(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [line for line in lines if not line.startswith("--")]


@pytest.fixture(scope="module")
def lake(tmp_path_factory, request):
    """On the newest Postgres, since the older ones lack some of the functions."""
    cluster = Cluster(binaries=PG18)
    request.addfinalizer(cluster.destroy)
    db = cluster.init().start().create_database("functions")
    db.sql(SAMPLE)
    wd = Waldelta(db, tmp_path_factory.mktemp("functions"))
    wd.config["tables"] = [{"name": "odd", "exclude_columns": ["i"]}, {"name": "public.*"}]
    wd.once()
    wd.run("teardown", "--yes")
    return wd


def compare(wd, sql):
    names, rows = dynamic.query(wd, sql)
    with dynamic.oracle(wd.db) as connection:
        expected_names, expected = dynamic.answer(connection, sql)
    dynamic.assert_same_rows(rows, expected, sql, ordered="ORDER BY" in sql.rpartition(")")[2])
    assert names == expected_names


def mismatches(wd, expressions):
    """Tries them all in one query, and then each half by itself."""
    items = ", ".join(f"{expression} AS e{number}" for number, expression in enumerate(expressions))
    try:
        compare(wd, f"SELECT {items} FROM sample ORDER BY id")
    except (AssertionError, psycopg.Error) as error:
        if len(expressions) == 1:
            return [str(error)]
        half = len(expressions) // 2
        return mismatches(wd, expressions[:half]) + mismatches(wd, expressions[half:]) or [str(error)]
    return []


def test_scalar_functions_and_casts(lake):
    assert not (found := mismatches(lake, lines_of("expressions.sql"))), "\n\n".join(found)


@pytest.mark.parametrize("part", range(3))
def test_queries(lake, part):
    found = []
    for sql in lines_of("queries.sql")[part::3]:
        try:
            compare(lake, sql)
        except AssertionError as error:
            found.append(str(error))
    assert not found, "\n\n".join(found)


def random_pattern(random, depth=0):
    def item():
        if depth < 2 and random.random() < 0.35:
            atom = f"({random.choice(['', '', '?:'])}{random_pattern(random, depth + 1)})"
        elif random.random() < 0.1:
            return random.choice(["^", "$", r"\m", r"\y"])
        else:
            atom = random.choice(["a", "a", "b", "b", "é", ".", "[ab]", "[^a]", r"\w", r"\s", "[[:upper:]]"])
        quantifier = random.choice(["", "", "", "*", "+", "?", "{2}", "{1,2}", "{0,2}"])
        return atom + quantifier + ("?" if quantifier and random.random() < 0.2 else "")

    branches = range(random.choice([1, 1, 1, 2, 3]))
    return "|".join("".join(item() for _ in range(random.randint(1, 3))) for _ in branches)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.long
def test_random_regular_expressions_match_and_divide_as_in_postgres(new_cluster, new_waldelta, seed):
    wd = new_waldelta(db := new_cluster(binaries=PG18).create_database("cases"))
    random = Random(seed)
    db.sql('CREATE TABLE cases (id serial PRIMARY KEY, t text COLLATE "und-x-icu", p text, flags text)')
    with db.connect() as connection, connection.cursor().copy("COPY cases (t, p, flags) FROM STDIN") as copy:
        for _ in range(80):
            pattern, flags = random_pattern(random), random.choice(["", "", "", "i", "n"])
            for _ in range(6):
                copy.write_row(
                    ("".join(random.choices("aaabbéB \n", k=random.randint(0, 7))), pattern, flags)
                )
    wd.once()
    compare(
        wd,
        r"""SELECT t, p, flags, t ~ p, regexp_match(t, p, flags) a, substring(t FROM p) b,
                   regexp_replace(t, p, '<\&>', flags || 'g') c, regexp_split_to_array(t, p, flags) d
            FROM cases ORDER BY id""",
    )


REFUSED = {
    "SELECT nope FROM sample": 'column "nope" does not exist (line 1, column 8)',
    "SELECT id\nFROM  absent": 'no table "absent"',
    "SELECT id FROM sample WHERE\n  id = = 1": "(line 2, column 8)",
    "SELECT id FROM sample a, sample b": "ambiguous",
    "SELECT t, count(*) FROM sample GROUP BY i": 'column "t" must appear in GROUP BY',
    "SELECT id FROM sample WHERE count(*) > 1": "not allowed in WHERE",
    "SELECT t + 1 FROM sample": "operator +(text, integer) does not exist",
    "SELECT soundex(t) FROM sample": "function soundex(text) does not exist",
    "SELECT id FROM sample ORDER BY mood": "an enum cannot be sorted",
    "SELECT max(mood) FROM sample": "an enum cannot be sorted",
    "SELECT id FROM sample WHERE ci = 'ann'": "citext",
    "SELECT id FROM sample WHERE loose = 'ann'": "nondeterministic collation",
    "SELECT DISTINCT loose::text FROM sample": "nondeterministic collation",
    "SELECT concat(loose) FROM sample": "nondeterministic collation",
    "SELECT max(loose) FROM sample": "nondeterministic collation",
    "SELECT count(*) FROM parent": "Write ONLY parent",
    "SELECT DISTINCT doc FROM sample": "jsonb cannot be compared",
    "SELECT free::text FROM sample": "decimal places",
    "SELECT (n / 3) || '%' FROM sample": "decimal places",
    "SELECT to_char(d, 'J') FROM sample": "pattern",
    "SELECT tz AT TIME ZONE 'CET' FROM sample": "time zone",
    "SELECT row_number() OVER () FROM (SELECT * FROM sample ORDER BY id) s": "ORDER BY of its own",
    "SELECT day FROM odd": "_rescued",
    "SELECT cash / 3 FROM odd": "money",
    "SELECT id FROM sample WHERE i IN (SELECT i FROM odd)": "not in the lake",
    "SELECT DISTINCT ARRAY[f] FROM sample": "cannot be compared",
    "WITH RECURSIVE r (n) AS (SELECT iv FROM sample UNION SELECT n FROM r) SELECT * FROM r": "UNION ALL",
    "WITH r AS (SELECT random() AS x FROM sample) SELECT x FROM r a JOIN r b USING (x)": "volatile",
    "SELECT x IN (SELECT x FROM sample) FROM (SELECT random() AS x FROM sample) q": "volatile",
    "SELECT sum(i) OVER (ORDER BY id ROWS BETWEEN 2 FOLLOWING AND 1 FOLLOWING) FROM sample": "after its end",
    "SELECT regexp_replace(t, 'a(?=b)', '') FROM sample": "lookaround",
    "SELECT t ~ '(a)\\1' FROM sample": "back reference",
    "SELECT t ~ repeat('(', 200) FROM sample": "100 levels",
    "SELECT t ~ '((a{255}){255}){255}' FROM sample": "too many parts",
    "SELECT regexp_match(t, repeat('\\w*b*?', 150) || '(c)') FROM sample": "too many parts",
    "SELECT t LIKE 'a' ESCAPE NULL FROM sample": "one character",
    "SELECT INTERVAL '1.5' WEEK": "write an interval like",
    "SELECT regexp_match(t, 'a', 'g') FROM sample": "flag",
    "SELECT regexp_instr(t, 'a', 0) FROM sample": "out of range",
    "SELECT (id, t) FROM sample": "a row as a value",
    "SELECT exp(100.0)": "38 digits",
    "SELECT 10 / i FROM sample": "division by zero",
    "SELECT 1.0 / f FROM sample": "division by zero",
    "SELECT i * 2147483647 FROM sample": "out of range",
    "SELECT b * b FROM sample": "out of range",
    f"SELECT sum(b::numeric(38,0) * {10**28}) FROM sample, (VALUES (1), (2)) v": "38 digits",
    "SELECT t::int FROM sample": "not valid input for type integer",
    "SELECT d + 3000000 FROM sample": "years 1 to 9999",
    "SELECT (SELECT id FROM sample)": "more than one row",
    "SELECT repeat(t, 2000000000) FROM sample": "16 MiB",
    "SELECT generate_series(1, 2000000000)": "at most",
    "DELETE FROM sample": "one SELECT",
    "CREATE TABLE t AS SELECT 1": "one SELECT",
    "COPY sample TO 'file'": "one SELECT",
    "SELECT 1; SELECT 2": "one SELECT",
    "SELECT * INTO other FROM sample": "one SELECT",
    "WITH gone AS (DELETE FROM sample RETURNING id) SELECT * FROM gone": "one SELECT",
    "SELECT * FROM 'file.parquet'": "no table",
    'SELECT * FROM "../lake/public/sample"': "no table",
    "SELECT * FROM read_csv('file')": "not supported",
    "SELECT " + "(" * 5000 + "1" + ")" * 5000: "nested too deeply",
    "SELECT id" + " + 1" * 5000 + " FROM sample": "operators in a row",
    "SELECT id" + " + 1" * 500 + " FROM sample": "nested more than 200",
    "SELECT 1" + ", 1" * 30000: "more than 20000",
    "SELECT " + "nullif(" * 30 + "id" + ", 1)" * 30 + " FROM sample": "too large",
    "WITH t0 AS (SELECT 1)"
    + "".join(f", t{n + 1} AS (SELECT * FROM t{n} UNION ALL SELECT * FROM t{n})" for n in range(40))
    + " SELECT * FROM t40": "operators",
    "SELECT " + "CASE WHEN " * 40: "syntax error",
}


def test_what_would_differ_or_do_harm_is_refused(lake):
    answers = {sql: lake.run("query", sql, code=None) for sql in REFUSED}
    assert {sql[:80]: it.stderr for sql, it in answers.items() if REFUSED[sql] not in it.stderr} == {}
    assert {(it.returncode, it.stdout) for it in answers.values()} == {(2, "")}


def test_a_query_that_reads_rescued_takes_the_column_as_stored(lake):
    assert dynamic.query(lake, "SELECT day::text, _rescued ->> 'day' AS exact FROM odd WHERE id = 1")[1] == [
        ("9999-12-31", "infinity")
    ]


def test_formats(lake):
    sql = "SELECT id, n, '=' || t AS text FROM sample WHERE id IN (1, 5) ORDER BY id"
    assert (
        lake.run("query", sql).stdout == "id       n  text\n--  ------  ----\n 1  12.345  =ab\n 5\n(2 rows)\n"
    )
    lines = lake.run("query", sql, "--format", "jsonl").stdout.splitlines()
    assert list(map(json.loads, lines)) == [
        {"id": 1, "n": 12.345, "text": "=ab"},
        {"id": 5, "n": None, "text": None},
    ]
    text = lake.run("query", sql, "--format", "csv", "--escape-formulas").stdout
    assert list(csv.reader(io.StringIO(text))) == [
        ["id", "n", "text"],
        ["1", "12.345", "'=ab"],
        ["5", "", ""],
    ]
    assert lake.run("query", sql + " LIMIT 0", "--format", "csv").stdout == "id,n,text\n"
