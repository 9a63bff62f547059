"""Targets with table options: what each must hold, and a consumer of its change feed."""

import hmac
import re
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from deltalake import DeltaTable

from harness import audit, change_feed, modes, oracle
from harness.modes import Rows
from harness.oracle import Location, Rescued
from harness.postgres import quote
from harness.service import Waldelta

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


def configure_modes(wd: Waldelta, table: str, *kinds: str, **options: Any) -> list[dict[str, Any]]:
    """Lists a table once for each retaining kind, by default all, with targets such as `t_history`."""
    chosen = kinds or modes.RETAINING
    return [configure(wd, table, f"{table}_{kind}", **modes.RETAINING[kind], **options) for kind in chosen]


def replicate(wd: Waldelta, sql: str, **options: Any) -> dict[str, Any]:
    """Runs SQL that creates the table `t`, lists `t` as `configure` does, and copies it to the lake."""
    wd.db.sql(sql)
    entry = configure(wd, "t", **options)
    wd.once()
    return entry


def replicate_in_modes(wd: Waldelta, sql: str, *kinds: str, **options: Any) -> None:
    """Like `replicate`, with one target for each kind, such as `t_history`."""
    wd.db.sql(sql)
    configure_modes(wd, "t", *kinds, **options)
    wd.once()


def assert_feeds_give_tables(wd: Waldelta) -> None:
    fed = [e for e in wd.config["tables"] if (wd.config.get("defaults", {}) | e).get("change_feed")]
    assert fed
    for entry in fed:
        Replica(wd.location(entry["target"])).assert_is_the_table()


def status(wd: Waldelta) -> dict[str, Any]:
    """The entries of `status` by target, those in public by their bare names."""
    return {entry["target"].removeprefix("public/"): entry for entry in wd.status()["tables"]}


def set_mask_key(wd: Waldelta, key: str) -> None:
    file = wd.home / "mask.key"
    file.write_text(f"{key}\n")
    file.chmod(0o600)
    wd.config["mask_key_file"] = str(file)


def expected_rows(wd: Waldelta, entry: dict[str, Any]) -> Rows:
    """Postgres evaluates the filter and the derived columns, and Python the hashes.

    An `append` target must hold what the table's audit saw inserted.
    """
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
        if call := re.fullmatch(r"(\w+)\(([^_]\w*)\)", partition):
            computed[f"{call[2]}_{call[1]}"] = DERIVED[call[1]].format(quote(call[2]))
    where = options.get("filter", "true")
    if options.get("mode") == "append":
        schema, where = (
            "audit",
            f"({where}) AND {audit.inserted(table, options.get('dedupe', {}).get('key'))}",
        )
    names, rows = oracle.source_rows(wd.db, (schema, table), columns, where, computed)
    if not masks and not partitions:
        return names, rows
    key = Path(wd.config["mask_key_file"]).read_bytes().rstrip() if "hash" in masks.values() else b""

    def stored(name: str, value: Any) -> Any:
        if masks.get(name) == "hash" and value is not None:
            return hmac.new(key, value.encode(), "sha256").hexdigest()
        return Rescued("") if name in partitions and value == "" else value

    return names, Counter(tuple(map(stored, names, row)) for row in rows.elements())


def assert_targets_equal(wd: Waldelta, readers: tuple[str, ...] = ()) -> None:
    """Syncs, and compares each target from `configure` with the source. Reports all that differ."""
    wd.sync()
    failures = []
    for entry in (entry for entry in wd.config["tables"] if not entry.get("merge")):
        wanted = expected_rows(wd, entry)
        try:
            for reader in readers or wd.location(entry["target"]).readers:
                oracle.assert_same(reader, found_rows(wd, entry, wanted[0], reader), wanted)
        except Exception as error:
            failures.append(f"{entry}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


def found_rows(wd: Waldelta, entry: dict[str, Any], names: list[str], reader: str) -> Rows:
    """All of a plain mirror. Of any other target, those columns of the rows that it implies."""
    options, location = wd.config.get("defaults", {}) | entry, wd.location(entry["target"])
    if modes.kind(options) == "mirror" and not options.get("sync_columns"):
        return oracle.lake_rows(location, reader)
    stored = modes.Stored(location, options, reader)
    return stored.implied(names, modes.key_of(wd.db, options["name"]))


class Timeline:
    """Runs transactions, and remembers what each history and changelog target must show as of each."""

    def __init__(self, wd: Waldelta) -> None:
        self.wd = wd
        self.entries = [e for e in wd.config["tables"] if e.get("mode") in ("history", "changelog")]
        self.moments: list[tuple[datetime, list[Rows]]] = []
        self.latest = self.look()

    def look(self) -> list[Rows]:
        return [expected_rows(self.wd, entry) for entry in self.entries]

    def commit(self, statements: str) -> modes.Commit:
        commit = modes.commit(self.wd.db, statements)
        before, self.latest = self.latest, self.look()
        self.moments += [(commit.time - timedelta(microseconds=1), before), (commit.time, self.latest)]
        return commit

    def check(self) -> None:
        assert self.entries and self.moments
        for number, entry in enumerate(self.entries):
            location, key = self.wd.location(entry["target"]), modes.key_of(self.wd.db, entry["name"])
            table = modes.Stored(location, entry)
            for time, wanted in self.moments:
                found = table.implied(wanted[number][0], key, time)
                oracle.assert_same(f"{entry['target']} as of {time}", found, wanted[number])


class Replica:
    """Rows that follow a table through its change feed alone, by the names of the columns.

    A reader shows all change files in the table's newest columns. So when those have changed, it sums the
    feed again from where it started. It starts anew, from a version's rows, only where the reader fails.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.start = self.version = -1
        self.schema = ""
        self.rows: Counter[Any] = Counter()
        self.restarts = 0

    def catch_up(self) -> Rows:
        return change_feed.as_rows(self.follow(), self.rows)

    def follow(self) -> DeltaTable:
        """Applies the new versions' changes, at a cost that follows those alone."""
        table = self.location.open()
        if table.schema().to_json() != self.schema:
            self.schema, self.version = table.schema().to_json(), self.start
            self.rows = Counter()
        try:
            if self.version == self.start >= 0:
                self.rows = change_feed.stored_as(table, self.location, self.start)
            if table.version() > self.version:
                self.rows = change_feed.replay(table, self.version + 1, self.rows)
        except AssertionError:
            raise
        except Exception as error:
            assert self.has_cause_to_fail(table), error
            self.start, self.restarts = table.version(), self.restarts + 1
            self.rows = change_feed.stored(self.location, self.start)
        self.version = table.version()
        return table

    def assert_is_the_table(self) -> None:
        self.follow()
        stored = change_feed.stored(self.location, self.version)
        oracle.assert_same(f"the feed of {self.location.uri}", ([], self.rows), ([], stored))

    def has_cause_to_fail(self, table: DeltaTable) -> bool:
        """Whether the feed was interrupted, or a name has had another type, which the reader may not cast."""
        types = {field.name: str(field.type) for field in table.schema().fields}
        for version in range(max(self.start, 0), table.version() + 1):
            then = self.location.open(version)
            if then.metadata().configuration["delta.enableChangeDataFeed"] == "false":
                return True
            if any(
                types.get(field.name, str(field.type)) != str(field.type) for field in then.schema().fields
            ):
                return True
        return False
