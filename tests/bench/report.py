"""Medians, spreads and ratios beside their targets."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness.service import binary

MIB = 1 << 20


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Figure:
    """One line of the report. A target applies to the median."""

    label: str
    samples: Sequence[float]
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def value(self) -> float:
        return median(self.samples)

    def verdict(self) -> str:
        if self.at_most is not None:
            target, met = f"at most {number(self.at_most)}", self.value <= self.at_most
        elif self.at_least is not None:
            target, met = f"at least {number(self.at_least)}", self.value >= self.at_least
        else:
            return ""
        return f"target: {target}, {'met' if met else 'MISSED'}"

    def __str__(self) -> str:
        low, high = min(self.samples), max(self.samples)
        spread = f"({number(low)} to {number(high)})" if len(self.samples) > 1 else ""
        value = f"{number(self.value):>9} {self.unit:<3}"
        return f"  {self.label:<46}{value} {spread:<22}{self.verdict()}".rstrip()


def ratio(
    label: str, ours: Figure, baseline: Figure, at_most: float | None = None, at_least: float | None = None
) -> Figure:
    return Figure(label, [ours.value / baseline.value], "x", at_most, at_least)


def memory(peaks: Sequence[int], label: str = "peak resident memory") -> Figure:
    return Figure(label, [peak / MIB for peak in peaks], "MiB", at_most=512)


def heading(postgres: int, rows: int, changes: int, runs: int) -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    print(f"{binary()}, Postgres {postgres} over loopback TCP, fsync on")
    print(f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else 'unknown'}), {installed:.0f} GiB")
    print(f"{rows:,} rows, {changes:,} changes; median (lowest to highest) of {runs} runs")
    if (rows, changes) != (10_000_000, 1_000_000):
        print("The targets are set for 10,000,000 rows and 1,000,000 changes.")
