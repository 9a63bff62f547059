"""Exactly once under pgbench, whenever the process is killed."""

import random
import re
import shutil
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from harness.commit_log import CommitLog, lsn_number
from harness.system import eventually

TABLES = ("pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history")
BALANCES = {"pgbench_tellers": "t", "pgbench_branches": "b", "pgbench_accounts": "a"}
HISTORY = ("tid", "bid", "aid", "delta")


@pytest.fixture(autouse=True)
def bank(db):
    setup = db.pgbench("--initialize", "--quiet")
    output, _ = setup.communicate()
    assert setup.returncode == 0, output
    db.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")


@contextmanager
def under_load(db):
    load = db.pgbench("--no-vacuum", "--client=3", "--rate=200", "--time=3600")
    try:
        eventually("pgbench writes", lambda: db.value("SELECT count(*) FROM pgbench_history"))
        yield
        assert load.poll() is None, load.stdout.read()
    finally:
        load.kill()
        load.communicate()
    clients = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"
    eventually("pgbench's last transactions end", lambda: not db.value(clients))


def log_of(wd, table):
    return CommitLog(wd.location(table).uri)


def kill(process):
    assert process.running, process.log()
    process.kill()


def kill_after_a_commit(wd, table, delay):
    """With no delay, this tends to fall between two tables' commits, or before the checkpoint."""
    log = log_of(wd, table)
    version = log.latest()
    process = wd.spawn("run")
    eventually(f"{table} gets a commit", lambda: log.latest() > version or not process.running)
    time.sleep(delay)
    kill(process)


@pytest.mark.long
def test_tables_equal_the_source_after_many_kills_and_a_lost_cache(db, wd):
    moments = random.Random(1)
    with under_load(db):
        wd.config["copy"] = {"max_rate": "200KiB/s"}
        for _ in range(4):
            process = wd.spawn("run")
            process.wait_for_log("copying")
            time.sleep(moments.uniform(0, 0.5))
            kill(process)
        assert log_of(wd, "pgbench_accounts").latest() == -1, "the kills were meant to interrupt the copy"

        del wd.config["copy"]
        process = wd.start()
        wd.sync()
        kill(process)
        copies = [wd.copies(table) for table in TABLES]

        for round_number in range(16):
            kill_after_a_commit(wd, moments.choice(TABLES), moments.choice([0, moments.uniform(0, 0.2)]))
            if round_number == 8:
                shutil.rmtree(wd.cache)
            if round_number % 4 == 0:
                process = wd.spawn("run")
                time.sleep(moments.uniform(0, 0.2))
                kill(process)
        wd.start()

    wd.assert_equal(*TABLES)
    assert [wd.copies(table) for table in TABLES] == copies


def transfers(db):
    """Each transaction's end LSN and history row, as Postgres's own test_decoding reports them."""
    found, row = [], None
    for lsn, line in db.sql("SELECT lsn::text, data FROM pg_logical_slot_get_changes('witness', NULL, NULL)"):
        if line.startswith("table public.pgbench_history: INSERT"):
            values = dict(re.findall(r"(\w+)\[integer\]:(-?\d+)", line))
            row = {column: int(values[column]) for column in HISTORY}
        elif line.startswith("COMMIT") and row:
            found.append((lsn_number(lsn), row))
            row = None
    return found


def implied_by(history, table):
    """The rows of the history, or the balances other than zero that it leads to."""
    if table not in BALANCES:
        return Counter(tuple(row.values()) for row in history)
    balances = Counter()
    for row in history:
        balances[row[f"{BALANCES[table]}id"]] += row["delta"]
    return Counter(pair for pair in balances.items() if pair[1])


def held_by(location, table, version):
    if letter := BALANCES.get(table):
        query = f"SELECT {letter}id, {letter}balance FROM t WHERE {letter}balance <> 0"
    else:
        query = f"SELECT {', '.join(HISTORY)} FROM t"
    return Counter(tuple(row.values()) for row in location.query(query, version).to_pylist())


def test_each_commit_shows_the_source_at_the_lsn_that_it_names(db, wd):
    db.sql("SELECT pg_create_logical_replication_slot('witness', 'test_decoding')")
    wd.config["batch"]["interval"] = "300ms"
    with under_load(db):
        process = wd.start()
        wd.sync()
        kill(process)
        for table in TABLES:
            kill_after_a_commit(wd, table, delay=0)
    wd.once()

    source = transfers(db)
    assert len(source) == db.value("SELECT count(*) FROM pgbench_history")
    for table in TABLES:
        commits = [commit for commit in log_of(wd, table).commits() if commit.kind != "compact"]
        assert commits[0].kind == "copy" and commits[-1].kind == "batch"
        position = 0
        for commit in commits:
            where = f"{table}, version {commit.version}: {commit.info}"
            assert [txn["version"] for txn in commit.actions("txn")] == [commit.position], where
            if commit.kind == "batch":
                assert max(position, lsn_number(commit.info["from"])) < commit.position, where
            position = commit.position
            history = [row for end, row in source if end <= position]
            assert held_by(wd.location(table), table, commit.version) == implied_by(history, table), where
