"""The programs in docs/examples."""

import runpy
import shutil
import subprocess
import sys

import pytest

from harness.change_feed import newest
from harness.oracle import Location
from harness.system import ROOT

DAILY_REVENUE = ROOT / "docs/examples/daily_revenue.py"


@pytest.fixture
def revenue(db, wd):
    db.sql("""CREATE TABLE orders (id int PRIMARY KEY, amount numeric(12,2), created_at timestamptz);
              INSERT INTO orders SELECT g, g * 1.01, timestamptz '2024-01-01 00:00Z' + g * interval '1 hour'
              FROM generate_series(0, 99) g""")
    wd.config["defaults"] = {"change_feed": True}
    wd.once()
    return Location(str(wd.home / "daily_revenue"))


def refresh(wd, revenue):
    runpy.run_path(str(DAILY_REVENUE))["refresh"](wd.location("orders").uri, revenue.uri, "created_at")


def assert_up_to_date(wd, revenue):
    found = revenue.query("SELECT day, orders, revenue FROM t ORDER BY day").to_pylist()
    assert [tuple(row.values()) for row in found] == wd.db.sql(
        """SELECT (created_at AT TIME ZONE 'UTC')::date, count(*), coalesce(sum(amount), 0)
           FROM orders GROUP BY 1 ORDER BY 1"""
    )
    assert revenue.open().transaction_version("daily_revenue") == newest(wd, "orders")


def test_daily_revenue_follows_the_source_and_a_rerun_changes_nothing(db, wd, revenue):
    subprocess.run([sys.executable, DAILY_REVENUE, wd.location("orders").uri, revenue.uri], check=True)
    assert_up_to_date(wd, revenue)

    for transactions in (
        ["INSERT INTO orders VALUES (100, 5, '2024-03-01'), (101, NULL, '2024-03-02'), (102, 1, NULL)"],
        ["UPDATE orders SET amount = amount * 2 WHERE id % 3 = 0", "DELETE FROM orders WHERE id < 30"],
        ["UPDATE orders SET created_at = created_at + interval '30 hours' WHERE id % 2 = 0"],
        ["TRUNCATE orders"],
    ):
        for transaction in transactions:
            db.sql(transaction)
            wd.once()
        version = revenue.open().version()
        refresh(wd, revenue)
        refresh(wd, revenue)
        assert_up_to_date(wd, revenue)
        assert revenue.open().version() == version + 1


def test_daily_revenue_is_right_after_a_column_is_renamed_and_renamed_back(db, wd, revenue):
    refresh(wd, revenue)
    for step in ("ALTER TABLE orders RENAME amount TO total", "UPDATE orders SET total = 1 WHERE id < 9"):
        db.sql(step)
        wd.once()
    db.sql("ALTER TABLE orders RENAME total TO amount")
    wd.once()

    refresh(wd, revenue)

    assert_up_to_date(wd, revenue)


def test_daily_revenue_refuses_a_table_that_was_made_anew(db, wd, revenue):
    refresh(wd, revenue)
    shutil.rmtree(wd.lake / "public/orders")
    db.sql("DELETE FROM orders WHERE id < 50")
    wd.once()

    with pytest.raises(ValueError, match="was not computed from"):
        refresh(wd, revenue)


def test_daily_revenue_survives_compaction_and_a_rebuild_but_refuses_a_purged_feed(db, wd, revenue):
    db.sql("INSERT INTO orders VALUES (100, 5, now())")
    wd.once()
    refresh(wd, revenue)

    wd.run("maintain")
    refresh(wd, revenue)
    assert_up_to_date(wd, revenue)

    db.sql("ALTER TABLE orders ALTER amount TYPE numeric(12,2) USING amount * 3")
    wd.once()
    refresh(wd, revenue)
    assert_up_to_date(wd, revenue)

    db.sql("DELETE FROM orders WHERE id = 50")
    wd.once()
    wd.run("maintain", "--purge")
    version = revenue.open().version()
    with pytest.raises(Exception, match="(?i)not found|version"):
        refresh(wd, revenue)
    assert revenue.open().version() == version
