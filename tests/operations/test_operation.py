"""Running unattended: the server's settings, the network, memory, the disk and the cache."""

import random
import re
import shutil
import time
from pathlib import Path

import polars
import pytest

from harness.faults import (
    assert_equal_without_rebuild,
    change,
    count,
    create_tables,
    limit_files,
    set_wal_sender_timeout,
    slot_position,
    spawn_for_full_disk,
    versions,
    wait_for_feedback,
    wal_end,
    write_elsewhere,
)
from harness.operating import pooler
from harness.proxies import TcpProxy, commits, delay
from harness.system import eventually

pytest_plugins = ["harness.store_fixtures"]

MIB = 1 << 20


@pytest.mark.parametrize("names", ["*", "ANY 1 (other, waldelta)"], ids=["star", "by_name"])
def test_service_refuses_to_become_a_synchronous_standby(new_cluster, new_waldelta, names):
    cluster = new_cluster({"synchronous_standby_names": names, "synchronous_commit": "local"})
    db = cluster.create_database("shop")
    create_tables(db)

    assert "synchronous_standby_names" in new_waldelta(db).once(code=3)
    assert db.value("SELECT count(*) FROM pg_replication_slots") == 0


def test_synchronous_standby_of_another_name_is_no_obstacle(new_cluster, new_waldelta):
    cluster = new_cluster({"synchronous_standby_names": "waldelta_2", "synchronous_commit": "local"})
    db = cluster.create_database("shop")
    create_tables(db)

    new_waldelta(db).assert_equal("t", "bag")


def test_idle_tables_hold_back_neither_the_slot_nor_a_shutdown(new_cluster, new_waldelta):
    cluster = new_cluster()
    db = cluster.create_database("shop")
    create_tables(db)
    wd = new_waldelta(db)
    service = wd.start()
    wd.sync()
    old = versions(wd)

    write_elsewhere(db)
    written = wal_end(db)
    write_elsewhere(db)
    eventually("the slot advances", lambda: slot_position(db) >= written)
    write_elsewhere(db)
    db.close()
    cluster.stop("fast")
    cluster.start()

    assert versions(wd) == old
    change(db)
    assert_equal_without_rebuild(wd)
    assert service.running


@pytest.mark.long
def test_store_slower_than_wal_sender_timeout_causes_no_reconnect(db, wd, proxy):
    create_tables(db)
    set_wal_sender_timeout(db, "3s")
    wd.config["batch"]["memory"] = "1MiB"
    service = wd.start()
    wd.sync()

    slow = proxy.on(commits("t"), delay(10), times=1)
    change(db)
    slow.wait()
    for _ in range(20):
        db.sql("""INSERT INTO t SELECT (SELECT max(id) FROM t) + g, repeat('x', 10000)
                  FROM generate_series(1, 100) g""")

    assert_equal_without_rebuild(wd)
    assert service.log().count("streaming from") == 1


def peak_memory(process):
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


@pytest.mark.parametrize(
    ("transactions", "rows", "width"),
    [(1, 16_000, 16_000), (1, 26, 10_000_000), (160, 100, 16_000)],
    ids=["huge_transaction", "rows_of_10_mb", "long_backlog"],
)
@pytest.mark.long
def test_memory_stays_far_below_the_250_mb_that_pass_through(db, wd, transactions, rows, width):
    create_tables(db)
    db.sql("CREATE SEQUENCE ids START 1000")
    wd.config["batch"]["memory"] = "4MiB"
    service = wd.start()
    wd.sync()
    change(db)
    wd.sync()
    at_rest = peak_memory(service)
    service.stop()
    for _ in range(transactions):
        db.sql(f"""INSERT INTO t SELECT nextval('ids'), repeat(md5(random()::text), {width // 32})
                   FROM generate_series(1, {rows})""")

    service = wd.start()
    wd.sync()

    assert peak_memory(service) - at_rest < 160 * MIB
    digests = "SELECT id, md5(v) AS digest FROM t ORDER BY id"
    assert [tuple(row.values()) for row in wd.location("t").query(digests).to_pylist()] == db.sql(digests)


