"""The source table, its changes, and a digest of it that Postgres and deltalake compute alike."""

import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from harness.commit_log import lsn_number
from harness.oracle import Location
from harness.postgres import Database

TRANSACTION_SIZE = 100


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    value: str
    """As inserted, in the row number `i`."""
    term: str = "{}"
    """Makes an integer of the column, in SQL that Postgres and deltalake both take."""


# Hashing is the dear part of a check, so only every sixteenth row has its text hashed.
TEXT = "octet_length({0}) + ascii({0}) + CASE WHEN id % 16 = 0 THEN ascii(md5({0})) ELSE 0 END"
CENTS = "CAST({} * 100 AS bigint)"
STATUS = "(ARRAY['new', 'paid', 'shipped', 'returned'])[1 + i % 4]"
MOMENT = "timestamptz '2024-01-01 00:00+00' + i * interval '1.000001 s'"

ID = Column("id", "bigint NOT NULL", "i")
COLUMNS = (
    ID,
    Column("customer_id", "int NOT NULL", "hashint8(i) & 1048575"),
    Column("quantity", "int NOT NULL", "1 + i % 9"),
    Column("amount", "numeric(12,2) NOT NULL", "(hashint8(-i) & 1048575) * 0.01", CENTS),
    Column("paid", "boolean NOT NULL", "i % 3 = 0", "CAST({} AS int)"),
    Column("status", "text NOT NULL", STATUS, TEXT),
    Column("note", "text", "md5(i::text)", TEXT),
    Column("updated_at", "timestamptz NOT NULL", MOMENT, "MICROSECONDS % 1000000007"),
)
IN_SOURCE = "round(date_part('epoch', updated_at) * 1e6)::bigint"
IN_LAKE = "CAST(updated_at AS bigint)"

UPDATE = """quantity = quantity + 1, amount = amount + 1.25, paid = NOT paid, note = md5(note),
            updated_at = clock_timestamp()"""


@dataclass(frozen=True)
class Shape:
    """What a table has besides the usual eight columns, and which column is its primary key."""

    extra: tuple[Column, ...] = ()
    key: Column = ID
    partitions: int = 0
    """Ranges of `id`, of equal size."""


PLAIN = Shape()


@dataclass(frozen=True)
class Transaction:
    inner_lsn: int
    """Past all of its changes, and before the end of its commit record."""
    committed_at: float
    """When COMMIT was sent."""


def array(keys: list[int]) -> str:
    return "'{" + ",".join(map(str, keys)) + "}'::bigint[]"


def compare(location: Location, query: str, expected: list[int]) -> None:
    """`query` gives one row of integers."""
    found = [column[0].as_py() for column in location.query(query).columns]
    if found != expected:
        raise AssertionError(f"{location.uri} differs from the source: {found}, expected {expected}")


def commit_all(db: Database, transactions: Iterable[str]) -> None:
    """Commits each by itself, as fast as Postgres goes. Only the last one waits for the disk."""
    pending = (f"BEGIN; SET LOCAL synchronous_commit = off; {one}; COMMIT" for one in transactions)
    while some := list(islice(pending, 100)):
        db.sql(";".join(some))
    db.sql("SELECT pg_logical_emit_message(true, 'bench', 'flush')")


