"""Summing the change feed gives the table through any rebuild, or else the consumer gets an error."""

import json
from collections import Counter
from decimal import Decimal

import pytest
from pyarrow import parquet

from harness import change_feed, modes
from harness.change_feed import AFTER, INSERT, newest
from harness.privacy import KEY, SECRET
from harness.targets import Replica, configure, set_mask_key

UPDATE = "UPDATE t SET {0} = {0} * 2 WHERE id = 1; INSERT INTO t (id, {0}) SELECT max(id) + 1, 5 FROM t"

# Each step is followed by a sync.
MIGRATIONS = {
    "renamed and back": [
        "ALTER TABLE t RENAME amount TO total",
        UPDATE.format("total"),
        "ALTER TABLE t RENAME total TO amount",
    ],
    "renamed by letter case": [
        'ALTER TABLE t RENAME amount TO "Amount"',
        'ALTER TABLE t RENAME "Amount" TO amount',
    ],
    "swapped": [
        "ALTER TABLE t RENAME amount TO x; ALTER TABLE t RENAME fee TO amount; ALTER TABLE t RENAME x TO fee"
    ],
    "dropped and added": ["ALTER TABLE t DROP amount", "ALTER TABLE t ADD amount numeric(12,2)"],
    "widened": ["ALTER TABLE t ALTER amount TYPE numeric(20,4)"],
    "made text": ["ALTER TABLE t ALTER fee TYPE text"],
}


@pytest.fixture
def entry(db, wd):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, amount numeric(12,2), fee numeric(12,2), note text);
               INSERT INTO t VALUES (1, 10.5, 1, '{SECRET}'), (2, 20, 'NaN', NULL), (3, 30, 3, NULL)""")
    set_mask_key(wd, KEY)
    return configure(wd, "t", change_feed=True)


class Consumer:
    """Sums `amount` over what `waldelta changes` gives it."""

    def __init__(self, wd):
        self.wd, self.total = wd, Decimal(0)

    def catch_up(self):
        while lines := self.wd.run("changes", "t", "--consumer", "sums").stdout.splitlines():
            for row in (json.loads(line, parse_float=Decimal) for line in lines):
                sign = 1 if row["_change_type"] in (INSERT, AFTER) else -1
                self.total += sign * Decimal(row.get("amount") or 0)
        return self.total


@pytest.mark.parametrize(
    "options", [{}, {"mode": "history"}, {"partition_by": ["note"]}, {"exclude_columns": ["note"]}], ids=str
)
@pytest.mark.parametrize("migration", MIGRATIONS)
@pytest.mark.long
def test_the_feed_adds_up_to_the_table(db, wd, entry, migration, options):
    entry |= options
    wd.start()
    wd.sync()
    db.sql("DELETE FROM t WHERE id = 3")
    wd.sync()
    consumer = Consumer(wd)
    consumer.catch_up()

    for step in [*MIGRATIONS[migration], UPDATE.format("amount")]:
        db.sql(step)
        wd.sync()

    table = wd.location("t")
    assert change_feed.replay(table.open(), 0, Counter()) == change_feed.stored(table, newest(wd))
    assert {(consumer.catch_up(),): 1} == modes.select(wd, "t", "sum(amount)")


def change_options(**options):
    return lambda _wd, entry: entry.update(options)


def run_sql(statements):
    return lambda wd, _entry: wd.db.sql(statements)


def lose_the_deletion_vector(wd, _entry):
    next(wd.lake.glob("public/t/deletion_vector_*")).unlink()
    wd.run("resync", "t")


INTERRUPTIONS = {
    "type that rounds": [run_sql("ALTER TABLE t ALTER amount TYPE int")],
    "type that would round the feed's earlier values": [
        run_sql("UPDATE t SET amount = round(amount)"),
        run_sql("ALTER TABLE t ALTER amount TYPE int"),
    ],
    "name back with a narrower type": [
        run_sql("ALTER TABLE t DROP amount"),
        run_sql("ALTER TABLE t ADD amount int"),
    ],
    "masked under a new name while the old one is in use": [
        lambda wd, entry: (
            wd.db.sql("ALTER TABLE t RENAME note TO old_note; ALTER TABLE t ADD note text"),
            entry.update(mask={"old_note": "hash"}),
        )
    ],
    "key renamed": [run_sql("ALTER TABLE t RENAME id TO key")],
    "masked": [change_options(mask={"note": "hash"})],
    "excluded and back": [change_options(exclude_columns=["amount"]), change_options(exclude_columns=[])],
    "excluded, dropped and added": [
        change_options(exclude_columns=["amount"]),
        lambda wd, entry: (wd.db.sql("ALTER TABLE t DROP amount"), entry.update(exclude_columns=[])),
        run_sql("ALTER TABLE t ADD amount numeric(12,2)"),
    ],
    "partitioned": [change_options(partition_by=["note"])],
    "off and on": [change_options(change_feed=False), change_options(change_feed=True)],
    "deletion vector lost": [lose_the_deletion_vector],
}


@pytest.mark.parametrize("cause", INTERRUPTIONS)
@pytest.mark.long
def test_where_no_records_would_add_up_every_consumer_gets_an_error(db, wd, entry, cause):
    wd.once()
    consumer = Consumer(wd)
    consumer.catch_up()
    db.sql("DELETE FROM t WHERE id = 3")
    wd.once()

    for step in INTERRUPTIONS[cause]:
        step(wd, entry)
        wd.once()

    with pytest.raises(Exception, match="(?i)change.?data"):
        change_feed.replay(wd.location("t").open(), 1, Counter())
    with pytest.raises(AssertionError, match="exit 2(?s:.*)no change records"):
        consumer.catch_up()

    restart = newest(wd)
    rows = change_feed.stored(wd.location("t"), restart)
    db.sql("DELETE FROM t WHERE fee = 1")
    wd.once()
    after = change_feed.stored(wd.location("t"), newest(wd))
    assert change_feed.replay(wd.location("t").open(), restart + 1, rows) == after != rows
    assert len(wd.run("changes", "t", "--consumer", "anew").stdout.splitlines()) == 1


def test_excluded_column_is_not_written_again_and_the_others_still_add_up(db, wd, entry):
    wd.once()
    replica = Replica(wd.location("t"))
    consumer = Consumer(wd)
    consumer.catch_up()

    entry["exclude_columns"] = ["note"]
    wd.once()

    assert "note" not in wd.run("changes", "t", "--from", "1").stdout
    assert consumer.catch_up() == Decimal("60.5")
    replica.assert_is_the_table()
    assert replica.restarts == 0
    written = [parquet.read_table(file).to_pylist() for file in wd.lake.glob("public/t/_change_data/*")]
    assert written and SECRET not in repr(written)


def test_column_that_is_hidden_under_a_new_name_is_not_written_again_under_its_old_one(db, wd, entry):
    wd.once()
    db.sql("ALTER TABLE t RENAME note TO remark")
    entry["mask"] = {"remark": "hash"}
    wd.once()

    written = [parquet.read_table(file).to_pylist() for file in wd.lake.glob("public/t/_change_data/*")]
    assert written and SECRET not in repr(written)


def test_resync_of_a_table_with_hidden_columns_does_not_interrupt_the_feed(db, wd, entry):
    entry |= {"mask": {"note": "hash"}, "exclude_columns": ["fee"]}
    wd.once()
    wd.run("resync", "t")
    wd.once()

    table = wd.location("t")
    assert wd.copies("t") == 2
    assert change_feed.replay(table.open(), 0, Counter()) == change_feed.stored(table, newest(wd))
