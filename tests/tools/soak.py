"""Sends kill -9 to the service again and again under a load of bank transfers, and checks the lake.

PYTHONPATH=tests python -m tools.soak --kills 500 --store minio --seed 1
"""

import argparse
import faulthandler
import json
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psycopg

from harness import audit, modes, shortcuts
from harness.faults import limit_files, spawn_for_full_disk
from harness.postgres import Cluster, Database
from harness.scenarios import assert_nothing_was_mended
from harness.service import Process, Waldelta
from harness.stores import Minio
from harness.system import eventually
from harness.targets import Replica, assert_targets_equal, configure
from tools.diamond import Diamond
from tools.estate import Estate

ACCOUNTS, BALANCE = 5000, 1000
# Kills keep compaction from ending, and Python's readers can hang on some 500 files with deletion vectors.
MOST_FILES = 150
LONGEST_ROUND_SECONDS = 600
# Each target's name starts with that of its table.
TARGETS: dict[str, dict[str, Any]] = {
    "accounts": {},
    "accounts_partitioned": {"partition_by": ["branch"], "change_feed": True},
    "accounts_rewritten": {"deletion_vectors": False, "cluster_by": ["balance"], "change_feed": True},
    "ledger": {},
    "ledger_clustered": {"cluster_by": ["amount"], "change_feed": True},
    "ledger_rewritten": {"deletion_vectors": False, "partition_by": ["branch"]},
    "accounts_synced": {"sync_columns": True},
}
# These must hold all that the audit saw.
RETAINING: dict[str, dict[str, Any]] = {
    "accounts_history": {"mode": "history", "change_feed": True},
    "accounts_changelog": {"mode": "changelog", "partition_by": ["hour(_committed_at)"]},
    "ledger_append": {"mode": "append", "change_feed": True},
    "ledger_changelog": {"mode": "changelog", "cluster_by": ["_lsn"]},
    "ledger_tombstones": {"soft_delete": True, "partition_by": ["branch"]},
    "notices_append": {"mode": "append", "cluster_by": ["id"]},
    "notices_deduped": {"mode": "append", "dedupe": {"key": ["event"], "time": "at", "lookback": "100s"}},
    "notices_history": {"mode": "history", "deletion_vectors": False},
    "notices_tombstones": {"soft_delete": True, "change_feed": True},
}
ALL = TARGETS | RETAINING
BUSY = (*ALL, "by_bucket", "books")
SCHEMA = f"""
    CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL, branch int);
    INSERT INTO accounts SELECT g, {BALANCE}, nullif(g % 3, 0) FROM generate_series(1, {ACCOUNTS}) g;
    CREATE TABLE ledger (branch int, amount int);
    ALTER TABLE ledger REPLICA IDENTITY FULL;
    CREATE TABLE notices (id int PRIMARY KEY, event int, at timestamptz);
    INSERT INTO notices VALUES (1, 0, '2020-01-01Z')"""
# Each event comes twice, and the source keeps only the newest few.
NOTICE = """INSERT INTO notices SELECT id + 1, (id + 1) / 2, at + '1s' FROM notices ORDER BY id DESC LIMIT 1;
            DELETE FROM notices WHERE id < (SELECT max(id) - 20 FROM notices);"""
# The current rows of accounts, from which none is ever deleted.
CURRENT = {
    "history": "t WHERE _valid_to IS NULL",
    "changelog": """(SELECT *, row_number() OVER (PARTITION BY id ORDER BY _lsn DESC, _seq DESC) AS age
                     FROM t) WHERE age = 1 AND id IS NOT NULL""",
}


def table_of(target: str) -> str:
    return target.partition("_")[0]


