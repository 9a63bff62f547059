"""Every type's values arrive exactly, by copy and by stream, or are rescued."""

import json
import shutil
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from harness import oracle
from harness.samples import AWKWARD, GROUPS, NUMBERS, TIMES, USER_TYPES, sample, text
from harness.scenarios import PG18, assert_all_equal, churn, column, create, delta_types, reason


def round_trip(wd, samples):
    """Puts each value, alone and in an array, into a keyed and a keyless table, by copy and by stream.

    The keyless table finds its rows by all their values, so its deletes show that each type's text from
    the stream gives the same key as what was stored, also after the index was rebuilt from the files.
    """
    db, columns, types = wd.db, {}, {"id": "integer"}
    for one in samples:
        name = "".join(c if c.isalnum() else "_" for c in f"a_{one.postgres}")
        columns[name] = (one.postgres, one.literals())
        types[name] = one.delta
        if not one.postgres.endswith("[]"):
            elements = [*one.literals(), f"NULL::{one.postgres}"]
            kind = f"{one.postgres}[]"
            # By way of text, since ARRAY[] would take a vector or a domain over an array for a dimension.
            arrays = [f"ARRAY[{'::text, '.join(part)}::text]" for part in (elements[:1], elements)]
            cast = f"::{kind}" if one.postgres == "box" else f"::text::{kind}"
            columns[f"{name}_list"] = (kind, [array + cast for array in arrays] + ["'{}'"])
            types[f"{name}_list"] = f"array<{one.delta}>"
    count = max(len(values) for _, values in columns.values()) + 1

    def insert(first):
        for row in range(count):
            cells = ", ".join(values[row] if row < len(values) else "NULL" for _, values in columns.values())
            for table in tables:
                db.sql(f"INSERT INTO {table} VALUES ({first + row}, {cells})")

    tables = ("keyed", "keyless")
    definitions = ", ".join(f"{name} {kind}" for name, (kind, _) in columns.items())
    db.sql(f"""CREATE TABLE keyed (id int PRIMARY KEY, {definitions});
               CREATE TABLE keyless (LIKE keyed); ALTER TABLE keyless REPLICA IDENTITY FULL""")
    insert(0)
    insert(100)
    assert_all_equal(wd, tables)
    insert(200)
    db.sql("UPDATE keyed SET id = id + 300 WHERE id < 100; UPDATE keyless SET id = id + 300 WHERE id < 100")
    assert_all_equal(wd, tables)
    shutil.rmtree(wd.cache)
    db.sql("DELETE FROM keyed WHERE id < 300; DELETE FROM keyless WHERE id < 300")
    assert_all_equal(wd, tables)
    for table in tables:
        assert {n: t for n, t in delta_types(wd, table).items() if n != "_rescued"} == types
        assert wd.copies(table) == 1
    wd.run("verify")


def by_copy_and_by_stream(wd, postgres, texts):
    """Replicates `t (id, v)` with the values twice over, and returns each one's column and rescued text."""
    rows = "INSERT INTO t SELECT {} + i, v::{} FROM unnest(%s::text[]) WITH ORDINALITY u (v, i)"
    wd.db.sql(f"CREATE TABLE t (id int PRIMARY KEY, v {postgres})")
    for first in (0, 100):
        wd.db.sql(rows.format(first, postgres), [list(texts)])
        wd.once()
    found = [
        (row["v"], json.loads(row.get("_rescued") or "{}").get("v"))
        for row in wd.location("t").query("SELECT * FROM t ORDER BY id").to_pylist()
    ]
    assert found[: len(texts)] == found[len(texts) :]
    return dict(zip(texts, found[: len(texts)], strict=True))


def recreate(db, options):
    db.close()
    admin = db.cluster.database()
    admin.sql(f"DROP DATABASE {db.name} WITH (FORCE)")
    admin.sql(f"CREATE DATABASE {db.name} TEMPLATE template0 {options}")
    admin.close()


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.long
def test_each_type_arrives_exactly_and_as_its_delta_type(db, wd, group):
    db.sql(USER_TYPES)
    round_trip(wd, GROUPS[group])


