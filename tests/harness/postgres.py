"""Throw-away Postgres clusters on loopback."""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from harness.system import clean_environment, free_port

PASSWORD = "s3cret-Pw"
DEFAULT_SETTINGS = {
    "wal_level": "logical",
    "listen_addresses": "127.0.0.1",
    "fsync": "off",
    "max_replication_slots": "20",
    "max_wal_senders": "20",
    "max_prepared_transactions": "10",
    "shared_buffers": "64MB",
    "track_commit_timestamp": "on",
}


def pg_bin() -> Path:
    """`PG_BIN`, or else the system's server."""
    return Path(os.environ.get("PG_BIN") or system_pg_bin())


def system_pg_bin() -> Path:
    """The newest server that the system's packages installed."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3]))
    initdb = found[-1] if found else shutil.which("initdb")
    if not initdb:
        raise RuntimeError("no Postgres server found: run scripts/setup, or set PG_BIN")
    return Path(initdb).resolve().parent


class Cluster:
    """One server. It runs as `nobody` when we are root, which Postgres refuses to be."""

    def __init__(self, settings: dict[str, str] | None = None, *, binaries: Path | None = None) -> None:
        self.bin = (binaries or pg_bin()).resolve()
        self.home = Path(tempfile.mkdtemp(prefix="waldelta-pg-"))
        self.data = self.home / "data"
        self.host, self.port = "127.0.0.1", free_port()
        self.settings = DEFAULT_SETTINGS | (settings or {})
        self.owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self.give(self.home)

    def give(self, path: Path) -> None:
        """Lets the server's user own `path`."""
        if self.owner:
            os.chown(path, self.owner.pw_uid, self.owner.pw_gid)

    def program(self, name: str, *args: object, check: bool = True) -> str:
        """Runs one of Postgres's programs as the server's user."""
        done = subprocess.run(
            [self.bin / name, *map(str, args)],
            user=self.owner.pw_uid if self.owner else None,
            group=self.owner.pw_gid if self.owner else None,
            cwd=self.home,
            env=clean_environment() | {"PGPASSWORD": PASSWORD, "HOME": str(self.home)},
            capture_output=True,
            text=True,
            check=False,
        )
        if check and done.returncode:
            raise RuntimeError(f"{name} failed: {done.stdout}{done.stderr}{self.log()[-2000:]}")
        return done.stdout

    def init(self) -> "Cluster":
        password_file = self.home / "password"
        password_file.write_text(PASSWORD)
        self.program(
            "initdb", "-D", self.data, "-U", "postgres", "-E", "UTF8", "--locale=C", "--no-sync",
            "-A", "scram-sha-256", f"--pwfile={password_file}",
        )  # fmt: skip
        return self

    def start(self) -> "Cluster":
        settings = self.settings | {"port": str(self.port), "unix_socket_directories": str(self.home)}
        (self.home / "test.conf").write_text("".join(f"{k} = '{v}'\n" for k, v in settings.items()))
        with (self.data / "postgresql.conf").open("a") as conf:
            conf.write(f"include_if_exists = '{self.home / 'test.conf'}'\n")
        self.program("pg_ctl", "-D", self.data, "-l", self.home / "log", "-w", "start")
        return self

    def stop(self, mode: str = "fast") -> None:
        """`immediate` is a crash."""
        self.program("pg_ctl", "-D", self.data, "-m", mode, "-w", "stop")

    def destroy(self) -> None:
        self.program("pg_ctl", "-D", self.data, "-m", "immediate", "-w", "stop", check=False)
        shutil.rmtree(self.home, ignore_errors=True)

    def log(self) -> str:
        log = self.home / "log"
        return log.read_text(errors="replace") if log.exists() else ""

    @property
    def version(self) -> int:
        return int((self.data / "PG_VERSION").read_text())

    def database(self, name: str = "postgres") -> "Database":
        return Database(self, name)

    def create_database(self, name: str, options: str = "") -> "Database":
        admin = self.database()
        admin.sql(f"CREATE DATABASE {quote(name)} {options}")
        admin.close()
        return self.database(name)


def quote(*parts: str) -> str:
    return sql.Identifier(*parts).as_string()


class Database:
    """A database, with one superuser connection that is opened on need and commits each call."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster = cluster
        self.name = name
        self._connection: psycopg.Connection[Any] | None = None

    def url(self, user: str = "postgres", password: str = PASSWORD, port: int | None = None) -> str:
        """`port` is that of a proxy on loopback."""
        address = f"127.0.0.1:{port}" if port else f"{self.cluster.host}:{self.cluster.port}"
        return f"postgres://{user}:{password}@{address}/{self.name}"

    def connect(self, *, autocommit: bool = True) -> psycopg.Connection[Any]:
        return psycopg.connect(
            self.url(), autocommit=autocommit, client_encoding="UTF8", prepare_threshold=None
        )

    def sql(self, statements: str, params: Any = None) -> list[Any]:
        """Several statements in one call are one transaction. Returns the rows of the first."""
        if self._connection is None or self._connection.closed:
            self._connection = self.connect()
        cursor = self._connection.execute(statements.encode(), params)
        return cursor.fetchall() if cursor.description else []

    def value(self, query: str, params: Any = None) -> Any:
        rows = self.sql(query, params)
        return rows[0][0] if rows else None

    def pgbench(self, *args: object) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.cluster.bin / "pgbench", *map(str, args), self.url()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=clean_environment(),
        )

    def close(self) -> None:
        if self._connection:
            self._connection.close()
