"""Changes that are written once, and taken again and again from copies of the same slots."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bench.measure import Run, bytes_added, file_sizes, timed
from bench.replica import Pipeline
from bench.workload import commit_all
from harness.system import clean_environment


@contextmanager
def borrowed_slot(pipeline: Pipeline, original: str) -> Iterator[str]:
    name = f"{pipeline.name}_baseline"
    pipeline.copy_slot(original, name)
    try:
        yield name
    finally:
        pipeline.drop_slot(name)


def recvlogical(pipeline: Pipeline, slot: str) -> list[Any]:
    """The command that asks for the same stream as the pipeline does, and discards it."""
    return [
        pipeline.db.cluster.bin / "pg_recvlogical", "--dbname", pipeline.db.url(), f"--slot={slot}",
        "--start", "--no-loop", "--file=/dev/null", "--option=proto_version=1",
        f"--option=publication_names={','.join(pipeline.publications())}",
    ]  # fmt: skip


class Backlog:
    """The baselines read the first pipeline's stream.

    waldelta reads to the end of the WAL, so nothing else may write to the server while a backlog is in use.
    """

    def __init__(self, pipelines: Sequence[Pipeline], transactions: Iterable[str]) -> None:
        self.first, self.db = pipelines[0], pipelines[0].db
        self.runs: dict[Pipeline, list[Run]] = defaultdict(list)
        self.written: dict[Pipeline, list[int]] = defaultdict(list)
        for pipeline in pipelines:
            pipeline.settle()
            pipeline.save()
        commit_all(self.db, transactions)
        self._end = self.db.value("SELECT pg_current_wal_flush_lsn()::text")
        self.db.sql("CHECKPOINT")

        # This also leaves the WAL in the page cache for whichever program comes first.
        started = time.perf_counter()
        self.bytes, self.changes, self._last_commit = self.db.sql(
            """SELECT sum(length(data)), count(*) FILTER (WHERE chr(get_byte(data, 0)) IN ('I', 'U', 'D')),
                      max(lsn)::text
               FROM pg_logical_slot_peek_binary_changes(
                   %s, NULL, NULL, 'proto_version', '1', 'publication_names', %s)""",
            [self.first.saved, ",".join(self.first.publications())],
        )[0]
        self.decoding_seconds = time.perf_counter() - started

    def discard(self) -> Run:
        """Times pg_recvlogical."""
        with borrowed_slot(self.first, self.first.saved) as slot:
            run = timed([*recvlogical(self.first, slot), f"--endpos={self._end}"], clean_environment())
            done = "SELECT confirmed_flush_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
            if not self.db.value(done, [self._last_commit, slot]):
                raise AssertionError("pg_recvlogical stopped before the last commit")
        return run

    def replay(self, pipeline: Pipeline) -> Run:
        """Times waldelta, and checks its result."""
        pipeline.rewind()
        before = file_sizes(pipeline.wd.lake)
        self.runs[pipeline].append(run := pipeline.timed("run", "--once"))
        self.written[pipeline].append(bytes_added(pipeline.wd.lake, before))
        pipeline.check()
        return run
