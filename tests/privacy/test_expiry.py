"""Taking the past out of a table: `keep`, and `maintain --erase`."""

import time
from collections import Counter

import pytest

from harness.modes import entries, select
from harness.privacy import KEY, SECRET, assert_hidden
from harness.proxies import fail
from harness.scenarios import column, create
from harness.system import eventually
from harness.targets import (
    Timeline,
    assert_feeds_give_tables,
    assert_targets_equal,
    configure,
    configure_modes,
    set_mask_key,
)

pytest_plugins = ["harness.store_fixtures"]


@pytest.mark.long
def test_keep_expires_the_old_past_but_not_what_the_rows_at_the_cutoff_need(db, wd):
    create(db, "t", rows=4)
    db.sql(
        "CREATE TABLE bag AS SELECT t.* FROM t, generate_series(1, 2); ALTER TABLE bag REPLICA IDENTITY FULL"
    )
    for table in ("t", "bag"):
        configure_modes(wd, table, "history", "changelog", keep="6s", change_feed=True)
    wd.once()
    db.sql("UPDATE t SET v = 'at the cutoff' WHERE id IN (1, 2); DELETE FROM t WHERE id = 3")
    db.sql("DELETE FROM bag WHERE id = 3 OR ctid = (SELECT ctid FROM bag WHERE id = 1 LIMIT 1)")
    wd.start()
    wd.sync()
    timeline = Timeline(wd)
    time.sleep(6)

    timeline.commit(
        "UPDATE t SET v = 'recent' WHERE id = 1; DELETE FROM t WHERE id = 2; DELETE FROM bag WHERE id = 2"
    )
    wd.sync()
    wd.run("maintain")

    old = [(1, "at the cutoff"), (2, "at the cutoff"), (4, "v4")]
    assert select(wd, "t_history", "id, v") == Counter([*old, (1, "recent")])
    assert select(wd, "t_changelog", "id, v") == Counter([*old, (1, "recent"), (2, None)])
    assert column(wd, "bag_history") == [1, 2, 2, 4, 4]
    assert column(wd, "bag_changelog") == [1, 2, 2, 2, 2, 4, 4]
    timeline.check()
    db.sql("UPDATE t SET v = 'after' WHERE id = 4")
    assert_targets_equal(wd)
    wd.run("verify")
    assert_feeds_give_tables(wd)


@pytest.mark.long
def test_expiry_that_fails_is_tried_again_without_waiting_for_its_next_turn(db, wd, proxy):
    """The table's first expiry is due at once, and the next only after a day."""
    create(db, "t")
    entry = configure(wd, "t", mode="history", keep="400d")
    data = "/public/t/wd-"
    reads = proxy.on(
        lambda request: request.method == "GET" and data in request.path, fail(403, "AccessDenied")
    )
    service = wd.start()
    service.wait_for_log("retrying maintenance later")
    reads.lift()

    eventually("it reads the table again", lambda: proxy.count(reads.match) > len(reads.hits))

    assert wd.table(entry["name"])["state"] == "streaming"


def test_keep_works_by_itself_but_a_new_or_shorter_one_only_once_confirmed(db, wd):
    create(db, "t", rows=1)
    configure(wd, "t", "short", mode="history", keep="1s")
    changed = [
        configure(wd, "t", "added", mode="history"),
        configure(wd, "t", "shortened", mode="changelog", keep="9d"),
    ]
    wd.once()
    db.sql("UPDATE t SET v = 'new'")
    for entry in changed:
        entry["keep"] = "1s"

    service = wd.start()
    service.wait_for_log("--discard-history")
    eventually("the old version expires", lambda: column(wd, "short", "v") == ["new"])
    wd.run("maintain")
    assert column(wd, "added") == column(wd, "shortened") == [1, 1]

    wd.run("maintain", "public.t", "--discard-history")
    assert column(wd, "added", "v") == column(wd, "shortened", "v") == ["new"]
    assert {wd.copies(entry["target"]) for entry in changed} == {1}


def test_erase_removes_a_value_from_the_past_and_leaves_the_current_rows(db, wd):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, email text, n int);
               INSERT INTO t VALUES (1, '{SECRET}', 0), (2, '{SECRET}', 0), (3, 'other', 0)""")
    set_mask_key(wd, KEY)
    configure_modes(wd, "t", change_feed=True)
    configure(wd, "t", "hashed", mode="history", mask={"email": "hash"})
    configure(wd, "t", "by_email", mode="history", partition_by=["email"])
    configure(wd, "t", "mirror")
    wd.once()
    db.sql("UPDATE t SET n = 1")
    db.sql("DELETE FROM t WHERE id = 1")
    wd.once()
    erase = ("--erase", f"email={SECRET}")

    assert "absent" in wd.run("maintain", "--erase", "absent=1", code=2).stderr
    wd.run("maintain", "public/t_append", *erase, code=2)
    assert column(wd, "t_append") == [1, 2, 3]
    wd.run("maintain", "public/t_history", "public/t_changelog", *erase)
    assert select(wd, "t_history", "id, n") == Counter([(2, 1), (3, 0), (3, 1)])
    assert select(wd, "t_changelog", "id, n", "email IS NOT NULL") == Counter([(2, 1), (3, 0), (3, 1)])

    db.sql("UPDATE t SET email = 'erased' WHERE id = 2")
    done = wd.run("maintain", *erase)

    assert_hidden(wd, done.stderr)
    assert column(wd, "t_append") == [3] and column(wd, "t_soft_delete") == [2, 3]
    assert column(wd, "t_history") == column(wd, "hashed") == column(wd, "by_email") == [2, 3, 3]
    db.sql("UPDATE t SET n = 2")
    wd.run("verify", *(entry["target"] for entry in wd.config["tables"][1:]))


def test_erase_by_key_takes_a_deleted_rows_whole_past_and_kept_partitions_too(db, wd):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
               CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (10);
               CREATE TABLE t2 PARTITION OF t DEFAULT;
               INSERT INTO t VALUES (1, '{SECRET}'), (2, 'v2'), (11, 'v11');
               CREATE TABLE u (id int PRIMARY KEY, v text); INSERT INTO u SELECT * FROM t""")
    configure(wd, "t", on_partition_drop="keep")
    configure(wd, "u", mode="changelog")
    wd.once()

    db.sql(f"UPDATE u SET v = '{SECRET} too' WHERE id = 1; DELETE FROM u WHERE id < 10; DROP TABLE t1")
    wd.once()
    wd.run("maintain", "public.t", "--erase", "id=11", code=2)
    wd.run("maintain", "--erase", "id=1")

    assert_hidden(wd)
    assert column(wd, "t") == [2, 11]
    assert sorted(entries(wd, "u", "id")) == [("copy", 2), ("copy", 11), ("delete", 2)]
    wd.run("verify")
