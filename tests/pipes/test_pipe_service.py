"""Pipes beside the rest: options, commands, metrics, shards, and SQL."""

import hmac
import json
import shutil
import subprocess
import tomllib
from datetime import UTC, datetime

import pytest
from deltalake import write_deltalake
from pyarrow import parquet

from harness import dynamic, manual
from harness.operating import Endpoints, psql, reload
from harness.pipes import FilePipe, HttpPipe, Pipe
from harness.privacy import KEY, SECRET, assert_hidden
from harness.system import ROOT, clean_environment, eventually, free_port


def with_mask_key(wd):
    (wd.home / "key").write_text(KEY)
    wd.config["mask_key_file"] = str(wd.home / "key")
    return hmac.new(KEY.encode(), SECRET.encode(), "sha256").hexdigest()


def test_hidden_text_reaches_neither_the_table_nor_the_rejected_one(wd):
    hashed = with_mask_key(wd)
    pipe = FilePipe(wd, key=["id"], mask={"email": "hash", "card": "null"}, exclude_columns=["note"])
    secrets = (
        f'"E-mail": 1, "EMAIL": "{SECRET}", "email": "{SECRET}", "card": ["{SECRET}"], "Note": "{SECRET}"'
    )

    log = pipe.load(f'{{"id": 1, {secrets}}}\n{{{secrets}}}\n{{"id": 2, {secrets}\n"{SECRET}"')

    assert pipe.rows("id", "email", "card") == [(1, hashed, None)]
    parsed, *broken = (row["record"] for row in pipe.rejected())
    assert json.loads(parsed)["email"] == hashed and broken == [None, None]
    assert_hidden(wd, log)


def test_other_options_rewrite_the_table_from_its_own_rows(wd):
    hashed = with_mask_key(wd)
    pipe = HttpPipe(wd, source_columns=True)
    process = pipe.start()
    row = {"price": 1, "email": SECRET, "at": "2026-01-31T00:00:00Z", "user": {"id": 1}}
    pipe.post([row], "channel=a&offset=0")
    pipe.post([row | {"price": 2.5, "EMAIL": SECRET}, SECRET], "channel=a&offset=1")
    assert pipe.rows("price") == [1, None]

    pipe.options |= {"schema": {"price": "double"}, "mask": {"email": "hash"}, "partition_by": ["day(at)"]}
    assert "rewrites its table" in wd.run("check").stdout
    reload(wd, process)
    eventually("it is rewritten", lambda: "at_day" in pipe.types())
    eventually("it takes requests", lambda: pipe.curl("/channels/a") == (200, {"offset": 1}))

    same = (hashed, datetime(2026, 1, 31, tzinfo=UTC), {"id": 1}, None)
    assert pipe.rows("price", "_offset", "email", "at", "user", "_rescued") == [
        (1.0, 0, *same),
        (2.5, 1, *same),
    ]
    wd.run("maintain", "--purge")
    assert_hidden(wd)
    del pipe.options["mask"]
    assert "a mask or its key has changed" in wd.run("check", code=3).stdout


def test_a_column_that_is_left_out_later_is_not_repeated_in_the_change_feed(wd):
    pipe = FilePipe(
        wd, key=["id"], change_feed=True, schema={"id": "long", "ssn": "string"}, new_columns="rescue"
    )
    pipe.load([{"id": 1, "ssn": SECRET, "late": 2}])
    pipe.options["exclude_columns"] = ["ssn"]
    wd.once()
    pipe.options["schema"]["late"] = "long"
    wd.once()

    feed = [parquet.read_table(file).to_pylist() for file in wd.lake.glob("raw/t/_change_data/*.parquet")]
    assert feed and SECRET not in str(feed)
    assert pipe.rows("id", "late", "_rescued") == [(1, 2, None)]


def test_a_corrected_key_never_passes_over_the_records_that_it_had_rejected(wd):
    pipe = FilePipe(wd, key=["idd"])
    pipe.load([{"id": 1}])
    pipe.options["key"] = ["id"]

    assert "waldelta resync raw.t" in wd.once(code=3)
    wd.run("resync", "raw.t")
    assert (pipe.rows("id"), pipe.rejected()) == ([1], [])


def test_dedupe_drops_repeats_within_its_lookback_across_restarts(wd):
    pipe = FilePipe(wd, dedupe={"key": ["id"], "time": "at", "lookback": "1d"}, cluster_by=["id"])
    first, later = {"id": 1, "at": "2026-01-01T00:00:00Z"}, {"id": 1, "at": "2026-01-05T00:00:00Z"}
    pipe.load([first, first])
    pipe.load([first, first | {"id": 2}, later])

    assert pipe.rows("id") == [1, 1, 2]


def test_an_erasure_reaches_the_table_the_rejected_one_and_dependants(wd):
    pipe = FilePipe(wd)
    dynamic.define(wd, "gold.emails", "SELECT email FROM raw.t")
    pipe.load(f'{{"id": 1, "email": "{SECRET}"}}\n{{"id": 2, "email": "a"}}\n{{"email": "{SECRET}\nbroken')

    assert "none of these tables" in wd.run("maintain", "--erase", "emial=x", code=2).stderr
    report = json.loads(wd.run("maintain", "raw.t", "--erase", f"email={SECRET}", "--json").stdout)
    wd.once()

    assert [(table["target"], table["rows_removed"]) for table in report["tables"]] == [
        ("raw/t", 2),
        ("gold/emails", 0),
    ]
    assert (pipe.rows("id"), len(pipe.rejected())) == ([2], 1)
    assert_hidden(wd)


