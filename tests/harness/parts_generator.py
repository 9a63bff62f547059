"""The generator, with tenants that are merged, more kinds of partitions, and kills at the worst moments."""

from collections.abc import Iterator

from harness.generator import PARTS, Generator, Restart, Step, Table

# The leaf of this part is its table's default, which also takes the parts that have no leaf.
DEFAULT = PARTS[-1]
BALLAST = 500


class PartsGenerator(Generator):
    """The tenants are among `tables`, under names such as `tenant_7.merged`."""

    def __init__(self, seed: int, *, streamed_only: bool = False) -> None:
        super().__init__(seed, streamed_only=streamed_only)
        self.has_ranges = self.chance(0.6)
        # Two names for each type, so that a tenant can rename a column and conflict with no other.
        kinds = [self.any_type() for _ in range(3)]
        self.pool = {f"{letter}{n}": kind for n, kind in enumerate(kinds) for letter in "ab"}
        self.tenants_are_keyed = self.chance(0.8)

    def setup(self) -> list[str]:
        return super().setup() + [self.add_tenant() for _ in range(0 if self.streamed_only else 3)]

    def round(self) -> Iterator[Step]:
        if not self.streamed_only and self.chance(0.25):
            yield "; ".join(map(self.ballast, self.tables))
            yield Restart.COPY_SLOWLY
            yield from (self.writes() for _ in range(3))
            yield Restart.KILL_COPY
        for step in super().round():
            yield step
            if isinstance(step, str) and ("ALTER" in step or "DROP" in step) and self.chance(0.3):
                yield self.writes()
                yield Restart.KILL_AT_WORK

    def ballast(self, table: Table) -> str:
        """Rows enough for several pages."""
        first, self.last_id = self.last_id + 1, self.last_id + BALLAST
        return f"""INSERT INTO {table.name} (id, part, tag)
                   SELECT g, {self.part(table)}, {self.small_tag(table)}
                   FROM generate_series({first}, {self.last_id}) g"""

    def layout(self) -> str:
        return "PARTITION BY RANGE (part)" if self.has_ranges else super().layout()

    def bound(self, part: int) -> str:
        if part == DEFAULT:
            return "DEFAULT"
        return f"FOR VALUES FROM ({part}) TO ({part + 1})" if self.has_ranges else super().bound(part)

    def part(self, table: Table) -> int:
        return self.random.choice(PARTS) if DEFAULT in table.leaves else super().part(table)

    def add_leaf(self, table: Table) -> str:
        before = set(table.leaves)
        statements = super().add_leaf(table)
        [part] = set(table.leaves) - before
        return f"DELETE FROM {table.name} WHERE part = {part}; {statements}"

    def tenants(self) -> list[Table]:
        return [table for table in self.tables if "." in table.name]

    def add_tenant(self) -> str:
        schema = self.fresh("tenant_")
        columns = {name: self.pool[name] for name in self.random.sample(sorted(self.pool), 3)}
        table = Table(f"{schema}.merged", "text", columns, self.tenants_are_keyed, "FULL")
        self.tables.append(table)
        definitions = self.definitions(table) + (["PRIMARY KEY (id)"] if table.keyed else [])
        self.random.shuffle(definitions)
        return f"""CREATE SCHEMA {schema}; CREATE TABLE {table.name} ({", ".join(definitions)});
                   {self.set_identity(table)}; {self.insert_new(table)}"""

    def change_tables(self, table: Table) -> str:
        if "." in table.name:
            return self.change_tenant(table)
        tenants = self.tenants()
        self.tables = [other for other in self.tables if other not in tenants]
        statements = super().change_tables(table)
        self.tables += tenants
        return statements

    def change_column(self, table: Table) -> str:
        return self.change_tenant(table) if "." in table.name else super().change_column(table)

    def change_tenant(self, table: Table) -> str:
        alter, (column, kind) = f"ALTER TABLE {table.name}", self.random.choice(list(table.columns.items()))
        unused = sorted(set(self.pool) - set(table.columns))
        twin = "ab"[column[0] == "a"] + column[1:]
        match self.random.choice(["come", "go", "add", "default", "drop", "rename"]):
            case "go" if len(self.tenants()) > 1:
                self.tables.remove(table)
                return f"DROP TABLE {table.name}"
            case "add" | "default" as how if unused:
                new = self.random.choice(unused)
                table.columns[new] = kind = self.pool[new]
                default = f"DEFAULT {self.value(kind)}" if how == "default" else ""
                return f"{alter} ADD {new} {kind} {default}; {alter} ALTER {new} DROP DEFAULT"
            case "drop" if len(table.columns) > 1:
                del table.columns[column]
                return f"{alter} DROP {column}"
            case "rename" if twin in unused:
                table.columns[twin] = table.columns.pop(column)
                return f"{alter} RENAME {column} TO {twin}"
            case _:
                return self.add_tenant()
