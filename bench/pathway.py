"""Pathway, an incremental engine that keeps its state in memory, on the TPC-H queries that it can run."""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from bench.replica import Pipeline
from bench.report import Figure, ratio
from bench.testbed import Testbed
from bench.tpch import Samples, refresh_each, refresh_views
from harness import dynamic, tpch
from harness.postgres import Database
from harness.system import ROOT, TOOLS, clean_environment

# Its SQL takes none of the 22 as they are, and runs these once they are simplified. It accepts 3, 5, 10 and
# 11 too, but the first three filled 23 GB at scale 0.03, and the last reads no order.
QUERIES = (1, 6)
CHANGING = {"orders": "o_orderkey", "lineitem": "l_orderkey"}
PATIENCE = 600


def install() -> None:
    subprocess.run([ROOT / "scripts/setup", "pathway"], check=True)


def simplified(sql: str) -> str:
    """With dates as text, and without ORDER BY."""
    return re.sub(r"CAST\(('[\d-]+') AS date\)", r"\1", sql).partition("ORDER BY")[0]


class Job:
    """The folder from which `pathway_worker` runs one query. It has only the columns that the query reads."""

    def __init__(self, db: Database, folder: Path, sql: str, rounds: int) -> None:
        self.db, self.folder, self.sql, self.rounds = db, folder, simplified(sql), rounds
        self.answers: list[tuple[int, float]] = []
        self.keys = {table: tpch.KEYS[table].split(", ") for table in CHANGING}
        self.tables: dict[str, dict[str, str]] = {}
        words = set(re.findall(r"\w+", sql))
        columns = "SELECT column_name, data_type FROM information_schema.columns WHERE table_name = %s"
        folder.mkdir()
        for table in words & set(tpch.KEYS):
            wanted = words | set(self.keys.get(table, []))
            self.tables[table] = {name: kind for name, kind in db.sql(columns, [table]) if name in wanted}
            self._dump(table, f"NOT ({self._changes(table)})", f"{table}.csv")
        self.note_round()

    def _changes(self, table: str) -> str:
        if table not in CHANGING:
            return "false"
        turns = (tpch.is_chosen(CHANGING[table], 1000, turn + 1) for turn in range(self.rounds))
        return " OR ".join([*turns, f"{CHANGING[table]} >= {tpch.FIRST_NEW_KEY}"])

    def _dump(self, table: str, condition: str, name: str) -> None:
        command = f"COPY (SELECT {', '.join(self.tables[table])} FROM {table} WHERE {condition}) TO STDOUT"
        with (
            self.db.connect() as connection,
            connection.cursor().copy(f"{command} CSV HEADER".encode()) as copy,
            (self.folder / name).open("wb") as file,
        ):
            file.writelines(copy)

    def note_round(self) -> None:
        for table in self.tables.keys() & CHANGING:
            self._dump(table, self._changes(table), f"{table}.{len(self.answers)}.csv")
        rows = self.db.sql(self.sql)
        total = sum(value for row in rows for value in row if isinstance(value, Decimal))
        self.answers.append((len(rows), float(total)))

    def run(self) -> tuple[list[float], int]:
        """Each round's milliseconds, and the number of rounds after which the result was wrong."""
        job = {"sql": self.sql, "tables": self.tables, "keys": self.keys, "answers": self.answers}
        (self.folder / "job.json").write_text(json.dumps(job))
        command: list[str | Path] = [
            TOOLS / "pathway/bin/python",
            "-P",
            ROOT / "bench/pathway_worker.py",
            self.folder,
        ]
        done = subprocess.run(command, env=clean_environment(), capture_output=True, timeout=PATIENCE)
        if done.returncode:
            raise RuntimeError(done.stderr.decode()[-4000:])
        report = json.loads(done.stdout)
        return report["milliseconds"], report["wrong"]


def beside_pathway(bed: Testbed) -> Iterator[Figure]:
    """Pathway's time is that of its dataflow alone. waldelta's includes reading and committing Delta."""
    db = bed.new_database()
    wd = bed.new_waldelta(db)
    tpch.load(db, bed.rows / 10_000_000)
    bed.own(Pipeline(wd, lambda: None))
    queries = {f"q{number}": sql for number, sql in tpch.queries().items() if number in QUERIES}
    jobs = {name: Job(db, wd.home / name, sql, bed.runs) for name, sql in queries.items()}
    for name, sql in queries.items():
        dynamic.define(wd, name, sql, target_lag="manual")
        db.sql(f"CREATE MATERIALIZED VIEW {name} AS {sql} WITH NO DATA")
    service = wd.start()
    dynamic.refresh(wd)
    samples: Samples = defaultdict(list)
    for run in range(bed.runs):
        db.sql(tpch.change_orders(1000, run + 1))
        refresh_each(wd, list(queries), samples)
        for job in jobs.values():
            job.note_round()
    refresh_views(wd, list(queries), defaultdict(list))
    service.stop()
    for name, job in jobs.items():
        yield (ours := Figure(f"{name}: waldelta", samples[name], "ms"))
        times, wrong = job.run()
        yield (theirs := Figure(f"{name}: Pathway", times, "ms"))
        yield Figure(f"{name}: rounds in which Pathway differed from Postgres", [wrong])
        yield ratio(f"{name}: Pathway / waldelta", theirs, ours)
