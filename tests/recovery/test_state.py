"""The checkpoint, in the lake and in Postgres."""

import re
import time

import pytest

from harness.faults import (
    assert_equal_without_rebuild,
    change,
    create_tables,
    lsn,
    set_wal_sender_timeout,
    slot_position,
    versions,
    wait_for_feedback,
    wait_until_slots_are_free,
    wal_end,
)
from harness.proxies import TcpProxy
from harness.system import eventually


@pytest.fixture
def state(db, wd):
    """Another database, which holds the state of `wd`."""
    database = db.cluster.create_database(f"{db.name}_state")
    wd.config["state"] = {"url": database.url()}
    yield database
    database.close()
    db.sql(f"DROP DATABASE {database.name} WITH (FORCE)")


def edit_in_lake(wd, edit):
    path = max(wd.lake.glob("_waldelta/waldelta/checkpoint/*.json"))
    original = path.read_bytes()
    path.write_bytes(edit(original))
    return original


def edit_in_postgres(state, edit):
    newest = "revision = (SELECT max(revision) FROM waldelta.checkpoints)"
    body = state.value(f"SELECT body FROM waldelta.checkpoints WHERE {newest}")
    original = body if isinstance(body, bytes) else body.encode()
    edited = edit(original)
    state.sql(
        f"UPDATE waldelta.checkpoints SET body = %s WHERE {newest}",
        [edited if body is original else edited.decode()],
    )
    return original


DAMAGE = {
    "empty": lambda body: b"",
    "truncated": lambda body: body[: len(body) // 2],
    "altered": lambda body: body.replace(b"bag", b"bog", 1),
    "newer": lambda body: re.sub(rb'"format":\s*1', b'"format":999', body),
}


def test_state_in_postgres_serves_every_command(db, wd, state):
    create_tables(db)
    service = wd.start()
    wd.sync()
    change(db)
    wd.sync()
    service.kill()
    change(db)
    assert_equal_without_rebuild(wd)

    wd.run("resync", "public.t")
    wd.assert_equal("t", "bag")
    wd.run("verify")

    assert (wd.copies("t"), wd.table("t")["state"]) == (2, "streaming")
    assert state.value("SELECT DISTINCT name FROM waldelta.checkpoints") == "waldelta"
    assert not list(wd.lake.glob("_waldelta/*/checkpoint/*"))


def test_pipelines_that_start_together_share_one_state_database(db, wd, state, new_waldelta):
    create_tables(db)
    other = new_waldelta(db)
    other.config |= {"name": "other", "state": wd.config["state"]}

    for process in [wd.spawn("run", "--once"), other.spawn("run", "--once")]:
        assert process.popen.wait(90) == 0, process.log()

    change(db)
    assert_equal_without_rebuild(wd)
    assert_equal_without_rebuild(other)


def test_state_in_the_source_database_does_not_feed_the_stream(db, wd):
    create_tables(db)
    wd.config["state"] = {"url": db.url()}
    wd.start()
    change(db)
    assert_equal_without_rebuild(wd)
    first_seen = {}

    def at_rest():
        revision = db.value("SELECT max(revision) FROM waldelta.checkpoints")
        return time.monotonic() - first_seen.setdefault(revision, time.monotonic()) > 3

    eventually("the checkpoint comes to rest", at_rest, timeout=30)
    assert db.value("SELECT count(*) FROM pg_publication_tables WHERE schemaname = 'waldelta'") == 0
    assert not (wd.lake / "waldelta").exists()


def test_slot_holds_while_the_state_database_is_unreachable(db, wd, state):
    create_tables(db)
    set_wal_sender_timeout(db, "3s")
    with TcpProxy(db.cluster.port) as network:
        wd.config["state"]["url"] = state.url(port=network.port)
        service = wd.start()
        wd.sync()

        network.refusing = True
        network.drop()
        change(db)
        committed = wal_end(db)
        service.wait_for_log("retrying")
        assert slot_position(db) < committed
        network.refusing = False

        assert_equal_without_rebuild(wd)
        wait_for_feedback(db)
        assert committed <= slot_position(db) <= lsn(wd.status()["lsn"])


@pytest.mark.parametrize("place", ["lake", "postgres"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.long
def test_damaged_or_newer_checkpoint_stops_the_run_and_moves_nothing(request, db, wd, place, damage):
    def edit(how):
        return edit_in_postgres(state, how) if state else edit_in_lake(wd, how)

    state = request.getfixturevalue("state") if place == "postgres" else None
    create_tables(db)
    wd.once()
    wait_until_slots_are_free(db)
    change(db)
    old = versions(wd), slot_position(db)
    original = edit(DAMAGE[damage])
    assert DAMAGE[damage](original) != original

    message = wd.once(code=3)

    assert "checkpoint" in message and ("newer" if damage == "newer" else "damaged") in message
    assert (versions(wd), slot_position(db)) == old
    edit(lambda _: original)
    assert_equal_without_rebuild(wd)


def test_checkpoint_restored_from_an_earlier_time_is_a_gap(db, wd):
    create_tables(db)
    wd.once()
    earlier = edit_in_lake(wd, lambda body: body)
    change(db)
    wd.once()
    wait_until_slots_are_free(db)

    edit_in_lake(wd, lambda _: earlier)

    wd.once(code=3)