@pytest.mark.parametrize("fault", [TcpProxy.go_silent, TcpProxy.drop])
@pytest.mark.long
def test_connection_that_dies_is_replaced(db, wd, fault):
    create_tables(db)
    set_wal_sender_timeout(db, "2s")
    with TcpProxy(db.cluster.port) as network:
        wd.config["source"]["url"] = db.url(port=network.port)
        service = wd.start()
        wd.sync()

        fault(network)
        change(db)

        eventually("it reconnects", lambda: service.log().count("streaming from") > 1)
        assert_equal_without_rebuild(wd)


def test_connection_that_drops_inside_a_transaction_applies_it_once(db, wd):
    create_tables(db)
    wd.config["batch"]["memory"] = "1MiB"
    with TcpProxy(db.cluster.port) as network:
        wd.config["source"]["url"] = db.url(port=network.port)
        wd.start()
        wd.sync()

        network.delay, start = 0.02, network.relayed
        db.sql("INSERT INTO bag SELECT g, repeat(md5(g::text), 30) FROM generate_series(1, 8000) g")
        eventually("a part has arrived", lambda: network.relayed - start > 3 * MIB)
        network.drop()
        network.delay = 0

        assert_equal_without_rebuild(wd)


def test_transaction_pooler_is_refused_with_a_request_for_a_direct_connection(db, wd):
    create_tables(db)
    with pooler(db) as port:
        wd.config["source"]["url"] = db.url(port=port)
        assert "direct" in wd.once(code=2)


def rows_read(db):
    """All rows that sessions of the database have read, once its statistics have settled."""
    db.close()
    with db.cluster.database().connect() as admin:
        query = "SELECT numbackends, tup_returned + tup_fetched FROM pg_stat_database WHERE datname = %s"
        first_seen = {}

        def settled():
            backends, rows = admin.execute(query, [db.name]).fetchone()
            since = first_seen.setdefault((backends, rows), time.monotonic())
            return backends == 0 and time.monotonic() - since > 0.7 and rows

        return eventually("the statistics settle", settled)


@pytest.mark.long
def test_a_few_tables_out_of_thousands_cost_what_those_few_cost(new_cluster, new_waldelta):
    db = new_cluster({"autovacuum": "off"}).create_database("shop")
    create_tables(db)
    wd = new_waldelta(db)
    wd.config["tables"] = [{"name": "public.t"}, {"name": "public.bag"}]

    def cost_of_a_run():
        db.sql("ANALYZE")
        for _ in range(2):
            db.sql("CHECKPOINT")
            wd.once()
        start = rows_read(db)
        wd.once()
        return rows_read(db) - start

    alone = cost_of_a_run()
    for first in range(0, 3000, 500):
        db.sql(";".join(f"CREATE TABLE other_{n} (id int PRIMARY KEY)" for n in range(first, first + 500)))

    assert cost_of_a_run() - alone < 3000


@pytest.mark.parametrize("room", [0, 20_000], ids=["no_room", "room_for_part_of_a_file"])
@pytest.mark.long
def test_full_disk_holds_the_slot_until_there_is_room(db, wd, room):
    create_tables(db)
    set_wal_sender_timeout(db, "3s")
    service = spawn_for_full_disk(wd, "run")
    service.wait_for_log("streaming from")
    wd.sync()

    limit_files(service, room)
    db.sql("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(101, 10000) g")
    committed = wal_end(db)
    write_elsewhere(db)
    service.wait_for_log("retrying")
    service.wait_for_log("File too large")
    wait_for_feedback(db)

    assert slot_position(db) < committed
    assert count(wd, "t") == 100
    limit_files(service)
    change(db)
    assert_equal_without_rebuild(wd)


def test_full_cache_disk_loses_nothing(db, wd, minio):
    create_tables(db)
    minio.attach(wd)
    service = spawn_for_full_disk(wd, "run")
    service.wait_for_log("streaming from")
    wd.sync()

    limit_files(service, 1000)
    db.sql("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(101, 10000) g")
    eventually("it copes or says why", lambda: "File too large" in service.log() or count(wd, "t") > 100)
    limit_files(service)

    change(db)
    assert_equal_without_rebuild(wd)


