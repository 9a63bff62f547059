"""What every way of installing waldelta must give."""

from pathlib import Path

import pytest

from harness.service import Waldelta
from harness.system import ROOT


def assert_replicates(binary: Path, wd: Waldelta) -> None:
    """`binary` copies a table and applies a change, with no help from the checkout."""
    assert not binary.resolve().is_relative_to(ROOT)
    wd.environment = {"HOME": str(wd.home)}
    # The state store's migrations are files of the checkout, which must have been built in.
    wd.config["state"] = {"url": wd.db.url()}
    wd.db.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WALDELTA_BIN", str(binary))
        patch.chdir(wd.home)
        wd.assert_equal("t")
        wd.db.sql("UPDATE t SET v = 'c' WHERE id = 1; DELETE FROM t WHERE id = 2")
        wd.assert_equal("t")
