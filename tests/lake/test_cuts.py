"""`cut`: one version of each table, all at the same moment of the source."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from threading import Event

import pytest

from harness.faults import kill_at, lsn, wal_end
from harness.proxies import after, commits
from harness.scenarios import create
from harness.system import eventually

pytest_plugins = ["harness.store_fixtures"]

TOTAL = 20_000
# Money moves one way only, so that any two different moments of the tables have another total.
TRANSFER = """UPDATE checking SET balance = balance - 1 WHERE id = (SELECT sum(balance) % 10 FROM savings);
              UPDATE savings SET balance = balance + 1 WHERE id = (SELECT sum(balance) % 10 FROM savings)"""


def create_accounts(db):
    for table in ("checking", "savings"):
        db.sql(f"""CREATE TABLE {table} (id int PRIMARY KEY, balance int);
                   INSERT INTO {table} SELECT g, 1000 FROM generate_series(0, 9) g""")


@contextmanager
def transfers(db):
    done = Event()

    def transfer():
        with db.connect() as connection:
            while not done.wait(0.005):
                connection.execute(TRANSFER)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(transfer)
        try:
            yield
        finally:
            done.set()
        running.result()


def now():
    return datetime.now(UTC).isoformat()


def lsn_text(number):
    return f"{number >> 32:X}/{number & 0xFFFFFFFF:X}"


def cut(wd, at=None):
    return json.loads(wd.run("cut", "--json", *(["--at", at] if at else [])).stdout)


def saved(wd, one):
    """Checks the total in a cut, and returns the part of it that is in savings."""
    sums = {
        target: wd.location(target).query("SELECT sum(balance) FROM t", version)[0][0].as_py()
        for target, version in one["tables"].items()
    }
    assert sums["public/checking"] + sums["public/savings"] == TOTAL, (one, sums)
    return sums["public/savings"]


@pytest.mark.long
def test_total_is_constant_in_present_and_past_cuts_under_transfers_kills_and_a_rebuild(db, wd):
    create_accounts(db)
    wd.config["batch"]["interval"] = "20ms"
    wd.once()
    cuts, moments = [], []

    def take_cut():
        committed = db.value("SELECT sum(balance) FROM savings")
        cuts.append(cut(wd))
        assert saved(wd, cuts[-1]) >= committed
        moments.extend([now(), lsn_text(wal_end(db))])

    with transfers(db):
        for request in ([], ["resync", "public.savings"], ["maintain"]):
            service = wd.start()
            take_cut()
            if request:
                wd.run(*request)
            take_cut()
            take_cut()
            service.kill()
        take_cut()

    assert wd.copies("savings") == 2
    amounts = [saved(wd, one) for one in cuts]
    assert amounts == sorted(amounts) and amounts[0] < amounts[-1]
    assert [saved(wd, cut(wd, one["lsn"])) for one in cuts] == amounts
    for moment in moments:
        saved(wd, cut(wd, moment))


def test_kill_between_the_commits_of_two_tables_leaves_no_cut_with_half_a_transfer(db, wd, proxy):
    create_accounts(db)
    wd.once()

    for table in ("checking", "savings"):
        db.sql(TRANSFER)
        kill_at(wd, proxy, after, commits(table), "run", "--once")
        saved(wd, cut(wd, now()))
        assert saved(wd, cut(wd)) == db.value("SELECT sum(balance) FROM savings")


def test_past_cut_is_the_newest_at_or_before_a_time_or_an_lsn(db, wd):
    create_accounts(db)
    too_early = [now(), lsn_text(wal_end(db) - 1)]
    wd.once()
    first, between = cut(wd), now()
    db.sql(TRANSFER)
    second = cut(wd)
    create(db, "later")
    third = cut(wd)

    assert (saved(wd, first), saved(wd, second)) == (TOTAL // 2, TOTAL // 2 + 1)
    assert third["tables"] == second["tables"] | {"public/later": 0}
    assert lsn(first["lsn"]) < lsn(second["lsn"]) < lsn(third["lsn"])
    for at in (between, first["time"], first["lsn"], lsn_text(lsn(first["lsn"]) + 1)):
        assert cut(wd, at)["tables"] == first["tables"], at
    assert cut(wd, second["lsn"])["tables"] == second["tables"]
    for at in too_early:
        assert wd.run("cut", "--at", at, code=3).stdout == ""
    wd.run("cut", "--at", "soon", code=2)


def test_running_service_records_cuts_without_being_asked(db, wd):
    create_accounts(db)
    wd.start()
    wd.sync()

    with transfers(db):
        eventually("a cut holds a transfer", lambda: saved(wd, cut(wd, now())) > TOTAL // 2)


@pytest.mark.parametrize("removal", ["retention", "purge"])
@pytest.mark.long
def test_cut_whose_files_were_removed_is_refused(db, wd, removal):
    create_accounts(db)
    wd.once()
    old = cut(wd)
    db.sql("UPDATE checking SET balance = 0; UPDATE savings SET balance = 2000")
    wd.once()

    if removal == "retention":
        wd.config["lake"]["retention"] = "1s"
        written = time.monotonic()
        eventually("the retention passes", lambda: time.monotonic() - written > 1.5)
    wd.run("maintain", *(["--purge"] if removal == "purge" else []))

    assert wd.run("cut", "--at", old["lsn"], code=3).stdout == ""
    assert wd.run("catalog", "--dialect", "duckdb", "--at", old["lsn"], code=3).stdout == ""
    assert saved(wd, cut(wd)) == TOTAL
