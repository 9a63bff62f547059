"""What a commit reads and writes follows its change, however old, wide or scattered the table is."""

import random
import shutil
from collections import Counter

import pytest

from harness.commit_log import CommitLog
from harness.privacy import assert_hidden
from harness.proxies import commits
from harness.scenarios import BIG, create, create_bulky
from harness.targets import assert_feeds_give_tables, assert_targets_equal, configure

pytest_plugins = ["harness.store_fixtures"]


def cached_rows(wd):
    return sorted(wd.cache.glob("*.rows/**/*.rows"))


def commit_each(wd, proxy, statements):
    """Returns the requests about the table. `wait` would add its own."""
    batches, first = proxy.on(commits("t", "batch"), lambda _, forward: forward()), len(proxy.requests)
    for number, statement in enumerate(statements, 1):
        wd.db.sql(statement)
        batches.wait(number)
    batches.wait_until_finished()
    batches.lift()
    return [request for request in proxy.requests[first:] if "public/t/" in request.path]


def reads_of(requests, files):
    return [it for it in requests if it.method == "GET" and it.path.rpartition("/")[2] in files]


def data_files(wd):
    return {uri.rpartition("/")[2] for uri in wd.location("t").open().file_uris()}


@pytest.mark.long
def test_commit_that_updates_takes_at_most_six_requests_with_its_share_of_maintenance(db, wd, proxy):
    create(db, "t", rows=1000)
    wd.config["batch"]["interval"] = "1ms"
    wd.start()
    wd.sync()

    requests = commit_each(wd, proxy, [f"UPDATE t SET v = 'new' WHERE id % 100 = {n}" for n in range(55)])

    assert any("checkpoint" in request.path for request in requests)
    assert len(requests) <= 6 * 55, Counter(request.method for request in requests)
    wd.assert_equal("t")


@pytest.mark.parametrize("options", [{"change_feed": True}, {"mode": "history"}], ids=str)
@pytest.mark.long
def test_old_rows_come_from_the_cache_which_is_made_again_once_it_is_lost(db, wd, proxy, options):
    # Compaction would read a smaller file.
    create_bulky(db, "t", 16)
    configure(wd, "t", **options)
    wd.once()
    copied, service = data_files(wd), wd.start()
    updates = (f"UPDATE t SET v = 'new' WHERE id % 1000 = {n}" for n in range(100))

    def reads(count):
        return reads_of(commit_each(wd, proxy, [next(updates) for _ in range(count)]), copied)

    assert len(copied) == 1 and not reads(1)
    for entry in cached_rows(wd):
        entry.unlink()
    assert reads(3) and not reads(1)
    service.stop()
    assert_targets_equal(wd)


def test_unchanged_toast_values_come_from_the_cache_once_they_are_often_needed(db, wd, proxy):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, n int, v text);
               INSERT INTO t SELECT g, 0, g || {BIG} FROM generate_series(1, 20) g""")
    wd.start()
    wd.sync()
    copied, updates = data_files(wd), [f"UPDATE t SET n = 1 WHERE id = {n}" for n in range(1, 6)]
    assert not cached_rows(wd)

    assert reads_of(commit_each(wd, proxy, updates[:3]), copied)
    assert not reads_of(commit_each(wd, proxy, updates[3:]), copied)
    wd.assert_equal("t")


def test_damaged_or_misplaced_entries_never_give_a_wrong_old_row(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, v text, list numeric(5,1)[], f float8, day date);
              INSERT INTO t SELECT g, nullif(md5(g::text), md5('3')), ARRAY[g, NULL], '-0', 'infinity'
              FROM generate_series(1, 300) g""")
    configure(wd, "t", change_feed=True)
    wd.once()
    dice = random.Random(1)

    def flip(entry):
        content = bytearray(entry.read_bytes())
        for _ in range(3):
            content[dice.randrange(len(content))] ^= 1 << dice.randrange(8)
        entry.write_bytes(content)

    damages = [
        lambda _: None,
        *[flip] * 3,
        lambda entry: entry.write_bytes(entry.read_bytes()[:-9]),
        lambda entry: entry.write_bytes(b"\xff" * 4096),
        lambda entry: shutil.copy(wd.home / "other", entry),
    ]
    shutil.copy(cached_rows(wd)[0], wd.home / "other")
    for damage in damages:
        (entry,) = cached_rows(wd)
        damage(entry)
        db.sql("UPDATE t SET v = md5(v), list = list || 1.5, f = f + 1")
        wd.once()
    assert_targets_equal(wd)
    assert_feeds_give_tables(wd)