def test_extension_types_and_those_of_newer_servers_arrive_exactly(new_cluster, new_waldelta):
    db = new_cluster(binaries=PG18).database()
    db.sql("CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE EXTENSION vector")
    samples = [
        text("hstore", "", r'a=>1, "b c"=>NULL, "\""=>"\\"'),
        text("citext", "MiXeD", *AWKWARD),
        text("vector(3)", "[1,0.1,-3e20]"),
        text("halfvec", "[1,0.1]"),
        text("sparsevec", "{1:1,3:0.5}/5"),
        sample("numeric(5,-2)", "decimal(7,0)", "0", "12345", "-9999900", "NaN"),
        sample("numeric(3,5)", "decimal(5,5)", "0.00123", "-0.00999"),
        text("numeric(30,-10)", "1e39"),
        text("numeric(2,50)", "1e-50"),
        text("interval", "infinity", "-infinity"),
    ]
    round_trip(new_waldelta(db), samples)


def test_odd_values_serve_as_keys(db, wd):
    db.sql(USER_TYPES)
    keys = {
        "exact": text("numeric", "1.10", "1e70", "NaN", "Infinity", "-Infinity"),
        "wide": text("numeric(60,4)", "1", "1e55", "NaN"),
        "fixed": sample("numeric(5,2)", "decimal(5,2)", "0", "1", "NaN"),
        "floats": sample("float8", "double", "-0", "0.1", "NaN", "Infinity"),
        "days": TIMES[0],
        "moments": TIMES[1],
        "strings": text("text", *AWKWARD),
        "padded": text("char(3)", "", "a"),
        "bytes": sample("bytea", "binary", "", r"\x00", r"\x0000"),
        "labels": text("mood", "", "NULL"),
        "lists": sample("int4[]", "", "{}", "{NULL}", "{1,2}", "[0:1]={1,2}", "{{1,2}}", "{{1},{2}}"),
    }
    for table, key in keys.items():
        db.sql(f"""CREATE TABLE {table} (k {key.postgres} PRIMARY KEY, n serial);
                   INSERT INTO {table} VALUES ({"), (".join(key.literals())})""")
    wd.once()
    for change in ("UPDATE {} SET n = n + 100 WHERE n % 2 = 0", "DELETE FROM {} WHERE n % 2 = 1"):
        db.sql(";".join(map(change.format, keys)))
        assert_all_equal(wd, keys)
        shutil.rmtree(wd.cache)
    assert [table for table in keys if wd.copies(table) != 1] == []


def test_a_key_that_changes_to_an_equal_value_with_other_text_leaves_one_row(db, wd):
    db.sql("""CREATE TABLE t (n numeric, f float8, i interval, PRIMARY KEY (n, f, i));
              INSERT INTO t VALUES (1.0, 0, '1 day')""")
    wd.once()
    for change in ("n = 1.00", "f = '-0'", "i = '24 hours'"):
        db.sql(f"UPDATE t SET {change}")
    wd.assert_equal("t")


LAST = datetime.max
RESCUES = {
    "numeric(5,2)": {"NaN": None},
    "date": {"infinity": date.max, "10000-01-01": date.max, "-infinity": date.min, "0044-03-15 BC": date.min},
    "timestamp": {
        "infinity": LAST,
        "10000-01-01 00:00:00": LAST,
        "-infinity": datetime.min,
        "0001-12-31 23:59:59 BC": datetime.min,
    },
    "timestamptz": {
        "infinity": LAST.replace(tzinfo=UTC),
        "0044-03-15 12:00:00+00 BC": datetime.min.replace(tzinfo=UTC),
    },
    "int[]": {"{{1,2},{3,4}}": None, "[0:1]={1,2}": [1, 2]},
    "numeric(5,2)[]": {"{1.50,NaN}": [Decimal("1.5"), None]},
    "date[]": {"{2024-01-31,infinity}": [date(2024, 1, 31), date.max]},
}


@pytest.mark.parametrize("postgres", RESCUES)
def test_a_rescued_value_leaves_null_or_the_nearest_bound_in_its_column(wd, postgres):
    held = RESCUES[postgres]
    found = by_copy_and_by_stream(wd, postgres, held)
    assert found == {exact: (held[exact], exact) for exact in held}


