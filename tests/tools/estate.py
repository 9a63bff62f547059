"""The kill soak's tables that change their shape: by migrations, by partitions and by tenants."""

import itertools
import random

from harness import oracle
from harness.merging import assert_merged
from harness.scenarios import BIG, create_bulky, follows_attachments
from harness.service import Waldelta
from harness.targets import configure

TENANTS = {"name": "tenant_*.items", "target": "all/items", "merge": True}
ROWS = 40


class Estate:
    """No step of it needs a whole copy, so one of `profiles`, `events` or the tenants would hide a fault."""

    def __init__(self, wd: Waldelta, seed: int) -> None:
        self.wd, self.random = wd, random.Random(seed)
        self.numbers = itertools.count()
        self.columns: list[str] = []
        self.known_columns = 0
        """How many of the first `columns` the checkpoint has."""
        self.days: list[int] = []
        self.tenants: list[str] = []
        create_bulky(wd.db, "bulk", 3)
        wd.db.sql(f"""CREATE TABLE profiles (id int PRIMARY KEY, v text, last date);
                      INSERT INTO profiles SELECT generate_series(1, {ROWS});
                      CREATE TABLE events (id int, day int, v text, PRIMARY KEY (id, day))
                      PARTITION BY RANGE (day)""")
        for _ in range(2):
            wd.db.sql(f"{self.attach()}; {self.add_tenant()}")
        for table in ("profiles", "events", "bulk"):
            configure(wd, table)
        configure(wd, "profiles", "profiles_fed", change_feed=True, partition_by=["last"])
        wd.config["tables"].append(TENANTS)

    def attach(self) -> str:
        self.days.append(day := next(self.numbers))
        return f"""CREATE TABLE day{day} (LIKE events);
                   INSERT INTO day{day} SELECT generate_series(1, {ROWS}), {day};
                   ALTER TABLE events ATTACH PARTITION day{day} FOR VALUES FROM ({day}) TO ({day + 1})"""

    def add_tenant(self) -> str:
        self.tenants.append(schema := f"tenant_{next(self.numbers)}")
        return f"""CREATE SCHEMA {schema}; CREATE TABLE {schema}.items (id int PRIMARY KEY, v text);
                   INSERT INTO {schema}.items SELECT generate_series(1, {ROWS})"""

    def write(self) -> None:
        """Stores TOAST values, and changes keys while it leaves those as they are."""
        for table in ["profiles", "events", "bulk", *(f"{schema}.items" for schema in self.tenants)]:
            one, other = self.random.sample(range(1, ROWS), 2)
            value = self.random.choice([BIG, "'short'", "NULL"])
            self.wd.db.sql(f"""UPDATE {table} SET v = {value} WHERE abs(id) = {one};
                               UPDATE {table} SET id = -id WHERE abs(id) IN ({one}, {other})""")

    def migration(self) -> str:
        """The stream's messages must have one reading. So each column has a type of its own, and none is
        dropped before the checkpoint has it, since the catalog forgets a dropped column's type."""
        number = next(self.numbers)
        match self.random.choice(["add", "rename", "drop"]):
            case "rename" if self.columns:
                old, self.columns[-1] = self.columns[-1], f"c{number}"
                return f"ALTER TABLE profiles RENAME {old} TO c{number}"
            case "drop" if self.known_columns:
                self.known_columns -= 1
                return f"ALTER TABLE profiles DROP {self.columns.pop(0)}"
            case _:
                self.columns.append(f"c{number}")
                return f"""CREATE DOMAIN d{number} int;
                           ALTER TABLE profiles ADD c{number} d{number} DEFAULT {number}"""

    def change_of_parts(self) -> str:
        tenant = self.random.choice(self.tenants)
        match self.random.choice(["attach", "drop", "truncate", "come", "go", "migrate"]):
            case "drop" if len(self.days) > 1:
                return f"DROP TABLE day{self.days.pop(0)}"
            case "truncate":
                day = self.days[-1]
                return f"TRUNCATE day{day}; INSERT INTO events SELECT generate_series(1, {ROWS}), {day}"
            case "go" if len(self.tenants) > 1:
                self.tenants.remove(tenant)
                return f"DROP SCHEMA {tenant} CASCADE"
            case "come":
                return self.add_tenant()
            case "migrate":
                return f"ALTER TABLE {tenant}.items ADD IF NOT EXISTS w int DEFAULT 7"
            case _:
                return self.attach()

    def change(self) -> None:
        self.write()
        self.wd.db.sql(self.random.choice([self.migration, self.change_of_parts])())
        self.write()

    def note_caught_up(self) -> None:
        self.known_columns = len(self.columns)

    def check_bulk(self) -> None:
        oracle.assert_equal(self.wd.db, ("public", "bulk"), self.wd.location("bulk"))

    def check_the_end(self) -> None:
        """`assert_targets_equal` compares the others."""
        assert_merged(self.wd, "all/items", [(schema, "items") for schema in self.tenants], {})
        for process in self.wd.processes:
            rebuilds = [line for line in process.log().splitlines() if " rebuilding " in line]
            if not follows_attachments(self.wd.db):
                rebuilds = [line for line in rebuilds if "was attached" not in line]
            own = [
                line for line in rebuilds if any(name in line for name in ("profiles", "events", "tenant_"))
            ]
            assert not own, f"{process.log_file}: {own}"