def test_cache_keeps_to_its_limit_and_a_purge_reaches_it(db, wd):
    create(db, "t", rows=2000)
    db.sql("UPDATE t SET v = 'topsecret' WHERE id = 1")
    configure(wd, "t", change_feed=True)
    configure(wd, "t", "second", change_feed=True)
    wd.config["batch"]["cache"] = "80KB"
    wd.once()
    assert len(cached_rows(wd)) <= 1 and sum(it.stat().st_size for it in cached_rows(wd)) <= 81_000

    db.sql("DELETE FROM t WHERE id = 1")
    wd.once()
    wd.run("maintain", "--purge")
    assert_hidden(wd)
    assert not [it for it in cached_rows(wd) if b"topsecre" in it.read_bytes()]

    wd.config["batch"]["cache"] = "1MB"
    configure(wd, "t", "third", change_feed=True)
    wd.once()
    assert any("third" in it.parts for it in cached_rows(wd))
    wd.config["tables"].pop()
    wd.once()
    assert not any("third" in it.parts for it in cached_rows(wd))

    wd.config["batch"]["cache"] = "0"
    db.sql("DELETE FROM t WHERE id = 2")
    assert_targets_equal(wd)
    assert not cached_rows(wd)


@pytest.mark.long
def test_file_is_rewritten_before_its_deletion_vectors_cost_more_than_it_does(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, n int);
              INSERT INTO t SELECT g, 0 FROM generate_series(1, 200000) g""")
    wd.once()
    db.sql("UPDATE t SET n = 1 WHERE hashint4(id) % 10 = 0")
    wd.start()
    for n in range(1, 31):
        db.sql(f"UPDATE t SET n = 2 WHERE id = ANY (ARRAY(SELECT generate_series({n}, 200000, 20000)))")
        wd.sync()

    last = CommitLog(wd.location("t").uri).commits()[-3:]
    vectors = [add["deletionVector"] for it in last for add in it.actions("add") if "deletionVector" in add]
    assert vectors and max(vector["sizeInBytes"] for vector in vectors) < 1000
    wd.assert_equal("t")


@pytest.mark.parametrize("options", [{}, {"mode": "history"}], ids=str)
@pytest.mark.long
def test_scattered_partition_values_get_one_file_each_and_a_warning(db, wd, options):
    rows = "SELECT g, g % 1100, md5(g::text) FROM generate_series({}, {}) g"
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, k int, v text); INSERT INTO t {rows.format(1, 20_000)}")
    configure(wd, "t", partition_by=["k"], **options)
    wd.config["batch"]["memory"] = "8MiB"

    assert "use cluster_by" in wd.once()

    assert len(data_files(wd)) == 1100
    assert_targets_equal(wd, readers=("deltalake",))


@pytest.mark.long
def test_partitions_that_are_set_aside_keep_their_rows_through_a_copy_and_a_large_transaction(db, wd):
    rows = "SELECT g, g % 30, md5(g::text) FROM generate_series({}, {}) g"
    db.sql(f"CREATE TABLE t (id int PRIMARY KEY, k int, v text); INSERT INTO t {rows.format(1, 30_000)}")
    configure(wd, "t", partition_by=["k"], change_feed=True)
    wd.config |= {"batch": {"memory": "8MiB"}, "copy": {"workers": 1}}
    wd.once()
    assert len(data_files(wd)) == 30

    db.sql(f"INSERT INTO t {rows.format(30_001, 50_000)}; UPDATE t SET k = k + 1 WHERE id % 7 = 0")
    assert_targets_equal(wd)
    assert_feeds_give_tables(wd)


def test_files_of_huge_values_are_not_compacted_over_and_over(db, wd):
    create(db, "t")
    db.sql("INSERT INTO t SELECT g, repeat('x', 32 << 20) FROM generate_series(10, 11) g")
    wd.once()
    wd.run("maintain")
    version = wd.location("t").open().version()

    wd.run("maintain")

    assert wd.location("t").open().version() == version
    found = wd.location("t").query("SELECT sum(octet_length(v)) AS size FROM t")["size"][0].as_py()
    assert found == db.value("SELECT sum(octet_length(v)) FROM t")
