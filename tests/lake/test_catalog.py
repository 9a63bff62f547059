"""`catalog`: the SQL that registers the tables. tests/readers has Trino and Spark run theirs."""

import json
import re
from contextlib import closing

import pytest
from chdb.session import Session

from harness import duck
from harness.postgres import quote
from harness.scenarios import churn, create

pytest_plugins = ["harness.store_fixtures"]


def catalog(wd, dialect, *args):
    script = wd.run("catalog", "--dialect", dialect, *args).stdout
    assert script.endswith(";\n")
    return script


class Engine:
    """One that runs in this process."""

    def __init__(self, wd, dialect, query):
        self.wd, self.dialect, self.query = wd, dialect, query

    def register(self, *args):
        self.query(catalog(self.wd, self.dialect, *args))

    def value(self, query):
        if self.dialect == "duckdb":
            return self.query(query).fetchone()[0]
        return int(self.query(query.replace("\\", "\\\\"), "TSV").bytes())


@pytest.fixture(params=["clickhouse", "duckdb"])
def engine(request, wd, monkeypatch):
    monkeypatch.chdir(wd.home)  # embedded ClickHouse reads files under its working directory
    with closing(Session() if request.param == "clickhouse" else duck.connect()) as session:
        yield Engine(wd, request.param, session.query if request.param == "clickhouse" else session.execute)


@pytest.mark.long
def test_views_follow_the_tables_or_stay_at_a_cut(db, wd, engine):
    create(db, "t", "u")
    wd.once()
    first = json.loads(wd.run("cut", "--json").stdout)

    def change_and_look():
        db.sql(churn("t") + churn("u"))
        wd.once()
        return [engine.value(f'SELECT min(id) FROM "public".{table}') for table in ("t", "u")]

    engine.register()
    engine.register()
    assert change_and_look() == [2, 2]
    engine.register("--at", first["lsn"])
    assert change_and_look() == [1, 1]
    engine.register("--at", "now")
    engine.register("--at", "now")
    assert change_and_look() == [3, 3]
    engine.register()
    assert change_and_look() == [7, 7]


ODD_NAMES = [
    ("public", "select"),
    ("public", "it's"),
    ("public", 'say "so"; --'),
    ("public", "back`tick"),
    ("public", "ends with\\"),
    ("My Shop", "größe.a"),
]
# How each dialect quotes a name and a string. Spark's strings take backslashes, and no doubled quote.
STANDARD = ('"', r"'(?:[^']|'')*'")
SPARK = ("`", r"'(?:[^'\\]|\\.)*'")
DIALECTS = {"duckdb": STANDARD, "trino": STANDARD, "spark": SPARK, "databricks": SPARK}


def quoted_parts(script, dialect):
    """The text of each quoted name and string, as the dialect's lexer reads it, and all that is left."""
    mark, string = DIALECTS[dialect]
    token = re.compile(rf"--[^\n]*|{mark}(?:[^{mark}]|{mark}{mark})*{mark}|{string}")
    parts = set()
    for text in token.findall(script):
        if text[0] == "'" and DIALECTS[dialect] == SPARK:
            parts.add(re.sub(r"\\(.)", r"\1", text[1:-1]))
        elif not text.startswith("--"):
            parts.add(text[1:-1].replace(text[0] * 2, text[0]))
    return parts, token.sub("", script)


def create_odd_tables(db, wd):
    wd.config["lake"]["url"] = str(wd.home / "o'lake")
    db.sql('CREATE SCHEMA "My Shop"')
    for rows, name in enumerate(ODD_NAMES, 1):
        create(db, quote(*name), rows=rows)
    wd.once()


def test_odd_names_and_paths_lead_to_their_tables(db, wd, engine):
    create_odd_tables(db, wd)
    engine.register()
    for rows, name in enumerate(ODD_NAMES, 1):
        assert engine.value(f"SELECT count() FROM {quote(*name)}") == rows


