"""A copy that is interrupted goes on from where it was, whatever has happened to its rows meanwhile."""

import re
import shutil
import subprocess

import pytest

from harness import modes, oracle
from harness.faults import restart_on_a_new_timeline
from harness.operating import Endpoints
from harness.postgres import PASSWORD
from harness.privacy import KEY, SECRET, assert_hidden
from harness.reads import Reads
from harness.scenarios import (
    BIG,
    create,
    create_bulky,
    follows_attachments,
    has_recorded_pages,
    in_state,
    records_of_copies,
    wait_for_copy,
)
from harness.system import eventually
from harness.targets import assert_feeds_give_tables, assert_targets_equal, configure, set_mask_key

ROWS = 8 * 1024


def begin_copy(db, wd, **options):
    """Returns once the lake has a record of the first pages of `t`."""
    db.sql(f"ALTER TABLE t ADD big text; UPDATE t SET big = {BIG} WHERE id % 1000 = 7")
    configure(wd, "t", **options)
    wd.config["copy"] = {"max_rate": "1MiB/s", "workers": 1}
    process = wd.start()
    eventually("some pages are recorded", lambda: has_recorded_pages(wd))
    del wd.config["copy"]
    return process


def stir(db):
    """Changes rows on both sides of the copy's place, and moves some across it, with their TOAST values."""
    db.sql("""UPDATE t SET id = -id WHERE id % 1000 = 7; UPDATE t SET v = 'short' WHERE id % 97 = 1;
               DELETE FROM t WHERE id % 89 = 2""")
    db.sql("VACUUM t")
    db.sql(f"""UPDATE t SET v = reverse(v) WHERE id > {ROWS} - 40;
               INSERT INTO t (id) SELECT max(id) + 1 FROM t""")


def resumed_rows(log):
    return [int(rows) for rows in re.findall(r"resuming a copy.*rows=(\d+)", log)]


@pytest.mark.parametrize(
    "options",
    [{}, {"change_feed": True, "cluster_by": ["id"]}, {"mode": "history"}, {"mode": "changelog"}],
    ids=str,
)
@pytest.mark.long
def test_a_killed_copy_resumes_without_its_cache(db, wd, options):
    create_bulky(db, "t", 8)
    reads = Reads(wd)
    process = begin_copy(db, wd, **options)
    stir(db)
    process.kill()
    shutil.rmtree(wd.cache, ignore_errors=True)
    stir(db)
    reads.so_far()
    db.sql("SELECT pg_stat_reset()")
    [done] = resumed_rows(wd.once())
    assert done > 1000 and reads.so_far()["t"] < ROWS - done + 600
    assert_targets_equal(wd)
    stir(db)
    assert_targets_equal(wd)
    assert wd.copies("t") == 1 and not records_of_copies(wd)
    if options.get("change_feed"):
        assert_feeds_give_tables(wd)


@pytest.mark.parametrize("fault", ["connections cut", "lock wanted", "new timeline"])
@pytest.mark.long
def test_a_running_service_resumes_its_copy(new_cluster, new_waldelta, fault):
    db = new_cluster().create_database("shop")
    wd = new_waldelta(db)
    create_bulky(db, "t", 8)
    process = begin_copy(db, wd)
    stir(db)
    if fault == "connections cut":
        db.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name ~ 'waldelta'")
    elif fault == "lock wanted":
        db.sql("SET LOCAL lock_timeout = '30s'; CREATE INDEX ON t (id, big) WHERE id = 0; LOCK t")
    else:
        restart_on_a_new_timeline(db)
    stir(db)
    process.wait_for_log("resuming a copy")
    stir(db)
    assert_targets_equal(wd)
    assert resumed_rows(process.log())[0] > 1000


@pytest.mark.parametrize(
    "change",
    [
        "VACUUM FULL t",
        "TRUNCATE t; INSERT INTO t VALUES (1)",
        "ALTER TABLE t ADD w int DEFAULT 7",
        "ALTER TABLE t DROP big",
    ],
)
@pytest.mark.long
def test_what_was_read_before_a_rewrite_or_a_migration_is_not_trusted(db, wd, change):
    create_bulky(db, "t", 8)
    begin_copy(db, wd).kill()
    stir(db)
    db.sql(change)
    assert_targets_equal(wd)


