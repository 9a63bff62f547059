"""What an operator does: runs psql and `check`, reloads the service, and asks its HTTP endpoints."""

import json
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

import psycopg

from harness.postgres import PASSWORD, Database
from harness.service import Process, Waldelta, binary
from harness.system import clean_environment, eventually, free_port


def invoke(wd: Waldelta, *args: str, code: int | None = 0) -> subprocess.CompletedProcess[str]:
    """Runs the binary in the service's home, with exactly these arguments and no terminal."""
    done = subprocess.run(
        [binary(), *args],
        env=wd.environment,
        cwd=wd.home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "panicked" not in done.stderr, done.stderr
    assert code in (None, done.returncode), f"{args}: exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def psql(db: Database, script: str, user: str = "postgres") -> None:
    done = subprocess.run(
        [db.cluster.bin / "psql", "-X", "-v", "ON_ERROR_STOP=1", db.url(user)],
        input=script,
        env=clean_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{done.stderr}\n{script}"


def source_objects(db: Database) -> list[Any]:
    """All that waldelta could create or alter in a database. A row's xmin shows that it was written."""
    return db.sql(
        """SELECT concat_ws(' ', 'slot', slot_name, confirmed_flush_lsn) FROM pg_replication_slots
           UNION ALL SELECT concat_ws(' ', 'publication', pubname, xmin) FROM pg_publication
           UNION ALL SELECT concat_ws(' ', 'published', prrelid::regclass, xmin) FROM pg_publication_rel
           UNION ALL SELECT concat_ws(' ', 'role', rolname, xmin) FROM pg_authid
           UNION ALL SELECT concat_ws(' ', 'schema', nspname, xmin) FROM pg_namespace
           UNION ALL SELECT concat_ws(' ', 'relation', relname, xmin) FROM pg_class WHERE oid >= 16384
           ORDER BY 1"""
    )


def lake_files(wd: Waldelta) -> dict[str, bytes]:
    return {str(file): file.read_bytes() for file in wd.lake.rglob("*") if file.is_file()}


class Check:
    """The report of `waldelta check`."""

    def __init__(self, wd: Waldelta) -> None:
        done = wd.run("check", "--json", code=None)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        self.findings: list[dict[str, str]] = report["findings"]
        self.rebuilds: list[dict[str, str]] = report["rebuilds"]
        assert (report["ok"], done.returncode) == ((False, 3) if self.subjects("error") else (True, 0))

    def __repr__(self) -> str:
        return "\n".join(str(finding) for finding in self.findings if finding["level"] != "ok")

    def subjects(self, *levels: str) -> set[str]:
        return {finding["subject"] for finding in self.findings if finding["level"] in levels}

    def says(self, subject: str) -> str:
        """The messages and fixes about one subject."""
        return "\n".join(f"{f['message']} {f.get('fix')}" for f in self.findings if f["subject"] == subject)


@contextmanager
def pooler(db: Database) -> Iterator[int]:
    """pgbouncer in transaction mode, on the port that it yields."""
    port, owner, settings = free_port(), db.cluster.owner, db.cluster.home / f"{db.name}-pooler.ini"
    settings.write_text(
        f"[databases]\n{db.name} = host=127.0.0.1 port={db.cluster.port} user=postgres password={PASSWORD}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\n"
    )

    def answers() -> bool:
        try:
            with psycopg.connect(db.url(port=port)) as connection:
                return bool(connection.execute("SELECT true").fetchone())
        except psycopg.OperationalError:
            return False

    program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
    with subprocess.Popen([program, "-q", settings], user=owner.pw_uid if owner else None) as process:
        try:
            eventually("the pooler answers", answers)
            yield port
        finally:
            process.kill()


def reload(wd: Waldelta, process: Process, text: str | None = None) -> str:
    """Sends SIGHUP, with `wd.config` or else `text` in the file. Returns the log up to the verdict."""
    file = wd.command()[-1]
    if text is not None:
        file.write_text(text)
    before = len(process.log())
    process.popen.send_signal(signal.SIGHUP)

    def verdict() -> str | None:
        assert process.running, process.log()
        log = process.log()[before:]
        return log if re.search("(reloaded the|keeping the old) configuration.*\n", log) else None

    return eventually("the service answers SIGHUP", verdict)


class Metrics:
    """One scrape. Names are without their prefix."""

    def __init__(self, text: str) -> None:
        self.types = dict(re.findall(r"(?m)^# TYPE waldelta_(\w+) (\w+)$", text))
        self.samples: list[tuple[str, dict[str, str], float]] = []
        for line in text.splitlines():
            if line and not line.startswith("#"):
                sample = re.fullmatch(r"waldelta_(\w+)\{(.*)\} (\S+)", line)
                assert sample, line
                labels = dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', sample[2]))
                self.samples.append((sample[1], labels, float(sample[3])))

    def get(self, name: str, table: str | None = None, **labels: str) -> float | None:
        """The value of the one series that matches, if there is one. `table` lies in public."""
        wanted = labels | ({"table": f"public.{table}"} if table else {})
        found = [value for n, has, value in self.samples if n == name and wanted.items() <= has.items()]
        assert len(found) <= 1, (name, wanted, found)
        return found[0] if found else None


class Endpoints:
    """The HTTP server of a `run` process."""

    def __init__(self, process: Process) -> None:
        process.wait_for_log("listening")
        address = re.search(r"listening.*address=\"?([\d.]+):(\d+)", process.log())
        assert address, process.log()
        self.process, self.host, self.port = process, address[1], int(address[2])

    @classmethod
    def start(cls, wd: Waldelta) -> "Endpoints":
        wd.config.setdefault("http", {"listen": "127.0.0.1:0"})
        return cls(wd.spawn("run"))

    def ask(self, path: str, method: str = "GET") -> tuple[int, str]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode().strip()

    def wait_for(self, path: str, status: int) -> str:
        """Returns the body of the first reply with that status."""

        def reply() -> tuple[int, str] | None:
            found = self.ask(path)
            return found if found[0] == status else None

        return eventually(f"{path} is {status}", reply)[1]

    def metrics(self) -> Metrics:
        status, text = self.ask("/metrics")
        assert status == 200, text
        return Metrics(text)

    def wait_for_metric(self, value: float, name: str, table: str | None = None, **labels: str) -> None:
        what = f"{name} {table or ''} {labels or ''} is {value}"
        eventually(what, lambda: self.metrics().get(name, table, **labels) == value, timeout=30)
