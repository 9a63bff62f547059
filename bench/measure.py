"""Time and memory of processes, and the moments at which Delta commits appear. Linux only."""

import os
import re
import select
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from harness.commit_log import Commit, CommitLog
from harness.service import Process


@dataclass(frozen=True)
class Run:
    seconds: float
    peak: int
    heap: int
    """The most anonymous memory (RssAnon) that was seen. Linux keeps no record of its peak."""
    cpu: float
    """Seconds, of the process itself and in the kernel."""


def resident_memory(pid: int) -> tuple[int, int]:
    """Peak resident bytes since exec, and anonymous bytes now. Both are 0 once the process has ended.

    `ru_maxrss` will not do: it starts at the size of the process that forked.
    """
    found = re.search(r"VmHWM:\s*(\d+).*RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), re.S)
    return (int(found[1]) * 1024, int(found[2]) * 1024) if found else (0, 0)


def cpu_seconds(pid: int) -> float:
    """Of a process that runs, or has ended and not been waited for."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def timed(command: list[Any], environment: dict[str, str], timeout: float = 600, *, sync: bool = True) -> Run:
    """Runs a process from start to exit, discarding its output. `sync` first flushes the disks."""
    if sync:
        os.sync()
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=log)
        ended = os.pidfd_open(process.pid)
        try:
            samples = [resident_memory(process.pid)]
            while not select.select([ended], [], [], 0.01)[0] and time.perf_counter() - started < timeout:
                samples.append(resident_memory(process.pid))
            seconds, cpu = time.perf_counter() - started, cpu_seconds(process.pid)
        finally:
            os.close(ended)
            process.kill()
        if process.wait():
            log.seek(0)
            output = log.read().decode(errors="replace")[-4000:]
            raise RuntimeError(f"{command[0]}: exit {process.returncode} after {seconds:.0f} s\n{output}")
    return Run(seconds, max(peak for peak, _ in samples), max(heap for _, heap in samples), cpu)


def file_sizes(folder: Path) -> dict[Path, int]:
    sizes = {}
    for file in folder.rglob("*"):
        try:
            if file.is_file():
                sizes[file] = file.stat().st_size
        except FileNotFoundError:
            continue  # a running service renamed it
    return sizes


def bytes_added(folder: Path, before: dict[Path, int]) -> int:
    return sum(size for file, size in file_sizes(folder).items() if file not in before)


class HeapWatcher:
    """Samples a running service's anonymous memory, and adds each sample to `sizes`."""

    def __init__(self, service: Process, sizes: list[int]) -> None:
        self._done = Event()
        self._thread = Thread(target=self._watch, args=(service.popen.pid, sizes))

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self, pid: int, sizes: list[int]) -> None:
        while not self._done.wait(0.02):
            sizes.append(resident_memory(pid)[1])


class CommitWatcher:
    """Notes, to about a millisecond, when each new commit of a running service becomes visible."""

    PATIENCE = 120

    def __init__(
        self, log: CommitLog, service: Process, position_of: Callable[[Commit], int] = lambda it: it.position
    ) -> None:
        self.compactions = 0
        self.version = -1
        """That of the commit which `arrival` found last."""
        self._position_of = position_of
        self.service = service
        self._batches: SimpleQueue[tuple[Commit, float]] = SimpleQueue()
        self._position, self._seen_at = 0, 0.0
        self._done = Event()
        self._thread = ThreadPoolExecutor(1)
        self._watching = self._thread.submit(self._watch, log, log.latest() + 1)

    def __enter__(self) -> "CommitWatcher":
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.shutdown()
        self._watching.result()

    def _watch(self, log: CommitLog, version: int) -> None:
        while not self._done.is_set():
            if not log.file(version).exists():
                time.sleep(0.0005)
                continue
            seen_at = time.perf_counter()
            commit = log.read(version)
            if commit.kind == "compact":
                self.compactions += 1
            else:
                self._batches.put((commit, seen_at))
            version += 1

    def arrival(self, lsn: int) -> float:
        """Waits for the first commit past `lsn`, and returns when it appeared. Ask in order of LSN."""
        while self._position <= lsn:
            try:
                commit, self._seen_at = self._batches.get(timeout=self.PATIENCE)
            except Empty:
                raise RuntimeError(f"no commit came:\n{self.service.log()[-4000:]}") from None
            self._position, self.version = self._position_of(commit), commit.version
        return self._seen_at
