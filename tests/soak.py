"""Sends kill -9 to the service again and again under a load of bank transfers, and checks the lake.

PYTHONPATH=tests python -m soak --kills 500 --store minio --seed 1
"""

import argparse
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psycopg

from harness.faults import limit_files, spawn_for_full_disk
from harness.postgres import Cluster, Database
from harness.service import Process, Waldelta
from harness.stores import Minio
from harness.system import eventually

ACCOUNTS, BALANCE = 5000, 1000
TABLES = ("accounts", "ledger")
SCHEMA = f"""
    CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
    INSERT INTO accounts SELECT g, {BALANCE} FROM generate_series(1, {ACCOUNTS}) g;
    CREATE TABLE ledger (branch int, amount int);
    ALTER TABLE ledger REPLICA IDENTITY FULL"""


class Bank(threading.Thread):
    """Moves money between accounts. The ledger has no key and many equal rows."""

    def __init__(self, db: Database, seed: int) -> None:
        super().__init__(daemon=True)
        self.db = db
        self.random = random.Random(seed)
        self.closing = threading.Event()
        self.transfers = 0

    def transfer(self) -> str:
        payer, payee = self.random.sample(range(1, ACCOUNTS + 1), 2)
        amount = self.random.randint(1, 20)
        statements = f"""UPDATE accounts SET balance = balance - {amount} WHERE id = {payer};
                         INSERT INTO ledger VALUES ({payer % 10}, {amount});
                         UPDATE accounts SET balance = balance + {amount} WHERE id = {payee};"""
        if self.random.random() < 0.2:
            statements += "DELETE FROM ledger WHERE ctid = (SELECT ctid FROM ledger LIMIT 1)"
        return statements

    def run(self) -> None:
        while not self.closing.wait(0.05):
            try:
                with self.db.connect() as connection:
                    while not self.closing.wait(0.005):
                        connection.execute(self.transfer().encode())
                        self.transfers += 1
            except psycopg.OperationalError:
                continue

    def close(self) -> None:
        self.closing.set()
        self.join()


