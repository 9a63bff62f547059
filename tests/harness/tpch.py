"""TPC-H's data and queries, from DuckDB's extension, in Postgres."""

import tempfile
from pathlib import Path

import duckdb
import duckdb_extension_tpch

from harness.postgres import Database

EXTENSION = next(Path(duckdb_extension_tpch.__file__).parent.rglob("tpch.duckdb_extension"))
FIRST_NEW_KEY = 10**9
KEYS = {
    "region": "r_regionkey",
    "nation": "n_nationkey",
    "supplier": "s_suppkey",
    "customer": "c_custkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey, ps_suppkey",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey, l_linenumber",
}


def generator() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute(f"LOAD '{EXTENSION}'")
    return connection


def queries() -> dict[int, str]:
    rows = generator().execute("SELECT query_nr, query FROM tpch_queries()").fetchall()
    return {number: text.strip().rstrip(";") for number, text in rows}


def load(db: Database, scale: float) -> None:
    """With the indexes that keep Postgres's own answers quick."""
    source = generator()
    source.execute(f"CALL dbgen(sf = {scale})")
    with db.connect() as connection, tempfile.TemporaryDirectory() as folder:
        for table, key in KEYS.items():
            columns = ", ".join(
                f"{row[0]} {row[1]}" for row in source.execute(f"DESCRIBE {table}").fetchall()
            )
            file = Path(folder) / "rows.csv"
            source.execute(f"COPY {table} TO '{file}' (HEADER false)")
            connection.execute(f"CREATE TABLE {table} ({columns})".encode())
            with (
                connection.cursor().copy(f"COPY {table} FROM STDIN CSV".encode()) as copy,
                file.open("rb") as rows,
            ):
                while chunk := rows.read(1 << 20):
                    copy.write(chunk)
            connection.execute(f"ALTER TABLE {table} ADD PRIMARY KEY ({key})".encode())
        connection.execute(
            "CREATE INDEX ON lineitem (l_partkey, l_suppkey); CREATE INDEX ON orders (o_custkey)"
        )
        connection.execute("ANALYZE")


def is_chosen(key: str, one_in: int, turn: int) -> str:
    return f"mod(hashint8extended({key}, {turn}), {one_in}) = 0"


def change_orders(one_in: int, turn: int) -> str:
    """Changes one order in `one_in`: a third each is deleted, updated, and copied under a new key."""

    def chosen(key: str, third: int) -> str:
        return f"{key} IN (SELECT o_orderkey FROM chosen WHERE third = {third})"

    return f"""
        CREATE TEMPORARY TABLE chosen ON COMMIT DROP AS
            SELECT o_orderkey, row_number() OVER (ORDER BY o_orderkey) % 3 AS third FROM orders
            WHERE {is_chosen("o_orderkey", one_in, turn)};
        ANALYZE chosen;
        DELETE FROM lineitem WHERE {chosen("l_orderkey", 0)};
        DELETE FROM orders WHERE {chosen("o_orderkey", 0)};
        UPDATE orders SET o_orderdate = o_orderdate + 40, o_totalprice = o_totalprice + 1, o_orderstatus = 'F'
            WHERE {chosen("o_orderkey", 1)};
        UPDATE lineitem SET l_quantity = l_quantity + 3, l_extendedprice = l_extendedprice + 7,
            l_shipdate = l_shipdate + 40, l_receiptdate = l_receiptdate + 40 WHERE {chosen("l_orderkey", 1)};
        CREATE TEMPORARY TABLE new_orders ON COMMIT DROP AS
            SELECT * FROM orders WHERE {chosen("o_orderkey", 2)};
        CREATE TEMPORARY TABLE new_lines ON COMMIT DROP AS
            SELECT * FROM lineitem WHERE {chosen("l_orderkey", 2)};
        UPDATE new_orders SET o_orderkey = o_orderkey + {FIRST_NEW_KEY << turn};
        UPDATE new_lines SET l_orderkey = l_orderkey + {FIRST_NEW_KEY << turn};
        INSERT INTO orders SELECT * FROM new_orders;
        INSERT INTO lineitem SELECT * FROM new_lines"""
