"""Jobs whose cost could outgrow them: an aged table, many partitions, many subtransactions, a huge value."""

import random
from collections.abc import Iterator
from functools import partial

from bench.measure import CommitWatcher, bytes_added, file_sizes
from bench.replica import Pipeline
from bench.report import MIB, Figure, memory, seconds
from bench.testbed import Testbed
from bench.workload import array, compare
from harness.commit_log import CommitLog, lsn_number
from harness.service import Waldelta

NARROW = "CREATE TABLE t (id int PRIMARY KEY, v text)"
DIGEST = "SELECT count(*), sum(CAST(id % 251 + 1 AS bigint) * (octet_length(v) + ascii(md5(v)))) FROM t"
COMMITS = 1000


def check(wd: Waldelta) -> None:
    compare(wd.location("t"), DIGEST, [int(total) for total in wd.db.sql(DIGEST)[0]])


def replicate(bed: Testbed, statements: str, **options: object) -> Pipeline:
    db = bed.new_database()
    db.sql(statements)
    wd = bed.new_waldelta(db, **options)
    return bed.own(Pipeline(wd, partial(check, wd)))


def aged(bed: Testbed) -> Iterator[Figure]:
    """Commits of 100 random updates, after a tenth of the rows were updated. All files in the lake count."""
    rows, dice = bed.rows * 3 // 10, random.Random(1)
    pipeline = replicate(bed, f"{NARROW}; INSERT INTO t SELECT g, 'v' || g FROM generate_series(1, {rows}) g")
    wd, db = pipeline.wd, pipeline.db
    db.sql("UPDATE t SET v = 'aged' WHERE hashint4(id) % 10 = 0")
    pipeline.timed("run", "--once")
    wd.config["batch"] = {"interval": "1ms"}
    service, before = wd.start(), file_sizes(wd.lake)
    with CommitWatcher(CommitLog(wd.location("t").uri), service) as watcher:
        for number in range(COMMITS):
            keys = array(dice.sample(range(1, rows + 1), 100))
            db.sql(f"BEGIN; UPDATE t SET v = 'w{number}' WHERE id = ANY ({keys})")
            lsn = lsn_number(db.value("SELECT pg_current_wal_insert_lsn()::text"))
            db.sql("COMMIT")
            watcher.arrival(lsn)
    service.stop()
    pipeline.check()
    mean = bytes_added(wd.lake, before) / COMMITS / 1000
    yield Figure(f"written for each of {COMMITS:,} commits to {rows:,} rows", [mean], "KB", at_most=100)


def scattered(bed: Testbed) -> Iterator[Figure]:
    rows, values = bed.rows // 10, bed.rows // 2000
    table = f"""{NARROW}; ALTER TABLE t ADD k int;
                INSERT INTO t SELECT g, md5(g::text), g % {values} FROM generate_series(1, {rows}) g"""
    pipeline = replicate(bed, table, partition_by=["k"])
    pipeline.check()
    yield seconds(f"first copy of {rows:,} rows in {values:,} partitions", [pipeline.first_copy])
    files = len(pipeline.wd.location("t").open().file_uris())
    yield Figure("files for each partition", [files / values], at_most=1.1)
    yield memory([pipeline.first_copy.peak])


def subtransactions(bed: Testbed) -> Iterator[Figure]:
    """One transaction, in which each subtransaction inserts 1 kB and a third are rolled back."""
    pipeline, count = replicate(bed, NARROW), bed.rows // 100
    pipeline.db.sql(f"""DO $$BEGIN FOR n IN 1..{count} LOOP BEGIN
                            INSERT INTO t VALUES (n, repeat(md5(n::text), 32));
                            IF n % 3 = 0 THEN RAISE EXCEPTION 'no'; END IF;
                        EXCEPTION WHEN raise_exception THEN NULL; END; END LOOP; END$$""")
    run = pipeline.timed("run", "--once")
    pipeline.check()
    yield seconds(f"{count:,} subtransactions", [run])
    yield memory([run.peak])


def huge_value(bed: Testbed) -> Iterator[Figure]:
    size = bed.rows * 20
    value = f"""(SELECT string_agg(encode(sha512(int4send(g)), 'hex'), '')
                 FROM generate_series(1, {size // 128}) g)"""
    pipeline = replicate(bed, f"{NARROW}; ALTER TABLE t ADD n int; INSERT INTO t VALUES (1, {value})")
    runs = {"copied": pipeline.first_copy}
    for label, change in (
        ("inserted", "INSERT INTO t SELECT 2, v || '.' FROM t"),
        ("left unchanged", "UPDATE t SET n = 1 WHERE id = 1"),
    ):
        pipeline.db.sql(change)
        runs[label] = pipeline.timed("run", "--once")
    pipeline.check()
    for label, run in runs.items():
        yield Figure(f"a value of {size / MIB:.0f} MiB, {label}: memory / value", [run.peak / size], "x", 4)