def damage(cache, how):
    """Works in place, so that a process that has a file open or mapped meets the damage."""
    files = sorted(cache.rglob("*.idx"))
    assert files
    contents = [path.read_bytes() for path in files]
    if how == "deleted":
        shutil.rmtree(cache)
        return
    for path, own, neighbours in zip(files, contents, contents[1:] + contents[:1], strict=True):
        middle = len(own) // 2
        with path.open("r+b") as file:
            file.write(
                {
                    "truncated": own[:middle],
                    "garbage": random.Random(0).randbytes(len(own)),
                    "one_bit": own[:middle] + bytes([own[middle] ^ 1]) + own[middle + 1 :],
                    "swapped": neighbours,
                }[how]
            )
            file.truncate()


@pytest.mark.parametrize("running", [False, True], ids=["down", "running"])
@pytest.mark.parametrize("how", ["deleted", "truncated", "garbage", "one_bit", "swapped"])
@pytest.mark.long
def test_damaged_cache_heals_itself(db, wd, how, running):
    create_tables(db, rows=2000)
    service = wd.start()
    wd.sync()
    change(db)
    wd.sync()
    if not running:
        service.stop()

    damage(wd.cache, how)
    db.sql("UPDATE t SET v = v || '!'; UPDATE bag SET v = v || '!'")

    wd.assert_equal("t", "bag")
    assert service.running == running
    if not running:
        assert (wd.copies("t"), wd.copies("bag")) == (1, 1)


def test_cache_from_an_earlier_time_misleads_nobody(db, wd):
    create_tables(db)
    wd.once()
    change(db)
    wd.once()
    shutil.copytree(wd.cache, wd.home / "earlier")
    change(db)
    wd.once()
    wd.run("maintain")

    shutil.rmtree(wd.cache)
    (wd.home / "earlier").rename(wd.cache)
    change(db)

    assert_equal_without_rebuild(wd)


EDGES = {
    "timestamptz": (
        "TIMESTAMP",
        ["2024-01-01 00:00:00.000001Z", "2024-01-01 00:00:00.000999Z", "1969-12-31 23:59:59.999999Z"],
    ),
    "timestamp": (
        "TIMESTAMP",
        ["2024-01-01 00:00:00.000001", "2024-01-01 00:00:00.000999", "1969-12-31 23:59:59.999999"],
    ),
    "numeric(38,0)": ("DECIMAL(38,0)", ["9" * 37 + "8", "9" * 38, "-1" + "0" * 36 + "1"]),
    "numeric(38,20)": ("DECIMAL(38,20)", ["0", "0." + "0" * 19 + "1", "1." + "0" * 19 + "1"]),
    "float8": ("DOUBLE", ["1.5", "NaN", "-Infinity"]),
    "text": ("VARCHAR", ["a" * 300 + "b", "a" * 300 + "c", "\U0010ffff" * 100]),
}


@pytest.mark.long
def test_statistics_hide_no_row_from_a_filter(db, wd):
    columns = {f"c{n}": edge for n, edge in enumerate(EDGES.values())}
    definitions = ", ".join(f"c{n} {name}" for n, name in enumerate(EDGES))
    db.sql(f"CREATE TABLE edges (id serial PRIMARY KEY, {definitions})")
    for file in ([0, 1], [0], [1], [2]):
        for row in file:
            literals = ", ".join(f"'{values[row]}'" for _, values in columns.values())
            db.sql(f"INSERT INTO edges VALUES (DEFAULT, {literals})")
        wd.once()
    table = wd.location("edges")
    everything = table.scan().collect()

    for column, (cast, values) in columns.items():
        for operator in ("=", "<", ">", "<=", ">="):
            for value in values:
                expected = db.sql(f"SELECT id FROM edges WHERE {column} {operator} '{value}' ORDER BY id")
                condition = f"{column} {operator} CAST('{value}' AS {cast})"
                found = table.query(f"SELECT id FROM t WHERE {condition} ORDER BY id")
                assert [(n,) for n in found["id"].to_pylist()] == expected, condition
        for value in everything[column].unique():
            field, literal = polars.col(column), polars.lit(value, everything.schema[column])
            for test in (field == literal, field <= literal, field >= literal):
                assert table.scan().filter(test).collect().height == everything.filter(test).height, test