@pytest.mark.parametrize("damage", ["record cut", "record altered", "keys lost", "file lost", "file cut"])
@pytest.mark.long
def test_a_damaged_record_costs_a_fresh_copy_and_never_a_wrong_row(db, wd, damage):
    create_bulky(db, "t", 8)
    process = begin_copy(db, wd)
    stir(db)
    [record] = records_of_copies(wd)
    eventually("the touched keys are recorded", lambda: '"segments":[{' in record.read_text())
    process.kill()
    first = min(wd.lake.glob("public/t/*.parquet"), key=lambda file: file.stat().st_mtime)
    match damage:
        case "record cut":
            record.write_bytes(record.read_bytes()[:200])
        case "record altered":
            record.write_text(record.read_text().replace('"start":0', '"start":1'))
        case "keys lost":
            next(record.parent.glob("*-*.json")).unlink()
        case "file lost":
            first.unlink()
        case _:
            first.write_bytes(first.read_bytes()[:-9])
    assert_targets_equal(wd)


def test_a_table_without_a_key_resumes_at_the_partitions_that_did_not_change(db, wd):
    db.sql("CREATE TABLE t (id int, v text) PARTITION BY RANGE (id)")
    for n in range(16):
        db.sql(f"""CREATE TABLE t{n} PARTITION OF t FOR VALUES FROM ({n * 512}) TO ({n * 512 + 512});
                   ALTER TABLE t{n} REPLICA IDENTITY FULL""")
    db.sql(f"INSERT INTO t SELECT g, repeat(md5(g::text), 32) FROM generate_series(0, {ROWS - 1}) g")
    reads = Reads(wd)
    begin_copy(db, wd).kill()
    db.sql("UPDATE t SET v = 'late' WHERE id = 8000")
    reads.so_far()
    db.sql("SELECT pg_stat_reset()")
    assert_targets_equal(wd)
    assert "t0" not in reads.so_far()


def test_a_small_table_is_copied_beside_a_huge_one_whose_progress_shows(db, wd):
    create_bulky(db, "t", 16)
    wd.config["copy"] = {"max_rate": "512KiB/s"}
    service = Endpoints.start(wd)
    wait_for_copy(db)
    create(db, "small")
    eventually("the small table streams", lambda: in_state(wd, "streaming") == {"small"})
    eventually("the time left is known", lambda: wd.table("t").get("progress", {}).get("seconds_left"))
    progress = wd.table("t")["progress"]
    assert 0 < progress["rows"] < progress["expected_rows"]
    assert re.search(
        r"The copy of public/t has read \d+ of about \d+ rows, and needs", wd.run("status").stdout
    )
    metrics = service.metrics()
    assert 0 < metrics.get("copy_rows", "t") < metrics.get("copy_expected_rows", "t")
    assert metrics.get("copy_remaining_seconds", "t") > 0


def create_partitioned(db, key="id int PRIMARY KEY"):
    db.sql(f"""CREATE TABLE t ({key}, v text) PARTITION BY RANGE (id);
               CREATE TABLE old PARTITION OF t FOR VALUES FROM (MINVALUE) TO (10000);
               INSERT INTO t SELECT g, repeat(md5(g::text), 32) FROM generate_series(1, {ROWS}) g""")


def test_rows_that_move_through_new_partitions_during_a_copy_arrive_once(db, wd):
    create_partitioned(db)
    begin_copy(db, wd).kill()
    db.sql("""CREATE TABLE rest PARTITION OF t DEFAULT;
              CREATE TABLE born PARTITION OF t FOR VALUES FROM (20000) TO (30000)""")
    db.sql("INSERT INTO t SELECT generate_series(19990, 20010); UPDATE t SET id = id + 25000 WHERE id < 9")
    db.sql("""CREATE TABLE split (LIKE t); INSERT INTO split TABLE rest; DELETE FROM rest;
              ALTER TABLE t ATTACH PARTITION split FOR VALUES FROM (10000) TO (20000)""")
    assert resumed_rows(wd.once())
    assert_targets_equal(wd)