def test_the_rescued_column_comes_on_first_need_and_empties_with_the_value(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, n numeric(5,2), d date);
              INSERT INTO t VALUES (1, 1, '2024-01-31'), (2, 2, '2024-01-31')""")
    wd.once()
    assert "_rescued" not in delta_types(wd, "t")
    db.sql("UPDATE t SET n = 'NaN', d = 'infinity' WHERE id = 2")
    wd.assert_equal("t")
    assert delta_types(wd, "t")["_rescued"] == "string"
    plain, rescued = column(wd, "t", "_rescued")
    assert (plain, json.loads(rescued)) == (None, {"n": "NaN", "d": "infinity"})
    db.sql("ALTER TABLE t ADD w int; UPDATE t SET n = NULL, d = NULL, w = 1")
    wd.assert_equal("t")
    assert column(wd, "t", "_rescued") == [None, None]
    assert wd.copies("t") == 1


@pytest.mark.parametrize(
    ("postgres", "chosen", "fitting", "rescued"),
    [
        (
            "numeric",
            "decimal(10,2)",
            {"1.5": Decimal("1.5"), "-2.500": Decimal("-2.5")},
            ["1.005", "100000000"],
        ),
        ("numeric", "long", {"-9223372036854775808": -(2**63)}, ["9223372036854775808", "1.5", "NaN"]),
        ("numeric(60,4)", "decimal(38,4)", {"7": Decimal(7)}, ["1" + "0" * 34 + ".0000"]),
        ("numeric", "double", {"0.5": 0.5, "-1024": -1024.0}, ["1" + "0" * 400]),
        ("numeric(5,2)", "string", {"1.5": "1.50", "NaN": "NaN"}, []),
        ("date", "string", {"infinity": "infinity", "2024-01-31": "2024-01-31"}, []),
        ("int[]", "string", {"{{1},{2}}": "{{1},{2}}"}, []),
        ("bytea", "string", {"ab": r"\x6162"}, []),
        ("timestamp", "timestamp", {"2024-01-31 12:00": datetime(2024, 1, 31, 12, tzinfo=UTC)}, ["infinity"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.long
def test_the_types_option_sets_the_type_and_rescues_the_rest(wd, postgres, chosen, fitting, rescued):
    wd.config["tables"] = [{"name": "public.t", "types": {"v": chosen}}]
    found = by_copy_and_by_stream(wd, postgres, [*fitting, *rescued])
    assert delta_types(wd, "t")["v"] == chosen
    assert [found[exact] for exact in fitting] == [(value, None) for value in fitting.values()]
    assert [found[exact][1] for exact in rescued] == rescued
    wd.run("verify")


def test_a_retyped_key_finds_the_rows_that_did_not_fit(db, wd):
    db.sql("""CREATE TABLE t (k numeric PRIMARY KEY, id int);
              INSERT INTO t VALUES (1, 1), (1.25, 2), (1.5, 3), ('NaN', 4), (1e30, 5)""")
    wd.config["tables"] = [{"name": "public.t", "types": {"k": "decimal(18,0)"}}]
    wd.once()
    shutil.rmtree(wd.cache)
    db.sql("DELETE FROM t WHERE id IN (2, 4); UPDATE t SET id = 30 WHERE id = 3")
    wd.once()
    assert column(wd, "t") == [1, 5, 30]
    assert wd.copies("t") == 1


def test_a_change_of_the_types_option_rebuilds_only_that_table(db, wd):
    create(db, "t", "other")
    wd.once()
    wd.config["tables"] = [{"name": "public.t", "types": {"id": "string"}}, {"name": "public.other"}]
    wd.once()
    assert column(wd, "t") == ["1", "2", "3"]
    assert (wd.copies("t"), wd.copies("other")) == (2, 1)


@pytest.mark.parametrize(
    "types",
    [{"amount": "double"}, {"note": "long"}, {"amount": "decimal(39,0)"}, {"amount": "varchar"}],
    ids=["rounds a key", "not numeric", "too wide", "unknown type"],
)
def test_an_unusable_types_option_is_refused(db, wd, types):
    db.sql("CREATE TABLE t (amount numeric PRIMARY KEY, note text); INSERT INTO t VALUES (1, 'a')")
    wd.config["tables"] = [{"name": "public.t", "types": types}]
    done = wd.run("run", "--once", code=None)
    assert done.returncode in (2, 3)
    assert next(iter(types)) in done.stderr
    assert not (wd.lake / "public/t/_delta_log").exists()


def test_the_databases_own_output_settings_change_nothing(db, wd):
    db.sql(USER_TYPES)
    for setting in [
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = sql_standard",
        "TimeZone = 'Asia/Kathmandu'",
        "bytea_output = escape",
        "extra_float_digits = -5",
        "client_encoding = LATIN1",
        "standard_conforming_strings = off",
        "search_path = public, pg_catalog",
    ]:
        db.sql(f"ALTER DATABASE {db.name} SET {setting}")
    others = {"text", "bytea", "tstzrange", "point", "nest", "regclass"}
    round_trip(wd, NUMBERS + TIMES + [s for group in GROUPS.values() for s in group if s.postgres in others])


@pytest.mark.long
def test_money_keeps_its_amount_under_other_locales(new_cluster, new_waldelta, monkeypatch):
    digits = {"de_DE": 2, "ja_JP": 0, "ar_KW": 3}
    cluster = new_cluster(start=False)
    for locale in digits:
        subprocess.run(
            ["localedef", "-i", locale, "-f", "UTF-8", cluster.home / f"{locale}.UTF-8"], check=True
        )
    monkeypatch.setenv("LOCPATH", str(cluster.home))
    cluster.init().start()
    for locale, scale in digits.items():
        db = cluster.create_database(locale.lower())
        db.sql(f"ALTER DATABASE {db.name} SET lc_monetary = '{locale}.UTF-8'")
        db.close()
        wd = new_waldelta(db)
        wd.config["name"] = db.name
        db.sql("CREATE TABLE t (id int PRIMARY KEY, v money, list money[])")
        amount = round(Decimal("-1234567.891"), scale)
        for row in (1, 2):
            db.sql(f"INSERT INTO t SELECT {row}, m, ARRAY[m] FROM CAST(({amount})::numeric AS money) m")
            wd.once()
        assert delta_types(wd, "t")["v"] == f"decimal(19,{scale})"
        assert (column(wd, "t", "v"), column(wd, "t", "list")) == ([amount] * 2, [[amount]] * 2)


@pytest.mark.parametrize(
    ("encoding", "word"), [("LATIN1", "größe"), ("EUC_JP", "漢字"), ("SQL_ASCII", "größe漢字")]
)
def test_another_database_encoding_arrives_as_utf8(db, wd, encoding, word):
    recreate(db, f"ENCODING '{encoding}'")
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, "{word}" text); INSERT INTO t VALUES (1, '{word}')""")
    wd.once()
    db.sql(f"INSERT INTO t VALUES (2, '{word}')")
    wd.once()
    assert column(wd, "t", word) == [word, word]


