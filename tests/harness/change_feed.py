"""A table's change feed as Python deltalake reads it, and the rows that replaying it gives."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container
from typing import Any

import pyarrow
from deltalake import DeltaTable

from harness import modes, oracle
from harness.modes import Record, Rows
from harness.oracle import Location
from harness.service import Waldelta

INSERT, DELETE, BEFORE, AFTER = "insert", "delete", "update_preimage", "update_postimage"


def newest(wd: Waldelta, target: str = "t") -> int:
    return wd.location(target).open().version()


def is_shown(name: str, columns: Container[str]) -> bool:
    """Whether a table with these columns has values under this name, as a column or in `_rescued`.

    Old rows have the rescued values of columns that the table has lost since. A value that was rescued for
    no column has a name in parentheses, and stays in the table.
    """
    return name in columns or name.startswith("(")


def by_version(table: DeltaTable, first: int, values: Callable[[Record], Any]) -> dict[int, Counter[Any]]:
    """For each version from `first` on that has changes, its `(change type, *values)` with their counts."""
    feed = table.load_cdf(starting_version=first, ending_version=max(first, table.version()))
    names = {field.name for field in table.schema().fields}
    versions: dict[int, Counter[Any]] = defaultdict(Counter)
    for row in modes.records(pyarrow.table(feed.read_all()).drop_columns("_commit_timestamp")):
        version, kind = row.pop("_commit_version"), row.pop("_change_type")
        versions[version][kind, *values({name: row[name] for name in row if is_shown(name, names)})] += 1
    return dict(sorted(versions.items()))


def read(location: Location, first: int, columns: list[str]) -> dict[int, Counter[Any]]:
    return by_version(location.open(), first, lambda row: [row[name] for name in columns])


def since(wd: Waldelta, target: str, version: int, columns: list[str]) -> Counter[Any]:
    """The changes in all versions after `version`, of which there must be at least one."""
    return sum(read(wd.location(target), version + 1, columns).values(), Counter())


def apply(rows: Counter[Any], changes: Counter[Any]) -> Counter[Any]:
    """The rows after one commit. Each old row in it must be one that the table held, value for value."""
    after = rows.copy()
    apply_in_place(after, changes)
    return after


def apply_in_place(rows: Counter[Any], changes: Counter[Any]) -> None:
    signs = {DELETE: -1, BEFORE: -1, INSERT: 1, AFTER: 1}
    for change in sorted(changes, key=lambda change: signs[change[0]]):
        rows[change[1:]] += signs[change[0]] * changes[change]
        assert rows[change[1:]] >= 0, f"an old row that the table did not hold: {change!r:.1500}"
        if not rows[change[1:]]:
            del rows[change[1:]]


def cells(row: Record) -> tuple[Any, ...]:
    """A row as its names and values but for NULLs, so that it stays the same when a column is added."""
    return tuple(sorted((name, value) for name, value in row.items() if value is not None))


def stored(location: Location, version: int) -> Counter[Any]:
    """The rows of a version, as `cells`."""
    return Counter(map(cells, modes.records(location.read(version=version))))


def stored_as(table: DeltaTable, location: Location, version: int) -> Counter[Any]:
    """Like `stored`, in the columns of a later version, as a reader of its change feed would have them."""
    types = {field.name: str(field.type) for field in table.schema().fields}
    kept = [field for field in location.open(version).schema().fields if field.name in types]
    if any(types[field.name] != str(field.type) for field in kept):
        raise TypeError(f"a column of version {version} has another type now")
    rows = stored(location, version).elements()
    return Counter(tuple(cell for cell in row if is_shown(cell[0], types)) for row in rows)


def replay(table: DeltaTable, first: int, rows: Counter[Any]) -> Counter[Any]:
    """Takes rows, as `cells`, through the versions from `first` on."""
    rows = rows.copy()
    for version, changes in by_version(table, first, cells).items():
        try:
            apply_in_place(rows, changes)
        except AssertionError as error:
            raise AssertionError(f"{table.table_uri}, version {version}: {error}") from None
    return rows


def as_rows(table: DeltaTable, rows: Counter[Any]) -> Rows:
    """From `cells` to what `oracle.lake_rows` gives."""
    names = modes.lake_names(table)
    return list(names), Counter(tuple(map(dict(row).get, names.values())) for row in rows.elements())


def assert_replay_gives_source(wd: Waldelta, table: str, target: str | None = None) -> None:
    """For a table of public whose columns never changed."""
    lake = wd.location(target or table).open()
    replayed = as_rows(lake, replay(lake, 0, Counter()))
    oracle.assert_same(f"the feed of {table}", replayed, oracle.source_rows(wd.db, ("public", table)))
