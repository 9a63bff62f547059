"""Random schemas, writes, migrations and restarts, all drawn from one seed.

The generator knows the shape of each table, which is enough to write valid SQL. It does not know the rows:
Postgres is the judge of those.
"""

import enum
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.postgres import quote
from harness.samples import ARRAYS, NUMBERS, SHAPES, STRINGS, TIMES

PRELUDE = """
    CREATE TYPE mood AS ENUM ('m0', 'm1');
    CREATE TYPE pair AS (a int, b text);
    CREATE FUNCTION big(seed int, sums int DEFAULT 400) RETURNS text LANGUAGE sql
        AS $$SELECT string_agg(md5(seed || '-' || g), '') FROM generate_series(1, sums) g$$"""

# Each type's values, as SQL. Those of `mood` and `pair` stay valid when the type is altered.
VALUES = {
    sample.postgres: sample.literals()
    for sample in NUMBERS + TIMES + STRINGS + SHAPES[::4] + ARRAYS
    if sample.postgres != "mood[]"
} | {
    "mood": ["enum_first(NULL::mood)", "enum_last(NULL::mood)"],
    "mood[]": ["enum_range(NULL::mood)"],
    "pair": ["""jsonb_populate_record(NULL::pair, '{"a": 1, "b": "x, y"}')"""],
}
OUT_OF_LINE = {
    "text": ["big(1)", "big(2)"],
    "bytea": ["convert_to(big(3), 'UTF8')"],
    "jsonb": ["jsonb_build_array(big(4))"],
    "text[]": ["ARRAY[big(5), NULL]", "ARRAY[[big(6)], ['x']]"],
}
KEY_TYPES = ["int8", "numeric", "numeric(5,2)", "text", "date", "timestamptz", "uuid", "bytea", "float8"]
PARTS = range(4)


class Restart(enum.Enum):
    KILL = "kill -9, and start again"
    STOP = "stop cleanly, and start again"
    LOSE_CACHE = "kill -9, delete the cache, and start again"
    STAY_DOWN = "kill -9, and stay down for the rest of the round"
    KILL_AT_WORK = "kill -9 as soon as it follows some DDL, and start again"
    COPY_SLOWLY = "kill -9, and have all tables copied again slowly"
    KILL_COPY = "kill -9 once a copy has recorded some pages, and start again"


ANY_TIME = [Restart.KILL, Restart.STOP, Restart.LOSE_CACHE, Restart.STAY_DOWN]
Step = str | Restart


@dataclass
class Table:
    """Every table has `id`, `part` and `tag`, from which its key is made, beside its random `columns`.

    In a keyed table no two rows share the absolute value of `id`, so negating ids never collides.
    """

    name: str
    tag_type: str
    columns: dict[str, str]
    keyed: bool
    identity: str
    index: str | None = None
    leaves: dict[int, str] = field(default_factory=dict)
    former_columns: dict[str, str] = field(default_factory=dict)


