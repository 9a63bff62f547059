"""Runs one query in Pathway, and prints the milliseconds that each round of changes took, as JSON.

It runs in Pathway's own environment, on a folder that `bench.pathway` has filled. After each round, the
result's row count and total are compared with Postgres's. Without a licence key, Pathway sends no telemetry.
"""

import csv
import json
import math
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import pathway as pw

Row = tuple[Any, ...]
TYPES = {"bigint": int, "integer": int, "numeric": float}


class Changes(pw.io.python.ConnectorSubject):  # type: ignore[misc]
    """The rows that change in some round, of all tables, so that a round is one commit.

    The first round inserts them. A row has zero values in the columns of the other tables.
    """

    def __init__(self, folder: Path, tables: dict[str, dict[str, type]]) -> None:
        super().__init__()
        self.folder, self.tables = folder, tables
        self.types: dict[str, type] = {"source": str}
        for types in tables.values():
            self.types |= types
        self.rows: set[Row] = set()
        self.has_started = threading.Event()

    @property
    def _deletions_enabled(self) -> bool:
        return True

    def run(self) -> None:
        self.has_started.set()
        threading.Event().wait()

    def hand_over(self, number: int) -> None:
        self.has_started.wait()
        rows = set()
        for table in self.tables:
            with (self.folder / f"{table}.{number}.csv").open() as file:
                for line in csv.DictReader(file):
                    line["source"] = table
                    rows.add(tuple(kind(line.get(column, 0)) for column, kind in self.types.items()))
        for changed, send in ((self.rows - rows, self.delete), (rows - self.rows, self.next)):
            for row in changed:
                send(**dict(zip(self.types, row, strict=True)))
        self.rows = rows


class Result:
    """Follows the result's row count, and the total of its floats."""

    def __init__(self) -> None:
        self.count, self.total = 0, 0.0
        self.state = (0, 0.0, 0.0)
        """Both as of the last commit, and when that had been worked through."""
        self.has_moved = threading.Condition()

    def on_change(self, key: Any, row: dict[str, Any], time: int, is_addition: bool) -> None:
        sign = 1 if is_addition else -1
        self.count += sign
        self.total += sign * sum(value for value in row.values() if isinstance(value, float))

    def on_time_end(self, _: int) -> None:
        with self.has_moved:
            self.state = (self.count, self.total, time.perf_counter())
            self.has_moved.notify()

    def is_at(self, count: int, total: float) -> bool:
        return self.state[0] == count and math.isclose(self.state[1], total, rel_tol=1e-9)

    def arrival(self, after: float) -> float:
        """When the result first changed after that moment."""
        with self.has_moved:
            self.has_moved.wait_for(lambda: self.state[2] > after)
            return self.state[2]


def measure(changes: Changes, result: Result, answers: list[tuple[int, float]]) -> None:
    """The clock starts at the commit, a second after Pathway was handed the rows."""
    changes.hand_over(0)
    # The files' rows get a time of their own, which ends only with a later commit.
    while not result.is_at(*answers[0]):
        changes.commit()
        time.sleep(0.5)
    times, wrong = [], 0
    for number in range(1, len(answers)):
        changes.hand_over(number)
        time.sleep(1)
        started = time.perf_counter()
        changes.commit()
        # At a small scale, a round may leave the result as it is.
        if answers[number] != answers[number - 1]:
            times.append(1000 * (result.arrival(started) - started))
        time.sleep(1)
        wrong += not result.is_at(*answers[number])
    print(json.dumps({"milliseconds": times, "wrong": wrong}), flush=True)
    os._exit(0)


def give_up(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main(folder: Path) -> None:
    job, tables = json.loads((folder / "job.json").read_text()), {}
    types = {t: {c: TYPES.get(kind, str) for c, kind in own.items()} for t, own in job["tables"].items()}
    changes = Changes(folder, {table: types[table] for table in types if table in job["keys"]})
    keys = {key for own in job["keys"].values() for key in own}
    keyed = {c: pw.column_definition(dtype=kind, primary_key=c in keys) for c, kind in changes.types.items()}
    changing = pw.io.python.read(changes, schema=pw.schema_builder(keyed), autocommit_duration_ms=None)
    for name, own in types.items():
        tables[name] = pw.io.csv.read(
            folder / f"{name}.csv", schema=pw.schema_from_types(**own), mode="static"
        )
        if name in changes.tables:
            rows = changing.filter(changing.source == name).select(*(pw.this[column] for column in own))
            tables[name] = tables[name].concat_reindex(rows)
    result = Result()
    pw.io.subscribe(pw.sql(job["sql"], **tables), result.on_change, on_time_end=result.on_time_end)
    threading.excepthook = give_up
    threading.Thread(target=measure, args=(changes, result, job["answers"]), daemon=True).start()
    pw.run(monitoring_level=pw.MonitoringLevel.NONE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
