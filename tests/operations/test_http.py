"""The HTTP endpoints: what each metric says, health and readiness, and the limits on requests."""

import json
import re
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from harness import manual
from harness.dynamic import define
from harness.faults import refuse
from harness.operating import Endpoints, invoke
from harness.postgres import PASSWORD
from harness.proxies import Listener, TcpProxy, checkpoints, commits, delay, hold
from harness.scenarios import churn, create, create_bulky, wait_for_copy
from harness.system import ROOT, eventually
from harness.targets import configure

pytest_plugins = ["harness.store_fixtures"]

HEALTH_TIMEOUT = 3


def clock(db):
    return db.value("SELECT extract(epoch FROM clock_timestamp())::float8")


@pytest.mark.long
def test_each_metric_has_its_value_and_its_row_in_the_manual(new_cluster, new_waldelta):
    db = new_cluster({"max_slot_wal_keep_size": "1GB"}).database()
    wd = new_waldelta(db)
    create(db, "t", "rebuilt", "stopped", "held")
    db.sql("""ALTER TABLE t ADD amount numeric(5, 2); CREATE TABLE keyless (n int);
              CREATE TABLE events (id int, at date); INSERT INTO events VALUES (1, '2020-06-01')""")
    wd.config["name"] = "shop"
    configure(wd, "t", change_feed=True)
    configure(wd, "stopped", on_schema_change="stop")
    configure(wd, "held", mode="changelog", on_schema_change="stop")
    configure(wd, "events", mode="append", dedupe={"key": ["id"], "time": "at", "lookback": "3d"})
    wd.config["tables"].append({"name": "public.*"})
    define(wd, "ids", "SELECT id FROM t", target_lag="1h")
    service = Endpoints.start(wd)
    service.wait_for("/readyz", 200)
    wd.sync()
    wd.run("changes", "t", "--consumer", "billing")
    wd.run("verify")

    began = clock(db)
    db.sql("""INSERT INTO t VALUES (4, 'd', 'NaN'), (5, 'e', 1), (6, 'f', 1), (7, 'g', 1);
              UPDATE t SET v = 'x' WHERE id < 3; DELETE FROM t WHERE id = 3; TRUNCATE rebuilt;
              INSERT INTO events VALUES (2, '2020-01-01'), (3, NULL), (4, '2020-06-02')""")
    wd.sync()
    db.sql("ALTER TABLE rebuilt ALTER v TYPE int USING length(v)")
    wd.sync()
    for table in ("stopped", "held"):
        db.sql(f"ALTER TABLE {table} ALTER v TYPE int USING length(v)")
        service.wait_for_metric(1, "table_state", table, state="failed")
    service.wait_for_metric(1, "consumer_lag_versions", "t", consumer="billing")

    metrics = service.metrics()
    get = metrics.get
    assert all(labels["pipeline"] == "shop" for _, labels, _ in metrics.samples)
    assert get("build_info", version=invoke(wd, "--version").stdout.split()[1]) == 1
    assert [get(name) for name in ("writer", "healthy", "source_up", "config_reload_success")] == [1] * 4
    assert get("retries_total") == 0
    for table, state in {"t": "streaming", "keyless": "skipped", "stopped": "failed"}.items():
        for other in ("copying", "streaming", "skipped", "failed"):
            assert get("table_state", table, state=other) == (other == state)
    operations = ("copy", "insert", "update", "delete")
    assert [get("rows_total", "t", operation=operation) for operation in operations] == [3, 4, 2, 1]
    assert get("rows_total", "rebuilt", operation="truncate") == 1
    assert get("table_rows", "t", target="public/t") == 6
    assert get("table_version", "t") == wd.location("t").open().version()
    assert began <= get("table_watermark_seconds", "t") + 0.001 <= clock(db) + 1
    assert get("table_watermark_seconds", "stopped") is None
    assert (get("table_holds_wal", "held"), get("table_holds_wal", "stopped")) == (1, 0)
    assert (get("table_stalled", "t"), get("table_gaps", "held")) == (0, 0)
    assert (get("rebuilds_total", "rebuilt"), get("rebuilds_total", "t")) == (1, 0)
    assert (get("rescued_values_total", "t"), get("late_rows_total", "events")) == (1, 2)
    assert get("verify_equal", "t") == 1 and began - 600 < get("verify_timestamp_seconds", "t") <= began + 1
    assert get("commit_duration_seconds_count") == get("commit_duration_seconds_bucket", le="+Inf") >= 1
    assert get("commit_duration_seconds_sum") > 0
    assert 0 < get("retained_wal_bytes") < 64 << 20
    assert abs(get("wal_room_bytes") - (1 << 30)) < 64 << 20
    revisions = (wd.lake / "_waldelta/shop/checkpoint").glob("0*")
    assert get("state_bytes") == pytest.approx(max(revisions).stat().st_size, rel=0.5)
    assert get("spool_bytes") == 0
    assert (get("dynamic_tables_defined"), get("dynamic_tables_writer")) == (1, 1)
    assert (get("dynamic_table_rows", "ids"), get("dynamic_table_state", "ids", state="fresh")) == (6, 1)
    assert (get("dynamic_table_lag_seconds", "ids"), get("dynamic_table_target_lag_seconds", "ids")) == (
        0,
        3600,
    )
    assert [get("dynamic_refreshes_total", "ids", kind=it) for it in ("full", "incremental")] == [1, 1]
    assert get("dynamic_rows_changed_total", "ids") == 3 + 4 + 1 <= get("dynamic_rows_read_total", "ids")

    def index_is_measured():
        on_disk = sum(file.stat().st_size for file in wd.cache.rglob("*.idx"))
        return service.metrics().get("index_bytes") == pytest.approx(on_disk, rel=0.5)

    eventually("index_bytes is the size of the index", index_is_measured, timeout=30)

    documented = manual.rows(manual.section(ROOT / "docs/operating.md", "Metrics"))
    # These exist only during a copy, and `test_resumed_copies.py` checks them.
    documented = [row for row in documented if not row[0].startswith("`copy_")]
    assert {name.strip("`"): kind for name, kind, *_ in documented} == metrics.types
    for name, _, labels, _ in documented:
        listed = set(manual.code_spans(labels)) | ({"table", "target"} if "T" in labels else set())
        pattern = f"{name.strip('`')}(_count)?"
        found = {key for sample, has, _ in metrics.samples if re.fullmatch(pattern, sample) for key in has}
        assert found == listed | {"pipeline"}, name

    status, text = service.ask("/status")
    assert status == 200 and PASSWORD not in text
    assert json.loads(text).keys() == wd.status().keys()
    assert json.loads(text)["tables"] == wd.status()["tables"]