@pytest.mark.parametrize(
    ("encoding", "streamed"),
    [("SQL_ASCII", False), ("SQL_ASCII", True), ("WIN1252", False)],
    ids=["SQL_ASCII by copy", "SQL_ASCII by stream", "WIN1252 by copy"],
)
def test_bytes_that_are_no_text_fail_only_their_table(db, wd, encoding, streamed):
    recreate(db, f"ENCODING '{encoding}'")
    create(db, "t", "other")
    if streamed:
        wd.once()
    db.sql(rf"INSERT INTO t VALUES (4, E'\x81'); {churn('other')}")
    wd.once(code=3)
    assert "utf" in reason(wd, "t", "failed")
    oracle.assert_equal(db, ("public", "other"), wd.location("other"))
    db.sql("UPDATE t SET v = 'mended' WHERE id = 4")
    wd.run("resync", "public.t")
    wd.assert_equal("t")


def test_bytes_that_the_server_cannot_convert_stop_the_stream_with_the_cause(db, wd):
    recreate(db, "ENCODING 'WIN1252'")
    create(db, "t")
    wd.once()
    db.sql(r"INSERT INTO t VALUES (4, E'\x81')")
    assert "encoding" in wd.once(code=3)
    assert column(wd, "t") == [1, 2, 3]
