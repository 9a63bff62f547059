"""Building blocks of scenarios about tables: what to create, and what to ask of server and lake."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness import oracle
from harness.postgres import PASSWORD, Database
from harness.service import Waldelta
from harness.system import TOOLS, eventually

PG18 = TOOLS / "pg18/bin"

THREE_ROWS = """CREATE TABLE t (id int PRIMARY KEY, v text);
                INSERT INTO t VALUES (1, 'v1'), (2, 'v2'), (3, 'v3')"""
PARTITIONED = """CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                 CREATE TABLE p1 PARTITION OF t FOR VALUES FROM (0) TO (10);
                 INSERT INTO t VALUES (1, 'v1'), (2, 'v2')"""
# 64 kB that stay out of line however Postgres compresses them.
BIG = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 2000) g)"


def create(db: Database, *tables: str, rows: int = 3) -> None:
    """Creates tables of `(id int primary key, v text)`, with ids from 1."""
    for table in tables:
        db.sql(f"""CREATE TABLE {table} (id int PRIMARY KEY, v text);
                   INSERT INTO {table} SELECT g, 'v' || g FROM generate_series(1, {rows}) g""")


def create_bulky(db: Database, table: str, mebibytes: int) -> None:
    """Like `create`, with 1,024 rows to the MiB, so that `copy.max_rate` sets how long a copy takes."""
    db.sql(f"""CREATE TABLE {table} (id int PRIMARY KEY, v text);
               INSERT INTO {table} SELECT g, repeat(md5(g::text), 32)
               FROM generate_series(1, {mebibytes * 1024}) g""")


def churn(table: str) -> str:
    """An insert, an update and a delete for a table from `create`. It can run any number of times."""
    return f"""INSERT INTO {table} (id) SELECT max(id) + 1 FROM {table};
               UPDATE {table} SET id = id + 1 WHERE id = (SELECT max(id) FROM {table});
               DELETE FROM {table} WHERE id = (SELECT min(id) FROM {table});"""


def connect_as_owner(wd: Waldelta) -> str:
    """Hands the tables of public to a new role that is no superuser, and has waldelta use it."""
    db, role = wd.db, f"owner_of_{wd.db.name}"
    db.sql(f"""CREATE ROLE {role} LOGIN REPLICATION PASSWORD '{PASSWORD}';
               GRANT CREATE ON DATABASE {db.name} TO {role}""")
    for (table,) in db.sql("SELECT quote_ident(tablename) FROM pg_tables WHERE schemaname = 'public'"):
        db.sql(f"ALTER TABLE {table} OWNER TO {role}")
    wd.config["source"]["url"] = db.url(role)
    return role


def follows_attachments(db: Database) -> bool:
    """Postgres 14 may not send the changes of a table that is attached, so there its root is rebuilt."""
    return db.cluster.version > 14


def copiers(db: Database) -> int:
    """How many connections are in a transaction that runs a COPY, or has just run one."""
    query = r"""SELECT count(*) FROM pg_stat_activity
                WHERE datname = current_database() AND state <> 'idle' AND query ~* '^\s*copy\M'"""
    return int(db.value(query))


def wait_for_copy(db: Database) -> None:
    eventually("a copy is under way", lambda: copiers(db))


def records_of_copies(wd: Waldelta) -> list[Path]:
    """Of the unfinished copies in a local lake."""
    return [file for file in wd.lake.glob("_waldelta/*/copies/*.json") if "-" not in file.name]


def has_recorded_pages(wd: Waldelta) -> bool:
    try:
        return any('"pages":[[' in file.read_text() for file in records_of_copies(wd))
    except FileNotFoundError:
        return False


def assert_nothing_was_mended(wd: Waldelta) -> None:
    for process in wd.processes:
        healed = re.search("the lake lacks|not as it was left|missing or damaged", process.log())
        assert not healed, f"a rebuild mended what should not have gone wrong: {process.log_file}"


def published(db: Database) -> set[str]:
    return {name for (name,) in db.sql("SELECT tablename::text FROM pg_publication_tables")}


def in_state(wd: Waldelta, state: str) -> set[str]:
    """The tables that `status` shows in a state, those of public by their bare names."""
    return {t["name"].removeprefix("public.") for t in wd.status()["tables"] if t["state"] == state}


def reason(wd: Waldelta, table: str, state: str) -> str:
    """Checks that a table is in a state, and returns why, in lower case."""
    entry = wd.table(table)
    assert entry["state"] == state and entry["reason"], entry
    return str(entry["reason"]).lower()


def folders(wd: Waldelta) -> set[str]:
    """The Delta tables in a local lake."""
    return {
        str(log.parent.relative_to(wd.lake)) for log in wd.lake.rglob("_delta_log") if any(log.glob("0*"))
    }


def column(wd: Waldelta, target: str, name: str = "id") -> list[Any]:
    """What a column of the lake holds, in the order of `id`."""
    return list(wd.location(target).query("SELECT * FROM t ORDER BY id")[name].to_pylist())


def row_counts(wd: Waldelta, target: str) -> list[int]:
    """How many rows a reader finds in each version, oldest first."""
    location = wd.location(target)
    return [location.read(version=v).num_rows for v in range(location.open().version() + 1)]


def delta_types(wd: Waldelta, target: str) -> dict[str, str]:
    """Each column's type, such as `long` or `array<decimal(5,2)>`."""

    def spell(kind: Any) -> str:
        return kind if isinstance(kind, str) else f"array<{spell(kind['elementType'])}>"

    fields = json.loads(wd.location(target).open().schema().to_json())["fields"]
    return {field["name"]: spell(field["type"]) for field in fields}


def assert_all_equal(wd: Waldelta, tables: Iterable[str]) -> None:
    """Like `Waldelta.assert_equal`, but reports every table that differs: each is a case of its own."""
    wd.sync()
    failures = []
    for table in tables:
        try:
            oracle.assert_equal(wd.db, ("public", table), wd.location(table))
        except Exception as error:
            failures.append(f"{table}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)
