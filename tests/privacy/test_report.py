"""A purge or an erasure accounts for every table in the lake."""

import json

import pyarrow
from deltalake import write_deltalake

from harness.oracle import Location
from harness.pipes import FilePipe
from harness.privacy import SECRET
from harness.scenarios import create
from harness.system import eventually


def test_the_report_names_each_table_that_was_not_reached_and_each_that_keeps_the_value(db, wd, new_waldelta):
    create(db, "t", "kept", "excluded", "renamed")
    db.sql(f"CREATE TABLE plain (id int PRIMARY KEY); UPDATE kept SET v = '{SECRET}' WHERE id < 3")
    other = new_waldelta(db)
    other.config |= {"name": "other", "lake": wd.config["lake"], "tables": [{"name": "t", "target": "a/b/c"}]}
    other.once()
    wd.once()
    write_deltalake(wd.lake / "foreign", pyarrow.table({"v": [SECRET]}))
    wd.config["exclude"] = ["excluded"]
    db.sql("ALTER TABLE renamed RENAME TO new")
    wd.once()

    def report(*args, code):
        done = wd.run("maintain", "--json", *args, code=code)
        assert SECRET not in done.stdout + done.stderr
        found = json.loads(done.stdout)
        return found, {it["target"]: it["is_own"] for it in found["unreached"]}

    erased, unreached = report("--erase", f"v={SECRET}", code=3)
    assert unreached == {"public/excluded": True, "public/renamed": True, "a/b/c": False, "foreign": False}
    assert [it["target"] for it in erased["tables"]] == ["public/kept", "public/new", "public/t"]
    assert erased["still_held"] == [{"target": "public/kept", "rows": 2}] and not erased["complete"]
    assert erased["without_column"] == ["public/plain"]
    assert report("--purge", code=0)[1] == unreached

    for target in ("public/excluded", "public/renamed"):
        wd.run("forget", target, "--delete-data", "--yes")
    db.sql("DELETE FROM kept")
    erased, unreached = report("--erase", f"v={SECRET}", "--purge", code=0)
    assert set(unreached) == {"a/b/c", "foreign"} and len(erased["tables"]) == 4 and not erased["still_held"]
    assert "DONE for this pipeline" in wd.run("maintain", "--purge").stdout
    assert not report("public.*", "--erase", f"v={SECRET}", code=0)[0]["complete"]
    assert report("public.*", "--erase", f"v={SECRET}", "--purge", code=0)[0]["complete"]


def test_a_table_inside_another_is_not_overlooked(db, wd):
    create(db, "t")
    wd.once()
    inner = {"public/t/inner", "foreign", "foreign/deep/inner"}
    for folder in sorted(inner):
        write_deltalake(wd.lake / folder, pyarrow.table({"v": [SECRET]}))

    report = json.loads(wd.run("maintain", "--erase", f"v={SECRET}", "--json").stdout)

    assert {it["target"] for it in report["unreached"]} == inner
    assert all(Location(str(wd.lake / it)).read().num_rows == 1 for it in inner)


def test_files_from_an_earlier_life_of_a_target_are_not_overlooked(db, wd):
    create(db, "t", "u")
    FilePipe(wd).load(f"broken {SECRET}\n")
    wd.config |= {"exclude": ["u"], "pipes": []}
    wd.start()
    eventually("the pipe is gone", lambda: not wd.status()["pipes"])
    wd.processes[0].stop()
    wd.config |= {"exclude": [], "tables": [{"name": "t"}, {"name": "u", "paused": True}]}
    wd.once()

    report = json.loads(wd.run("maintain", "--erase", f"v={SECRET}", "--json", code=3).stdout)

    assert {it["target"] for it in report["unreached"]} == {"public/u", "raw/t", "raw/t_rejected"}
