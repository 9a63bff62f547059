"""The change feed and `history` on the large table. Both must find the old row of each update."""

from collections.abc import Iterator

from bench.backlog import Backlog
from bench.report import Figure, mebibytes, memory, ratio, seconds
from bench.running import Costs, stream_update
from bench.testbed import Testbed

UPDATES = 100


def catch_up(bed: Testbed) -> Iterator[Figure]:
    orders = bed.orders
    mirror = bed.new_replica(orders)
    others = {
        "change feed": bed.new_replica(orders, change_feed=True),
        "history": bed.new_replica(orders, mode="history"),
    }
    backlog = Backlog([mirror, *others.values()], orders.mixtures(bed.changes))
    for _ in range(bed.runs):
        for replica in (mirror, *others.values()):
            backlog.replay(replica)
    yield (plain := seconds(f"mirror: catching up on {backlog.changes:,} changes", backlog.runs[mirror]))
    yield seconds("mirror: first copy", [mirror.first_copy])
    for label, replica in others.items():
        yield (ours := seconds(f"{label}: catching up", backlog.runs[replica]))
        yield ratio(f"{label} / mirror", ours, plain, at_most=1.4)
        yield memory([run.peak for run in backlog.runs[replica]], f"{label}: peak resident memory")
        yield seconds(f"{label}: first copy", [replica.first_copy])
        cached = sum(file.stat().st_size for file in replica.wd.cache.glob("*.rows/**/*.rows"))
        yield mebibytes(f"{label}: rows in the cache", [cached])


def small_update(bed: Testbed) -> Iterator[Figure]:
    """From the source's commit to the Delta commit, with the change feed."""
    tables = (bed.orders, bed.new_orders(bed.rows // 10))
    costs = {bed.new_replica(orders, change_feed=True): Costs() for orders in tables}
    for _ in range(bed.runs):
        for replica, own in costs.items():
            stream_update(replica, replica.orders.live_keys(UPDATES), own, [])
    for replica in costs:
        replica.check()
    large, small = (own.milliseconds for own in costs.values())
    yield (ours := Figure(f"{UPDATES} updates into {bed.rows:,} rows", large, "ms"))
    yield (tenth := Figure(f"the same into {bed.rows // 10:,} rows", small, "ms"))
    yield ratio("large table / small table", ours, tenth, at_most=1.5)