@pytest.mark.long
def test_a_partition_whose_drop_is_undone_by_a_failover_is_copied(new_cluster, new_waldelta):
    cluster = new_cluster()
    wd = new_waldelta(db := cluster.create_database("shop"))
    create_partitioned(db)
    db.sql("CREATE TABLE spared PARTITION OF t DEFAULT; INSERT INTO t VALUES (10000)")
    mention = f'"oid":{db.value("SELECT %s::regclass::oid::int8", ["spared"])},'
    wd.config["batch"] = {"interval": "1h"}
    begin_copy(db, wd).kill()
    db.close()
    cluster.stop()
    subprocess.run(["cp", "-a", cluster.data, cluster.home / "standby"], check=True)
    cluster.start()
    db.sql("DROP TABLE spared")
    wd.config["copy"] = {"max_rate": "1MiB/s"}
    process, [record] = wd.start(), records_of_copies(wd)
    eventually("the copy has seen the drop", lambda: mention not in record.read_text())
    process.kill()
    db.close()
    cluster.stop()
    shutil.rmtree(cluster.data)
    (cluster.home / "standby").rename(cluster.data)
    (cluster.data / "standby.signal").touch()
    cluster.start()
    assert db.value("SELECT pg_promote()")
    wd.config |= {"copy": {}, "batch": {}}
    assert_targets_equal(wd)


def test_a_key_is_read_again_though_its_domain_no_longer_allows_it(db, wd):
    db.sql("CREATE DOMAIN number int")
    create_partitioned(db, "id number PRIMARY KEY")
    db.sql("ALTER DOMAIN number ADD CHECK (VALUE > 1) NOT VALID")
    begin_copy(db, wd).kill()
    db.sql("DELETE FROM t WHERE id = 1")
    assert resumed_rows(wd.once())
    assert_targets_equal(wd)


def resume_after(db, wd, *transactions):
    """Runs these beside a copy of `t` that is then killed. Returns a count of what is read afterwards."""
    reads, wd.config["copy"] = Reads(wd), {"max_rate": "1MiB/s", "workers": 1}
    process = wd.start()
    eventually("some pages are recorded", lambda: has_recorded_pages(wd))
    for transaction in transactions:
        db.sql(transaction)
    [record] = records_of_copies(wd)
    eventually("the touched keys are recorded", lambda: '"segments":[{' in record.read_text())
    process.kill()
    del wd.config["copy"]
    reads.so_far()
    db.sql("SELECT pg_stat_reset()")
    return reads


def assert_resumed(wd, reads):
    [done] = resumed_rows(wd.once())
    assert done > 1000 and reads.so_far().total() < ROWS - done + 600


@pytest.mark.parametrize(
    ("key", "options"),
    [("text", {"mask": {"id": "hash"}}), ("text", {"filter": "v <> 'out'"}), ("extensions.citext", {})],
    ids=["masked", "filtered", "citext"],
)
@pytest.mark.long
def test_a_key_of_any_kind_lets_a_copy_resume_and_stays_as_hidden_as_it_was(db, wd, key, options):
    db.sql(f"""CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
               CREATE TABLE t (id {key} PRIMARY KEY, v text);
               INSERT INTO t SELECT 'k' || g, repeat(md5(g::text), 32) FROM generate_series(1, {ROWS}) g""")
    set_mask_key(wd, KEY)
    configure(wd, "t", **options)
    hidden = f"UPDATE t SET id = '{SECRET}', v = 'out' WHERE id = 'k3'"
    changes = "UPDATE t SET id = 'K1' WHERE id = 'k1'; UPDATE t SET v = 'new' WHERE id IN ('k2', 'k8000')"
    reads = resume_after(db, wd, hidden, changes, "DELETE FROM t WHERE id = 'k4'")
    assert_hidden(wd)
    assert_resumed(wd, reads)
    assert_targets_equal(wd)


