"""The source table, its changes, and a digest of it that Postgres and deltalake compute alike."""

import random
import time
from dataclasses import dataclass

from harness.commit_log import lsn_number
from harness.oracle import Location
from harness.postgres import Database

COLUMNS = """id bigint NOT NULL, customer_id int NOT NULL, quantity int NOT NULL,
             amount numeric(12,2) NOT NULL, paid boolean NOT NULL, status text NOT NULL, note text,
             updated_at timestamptz NOT NULL"""

INSERT = """INSERT INTO orders
            SELECT i, hashint8(i) & 1048575, 1 + i % 9, (hashint8(-i) & 1048575) * 0.01, i % 3 = 0,
                   (ARRAY['new', 'paid', 'shipped', 'returned'])[1 + i % 4], md5(i::text),
                   timestamptz '2024-01-01 00:00+00' + i * interval '1.000001 s'
            FROM generate_series({}::bigint, {}) i"""

UPDATE = """UPDATE orders SET quantity = quantity + 1, amount = amount + 1.25, paid = NOT paid,
                              note = md5(note), updated_at = clock_timestamp()
            WHERE id = ANY ({})"""

# Each column becomes an integer and is summed with a weight from the key, so that a value in the wrong row
# changes the sum too. Text counts by its length and four bits of its hash.
TERMS = (
    "id",
    "customer_id",
    "quantity",
    "CAST(amount * 100 AS bigint)",
    "CAST(paid AS int)",
    "octet_length(note) + ascii(md5(status || note))",
    "{microseconds} % 1000000007",
)
DIGEST = "SELECT count(*), " + ", ".join(f"sum((id % 251 + 1) * ({term}))" for term in TERMS)
SOURCE_DIGEST = DIGEST.format(microseconds="round(date_part('epoch', updated_at) * 1e6)::bigint")
LAKE_DIGEST = DIGEST.format(microseconds="CAST(updated_at AS bigint)")


def array(keys: list[int]) -> str:
    return "'{" + ",".join(map(str, keys)) + "}'::bigint[]"


@dataclass(frozen=True)
class Transaction:
    inner_lsn: int
    """Past all of its changes, and before the end of its commit record."""
    committed_at: float
    """When COMMIT was sent."""


class Orders:
    """The table `orders`, alone in its database. All changes to it go through this object."""

    def __init__(self, db: Database, rows: int) -> None:
        self.db = db
        self.last_key = 0
        self._deleted: set[int] = set()
        self._random = random.Random(rows)
        self._digest: list[int] | None = None
        db.sql(f"CREATE TABLE orders ({COLUMNS})")
        self.commit(self.inserts(rows))
        db.sql("ALTER TABLE orders ADD PRIMARY KEY (id)")
        self.settle()

    def settle(self) -> None:
        """Does now what Postgres would otherwise do in the middle of a measurement."""
        self.db.sql("VACUUM (FREEZE, ANALYZE) orders")
        self.db.sql("CHECKPOINT")

    def live_keys(self, count: int) -> list[int]:
        """Distinct keys of existing rows, uniformly at random."""
        keys: set[int] = set()
        while len(keys) < count:
            if (key := self._random.randint(1, self.last_key)) not in self._deleted:
                keys.add(key)
        return list(keys)

    def inserts(self, count: int) -> str:
        self.last_key += count
        return INSERT.format(self.last_key - count + 1, self.last_key)

    def updates(self, keys: list[int]) -> str:
        return UPDATE.format(array(keys))

    def deletes(self, keys: list[int]) -> str:
        self._deleted.update(keys)
        return f"DELETE FROM orders WHERE id = ANY ({array(keys)})"

    def mixture(self, changes: int) -> str:
        """60% updates, 10% deletes and 30% inserts."""
        tenth = changes // 10
        updates = self.updates(self.live_keys(6 * tenth))
        return f"{updates}; {self.deletes(self.live_keys(tenth))}; {self.inserts(changes - 7 * tenth)}"

    def commit(self, statements: str, *, flush: bool = True) -> Transaction:
        """Without `flush`, it is only certain to be decodable after a later commit or checkpoint."""
        self._digest = None
        self.db.sql(f"BEGIN; SET LOCAL synchronous_commit = {flush}; {statements}")
        lsn = lsn_number(self.db.value("SELECT pg_current_wal_insert_lsn()::text"))
        committed_at = time.perf_counter()
        self.db.sql("COMMIT")
        return Transaction(lsn, committed_at)

    def check(self, location: Location) -> None:
        if self._digest is None:
            self._digest = [int(total) for total in self.db.sql(f"{SOURCE_DIGEST} FROM orders")[0]]
        found = [column[0].as_py() for column in location.query(f"{LAKE_DIGEST} FROM t").columns]
        if found != self._digest:
            raise AssertionError(f"{location.uri} differs from the source: {found}, expected {self._digest}")
