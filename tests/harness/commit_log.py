"""The JSON commits of a Delta table on local disk, read without a Delta library."""

import json
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any


def lsn_number(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


@dataclass(frozen=True)
class Commit:
    version: int
    lines: list[Any]

    def actions(self, name: str) -> list[Any]:
        return [line[name] for line in self.lines if name in line]

    @property
    def info(self) -> Any:
        return self.actions("commitInfo")[0]["waldelta"]

    @property
    def kind(self) -> str:
        return str(self.info["kind"])

    @property
    def position(self) -> int:
        return lsn_number(self.info["to"])


def statistics(add: Any) -> Any:
    """The statistics of an `add` action, with every digit of their numbers."""
    return json.loads(add["stats"], parse_float=Decimal)


class CommitLog:
    def __init__(self, table: Path | str) -> None:
        self.table = Path(table)
        self.folder = self.table / "_delta_log"

    def file(self, version: int) -> Path:
        return self.folder / f"{version:020}.json"

    def versions(self) -> list[int]:
        return sorted(int(file.stem) for file in self.folder.glob("[0-9]" * 20 + ".json"))

    def latest(self) -> int:
        """The newest version, or -1 if the table does not exist yet."""
        return max(self.versions(), default=-1)

    def read(self, version: int) -> Commit:
        return Commit(version, [json.loads(line) for line in self.file(version).read_bytes().splitlines()])

    def commits(self, after: int = -1) -> list[Commit]:
        return [self.read(version) for version in self.versions() if version > after]
