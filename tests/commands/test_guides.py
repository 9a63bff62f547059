"""Follows the tutorial and each guide as they are written, and judges the lake that they leave."""

import os
import re
import subprocess
from decimal import Decimal

import pytest
import yaml

from harness import duck, manual, oracle
from harness.faults import wait_until_slots_are_free
from harness.kafka import Broker
from harness.postgres import PASSWORD
from harness.privacy import assert_hidden
from harness.scenarios import published
from harness.service import binary
from harness.system import ROOT

pytest_plugins = ["harness.store_fixtures"]

TUTORIAL, CLEAN_UP = (ROOT / "docs/tutorial.md").read_text().split("## Clean up")


class Reader:
    """Runs each `sh` block, adds each `toml` block to the configuration, and looks for each `text` block."""

    def __init__(self, wd):
        self.wd, self.output, self.replaced = wd, "", {"postgres://postgres@localhost/shop": wd.db.url()}
        (wd.home / "bin").mkdir()
        (wd.home / "bin/waldelta").symlink_to(binary().resolve())
        wd.environment |= {"PATH": f"{wd.home}/bin:{wd.db.cluster.bin}:{os.environ['PATH']}"}
        wd.environment |= {"DB": wd.db.url(), "PGPASSWORD": PASSWORD}

    def follow(self, text):
        for language, code in manual.FENCED.findall(text):
            for theirs, ours in self.replaced.items():
                code = code.replace(theirs, ours)
            if language == "toml":
                with (self.wd.home / "waldelta.toml").open("a") as file:
                    file.write(f"\n{code}")
            elif language == "text":
                assert all(line in self.output for line in code.splitlines()), f"{code}\n{self.output}"
            else:
                command = ["bash", "-eo", "pipefail", "-c", code]
                done = subprocess.run(
                    command,
                    env=self.wd.environment,
                    cwd=self.wd.home,
                    capture_output=True,
                    text=True,
                    timeout=300,
                )
                assert done.returncode == 0, f"{code}\n{done.stdout}{done.stderr}"
                self.output = done.stdout

    def guide(self, name):
        self.follow(TUTORIAL + (ROOT / f"docs/guides/{name}.md").read_text())

    def assert_equal(self, *tables):
        for table in tables:
            oracle.assert_equal(self.wd.db, ("public", table), self.wd.location(table))


def values(wd, target, name="id"):
    return sorted(wd.location(target).read()[name].to_pylist())


@pytest.fixture
def reader(wd):
    return Reader(wd)


def test_every_guide_has_a_test():
    guides = {page.stem.replace("-", "_") for page in (ROOT / "docs/guides").iterdir()}
    assert len(guides) == 9 and {f"test_{guide}" for guide in guides} <= set(globals())


def test_tutorial(db, reader):
    reader.follow(TUTORIAL)
    wait_until_slots_are_free(db)
    reader.follow(CLEAN_UP)
    reader.assert_equal("customers", "orders")
    assert db.sql("SELECT slot_name FROM pg_replication_slots") == [] and not published(db)


@pytest.mark.long
def test_add_a_table(wd, reader):
    reader.guide("add-a-table")
    reader.assert_equal("products", "orders")
    assert (
        wd.location("customers").read()["email"].null_count == 2 and not (wd.lake / "public/notes").exists()
    )


def test_run_a_migration(wd, reader):
    reader.guide("run-a-migration")
    reader.assert_equal("customers", "orders")
    assert wd.copies("orders") == 1


def test_build_a_gold_table(wd, reader):
    reader.guide("build-a-gold-table")
    assert values(wd, "gold/daily_revenue", "revenue") == [Decimal(15), Decimal("60.5")]
    assert "last refresh: incremental" in reader.output


@pytest.mark.long
def test_load_a_topic_or_files(wd, reader):
    with Broker() as broker:
        reader.replaced["localhost:9092"] = broker.create("clicks")["brokers"]
        broker.send("clicks", {"id": 1}, {"id": 2})
        reader.guide("load-a-topic-or-files")
    assert values(wd, "raw/clicks") == [1, 2] and values(wd, "raw/prices", "price") == [Decimal("4.5"), 7, 11]


@pytest.mark.long
def test_tenants_and_shards(cluster, db, wd, reader):
    second = cluster.create_database(f"{db.name}_us")
    second.close()
    wd.environment["DB2"] = second.url()
    reader.guide("tenants-and-shards")
    assert values(wd, "tenants/invoices", "amount") == [100, 250] and values(wd, "gold/all_orders") == [
        1,
        2,
        3,
        9,
    ]


@pytest.mark.long
def test_connect_a_warehouse(wd, reader, minio):
    minio.attach(wd)
    lake = reader.replaced["./lake"] = wd.config["lake"]["url"]
    wd.environment |= {key.upper(): value for key, value in minio.options().items()}
    reader.guide("connect-a-warehouse")

    assert f"`shop_public`.`orders` LOCATION '{lake}/public/orders/'" in (wd.home / "athena.sql").read_text()
    assert "'SHOP_WALDELTA_LAKE'" in (wd.home / "snowflake.sql").read_text()
    assert len(duck.shared().extract_statements((wd.home / "tables.sql").read_text())) == 3
    assert wd.location("plain/orders").read().num_rows == 3
    assert not wd.location("plain/orders").open().protocol().reader_features


@pytest.mark.long
def test_backfill(wd, reader):
    reader.guide("backfill")
    reader.assert_equal("customers", "orders")
    assert (wd.copies("customers"), wd.copies("orders")) == (2, 1)


def test_erase_a_person(wd, reader):
    reader.guide("erase-a-person")
    assert any(file.is_file() for file in wd.cache.rglob("*.rows"))
    assert_hidden(wd, (wd.home / "report.txt").read_text(), texts=("ann@example.com",))
    assert (
        values(wd, "history/customers", "email") == values(wd, "gold/spending", "email") == ["bo@example.com"]
    )


def test_respond_to_alerts(reader):
    reader.guide("respond-to-alerts")
    groups = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    sections = re.findall(r"(?m)^### (\w+)", (ROOT / "docs/guides/respond-to-alerts.md").read_text())
    assert sections == [rule["alert"] for group in groups for rule in group["rules"]]