def test_odd_names_and_paths_are_quoted_and_valid_in_each_dialect(db, wd):
    create_odd_tables(db, wd)
    locations = {table["location"] for table in wd.status()["tables"]}
    refused = {"spark": r"[^A-Za-z0-9_]", "databricks": r"[ ./]"}

    for dialect in DIALECTS:
        parts, rest = quoted_parts(script := catalog(wd, dialect), dialect)
        names = {part for name in ODD_NAMES for part in name}
        changed = {name for name in names if re.search(refused.get(dialect, "^$"), name)}
        assert names - parts == changed and locations <= parts, dialect
        assert not [part for part in parts - locations if re.search(refused.get(dialect, "^$"), part)]
        assert ("is named" in script) == bool(changed)
        assert rest.isascii() and not re.search(r"""['"`\\]|;(?!\n)""", rest), (dialect, rest)
    wd.run("catalog", "--dialect", "oracle", code=2)


def test_names_that_differ_only_by_case_do_not_hide_each_other(db, wd):
    create(db, '"T"', rows=1)
    create(db, "t", rows=2)
    wd.once()
    script = catalog(wd, "duckdb")

    with closing(duck.connect()) as duckdb:
        duckdb.execute(script)
        names = dict(re.findall(r"-- public/(\w) is named (\S+)", script))
        assert {t: len(duckdb.execute(f"FROM {name}").fetchall()) for t, name in names.items()} == {
            "T": 1,
            "t": 2,
        }


def test_script_for_trino_says_what_it_needs(db, wd):
    create(db, "t")
    wd.once()
    script = json.loads(wd.run("catalog", "--dialect", "trino", "--json").stdout)
    assert re.search(r"--catalog.*delta\.register-table-procedure\.enabled", " ".join(script["notes"]))
    assert not any(statement.startswith("--") for statement in script["statements"])


def test_lake_on_azure_has_the_address_that_each_engine_takes(db, wd, azurite):
    create(db, "t")
    container = azurite.attach(wd)
    wd.once()

    for dialect in ("spark", "databricks", "trino"):
        assert f"'abfss://{container}@{azurite.ACCOUNT}.dfs.core.windows.net/lake/public/t'" in catalog(
            wd, dialect
        )
    assert f"'az://{container}/lake/public/t'" in catalog(wd, "duckdb")
    endpoint = azurite.options()["azure_storage_endpoint"]
    assert f"deltaLakeAzure('{endpoint}', '{container}', 'lake/public/t')" in catalog(wd, "clickhouse")


def test_lake_on_s3_has_the_address_that_each_engine_takes(db, wd, minio):
    create(db, "t")
    bucket = minio.attach(wd)
    wd.once()

    for dialect, scheme in [("spark", "s3a"), ("databricks", "s3"), ("trino", "s3"), ("duckdb", "s3")]:
        assert f"'{scheme}://{bucket}/lake/public/t'" in catalog(wd, dialect)
    assert f"deltaLake('http://127.0.0.1:{minio.port}/{bucket}/lake/public/t')" in catalog(wd, "clickhouse")


def test_a_prefix_keeps_two_lakes_apart_in_one_engine(db, wd):
    create(db, "t")
    wd.once()

    with closing(duck.connect()) as duckdb:
        duckdb.execute("CREATE SCHEMA public; CREATE VIEW public.t AS SELECT 'theirs'")
        duckdb.execute(catalog(wd, "duckdb", "--prefix", "eu_"))
        assert duckdb.execute("SELECT count(*), (FROM public.t) FROM eu_public.t").fetchall() == [
            (3, "theirs")
        ]
    wd.run("catalog", "--dialect", "duckdb", "--prefix", "a b", code=2)
    for dialect in ("athena", "snowflake", "bigquery"):
        assert "Put the lake at" in wd.run("catalog", "--dialect", dialect, code=2).stderr