class Generator:
    """With `streamed_only`, no migration brings rows that the stream does not show as inserts."""

    def __init__(self, seed: int, *, streamed_only: bool = False) -> None:
        self.streamed_only = streamed_only
        self.random = random.Random(seed)
        self.numbers = itertools.count(1)
        self.last_id = 0
        self.labels = ["m0", "m1"]
        self.tables: list[Table] = []

    def setup(self) -> list[str]:
        return [PRELUDE] + [self.create_table() for _ in range(self.random.randint(2, 3))]

    def round(self) -> Iterator[Step]:
        """Each string is one transaction, or one statement that cannot run in a transaction."""
        for _ in range(self.random.randint(6, 14)):
            draw = self.random.random()
            if draw < 0.12:
                yield self.random.choice(ANY_TIME)
            elif draw < 0.2:
                yield self.lone_statement()
            elif draw < 0.25:
                yield f"BEGIN; {self.writes()}; ROLLBACK"
            elif draw < 0.35:
                yield f"BEGIN; {self.writes()}; SAVEPOINT s; {self.writes()}; ROLLBACK TO s; COMMIT"
            elif draw < 0.45:
                yield self.migration()
            elif draw < 0.55:
                yield f"{self.writes()}; {self.migration()}; {self.writes()}"
            else:
                yield self.writes()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers)}"

    def fresh_column(self) -> str:
        return quote(self.fresh(self.random.choice(["c", "c", "c", "Odd name "])))

    def fresh_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def any_type(self) -> str:
        return self.random.choice(list(OUT_OF_LINE if self.chance(0.3) else VALUES))

    def value(self, kind: str) -> str:
        if self.chance(0.15):
            return f"NULL::{kind}"
        big = kind in OUT_OF_LINE and self.chance(0.4)
        return self.random.choice((OUT_OF_LINE if big else VALUES)[kind])

    def tag(self, table: Table) -> str:
        if table.tag_type == "text" and self.chance(0.3):
            return "big(7, 70)"
        return self.small_tag(table)

    def small_tag(self, table: Table) -> str:
        return self.random.choice(VALUES[table.tag_type])

    def part(self, table: Table) -> int:
        return self.random.choice(list(table.leaves or PARTS))

    def layout(self) -> str:
        return "PARTITION BY LIST (part)"

    def bound(self, part: int) -> str:
        return f"FOR VALUES IN ({part})"

    def some_rows(self) -> str:
        modulus = self.random.choice([1, 2, 3, 5, 11])
        return f"abs(id) % {modulus} = {self.random.randrange(modulus)}"

    def definitions(self, table: Table) -> list[str]:
        fixed = ["id int NOT NULL", "part int NOT NULL", f"tag {table.tag_type} NOT NULL"]
        return fixed + [f"{name} {kind}" for name, kind in table.columns.items()]

    def insert(self, table: Table, ids: list[int], leaf: tuple[int, str] | None = None) -> str:
        rows = []
        for row_id in ids:
            cells = [str(row_id), str(leaf[0] if leaf else self.part(table)), self.tag(table)]
            row = f"({', '.join(cells + [self.value(kind) for kind in table.columns.values()])})"
            rows += [row] * (1 if table.keyed else self.random.choice([1, 1, 3]))
        names = ", ".join(["id", "part", "tag", *table.columns])
        return f"INSERT INTO {leaf[1] if leaf else table.name} ({names}) VALUES {', '.join(rows)}"

    def insert_new(self, table: Table, leaf: tuple[int, str] | None = None) -> str:
        return self.insert(table, [self.fresh_id() for _ in range(self.random.randint(1, 12))], leaf)

    def writes(self) -> str:
        return "; ".join(
            self.write(self.random.choice(self.tables)) for _ in range(self.random.randint(1, 4))
        )

    def write(self, table: Table) -> str:
        name, rows = table.name, self.some_rows()
        one_row = f"(tableoid, ctid) IN (SELECT tableoid, ctid FROM {name} WHERE {rows} ORDER BY id LIMIT 1)"
        column, kind = self.random.choice(list(table.columns.items()))
        kinds = {"insert": 6, "update": 6, "rekey": 4, "delete": 3, "reuse": 2, "truncate": 0.4}
        match self.random.choices(list(kinds), list(kinds.values()))[0]:
            case "insert":
                return self.insert_new(table)
            case "update":
                where = self.random.choice([rows, one_row])
                return f"UPDATE {name} SET {column} = {self.value(kind)} WHERE {where}"
            case "rekey":
                change = self.random.choice([
                    f"id = -id WHERE {rows}",
                    f"id = {self.fresh_id()} WHERE {one_row}",
                    f"part = {self.part(table)} WHERE {rows}",
                    f"tag = {self.tag(table)} WHERE {rows}",
                ])  # fmt: skip
                return f"UPDATE {name} SET {change}"
            case "delete":
                return f"DELETE FROM {name} WHERE {self.random.choice([f'{rows} AND id % 2 = 0', one_row])}"
            case "reuse":
                old = self.random.randint(1, self.last_id)
                return f"DELETE FROM {name} WHERE abs(id) = {old}; {self.insert(table, [old])}"
            case _:
                return f"TRUNCATE {name}; {self.insert_new(table)}"

    def create_table(self) -> str:
        keyed, partitioned = self.chance(0.7), self.chance(0.35)
        columns = {self.fresh_column(): self.any_type() for _ in range(self.random.randint(1, 6))}
        table = Table(self.fresh("t"), self.random.choice(KEY_TYPES), columns, keyed, "FULL")
        self.tables.append(table)
        definitions = self.definitions(table)
        self.random.shuffle(definitions)
        if keyed:
            keys = ["id, part", "tag, part, id"] + ([] if partitioned else ["id", "id"])
            definitions.append(f"PRIMARY KEY ({self.random.choice(keys)})")
        layout = self.layout() if partitioned else ""
        statements = [f"CREATE TABLE {table.name} ({', '.join(definitions)}) {layout}"]
        if partitioned:
            statements += [self.add_leaf(table) for _ in range(2)]
        elif keyed:
            table.index = self.fresh("i")
            statements.append(f"CREATE UNIQUE INDEX {table.index} ON {table.name} (tag, id)")
        return "; ".join([*statements, self.set_identity(table), self.insert_new(table)])

    def set_identity(self, table: Table) -> str:
        if table.keyed:
            by_index = [f"USING INDEX {table.index}"] if table.index else []
            table.identity = self.random.choice(["DEFAULT", "DEFAULT", "FULL", *by_index])
        relations = list(table.leaves.values()) or [table.name]
        return "; ".join(f"ALTER TABLE {name} REPLICA IDENTITY {table.identity}" for name in relations)

    def add_leaf(self, table: Table) -> str:
        """An empty leaf, or a filled one with its own order of columns."""
        part, leaf = self.random.choice([p for p in PARTS if p not in table.leaves]), self.fresh("leaf")
        table.leaves[part] = leaf
        identity = f"ALTER TABLE {leaf} REPLICA IDENTITY {table.identity}"
        if self.chance(0.5):
            return f"CREATE TABLE {leaf} PARTITION OF {table.name} {self.bound(part)}; {identity}"
        definitions = self.definitions(table)
        self.random.shuffle(definitions)
        return f"""CREATE TABLE {leaf} ({", ".join(definitions)}); {identity};
                   {self.insert_new(table, (part, leaf))};
                   ALTER TABLE {table.name} ATTACH PARTITION {leaf} {self.bound(part)}"""

    def migration(self) -> str:
        table = self.random.choice(self.tables)
        if table.leaves and self.chance(0.5):
            return self.change_leaves(table)
        changes = [self.change_columns, self.set_identity, self.change_tables, self.change_types]
        return self.random.choices(changes, [6, 1, 0 if self.streamed_only else 2, 1])[0](table)

    def change_columns(self, table: Table) -> str:
        before = table.columns.copy()
        statements = self.change_column(table)
        table.former_columns = {
            n: k for n, k in (table.former_columns | before).items() if n not in table.columns
        }
        return statements

    def column_name(self, table: Table, kind: str) -> str:
        """Often one that the table has had with this type, since readers match columns by their names."""
        former = [name for name, had in table.former_columns.items() if had == kind]
        return self.random.choice(former) if former and self.chance(0.8) else self.fresh_column()

    def change_column(self, table: Table) -> str:
        alter, new = f"ALTER TABLE {table.name}", self.fresh_column()
        column, kind = self.random.choice(list(table.columns.items()))
        changes = [
            "add",
            "add",
            "default",
            "drop",
            "again",
            "rename",
            "rename",
            "swap",
            "back",
            "retype",
            "using",
        ]
        match self.random.choice(changes):
            case "back" if table.former_columns:
                new, kind = self.random.choice(list(table.former_columns.items()))
                table.columns[new] = kind
                return f"{alter} ADD {new} {kind}"
            case "swap" if len(table.columns) > 1:
                other = self.random.choice([name for name in table.columns if name != column])
                table.columns[column], table.columns[other] = table.columns[other], kind
                renames = [(column, "aside"), (other, column), ("aside", other)]
                return "; ".join(f"{alter} RENAME {old} TO {name}" for old, name in renames)
            case "default":
                table.columns[new] = kind = self.any_type()
                return (
                    f"{alter} ADD {new} {kind} DEFAULT {self.value(kind)}; {alter} ALTER {new} DROP DEFAULT"
                )
            case "drop" if len(table.columns) > 1:
                del table.columns[column]
                return f"{alter} DROP {column}"
            case "again":
                return f"{alter} DROP {column}; {alter} ADD {column} {kind}"
            case "rename":
                new = self.column_name(table, kind)
                table.columns[new] = table.columns.pop(column)
                return f"{alter} RENAME {column} TO {new}"
            case "retype":
                table.columns[column] = "text"
                return f"{alter} ALTER {column} TYPE text"
            case "using":
                using = f"CASE WHEN {self.some_rows()} THEN {self.value(kind)} ELSE {column} END"
                return f"{alter} ALTER {column} TYPE {kind} USING {using}"
            case _:
                table.columns[new] = self.any_type()
                return f"{alter} ADD {new} {table.columns[new]}"

    def change_leaves(self, table: Table) -> str:
        part, leaf = self.random.choice(list(table.leaves.items()))
        detach = f"ALTER TABLE {table.name} DETACH PARTITION {leaf}"
        changes = ["drop", "detach", "truncate"] + ([] if self.streamed_only else ["add", "add", "return"])
        match self.random.choice(changes):
            case "add" if len(table.leaves) < len(PARTS):
                return self.add_leaf(table)
            case "drop" | "detach" as how if len(table.leaves) > 1:
                del table.leaves[part]
                return f"DROP TABLE {leaf}" if how == "drop" else detach
            case how if how == "truncate" or self.streamed_only:
                return f"TRUNCATE {leaf}"
            case _:
                return f"""{detach}; UPDATE {leaf} SET id = -id WHERE {self.some_rows()};
                           ALTER TABLE {table.name} ATTACH PARTITION {leaf} {self.bound(part)}"""

    def change_tables(self, table: Table) -> str:
        other, old = self.random.choice(self.tables), table.name
        match self.random.choice(["create", "drop", "rename", "swap"]):
            case "drop" if len(self.tables) > 2:
                self.tables.remove(table)
                return f"DROP TABLE {old}"
            case "rename":
                table.name = self.fresh("t")
                return f"ALTER TABLE {old} RENAME TO {table.name}"
            case "swap" if other is not table:
                table.name, other.name = other.name, old
                return f"""ALTER TABLE {old} RENAME TO aside; ALTER TABLE {table.name} RENAME TO {old};
                           ALTER TABLE aside RENAME TO {table.name}"""
            case _:
                return self.create_table()

    def change_types(self, _: Table) -> str:
        if self.chance(0.5):
            return f"ALTER TYPE pair ADD ATTRIBUTE {self.fresh('a')} int"
        position = self.random.randrange(len(self.labels))
        old, self.labels[position] = self.labels[position], self.fresh("label")
        return f"ALTER TYPE mood RENAME VALUE '{old}' TO '{self.labels[position]}'"

    def lone_statement(self) -> str:
        table = self.random.choice(self.tables)
        if self.chance(0.25):
            self.labels.append(self.fresh("label"))
            return f"ALTER TYPE mood ADD VALUE '{self.labels[-1]}'"
        return self.random.choice(["VACUUM FULL {}", "VACUUM {}", "CREATE INDEX ON {} (id)"]).format(
            table.name
        )
