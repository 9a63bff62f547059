"""With many tables, the checkpoint and the cuts are stored in parts, and cost what has changed."""

import json

import pytest

from harness.scenarios import churn, create, in_state

TABLES = [f"t{n}" for n in range(120)]


@pytest.mark.parametrize("place", ["lake", "postgres"])
@pytest.mark.long
def test_every_table_outlasts_kills_drops_and_a_change_of_the_selection(db, wd, place):
    create(db, *TABLES)
    if place == "postgres":
        wd.config["state"] = {"url": db.url()}
    cuts = []
    for number in range(6):
        service = wd.start()
        db.sql("".join(churn(table) for table in TABLES[number : 3 + number * 12]))
        cuts.append((json.loads(wd.run("cut", "--json").stdout), db.value("SELECT min(id) FROM t5")))
        service.kill()
    db.sql("DROP TABLE t0")
    wd.config["exclude"] = ["t11*"]

    wd.assert_equal("t1", "t5", "t40", "t109")
    remaining = {table for table in TABLES[1:] if not table.startswith("t11")}
    assert in_state(wd, "streaming") == remaining
    assert wd.copies("t5") == wd.copies("t109") == 1
    for cut, lowest in cuts:
        found = json.loads(wd.run("cut", "--at", cut["lsn"], "--json").stdout)["tables"]
        # The last start records a cut of the remaining tables, at the LSN of the last of these.
        assert found.items() <= cut["tables"].items() and len(found) >= len(remaining)
        assert len(cut["tables"]) == len(TABLES)
        assert min(wd.location("t5").read(version=cut["tables"]["public/t5"])["id"].to_pylist()) == lowest


def test_change_to_one_table_writes_and_describes_no_other(db, wd):
    create(db, *TABLES)
    db.sql(f"ALTER DATABASE {db.name} SET log_statement = 'all'")
    wd.start()
    for _ in range(8):
        db.sql(churn("t7"))
        wd.sync()
    state, logged = wd.lake / "_waldelta", len(db.cluster.log())
    before = set(state.rglob("*.json"))

    db.sql(churn("t7") + "ALTER TABLE t8 ALTER v SET STATISTICS 10")
    wd.sync()

    assert 0 < sum(file.stat().st_size for file in set(state.rglob("*.json")) - before) < 10_000
    log = db.cluster.log()[logged:].split("execute ")
    described = {entry.split("$1 = '{")[1].split("}")[0] for entry in log if "AS born_attached" in entry}
    assert described == {str(db.value(f"SELECT '{table}'::regclass::oid")) for table in ("t7", "t8")}


@pytest.mark.parametrize("damage", ["missing", "garbled"])
def test_damaged_part_of_the_checkpoint_stops_the_run(db, wd, damage):
    create(db, *TABLES[:40])
    wd.once()
    head = json.loads(max(wd.lake.glob("_waldelta/waldelta/checkpoint/*")).read_text())
    assert head["format"] == 4
    part = wd.lake / f"_waldelta/waldelta/targets/{head['body']['segments'][0]}.json"
    whole = part.read_text()

    if damage == "missing":
        part.unlink()
    else:
        part.write_text(whole.replace("public", "pubic", 1))
    assert part.stem in wd.once(code=3)
    part.write_text(whole)
    db.sql(churn("t1"))
    wd.assert_equal("t1")
