"""Options that meet each other, or an unusual source."""

import json
from datetime import UTC, datetime

from harness.change_feed import assert_replay_gives_source
from harness.scenarios import column
from harness.system import eventually
from harness.targets import assert_targets_equal, configure, set_mask_key

FULL_ROOT = """CREATE TABLE t (id int PRIMARY KEY, tenant int, v text) PARTITION BY RANGE (id);
               CREATE TABLE t1 PARTITION OF t DEFAULT;
               ALTER TABLE t REPLICA IDENTITY FULL;
               CREATE PUBLICATION theirs FOR TABLE t WITH (publish_via_partition_root);
               INSERT INTO t SELECT g, 1, 'v' || g FROM generate_series(1, 3) g"""


def test_a_filter_does_not_trust_identity_full_on_a_root_alone(db, wd):
    db.sql(FULL_ROOT)
    wd.config["source"]["publication"] = "theirs"
    configure(wd, "t", filter="tenant = 1")
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1; UPDATE t SET id = 20 WHERE id = 2")
    wd.once()
    assert column(wd, "t") == [3, 20]


def test_the_feed_does_not_trust_identity_full_on_a_root_alone(db, wd):
    db.sql(FULL_ROOT)
    wd.config["source"]["publication"] = "theirs"
    configure(wd, "t", change_feed=True)
    wd.once()
    db.sql("DELETE FROM t WHERE id = 1")
    wd.once()
    assert_replay_gives_source(wd, "t")


def test_a_filter_on_a_real_agrees_with_postgres(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, r real); INSERT INTO t VALUES (1, 0.1), (2, 0.2), (3, 0.5)")
    configure(wd, "t", "listed", filter="r IN (0.1, 0.2)")
    configure(wd, "t", "quoted", filter="r = '0.1'")
    assert_targets_equal(wd)


def test_a_consumer_can_follow_a_new_mask_key(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    set_mask_key(wd, "the first key for the tests")
    configure(wd, "t", mask={"id": "hash"}, change_feed=True)
    held = set()
    for key in ("the first key for the tests", "the second key for the tests"):
        set_mask_key(wd, key)
        wd.once()
        for row in map(json.loads, wd.run("changes", "public.t", "--consumer", "c").stdout.splitlines()):
            (held.add if row["_change_type"] in ("insert", "update_postimage") else held.discard)(row["id"])
    assert held == set(column(wd, "t"))


def test_a_purge_leaves_no_text_of_a_partition_column_that_is_masked_now(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, c text, v text); INSERT INTO t VALUES (1, 'topsecret', 'v')")
    set_mask_key(wd, "a mask key for the tests")
    entry = configure(wd, "t", partition_by=["c"])
    wd.once()
    entry["mask"] = {"c": "hash"}
    wd.once()
    wd.run("maintain", "--purge")
    assert not [str(f) for f in wd.lake.rglob("*") if f.is_file() and b"topsecret" in f.read_bytes()]


def test_a_range_keeps_the_rows_of_kept_partitions(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
              CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (10);
              CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (10) TO (20);
              INSERT INTO t VALUES (1, 5), (11, 5)""")
    configure(wd, "t", on_partition_drop="keep")
    wd.once()
    db.sql("DROP TABLE t1")
    wd.once()
    assert column(wd, "t") == [1, 11]
    wd.run("resync", "public.t", "--range", "n=1..9", code=None)
    wd.once()
    assert column(wd, "t") == [1, 11]


def test_a_cut_at_a_time_has_nothing_of_a_later_rewrite(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)")
    wd.start()
    before = json.loads(wd.run("cut", "--json").stdout)["tables"]
    moment = datetime.now(UTC).isoformat()

    def cut_at(at):
        return json.loads(wd.run("cut", "--json", "--at", at).stdout)["tables"]

    db.sql("ALTER TABLE t ALTER n TYPE bigint USING n * 100")
    eventually("the rebuild is in a cut", lambda: cut_at(datetime.now(UTC).isoformat()) != before, 20)
    assert cut_at(moment) == before
