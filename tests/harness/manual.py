"""Reads the manual's pages and the binary's help."""

import functools
import re
import subprocess
from pathlib import Path

from harness.service import binary
from harness.system import ROOT, clean_environment

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


def section(page: Path, title: str) -> str:
    """The text under a second-level heading."""
    return page.read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def blocks(text: str, *languages: str) -> list[str]:
    return [code for language, code in FENCED.findall(text) if language in languages]


def rows(text: str) -> list[list[str]]:
    """The cells of each table row that starts with code."""
    lines = [line for line in text.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def code_spans(text: str) -> list[str]:
    return re.findall(r"`([^`]+)`", FENCED.sub("", text))


@functools.cache
def help_text(*command: str) -> str:
    arguments = [str(binary()), *command, "--help"]
    return subprocess.run(
        arguments, env=clean_environment(), capture_output=True, text=True, check=True
    ).stdout


def commands() -> list[str]:
    listed = help_text().split("Commands:\n")[1].split("\n\n")[0]
    return [name for name in re.findall(r"(?m)^  (\w+)", listed) if name != "help"]


def flags(*command: str) -> set[str]:
    return set(re.findall(r"(?m)^ {2,6}(?:-\w, )?(--[\w-]+)", help_text(*command))) - {"--help"}
