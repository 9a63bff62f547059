"""One seed chooses which requests to the store fail or lose their reply. SEEDS=1..50 tries more.

Each kind of work meets a kill just after its decisive write, another fault at that write, and a fault at
a request chosen from all that it makes. A restart and a comparison with the source follow each.
"""

import random
import signal

import pytest

from harness import oracle
from harness.faults import change, create_tables, lsn, slot_position, versions
from harness.proxies import (
    after,
    anything,
    before,
    checkpoints,
    commits,
    deletes,
    drop,
    fail,
    fail_after,
    swallow,
    writes,
)
from harness.system import eventually, seeds

pytest_plugins = ["harness.store_fixtures"]

ONCE, PURGE = ("run", "--once"), ("maintain", "--purge")


class Trial:
    def __init__(self, wd, proxy, seed):
        self.wd, self.db, self.proxy = wd, wd.db, proxy
        self.random = random.Random(seed)
        self.tables = ["t", "bag"]
        self.faults = {
            "kill before": before(self.kill),
            "kill after": after(self.kill),
            "refuse": fail(400, "BadRequest"),
            "be busy": fail(),
            "drop": drop,
            "swallow": swallow,
            "fail after": fail_after,
            "refuse after": lambda request, forward: forward() and fail(400, "BadRequest")(request, forward),
        }

    def kill(self):
        self.wd.processes[-1].kill()

    def run(self, rule, *commands):
        """Runs the commands in turn, until one of them has met the fault."""
        for command in commands:
            process = self.wd.spawn(*command)
            allowed = process.popen.wait(120) == 0 or (rule.hits and process.popen.returncode in (1, 2, -9))
            assert allowed, process.log()
            if rule.hits:
                return

    def copy(self, arm):
        name = f"added_{len(self.tables)}"
        self.tables.append(name)
        self.db.sql(f"CREATE TABLE {name} AS TABLE bag; ALTER TABLE {name} REPLICA IDENTITY FULL")
        self.run(arm(commits(name, "copy")), ONCE)

    def batch(self, arm):
        change(self.db)
        self.run(arm(commits("bag", "batch")), ONCE)

    def checkpoint(self, arm):
        change(self.db)
        earlier = self.proxy.count(commits("bag"))
        self.run(arm(lambda r: checkpoints(r) and self.proxy.count(commits("bag")) > earlier), ONCE)

    def rebuild(self, arm):
        self.db.sql("ALTER TABLE bag ALTER v TYPE text USING md5(v)")
        change(self.db)
        self.run(arm(commits("bag", "copy")), ONCE)

    def compaction(self, arm):
        change(self.db)
        self.run(arm(commits("bag", "compact")), ONCE, PURGE)

    def vacuum(self, arm):
        change(self.db)
        self.run(arm(deletes("/bag/wd-")), ONCE, PURGE)

    def delta_checkpoint(self, arm):
        service = self.wd.start()
        rule = arm(lambda r: writes("/bag/_delta_log/")(r) and "checkpoint" in r.path)
        eventually("a Delta checkpoint is written", lambda: rule.finished or change(self.db))
        service.popen.send_signal(signal.SIGTERM)
        service.popen.wait(60)

    def suffer(self, work, fault=None, among=0):
        """Does `work` with one fault: at its decisive write, or else at one of its first `among` requests.

        Returns how many requests it made.
        """
        fault = fault or self.random.choice(list(self.faults))
        skip = int(self.random.random() * among)
        start = len(self.proxy.requests)
        work(
            lambda decisive: self.proxy.on(
                anything if among else decisive, self.faults[fault], skip=skip, times=1
            )
        )
        rule, requests = self.proxy.rules.pop(), len(self.proxy.requests) - start
        print(f"{work.__name__}: {fault} at {rule.hits}")
        assert rule.hits or among
        self.restart(may_copy=work.__name__ in ("first_run", "copy", "rebuild"))
        return requests

    def first_run(self, arm):
        self.run(arm(anything), ONCE)

    def restart(self, may_copy):
        if not may_copy:
            assert slot_position(self.db) <= lsn(self.wd.status()["lsn"])
        change(self.db)
        log = self.wd.once()
        assert may_copy or "copying" not in log, log
        for table in {"t", "bag", self.tables[-1]}:
            oracle.assert_equal(self.db, ("public", table), self.wd.location(table))

    def lose_the_reply_to_a_commit(self):
        """Reloading the table would also end well, so the rows alone cannot show that it read back."""
        table = self.random.choice(["t", "bag"])
        change(self.db)
        start = sum(versions(self.wd))
        rule = self.proxy.on(commits(table, "batch"), swallow, times=1)
        log = self.wd.once()
        assert rule.hits and "read back" in log and "retrying" not in log, log
        assert sum(versions(self.wd)) == start + 2
        self.restart(may_copy=False)


@pytest.mark.parametrize("seed", seeds(1))
def test_lake_equals_source_after_a_fault_at_any_request(db, wd, proxy, seed):
    create_tables(db)
    wd.config["batch"]["interval"] = "10ms"
    trial = Trial(wd, proxy, seed)
    trial.suffer(trial.first_run, among=25)
    trial.lose_the_reply_to_a_commit()

    work = [trial.copy, trial.batch, trial.checkpoint, trial.rebuild, trial.compaction, trial.vacuum]
    trial.random.shuffle(work)
    for one in work:
        trial.suffer(one, "kill after")
        requests = trial.suffer(one)
        trial.suffer(one, among=requests)
    trial.suffer(trial.delta_checkpoint)

    wd.assert_equal(*trial.tables)
