"""Seeded queries over three small tables, and changes to those.

Values come from small ranges and are often NULL, so that groups empty and joins find none or many.
Each query has one right answer: every order that matters is total.
"""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

TABLES = ("a", "b", "c")
COLUMNS = "k int, j bigint, n numeric(8,2), s text"
SCHEMA = f"""
    CREATE TABLE a (id serial PRIMARY KEY, {COLUMNS});
    CREATE TABLE b (id serial PRIMARY KEY, {COLUMNS});
    CREATE TABLE c (id serial, {COLUMNS});
    ALTER TABLE c REPLICA IDENTITY FULL"""


def values(random: Random) -> list[str]:
    drawn = [random.randrange(6), random.randrange(4), random.randrange(-300, 900) / 4, random.choice("xyz")]
    return ["NULL" if random.random() < 0.15 else repr(value) for value in drawn]


def inserts(random: Random, table: str, count: int) -> str:
    rows = ", ".join(f"({', '.join(values(random))})" for _ in range(count))
    return f"INSERT INTO {table} (k, j, n, s) VALUES {rows}"


def change(random: Random) -> str:
    table, column = random.choice(TABLES), random.randrange(4)
    where = random.choice([f"id % 7 = {random.randrange(7)}", f"k = {random.randrange(6)}", "j IS NULL"])
    statements = {
        inserts(random, table, random.randint(1, 6)): 8,
        f"UPDATE {table} SET {'kjns'[column]} = {values(random)[column]} WHERE {where}": 8,
        f"DELETE FROM {table} WHERE {where}": 4,
        "INSERT INTO c SELECT * FROM c ORDER BY id, k, j, n, s LIMIT 2": 1,
        f"DELETE FROM {table}": 0.3,
        f"TRUNCATE {table}": 0.3,
    }
    return random.choices(list(statements), list(statements.values()))[0]


