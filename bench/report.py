"""Medians, spreads and ratios beside their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from bench.measure import Run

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
    bar: str = ""
    """Its name in the chart, if it is shown there."""

    @property
    def value(self) -> float:
        return median(self.samples)

    def spread(self) -> str:
        return f"{number(min(self.samples))} to {number(max(self.samples))}" if len(self.samples) > 1 else ""

    def verdict(self) -> str:
        if self.at_most is not None:
            target, met = f"at most {number(self.at_most)}", self.value <= self.at_most
        elif self.at_least is not None:
            target, met = f"at least {number(self.at_least)}", self.value >= self.at_least
        else:
            return ""
        return f"{target}: {'met' if met else 'MISSED'}"

    def __str__(self) -> str:
        value = f"{number(self.value):>9} {self.unit:<5}"
        return f"  {self.label:<54}{value} {self.spread():<20}{self.verdict()}".rstrip()


def seconds(label: str, runs: Sequence[Run], bar: str = "") -> Figure:
    return Figure(label, [run.seconds for run in runs], "s", bar=bar)


def mebibytes(label: str, sizes: Sequence[int]) -> Figure:
    return Figure(label, [size / MIB for size in sizes], "MiB")


def ratio(
    label: str, ours: Figure, baseline: Figure, at_most: float | None = None, at_least: float | None = None
) -> Figure:
    return Figure(label, [ours.value / baseline.value], "x", at_most, at_least)


def memory(peaks: Sequence[int], label: str = "peak resident memory") -> Figure:
    """A limit is about the worst run."""
    return Figure(label, [max(peaks) / MIB], "MiB", at_most=512)
