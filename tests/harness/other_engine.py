"""Commits to a local table as another engine would make them. The table's log must be complete."""

import json
import time
import uuid
from pathlib import Path
from typing import Any

import pyarrow.parquet

from harness.oracle import Location


def actions(table: Location, version: int | None = None) -> list[Any]:
    entries = sorted(Path(table.uri, "_delta_log").glob("[0-9]*.json"))
    chosen = [entry for entry in entries if version is None or int(entry.stem) <= version]
    return [json.loads(line) for entry in chosen for line in entry.read_text().splitlines()]


def live_files(table: Location, version: int | None = None) -> list[Any]:
    """The add actions of a version."""
    live = {}
    for action in actions(table, version):
        if file := action.get("add") or action.get("remove"):
            vector = file.get("deletionVector") or {}
            live[file["path"], vector.get("pathOrInlineDv"), vector.get("offset")] = action.get("add")
    return [add for add in live.values() if add]


def write_file(table: Location, rows: Any) -> Any:
    path = Path(table.uri, f"part-{uuid.uuid4()}.parquet")
    pyarrow.parquet.write_table(rows, path)
    return {
        "path": path.name,
        "partitionValues": {},
        "size": path.stat().st_size,
        "modificationTime": int(time.time() * 1000),
        "stats": json.dumps({"numRecords": rows.num_rows}),
    }


def commit(table: Location, operation: str, add: list[Any], remove: list[Any]) -> None:
    now, changed = int(time.time() * 1000), {"dataChange": operation != "OPTIMIZE"}
    lines: list[Any] = [{"commitInfo": {"timestamp": now, "operation": operation}}]
    for file in remove:
        identity = {key: file[key] for key in ("path", "deletionVector") if file.get(key)}
        lines.append({"remove": identity | changed | {"deletionTimestamp": now}})
    lines += [{"add": file | changed} for file in add]
    draft = Path(table.uri, f".{uuid.uuid4()}.tmp")
    draft.write_text("".join(json.dumps(line) + "\n" for line in lines))
    Path(table.uri, "_delta_log", f"{table.open().version() + 1:020}.json").hardlink_to(draft)
    draft.unlink()


def compact(table: Location) -> None:
    """Rewrites all rows into one file, in another order."""
    rows = table.query("SELECT * FROM t ORDER BY 1 DESC")
    commit(table, "OPTIMIZE", [write_file(table, rows)], live_files(table))


def vacuum(table: Location) -> None:
    """Deletes the data files that the newest version does not need."""
    live = {file["path"] for file in live_files(table)}
    for path in Path(table.uri).glob("*.parquet"):
        if path.name not in live:
            path.unlink()


def append(table: Location) -> None:
    commit(table, "WRITE", [write_file(table, table.query("SELECT * FROM t LIMIT 1"))], [])


def delete(table: Location) -> None:
    commit(table, "DELETE", [], live_files(table)[-1:])


def restore(table: Location) -> None:
    """Goes back by one version."""
    old, new = live_files(table, table.open().version() - 1), live_files(table)
    commit(table, "RESTORE", [f for f in old if f not in new], [f for f in new if f not in old])
