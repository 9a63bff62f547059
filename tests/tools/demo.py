"""Replicates a small, busy shop from a throw-away Postgres, keeps a dynamic table, and compares it."""

import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from textwrap import indent
from typing import Any

from harness import dynamic
from harness.postgres import Cluster, Database
from harness.service import Waldelta, binary
from harness.system import eventually

SHOP = """
CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric(8,2) NOT NULL);
INSERT INTO products VALUES (1, 'coffee', 12.50), (2, 'tea', 6.80), (3, 'cocoa', 8.25);
CREATE TABLE orders (
    id bigserial PRIMARY KEY,
    product_id int NOT NULL REFERENCES products,
    status text NOT NULL DEFAULT 'new',
    total numeric(10,2) NOT NULL,
    placed_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO orders (product_id, total)
    SELECT id, price * (1 + n % 4) FROM products, generate_series(1, 5000) n;
"""

CUSTOMER = r"""
\set product random(1, 3)
\set quantity random(1, 4)
\set earlier random(1, 15000)
BEGIN;
INSERT INTO orders (product_id, total) SELECT id, price * :quantity FROM products WHERE id = :product;
UPDATE orders SET status = CASE status WHEN 'new' THEN 'paid' ELSE 'shipped' END WHERE id = :earlier;
DELETE FROM orders WHERE id = :earlier + 1 AND status = 'new' AND :quantity = 1;
END;
"""

REVENUE = """SELECT p.name AS product, o.status, count(*) AS orders, sum(o.total) AS revenue
FROM orders o JOIN products p ON p.id = o.product_id
GROUP BY 1, 2"""
BUSY_SECONDS = 4


def side_by_side(source: list[Any], lake: list[Any]) -> None:
    def cells(row: Any) -> str:
        return "{:<7} {:<8} {:>6,} {:>11,}".format(*row) if row else ""

    print(f"\n  {'The query, in Postgres':<35}  |  gold.revenue, read by Python's deltalake")
    for left, right in zip_longest(source, lake):
        print(f"  {cells(left):<35}  |  {cells(right)}")


def keep_shop_busy(db: Database, home: Path, cleanup: ExitStack) -> None:
    def wait_for_last_customer() -> None:
        customers = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"
        eventually("the customers have left", lambda: not db.value(customers))

    script = home / "customer.sql"
    script.write_text(CUSTOMER)
    load = db.pgbench("--no-vacuum", "--rate=500", "--time=600", "--file", script)
    cleanup.callback(wait_for_last_customer)
    cleanup.callback(load.communicate)
    cleanup.callback(load.kill)


def report_progress(wd: Waldelta) -> None:
    orders, revenue = wd.table("orders"), dynamic.statuses(wd)["gold.revenue"]
    refresh = revenue["last_refresh"]
    print(
        f"  public.orders has {orders['rows']:,} rows. gold.revenue is at version {revenue['version']}, "
        f"and its last refresh ({refresh['kind']}) read {refresh['rows_read']:,} rows."
    )


def demo(cleanup: ExitStack) -> bool:
    home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="waldelta-demo-")))
    cluster = Cluster()
    cleanup.callback(cluster.destroy)
    db = cluster.init().start().create_database("shop")
    cleanup.callback(db.close)
    db.sql(SHOP)
    print(f"Postgres {cluster.version} runs a shop on 127.0.0.1:{cluster.port}.")
    print("Orders are being placed, paid, shipped and cancelled.\n")

    wd = Waldelta(db, home)
    wd.config["batch"]["interval"] = "500ms"
    dynamic.define(wd, "gold.revenue", REVENUE)
    print(f"The dynamic table gold.revenue is defined as:\n\n{indent(REVENUE, '  ')}\n")
    cleanup.callback(wd.close)
    with ExitStack() as opening_hours:
        keep_shop_busy(db, home, opening_hours)
        print("$ waldelta run --config waldelta.toml\n")
        service = wd.start()
        wd.sync()
        for _ in range(BUSY_SECONDS):
            report_progress(wd)
            time.sleep(1)
    print("\nThe shop closes, and Postgres runs the query from scratch.")
    wd.sync()
    service.stop()

    source = sorted(db.sql(REVENUE))
    lake = sorted(dynamic.rows_of(wd.location("gold/revenue").read("deltalake")))
    side_by_side(source, lake)
    return source == lake


def main() -> int:
    if not binary().exists():
        sys.exit(f"{binary()} does not exist: run `cargo build`, or set WALDELTA_BIN")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cleanup = ExitStack()
    try:
        same = demo(cleanup)
    except KeyboardInterrupt:
        print("\nInterrupted. Cleaning up.")
        return 130
    finally:
        for impatient in (signal.SIGINT, signal.SIGTERM):
            signal.signal(impatient, signal.SIG_IGN)
        cleanup.close()
    print("\nThe answers are the same." if same else "\nThe answers DIFFER.")
    print("The server and the lake have been removed.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
