"""`check` names every problem at once, with a fix that works, and changes nothing."""

import re

import pyarrow
import pytest
from deltalake import write_deltalake

from harness.faults import wait_until_slots_are_free
from harness.operating import Check, lake_files, pooler, psql, source_objects
from harness.postgres import PASSWORD
from harness.scenarios import PG18, create
from harness.system import free_port
from harness.targets import configure

SUBJECTS = {
    "connection", "version", "wal_level", "slots", "senders", "role", "publication", "failover",
    "synchronous_standby_names", "max_slot_wal_keep_size", "slot", "lake", "state", "backlog", "cache",
}  # fmt: skip
STATEMENT = re.compile(r"\b(?:ALTER|GRANT|SELECT pg_|DROP)[^;…<]*;")


def apply_fixes(db, report):
    """Runs the SQL of each fix as it is printed, but for statements with a blank to fill in."""
    for finding in report.findings:
        psql(db, "\n".join(STATEMENT.findall(finding.get("fix") or "")))


def block(wd, name):
    """A path that cannot become a directory."""
    (wd.home / name).touch()
    return str(wd.home / name / "below")


def test_sound_setup_passes_and_nothing_changes(db, wd):
    create(db, "t")
    db.sql("CREATE TABLE keyless (n int)")
    wd.config["state"] = {"url": db.url()}
    for _ in ("before the first run", "after it"):
        before = source_objects(db), lake_files(wd)
        report = Check(wd)
        assert (source_objects(db), lake_files(wd)) == before
        assert report.subjects("ok", "warning") == SUBJECTS | {"public.t", "public.keyless"}
        assert report.subjects("warning", "error") == {"max_slot_wal_keep_size", "public.keyless"}, report
        assert report.rebuilds == []
        wd.once()
        wait_until_slots_are_free(db)

    wd.start()
    assert not (report := Check(wd)).subjects("error"), report
    text = wd.run("check").stdout
    assert all(words in text for words in ("max_slot_wal_keep_size", "public.keyless", "REPLICA IDENTITY"))


