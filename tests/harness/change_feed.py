"""A table's change feed as Python deltalake reads it, and the rows that replaying it gives."""

from collections import Counter, defaultdict
from typing import Any

import pyarrow

from harness import oracle
from harness.oracle import Location
from harness.service import Waldelta

INSERT, DELETE, BEFORE, AFTER = "insert", "delete", "update_preimage", "update_postimage"


def newest(wd: Waldelta, target: str = "t") -> int:
    return wd.location(target).open().version()


def read(location: Location, first: int, columns: list[str]) -> dict[int, Counter[Any]]:
    """For each version from `first` on that has changes, its `(change type, *values)` with their counts."""
    feed = pyarrow.table(location.open().load_cdf(starting_version=first))
    versions: dict[int, Counter[Any]] = defaultdict(Counter)
    for row in feed.to_pylist():
        values = (oracle.comparable(row[name]) for name in columns)
        versions[row["_commit_version"]][row["_change_type"], *values] += 1
    return dict(sorted(versions.items()))


def since(wd: Waldelta, target: str, version: int, columns: list[str]) -> Counter[Any]:
    """The changes in all versions after `version`, of which there must be at least one."""
    return sum(read(wd.location(target), version + 1, columns).values(), Counter())


def apply(rows: Counter[Any], changes: Counter[Any]) -> Counter[Any]:
    """The rows after one commit. Each old row in it must be one that the table held, value for value."""
    old: Counter[Any] = Counter()
    new: Counter[Any] = Counter()
    for (kind, *values), count in changes.items():
        {DELETE: old, BEFORE: old, INSERT: new, AFTER: new}[kind][tuple(values)] += count
    assert not old - rows, f"old rows that the table did not hold: {list(old - rows)[:3]!r:.1500}"
    return rows - old + new


def assert_replay_gives_source(wd: Waldelta, table: str, target: str | None = None) -> None:
    """For a table of public whose columns never changed and that has no rescued value."""
    names, source = oracle.source_rows(wd.db, ("public", table))
    rows: Counter[Any] = Counter()
    for changes in read(wd.location(target or table), 0, names).values():
        rows = apply(rows, changes)
    missing, extra = list(source - rows), list(rows - source)
    assert not missing and not extra, f"{table}: missing {missing[:3]!r:.1500}, extra {extra[:3]!r:.1500}"
