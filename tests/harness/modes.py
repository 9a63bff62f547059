"""What the tables of each mode say about the source, now and in the past, worked out from their rows."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from deltalake import DeltaTable

from harness import oracle
from harness.commit_log import lsn_number
from harness.oracle import Location, Rescued
from harness.postgres import Database, quote
from harness.service import Waldelta

Rows = tuple[list[str], Counter[Any]]
Record = dict[str, Any]

RETAINING: dict[str, dict[str, Any]] = {
    "append": {"mode": "append"},
    "changelog": {"mode": "changelog"},
    "history": {"mode": "history"},
    "soft_delete": {"soft_delete": True},
}

# Each way to identify the rows of a table `{t}` that has `id int NOT NULL`.
IDENTITIES = {
    "keyed": "ALTER TABLE {t} ADD PRIMARY KEY (id)",
    "indexed": "CREATE UNIQUE INDEX ON {t} (id); ALTER TABLE {t} REPLICA IDENTITY USING INDEX {t}_id_idx",
    "keyed_full": "ALTER TABLE {t} ADD PRIMARY KEY (id), REPLICA IDENTITY FULL",
    "keyless": "ALTER TABLE {t} REPLICA IDENTITY FULL",
}


def on_each(statements: str) -> str:
    """Repeats statements about `{t}` for a table of each identity."""
    return ";".join(statements.format(t=table) for table in IDENTITIES)


def create_identities(db: Database, columns: str) -> None:
    for table, identity in IDENTITIES.items():
        db.sql(f"CREATE TABLE {table} (id int NOT NULL, {columns}); {identity.format(t=table)}")


def kind(options: dict[str, Any]) -> str:
    """`mirror`, or a key of `RETAINING`."""
    mode = str(options.get("mode", "mirror"))
    return "soft_delete" if mode == "mirror" and options.get("soft_delete") else mode


def key_of(db: Database, table: str) -> list[str]:
    """The columns of the replica identity's index, or else of the primary key, or else none."""
    query = """SELECT ARRAY(SELECT attname::text FROM pg_attribute
                            WHERE attrelid = indrelid AND attnum = ANY (indkey) ORDER BY attnum)
               FROM pg_index WHERE indrelid = %s::regclass AND (indisreplident OR indisprimary)
               ORDER BY indisreplident DESC"""
    return list(db.value(query, [quote(*table.split("."))]) or [])


@dataclass(frozen=True)
class Commit:
    """A source transaction: when it committed, and the positions at which its commit record can end."""

    time: datetime
    lsns: range


def commit(db: Database, statements: str) -> Commit:
    position = "pg_current_wal_insert_lsn()::text"
    db.sql(f"BEGIN; {statements}")
    [(xid, before)] = db.sql(f"SELECT pg_current_xact_id()::text, {position}")
    db.sql("COMMIT")
    [(time, after)] = db.sql(f"SELECT pg_xact_commit_timestamp(%s::text::xid), {position}", [xid])
    return Commit(time, range(lsn_number(before) + 1, lsn_number(after) + 1))


def records(data: Any) -> list[Record]:
    """The rows of an Arrow table by the lake's names, with `_rescued` laid over them."""
    found = []
    for row in data.to_pylist():
        rescued = {
            name: Rescued(text) for name, text in json.loads(row.pop("_rescued", None) or "{}").items()
        }
        found.append({name: oracle.comparable(value) for name, value in row.items()} | rescued)
    return found


def lake_names(table: DeltaTable) -> dict[str, str]:
    """The lake's name for each column of the source, in the table's order."""
    fields = [field for field in table.schema().fields if field.name != "_rescued"]
    names: dict[str, str] = {}
    for field in fields:
        names.setdefault(field.metadata.get("waldelta.source_name", field.name), field.name)
    return names


class Stored:
    """The rows of a table with these options; those of a changelog in their order."""

    def __init__(self, location: Location, options: dict[str, Any], reader: str = "deltalake") -> None:
        self.kind = kind(options)
        self.expires = "keep" in options
        self.names = lake_names(location.open())
        self.rows = records(location.read(reader))
        if self.kind == "changelog":
            self.rows.sort(key=lambda entry: (entry["_lsn"], entry["_seq"]))

    def values(self, row: Record, names: list[str]) -> tuple[Any, ...]:
        return tuple(row[self.names[name]] for name in names)

    def implied(self, names: list[str], key: list[str], at: datetime | None = None) -> Rows:
        """The source's rows now or, for a history or changelog, as of a time."""
        rows = self.rows
        if self.kind == "changelog":
            rows = self.replay([e for e in rows if at is None or e["_committed_at"] <= at], names, key)
        elif self.kind == "history" and at:
            rows = [r for r in rows if r["_valid_from"] <= at and (not r["_valid_to"] or at < r["_valid_to"])]
        elif end := {"history": "_valid_to", "soft_delete": "_deleted_at"}.get(self.kind):
            rows = [row for row in rows if row[end] is None]
        return names, Counter(self.values(row, names) for row in rows)

    def replay(self, entries: list[Record], names: list[str], key: list[str]) -> list[Record]:
        """Starts at the last `truncate`, since the columns and the key may have been others before it."""
        start = max((n + 1 for n, entry in enumerate(entries) if entry["_op"] == "truncate"), default=0)
        held: dict[Any, list[Record]] = {}
        for entry in entries[start:]:
            row = self.values(entry, key or names)
            # Under `keep`, the first entry that is left of a row may be an update.
            starts = self.expires and entry["_op"] == "update" and row not in held
            rows = held.setdefault(row, [])
            if entry["_op"] in ("update", "delete") and not starts:
                assert rows, f"an entry about an absent row: {entry!r:.1500}"
                rows.pop()
            if entry["_op"] != "delete":
                assert not (key and rows), f"an entry repeats a key: {entry!r:.1500}"
                rows.append(entry)
        return [row for rows in held.values() for row in rows]


def rows(wd: Waldelta, target: str, of_kind: str, reader: str = "deltalake") -> list[Record]:
    return Stored(wd.location(target), RETAINING[of_kind], reader).rows


def select(wd: Waldelta, target: str, columns: str, where: str = "true") -> Counter[Any]:
    """Some expressions for each row of a target, with their counts."""
    data = wd.location(target).query(f"SELECT {columns} FROM t WHERE {where}")
    return Counter(zip(*data.to_pydict().values(), strict=True))


def entries(wd: Waldelta, target: str, *names: str) -> list[tuple[Any, ...]]:
    """A changelog in its order, as `(_op, *columns)`, by the lake's names."""
    return [(row["_op"], *map(row.get, names)) for row in rows(wd, target, "changelog")]


def has_deletion_vectors(wd: Waldelta, target: str) -> bool:
    return "deletionVectors" in (wd.location(target).open().protocol().writer_features or [])


def rows_of(wd: Waldelta, target: str, key: int, *names: str) -> set[tuple[Any, ...]]:
    """The values that a target has for an id, leaving out a changelog's deletes and repeats."""
    found = records(wd.location(target).read())
    return {tuple(map(row.get, names)) for row in found if row["id"] == key and row.get("_op") != "delete"}