class Bank(threading.Thread):
    """Moves money, and accounts between branches. The ledger has no key and many equal rows."""

    def __init__(self, db: Database, seed: int) -> None:
        super().__init__(daemon=True)
        self.db = db
        self.random = random.Random(seed)
        self.closing = threading.Event()
        self.writing = threading.Lock()
        self.transfers = 0

    def transfer(self) -> str:
        payer, payee = self.random.sample(range(1, ACCOUNTS + 1), 2)
        amount = self.random.randint(1, 20)
        statements = f"""UPDATE accounts SET balance = balance - {amount} WHERE id = {payer};
                         INSERT INTO ledger VALUES ({payer % 4}, {amount});
                         UPDATE accounts SET balance = balance + {amount}, branch = nullif({payer % 3}, 0)
                         WHERE id = {payee};"""
        if self.random.random() < 0.3:
            statements += NOTICE
        if self.random.random() < 0.2:
            statements += "DELETE FROM ledger WHERE ctid = (SELECT ctid FROM ledger LIMIT 1)"
        return statements

    def run(self) -> None:
        while not self.closing.wait(0.05):
            try:
                with self.db.connect() as connection:
                    while not self.closing.wait(0.005):
                        with self.writing:
                            connection.execute(self.transfer().encode())
                        self.transfers += 1
            except psycopg.OperationalError:
                continue

    def close(self) -> None:
        self.closing.set()
        self.join()


