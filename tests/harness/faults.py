"""What the fault tests share: two tables with a workload, positions, and ways to hurt the service."""

import resource
from collections.abc import Callable

from harness.postgres import Database
from harness.proxies import Action, HttpProxy, Match, fail
from harness.service import Process, Waldelta
from harness.system import eventually

refuse = fail(403, "AccessDenied")
"""A fault that the store's client does not retry, so that it reaches the service at once."""


def create_tables(db: Database, rows: int = 100) -> None:
    """`t` has a key. `bag` has none, so that a change applied twice shows."""
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, v text);
               INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, {rows}) g;
               CREATE TABLE bag (id int, v text);
               ALTER TABLE bag REPLICA IDENTITY FULL;
               INSERT INTO bag SELECT g % 10, 'first' FROM generate_series(1, {rows}) g""")


def change(db: Database) -> None:
    """One transaction that inserts, updates and deletes in both tables."""
    db.sql("""INSERT INTO t SELECT max(id) + 1, 'new' FROM t;
              UPDATE t SET v = md5(v) WHERE id % 7 = 0;
              DELETE FROM t WHERE id = (SELECT min(id) FROM t);
              INSERT INTO bag VALUES (1, 'twin'), (1, 'twin');
              UPDATE bag SET v = md5(v) WHERE id = 2;
              DELETE FROM bag WHERE ctid = (SELECT ctid FROM bag WHERE id = 1 LIMIT 1)""")


def versions(wd: Waldelta) -> list[int]:
    return [wd.location(table).open().version() for table in ("t", "bag")]


def count(wd: Waldelta, table: str) -> int:
    return int(wd.location(table).query("SELECT count(*) AS n FROM t")["n"][0].as_py())


def assert_equal_without_rebuild(wd: Waldelta) -> None:
    wd.assert_equal("t", "bag")
    assert (wd.copies("t"), wd.copies("bag")) == (1, 1)


def lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def wal_end(db: Database) -> int:
    return lsn(db.value("SELECT pg_current_wal_insert_lsn()::text"))


def slot_position(db: Database) -> int:
    query = "SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE slot_name = 'waldelta'"
    return lsn(db.value(query))


def wait_until_slots_are_free(db: Database) -> None:
    query = "SELECT count(*) = 0 FROM pg_replication_slots WHERE active AND slot_type = 'logical'"
    eventually("the slots are free", lambda: db.value(query))


def write_elsewhere(db: Database, size: int = 100_000) -> None:
    """Writes about `size` bytes of WAL in another database of the cluster."""
    with db.cluster.database().connect() as other:
        other.execute("SELECT pg_logical_emit_message(true, 'noise', repeat('x', %s))", (size,))


def set_wal_sender_timeout(db: Database, timeout: str) -> None:
    db.sql(f"ALTER DATABASE {db.name} SET wal_sender_timeout = '{timeout}'")


def wait_for_feedback(db: Database) -> None:
    """Returns when the service has reported its position twice more."""
    seen = set()

    def reported() -> bool:
        seen.add(db.value("SELECT max(reply_time) FROM pg_stat_replication"))
        return len(seen - {None}) > 2

    eventually("the service sends feedback", reported)


def kill_at(
    wd: Waldelta, proxy: HttpProxy, when: Callable[[Callable[[], None]], Action], match: Match, *args: str
) -> None:
    """Runs a command, and sends it kill -9 `before` or `after` the first request that matches."""
    rule = proxy.on(match, when(lambda: wd.processes[-1].kill()), times=1)
    process = wd.spawn(*args)
    eventually("the command ends", lambda: not process.running)
    assert rule.hits, f"no request matched:\n{process.log()}"
    rule.wait_until_finished()


def spawn_for_full_disk(wd: Waldelta, *args: str) -> Process:
    """Like `wd.spawn`, but ready for `limit_files`: the log goes through a pipe, and SIGXFSZ is ignored."""
    command = ["bash", "-c", 'trap "" XFSZ; exec "$@" > >(cat) 2>&1', "bash", *wd.command(*args)]
    wd.processes.append(Process(command, wd.environment, wd.home / f"{len(wd.processes)}.log"))
    return wd.processes[-1]


def limit_files(process: Process, size: int = resource.RLIM_INFINITY) -> None:
    """A full disk that needs no privilege: writes past `size` bytes of any file fail."""
    resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def restart_on_a_new_timeline(db: Database) -> None:
    db.close()
    db.cluster.stop()
    (db.cluster.data / "standby.signal").touch()
    db.cluster.start()
    assert db.value("SELECT pg_promote()")
