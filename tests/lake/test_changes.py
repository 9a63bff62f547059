"""The `changes` command: ranges, formats, and consumers with their offsets."""

import csv
import json
import os
import re
import subprocess
import time
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow.parquet
import pytest

from harness.change_feed import AFTER, BEFORE, DELETE, INSERT, newest
from harness.scenarios import create
from harness.system import eventually

ADDED = ["_change_type", "_commit_version", "_commit_timestamp"]
COPIED = [(INSERT, 1, "v1"), (INSERT, 2, "v2"), (INSERT, 3, "v3")]
UPDATED = [(BEFORE, 1, "v1"), (AFTER, 1, "new")]
DELETED = [(DELETE, 2, "v2")]
UPDATE, DELETE_ONE = "UPDATE t SET v = 'new' WHERE id = 1", "DELETE FROM t WHERE id = 2"
JOB = ("--consumer", "job")


@pytest.fixture(autouse=True)
def with_feed(wd):
    wd.config["defaults"] = {"change_feed": True}


@pytest.fixture
def copied(db, wd):
    create(db, "t")
    wd.once()


def commit(wd, statements):
    """Returns the version that holds the transaction."""
    wd.db.sql(statements)
    wd.sync()
    return newest(wd)


def run(wd, *args, code=0):
    return wd.run("changes", "public.t", *map(str, args), code=code)


def records(wd, *args):
    return [json.loads(line) for line in run(wd, *args).stdout.splitlines()]


def brief(rows):
    return Counter((row["_change_type"], int(row["id"]), row["v"]) for row in rows)


def assert_gives(wd, args, expected):
    assert brief(records(wd, *args)) == Counter(expected)


def refusal(wd, code, *args):
    done = run(wd, *args, code=code)
    assert done.stdout == ""
    return done.stderr


def consumers(wd):
    return {c["name"]: (c["version"], c["lag_versions"]) for c in wd.table("t").get("consumers", [])}


def test_ranges_of_versions_and_times_include_both_ends(wd, copied):
    before_update = datetime.now(UTC).isoformat()
    updated = commit(wd, UPDATE)
    after_update = datetime.now(UTC).isoformat()
    deleted = commit(wd, DELETE_ONE)

    everything = records(wd)
    assert brief(everything) == Counter(COPIED + UPDATED + DELETED)
    assert [row["_commit_version"] for row in everything] == [0, 0, 0, updated, updated, deleted]
    assert list(everything[0]) == ["id", "v", *ADDED]
    stamp = datetime.fromisoformat(everything[3]["_commit_timestamp"])
    assert datetime.fromisoformat(before_update) <= stamp <= datetime.fromisoformat(after_update)

    assert_gives(wd, ["--from", updated], UPDATED + DELETED)
    assert_gives(wd, ["--to", updated], COPIED + UPDATED)
    assert_gives(wd, ["--from", updated, "--to", updated], UPDATED)
    assert_gives(wd, ["--from", before_update, "--to", after_update], UPDATED)
    assert_gives(wd, ["--from", after_update], DELETED)


def test_each_format_holds_awkward_values_exactly(db, wd, tmp_path):
    text = 'a "quote", a\nline and größe'
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v text, f float8, b bytea, n numeric(38,2))")
    db.sql(r"INSERT INTO t VALUES (1, %s, 'NaN', '\x00ff', 123456789012345678901234.56)", [text])
    wd.once()
    commit(wd, "UPDATE t SET f = 'Infinity', b = NULL")
    columns, exact = ["id", "v", "f", "b", "n", *ADDED], Decimal("123456789012345678901234.56")
    expected = Counter((kind, 1, text) for kind in (INSERT, BEFORE, AFTER))

    lines = [json.loads(line, parse_float=Decimal) for line in run(wd).stdout.splitlines()]
    assert brief(lines) == expected and {Decimal(row["n"]) for row in lines} == {exact}
    values = {row["_change_type"]: (row["f"], row["b"]) for row in lines}
    assert values == {INSERT: ("NaN", "00ff"), BEFORE: ("NaN", "00ff"), AFTER: ("Infinity", None)}

    assert run(wd, "--format", "csv", "--output", tmp_path / "out.csv").stdout == ""
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == columns and brief(rows) == expected
    assert {Decimal(row["n"]) for row in rows} == {exact}

    run(wd, "--format", "parquet", "--output", tmp_path / "out.parquet")
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert list(rows[0]) == columns and brief(rows) == expected
    assert {(row["b"], row["n"]) for row in rows} == {(b"\x00\xff", exact), (None, exact)}


def test_wrong_usage_is_refused_with_no_output(db, wd):
    create(db, "t", "plain")
    wd.config["defaults"] = {}
    wd.config["tables"] = [{"name": "public.t", "change_feed": True}, {"name": "public.plain"}]
    wd.once()

    assert "change_feed" in wd.run("changes", "public.plain", code=2).stderr
    assert "nowhere" in wd.run("changes", "public.nowhere", code=2).stderr
    for args in (["--from", 99], ["--to", 99], ["--from", "soon"], ["--format", "xml"], ["--ack", 0]):
        refusal(wd, 2, *args)
    refusal(wd, 2, *JOB, "--ack", 99)
    assert consumers(wd) == {}