@pytest.mark.long
def test_a_filtered_key_is_not_written_down_without_a_secret(db, wd):
    db.sql(f"""CREATE TABLE t (id text PRIMARY KEY, v text);
               INSERT INTO t SELECT g, repeat(md5(g::text), 32) FROM generate_series(1, {ROWS}) g""")
    configure(wd, "t", filter="v <> 'out'")
    wd.config["copy"] = {"max_rate": "512KiB/s", "workers": 1}
    process = wd.start()
    eventually("some pages are recorded", lambda: has_recorded_pages(wd))
    db.sql(f"UPDATE t SET id = '{SECRET}', v = 'out' WHERE id = '3'")
    [record] = records_of_copies(wd)
    eventually("the change is recorded", lambda: '"touched":{"' in record.read_text())
    process.kill()
    del wd.config["copy"]
    assert_hidden(wd)
    assert_targets_equal(wd)


MOVES = [
    f"UPDATE t SET id = -id WHERE id IN (7, {ROWS}); DELETE FROM t WHERE id % 89 = 2",
    "VACUUM t",
    f"UPDATE t SET v = reverse(v) WHERE id > {ROWS} - 40; UPDATE t SET id = 20000 WHERE id = 8",
]


@pytest.mark.long
def test_a_table_that_is_published_through_its_root_resumes(db, wd):
    create_partitioned(db)
    db.sql("""CREATE TABLE rest PARTITION OF t DEFAULT;
              CREATE PUBLICATION theirs FOR TABLE t WITH (publish_via_partition_root)""")
    wd.config["source"]["publication"] = "theirs"
    configure(wd, "t")
    assert_resumed(wd, resume_after(db, wd, *MOVES))
    assert_targets_equal(wd)


def test_a_role_with_only_some_columns_resumes_if_it_may_read_ctid(db, wd):
    create_bulky(db, "t", 8)
    role = f"narrow_{db.name}"
    db.sql(f"""CREATE ROLE {role} LOGIN REPLICATION PASSWORD '{PASSWORD}';
               GRANT SELECT (id, v, ctid) ON t TO {role}; CREATE PUBLICATION theirs FOR TABLE t""")
    wd.config["source"] |= {"url": db.url(role), "publication": "theirs"}
    wd.config["copy"] = {"max_rate": "1MiB/s", "workers": 1}
    process = wd.start()
    eventually("some pages are recorded", lambda: has_recorded_pages(wd))
    process.kill()
    del wd.config["copy"]
    db.sql(MOVES[0])
    assert resumed_rows(wd.once())[0] > 1000
    wd.assert_equal("t")


def publications_of_t(db):
    return {
        name for (name,) in db.sql("SELECT pubname::text FROM pg_publication_tables WHERE tablename = 't'")
    }


@pytest.mark.long
def test_an_append_table_has_its_updates_published_only_while_it_is_copied(db, wd):
    create_bulky(db, "t", 8)
    db.sql("ANALYZE t")
    configure(wd, "t", mode="append")
    assert_resumed(wd, resume_after(db, wd, *MOVES, "INSERT INTO t VALUES (0)"))
    wanted = oracle.source_rows(db, ("public", "t"))
    stored = modes.Stored(wd.location("t"), {"mode": "append"}, "deltalake")
    oracle.assert_same("t", stored.implied(wanted[0], ["id"]), wanted)
    assert publications_of_t(db) == {"waldelta_inserts"}


def test_an_append_table_that_loses_its_identity_during_its_copy_can_be_updated(db, wd):
    create_bulky(db, "t", 8)
    db.sql("ANALYZE t")
    configure(wd, "t", mode="append")
    wd.config["copy"] = {"max_rate": "512KiB/s", "workers": 1}
    process = wd.start()
    eventually("some pages are recorded", lambda: has_recorded_pages(wd))
    assert len(publications_of_t(db)) == 2
    db.sql("ALTER TABLE t REPLICA IDENTITY NOTHING")
    eventually("only its inserts are published", lambda: len(publications_of_t(db)) == 1)
    process.kill()
    del wd.config["copy"]
    for transaction in [*MOVES, "INSERT INTO t VALUES (0)"]:
        db.sql(transaction)
    wd.once()
    wanted = oracle.source_rows(db, ("public", "t"))
    stored = modes.Stored(wd.location("t"), {"mode": "append"}, "deltalake")
    oracle.assert_same("t", stored.implied(wanted[0], ["id"]), wanted)


