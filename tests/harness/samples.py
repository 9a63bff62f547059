"""Postgres's types, each with its Delta type and with values at its edges."""

from dataclasses import dataclass

USER_TYPES = """
    CREATE TYPE mood AS ENUM ('ok', 'so, so', 'NULL', '', 'a "b"');
    CREATE TYPE pair AS (a int, b text);
    CREATE TYPE nest AS (p pair, at timestamptz, list int[], bin bytea);
    CREATE TYPE span AS RANGE (subtype = float8);
    CREATE DOMAIN positive int CHECK (VALUE > 0);
    CREATE DOMAIN price numeric(8,2);
    CREATE DOMAIN discount price;
    CREATE DOMAIN numbers int[]"""


@dataclass(frozen=True)
class Sample:
    postgres: str
    delta: str
    texts: tuple[str, ...]

    def literals(self) -> list[str]:
        """Each value as an SQL expression."""
        return ["'" + text.replace("'", "''") + f"'::{self.postgres}" for text in self.texts]


def sample(postgres: str, delta: str, *texts: str) -> Sample:
    return Sample(postgres, delta, texts)


def text(postgres: str, *texts: str) -> Sample:
    return Sample(postgres, "string", texts)


AWKWARD = ("", " ", r"\N", "NULL", "\\", r"\.", "a\tb\nc\r\nd\b\f\v\x01", "'\"{,}", "é漢😀", "x" * 300)
FLOATS = ("0", "-0", "0.1", "NaN", "Infinity", "-Infinity")
TIMESTAMPS = (
    "2024-02-29 12:34:56.789012", "1969-12-31 23:59:59.999999", "1582-10-10 00:00:00.5",
    "0001-01-01 00:00", "9999-12-31 23:59:59.999999",
    "infinity", "-infinity", "0044-03-15 12:00 BC", "10000-01-01 00:00", "294276-12-31 23:59:59",
)  # fmt: skip

NUMBERS = [
    sample("bool", "boolean", "t", "f"),
    sample("int2", "short", "0", "-32768", "32767"),
    sample("int4", "integer", "0", "-2147483648", "2147483647"),
    sample("int8", "long", "0", "-9223372036854775808", "9223372036854775807"),
    sample("oid", "long", "0", "4294967295"),
    sample("float4", "float", *FLOATS, "1e-45", "3.4028235e38", "16777217"),
    sample("float8", "double", *FLOATS, "5e-324", "1.7976931348623157e308", "0.30000000000000004"),
    sample("numeric(5,2)", "decimal(5,2)", "0", "-0.01", "999.99", "-999.99", "NaN"),
    sample("numeric(18)", "decimal(18,0)", "0", "9" * 18, "-" + "9" * 18),
    sample("numeric(38,0)", "decimal(38,0)", "9" * 38, "-" + "9" * 38, "NaN"),
    sample("numeric(38,38)", "decimal(38,38)", "0", "1e-38", "-0." + "9" * 38),
    text("numeric(39,0)", "1", "9" * 39),
    text("numeric(60,4)", "1.5", "-1e55", "NaN"),
    text("numeric", "0", "1.10", "1e70", "-1e-70", "NaN", "Infinity", "-Infinity"),
    sample("money", "decimal(19,2)", "0", "-1234.56", "92233720368547758.07", "-92233720368547758.08"),
]

TIMES = [
    sample(
        "date", "date", "2024-02-29", "1969-12-31", "1582-10-10", "0001-01-01", "9999-12-31",
        "infinity", "-infinity", "0001-12-31 BC", "4713-01-01 BC", "10000-01-01", "5874897-12-31",
    ),
    sample("timestamp", "timestamp_ntz", *TIMESTAMPS),
    sample("timestamp(0)", "timestamp_ntz", "2024-01-01 00:00:00.6"),
    sample(
        "timestamptz", "timestamp", *(t if "inf" in t or "BC" in t else f"{t}+00" for t in TIMESTAMPS),
        "2024-06-01 12:00+05:45", "1883-01-01 00:00 America/New_York", "9999-12-31 23:00-02",
    ),
    text("time", "00:00", "23:59:59.999999", "24:00"),
    text("timetz", "12:00+05:45", "24:00-15:59"),
    text("interval", "0", "1 year -2 mons 3 days -04:05:06.7", "-1 day +25 hours", "178000000 years"),
    text("interval year to month", "1-2"),
]  # fmt: skip

