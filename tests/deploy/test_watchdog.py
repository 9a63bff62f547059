"""When systemd's watchdog would restart the service."""

import time

import pytest

from harness.system import eventually
from harness.systemd import listening


@pytest.fixture
def manager():
    with listening() as one:
        yield one


def test_pings_end_while_there_is_no_progress_and_resume_with_it(new_cluster, new_waldelta, manager):
    cluster = new_cluster()
    wd = new_waldelta(cluster.create_database("shop"))
    wd.db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    wd.config["health"] = {"timeout": "3s"}
    wd.environment |= manager.variables
    service = wd.spawn("run")
    manager.wait_for_pings()
    service.wait_for_log("streaming from")

    def silent_for_two_periods():
        before = manager.lines.count("WATCHDOG=1")
        time.sleep(0.8)
        return manager.lines.count("WATCHDOG=1") == before

    cluster.stop("immediate")
    eventually("the watchdog would fire", silent_for_two_periods)
    assert service.running

    cluster.start()
    manager.wait_for_pings()
