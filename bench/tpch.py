"""The 22 queries of TPC-H as dynamic tables, beside DuckDB and Postgres's materialized views."""

import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean, median

from bench.dynamic_tables import duckdb_on, heap, seconds_of
from bench.measure import HeapWatcher
from bench.replica import Pipeline
from bench.report import Figure, ratio
from bench.testbed import Testbed
from harness import dynamic, tpch
from harness.service import Waldelta

Samples = dict[str, list[float]]


def refresh_each(wd: Waldelta, names: list[str], samples: Samples, *flags: str) -> None:
    """One at a time. A refresh's time includes its commit, and neither the command's start nor the cut."""
    for name in names:
        report = dynamic.refresh(wd, name, *flags)[f"public.{name}"]
        if report:
            samples[name].append(1000 * report["seconds"])


def refresh_views(wd: Waldelta, names: list[str], samples: Samples) -> None:
    """Also compares each dynamic table with its view."""
    with dynamic.oracle(wd.db) as connection:
        for name in names:
            started = time.perf_counter()
            connection.execute(f"REFRESH MATERIALIZED VIEW {name}".encode())
            samples[name].append(1000 * (time.perf_counter() - started))
            columns, expected = dynamic.answer(connection, f"SELECT * FROM {name}")
            found = dynamic.location(wd, name).read("deltalake").select(columns)
            dynamic.assert_same_rows(dynamic.rows_of(found), expected, name)


def mean(label: str, samples: Samples, names: list[str]) -> Figure:
    return Figure(f"{label}, geometric mean", [geometric_mean(median(samples[name]) for name in names)], "ms")


def tpch_refreshes(bed: Testbed) -> Iterator[Figure]:
    """Scale 1 at the default size. Each run changes 0.1% of the orders, and their lines.

    Queries 2, 11 and 16 read neither table. They cost nothing, and are left out of the incremental means.
    """
    db = bed.new_database()
    tpch.load(db, bed.rows / 10_000_000)
    queries = {f"q{number}": sql for number, sql in tpch.queries().items()}
    names, wd = list(queries), bed.new_waldelta(db)
    bed.own(Pipeline(wd, lambda: None))
    for name, sql in queries.items():
        dynamic.define(wd, name, sql, target_lag="manual")
        db.sql(f"CREATE MATERIALIZED VIEW {name} AS {sql} WITH NO DATA")
    db.sql("VACUUM (FREEZE, ANALYZE)")
    first, incremental, full, by_duckdb, by_postgres = (defaultdict[str, list[float]](list) for _ in range(5))
    heaps: list[int] = []
    with HeapWatcher(wd.start(), heaps):
        refresh_each(wd, names, first)
        for run in range(bed.runs):
            db.sql(tpch.change_orders(1000, run + 1))
            refresh_each(wd, names, incremental)
            refresh_views(wd, names, by_postgres)
            connection = duckdb_on(wd, *tpch.KEYS)
            for name, sql in queries.items():
                by_duckdb[name].append(1000 * seconds_of(connection, sql))
            connection.close()
        for _ in range(bed.runs):
            refresh_each(wd, names, full, "--full")
    refresh_views(wd, names, defaultdict(list))

    kinds = {"incremental": incremental, "full": full, "DuckDB": by_duckdb, "Postgres": by_postgres}
    for name in names:
        yield from (Figure(f"{name}: {kind}", its[name], "ms") for kind, its in kinds.items() if name in its)
    changed = [name for name in names if name in incremental]
    yield (ours := mean(f"{len(changed)} incremental refreshes", incremental, changed))
    yield ratio("DuckDB / incremental", mean("", by_duckdb, changed), ours, at_least=5)
    yield ratio("REFRESH MATERIALIZED VIEW / incremental", mean("", by_postgres, changed), ours, at_least=20)
    yield mean("first builds, with their caches", first, names)
    yield (ours := mean("full refreshes", full, names))
    yield ratio("full refresh / DuckDB", ours, mean("", by_duckdb, names), at_most=2)
    yield heap(heaps)
