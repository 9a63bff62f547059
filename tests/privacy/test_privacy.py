"""`columns`, `exclude_columns`, `mask` and `filter`: alike in copy, stream and `verify`, with no leak."""

import contextlib
import json
from pathlib import Path

import pytest

from harness.privacy import KEY, SECRET, assert_hidden
from harness.scenarios import BIG, column, create, create_bulky, delta_types, reason, wait_for_copy
from harness.system import eventually
from harness.targets import assert_targets_equal, configure, set_mask_key


@pytest.fixture(autouse=True)
def mask_key(wd):
    set_mask_key(wd, KEY)


def test_chosen_and_masked_columns_are_alike_in_copy_stream_and_verify(db, wd):
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, email text, code char(4), at timestamptz,
                              amount numeric(6,2), raw bytea, tags text[], flag bool);
              INSERT INTO t VALUES
                (1, E'é\\t\\\\N\\n', 'ab', '2024-01-02 03:04:05.5+02', 1.5, '\\x00ff', '{"b c",NULL}', true),
                (2, '', '', 'infinity', 'NaN', '', '{{a},{b}}', false),
                (3, NULL, NULL, NULL, NULL, NULL, NULL, NULL)""")
    others = ["email", "code", "at", "amount", "raw", "tags", "flag"]
    configure(wd, "t", "plain")
    configure(wd, "t", "chosen", columns=["amount", "id"])
    configure(wd, "t", "excluded", exclude_columns=["email", "at"])
    configure(wd, "t", "hashed", mask=dict.fromkeys(["id", *others], "hash"))
    configure(wd, "t", "nulled", mask=dict.fromkeys(others, "null"))
    assert_targets_equal(wd)

    db.sql(f"""INSERT INTO t SELECT id + 10, {", ".join(others)} FROM t;
               UPDATE t SET email = 'new' WHERE id = 2; UPDATE t SET id = 4 WHERE id = 1;
               DELETE FROM t WHERE id = 3""")
    assert_targets_equal(wd)
    wd.run("verify")

    assert list(delta_types(wd, "chosen"))[:2] == ["id", "amount"]
    assert delta_types(wd, "hashed") == dict.fromkeys(["id", *others], "string")
    assert delta_types(wd, "nulled") | {"_rescued": "string"} == delta_types(wd, "plain")
    assert {wd.copies(entry["target"]) for entry in wd.config["tables"]} == {1}


FILTERS = [
    "n = 2", "n <> 2", "n >= -1 AND n < 2", "n > 1.5", "n IN (1, 3)", "n NOT IN (1, 3)", "n IS NULL",
    "amount <= 1.50", "amount > 100", "huge > 9007199254740992", "wide >= 0", "wide < 0.1",
    "v = 'it''s'", "v <> ''", "v IN ('eu', 'é')", "code = 'ab'", "mood <> 'sad'", '"Odd name" IS NOT NULL',
    "u = 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "flag", "NOT flag", "flag = false",
    "day < '2024-01-02'", "at >= '2024-01-02 03:04:05.5'", "at > '2024-01-02 05:04:05+02'",
    "plain <= '2024-01-02'", "NOT (n = 1 OR v = 'eu')", "n = 1 or n = 2 and not flag",
    "(n = 1 OR flag) AND NOT v IS NULL",
]  # fmt: skip


@pytest.mark.long
def test_each_filter_keeps_the_rows_that_postgres_keeps(db, wd):
    values = {
        "n int": ["-1", "1", "2", "3"],
        "amount numeric(6,2)": ["1.5", "1.51", "NaN", "-200", "200"],
        "huge numeric": ["9007199254740992", "9007199254740993", "1e70"],
        "wide float8": ["-0", "0.1", "NaN", "-Infinity"],
        "v text": ["eu", "EU", "", "it's", "é", "eu "],
        "code char(4)": ["ab", "abc"],
        "mood mood": ["sad", "glad"],
        '"Odd name" varchar(3)': ["x"],
        "u uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "00000000-0000-0000-0000-000000000000"],
        "flag bool": ["t", "f"],
        "day date": ["2024-01-01", "2024-01-02", "infinity", "0044-03-15 BC", "10000-01-01"],
        "at timestamptz": ["2024-01-02 03:04:05Z", "2024-01-02 03:04:05.5Z", "-infinity", "infinity"],
        "plain timestamp": ["2024-01-02", "2024-01-02 00:00:00.000001"],
    }
    db.sql(f"""CREATE TYPE mood AS ENUM ('sad', 'glad');
               CREATE TABLE t (id int PRIMARY KEY, {", ".join(values)});
               ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo'""")
    names = ", ".join(definition.rpartition(" ")[0] for definition in values)
    marks = ", ".join(["%s"] * len(values))

    def write(ids, shift):
        for row in ids:
            cells = [[*choices, None][(row + shift) % (len(choices) + 1)] for choices in values.values()]
            upsert = (
                f"INSERT INTO t VALUES (%s, {marks}) ON CONFLICT (id) DO UPDATE SET ({names}) = ({marks})"
            )
            db.sql(upsert, [row, *cells, *cells])

    for number, condition in enumerate(FILTERS):
        configure(wd, "t", f"f{number}", filter=condition, columns=["id", "n"])
    write(range(30), shift=0)
    assert_targets_equal(wd, readers=("deltalake",))

    write(range(5, 40), shift=1)
    db.sql("DELETE FROM t WHERE id % 9 = 0; UPDATE t SET id = -id WHERE id % 4 = 0")
    assert_targets_equal(wd, readers=("deltalake",))
    wd.run("verify")
    assert {wd.copies(entry["target"]) for entry in wd.config["tables"]} == {1}