@pytest.mark.long
def test_waiting_changes_are_lag_and_an_idle_source_is_not(db, wd):
    create(db, "t")
    wd.config |= {"batch": {"interval": "1h"}, "health": {"timeout": f"{HEALTH_TIMEOUT}s"}}
    service = Endpoints.start(wd)
    service.wait_for("/readyz", 200)
    wd.sync()

    committed = clock(db)
    db.sql("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(4, 1000) g")
    eventually("the change counts as lag", lambda: service.metrics().get("lag_seconds") >= 1)
    waiting = service.metrics()
    assert waiting.get("lag_seconds") <= clock(db) - committed + 1
    assert waiting.get("table_watermark_seconds", "t") <= committed + 1
    eventually("its bytes do too", lambda: service.metrics().get("lag_bytes") > 32_000)
    assert waiting.get("wal_room_bytes") is None

    wd.sync()
    service.wait_for_metric(0, "lag_seconds")
    idle_until = clock(db) + HEALTH_TIMEOUT + 1

    def watermark_follows_the_clock():
        time.sleep(0.2)
        metrics = service.metrics()
        assert (metrics.get("lag_seconds"), service.ask("/healthz")[0]) == (0, 200)
        return metrics.get("table_watermark_seconds", "t") > idle_until

    eventually("the watermark moves on", watermark_follows_the_clock)


def test_slow_copy_is_healthy_and_spools(db, wd):
    create_bulky(db, "t", 2)
    wd.config |= {"copy": {"max_rate": "20KiB/s"}, "health": {"timeout": f"{HEALTH_TIMEOUT}s"}}
    service = Endpoints.start(wd)
    wait_for_copy(db)
    db.sql("UPDATE t SET v = v")
    service.wait_for_metric(1, "table_state", "t", state="copying")
    eventually("the spool grows", lambda: service.metrics().get("spool_bytes"))
    time.sleep(HEALTH_TIMEOUT + 1)
    assert (service.ask("/healthz")[0], service.ask("/readyz")) == (200, (200, "writer"))


def test_stalled_table_shows_and_a_stuck_loop_is_unhealthy(db, wd, proxy):
    create(db, "t", "other")
    wd.config["health"] = {"timeout": f"{HEALTH_TIMEOUT}s"}
    service = Endpoints.start(wd)
    service.wait_for("/readyz", 200)
    wd.sync()

    fault = proxy.on(commits("t"), refuse)
    db.sql(churn("t"))
    service.wait_for_metric(1, "table_stalled", "t")
    eventually("the stream is replayed", lambda: service.metrics().get("replays_total"))
    assert service.metrics().get("table_stalled", "other") == 0
    fault.lift()
    service.wait_for_metric(0, "table_stalled", "t")
    wd.sync()
    assert service.metrics().get("rows_total", "t", operation="delete") == 1

    release = threading.Event()
    proxy.on(checkpoints, hold(release))
    try:
        db.sql(churn("t"))
        service.wait_for("/healthz", 503)
        assert service.metrics().get("healthy") == 0
    finally:
        release.set()
    service.wait_for("/healthz", 200)
    wd.assert_equal("t")


