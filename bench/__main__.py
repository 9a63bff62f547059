"""The benchmark's command line."""

import argparse
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from bench import (
    chart,
    debezium,
    downstream,
    dynamic_tables,
    independence,
    many_tables,
    migrations,
    old_rows,
    outliers,
    pathway,
    pipes,
    running,
    source_load,
    tpch,
    variants,
    whole_runs,
)
from bench.report import Figure
from bench.results import Outcome, Results, Setting, build, hardware
from bench.testbed import Testbed
from harness.service import binary
from harness.system import ROOT

# They run in this order. Those up to `many-commits` share the large table, and the five from `catch-up` on
# share its backlog.
SCENARIOS: dict[str, Callable[[Testbed], Iterator[Figure]]] = {
    "copy": whole_runs.copy,
    "verify": whole_runs.verify,
    "small-update": running.small_update,
    "catch-up": whole_runs.catch_up,
    "other-links": whole_runs.other_links,
    "debezium": whole_runs.beside_debezium,
    "heap": whole_runs.heap,
    "tenants": migrations.tenants,
    "latency": running.latency,
    "old-rows": old_rows.catch_up,
    "few-old-rows": old_rows.small_update,
    "incremental": downstream.incremental,
    "daily-revenue": dynamic_tables.daily_revenue,
    "three-levels": dynamic_tables.three_levels,
    "killed-copy": migrations.killed_copy,
    "migrations": migrations.migrations,
    "many-commits": running.many_commits,
    "dropped-partition": migrations.dropped_partition,
    "larger-table": dynamic_tables.larger_table,
    "tpch": tpch.tpch_refreshes,
    "pathway": pathway.beside_pathway,
    "many-tables": many_tables.many_tables,
    "small-tables": many_tables.small_tables,
    "independence": independence.independence,
    "pgbench": source_load.pgbench,
    "pgbench-behind": source_load.pgbench_behind,
    "append": variants.append,
    "modes": variants.modes,
    "uuid-keys": variants.uuid_keys,
    "text-keys": variants.text_keys,
    "wide": variants.wide,
    "toast": variants.toast,
    "hot-key": variants.hot_key,
    "one-row": variants.one_row,
    "minio": variants.minio,
    "big-transaction": whole_runs.big_transaction,
    "subtransactions": outliers.subtransactions,
    "aged": outliers.aged,
    "scattered": outliers.scattered,
    "huge-value": outliers.huge_value,
    "pipe-files": pipes.files,
    "pipe-kafka": pipes.kafka,
    "pipe-http": pipes.http,
    "pipe-many-files": pipes.many_files,
}
ONLY_BY_NAME = ("debezium", "many-commits", "pathway")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Times waldelta beside baselines, and checks each result against the source. "
        "A wrong result is an error; a missed target is only reported.",
        epilog="WALDELTA_BIN (default: the release build) and PG_BIN choose the programs. "
        "The data goes under TMPDIR, which should be a real disk with 30 GB free.",
    )
    add = parser.add_argument
    add("--rows", type=int, default=10_000_000, help="rows in the large table (%(default)s)")
    add("--changes", type=int, help="changes to catch up on, which scales all streams (a tenth of the rows)")
    add("--runs", type=int, default=3, help="runs of each measurement (%(default)s)")
    add("--link", choices=["network", "loopback"], default="network", help="to Postgres (%(default)s)")
    add("--results", type=Path, metavar="FILE", help="keeps the latest figures of each scenario, as JSON")
    add("--table", action="store_true", help="runs nothing, and prints --results as one Markdown table")
    add("--chart", type=Path, metavar="FILE", help="draws the headline times, as SVG")
    choices = f"{', '.join(SCENARIOS)}; or `default`, which is all but {', '.join(ONLY_BY_NAME)}"
    add("scenarios", nargs="*", default=["default"], metavar="scenario", help=choices)
    args = parser.parse_intermixed_args()
    if args.table:
        if not (args.results and args.results.exists()):
            parser.error("--table needs the --results of an earlier run")
        return args

    if args.changes is None:
        args.changes = args.rows // 10
    if unknown := [name for name in args.scenarios if name not in (*SCENARIOS, "default")]:
        parser.error(f"unknown scenario {unknown[0]}: choose from {choices}")
    if "default" in args.scenarios:
        args.scenarios += [name for name in SCENARIOS if name not in ONLY_BY_NAME]
    if args.runs < 1 or not 1000 <= args.changes <= args.rows // 2:
        parser.error("--runs must be at least 1, and --changes between 1000 and half of --rows")
    if args.link == "network" and os.geteuid():
        parser.error("only root can make a network namespace: run as root, or add --link loopback")
    for file in (args.results, args.chart):
        if file and not file.parent.is_dir():
            parser.error(f"{file.parent} is not a folder")
    os.environ.setdefault("WALDELTA_BIN", str(ROOT / "target/release/waldelta"))
    if not binary().exists():
        parser.error(f"{binary()} does not exist: run `cargo build --release`, or set WALDELTA_BIN")
    return args


def run_scenario(name: str, bed: Testbed) -> Outcome | None:
    """A failure is printed, and leaves the other scenarios to run."""
    print(f"\n{name}", flush=True)
    started, built, figures = time.monotonic(), build(), []
    try:
        with bed.scenario():
            for figure in SCENARIOS[name](bed):
                print(figure, flush=True)
                figures.append(figure)
    except Exception:
        traceback.print_exc()
        print(f"  FAILED after {time.monotonic() - started:.0f} s", flush=True)
        return None
    outcome = Outcome(built, bed.runs, time.monotonic() - started, figures)
    print(f"  took {outcome.seconds:.0f} s", flush=True)
    return outcome


def measure(args: argparse.Namespace) -> tuple[Results, list[str]]:
    """Returns the results, and the scenarios that failed."""
    if "debezium" in args.scenarios:
        debezium.install()
    if "pathway" in args.scenarios:
        pathway.install()
    with ExitStack() as cleanup:
        bed = Testbed(args.rows, args.changes, args.runs, cleanup, args.link)
        setting = Setting(args.rows, args.changes, bed.cluster.version, hardware(), args.link)
        results = Results.load(args.results) if args.results and args.results.exists() else Results(setting)
        if results.setting != setting:
            sys.exit(f"{args.results} is for {results.setting}, and this run for {setting}")
        print(f"{binary()}\n{setting}; fsync on\nMedians and ranges of {args.runs} runs")
        if (args.rows, args.changes) != (10_000_000, 1_000_000):
            print("The targets are set for 10,000,000 rows and 1,000,000 changes.")

        failed = []
        for name in (name for name in SCENARIOS if name in args.scenarios):
            if outcome := run_scenario(name, bed):
                results.scenarios[name] = outcome
            else:
                results.scenarios.pop(name, None)
                failed.append(name)
            if args.results:
                results.save(args.results)
    return results, failed


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed: list[str] = []
    if args.table:
        results = Results.load(args.results)
        print(results.markdown(list(SCENARIOS)))
    else:
        started = time.monotonic()
        results, failed = measure(args)
        verdict = f"FAILED: {', '.join(failed)}" if failed else "Every result matched the source"
        print(f"\n{verdict}. Took {time.monotonic() - started:.0f} s.")
    if args.chart:
        args.chart.write_text(chart.draw(results))
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
