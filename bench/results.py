"""The figures of each scenario, kept in a file so that separate invocations add up to one report."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bench.report import Figure, number
from harness.service import binary


@dataclass(frozen=True)
class Setting:
    """What must be the same for results to go together."""

    rows: int
    changes: int
    postgres: int
    hardware: str
    link: str

    def __str__(self) -> str:
        source = f"Postgres {self.postgres} over {'a veth pair' if self.link == 'network' else self.link}"
        return f"{self.rows:,} rows, {self.changes:,} changes, {source}, {self.hardware}"


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else 'unknown'}), {installed:.0f} GiB"


def build() -> str:
    """Tells one binary from another."""
    with binary().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]


@dataclass(frozen=True)
class Outcome:
    build: str
    runs: int
    seconds: float
    figures: list[Figure]


@dataclass
class Results:
    setting: Setting
    scenarios: dict[str, Outcome] = field(default_factory=dict)

    @classmethod
    def load(cls, file: Path) -> "Results":
        stored = json.loads(file.read_text())
        results = cls(Setting(**stored["setting"]))
        for name, outcome in stored["scenarios"].items():
            figures = [Figure(**figure) for figure in outcome.pop("figures")]
            results.scenarios[name] = Outcome(**outcome, figures=figures)
        return results

    def save(self, file: Path) -> None:
        draft = file.with_name(f"{file.name}.new")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(file)

    def markdown(self, order: list[str]) -> str:
        lines = [str(self.setting), "", "| Measure | Median | Range | Target |", "|---|---|---|---|"]
        for name in order:
            if outcome := self.scenarios.get(name):
                about = f"runs: {outcome.runs}, build {outcome.build}, took {outcome.seconds:.0f} s"
                lines.append(f"| **{name}** ({about}) | | | |")
                lines += [
                    f"| {one.label} | {number(one.value)} {one.unit} | {one.spread()} | {one.verdict()} |"
                    for one in outcome.figures
                ]
        return "\n".join(lines)
