"""An `append` table whose files compaction has joined by their row groups."""

from pyarrow import parquet

from harness.oracle import Location
from harness.service import Waldelta
from harness.system import eventually
from harness.targets import configure

# Compaction copies row groups of 32,768 rows or more.
ROWS = 33_000
FILES = 8


def row_groups(table: Location) -> list[list[int]]:
    """The rows in each row group of each file, sorted."""
    footers = [parquet.read_metadata(file) for file in table.open().file_uris()]
    return sorted(sorted(it.row_group(n).num_rows for n in range(it.num_row_groups)) for it in footers)


def build(wd: Waldelta) -> None:
    """The table is `t`. Its ids count from 0, and each commit has a day and a price of its own."""
    wd.db.sql("CREATE TABLE t (id int, shop text, v text, day date, price numeric(30,2), score float8)")
    configure(wd, "t", mode="append", partition_by=["shop"])
    service = wd.start()
    wd.sync()
    for number in range(FILES):
        wd.db.sql(f"""INSERT INTO t SELECT n, 'a', 'v' || nullif(n, 7), '1500-01-01'::date + {number},
                                           {number - 3}, CASE n WHEN 5 THEN 'NaN' ELSE 0.5::float8 END
                      FROM generate_series({number * ROWS}, {(number + 1) * ROWS - 1}) n""")
        wd.sync()
    eventually("the files are joined", lambda: len(wd.location("t").open().file_uris()) == 1)
    service.stop()
    assert row_groups(wd.location("t")) == [[ROWS] * FILES]