STRINGS = [
    text("text", *AWKWARD),
    text("varchar(400)", *AWKWARD),
    text("char(5)", "", "a", "é漢😀", "abcde"),
    text('"char"', "a", "", "\\"),
    text("name", "", "Some Name"),
    sample("bytea", "binary", "", r"\x00", r"\x5c4e", r"\xff00090a0d5c", r"\x" + "ab" * 300),
    text("uuid", "00000000-0000-0000-0000-000000000000", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"),
    text("json", "null", '""', '{"b": 1,\n\t"a": 1.0, "a": 1e400}', r'"\u0000\\N"'),
    text("jsonb", "null", '"null"', "[]", r'{"b": "\t\"é", "a": [1.10, null]}'),
    text("jsonpath", "$.a[*] ? (@ > 1)"),
    text("xml", '<a b="c">\n\t&amp;</a>', "plain"),
    text("bit(3)", "000", "101"),
    text("varbit", "", "0", "1" * 70),
    text("tsvector", "", "a:1A 'b c':2"),
    text("tsquery", "a & !(b | c:*)", "a <-> b"),
]

SHAPES = [
    text("inet", "192.0.2.1", "192.0.2.1/24", "2001:db8::1"),
    text("cidr", "192.0.2.0/24", "2001:db8::/32"),
    text("macaddr", "08:00:2b:01:02:03"),
    text("macaddr8", "08:00:2b:01:02:03:04:05"),
    text("point", "(0.1,-2)", "(NaN,Infinity)"),
    text("line", "{1,2,3}"),
    text("lseg", "[(0,0),(1,1)]"),
    text("box", "(1,1),(0,0)", "(0.30000000000000004,2),(-1,-1)"),
    text("path", "[(0,0),(1,1)]", "((0,0),(1,1),(2,0))"),
    text("polygon", "((0,0),(1,1),(2,0))"),
    text("circle", "<(0,0),1.5>"),
    text("int4range", "empty", "[1,5]", "(,)"),
    text("int8range", "[1,)"),
    text("numrange", "(1.10,1e40]"),
    text("daterange", "[2024-01-31,infinity)"),
    text("tsrange", "[2024-01-31 12:00,)"),
    text("tstzrange", "[2024-01-31 12:00+02,2025-01-01 00:00+00)"),
    text("int4multirange", "{}", "{[1,2],[5,9)}"),
    text("int8multirange", "{[1,)}"),
    text("nummultirange", "{(1.10,2]}"),
    text("datemultirange", "{[2024-01-31,2024-02-01]}"),
    text("tsmultirange", "{[2024-01-31 12:00,)}"),
    text("tstzmultirange", "{[2024-01-31 12:00+02,)}"),
]

SYSTEM = [
    text("pg_lsn", "0/0", "FFFFFFFF/FFFFFFFF"),
    text("tid", "(4294967295,1)"),
    text("xid", "4294967295"),
    text("xid8", "9223372036854775807"),
    text("cid", "7"),
    text("pg_snapshot", "10:20:10,14"),
    text("txid_snapshot", "10:20:"),
    text("refcursor", "a cursor"),
    text("aclitem", "postgres=r/postgres"),
    text("int2vector", "1 2 3"),
    text("oidvector", "1 2 3"),
    text("regclass", "pg_class", "pair"),
    text("regtype", "int4", "mood"),
    text("regproc", "now"),
    text("regprocedure", "abs(int4)"),
    text("regoper", "||/"),
    text("regoperator", "+(int4,int4)"),
    text("regconfig", "english"),
    text("regdictionary", "simple"),
    text("regnamespace", "public"),
    text("regrole", "postgres"),
    text("regcollation", '"C"'),
]

DEFINED = [
    text("mood", "ok", "so, so", "NULL", "", 'a "b"'),
    text("pair", "(1,a)", "(,)", '(1,"")', r'(2,"a ""b"", \\c")'),
    text("nest", r'("(1,a)","2024-01-31 12:00+02","{1,NULL}","\\x00ff")'),
    text("span", "[0.1,0.30000000000000004)"),
    sample("positive", "integer", "1"),
    sample("price", "decimal(8,2)", "1.5", "NaN"),
    sample("discount", "decimal(8,2)", "-0.01", "NaN"),
    sample("numbers", "array<integer>", "{}", "{1,NULL}"),
]

ARRAYS = [
    sample(
        "int4[]", "array<integer>",
        "{}", "{NULL}", "{1,NULL,3}", "{{1,2},{3,4}}", "{{{1}}}", "[0:1]={1,2}", "[-2:-2][3:4]={{1,2}}",
    ),
    sample(
        "text[]", "array<string>",
        '{""}', '{NULL,"NULL",null,"null"}', r'{"a,b","{c}"," d ","\"","\\","\\N"}', '{"a\tb\nc",a;b,é}',
        "{{a},{b}}", '[2:2]={"[1:1]={x}"}',
    ),
    sample("box[]", "array<string>", "{(1,1),(0,0);NULL;(3,3),(2,2)}", "{{(1,1),(0,0)};{(3,3),(2,2)}}"),
    sample("mood[]", "array<string>", '{ok,"so, so","NULL",NULL,""}', "{{ok},{ok}}"),
    sample("numeric(5,2)[]", "array<decimal(5,2)>", "{1.5,NULL}", "{1.5,NaN}"),
    sample("date[]", "array<date>", "{2024-01-31}", "{2024-01-31,infinity}"),
]  # fmt: skip

GROUPS = {
    "numbers": NUMBERS,
    "times": TIMES,
    "strings": STRINGS,
    "shapes": SHAPES,
    "system": SYSTEM,
    "defined": DEFINED,
    "arrays": ARRAYS,
}