class Soak:
    """Each round starts the service, waits for a moment of one kind, and kills it."""

    def __init__(self, wd: Waldelta, minio: Minio | None, load: Bank, seed: int) -> None:
        self.wd, self.minio, self.load = wd, minio, load
        self.random = random.Random(seed)
        self.lake = minio.home / "data" / minio.attach(wd) / "lake" if minio else wd.lake
        self.kills: Counter[str] = Counter()
        self.kinds: Counter[str] = Counter()
        self.sampled = self.cuts = 0
        self.needs_compaction = False
        self.diamond = Diamond(wd, ACCOUNTS * BALANCE)
        self.estate = Estate(wd, seed)
        self.versions = dict.fromkeys([name for name in ALL if table_of(name) == "accounts"], -1)
        self.replicas = {
            name: Replica(wd.location(name)) for name, options in ALL.items() if "change_feed" in options
        }

    def pause(self, longest: float) -> None:
        time.sleep(self.random.uniform(0, longest))

    def watch(self, process: Process, condition: Callable[[], object]) -> None:
        """Polls often enough to stop a process between two of its writes."""
        deadline = time.monotonic() + 60
        while process.running and not condition():
            assert time.monotonic() < deadline, f"no progress:\n{process.log()}"
            time.sleep(0.001)

    def next_write(self, process: Process, subfolder: str = "", among: Sequence[str] = BUSY) -> None:
        """Waits until a table's folder changes. MinIO too keeps a folder for each prefix."""
        folder = self.lake / "public" / self.random.choice(among) / subfolder
        seen = folder.stat().st_mtime_ns
        self.watch(process, lambda: folder.stat().st_mtime_ns != seen)

    @contextmanager
    def at_leisure(self) -> Iterator[None]:
        """For a process that must finish something. Commits without a pause leave MinIO no time for else."""
        before = self.wd.config["batch"]["interval"]
        self.wd.config["batch"]["interval"] = "2s" if self.minio else before
        yield
        self.wd.config["batch"]["interval"] = before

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
        """The ledger is never copied again: that would hide what went wrong before."""
        self.wd.run("resync", self.random.choice(["public.accounts", "public.accounts", "public.notices"]))
        process = self.wd.spawn("run")
        self.watch(process, lambda: "copying" in process.log())
        self.pause(0.15)

    def during_a_copy_of_a_range(self) -> None:
        low = self.random.randrange(ACCOUNTS)
        mirrors = [f"public/{name}" for name in TARGETS if table_of(name) == "accounts"]
        self.wd.run("resync", *mirrors, "--range", f"id={low}..{low + ACCOUNTS // 5}")
        process = self.wd.spawn("run")
        self.watch(process, lambda: "copying" in process.log())
        self.pause(0.15)

    def during_a_migration(self) -> None:
        self.estate.change()
        process = self.wd.spawn("run")
        self.watch(process, lambda: "streaming from" in process.log())
        self.pause(0.3)

    def during_a_slow_copy(self) -> None:
        """The rounds that follow resume it."""
        with self.at_leisure():
            self.wd.once()
        with self.load.writing:
            self.estate.check_bulk()
        self.wd.run("resync", "public.bulk")
        self.wd.config["copy"] = {"max_rate": "512KiB/s"}
        process = self.streaming()
        del self.wd.config["copy"]
        self.watch(process, lambda: "copying" in process.log())
        for _ in range(10):
            self.estate.write()
            time.sleep(0.25)
        self.pause(1)

    def around_a_read_in_bulk(self) -> None:
        """During the call, or at the switch to the next WAL sender, which soon follows it."""
        self.pause(0.3)
        process, deadline = self.streaming(), time.monotonic() + self.random.uniform(0, 2)
        self.watch(process, lambda: shortcuts.READ_IN_BULK in process.log() or time.monotonic() > deadline)
        self.pause(0.3)

    def during_maintenance(self) -> None:
        """`maintain` comes to the dynamic tables last, which under load can outlast the retention."""
        self.next_write(self.wd.spawn("maintain"), among=list(ALL))
        self.pause(0.1)

    def after_a_postgres_crash(self) -> None:
        self.streaming()
        self.pause(0.2)
        self.wd.db.close()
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
        with self.at_leisure():
            self.streaming()
        self.wd.sync()
        self.estate.note_caught_up()
        self.check_a_cut()

    def run(self, kills: int) -> None:
        """The load rests during the checks. A slow check would otherwise leave more for the next one."""
        deck = [
            *[self.while_starting] * 4, *[self.while_streaming] * 12, *[self.after_a_data_file] * 7,
            *[self.after_a_log_entry] * 7, *[self.during_a_copy] * 3, *[self.during_maintenance] * 3,
            self.after_a_postgres_crash, self.around_a_store_outage, *[self.after_catching_up] * 2,
            *[self.during_a_copy_of_a_range] * 2, *[self.during_a_migration] * 8, self.during_a_slow_copy,
            *[self.around_a_read_in_bulk] * 5,
        ]  # fmt: skip
        while self.kills.total() < kills:
            for moment in self.random.sample(deck, len(deck))[: kills - self.kills.total()]:
                faulthandler.dump_traceback_later(LONGEST_ROUND_SECONDS, exit=True)
                moment()
                self.kill(moment.__name__.replace("_", " "))
                with self.load.writing:
                    self.sample()
                    if self.needs_compaction:
                        self.wd.run("maintain")
                        self.sample()
                        self.needs_compaction = False
            print(
                f"{self.kills.total()} kills; accounts is at version {self.versions['accounts']}", flush=True
            )

    def kill(self, moment: str) -> None:
        process = self.wd.processes[-1]
        process.kill()
        code = process.popen.returncode
        finished = code == 0 and moment == "during maintenance"
        assert (code == -9 or finished) and "panicked" not in process.log(), f"exit {code}:\n{process.log()}"
        self.kills[moment] += not finished

    def sample(self) -> None:
        """The feeds are replayed as they grow, since retention soon removes them."""
        for target in self.versions:
            self.check_the_total(target)
        for replica in self.replicas.values():
            replica.follow()
        self.diamond.check_new_versions()

    def check_the_total(self, target: str) -> None:
        """Checks the newest version, and one more of those since the last look."""
        table = self.wd.location(target).open()
        new = range(self.versions[target] + 1, table.version() + 1)
        if not new:
            return
        self.needs_compaction |= len(table.file_uris()) > MOST_FILES
        self.kinds.update(c.get("waldelta", {}).get("kind", "other") for c in table.history(len(new)))
        for version in {new[-1], self.random.choice(new)}:
            self.check_a_version(target, version)
        self.versions[target] = new[-1]

    def check_a_version(self, target: str, version: int) -> int:
        """Checks the total, and returns a number that almost every transfer changes."""
        query = f"""SELECT count(*) AS n, count(DISTINCT id) AS ids, sum(balance) AS total,
                           sum(balance * id) AS mark FROM {CURRENT.get(modes.kind(ALL[target]), "t")}"""
        *found, mark = self.wd.location(target).query(query, version).to_pylist()[0].values()
        assert found == [ACCOUNTS, ACCOUNTS, ACCOUNTS * BALANCE], (target, version, found)
        self.sampled += 1
        return int(mark)

    def check_a_cut(self) -> None:
        """In a cut, all targets of accounts show the same moment, whatever their modes."""
        cut = json.loads(self.wd.run("cut", "--json").stdout)["tables"]
        with self.load.writing:
            marks = {name: self.check_a_version(name, cut[f"public/{name}"]) for name in self.versions}
        assert len(set(marks.values())) == 1, (cut, marks)
        self.cuts += 1

    def check_the_end(self) -> None:
        assert_targets_equal(self.wd)
        self.sample()
        self.check_a_cut()
        self.diamond.check_the_end()
        self.estate.check_the_end()
        audit.assert_all_recorded(self.wd)
        for replica in self.replicas.values():
            replica.assert_is_the_table()
        for entry in self.wd.status()["tables"]:
            assert not entry.get("gaps") and not entry.get("late_rows"), entry
        for process in self.wd.processes:
            copies = [line for line in process.log().splitlines() if "copying" in line and "ledger" in line]
            assert not copies, f"a fault caused a rebuild of the ledger: {process.log_file}"
        assert_nothing_was_mended(self.wd)


