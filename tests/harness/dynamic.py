"""Dynamic tables, and Postgres's own answer to their SQL."""

import io
import json
import math
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import pyarrow.parquet
from psycopg.types.string import TextLoader

from harness.oracle import Connection, Location
from harness.postgres import Database
from harness.service import Waldelta

Row = tuple[Any, ...]
# The lake has these as the text that Postgres prints.
TEXT_TYPES = ("json", "jsonb", "uuid", "interval", "time")
QUOTIENT_TOLERANCE = Decimal("1e-9")


def define(wd: Waldelta, name: str, sql: str, **options: Any) -> dict[str, Any]:
    """Adds a dynamic table to the configuration, or replaces it. Its lag is zero unless one is given."""
    entry = {"name": name, "sql": sql, "target_lag": "0s"} | options
    entries = wd.config.setdefault("dynamic_tables", [])
    at = next((at for at, other in enumerate(entries) if other["name"] == name), len(entries))
    entries[at : at + 1] = [entry]
    return entry


def location(wd: Waldelta, name: str) -> Location:
    return wd.location(name.replace(".", "/"))


def statuses(wd: Waldelta) -> dict[str, Any]:
    return {table["name"].removeprefix("public."): table for table in wd.status()["dynamic_tables"]}


def refresh(wd: Waldelta, *args: str) -> dict[str, Any]:
    """Runs `waldelta refresh`, and returns each table's report, which is None if there was nothing to do."""
    tables = json.loads(wd.run("refresh", "--json", *args, timeout=600).stdout)["dynamic_tables"]
    return {table["name"]: table["refresh"] for table in tables}


def rows_of(table: Any) -> list[Row]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


@contextmanager
def oracle(db: Database, entries: Sequence[dict[str, Any]] = ()) -> Iterator[Connection]:
    """A transaction that is rolled back, in which each of these dynamic tables is a view."""
    with db.connect(autocommit=False) as connection:
        for name in TEXT_TYPES:
            connection.adapters.register_loader(name, TextLoader)
        connection.execute("SET TimeZone = 'UTC'; SET jit = off")
        for entry in entries:
            schema = entry["name"].rpartition(".")[0] or "public"
            view = f"CREATE SCHEMA IF NOT EXISTS {schema}; CREATE VIEW {entry['name']} AS {entry['sql']}"
            connection.execute(view.encode())
        yield connection
        connection.rollback()


def answer(connection: Connection, sql: str) -> tuple[list[str], list[Row]]:
    cursor = connection.execute(sql.encode())
    return [column.name for column in cursor.description or []], cursor.fetchall()


def is_close(found: Any, expected: Any) -> bool:
    if isinstance(found, list | tuple) and isinstance(expected, list | tuple):
        return len(found) == len(expected) and all(map(is_close, found, expected))
    if isinstance(found, float) and isinstance(expected, float):
        both_nan = math.isnan(found) and math.isnan(expected)
        # A `real` reaches Python through its shortest text.
        return both_nan or math.isclose(found, expected, rel_tol=2e-7, abs_tol=1e-9)
    # A `numeric` that no query has touched is a string in a replicated table, and a decimal here.
    if isinstance(found, Decimal) and isinstance(expected, Decimal):
        return abs(found - expected) <= QUOTIENT_TOLERANCE
    return type(found) is type(expected) and bool(found == expected)


def sort_key(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (3, tuple(map(sort_key, value)))
    if isinstance(value, float | Decimal):
        return (2, 0.0) if value != value else (1, float(f"{value:.6g}"))
    return (0, "") if value is None else (4, str(value))


def assert_same_rows(found: list[Row], expected: list[Row], what: str, *, ordered: bool = False) -> None:
    if not ordered:
        found, expected = sorted(found, key=sort_key), sorted(expected, key=sort_key)
    pairs = [(one, two) for one, two in zip(found, expected, strict=False) if not is_close(one, two)]
    assert not pairs, f"{what}\nfound    {pairs[0][0]}\nexpected {pairs[0][1]}"
    assert len(found) == len(expected), f"{what}\n{len(found)} rows, and Postgres has {len(expected)}"


def assert_answers(wd: Waldelta, *names: str, reader: str = "deltalake") -> None:
    """Compares these dynamic tables, or else all, with Postgres. It does not bring them up to date."""
    entries = wd.config["dynamic_tables"]
    with oracle(wd.db, entries) as connection:
        for entry in entries:
            if entry["name"] in names or not names:
                columns, expected = answer(connection, f"SELECT * FROM {entry['name']}")
                table = location(wd, entry["name"]).read(reader)
                assert_same_rows(rows_of(table.select(columns)), expected, f"{entry['name']}: {entry['sql']}")


def query(wd: Waldelta, sql: str, *flags: str) -> tuple[list[str], list[Row]]:
    """Runs `waldelta query`, and reads its result as Parquet."""
    command = wd.command("query", sql, "--format", "parquet", *flags)
    done = subprocess.run(command, env=wd.environment, capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, f"{sql}\n{done.stderr.decode()}"
    table = pyarrow.parquet.ParquetFile(io.BytesIO(done.stdout)).read()
    return table.column_names, rows_of(table)
