"""Random queries under random changes equal Postgres's answers. SEEDS=1..500 runs those seeds."""

import shutil
from random import Random

import pytest

from harness import dynamic, random_queries
from harness.system import seeds

QUERIES, ROUNDS = 6, 6
DDL = [
    "ALTER TABLE {} ADD COLUMN IF NOT EXISTS extra int",
    "ALTER TABLE {} DROP COLUMN IF EXISTS extra",
    "ALTER TABLE {} ALTER COLUMN k TYPE bigint",
    "ALTER TABLE {} ALTER COLUMN n TYPE numeric(12,2) USING n + 1",
]


@pytest.mark.parametrize("seed", seeds(1, 2, 3, 4, 5, 6))
@pytest.mark.long
def test_every_table_equals_its_query(wd, seed):
    random = Random(seed)
    wd.db.sql(random_queries.SCHEMA)
    for table in random_queries.TABLES:
        wd.db.sql(random_queries.inserts(random, table, random.randint(5, 20)))
    queries = random_queries.Queries(random, [*random_queries.TABLES] * 2)
    for number in range(QUERIES):
        name, depth = f"gold.q{number}", random.randint(1, 3)
        dynamic.define(wd, name, queries.query(depth), target_lag=random.choice(["0s", "1h", "downstream"]))
        if depth == 1:
            queries.tables.append(name)
    service, kinds = wd.start(), []
    for _ in range(ROUNDS):
        wd.sync()
        dynamic.assert_answers(wd)
        for table in dynamic.statuses(wd).values():
            assert "failed" not in table["last_refresh"]["reason"], table
            kinds.append(table["last_refresh"]["kind"])
        event = random.choices(["nothing", "ddl", "restart", "lost cache", "maintain"], [6, 1, 1, 1, 1])[0]
        for _ in range(random.randint(1, 3)):
            wd.db.sql("; ".join(random_queries.change(random) for _ in range(random.randint(1, 3))))
        if event == "ddl":
            wd.db.sql(random.choice(DDL).format(random.choice(random_queries.TABLES)))
        elif event == "maintain":
            wd.run("maintain")
        elif event != "nothing":
            service.kill() if event == "restart" else service.stop()
            if event == "lost cache":
                shutil.rmtree(wd.cache)
            service = wd.start()
    wd.sync()
    dynamic.assert_answers(wd)
    assert "incremental" in kinds