def test_scrapes_read_each_record_once_and_a_slow_store_hides_none(db, wd, proxy):
    tables = [f"t{n}" for n in range(8)]
    create(db, *tables)
    wd.once()
    wd.run("verify")

    def reads_a_result(request):
        return request.method == "GET" and "/verifications/" in request.path

    slow = proxy.on(reads_a_result, delay(1))
    service = Endpoints.start(wd)
    for table in tables:
        service.wait_for_metric(1, "verify_equal", table)
    slow.lift()

    first, reads = service.metrics().get("verify_timestamp_seconds", "t0"), proxy.count(reads_a_result)
    wd.run("verify", "t0")
    eventually(
        "the new result shows", lambda: service.metrics().get("verify_timestamp_seconds", "t0") > first
    )
    assert proxy.count(reads_a_result) == reads + 1


@pytest.mark.long
def test_lost_source_is_not_ready_and_then_unhealthy(db, wd):
    create(db, "t")
    with TcpProxy(db.cluster.port) as network:
        wd.config["source"]["url"] = db.url(port=network.port)
        wd.config["health"] = {"timeout": f"{HEALTH_TIMEOUT}s"}
        service = Endpoints.start(wd)
        service.wait_for("/readyz", 200)
        wd.sync()

        network.refusing = True
        network.drop()
        service.wait_for("/readyz", 503)
        service.wait_for("/healthz", 503)
        assert service.metrics().get("source_up") == 0 < service.metrics().get("retries_total")
        status, text = service.ask("/status")
        assert (status, json.loads(text)["tables"][0]["name"]) == (200, "public.t")

        network.refusing = False
        assert service.wait_for("/readyz", 200) == "writer"
        service.wait_for("/healthz", 200)
        service.wait_for_metric(1, "source_up")


def test_standby_is_ready_and_healthy_and_reports_no_tables(db, wd):
    create(db, "t")
    wd.config["health"] = {"timeout": f"{HEALTH_TIMEOUT}s"}
    writer = Endpoints.start(wd)
    assert writer.wait_for("/readyz", 200) == "writer"
    wd.sync()
    standby = Endpoints.start(wd)
    assert standby.wait_for("/readyz", 200) == "standby"
    time.sleep(HEALTH_TIMEOUT + 1)
    assert standby.ask("/healthz")[0] == 200
    metrics = standby.metrics()
    assert (metrics.get("writer"), metrics.get("healthy")) == (0, 1)
    assert not [name for name, labels, _ in metrics.samples if "table" in labels or name.startswith("lag_")]

    writer.process.kill()
    eventually("it takes over", lambda: standby.ask("/readyz") == (200, "writer"))
    standby.wait_for_metric(3, "table_rows", "t")


def reply_to(connection):
    """All that the server sends before it closes the connection."""
    received = b""
    with suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return received


@pytest.mark.long
def test_server_only_reads_and_limits_slow_large_and_many_requests(db, wd):
    create(db, "t")
    wd.config["http"] = {"listen": 0}
    service = Endpoints.start(wd)
    service.wait_for("/readyz", 200)
    assert service.host == "127.0.0.1"
    assert service.ask("/metrics", "HEAD") == (200, "")
    assert {service.ask("/metrics", method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
    assert {service.ask(path)[0] for path in ("/", "/metrics/more", "/waldelta.toml")} == {404}

    with ExitStack() as stack:

        def send(text):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", service.port), 30))
            with suppress(ConnectionError):
                connection.sendall(text)
            return connection

        head = b"GET /healthz HTTP/1.1\r\nHost: here\r\nConnection: close\r\nX-Long: %b\r\n\r\n"
        assert reply_to(send(head % (b"x" * 8_000))).startswith(b"HTTP/1.1 200")
        assert not reply_to(send(head % (b"x" * 17_000))).startswith(b"HTTP/1.1 200")
        assert not reply_to(send(b"\x16\x03\x01 no HTTP\r\n\r\n")).startswith(b"HTTP/1.1 200")

        unfinished = [send(b"GET /healthz HTTP/1.1\r\nHo" * (n % 2)) for n in range(64)]
        one_too_many = reply_to(send(head % b"x"))
        some_were_closed = select.select(unfinished, [], [], 0.5)[0]
        assert some_were_closed or not one_too_many.startswith(b"HTTP/1.1 200")
        db.sql(churn("t"))
        wd.assert_equal("t")
        assert not any(reply_to(connection).startswith(b"HTTP/1.1 200") for connection in unfinished)
    assert service.ask("/healthz")[0] == 200


def test_only_run_listens_and_a_taken_port_is_named(db, wd):
    with Listener() as other:
        wd.config["http"] = {"listen": f":{other.port}"}
        done = wd.run("run", code=None)
        assert done.returncode in (1, 2) and f"127.0.0.1:{other.port}" in done.stderr, done
        wd.run("status")
    del wd.config["http"]
    assert "listening" not in wd.start().log()
