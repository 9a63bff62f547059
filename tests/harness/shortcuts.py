"""Server settings under which a few rows take the stream's shortcuts."""

from harness.postgres import Database
from harness.service import Waldelta

READ_IN_BULK = "read a backlog in bulk"


def stream_early(db: Database) -> None:
    """Has the server stream a transaction of over 64 kB. Nothing is read in bulk."""
    db.sql(f"""ALTER DATABASE {db.name} SET logical_decoding_work_mem = '64kB';
               ALTER DATABASE {db.name} SET temp_file_limit = 0""")


def read_in_bulk(db: Database, limit: str = "4MB") -> None:
    """A backlog of a thirty-second of `limit` is read in bulk, with at most `limit` of WAL in each call."""
    db.sql(f"ALTER DATABASE {db.name} SET temp_file_limit = '{limit}'")


def force(db: Database, *, streams_all: bool) -> None:
    """Both shortcuts, for nearly any backlog. From Postgres 16 on, `streams_all` streams every change."""
    stream_early(db)
    read_in_bulk(db, "128kB")
    if streams_all and db.cluster.version >= 16:
        db.sql(f"ALTER DATABASE {db.name} SET debug_logical_replication_streaming = immediate")


def slot_statistic(db: Database, name: str, slot: str = "waldelta") -> int:
    return int(db.value(f"SELECT {name} FROM pg_stat_replication_slots WHERE slot_name = %s", [slot]) or 0)


def bulk_reads(wd: Waldelta) -> int:
    """Of the processes that ran in the background."""
    return sum(process.log().count(READ_IN_BULK) for process in wd.processes)
