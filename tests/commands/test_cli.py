"""The command line: bad input, where settings come from, exit statuses, reports and signals.

Each key's parsing, precedence and messages are tested in `crates/cli/src/configuration/tests`.
"""

import json
import re
import signal
import subprocess

import pyarrow
import pytest
from deltalake import write_deltalake

from harness.commit_log import CommitLog, lsn_number
from harness.postgres import PASSWORD
from harness.service import binary
from harness.system import eventually, free_port

WRONG_PASSWORD = "n0t-the-Pw"
TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')"


@pytest.fixture(autouse=True)
def table(db, wd):
    db.sql(TABLE)
    # Whatever a malformed URL falls back on is still this test's server.
    wd.environment |= {"PGHOST": "127.0.0.1", "PGPORT": str(db.cluster.port)}


def invoke(wd, *args, code=0):
    """Runs the binary with exactly these arguments, so with no configuration file unless they name one."""
    done = subprocess.run(
        [binary(), *args], env=wd.environment, cwd=wd.home, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert_no_password(done)
    return done


def assert_no_password(done):
    assert not any(secret in done.stdout + done.stderr for secret in (PASSWORD, WRONG_PASSWORD))


def footprint(wd):
    objects = wd.db.sql(
        """SELECT 'slot ' || slot_name FROM pg_replication_slots
           UNION ALL SELECT 'publication ' || pubname FROM pg_publication
           UNION ALL SELECT 'schema ' || nspname FROM pg_namespace
           UNION ALL SELECT concat_ws(' ', relname, relreplident) FROM pg_class WHERE oid >= 16384
           ORDER BY 1"""
    )
    return objects, {file: file.read_bytes() for file in wd.lake.rglob("*") if file.is_file()}


def assert_refused(wd, code, *phrases):
    """`run` ends by itself with one message that matches every phrase, and has changed nothing."""
    before = footprint(wd)
    done = wd.run("run", code=code, timeout=60)
    for phrase in phrases:
        assert re.search(phrase, done.stderr, re.IGNORECASE), f"{phrase!r} is not in: {done.stderr}"
    assert len(re.findall(r"(?im)^(?:\S+\s+)?error\b", done.stderr)) <= 1, done.stderr
    assert "retrying" not in done.stderr
    assert done.stdout == ""
    assert_no_password(done)
    assert footprint(wd) == before


def log_in_as_new_role(wd, attributes):
    role = f"{wd.db.name}_user"
    wd.db.sql(f"CREATE ROLE {role} LOGIN {attributes} PASSWORD '{PASSWORD}'")
    wd.config["source"]["url"] = wd.db.url(user=role)
    return role


def test_malformed_source_url_is_refused_without_showing_its_password(db, wd):
    wd.config["source"]["url"] = f"postgres://postgres:{PASSWORD}@127.0.0.1:port/{db.name}"
    assert_refused(wd, 2, "source")


def test_wrong_password_is_refused(db, wd):
    wd.config["source"]["url"] = db.url(password=WRONG_PASSWORD)
    assert_refused(wd, 2, "password", "postgres")


def test_unknown_database_is_named(cluster, wd):
    wd.config["source"]["url"] = cluster.database("no_such_shop").url()
    assert_refused(wd, 2, "no_such_shop")


def test_unreachable_server_exits_1_and_names_the_address(db, wd):
    closed_port = free_port()
    wd.config["source"]["url"] = db.url(port=closed_port)
    assert_refused(wd, 1, "127.0.0.1", str(closed_port))


def test_wal_level_replica_is_refused_with_the_fix(new_cluster, new_waldelta):
    wd = new_waldelta(new_cluster({"wal_level": "replica"}).database())
    wd.db.sql(TABLE)
    assert_refused(wd, 3, "wal_level", "logical", "restart")


def test_role_without_replication_is_refused_with_the_fix(db, wd):
    role = log_in_as_new_role(wd, "")
    db.sql(f"GRANT CREATE ON DATABASE {db.name} TO {role}; ALTER TABLE t OWNER TO {role}")
    assert_refused(wd, 3, f"ALTER (ROLE|USER) .*{role}.* REPLICATION")


def test_role_without_create_is_refused_with_the_fix(db, wd):
    role = log_in_as_new_role(wd, "REPLICATION")
    db.sql(f"ALTER TABLE t OWNER TO {role}")
    assert_refused(wd, 3, f"GRANT CREATE ON DATABASE .*{db.name}.* TO .*{role}")


def test_role_that_does_not_own_a_table_is_refused_with_the_fix(db, wd):
    role = log_in_as_new_role(wd, "REPLICATION")
    db.sql(f"GRANT CREATE ON DATABASE {db.name} TO {role}; GRANT SELECT ON t TO {role}")
    assert_refused(wd, 3, r'public"?\."?t\b', "OWNER TO|GRANT ")


def test_role_that_cannot_read_a_table_is_refused_with_the_fix(db, wd):
    role = log_in_as_new_role(wd, "REPLICATION")
    db.sql(f"""GRANT CREATE ON DATABASE {db.name} TO {role}; ALTER TABLE t OWNER TO {role};
               REVOKE SELECT ON t FROM {role}""")
    assert_refused(wd, 3, r'public"?\."?t\b', "GRANT SELECT")


def test_unwritable_lake_is_named(wd):
    (wd.home / "a-file").touch()
    wd.config["lake"]["url"] = str(wd.home / "a-file" / "lake")
    assert_refused(wd, 2, "a-file/lake")


def test_unknown_lake_scheme_is_refused_with_the_known_ones(wd):
    wd.config["lake"]["url"] = "tape:///lake"
    assert_refused(wd, 2, "lake", "s3")


def test_folder_with_somebody_elses_table_is_left_alone(wd):
    write_deltalake(wd.location("t").uri, pyarrow.table({"id": [7], "v": ["theirs"]}))
    assert_refused(wd, 3, "public/t", "target")


def test_listed_table_that_does_not_exist_is_named(wd):
    wd.config["tables"] = [{"name": "public.t"}, {"name": "public.nowhere"}]
    assert_refused(wd, 3, "public.nowhere")


def test_unknown_key_is_refused_with_its_line_and_the_nearest_one(wd):
    wd.config["batch"] = {"intervall": "1s"}
    assert_refused(wd, 2, r"batch\.intervall", "line 4", "`interval`")


def test_bad_value_is_refused_with_its_key_and_what_would_do(wd):
    wd.config["batch"]["interval"] = "soon"
    assert_refused(wd, 2, r"batch\.interval", '"5s"')


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["runn"], "runn"),
        (["run", "--twice"], "--twice"),
        (["run", "--config", "absent.toml"], "absent.toml"),
        (["run"], "--lake"),
        (["wait", "--lake", "lake", "--lsn", "yesterday"], "--lsn"),
        (["wait", "--lake", "lake", "--timeout", "soon"], "--timeout"),
    ],
)
def test_wrong_usage_exits_2(db, wd, args, named):
    assert named in invoke(wd, *args, "--source", db.url(), code=2).stderr
    assert not wd.lake.exists()


