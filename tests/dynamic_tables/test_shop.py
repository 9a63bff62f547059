"""The dynamic tables in docs/examples/shop."""

import time
import tomllib

import pytest

from harness import dynamic
from harness.system import ROOT, eventually

SHOP = ROOT / "docs/examples/shop"
ROWS = """
    INSERT INTO stores VALUES (1, 'Leeds'), (2, 'York');
    INSERT INTO customers SELECT g, g || '@example.com' FROM generate_series(1, 50) g;
    INSERT INTO orders SELECT g, 1 + g % 2, nullif(g % 40, 0), 'paid', now() - g * interval '1 hour'
        FROM generate_series(1, 300) g;
    INSERT INTO order_lines SELECT o, l, l, o * 0.37 FROM generate_series(1, 300) o, generate_series(1, 3) l;
    INSERT INTO events (event_id, anonymous_id, user_id, page, at)
        SELECT 'e' || g % 450, 'a' || g % 9, CASE WHEN g % 90 < 4 THEN g % 9 + 1 END, '/' || g % 5,
               now() - g * interval '11 minutes' FROM generate_series(1, 500) g"""


def event(name, browser, minutes_ago, user="NULL"):
    return f"""INSERT INTO events (event_id, anonymous_id, user_id, page, at)
               VALUES ('{name}', '{browser}', {user}, '/{name}',
                       now() - {minutes_ago} * interval '1 minute')"""


@pytest.fixture
def shop(wd):
    wd.db.sql((SHOP / "schema.sql").read_text() + ROWS)
    for entry in tomllib.loads((SHOP / "waldelta.toml").read_text())["dynamic_tables"]:
        sql = entry.pop("sql", None) or (SHOP / entry.pop("sql_file")).read_text()
        dynamic.define(wd, sql=sql, **entry)
    return wd


def visits(wd, visitor):
    sql = f"SELECT events, landing_page FROM t WHERE visitor = '{visitor}' ORDER BY started_at"
    return dynamic.rows_of(dynamic.location(wd, "gold.visits").query(sql))


def test_the_configuration_is_accepted_as_it_is(shop):
    shop.command = lambda *args: [*type(shop).command(shop, *args)[:-1], SHOP / "waldelta.toml"]
    shop.run("run", "--once", "--source", shop.db.url(), "--lake", str(shop.lake))
    for reader in shop.location("stores").readers:
        dynamic.assert_answers(shop, reader=reader)


def test_all_follow_orders_late_events_and_logins_incrementally(shop):
    shop.start()
    shop.sync()
    for statements, visitor, expected in [
        ([event("p", "new", 100), event("q", "new", 50)], "browser new", [(1, "/p"), (1, "/q")]),
        ([event("late", "new", 75), event("p", "new", 1)], "browser new", [(3, "/p")]),
        ([event("old", "new", 5000), event("login", "new", 45, user=44)], "user 44", [(4, "/p")]),
        (["DELETE FROM events WHERE event_id = 'late'"], "user 44", [(1, "/p"), (2, "/q")]),
    ]:
        shop.db.sql(
            """UPDATE orders SET status = 'cancelled'
               WHERE id = (SELECT min(id) FROM orders WHERE status = 'paid')"""
        )
        shop.db.sql("UPDATE stores SET name = name || '+' WHERE id = 2;" + ";".join(statements))
        shop.sync()
        dynamic.assert_answers(shop)
        assert visits(shop, visitor) == expected
    assert {table["last_refresh"]["kind"] for table in dynamic.statuses(shop).values()} == {"incremental"}


@pytest.mark.long
def test_an_event_leaves_the_window_while_the_source_is_idle(shop):
    shop.config["dynamic_tables"][3]["target_lag"] = "1s"
    shop.start()
    shop.sync()
    expires = time.monotonic() + 8
    shop.db.sql(event("edge", "leaving", 3 * 24 * 60 - 8 / 60))
    shop.sync()
    assert visits(shop, "browser leaving") == [(1, "/edge")] or time.monotonic() > expires
    eventually("the event is too old", lambda: not visits(shop, "browser leaving"))
    dynamic.assert_answers(shop)
    last = eventually(
        "the refresh is recorded",
        lambda: (
            (it := dynamic.statuses(shop)["silver.events"]["last_refresh"])["reason"] == "time passed" and it
        ),
    )
    assert last["kind"] == "incremental" and last["rows_read"] < 10
