"""The benchmark's command line."""

import argparse
import os
import signal
import sys
import time
from contextlib import ExitStack

from bench import downstream, report, running, whole_runs
from bench.testbed import Testbed
from harness.service import binary
from harness.system import ROOT

# They run in this order, in which each leaves the shared table closest to what the next one expects.
SCENARIOS = {
    "copy": whole_runs.copy,
    "verify": whole_runs.verify,
    "restart": whole_runs.restart,
    "small-update": running.small_update,
    "catch-up": whole_runs.catch_up,
    "latency": running.latency,
    "many-commits": running.many_commits,
    "incremental": downstream.incremental,
    "big-transaction": whole_runs.big_transaction,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Times waldelta beside baselines, and checks each result against the source. "
        "A wrong result is an error; a missed target is only reported.",
        epilog="WALDELTA_BIN (default: the release build) and PG_BIN choose the programs. "
        "The data goes under TMPDIR, which should be a real disk with 20 GB free.",
    )
    parser.add_argument("--rows", type=int, default=10_000_000, help="rows in the table (%(default)s)")
    parser.add_argument(
        "--changes",
        type=int,
        help="changes to catch up on, which scales the other streams too (a tenth of the rows)",
    )
    parser.add_argument("--runs", type=int, default=3, help="runs of each measurement (%(default)s)")
    parser.add_argument("scenarios", nargs="*", metavar="scenario", help=f"{', '.join(SCENARIOS)} (all)")
    args = parser.parse_intermixed_args()
    if args.changes is None:
        args.changes = args.rows // 10
    if unknown := [name for name in args.scenarios if name not in SCENARIOS]:
        parser.error(f"unknown scenario {unknown[0]}: choose from {', '.join(SCENARIOS)}")
    if args.runs < 1 or not 1000 <= args.changes <= args.rows:
        parser.error("--runs must be at least 1, and --changes between 1000 and --rows")
    os.environ.setdefault("WALDELTA_BIN", str(ROOT / "target/release/waldelta"))
    if not binary().exists():
        parser.error(f"{binary()} does not exist: run `cargo build --release`, or set WALDELTA_BIN")
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started = time.monotonic()
    with ExitStack() as cleanup:
        bed = Testbed(args.rows, args.changes, args.runs, cleanup)
        report.heading(bed.cluster.version, args.rows, args.changes, args.runs)
        for name, scenario in SCENARIOS.items():
            if name in args.scenarios or not args.scenarios:
                print(f"\n{name}  (starts at {time.monotonic() - started:.0f} s)", flush=True)
                for figure in scenario(bed):
                    print(figure, flush=True)
    print(f"\nEvery result matched the source. Took {time.monotonic() - started:.0f} s.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
