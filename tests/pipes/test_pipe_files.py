"""Each file is loaded once."""

import os
import shutil

import pytest

from harness.faults import kill_at
from harness.pipes import FilePipe, Pipe, lines
from harness.proxies import HttpProxy, after, writes

pytest_plugins = ["harness.store_fixtures"]


def test_each_file_is_loaded_once_whatever_its_name_or_time(wd):
    pipe = FilePipe(wd, files={"pattern": "**/*.json"}, source_columns=True)
    pipe.load([{"id": 1}], "m.json")
    os.utime(pipe.put("2020/a b%20'.JSON", [{"id": 2}, {"id": 3}]), (0, 0))
    for passed_over in ("x.txt", ".hidden.json", "_temporary/a.json", "a.json.tmp"):
        pipe.put(passed_over, [{"id": 0}])
    wd.once()
    version = pipe.status()["version"]
    shutil.rmtree(wd.cache)
    wd.once()
    assert pipe.status()["version"] == version

    (pipe.folder / "m.json").unlink()
    wd.once()
    pipe.load([{"id": 1}], "m.json")

    name = "2020/a b%20'.JSON"
    assert pipe.rows("id", "_file", "_row") == [(1, "m.json", 1), (2, name, 1), (3, name, 2)]


@pytest.mark.parametrize(
    ("on_change", "code", "expected"),
    [
        ("stop", 3, [1, 2, 4]),
        ("replace", 0, [2, 3, 4]),
        ("append", 0, [1, 2, 3, 4]),
        ("ignore", 0, [1, 2, 4]),
    ],
)
def test_an_overwritten_file_follows_on_change(wd, on_change, code, expected):
    pipe = FilePipe(wd, files={"on_change": on_change})
    pipe.put("b", [{"id": 2}])
    pipe.load([{"id": 1}], "a")
    pipe.put("a", [{"id": 3}])

    for _ in range(2):
        log = pipe.load([{"id": 4}], "c", code)
        assert pipe.rows("id") == expected
        assert ("files.on_change" in log) == (on_change == "stop")


@pytest.mark.long
def test_a_kill_at_any_write_to_the_store_loses_and_doubles_nothing(wd, minio):
    with HttpProxy(minio.port) as proxy:
        bucket = minio.attach(wd, proxy.port)
        pipe = Pipe(wd, files={"url": f"s3://{bucket}/drop"})
        wd.once()
        points = ["loaded-files", "t_rejected/wd-", "t_rejected/_delta_log", "raw/t/wd-", "raw/t/_delta_log"]
        for number, point in enumerate(points):
            minio.signed("PUT", f"/{bucket}/drop/{number}", lines([{"id": number}]) + b"broken")
            kill_at(wd, proxy, after, writes(point), "run")
            wd.once()

            assert pipe.rows("id") == list(range(number + 1)), point
            assert len(pipe.rejected()) == number + 1, point
        minio.signed("PUT", f"/{bucket}/drop/0", lines([{"id": 9}]))
        assert "has changed" in wd.once(code=3)


def test_a_resync_loads_afresh_and_needs_consent_to_lose_rows(wd):
    pipe = FilePipe(wd)
    pipe.put("a", '{"id": 1}\nbroken')
    pipe.load([{"id": 2}], "b")
    pipe.options["source_columns"] = True
    assert "waldelta resync raw.t" in wd.once(code=3)

    assert "loaded afresh" in wd.run("resync", "raw.t").stdout
    assert (pipe.rows("id", "_file"), len(pipe.rejected())) == ([(1, "a"), (2, "b")], 1)

    (pipe.folder / "a").unlink()
    assert "--discard-history" in wd.run("resync", "raw.t", code=3).stderr
    assert pipe.rows("id") == [1, 2]
    wd.run("resync", "raw.t", "--discard-history")
    wd.once()
    assert (pipe.rows("id"), pipe.rejected()) == ([2], [])


def test_a_range_is_backfilled_in_one_commit_beside_the_service(wd):
    pipe = FilePipe(wd, exclude_columns=["v"])
    pipe.load([{"id": n, "v": n} for n in range(4)])
    del pipe.options["exclude_columns"]
    wd.spawn("run")
    wd.sync()
    version = pipe.status()["version"]

    wd.run("resync", "raw.t", "--range", "id=1..3")

    assert pipe.rows("id", "v") == [(0, None), (1, 1), (2, 2), (3, None)]
    assert pipe.status()["version"] == version + 1
    assert "--range needs a column" in wd.run("resync", "raw.t", "--range", "other=1..", code=3).stderr
    pipe.put("later", [{"id": 4}])
    wd.sync()
    assert pipe.rows("id") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("format", "words"), [(1, "is damaged"), (2, "Upgrade waldelta")])
def test_a_damaged_or_newer_record_of_files_stops_the_pipe(wd, format, words):
    pipe = FilePipe(wd)
    pipe.load([{"id": 1}])
    next(wd.lake.rglob("*.files")).write_bytes(b"WDFL" + format.to_bytes(4, "little") + bytes(40))

    assert words in wd.once(code=3)
    wd.run("resync", "raw.t", "--discard-history")
    wd.once()
    assert pipe.rows("id") == [1]


def test_a_folder_that_moves_is_not_loaded_again(wd):
    pipe = FilePipe(wd)
    pipe.load([{"id": 1}], "2026/a.json")
    pipe.folder = pipe.folder.rename(wd.home / "moved")
    pipe.options["files"]["url"] = str(pipe.folder)
    pipe.load([{"id": 2}], "2026/b.json")
    pipe.options["files"]["url"] += "/2026"

    assert "files.url" in wd.once(code=3)
    assert pipe.rows("id") == [1, 2]


def test_status_follows_a_resync_that_leaves_no_column(wd):
    pipe = FilePipe(wd)
    pipe.load([{"id": 1}], "a.json")
    (pipe.folder / "a.json").unlink()
    wd.run("resync", pipe.name, "--discard-history")

    assert pipe.status()["rows"] == 0


@pytest.mark.parametrize("on_change", ["stop", "ignore", "replace"])
def test_another_folder_with_the_same_names_is_never_taken_for_the_old_one(wd, on_change):
    pipe = FilePipe(wd, files={"on_change": on_change})
    pipe.load([{"id": 1}], "part.json")
    pipe.folder = wd.home / "other"
    pipe.options["files"]["url"] = str(pipe.folder)

    assert "resync" in pipe.load([{"id": 2}], "part.json", code=3)
    assert pipe.rows("id") == [1]