@dataclass
class Queries:
    """Every query has the columns k and j, which are integers, n, a numeric, and s, a text."""

    random: Random
    tables: list[str]

    def pick(self, *options: str) -> str:
        return self.random.choice(options)

    def key(self, alias: str) -> str:
        return self.pick(*[f"{alias}.k", f"{alias}.j"] * 3, f"{alias}.k % 3", f"coalesce({alias}.j, 0)")

    def predicate(self, alias: str) -> str:
        number = self.random.randrange(5)
        return self.pick(
            f"{alias}.k <> {number}",
            f"{alias}.j IS NOT NULL",
            f"({alias}.n > {number * 20} OR {alias}.s = 'x')",
            f"{alias}.s IS DISTINCT FROM 'y'",
            f"{alias}.k IN (1, 2, {number})",
            f"({alias}.j <> 0 AND {alias}.k / nullif({alias}.j, 0) < 3)",
        )

    def link(self, left: str, right: str) -> str:
        equal = f"{self.key(left)} = {self.key(right)}"
        return self.pick(
            equal,
            equal,
            f"{equal} AND {left}.s = {right}.s",
            f"{equal} AND {left}.n < {right}.n",
            f"{equal} AND {self.predicate(self.pick(left, right))}",
            f"{equal} AND {left}.s IS NOT DISTINCT FROM {right}.s",
        )

    def query(self, depth: int) -> str:
        if depth == 0:
            return f"SELECT k, j, n, s FROM {self.random.choice(self.tables)}"
        unary: list[Callable[[str], str]] = [self.filter, self.aggregate, self.aggregate, self.window]
        unary += [self.distinct, self.limit, self.unnest]
        binary: list[Callable[[str, str], str]] = [self.join, self.join, self.set_operation]
        binary += [self.condition, self.scalar, self.lateral]
        first = f"({self.query(depth - 1)})"
        if self.random.random() < 0.5:
            return self.random.choice(unary)(first)
        second = f"({self.query(self.random.randrange(depth))})"
        return self.random.choice(binary)(*self.random.sample([first, second], 2))

    def filter(self, source: str) -> str:
        return f"SELECT {self.key('t')} AS k, j, n + k AS n, s FROM {source} t WHERE {self.predicate('t')}"

    def aggregate(self, source: str) -> str:
        count = self.pick("count(*)", "count(DISTINCT j)", "count(n) FILTER (WHERE s = 'x')", "max(j)")
        total = self.pick(
            "sum(n)",
            "min(n)",
            "max(n)",
            "round(avg(n), 2)",
            "sum(DISTINCT n)",
            "sum(n::float8)::numeric(18,2)",
        )
        text = self.pick(
            "min(s)", "max(s)", "left(string_agg(s, '' ORDER BY j, s), 3)", "count(DISTINCT s)::text"
        )
        having = self.pick("", "", "HAVING count(*) > 1")
        key, text, by = self.random.choice(
            [
                (self.key("t"), text, "GROUP BY 1"),
                ("k", "s", "GROUP BY k, s"),
                ("k", "s", self.pick("GROUP BY ROLLUP (k, s)", "GROUP BY GROUPING SETS ((k), (s))")),
                ("min(k)", text, ""),
            ]
        )
        return f"SELECT {key} AS k, {count} AS j, {total} AS n, {text} AS s FROM {source} t {by} {having}"

    def window(self, source: str) -> str:
        part = self.pick("PARTITION BY k", "PARTITION BY k, s", "PARTITION BY j % 2", "")
        total = f"{part} ORDER BY n, k, j, s"
        number = self.pick(f"row_number() OVER ({total})", f"rank() OVER ({part} ORDER BY j DESC)", "j")
        amount = self.pick(
            f"sum(n) OVER ({part} ORDER BY j)",
            f"max(n) OVER ({part})",
            f"sum(n) OVER ({part} ORDER BY j RANGE BETWEEN 1 PRECEDING AND 1 FOLLOWING)",
            f"lag(n, 1, 0) OVER ({total})",
            f"min(n) OVER ({total} ROWS 2 PRECEDING)",
        )
        top = self.pick("", "WHERE j <= 2")
        return f"SELECT * FROM (SELECT k, {number} AS j, {amount} AS n, s FROM {source} t) w {top}"

    def distinct(self, source: str) -> str:
        return self.pick(
            f"SELECT DISTINCT k, j, 1.5 AS n, s FROM {source} t",
            f"SELECT DISTINCT ON (k) k, j, n, s FROM {source} t ORDER BY k, n DESC, j, s",
        )

    def limit(self, source: str) -> str:
        offset = self.pick("", "OFFSET 2")
        return f"SELECT * FROM {source} t ORDER BY n DESC NULLS LAST, k, j, s LIMIT 7 {offset}"

    def unnest(self, source: str) -> str:
        elements = self.pick("unnest(ARRAY[t.k, t.j])", "generate_series(1, t.k % 3)")
        join = self.pick(f", {elements} e", f"LEFT JOIN {elements} e ON true")
        return f"SELECT e AS k, j, n, s FROM {source} t {join}"

    def join(self, left: str, right: str) -> str:
        kind = self.pick("JOIN", "JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN")
        outputs = f"{self.pick('l.k', 'r.k', 'coalesce(l.k, r.k)')} AS k, {self.pick('l', 'r')}.j, r.n, l.s"
        return f"SELECT {outputs} FROM {left} l {kind} {right} r ON {self.link('l', 'r')}"

    def set_operation(self, left: str, right: str) -> str:
        operator = f"{self.pick('UNION', 'INTERSECT', 'EXCEPT')} {self.pick('', 'ALL')}"
        return f"SELECT k, j, 1.0 AS n, s FROM {left} l {operator} SELECT k, j, 1 AS n, s FROM {right} r"

    def condition(self, left: str, right: str) -> str:
        where = self.pick("", f"WHERE {self.predicate('r')}", "WHERE r.s = l.s")
        test = self.pick(
            f"EXISTS (SELECT FROM {right} r WHERE {self.link('l', 'r')})",
            f"l.k IN (SELECT r.j FROM {right} r {where})",
            f"(l.k, l.s) IN (SELECT r.j, r.s FROM {right} r)",
            f"l.n > {self.pick('ANY', 'ALL')} (SELECT r.n FROM {right} r {where})",
            f"EXISTS (SELECT FROM {right} r WHERE {self.predicate('r')})",
        )
        return self.pick(
            f"SELECT * FROM {left} l WHERE {test}",
            f"SELECT * FROM {left} l WHERE NOT ({test})",
            f"SELECT * FROM {left} l WHERE l.j = 1 OR {test}",
            f"SELECT k, j, n, ({test})::text AS s FROM {left} l",
        )

    def scalar(self, left: str, right: str) -> str:
        where = self.pick("", "WHERE r.k = l.k", f"WHERE {self.link('l', 'r')}", "WHERE r.j < l.k")
        value = self.pick(
            f"SELECT {self.pick('count(*)', 'max(r.n)', 'sum(r.n) + l.j')} FROM {right} r {where}",
            f"SELECT r.n FROM {right} r {where} ORDER BY r.j, r.n LIMIT 1",
        )
        return self.pick(
            f"SELECT k, j, ({value})::numeric(18,2) AS n, s FROM {left} l",
            f"SELECT * FROM {left} l WHERE n >= ({value})",
        )

    def lateral(self, left: str, right: str) -> str:
        inner = self.pick(
            f"SELECT r.n FROM {right} r WHERE {self.link('l', 'r')} ORDER BY r.n LIMIT 2",
            f"SELECT sum(r.n) AS n FROM {right} r WHERE r.k = l.k GROUP BY r.s",
            f"SELECT l.n UNION SELECT r.n FROM {right} r WHERE r.k = l.j",
        )
        join = self.pick("JOIN", "LEFT JOIN")
        return f"SELECT l.k, l.j, x.n, l.s FROM {left} l {join} LATERAL ({inner}) x ON true"
