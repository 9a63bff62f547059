"""Targets with table options: what each must hold, and a consumer of its change feed."""

import hmac
import re
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow

from harness import oracle
from harness.oracle import Location, Rescued
from harness.postgres import quote
from harness.service import Waldelta

Rows = tuple[list[str], Counter[Any]]

DERIVED = {
    "year": "extract(year FROM {})::int",
    "month": "to_char({}, 'YYYY-MM')",
    "day": "{}::date",
    "hour": "to_char({}, 'YYYY-MM-DD-HH24')",
}


def configure(wd: Waldelta, table: str, target: str | None = None, **options: Any) -> dict[str, Any]:
    """Lists a table of public, with a target in public. Returns the entry, which may still be changed."""
    entry = {"name": f"public.{table}", "target": f"public/{target or table}"} | options
    wd.config.setdefault("tables", []).append(entry)
    return entry


def set_mask_key(wd: Waldelta, key: str) -> None:
    file = wd.home / "mask.key"
    file.write_text(f"{key}\n")
    file.chmod(0o600)
    wd.config["mask_key_file"] = str(file)


def expected_rows(wd: Waldelta, entry: dict[str, Any]) -> Rows:
    """Postgres evaluates the filter and the derived columns, and Python the hashes."""
    options = wd.config.get("defaults", {}) | entry
    schema, table = options["name"].split(".")
    masks, partitions = options.get("mask", {}), options.get("partition_by", [])
    every = options.get("columns") or oracle.source_rows(wd.db, (schema, table), where="false")[0]
    columns = [name for name in every if name not in options.get("exclude_columns", [])]
    computed = {
        name: f"CASE WHEN {quote(name)} IS NOT NULL THEN concat({quote(name)}) END"
        if how == "hash"
        else "NULL"
        for name, how in masks.items()
    }
    for partition in partitions:
        if call := re.fullmatch(r"(\w+)\((\w+)\)", partition):
            computed[f"{call[2]}_{call[1]}"] = DERIVED[call[1]].format(quote(call[2]))
    names, rows = oracle.source_rows(wd.db, (schema, table), columns, options.get("filter", "true"), computed)
    if not masks and not partitions:
        return names, rows
    key = Path(wd.config["mask_key_file"]).read_bytes().rstrip() if "hash" in masks.values() else b""

    def stored(name: str, value: Any) -> Any:
        if masks.get(name) == "hash" and value is not None:
            return hmac.new(key, value.encode(), "sha256").hexdigest()
        return Rescued("") if name in partitions and value == "" else value

    return names, Counter(tuple(map(stored, names, row)) for row in rows.elements())


def assert_targets_equal(wd: Waldelta, readers: tuple[str, ...] = oracle.READERS) -> None:
    """Syncs, and compares each target from `configure` with the source. Reports all that differ."""
    wd.sync()
    failures = []
    for entry in wd.config["tables"]:
        wanted = expected_rows(wd, entry)
        try:
            for reader in readers:
                oracle.assert_same(reader, oracle.lake_rows(wd.location(entry["target"]), reader), wanted)
        except Exception as error:
            failures.append(f"{entry}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


class Replica:
    """Rows that follow a table through its change feed alone, as deltalake's `load_cdf` reads it.

    After a rebuild that changed the columns it starts again from that version's rows.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.version = -1
        self.names: list[str] = []
        self.rows: Counter[Any] = Counter()

    def catch_up(self) -> Rows:
        table = self.location.open()
        newest = table.version()
        if newest == self.version:
            return self.names, self.rows
        for commit in table.history(newest - self.version):
            if self.changes_columns(commit):
                self.version = commit["version"]
                self.names, self.rows = oracle.lake_rows(self.location, version=self.version)
                break
        if newest > self.version:
            feed = table.load_cdf(starting_version=self.version + 1, ending_version=newest)
            changes = pyarrow.table(feed.read_all()).to_pydict()
            self.apply(table, changes)
            self.version = newest
        return self.names, self.rows

    def changes_columns(self, commit: Any) -> bool:
        version = commit["version"]
        if not version or commit.get("waldelta", {}).get("kind") != "copy":
            return False
        before, after = (self.location.open(v).schema().to_json() for v in (version - 1, version))
        return before != after

    def apply(self, table: Any, changes: dict[str, list[Any]]) -> None:
        names, rows = oracle.ordered_rows(table, changes)
        added_columns = (None,) * (len(names) - len(self.names))
        if added_columns:
            self.rows = Counter({row + added_columns: count for row, count in self.rows.items()})
        self.names = names
        signs = [1 if kind in ("insert", "update_postimage") else -1 for kind in changes["_change_type"]]
        steps = zip(changes["_commit_version"], signs, rows, strict=True)
        for version, sign, row in sorted(steps, key=lambda step: step[:2]):
            self.rows[row] += sign
            assert self.rows[row] >= 0, f"{self.location.uri} {version} removes an absent row: {row!r:.1500}"
        self.rows = +self.rows