def test_help_lists_the_commands_and_hides_the_environment(db, wd):
    wd.environment["WALDELTA_SOURCE__URL"] = db.url()
    text = invoke(wd, "--help").stdout
    assert all(command in text for command in ("run", "status", "wait", "verify", "resync", "maintain"))
    assert "--once" in invoke(wd, "run", "--help").stdout
    assert re.match(r"waldelta \d+\.\d+", invoke(wd, "--version").stdout)


def test_two_flags_are_enough_and_the_lake_may_be_relative(db, wd):
    assert invoke(wd, "run", "--once", "--source", db.url(), "--lake", "./lake").stdout == ""
    assert wd.location("t").read().num_rows == 2


def test_flags_override_the_environment_which_overrides_the_file(db, wd):
    wd.config["source"]["url"] = db.url(password=WRONG_PASSWORD)
    wd.config["lake"]["url"] = str(wd.home / "overridden")
    wd.environment |= {"WALDELTA_SOURCE__URL": db.url(), "WALDELTA_LAKE__URL": str(wd.home / "overridden")}
    wd.run("run", "--once", "--lake", str(wd.lake))
    assert (wd.lake / "public/t/_delta_log").is_dir()
    assert not (wd.home / "overridden").exists()


def test_file_from_a_windows_editor_with_loose_spelling_is_understood(db, wd):
    text = f"""[source]
               url = "{db.url()}"
               on_gap = "Resync"
               [lake]
               url = "{wd.lake}"
               retention = "7 days"
               [batch]
               interval = "5 s"
               memory = "256MB"
               [copy]
               max_rate = "50 mib/s"
               [defaults]
               on_schema_change = "STOP"
            """
    (wd.home / "windows.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    invoke(wd, "run", "--once", "--config", "windows.toml")
    assert wd.location("t").read().num_rows == 2


def test_status_before_the_first_run_is_empty_and_creates_nothing(wd):
    before = footprint(wd)
    status = wd.status()
    assert (status["lsn"], status["tables"], status["running"]) == (None, [], False)
    assert footprint(wd) == before


def test_status_reports_position_and_tables_with_no_service(db, wd):
    db.sql("CREATE TABLE keyless (n int)")
    wd.once()
    db.sql("INSERT INTO t VALUES (3, 'c'), (4, 'd'); DELETE FROM t WHERE id = 1")
    committed = db.value("SELECT pg_current_wal_lsn()::text")
    assert wd.status()["lag_bytes"] > 0
    wd.once()

    status = wd.status()
    assert lsn_number(status["lsn"]) >= lsn_number(committed)
    assert status["running"] is False
    assert status["retained_wal_bytes"] >= 0
    entry = wd.table("t")
    assert (entry["name"], entry["target"], entry["state"]) == ("public.t", "public/t", "streaming")
    assert (entry["version"], entry["rows"]) == (wd.location("t").open().version(), 3)
    assert entry["location"].rstrip("/").endswith(str(wd.lake / "public/t"))
    assert wd.table("keyless")["state"] == "skipped"
    assert "REPLICA IDENTITY" in wd.table("keyless")["reason"].upper()

    text = wd.run("status").stdout
    assert all(word in text for word in (status["lsn"], "public.t", "streaming", "public.keyless", "skipped"))


def test_status_tells_whether_the_service_runs(wd):
    process = wd.start()
    assert wd.status()["running"] is True
    process.stop()
    eventually("status notices", lambda: wd.status()["running"] is False)


def test_wait_returns_once_the_lake_holds_what_was_committed(db, wd):
    wd.start()
    db.sql("INSERT INTO t VALUES (3, 'c')")
    committed = db.value("SELECT pg_current_wal_lsn()::text")
    reached = json.loads(wd.run("wait", "--json", "--timeout", "60s").stdout)["lsn"]
    assert lsn_number(reached) >= lsn_number(committed)
    assert wd.location("t").read().num_rows == 3

    db.sql("INSERT INTO t VALUES (4, 'd')")
    wd.run("wait", "--lsn", db.value("SELECT pg_current_wal_lsn()::text"), "--timeout", "60s")
    assert wd.location("t").read().num_rows == 4


def test_wait_with_no_service_passes_an_old_lsn_and_times_out_on_a_new_one(db, wd):
    wd.once()
    wd.run("wait", "--lsn", wd.status()["lsn"], "--timeout", "60s")
    db.sql("INSERT INTO t VALUES (3, 'c')")
    wd.run("wait", "--timeout", "300ms", code=1)
    wd.run("wait", "--lsn", "FF/0", "--timeout", "300ms", code=1)


def test_failed_table_makes_once_and_wait_exit_3(db, wd):
    wd.config["defaults"] = {"on_schema_change": "stop"}
    wd.once()
    db.sql("ALTER TABLE t ALTER v TYPE int USING length(v)")
    assert "public.t" in wd.once(code=3)
    wd.start()
    assert "public.t" in wd.run("wait", "--timeout", "60s", code=3).stderr


def test_no_command_shows_or_stores_the_password(wd):
    wd.environment["RUST_LOG"] = "debug"
    for command in ("run --once", "status", "status --json", "verify", "resync public.t", "maintain"):
        assert_no_password(wd.run(*command.split()))
    stored = [file for folder in (wd.lake, wd.cache) for file in folder.rglob("*") if file.is_file()]
    assert not [file for file in stored if PASSWORD.encode() in file.read_bytes()]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_signal_while_streaming_exits_0_and_loses_nothing(db, wd, how):
    wd.once()
    wd.config["batch"]["interval"] = "1h"
    process = wd.start()
    db.sql("UPDATE t SET v = 'in an open batch'")
    process.stop(how)
    assert PASSWORD not in process.log()
    wd.assert_equal("t")
    assert wd.copies("t") == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_signal_during_the_copy_exits_0_and_leaves_no_partial_table(db, wd, how):
    db.sql("INSERT INTO t SELECT i, repeat('x', 500) FROM generate_series(3, 20000) i")
    wd.config["copy"] = {"max_rate": "100KiB/s"}
    process = wd.spawn("run")
    process.wait_for_log("copying")
    process.stop(how)

    assert CommitLog(wd.location("t").uri).latest() == -1
    slots = "SELECT slot_name FROM pg_replication_slots"
    eventually("only the stream's slot is left", lambda: db.sql(slots) == [("waldelta",)])
    del wd.config["copy"]
    wd.assert_equal("t")