class Orders:
    """A table of orders. The statements that change it must all come from this object."""

    def __init__(self, db: Database, rows: int, shape: Shape = PLAIN, name: str = "orders") -> None:
        self.db, self.name = db, name
        self.last_key = 0
        self._key, self._columns = shape.key, COLUMNS + shape.extra
        self._deleted: set[int] = set()
        self._random = random.Random(rows)
        self._digests: dict[str, list[int]] = {}
        self._partition_rows = rows // max(shape.partitions, 1)
        layout = "PARTITION BY RANGE (id)" if shape.partitions else ""
        db.sql(f"CREATE TABLE {name} ({', '.join(f'{c.name} {c.type}' for c in self._columns)}) {layout}")
        for number in range(shape.partitions):
            self._create_partition(number, is_last=number + 1 == shape.partitions)
        db.sql(self.inserts(rows))
        db.sql(f"ALTER TABLE {name} ADD PRIMARY KEY ({shape.key.name})")
        # Postgres would otherwise set the hint bits in the middle of a measurement.
        db.sql(f"VACUUM (FREEZE, ANALYZE) {name}")

    def _create_partition(self, number: int, *, is_last: bool = False) -> None:
        start = number * self._partition_rows + 1
        bounds = f"FROM ({start}) TO ({'MAXVALUE' if is_last else start + self._partition_rows})"
        self.db.sql(f"CREATE TABLE {self.name}_{number} PARTITION OF {self.name} FOR VALUES {bounds}")

    def drop_first_partition(self) -> str:
        self._digests.clear()
        return f"DROP TABLE {self.name}_0"

    def restore_first_partition(self) -> None:
        self._digests.clear()
        self._create_partition(0)
        self.db.sql(f"INSERT INTO {self.name} {self._new_rows(1, self._partition_rows)}")
        self.db.sql(f"VACUUM (FREEZE, ANALYZE) {self.name}_0")

    def live_keys(self, count: int) -> list[int]:
        """Distinct numbers of existing rows, uniformly at random."""
        keys: set[int] = set()
        while len(keys) < count:
            if (key := self._random.randint(1, self.last_key)) not in self._deleted:
                keys.add(key)
        return list(keys)

    def _new_rows(self, first: int, last: int | None = None) -> str:
        values = ", ".join(f"{column.value} AS {column.name}" for column in self._columns)
        return f"SELECT {values} FROM generate_series({first}::bigint, {last or self.last_key}) i"

    def _among(self, keys: list[int]) -> str:
        if self._key == ID:
            return f"id = ANY ({array(keys)})"
        return f"{self._key.name} = ANY (ARRAY(SELECT {self._key.value} FROM unnest({array(keys)}) i))"

    def inserts(self, count: int) -> str:
        self._digests.clear()
        self.last_key += count
        return f"INSERT INTO {self.name} {self._new_rows(self.last_key - count + 1)}"

    def updates(self, keys: list[int]) -> str:
        self._digests.clear()
        return f"UPDATE {self.name} SET {UPDATE} WHERE {self._among(keys)}"

    def deletes(self, keys: list[int]) -> str:
        self._digests.clear()
        self._deleted.update(keys)
        return f"DELETE FROM {self.name} WHERE {self._among(keys)}"

    def mixture(self, changes: int) -> str:
        """60% updates, 10% deletes and 30% inserts."""
        tenth = changes // 10
        updates = self.updates(self.live_keys(6 * tenth))
        return f"{updates}; {self.deletes(self.live_keys(tenth))}; {self.inserts(changes - 7 * tenth)}"

    def mixtures(self, changes: int) -> Iterator[str]:
        return (self.mixture(TRANSACTION_SIZE) for _ in range(changes // TRANSACTION_SIZE))

    def commit(self, statements: str) -> Transaction:
        self.db.sql(f"BEGIN; {statements}")
        lsn = lsn_number(self.db.value("SELECT pg_current_wal_insert_lsn()::text"))
        committed_at = time.perf_counter()
        self.db.sql("COMMIT")
        return Transaction(lsn, committed_at)

    def _digest(self, microseconds: str, rows: str) -> str:
        """The sums have a weight from the key, so that a value in the wrong row changes them too."""
        sums = ", ".join(f"sum((id % 251 + 1) * ({c.term.format(c.name)}))" for c in self._columns)
        return f"SELECT count(*), {sums.replace('MICROSECONDS', microseconds)} FROM {rows}"

    def check(self, location: Location, mode: str = "mirror") -> None:
        """An `append` table must have been copied before the first change."""
        newest = "row_number() OVER (PARTITION BY id ORDER BY _lsn DESC, _seq DESC)"
        source, lake = {
            "mirror": (self.name, "t"),
            "history": (self.name, "t WHERE _valid_to IS NULL"),
            "changelog": (self.name, f"(SELECT *, {newest} AS n FROM t) WHERE n = 1 AND _op <> 'delete'"),
            "append": (f"({self._new_rows(1)}) inserted", "t"),
        }[mode]
        self.check_against(source, location, lake)

    def check_against(self, source: str, location: Location, lake: str = "t") -> None:
        """Each of `source` and `lake` is what follows FROM."""
        if source not in self._digests:
            self._digests[source] = [int(total) for total in self.db.sql(self._digest(IN_SOURCE, source))[0]]
        compare(location, self._digest(IN_LAKE, lake), self._digests[source])
