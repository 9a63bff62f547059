"""All 22 queries of TPC-H, as dynamic tables."""

from harness import dynamic, tpch

OTHER_TABLES = """
    UPDATE supplier SET s_nationkey = (s_nationkey + 1) % 25, s_acctbal = s_acctbal + 9
        WHERE s_suppkey % 50 = {0};
    UPDATE customer SET c_mktsegment = 'BUILDING', c_acctbal = c_acctbal + 500 WHERE c_custkey % 100 = {0};
    UPDATE part SET p_size = 15, p_type = 'PROMO BRASS', p_name = 'forest green' WHERE p_partkey % 100 = {0};
    UPDATE partsupp SET ps_supplycost = ps_supplycost / 2 WHERE (ps_partkey + ps_suppkey) % 100 = {0};
    DELETE FROM partsupp WHERE ps_partkey % 500 = {0};
    DELETE FROM customer WHERE c_custkey % 500 = {0} + 50"""


def test_every_query_equals_postgres_after_each_round_and_is_incremental(wd):
    tpch.load(wd.db, 0.01)
    for number, sql in tpch.queries().items():
        dynamic.define(wd, f"tpch.q{number}", sql)
    wd.start()
    wd.sync()
    dynamic.assert_answers(wd)
    for turn in range(1, 4):
        wd.db.sql(tpch.change_orders(100, turn) + ";" + OTHER_TABLES.format(turn))
        wd.sync()
        dynamic.assert_answers(wd)
        refreshes = {name: table["last_refresh"] for name, table in dynamic.statuses(wd).items()}
        assert len(refreshes) == 22
        assert {name: it["reason"] for name, it in refreshes.items() if it["kind"] != "incremental"} == {}
    wd.run("verify", *refreshes)
