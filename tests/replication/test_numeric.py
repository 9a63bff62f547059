"""`numeric` columns with no declared precision: the warning, the `numeric` option, and what it rescues."""

import json
import re
import tomllib
from decimal import Decimal

import pytest

from harness.modes import select
from harness.old_lakes import checkpoint
from harness.operating import Check, invoke
from harness.scenarios import create, delta_types
from harness.targets import configure

PRICES = """CREATE TABLE prices (id int PRIMARY KEY, price numeric);
            INSERT INTO prices VALUES (1, 98.75), (2, 250)"""
OPTION = {"numeric": "decimal(38,9)"}


@pytest.fixture
def prices(db):
    db.sql(PRICES)


def suggested(db, wd):
    return invoke(wd, "init", "--stdout", "--source", db.url(), "--lake", "lake").stdout


def test_check_warns_and_the_option_that_init_suggests_gives_numbers(db, wd):
    create(db, "other")
    assert "numeric" not in suggested(db, wd)
    db.sql(PRICES)

    report = Check(wd)
    assert "public.prices" in report.subjects("warning") and "public.other" in report.subjects("ok")
    assert re.search(r'"price".*strings.*numeric = "decimal\(38,9\)"', report.says("public.prices"))
    wd.once()
    assert select(wd, "prices", "max(price)") == {("98.75",): 1}

    assert not tomllib.loads(text := suggested(db, wd))["defaults"]
    wd.config["defaults"] = tomllib.loads(text.replace("# numeric =", "numeric ="))["defaults"]
    report = Check(wd)
    assert [rebuild["target"] for rebuild in report.rebuilds] == ["public/prices"]
    assert "public.prices" in report.subjects("ok")
    wd.once()

    assert select(wd, "prices", "max(price)") == {(Decimal(250),): 1}
    assert (wd.copies("prices"), wd.copies("other")) == (2, 1)
    assert json.loads(checkpoint(wd).read_text())["format"] == 3
    db.sql("ALTER TABLE other ADD fee numeric; UPDATE other SET fee = 0.5")
    wd.once()
    assert (delta_types(wd, "other")["fee"], wd.copies("other")) == ("decimal(38,9)", 1)
    wd.run("verify")


def test_choosing_strings_ends_the_warning_and_rebuilds_nothing(db, wd, prices):
    db.sql("CREATE TABLE wide (id int PRIMARY KEY, n numeric(60,4))")
    wd.once()
    wd.config["defaults"] = {"numeric": "string"}

    report = Check(wd)

    assert report.rebuilds == [] and "public.prices" in report.subjects("ok")
    assert 'types = { "n" = ' in report.says("public.wide")


def test_what_does_not_fit_is_rescued_and_counted(db, wd, prices):
    db.sql("INSERT INTO prices VALUES (3, 'NaN')")
    wd.config["defaults"] = OPTION
    wd.once()
    db.sql("INSERT INTO prices VALUES (4, 0.0000000001), (5, 1e29), (6, 1.5000000000)")
    wd.once()
    db.sql("INSERT INTO prices VALUES (7, 7)")
    wd.once()
    wd.run("maintain")

    rescued = {
        key: json.loads(text)["price"] for key, text in select(wd, "prices", "id, _rescued", "price IS NULL")
    }
    assert rescued == {3: "NaN", 4: "0.0000000001", 5: "1" + "0" * 29}
    assert wd.table("prices")["rescued_values"] == 3
    assert re.search("public/prices has had 3 values.*_rescued", wd.run("status").stdout)
    wd.run("verify")

    db.sql("DELETE FROM prices WHERE id IN (3, 4, 5)")
    wd.run("resync", "prices")
    wd.once()
    assert "rescued_values" not in wd.table("prices")


@pytest.mark.parametrize("mode", ["history", "append"])
def test_option_converts_the_rows_that_only_the_lake_has(db, wd, prices, mode):
    db.sql("INSERT INTO prices VALUES (3, 'Infinity')")
    entry = configure(wd, "prices", mode=mode)
    wd.once()
    db.sql("DELETE FROM prices WHERE id = 1")
    wd.once()

    entry |= OPTION
    wd.once()

    assert select(wd, "prices", "id, price") == {(1, Decimal("98.75")): 1, (2, 250): 1, (3, None): 1}
    assert wd.table("prices")["rescued_values"] == 1


@pytest.mark.parametrize(("option", "key"), [("double", "string"), ("decimal(10,2)", "decimal(10,2)")])
def test_option_leaves_alone_the_columns_that_it_does_not_suit(db, wd, option, key):
    db.sql("""CREATE DOMAIN amount numeric;
              CREATE TABLE t (id numeric PRIMARY KEY, list numeric[], own amount, declared numeric(5,1),
                              wide numeric(60,0), named numeric, part numeric, v text);
              INSERT INTO t (id) VALUES (1), (0.001), (0.002)""")
    configure(wd, "t", numeric=option, types={"named": "long"}, partition_by=["part"])
    wd.once()
    db.sql("DELETE FROM t WHERE id = 0.001; UPDATE t SET v = 'new'")
    wd.once()

    types = delta_types(wd, "t")
    assert [types[name] for name in ("id", "list", "own", "declared", "wide", "named", "part")] == [
        key, f"array<{option}>", option, "decimal(5,1)", "string", "long", "string",
    ]  # fmt: skip
    assert wd.copies("t") == 1
    assert ('"id"' in Check(wd).says("public.t")) == (key == "string")
    wd.run("verify")


def test_no_option_rounds_the_key_of_dedupe(db, wd):
    db.sql("""CREATE TABLE t (event numeric, at timestamptz);
              INSERT INTO t SELECT 12345678901234567890 + g, now() FROM generate_series(1, 3) g""")
    dedupe = {"key": ["event"], "time": "at", "lookback": "1d"}
    entry = configure(wd, "t", mode="append", dedupe=dedupe, numeric="double")
    wd.once()
    assert len(select(wd, "t", "event")) == 3

    entry["types"] = {"event": "double"}
    assert "must stay exact" in wd.once(code=2)
