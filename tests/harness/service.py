"""The waldelta binary, configured for one lake and at most one database."""

import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

from harness import oracle
from harness.oracle import Location
from harness.postgres import Database
from harness.system import ROOT, clean_environment, eventually


def binary() -> Path:
    return Path(os.environ.get("WALDELTA_BIN") or ROOT / "target/debug/waldelta")


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml(k)} = {toml(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


class Process:
    """A command that runs in the background, with its log in a file."""

    def __init__(self, command: list[Any], environment: dict[str, str], log: Path) -> None:
        self.log_file = log
        with log.open("wb") as output:
            self.popen = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def wait_for_log(self, text: str, timeout: float = 60) -> None:
        def logged() -> bool:
            running = self.running
            found = text in self.log()
            assert found or running, f"exited without logging {text!r}:\n{self.log()}"
            return found

        eventually(f"the log says {text!r}", logged, timeout)

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.popen.send_signal(how)
        assert self.popen.wait(60) == 0, self.log()


class Waldelta:
    """`config` mirrors the TOML file, which is written anew for each command."""

    def __init__(self, db: Database | None, home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        if db:
            self.db = db
        self.home = home
        self.lake = home / "lake"
        self.cache = home / "cache"
        self.config: dict[str, Any] = {
            "cache_dir": str(self.cache),
            **({"source": {"url": db.url()}} if db else {}),
            "lake": {"url": str(self.lake)},
            "batch": {"interval": "100ms"},
        }
        self.environment = clean_environment() | {"HOME": str(home), "XDG_CACHE_HOME": str(self.cache)}
        self.reader_options: dict[str, str] = {}
        self.processes: list[Process] = []

    def command(self, *args: str) -> list[Any]:
        file, draft = self.home / "waldelta.toml", self.home / "waldelta.toml.new"
        draft.write_text("".join(f"{key} = {toml(value)}\n" for key, value in self.config.items()))
        draft.replace(file)
        return [binary(), *args, "--config", file]

    def run(self, *args: str, code: int | None = 0, timeout: float = 120) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end, and checks its exit status unless `code` is None."""
        done = subprocess.run(
            self.command(*args),
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert "panicked" not in done.stderr, done.stderr
        assert code in (None, done.returncode), f"{args}: exit {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def once(self, code: int = 0) -> str:
        """`run --once`. Returns its log."""
        return self.run("run", "--once", code=code).stderr

    def spawn(self, *args: str) -> Process:
        process = Process(self.command(*args), self.environment, self.home / f"{len(self.processes)}.log")
        self.processes.append(process)
        return process

    def start(self) -> Process:
        """`run`, in the background. Returns once it is the writer."""
        process = self.spawn("run")
        process.wait_for_log("streaming from")
        return process

    def sync(self) -> None:
        """Brings the lake up to now: waits for the running service, or runs once if there is none."""
        if any(process.running for process in self.processes):
            self.run("wait", "--timeout", "90s")
        else:
            self.once()

    def status(self) -> Any:
        return json.loads(self.run("status", "--json").stdout)

    def table(self, name: str) -> Any:
        """The entry in `status` of `schema.table`, or of `table` in public."""
        return next(t for t in self.status()["tables"] if t["name"] in (name, f"public.{name}"))

    def location(self, target: str) -> Location:
        """The Delta table in a folder of the lake. A bare name lies in public."""
        folder = target if "/" in target else f"public/{target}"
        return Location(f"{self.config['lake']['url']}/{folder}", self.reader_options)

    def commits(self, target: str) -> list[Any]:
        """The commit infos, oldest first."""
        return list(self.location(target).open().history())[::-1]

    def copies(self, target: str) -> int:
        """How often the table was copied: 1 if it was never rebuilt."""
        return sum(c.get("waldelta", {}).get("kind") == "copy" for c in self.commits(target))

    def assert_equal(self, *tables: str) -> None:
        """Syncs, and compares tables of public with the source in each independent reader."""
        assert tables
        self.sync()
        for table in tables:
            oracle.assert_equal(self.db, ("public", table), self.location(table))

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            assert "panicked" not in process.log(), process.log()
