"""What `run` tells systemd, received on a socket of the test's own."""

import signal
import threading
import time

import pytest

from harness.operating import Endpoints
from harness.proxies import TcpProxy, checkpoints, hold
from harness.system import eventually
from harness.systemd import listening

pytest_plugins = ["harness.store_fixtures"]


@pytest.fixture
def managers():
    with listening() as first, listening() as second:
        yield first, second


def test_writer_and_standby_report_readiness_reloads_health_and_their_end(db, wd, managers):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    processes = []
    for manager, log in zip(managers, ("streaming from", "standing by"), strict=True):
        wd.environment |= manager.variables
        processes.append(wd.spawn("run"))
        eventually("it is ready", manager.states)
        processes[-1].wait_for_log(log)
        manager.wait_for_pings()
        assert any(line.startswith("STATUS=") for line in manager.lines)
        assert manager.states() == ["READY=1"]

    # systemd waits for READY=1 after a reload, also after one that is refused.
    for count, log in ((3, "reloaded the configuration"), (5, "keeping the old configuration")):
        for manager, process in zip(managers, processes, strict=True):
            process.popen.send_signal(signal.SIGHUP)
            eventually("it is ready again", lambda m=manager, count=count: len(m.states()) >= count)
            process.wait_for_log(log)
        (wd.home / "waldelta.toml").write_text("[broken")

    for manager, process in reversed(list(zip(managers, processes, strict=True))):
        process.stop()
        manager.close()
        assert manager.states() == ["READY=1", *["RELOADING=1", "READY=1"] * 2, "STOPPING=1"]


def test_service_that_retries_through_an_outage_keeps_the_watchdog_quiet(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    with listening() as manager, TcpProxy(db.cluster.port) as network:
        wd.environment |= manager.variables
        wd.config |= {"source": {"url": db.url(port=network.port)}, "health": {"timeout": "3s"}}
        service = Endpoints.start(wd)
        service.wait_for("/readyz", 200)

        network.refusing = True
        network.drop()
        service.wait_for("/readyz", 503)
        service.wait_for("/healthz", 503)

        pings = manager.lines.count("WATCHDOG=1")
        eventually("the pings go on", lambda: manager.lines.count("WATCHDOG=1") > pings + 2)


def test_pings_end_while_the_loop_is_stuck_and_resume_with_it(db, wd, proxy):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    with listening() as manager:
        wd.environment |= manager.variables
        wd.config["health"] = {"timeout": "3s"}
        service = wd.start()
        wd.sync()
        manager.wait_for_pings()

        def silent_for_two_periods():
            before = manager.lines.count("WATCHDOG=1")
            time.sleep(0.8)
            return manager.lines.count("WATCHDOG=1") == before

        release = threading.Event()
        proxy.on(checkpoints, hold(release))
        try:
            db.sql("INSERT INTO t VALUES (1)")
            eventually("the watchdog would fire", silent_for_two_periods)
            assert service.running
        finally:
            release.set()
        manager.wait_for_pings()