@pytest.mark.long
def test_all_problems_come_at_once_and_their_fixes_mend_them(new_cluster, new_waldelta):
    server = new_cluster(
        {
            "wal_level": "replica",
            "max_replication_slots": "0",
            "max_wal_senders": "0",
            "synchronous_standby_names": "*",
            "synchronous_commit": "local",
        }
    )
    db = server.create_database("shop")
    tables = ("not_owned", "unreadable", "guarded", "keyless", "unlogged")
    create(db, *tables)
    db.sql(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
    for table in tables[1:]:
        db.sql(f"ALTER TABLE {table} OWNER TO app")
    db.sql("""GRANT SELECT ON not_owned TO app; REVOKE SELECT ON unreadable FROM app;
              ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
              ALTER TABLE keyless DROP CONSTRAINT keyless_pkey; ALTER TABLE unlogged SET UNLOGGED""")
    wd = new_waldelta(db)
    wd.config["source"]["url"] = db.url("app")
    wd.config["cache_dir"] = block(wd, "no-cache")
    wd.config["tables"] = [{"name": name} for name in (*tables, "nowhere")]

    report = Check(wd)
    assert report.subjects("error") == {
        "wal_level", "slots", "senders", "role", "publication", "synchronous_standby_names", "cache",
        *(f"public.{table}" for table in (*tables, "nowhere")),
    }, report  # fmt: skip
    text = wd.run("check", code=3).stdout
    for finding in report.findings:
        assert finding["level"] == "ok" or finding["fix"] in text, finding

    apply_fixes(db, report)
    db.close()
    server.stop()
    server.start()
    wd.config["cache_dir"] = str(wd.cache)
    wd.config["tables"].pop()
    assert not (report := Check(wd)).subjects("warning", "error"), report
    wd.assert_equal(*tables)


def test_fixes_are_worded_for_the_managed_service(new_cluster, new_waldelta):
    """Each service is played by a role that only it has."""
    db = new_cluster({"wal_level": "replica"}).database()
    create(db, "t")
    db.sql(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
    wd = new_waldelta(db)
    wd.config["source"]["url"] = db.url("app")
    for marker, wal_level, role in [
        ("rds_replication", r"rds\.logical_replication", "GRANT rds_replication TO"),
        ("cloudsqlsuperuser", r"cloudsql\.logical_decoding", "ALTER ROLE .* REPLICATION"),
        ("azure_pg_admin", "server parameter", "ALTER ROLE .* REPLICATION"),
        ("supabase_admin", "", "ALTER ROLE .* REPLICATION"),
        ("neon_superuser", "project", "console"),
    ]:
        db.sql(f"CREATE ROLE {marker}")
        report = Check(wd)
        assert re.search(wal_level, report.says("wal_level"), re.IGNORECASE), report
        assert re.search(role, report.says("role"), re.IGNORECASE), report
        assert "ALTER SYSTEM" not in report.says("max_slot_wal_keep_size"), report
        if marker == "rds_replication":
            script = wd.run("init", "--sql").stdout
            assert "GRANT rds_replication TO" in script
            assert not re.search(r"(?m)^[^-]*(CREATE|ALTER) ROLE.* REPLICATION", script), script
        db.sql(f"DROP ROLE {marker}")


def test_standby_that_would_not_take_the_slot_over_is_a_warning(new_cluster, new_waldelta):
    db = new_cluster(binaries=PG18).database()
    wd = new_waldelta(db)
    assert "failover" in Check(wd).subjects("ok")
    db.sql("SELECT pg_create_physical_replication_slot('standby', true)")
    report = Check(wd)
    assert "failover" in report.subjects("warning"), report
    assert "synchronized_standby_slots" in report.says("failover")
    db.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'")
    db.sql("SELECT pg_reload_conf()")
    assert "failover" in Check(wd).subjects("ok")


def test_source_out_of_reach_leaves_lake_and_state_to_be_checked(db, wd):
    with pooler(db) as pooled:
        for url, cause in [
            (db.url(port=pooled), "direct"),
            (db.url(port=free_port()), "127.0.0.1"),
            (db.url(password="wrong"), "password"),
        ]:
            wd.config["source"]["url"] = url
            report = Check(wd)
            assert report.subjects("error") == {"connection"}, report
            assert cause in report.says("connection")
            assert {"lake", "state", "cache"} <= report.subjects("ok")


@pytest.mark.parametrize("broken", ["lake", "state"])
def test_lake_or_state_out_of_reach_leaves_the_source_to_be_checked(db, wd, broken):
    create(db, "t")
    wd.config[broken] = {"url": block(wd, "no-lake") if broken == "lake" else db.url(port=free_port())}
    report = Check(wd)
    assert broken in report.subjects("error") <= {"lake", "state"}, report
    assert {"connection", "wal_level", "role"} <= report.subjects("ok")


def test_what_would_stop_the_next_run_is_an_error(db, wd, new_waldelta):
    create(db, "t")
    wd.once()
    wait_until_slots_are_free(db)

    stranger = new_waldelta(db)
    write_deltalake(stranger.location("t").uri, pyarrow.table({"id": [7]}))
    assert {"slot", "public.t"} <= (report := Check(stranger)).subjects("error"), report
    stranger.config["name"] = "other"
    stranger.config["source"]["publication"] = "not_there"
    assert "not_there" in (report := Check(stranger)).says("publication"), report
    assert "publication" in report.subjects("error")

    db.sql("SELECT pg_drop_replication_slot('waldelta')")
    assert (report := Check(wd)).subjects("error") == {"slot"}, report
    assert "resync --all" in report.says("slot")
    assert "resync --all" in wd.status()["problem"]

    max((wd.lake / "_waldelta/waldelta/checkpoint").iterdir()).write_text("damaged")
    assert "state" in (report := Check(wd)).subjects("error"), report


def test_it_lists_the_rebuilds_that_the_next_run_makes(db, wd):
    tables = ("retyped", "filtered", "asked", "widened", "untouched", "stopped")
    create(db, *tables)
    entries = {table: configure(wd, table) for table in tables}
    entries["stopped"]["on_schema_change"] = "stop"
    wd.once()
    db.sql("""ALTER TABLE retyped ALTER v TYPE int USING length(v); ALTER TABLE widened ADD n int;
              ALTER TABLE stopped ALTER v TYPE int USING length(v)""")
    entries["filtered"]["filter"] = "id > 1"
    wd.run("resync", "asked")

    report = Check(wd)
    assert all(rebuild["reason"] for rebuild in report.rebuilds)
    assert report.subjects("error") == {"public.stopped"}, report
    text = wd.run("check", code=3).stdout
    assert all(rebuild["reason"] in text for rebuild in report.rebuilds)
    wd.once(code=3)
    rebuilt = {table for table in tables if wd.copies(table) > 1}
    assert rebuilt == {"retyped", "filtered", "asked"}
    listed = {(rebuild["name"], rebuild["target"]) for rebuild in report.rebuilds}
    assert listed == {(f"public.{table}", f"public/{table}") for table in rebuilt}


def test_check_tries_the_copy_url(db, wd):
    create(db, "t")
    wd.config["source"]["copy_url"] = db.url()
    assert not Check(wd).subjects("error")
    wd.config["source"]["copy_url"] = db.url(password="wrong")
    assert Check(wd).subjects("error") == {"copy_url"}
