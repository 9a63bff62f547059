"""`status`, `check` and `run` name a lake or a cache that is full, and nothing is lost."""

import contextlib
import os
import re
import subprocess

import pytest

from harness.faults import wait_until_slots_are_free
from harness.operating import Check
from harness.proxies import fail, writes
from harness.scenarios import churn, create
from harness.system import eventually

pytest_plugins = ["harness.store_fixtures"]

AS_ROOT = [] if os.geteuid() == 0 else ["sudo"]


class SmallDisk:
    def __init__(self, folder):
        self.ballast = folder / "ballast"

    def fill(self):
        with contextlib.suppress(OSError), self.ballast.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def free(self):
        self.ballast.unlink()


@pytest.fixture(params=["lake", "cache"])
def disk(request, wd):
    """Gives the lake or the cache a file system of its own, of 8 MiB."""
    folder = getattr(wd, request.param)
    folder.mkdir()
    subprocess.run([*AS_ROOT, "mount", "-t", "tmpfs", "-o", "size=8m,mode=1777", "tmpfs", folder], check=True)
    yield request.param, SmallDisk(folder)
    subprocess.run([*AS_ROOT, "umount", "--lazy", folder], check=True)


@pytest.mark.long
def test_running_service_is_shown_as_running_with_the_full_disk_and_recovers(db, wd, disk):
    name, small = disk
    create(db, "t")
    service = wd.start()
    wd.sync()

    small.fill()
    db.sql(churn("t"))
    eventually("it has tried several times", lambda: service.log().count("retrying") > 3)

    eventually("it is seen to run", lambda: wd.status()["running"])
    assert re.search(f"{name} .*full", wd.status()["problem"])
    assert Check(wd).subjects("error") == {name} and "full" in Check(wd).says(name)
    small.free()
    wd.assert_equal("t")
    assert wd.status()["problem"] is None and wd.copies("t") == 1


@pytest.mark.long
def test_start_on_a_full_disk_names_it_and_loses_nothing(db, wd, disk):
    name, small = disk
    create(db, "t")
    wd.once()
    db.sql(churn("t"))
    small.fill()

    error = wd.once(code=1).splitlines()[-1]

    assert name in error and re.search("full|No space", error) and "credentials" not in error
    wait_until_slots_are_free(db)
    assert wd.status()["running"] is False
    small.free()
    wd.assert_equal("t")


@pytest.mark.long
def test_store_that_is_full_is_named_by_a_status_that_cannot_see_its_disk(db, wd, proxy):
    create(db, "t")
    service = wd.start()
    wd.sync()

    rule = proxy.on(writes(), fail(507, "XMinioStorageFull"))
    db.sql(churn("t"))
    service.wait_for_log("retrying;")
    status = eventually("status has the cause", lambda: (now := wd.status())["problem"] and now)

    assert status["running"] and "the lake is full" in status["problem"]
    rule.lift()
    wd.assert_equal("t")
