"""Counts the requests that the service sends to an object store. `docs/costs.md` has the results."""

import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import unquote

from harness.faults import write_elsewhere
from harness.operating import Endpoints
from harness.postgres import Cluster
from harness.proxies import HttpProxy, Request, commits
from harness.scenarios import create
from harness.service import Waldelta
from harness.stores import Minio

COMMITS = 100
IDLE_SECONDS = 240
METHODS = ("PUT", "LIST", "GET", "HEAD", "DELETE")


def classify(request: Request) -> tuple[str, str]:
    """What the request is for, and how a price list would name it."""
    if "?delete" in request.target:
        return "deleting", "DELETE"
    method = "LIST" if "list-type" in request.target else request.method.replace("POST", "PUT")
    folder = re.search(r"_delta_log|_waldelta/\w+/(\w+)", unquote(request.target))
    return (folder[1] or "log" if folder else "data"), method


@contextmanager
def counting(proxy: HttpProxy, title: str) -> Iterator[None]:
    first = len(proxy.requests)
    yield
    requests = proxy.requests[first:]
    counts = Counter(map(classify, requests))
    print(f"{title}: {sum(map(commits('t'), requests))} Delta commits, compactions included")
    for part in sorted({part for part, _ in counts}):
        print(f"  {part:14}", *(f"{method} {counts[part, method]:<5}" for method in METHODS), flush=True)


def commit_each(wd: Waldelta, proxy: HttpProxy, statement: str) -> None:
    """One batch for each statement. `waldelta wait` would add requests of its own."""
    batches = proxy.on(commits("t", "batch"), lambda _, forward: forward())
    for n in range(1, COMMITS + 1):
        wd.db.sql(statement.format(n=n))
        batches.wait(n)
    batches.lift()
    time.sleep(5)


def measure(wd: Waldelta, proxy: HttpProxy) -> None:
    create(wd.db, "t", rows=100_000)
    wd.once()
    with counting(proxy, "a start"):
        process = wd.start()
        time.sleep(5)
    with counting(proxy, f"{COMMITS} batches that insert"):
        commit_each(wd, proxy, "INSERT INTO t VALUES (-{n}, 'new')")
    with counting(proxy, f"{COMMITS} batches that update"):
        commit_each(wd, proxy, "UPDATE t SET v = 'changed' WHERE id % 10000 = {n}")
    process.stop()

    del wd.config["batch"]
    service = Endpoints.start(wd)
    time.sleep(60)
    with counting(proxy, f"{IDLE_SECONDS} s of an idle server"):
        time.sleep(IDLE_SECONDS)
    with counting(proxy, f"{IDLE_SECONDS} s of writes to another database"):
        for _ in range(IDLE_SECONDS):
            write_elsewhere(wd.db, 1000)
            time.sleep(1)
    with counting(proxy, f"{IDLE_SECONDS} s of an update each second"):
        for n in range(IDLE_SECONDS):
            wd.db.sql(f"UPDATE t SET v = 'again' WHERE id % 10000 = {n}")
            time.sleep(1)
    with counting(proxy, "status"):
        wd.status()
    with counting(proxy, "a scrape"):
        service.metrics()


def main() -> None:
    with ExitStack() as stack:
        cluster, store = Cluster(), Minio()
        stack.callback(cluster.destroy)
        stack.callback(store.destroy)
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        wd = Waldelta(cluster.init().start().create_database("shop"), home)
        stack.callback(wd.close)
        proxy = stack.enter_context(HttpProxy(store.start().port))
        store.attach(wd, proxy.port)
        measure(wd, proxy)


if __name__ == "__main__":
    main()
