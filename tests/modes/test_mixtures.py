"""Random transactions against many combinations of options."""

import random
import shutil

import pytest

from harness.modes import IDENTITIES, create_identities, on_each
from harness.targets import (
    Timeline,
    assert_feeds_give_tables,
    assert_targets_equal,
    configure_modes,
    set_mask_key,
)

BIG = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 200) g)"


@pytest.mark.parametrize("seed", [1])
def test_each_mode_follows_random_transactions_under_random_options(db, wd, seed):
    dice = random.Random(seed)
    create_identities(db, 'n int, part text, "a b" numeric(5,2), at timestamptz, big text, pad text')
    db.sql(on_each("ALTER TABLE {t} ALTER big SET STORAGE EXTERNAL, ALTER pad SET STORAGE PLAIN"))
    set_mask_key(wd, "a mask key for the tests")
    wd.config["batch"]["memory"] = "1MiB"
    for table in IDENTITIES:
        full = table in ("keyed_full", "keyless")
        for kind, end in [
            ("history", "_valid_to"),
            ("changelog", "_committed_at"),
            ("soft_delete", "_deleted_at"),
        ]:
            options = {
                "change_feed": dice.random() < 0.6,
                "deletion_vectors": dice.random() < 0.5,
                "partition_by": dice.choice([[], ["part"], [f"day({end})"], ["part", "month(at)"]]),
                "cluster_by": dice.choice([[], ["n"], [end, "id"]]),
                "mask": dice.choice([{}, {"big": "hash"}, {"a b": "null"}, {"n": "hash", "pad": "null"}]),
            }
            if kind == "changelog":
                del options["deletion_vectors"]
            if dice.random() < 0.5:
                options["filter"] = "n < 2" if full else "id < 30 OR id > 1000"
            if kind == "soft_delete":
                options["sync_columns"] = dice.random() < 0.5
            configure_modes(wd, table, kind, **options)
    wd.config["tables"][0]["change_feed"] = True
    ids = iter(range(1, 10**6, 6))

    def insert():
        first = next(ids)
        return f"""INSERT INTO {{t}} (id, n, part, "a b", at, big, pad)
                   SELECT g, g % 3, (ARRAY['a', '', NULL])[1 + g % 3], (ARRAY[1.5, 'NaN'])[1 + g % 2],
                          '2024-01-01'::date + g % 2 * 40, g || {BIG}, repeat('p', 1500)
                   FROM generate_series({first}, {first + 5}) g"""

    def statement():
        some = f"id % 4 = {dice.randrange(4)}"
        return dice.choices(
            [
                insert,
                lambda: f"UPDATE {{t}} SET n = (n + 1) % 3 WHERE {some}",
                lambda: f"UPDATE {{t}} SET part = {dice.choice(['NULL', repr(''), repr('b')])} WHERE {some}",
                lambda: f"""UPDATE {{t}} SET "a b" = 'NaN', big = big || '.' WHERE {some}""",
                lambda: (
                    f"UPDATE {{t}} SET id = -id - {1000 * next(ids)} WHERE {some} AND id BETWEEN 0 AND 29"
                ),
                lambda: f"DELETE FROM {{t}} WHERE id % 7 = {dice.randrange(7)}",
                lambda: f"TRUNCATE {{t}}; {insert()}",
                lambda: "UPDATE {t} SET n = (n + 1) % 3;" * 4 + "SELECT",
            ],
            [4, 4, 3, 2, 2, 3, 1, 1],
        )[0]()

    db.sql(on_each(insert()))
    wd.once()
    for step in range(4):
        if step == 2:
            db.sql(
                on_each(
                    "UPDATE {t} SET n = 0; ALTER TABLE {t} ADD extra int;"
                    "UPDATE {t} SET extra = 1 WHERE id % 2 = 0"
                )
            )
            wd.once()
        timeline = Timeline(wd)
        for _ in range(3):
            timeline.commit(on_each(";".join(statement() for _ in range(dice.randint(1, 5)))))
        wd.once()
        timeline.check()
        if step % 2:
            wd.run("maintain")
            shutil.rmtree(wd.cache, ignore_errors=True)
    assert_targets_equal(wd)
    wd.run("verify")
    assert_feeds_give_tables(wd)
    assert {e["target"]: n for e in wd.config["tables"] if (n := wd.copies(e["target"])) > 1} == {}
