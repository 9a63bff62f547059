"""`status` and `check` at a glance, and `forget`."""

import json
import re
import threading
from datetime import UTC, datetime

import pytest

from harness.faults import refuse
from harness.pipes import FilePipe
from harness.proxies import deletes, hold
from harness.scenarios import churn, create
from harness.system import eventually
from harness.targets import configure

pytest_plugins = ["harness.store_fixtures"]


def names(wd, *args):
    status = json.loads(wd.run("status", "--json", *args).stdout)
    kinds = ("tables", "pipes", "dynamic_tables", "unwritten")
    return sorted(it["name"] for kind in kinds for it in status.get(kind, []))


def test_many_tables_fit_on_a_screen_with_counts_first_and_then_the_worst(db, wd):
    create(db, *(f"t{n}" for n in range(40)), "named", rows=1)
    db.sql("".join(f"CREATE TABLE keyless{n} (n int);" for n in range(20)))
    wd.config["tables"] = [{"name": "public.*"}, {"name": "named"}]
    wd.once()
    db.sql("ALTER TABLE named REPLICA IDENTITY NOTHING")
    wd.once(code=3)

    text, checked = wd.run("status").stdout, wd.run("check", code=3).stdout
    assert re.match(r"Tables +40 streaming, 20 skipped, 1 failed\n", text)
    assert text.index("failed   public.named") < text.index("skipped  public.keyless0")
    assert "and 12 more" in text and len(text.splitlines()) < 20
    assert checked.startswith("error    public.named") and len(checked.splitlines()) < 35

    assert len(names(wd)) == len(re.findall(r"(?m)^public\.", wd.run("status", "*").stdout)) == 61
    assert names(wd, "t1", "public/t2", "named") == ["public.named", "public.t1", "public.t2"]
    assert len(names(wd, "--problems")) == 21 and names(wd, "t*", "n*", "--problems") == ["public.named"]
    assert re.search(r"public.named +failed .* s ago, stale", wd.run("status", "named").stdout)
    assert "typo" in wd.run("status", "typo", code=2).stderr


def test_written_at_is_the_time_of_each_tables_own_last_commit(db, wd):
    create(db, "busy", "idle")
    wd.once()
    between = datetime.now(UTC)
    db.sql(churn("busy"))
    wd.once()

    idle, busy = (datetime.fromisoformat(wd.table(it)["written_at"]) for it in ("idle", "busy"))
    assert idle < between < busy < datetime.now(UTC)


def test_healthy_commands_say_nothing_alarming(db, wd):
    create(db, "t")
    wd.start()
    wd.sync()
    for command in ("verify", "maintain", "cut", "wait", "status", "run --once", "resync t --range id=1..2"):
        done = wd.run(*command.split())
        assert not re.search("standing by|rebuilt|WARN|ERROR", done.stdout + done.stderr), done


@pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])
@pytest.mark.long
def test_what_is_no_longer_written_stays_in_status_until_it_is_forgotten(db, wd, is_running):
    create(db, "t", "dropped", "excluded", "moved")
    wd.config["tables"] = [{"name": "dropped*", "mode": "history"}, {"name": "public.*"}]
    wd.config["dynamic_tables"] = [{"name": "gold.n", "sql": "SELECT count(*) AS n FROM t"}]
    FilePipe(wd, "raw.piped").load('{"id": 1}\nbroken\n')
    for live in ("public/t", "public.t", "gold/n", "raw/piped", "raw/piped_rejected", "public"):
        assert "still in the configuration" in wd.run("forget", live, "--delete-data", "--yes", code=2).stderr

    db.sql("DROP TABLE dropped")
    wd.config |= {"exclude": ["excluded"], "dynamic_tables": [], "pipes": []}
    configure(wd, "moved", "elsewhere")
    service = wd.start()
    wd.sync()
    gone = ["gold.n", "public.dropped", "public.excluded", "public.moved", "raw.piped", "raw.piped_rejected"]
    eventually("all are listed", lambda: names(wd, "--problems") == gone)
    if not is_running:
        service.stop()

    assert "--yes" in wd.run("forget", "public/dropped", "--delete-data", code=2).stderr
    wd.run("forget", "public.excluded")
    for name in set(gone) - {"public.excluded"}:
        wd.run("forget", name.replace(".", "/"), "--delete-data", "--yes")
    assert names(wd, "--problems") == []
    left = {str(log.parent.relative_to(wd.lake)) for log in wd.lake.rglob("_delta_log")}
    assert left == {"public/t", "public/elsewhere", "public/excluded"} and not [*wd.lake.rglob("*.files")]

    wd.run("forget", "public/excluded", "--delete-data", "--yes")
    assert not (wd.lake / "public/excluded").exists()
    create(db, "dropped", rows=5)
    wd.sync()
    assert wd.location("dropped").read().num_rows == 5


def drop_a_history(db, wd):
    create(db, "t", "dropped")
    wd.config["tables"] = [{"name": "dropped*", "mode": "history"}, {"name": "public.*"}]
    service = wd.start()
    wd.sync()
    db.sql("DROP TABLE dropped")
    eventually("it is listed", lambda: "no longer exists" in str(wd.table("dropped")))
    wd.sync()
    return service


@pytest.mark.long
def test_a_slow_deletion_delays_only_the_table_that_comes_back_under_that_name(db, wd, proxy):
    drop_a_history(db, wd)
    release = threading.Event()
    rule = proxy.on(deletes("public/dropped/"), hold(release), times=1)
    try:
        forgetting = wd.spawn("forget", "public/dropped", "--delete-data", "--yes")
        rule.wait()
        create(db, "dropped", rows=5)
        eventually("it is back", lambda: wd.table("dropped")["state"] == "copying")
        db.sql("DELETE FROM t")
        eventually("the change has landed", lambda: wd.location("t").read().num_rows == 0)
    finally:
        release.set()
    forgetting.wait_for_log("being written again")
    wd.sync()
    assert wd.location("dropped").read().num_rows == 5


@pytest.mark.parametrize("comes_back", [False, True])
@pytest.mark.long
def test_a_table_that_is_half_deleted_is_not_built_on(db, wd, proxy, comes_back):
    service = drop_a_history(db, wd)
    forget = ("forget", "public/dropped", "--delete-data", "--yes")
    rule = proxy.on(deletes("public/dropped/_delta_log"), refuse, times=1)
    assert "files are left" in wd.run(*forget, code=1).stderr and rule.finished
    service.kill()

    if comes_back:
        create(db, "dropped", rows=5)
        wd.once()
        assert wd.location("dropped").read().num_rows == 5
    else:
        wd.run(*forget)
    assert names(wd, "--problems") == []


def test_forget_leaves_alone_what_is_not_ours(db, wd, new_waldelta):
    create(db, "t")
    other = new_waldelta(db)
    other.config |= {
        "name": "other",
        "lake": wd.config["lake"],
        "tables": [{"name": "t", "target": "theirs/t"}],
    }
    other.once()
    wd.once()
    (wd.lake / "notes").mkdir()
    (wd.lake / "notes/mine.txt").write_text("mine")

    for target in ("theirs/t", "theirs", "notes", "../lake", "_waldelta", "/", "*"):
        wd.run("forget", target, "--delete-data", "--yes", code=2)
    assert other.location("theirs/t").read().num_rows == 3 and (wd.lake / "notes/mine.txt").exists()

    wd.config["exclude"] = ["t"]
    wd.once()
    (wd.lake / "theirs/t").rename(wd.lake / "public/t/theirs")
    assert "another table inside" in wd.run("forget", "public/t", "--delete-data", "--yes", code=2).stderr