class Soak:
    """Each round starts the service, waits for a moment of one kind, and kills it."""

    def __init__(self, wd: Waldelta, minio: Minio | None, seed: int) -> None:
        self.wd, self.minio = wd, minio
        self.random = random.Random(seed)
        self.lake = minio.home / "data" / minio.attach(wd) / "lake" if minio else wd.lake
        self.kills: Counter[str] = Counter()
        self.kinds: Counter[str] = Counter()
        self.sampled = 0
        self.version = -1

    def pause(self, longest: float) -> None:
        time.sleep(self.random.uniform(0, longest))

    def watch(self, process: Process, condition: Callable[[], object]) -> None:
        """Polls often enough to stop a process between two of its writes."""
        deadline = time.monotonic() + 60
        while process.running and not condition():
            assert time.monotonic() < deadline, f"no progress:\n{process.log()}"
            time.sleep(0.001)

    def next_write(self, process: Process, subfolder: str = "") -> None:
        """Waits until a table's folder changes. MinIO too keeps a folder for each prefix."""
        folder = self.lake / "public" / self.random.choice(TABLES) / subfolder
        seen = folder.stat().st_mtime_ns
        self.watch(process, lambda: folder.stat().st_mtime_ns != seen)

    def streaming(self, process: Process | None = None) -> Process:
        started = process or self.wd.spawn("run")
        self.watch(started, lambda: "streaming from" in started.log())
        return started

    def while_starting(self) -> None:
        self.wd.spawn("run")
        self.pause(0.15)

    def while_streaming(self) -> None:
        self.streaming()
        self.pause(0.5)

    def after_a_data_file(self) -> None:
        self.next_write(self.streaming())
        self.pause(0.005)

    def after_a_log_entry(self) -> None:
        self.next_write(self.streaming(), "_delta_log")
        self.pause(0.003)

    def during_a_copy(self) -> None:
        """Only accounts is copied again: a new copy of the ledger would hide what went wrong before."""
        self.wd.run("resync", "public.accounts")
        process = self.wd.spawn("run")
        self.watch(process, lambda: "copying" in process.log())
        self.pause(0.15)

    def during_maintenance(self) -> None:
        self.next_write(self.wd.spawn("maintain"))
        self.pause(0.1)

    def after_a_postgres_crash(self) -> None:
        self.streaming()
        self.pause(0.2)
        self.wd.db.cluster.stop("immediate")
        self.wd.db.cluster.start()
        self.pause(1)

    def around_a_store_outage(self) -> None:
        process = self.streaming(spawn_for_full_disk(self.wd, "run"))
        self.pause(0.2)
        if self.minio:
            self.minio.stop()
            self.pause(0.5)
            self.minio.start()
        else:
            limit_files(process, self.random.choice([0, 500]))
            self.pause(0.5)
            limit_files(process)
        self.pause(0.5)

    def after_catching_up(self) -> None:
        self.streaming()
        self.wd.sync()

    def run(self, kills: int) -> None:
        deck = [
            *[self.while_starting] * 4, *[self.while_streaming] * 12, *[self.after_a_data_file] * 7,
            *[self.after_a_log_entry] * 7, *[self.during_a_copy] * 3, *[self.during_maintenance] * 3,
            self.after_a_postgres_crash, self.around_a_store_outage, *[self.after_catching_up] * 2,
        ]  # fmt: skip
        while self.kills.total() < kills:
            for moment in self.random.sample(deck, len(deck))[: kills - self.kills.total()]:
                moment()
                self.kill(moment.__name__.replace("_", " "))
                self.sample()
            print(f"{self.kills.total()} kills; accounts is at version {self.version}", flush=True)

    def kill(self, moment: str) -> None:
        process = self.wd.processes[-1]
        process.kill()
        code = process.popen.returncode
        finished = code == 0 and moment == "during maintenance"
        assert (code == -9 or finished) and "panicked" not in process.log(), f"exit {code}:\n{process.log()}"
        self.kills[moment] += not finished

    def sample(self) -> None:
        """Checks the newest version of accounts, and one more of those since the last look."""
        accounts = self.wd.location("accounts")
        table = accounts.open()
        new = range(self.version + 1, table.version() + 1)
        if not new:
            return
        self.kinds.update(c.get("waldelta", {}).get("kind", "other") for c in table.history(len(new)))
        for version in {new[-1], self.random.choice(new)}:
            query = "SELECT count(*) AS n, count(DISTINCT id) AS ids, sum(balance) AS total FROM t"
            found = accounts.query(query, version).to_pylist()
            assert found == [{"n": ACCOUNTS, "ids": ACCOUNTS, "total": ACCOUNTS * BALANCE}], (version, found)
            self.sampled += 1
        self.version = new[-1]

    def check_the_end(self) -> None:
        self.wd.assert_equal(*TABLES)
        self.sample()
        for process in self.wd.processes:
            copies = [line for line in process.log().splitlines() if "copying" in line and "ledger" in line]
            assert not copies, f"a fault caused a rebuild of the ledger: {process.log_file}"


def listing(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {name}" for name, n in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--store", choices=["local", "minio"], default="local")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    home, started = Path(tempfile.mkdtemp(prefix="waldelta-soak-")), time.monotonic()
    print(f"seed {args.seed}, {args.store} store; after a failure the logs stay in {home}", flush=True)

    with ExitStack() as cleanup:
        cluster = Cluster()
        cleanup.callback(cluster.destroy)
        db = cluster.init().start().create_database("bank")
        db.sql(SCHEMA)
        minio = Minio() if args.store == "minio" else None
        if minio:
            cleanup.callback(minio.destroy)
            minio.start()
        wd = Waldelta(db, home)
        cleanup.callback(wd.close)
        wd.config["batch"]["interval"] = "20ms"
        wd.config["lake"]["retention"] = "60s"
        soak, bank = Soak(wd, minio, args.seed), Bank(db, args.seed)
        bank.start()
        cleanup.callback(bank.close)
        eventually("the load runs", lambda: bank.transfers)
        wd.once()
        soak.run(args.kills)
        assert bank.is_alive(), "the load has failed"
        bank.close()
        soak.check_the_end()

    seconds = time.monotonic() - started
    print(f"passed {soak.kills.total()} kills in {seconds:.0f} s, under {bank.transfers} transfers")
    print(f"kills: {listing(soak.kills)}")
    print(f"commits to accounts: {listing(soak.kinds)}")
    print(f"all {soak.sampled} sampled versions held the total; accounts and ledger equal the source")
    shutil.rmtree(home)


if __name__ == "__main__":
    main()
