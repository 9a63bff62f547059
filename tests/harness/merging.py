"""What a target must hold that several tables feed."""

from collections import Counter
from typing import Any

from harness import modes, oracle
from harness.service import Waldelta


def assert_merged(wd: Waldelta, target: str, members: list[tuple[str, str]], options: dict[str, Any]) -> None:
    """It has each member's rows, with NULL in the columns that the member lacks. It does not sync."""
    found = {member: oracle.source_rows(wd.db, member) for member in members}
    names = sorted({"_source"}.union(*(own for own, _ in found.values())))
    wanted: Counter[Any] = Counter()
    for member, (own, rows) in found.items():
        for row in rows.elements():
            values = dict(zip(own, row, strict=True)) | {"_source": ".".join(member)}
            wanted[tuple(map(values.get, names))] += 1
    location, key = wd.location(target), modes.key_of(wd.db, ".".join(members[0]))
    for reader in location.readers:
        stored = modes.Stored(location, options, reader)
        lake = stored.implied(names, ["_source", *key] if key else [])
        oracle.assert_same(f"{target} in {reader}", lake, (names, wanted))
        if stored.kind == "mirror" and not options.get("sync_columns"):
            assert sorted(stored.names) == names
