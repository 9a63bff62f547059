"""Where programs are, free ports, seeds, and waiting for a condition."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"

T = TypeVar("T")

PORTS_HELD = 100
_holders: deque[socket.socket] = deque()


def free_port() -> int:
    """A port that refuses connections until a server binds it by number, with SO_REUSEADDR.

    The latest ports stay bound, or Linux could give one to another socket before its server has started.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _holders.append(holder)
    if len(_holders) > PORTS_HELD:
        _holders.popleft().close()
    return int(holder.getsockname()[1])


def seeds(*usual: int) -> Sequence[int]:
    """`SEEDS=1..200` picks a range instead, and `SEEDS=17` one seed."""
    if not os.environ.get("SEEDS"):
        return usual
    first, _, last = os.environ["SEEDS"].partition("..")
    return range(int(first), int(last or first) + 1)


def java_home() -> Path:
    """Java 17, which is the one release that both Trino 434 and Spark 3.5 run on."""
    return (TOOLS / "java/lib/jvm").resolve()


def java() -> str:
    return str(java_home() / "bin/java")


def eventually(what: str, condition: Callable[[], T | None], timeout: float = 60) -> T:
    """Returns the first truthy result of `condition`."""
    deadline = time.monotonic() + timeout
    while True:
        if result := condition():
            return result
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {timeout} s: {what}")
        time.sleep(0.02)


def clean_environment() -> dict[str, str]:
    """The environment without anything that could lead a client to a server that is not the test's."""
    foreign = ("PG", "WALDELTA_", "AWS_", "AZURE_", "GOOGLE_", "RUST_LOG", "NOTIFY_", "WATCHDOG_")
    return {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