def test_rows_enter_and_leave_a_filter_on_a_masked_column_within_one_batch(db, wd):
    create(db, "t", rows=6)
    configure(wd, "t", filter="v IN ('v1', 'v2', 'v3', 'in')", mask={"v": "hash"})
    wd.once()
    db.sql("UPDATE t SET v = 'out' WHERE id IN (1, 2); UPDATE t SET v = 'in' WHERE id IN (4, 5)")
    db.sql("UPDATE t SET v = 'in' WHERE id = 2; UPDATE t SET v = NULL WHERE id = 5")
    db.sql("DELETE FROM t WHERE id = 6; UPDATE t SET id = 7, v = 'out' WHERE id = 3")
    assert_targets_equal(wd)
    assert (column(wd, "t"), wd.copies("t")) == ([2, 4], 1)


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_an_unchanged_toast_value_survives_masks_and_entering_a_filter(db, wd, identity):
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, n int, big text);
               ALTER TABLE t REPLICA IDENTITY {identity};
               INSERT INTO t SELECT g, g, g || {BIG} FROM generate_series(1, 3) g""")
    configure(wd, "t", "hashed", mask={"big": "hash"})
    configure(wd, "t", "nulled", mask={"big": "null"})
    configure(wd, "t", "excluded", exclude_columns=["big"], filter="n > 1")
    configure(wd, "t", "entered", filter="n > 1")
    configure(wd, "t", "by_big", exclude_columns=["big"], filter="big <> 'small'")
    wd.once()

    db.sql(f"INSERT INTO t VALUES (4, 0, {BIG}); UPDATE t SET n = n + 2; UPDATE t SET id = 5 WHERE id = 2")
    assert_targets_equal(wd)

    wd.run("verify")
    in_place = ["hashed", "nulled", "excluded"] + (["entered", "by_big"] if identity == "FULL" else [])
    assert {target: wd.copies(target) for target in in_place} == dict.fromkeys(in_place, 1)


def test_keyless_rows_that_differ_only_in_hidden_columns_are_counted(db, wd):
    db.sql("""CREATE TABLE t (n int, v text); ALTER TABLE t REPLICA IDENTITY FULL;
              INSERT INTO t VALUES (1, 'a'), (1, 'a'), (1, 'b'), (1, 'c'), (1, NULL), (2, 'a')""")
    configure(wd, "t", "excluded", exclude_columns=["v"])
    configure(wd, "t", "nulled", mask={"v": "null"})
    configure(wd, "t", "hashed", mask={"v": "hash"})
    configure(wd, "t", "filtered", columns=["n"], filter="v = 'a'")
    wd.once()
    for change in (
        "DELETE FROM t WHERE v = 'b'; UPDATE t SET v = 'd' WHERE ctid = '(0,1)'",
        "UPDATE t SET v = 'a' WHERE v IS NULL; UPDATE t SET n = 3 WHERE v = 'c'; DELETE FROM t WHERE n = 2",
    ):
        db.sql(change)
        assert_targets_equal(wd)
    wd.run("verify")
    assert {wd.copies(entry["target"]) for entry in wd.config["tables"]} == {1}


def test_hidden_text_reaches_no_file_and_no_log(db, wd):
    db.sql("""CREATE TABLE t (login text PRIMARY KEY, shown text, excluded text, nulled text[],
                              hashed text[]);
              ALTER TABLE t REPLICA IDENTITY FULL""")
    masks = {"login": "hash", "nulled": "null", "hashed": "hash"}
    shown = "shown IN ('visible', 'still visible')"
    configure(wd, "t", change_feed=True, exclude_columns=["excluded"], mask=masks, filter=shown)
    wd.environment["RUST_LOG"] = "debug"

    def insert(prefix):
        """An array of two dimensions would go to `_rescued`. Odd rows lie outside the filter."""
        db.sql(f"""INSERT INTO t SELECT '{SECRET}{prefix}' || g, (ARRAY['visible', '{SECRET}'])[g % 2 + 1],
                                        '{SECRET}', ARRAY[['{SECRET}']], ARRAY[['{SECRET}']]
                   FROM generate_series(1, 10) g""")

    insert("copied")
    service = wd.start()
    wd.sync()
    insert("streamed")
    db.sql("""UPDATE t SET shown = 'still visible' WHERE login LIKE '%2';
              UPDATE t SET login = login || 'x' WHERE login LIKE '%4'; DELETE FROM t WHERE login LIKE '%6'""")
    assert_targets_equal(wd)
    outputs = [wd.run(*command) for command in (["maintain"], ["verify"], ["status", "--json"])]
    service.stop()

    assert_hidden(wd, *(done.stdout + done.stderr for done in outputs))
    with pytest.raises(AssertionError):
        assert_hidden(wd, texts=["still visible"])


def test_verify_finds_a_wrong_hash_and_a_row_outside_the_filter_without_showing_hidden_text(db, wd):
    create(db, "t")
    db.sql(f"UPDATE t SET v = '{SECRET}' || id")
    configure(wd, "t", mask={"v": "hash"}, filter="id < 3")
    wd.once()
    wd.location("t").open().update(predicate="id = 1", updates={"v": "'wrong'"})
    wd.location("t").open().update(predicate="id = 2", updates={"id": "3"})

    done = wd.run("verify", "--json", code=4)

    found = {(d["kind"], d["key"]["id"]) for d in json.loads(done.stdout)["tables"][0]["differences"]}
    assert found == {("changed", "1"), ("missing", "2"), ("extra", "3")}
    assert_hidden(wd, done.stdout, done.stderr)


def open_spools(wd, process):
    """What each unlinked file in the cache holds that the process has open."""
    contents = []
    for descriptor in Path(f"/proc/{process.popen.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            name = str(descriptor.readlink())
            if name.startswith(str(wd.cache)) and name.endswith("(deleted)"):
                contents.append(descriptor.read_bytes())
    return b"".join(contents)


def test_changes_that_wait_for_a_copy_are_unreadable_in_the_spool(db, wd):
    create_bulky(db, "t", 3)
    db.sql("ALTER TABLE t ADD hashed text, ADD excluded text")
    configure(wd, "t", mask={"hashed": "hash"}, exclude_columns=["excluded"])
    wd.config["batch"]["memory"] = "1MiB"
    wd.config["copy"] = {"max_rate": "100KiB/s"}
    service = wd.start()
    wait_for_copy(db)

    db.sql(f"UPDATE t SET hashed = '{SECRET}' || id, excluded = '{SECRET}'")

    spooled = eventually("a spool fills", lambda: len(found := open_spools(wd, service)) > 100_000 and found)
    assert spooled.count(SECRET.encode()) == 0
    service.kill()
    assert_hidden(wd)


def test_renaming_a_hidden_column_fails_the_table_and_reveals_nothing(db, wd):
    hidings = {
        "hashed": {"mask": {"v": "hash"}},
        "nulled": {"mask": {"v": "null"}},
        "excluded": {"exclude_columns": ["v"]},
    }
    migrations = {
        "renamed": "ALTER TABLE {0} RENAME v TO w",
        "replaced": "ALTER TABLE {0} RENAME v TO w; ALTER TABLE {0} ADD v text",
    }
    tables = {f"{hiding}_{how}": (hiding, how) for hiding in hidings for how in migrations}
    create(db, "other", *tables)
    configure(wd, "other")
    for table, (hiding, _) in tables.items():
        db.sql(f"UPDATE {table} SET v = '{SECRET}'")
        configure(wd, table, **hidings[hiding])
    service = wd.start()
    wd.sync()

    for table, (_, how) in tables.items():
        db.sql(f"{migrations[how].format(table)}; INSERT INTO {table} VALUES (4, '{SECRET}')")
    db.sql("DELETE FROM other WHERE id = 1")
    wd.run("wait", code=3)
    service.stop()
    log = wd.once(code=3)

    assert all(reason(wd, table, "failed") for table in tables)
    assert column(wd, "other") == [2, 3]
    assert_hidden(wd, log)

    for entry in wd.config["tables"][1:]:
        entry |= {"mask": {"w": "hash"}} if "mask" in entry else {"exclude_columns": ["w"]}
    assert_targets_equal(wd)
    assert_hidden(wd)


def test_a_new_column_stays_out_of_a_list_of_columns(db, wd):
    create(db, "t")
    configure(wd, "t", columns=["id", "v"])
    wd.once()
    db.sql(f"ALTER TABLE t ADD w text DEFAULT '{SECRET}'; INSERT INTO t VALUES (4, 'v4')")
    assert_targets_equal(wd)
    assert_hidden(wd)


def test_dropping_the_column_of_a_filter_fails_the_table(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, region text); INSERT INTO t VALUES (1, 'eu'), (2, 'us')")
    configure(wd, "t", filter="region = 'eu'")
    wd.once()
    db.sql("ALTER TABLE t DROP region; INSERT INTO t VALUES (3)")
    wd.once(code=3)
    assert "region" in reason(wd, "t", "failed")
    assert column(wd, "t") == [1]


def test_bad_options_are_refused_before_anything_is_written(db, wd):
    create(db, "t")

    def refused(word, **options):
        wd.config["tables"] = [{"name": "public.t"} | options]
        assert word in wd.once(code=2), options
        assert not list(wd.lake.rglob("*.json")) and not list(wd.lake.rglob("*.parquet")), options
        assert not db.sql("SELECT 1 FROM pg_replication_slots UNION SELECT 1 FROM pg_publication"), options

    refused("absent", columns=["id", "absent"])
    refused("absent", exclude_columns=["absent"])
    refused("absent", mask={"absent": "null"})
    refused("absent", filter="absent = 1")
    refused("key", columns=["v"])
    refused("key", exclude_columns=["id"])
    refused("key", mask={"id": "null"})
    for condition in ("lower(v) = 'a'", "v LIKE 'a%'", "v < 'm'", "id + 1 = 2", "id = 'x'", "id", "(id = 1"):
        refused("filter", filter=condition)
    refused("filter", filter="id = 1; DELETE FROM t")
    set_mask_key(wd, "too short")
    refused("mask_key_file", mask={"v": "hash"})
    del wd.config["mask_key_file"]
    refused("mask_key_file", mask={"v": "hash"})
    assert db.value("SELECT count(*) FROM t") == 3


def test_a_changed_option_or_mask_key_rebuilds_only_its_target(db, wd):
    create(db, "t")
    configure(wd, "t", "untouched")
    entry = configure(wd, "t")
    wd.once()
    changes = [
        lambda: entry.update(filter="id > 1"),
        lambda: entry.update(mask={"v": "hash"}),
        lambda: set_mask_key(wd, "another key for the tests"),
        lambda: (entry.pop("mask"), entry.update(columns=["id"])),
        lambda: (entry.pop("filter"), entry.pop("columns")),
    ]
    for copies, change in enumerate(changes, start=2):
        change()
        assert_targets_equal(wd)
        assert (wd.copies("t"), wd.copies("untouched")) == (copies, 1)


def test_purge_erases_what_was_stored_before_a_column_was_masked(db, wd):
    create(db, "t")
    db.sql(f"UPDATE t SET v = '{SECRET}'")
    entry = configure(wd, "t")
    wd.once()
    entry["mask"] = {"v": "hash"}
    wd.once()
    wd.run("maintain", "--purge")
    assert_targets_equal(wd)
    assert_hidden(wd)
