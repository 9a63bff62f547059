"""Compaction copies the large row groups of a table that only grows, and encodes all other rows again."""

import json

import pytest
from pyarrow import parquet

from harness import joined
from harness.commit_log import CommitLog, statistics
from harness.joined import FILES, ROWS, row_groups
from harness.oracle import READERS
from harness.pipes import HttpPipe
from harness.system import eventually


@pytest.mark.long
def test_a_joined_file_has_every_row_and_true_statistics_and_can_lose_a_row(wd):
    joined.build(wd)

    wd.assert_equal("t")
    log = CommitLog(wd.lake / "public/t")
    (add,) = next(it for it in log.commits() if it.kind == "compact").actions("add")
    found = statistics(add)
    assert (add["partitionValues"], found["numRecords"]) == ({"shop": "a"}, FILES * ROWS)
    assert found["minValues"] == {"id": 0, "v": "v0", "day": "1500-01-01", "price": -3}
    assert found["maxValues"] == {"id": FILES * ROWS - 1, "v": "v99999", "day": "1500-01-08", "price": 4}
    assert found["nullCount"] == {"id": 0, "v": 1, "day": 0, "price": 0}

    wd.db.sql("DELETE FROM t WHERE id = 100000")
    wd.run("maintain", "--erase", "v=v100000")
    left = [parquet.read_table(file, columns=["id"])["id"] for file in wd.lake.glob("public/t/*.parquet")]
    assert sorted(n for ids in left for n in ids.to_pylist()) == [
        n for n in range(FILES * ROWS) if n != 100_000
    ]


def test_files_with_few_rows_other_columns_or_rescued_values_are_encoded_again(new_waldelta):
    pipe = HttpPipe(new_waldelta(None))
    pipe.start()
    counts, sent = [ROWS, ROWS, ROWS, 5, ROWS, ROWS, ROWS, ROWS], []
    for number, count in enumerate(counts):
        # The first request lacks a nested field, and the fifth has a value that does not fit.
        user = {"tags": [number, None]} | ({"vip": True} if number else {})
        records = [{"id": len(sent) + n, "user": user, "n": number} for n in range(count)]
        records[0]["n"] = "four" if number == 4 else number
        assert pipe.post(records)[0] == 200
        sent += [(it["id"], {"vip": None} | user) for it in records]

    eventually("the files are compacted", lambda: len(pipe.location().open().file_uris()) < FILES)

    # All but the first, the fourth and the fifth are joined.
    assert [ROWS] * 5 in row_groups(pipe.location())
    for reader in READERS:
        assert pipe.rows("id", "user", reader=reader) == sent, reader
    rescued = pipe.location().query("SELECT _rescued FROM t WHERE _rescued IS NOT NULL")[0].to_pylist()
    assert [json.loads(it) for it in rescued] == [{"n": "four"}]