def test_each_consumer_gets_the_current_rows_and_then_every_change_once(wd, copied):
    first = commit(wd, DELETE_ONE)
    assert "consumers" not in wd.table("t")

    assert_gives(wd, JOB, [(INSERT, 1, "v1"), (INSERT, 3, "v3")])
    assert_gives(wd, JOB, [])
    assert_gives(wd, ["--consumer", "audit", "--from", 0], COPIED + DELETED)
    second = commit(wd, UPDATE)
    assert consumers(wd) == {"job": (first, second - first), "audit": (first, second - first)}

    assert_gives(wd, JOB, UPDATED)
    assert_gives(wd, JOB, [])
    assert consumers(wd) == {"job": (second, 0), "audit": (first, second - first)}
    assert_gives(wd, ["--consumer", "audit"], UPDATED)


def test_changes_come_again_until_they_are_acknowledged_while_the_service_runs(wd, copied):
    wd.start()
    assert_gives(wd, JOB, COPIED)
    updated = commit(wd, UPDATE)

    assert_gives(wd, [*JOB, "--no-ack"], UPDATED)
    commit(wd, DELETE_ONE)
    assert_gives(wd, [*JOB, "--no-ack"], UPDATED + DELETED)

    assert_gives(wd, [*JOB, "--ack", updated], [])
    assert consumers(wd)["job"][0] == updated
    assert_gives(wd, JOB, DELETED)


def test_output_that_fails_moves_no_offset(wd, copied, tmp_path):
    assert_gives(wd, JOB, COPIED)
    commit(wd, UPDATE)
    command = wd.command("changes", "public.t", *JOB)

    assert run(wd, *JOB, "--output", tmp_path / "no/such/folder/out", code=None).returncode
    with open("/dev/full", "wb") as full:
        assert subprocess.run(command, env=wd.environment, stdout=full, timeout=60).returncode == 1
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as unread:
        subprocess.run(command, env=wd.environment, stdout=unread, timeout=60)

    run(wd, *JOB, "--output", tmp_path / "out")
    assert brief(map(json.loads, (tmp_path / "out").read_text().splitlines())) == Counter(UPDATED)
    assert_gives(wd, JOB, [])


def test_range_is_split_at_a_rebuild_that_changed_the_columns(wd, copied):
    assert_gives(wd, JOB, COPIED)
    commit(wd, UPDATE)
    rebuilt = commit(wd, "ALTER TABLE t DROP v, ADD n int DEFAULT 7")

    assert re.search(rf"\b{rebuilt}\b", refusal(wd, 2))
    assert_gives(wd, ["--to", rebuilt - 1], COPIED + UPDATED)
    later = records(wd, "--from", rebuilt)
    new = [(row["id"], row["n"]) for row in later if row["_change_type"] in (INSERT, AFTER)]
    assert sorted(new) == [(1, 7), (2, 7), (3, 7)] and len(later) == 6

    assert_gives(wd, JOB, UPDATED)
    assert sorted(map(str, records(wd, *JOB))) == sorted(map(str, later))
    assert records(wd, *JOB) == []


@pytest.mark.parametrize("removal", ["retention", "purge"])
@pytest.mark.long
def test_removed_range_is_an_error_and_never_a_short_answer(wd, copied, removal):
    assert_gives(wd, JOB, COPIED)
    commit(wd, UPDATE)
    last = commit(wd, DELETE_ONE)

    if removal == "retention":
        wd.config["lake"]["retention"] = "1s"
        written = time.monotonic()
        eventually("the retention passes", lambda: time.monotonic() - written > 1.5)
        wd.run("maintain")
        del wd.config["lake"]["retention"]
    else:
        wd.run("maintain", "--purge")
        for file in (wd.lake / "public/t").rglob("*.parquet"):
            if file.parent.name != "_delta_log":
                assert not {"v1", "v2"} & set(pyarrow.parquet.read_table(file)["v"].to_pylist()), file
    later = commit(wd, "DELETE FROM t WHERE id = 3")

    refusal(wd, 3)
    refusal(wd, 3, "--from", last)
    refusal(wd, 3, *JOB)
    assert consumers(wd)["job"][0] == 0
    assert_gives(wd, ["--from", later], [(DELETE, 3, "v3")])
    assert_gives(wd, ["--consumer", "fresh"], [(INSERT, 1, "new")])


def test_consumer_that_acknowledges_gets_past_a_compaction_just_before_a_rebuild(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')")
    wd.config["defaults"] = {"change_feed": True}
    wd.once()
    db.sql("INSERT INTO t VALUES (2, 'b')")
    wd.once()
    wd.run("changes", "t", "--consumer", "billing")

    wd.run("maintain")
    db.sql("ALTER TABLE t DROP v; INSERT INTO t VALUES (3)")
    wd.once()

    output = wd.run("changes", "t", "--consumer", "billing", "--no-ack").stdout
    assert 3 in [json.loads(line)["id"] for line in output.splitlines()]


def test_escape_formulas_keeps_text_from_running_in_a_spreadsheet(db, wd):
    texts = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", " =1", "a=b", ""]
    db.sql('CREATE TABLE t (id int PRIMARY KEY, "@v" text)')
    db.sql("INSERT INTO t SELECT -n, v FROM unnest(%s::text[]) WITH ORDINALITY u (v, n)", [texts])
    wd.once()

    def cells(*options):
        return [row[:2] for row in csv.reader(run(wd, "--format", "csv", *options).stdout.splitlines())]

    assert cells() == [["id", "@v"], *([str(-n), text] for n, text in enumerate(texts, 1))]
    escaped = [f"'{text}" for text in texts[:6]] + texts[6:]
    assert cells("--escape-formulas") == [
        ["id", "'@v"],
        *([str(-n), text] for n, text in enumerate(escaped, 1)),
    ]
    assert "--format csv" in run(wd, "--escape-formulas", code=2).stderr