def test_the_commands_and_the_metrics_know_pipes(wd):
    pipe, paused = FilePipe(wd), FilePipe(wd, "raw.paused", paused=True)
    broken = Pipe(wd, "raw.broken", files={"url": str(wd.home / "absent")})
    assert "not a folder" in wd.run("check", code=3).stdout
    pipe.put("a", '{"id": 1}\nbroken')
    paused.put("a", [{"id": 1}])
    endpoints = Endpoints.start(wd)
    wd.run("wait", "raw.t", "--timeout", "60s")
    broken.wait_for_state("stalled")

    assert pipe.status() == {"name": "raw.t", "target": "raw/t", "location": pipe.location().uri} | {
        "state": "loading", "reason": None, "version": 1, "rows": 1, "rejected": 1, "lag": 0,
    }  # fmt: skip
    assert "raw.paused  paused" in wd.run("status").stdout and not (wd.lake / "raw/paused").exists()
    assert "is paused" in wd.run("wait", "raw.paused", code=3).stderr
    script = wd.run("catalog", "--dialect", "duckdb").stdout
    assert f"{wd.lake}/raw/t'" in script and f"{wd.lake}/raw/t_rejected'" in script
    metrics = endpoints.metrics()
    documented = manual.rows(manual.section(ROOT / "docs/pipes.md", "Metrics"))
    assert {name.strip("`"): kind for name, kind, *_ in documented} == metrics.types
    own = ["pipe_rows", "pipe_rejected_rows", "pipe_records_total", "pipe_rescued_rows_total"]
    assert [metrics.get(name, pipe="raw.t") for name in own] == [1, 1, 1, 0]
    assert metrics.get("pipe_state", pipe="raw.broken", state="stalled") == metrics.get("pipes_writer") == 1
    assert len(json.loads(endpoints.ask("/status")[1])["pipes"]) == 3 and endpoints.ask("/readyz")[0] == 200
    endpoints.process.stop()
    assert pipe.status()["state"] == "stopped"
    assert "timed out" in wd.run("wait", "--timeout", "1s", code=1).stderr
    assert "source.url" in wd.run("run", "--once", "--only", "replication", code=2).stderr


def test_shards_share_the_pipes_and_each_is_loaded_once(wd):
    pipes = [FilePipe(wd, f"raw.t{number}") for number in range(6)]
    for pipe in pipes:
        pipe.put("a", [{"id": 1}])
    counts = []
    for shard in ("1/2", "2/2"):
        wd.config["shard"] = shard
        wd.once()
        counts.append(len(list((wd.lake / "raw").iterdir())))

    assert 0 < counts[0] < counts[1] == 6 and all(pipe.rows("id") == [1] for pipe in pipes)


def test_a_folder_that_is_another_writers_is_left_alone(wd):
    theirs, ours = FilePipe(wd, "raw.theirs"), FilePipe(wd)
    ours.load([{"id": 1}])
    shutil.rmtree(wd.lake / "raw/theirs")
    write_deltalake(theirs.location().uri, ours.location().read())
    theirs.put("a", [{"id": 2}])

    assert "did not write" in ours.load([{"id": 2}], code=3)
    assert (theirs.rows("id"), ours.rows("id")) == ([1], [1, 2])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"http": {"token_file": "a"}}, "exactly one of"),
        ({"order_by": "at"}, "needs a `key`"),
        ({"format": "debezium"}, "pipes.key"),
        ({"schema": {"a": "int"}}, "is not a type"),
        ({"mask": {"user.email": "null"}}, "whole columns"),
        ({"csv": {"delimeter": ";"}}, "`delimiter`"),
    ],
)
def test_options_that_do_not_go_together_are_refused(wd, options, words):
    FilePipe(wd, **options)
    assert words in wd.run("status", code=2).stderr


def test_sql_reads_nested_values_as_jsonb_while_they_gain_fields(wd):
    pipe = FilePipe(wd, key=["id"], schema={"doc": "json"})
    sql = "SELECT who::text, who->>'name' AS name, doc->>'a' AS a, count(*) AS n FROM raw.t GROUP BY 1, 2, 3"
    dynamic.define(wd, "gold.t", sql)
    pipe.load([{"id": n, "who": {"name": "a"}, "doc": {"a": 1}} for n in range(500)])
    pipe.load([{"id": 0, "who": {"name": "b", "vip": True}}])
    pipe.load([{"id": 1, "who": {"name": "b", "vip": True}}])

    found = dynamic.location(wd, "gold.t").query("SELECT name, who, a, n FROM t ORDER BY name")
    assert dynamic.rows_of(found) == [
        ("a", '{"name": "a"}', "1", 498),
        ("b", '{"vip": true, "name": "b"}', None, 2),
    ]
    assert dynamic.statuses(wd)["gold.t"]["last_refresh"]["kind"] == "incremental"


def test_the_example_joins_a_click_stream_with_a_postgres_table(db, new_waldelta):
    example, wd = ROOT / "docs/examples/clicks", new_waldelta(db)
    psql(db, (example / "schema.sql").read_text())
    wd.config |= tomllib.loads((example / "waldelta.toml").read_text())
    token, address = wd.home / "token", f"127.0.0.1:{free_port()}"
    token.write_text("0123456789abcdef\n")
    wd.config["ingest"]["listen"], wd.config["pipes"][0]["http"]["token_file"] = address, str(token)
    wd.start()
    for _ in range(2):
        subprocess.run([example / "send", address, token], env=clean_environment(), check=True)
    db.sql("UPDATE products SET category = 'music' WHERE id = 3")
    wd.sync()

    found = wd.location("gold/clicks_by_category").read().to_pylist()
    assert sorted((row["category"], row["country"], row["clicks"]) for row in found) == [
        ("books", "DE", 2),
        ("books", "FR", 1),
        ("music", "FR", 1),
    ]
    assert dynamic.statuses(wd)["gold.clicks_by_category"]["state"] == "fresh"
