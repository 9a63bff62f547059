"""Counts the rows that waldelta reads from the source, by Postgres's own statistics."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from harness.postgres import PASSWORD
from harness.service import Waldelta
from harness.system import eventually


class Reads:
    """Has waldelta log in under a role of its own, which is the only one that the statistics count."""

    def __init__(self, wd: Waldelta) -> None:
        self.wd, self.role = wd, f"counted_in_{wd.db.name}"
        self.has_counted = False
        wd.db.sql(f"""CREATE ROLE {self.role} SUPERUSER LOGIN PASSWORD '{PASSWORD}';
                      ALTER ROLE {self.role} SET track_counts = on;
                      ALTER DATABASE {wd.db.name} SET track_counts = off""")
        wd.db.close()
        wd.config["source"]["url"] = wd.db.url(self.role)

    def so_far(self) -> Counter[str]:
        """By table, those of public by their bare names. waldelta must not be running."""
        db, connected = self.wd.db, "SELECT count(*) FROM pg_stat_activity WHERE usename = %s"
        eventually("its connections have ended", lambda: not db.value(connected, [self.role]))
        # Postgres 14 answers from a file of statistics that may be half a second old.
        if db.cluster.version == 14:
            time.sleep(0.6)
        query = (
            "SELECT relid::regclass::text, seq_tup_read + coalesce(idx_tup_fetch, 0) FROM pg_stat_user_tables"
        )
        return +Counter(dict(db.sql(query)))

    @contextlib.contextmanager
    def during(self, *, running: bool) -> Iterator[Counter[str]]:
        """Brings the lake up to date before the block and after it, and then has what was read in between."""
        self.wd.once()
        self.has_counted |= bool(self.so_far())
        assert self.has_counted, "the first copy was not counted"
        self.wd.db.sql("SELECT pg_stat_reset()")
        process = self.wd.start() if running else None
        read: Counter[str] = Counter()
        yield read
        self.wd.sync()
        if process:
            process.stop()
        read.update(self.so_far())