def listing(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {name}" for name, n in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--store", choices=["local", "minio"], default="local")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shortcuts", action="store_true", help="stream and read in bulk nearly always")
    args = parser.parse_args()
    home, started = Path(tempfile.mkdtemp(prefix="waldelta-soak-")), time.monotonic()
    print(f"seed {args.seed}, {args.store} store; after a failure the logs stay in {home}", flush=True)

    with ExitStack() as cleanup:
        cluster = Cluster()
        cleanup.callback(cluster.destroy)
        db = cluster.init().start().create_database("bank")
        db.sql(SCHEMA)
        if args.shortcuts:
            shortcuts.force(db, streams_all=True)
        minio = Minio() if args.store == "minio" else None
        if minio:
            cleanup.callback(minio.destroy)
            minio.start()
        wd = Waldelta(db, home)
        cleanup.callback(wd.close)
        wd.config["batch"]["interval"] = "20ms"
        wd.config["lake"]["retention"] = "120s" if minio else "60s"
        for target, options in TARGETS.items():
            configure(wd, table_of(target), target, **options)
        bank = Bank(db, args.seed)
        soak = Soak(wd, minio, bank, args.seed)
        bank.start()
        cleanup.callback(bank.close)
        eventually("the load runs", lambda: bank.transfers)
        wd.once()
        # The audit must start at the same moment as the targets that are judged by it.
        with bank.writing:
            for table in ("accounts", "ledger", "notices"):
                audit.watch(db, table)
            for target, options in RETAINING.items():
                configure(wd, table_of(target), target, **options)
            wd.once()
        db.close()
        soak.run(args.kills)
        assert bank.is_alive(), "the load has failed"
        bank.close()
        faulthandler.dump_traceback_later(3 * LONGEST_ROUND_SECONDS, exit=True)
        soak.check_the_end()
        assert shortcuts.bulk_reads(wd) or not args.shortcuts, "nothing was read in bulk"

    seconds = time.monotonic() - started
    print(f"passed {soak.kills.total()} kills in {seconds:.0f} s, under {bank.transfers} transfers")
    print(f"kills: {listing(soak.kills)}")
    print(f"commits to accounts: {listing(soak.kinds)}")
    print(f"all {soak.sampled} sampled versions held the total, also in {soak.cuts} cuts")
    print(f"both sides of the diamond agreed in all {soak.diamond.checked} versions of the dynamic table")
    print(f"copies were resumed {sum('resuming a copy' in it.log() for it in wd.processes)} times")
    print(f"{shortcuts.bulk_reads(wd)} backlogs were read in bulk")
    print("each target and feed equals the source; no entry, version or appended row is lost or repeated")
    shutil.rmtree(home)


if __name__ == "__main__":
    main()