@pytest.mark.parametrize("options", [{}, {"mode": "history"}, {"mode": "changelog"}], ids=str)
@pytest.mark.long
def test_the_copy_of_a_part_resumes(db, wd, options):
    create_partitioned(db)
    db.sql("""CREATE SCHEMA aside; ALTER TABLE t DETACH PARTITION old; ALTER TABLE old SET SCHEMA aside;
              CREATE TABLE rest PARTITION OF t FOR VALUES FROM (10000) TO (30000);
              INSERT INTO t VALUES (10000)""")
    configure(wd, "t", **options)
    wd.once()
    db.sql("ALTER TABLE t ATTACH PARTITION aside.old FOR VALUES FROM (MINVALUE) TO (10000)")
    reads = resume_after(db, wd, *MOVES)
    killed_at = db.value("SELECT pg_current_wal_lsn()::text")
    if follows_attachments(db):
        assert_resumed(wd, reads)
    assert_targets_equal(wd)
    if options:
        [gap] = wd.table("t")["gaps"]
        assert db.value("SELECT %s::pg_lsn > %s::pg_lsn", [gap["until"], killed_at])
    assert wd.copies("t") == (1 if follows_attachments(db) else 2) and not records_of_copies(wd)


@pytest.mark.long
def test_the_copy_of_a_new_tenant_resumes_after_its_connection_is_cut(db, wd):
    db.sql("CREATE SCHEMA a; CREATE TABLE a.t (id int PRIMARY KEY, v text); INSERT INTO a.t VALUES (1)")
    wd.config["tables"] = [{"name": "*.t", "merge": True, "target": "public/t"}]
    wd.config["copy"] = {"max_rate": "1MiB/s", "workers": 1}
    process = wd.start()
    wd.sync()
    create_bulky(db, "t", 8)
    eventually("some pages are recorded", lambda: has_recorded_pages(wd))
    db.sql(f"UPDATE a.t SET v = 'meanwhile'; {MOVES[0]}")
    db.sql("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
              WHERE datname = current_database() AND query ~ '^COPY'""")
    process.wait_for_log("resuming a copy")
    wd.run("verify")
    assert wd.copies("t") == 1


@pytest.mark.long
def test_a_long_copy_takes_a_new_snapshot_unless_that_would_cost_append_a_row(
    db, wd, new_cluster, new_waldelta
):
    outbox = new_waldelta(new_cluster().create_database("outbox"))
    create_bulky(outbox.db, "t", 4)
    outbox.db.sql("ANALYZE t")
    configure(outbox, "t", mode="append")
    outbox.config |= {"copy": {"max_rate": "32KiB/s", "workers": 1}}
    outbox.start()
    wait_for_copy(outbox.db)
    outbox.db.sql("INSERT INTO t VALUES (-1); DELETE FROM t WHERE id IN (-1, 1)")

    create_bulky(db, "t", 4)
    db.sql(f"ALTER TABLE t ADD big text; UPDATE t SET big = {BIG} WHERE id % 2000 = 7")
    configure(wd, "t")
    wd.config["copy"] = {"max_rate": "32KiB/s", "workers": 1}
    process = wd.start()
    wait_for_copy(db)
    oldest = """SELECT min(backend_xmin::text::int8) FROM pg_stat_activity
                WHERE datname = current_database() AND application_name ~ 'waldelta'"""
    first = db.value(oldest)
    db.sql("UPDATE t SET id = -id WHERE id IN (7, 4007); DELETE FROM t WHERE id IN (8, 4008)")
    process.wait_for_log("resuming a copy", timeout=200)
    assert (db.value(oldest) or first + 1) > first
    assert_targets_equal(wd)
    assert "retrying" not in process.log()

    outbox.sync()
    assert oracle.lake_rows(outbox.location("t"))[1].total() == 4 * 1024 + 1
