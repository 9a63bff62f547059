"""The kill soak's dynamic tables: two ways to sum the accounts, and one table that reads both."""

from harness import dynamic
from harness.service import Waldelta

SUMS = "sum(a.balance) AS total, sum(a.balance * a.id) AS mark"
TABLES = {
    "by_branch": f"SELECT branch, {SUMS} FROM accounts a GROUP BY 1",
    "by_bucket": f"""SELECT a.id % 50 AS bucket, {SUMS}, max(b.balance) AS richest
                     FROM accounts a JOIN accounts b ON b.id = a.id AND b.balance = a.balance GROUP BY 1""",
    "books": """SELECT one.total, other.total AS other_total, one.mark, other.mark AS other_mark
                FROM (SELECT sum(total) AS total, sum(mark) AS mark FROM by_branch) one,
                     (SELECT sum(total) AS total, sum(mark) AS mark FROM by_bucket) other""",
}


class Diamond:
    """Almost every transfer changes the mark, so two equal marks are those of one moment."""

    def __init__(self, wd: Waldelta, total: int) -> None:
        self.wd, self.total = wd, total
        self.checked = 0
        for name, sql in TABLES.items():
            dynamic.define(wd, name, sql)

    def check_new_versions(self) -> None:
        books = self.wd.location("books")
        for version in range(self.checked, books.open().version() + 1):
            ((total, other_total, mark, other_mark),) = dynamic.rows_of(books.read("deltalake", version))
            assert total == other_total == self.total and mark == other_mark, f"books, version {version}"
            self.checked += 1

    def check_the_end(self) -> None:
        self.check_new_versions()
        dynamic.assert_answers(self.wd)
        for process in self.wd.processes:
            assert "were damaged" not in process.log(), f"a rebuild mended a table: {process.log_file}"
