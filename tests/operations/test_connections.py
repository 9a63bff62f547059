"""Each way to reach and log in to Postgres serves both the copy and the stream."""

from urllib.parse import quote

import psycopg
import pytest

from harness.certificates import Certificate
from harness.operating import Check
from harness.postgres import PASSWORD, Cluster
from harness.proxies import CancelKeyProxy
from harness.scenarios import create, create_bulky
from harness.system import eventually

ODD_PASSWORD = "p@ss:w/o'r\\d %41 ü"
REFUSED = (2, 3)

ACCESS = """
local     all  all          scram-sha-256
host      all  by_md5       127.0.0.1/32  md5
hostssl   all  by_cert      127.0.0.1/32  cert
hostssl   all  tls_only     127.0.0.1/32  scram-sha-256
hostnossl all  plain_only   127.0.0.1/32  scram-sha-256
host      all  postgres,odd,app  127.0.0.1/32  scram-sha-256
"""

ROLES = f"""
CREATE ROLE by_cert SUPERUSER LOGIN;
CREATE ROLE by_socket SUPERUSER LOGIN PASSWORD '{PASSWORD}';
CREATE ROLE tls_only SUPERUSER LOGIN PASSWORD '{PASSWORD}';
CREATE ROLE plain_only SUPERUSER LOGIN PASSWORD '{PASSWORD}';
CREATE ROLE odd SUPERUSER LOGIN PASSWORD $${ODD_PASSWORD}$$;
CREATE ROLE app REPLICATION LOGIN PASSWORD '{PASSWORD}';
SET LOCAL password_encryption = md5;
CREATE ROLE by_md5 SUPERUSER LOGIN PASSWORD '{PASSWORD}';
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Certificate.self_signed(tmp_path_factory.mktemp("certificates"), "authority")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """An authority that the server has nothing to do with."""
    return Certificate.self_signed(tmp_path_factory.mktemp("certificates"), "stranger")


@pytest.fixture(scope="module")
def cluster(authority):
    """Offers TLS, and lets each role in only in the way that its name says."""
    server = Cluster()
    try:
        server.init()
        authority.issue("server", "subjectAltName=IP:127.0.0.1").serve(server, clients=authority)
        (server.data / "pg_hba.conf").write_text(ACCESS)
        admin = server.start().database()
        admin.sql(ROLES)
        admin.close()
        yield server
    finally:
        server.destroy()


def connect_as(wd, user, password=PASSWORD, **parameters):
    login = f"{user}:{quote(password, safe='')}" if password else user
    query = "&".join(f"{key}={quote(str(value))}" for key, value in parameters.items())
    url = f"postgres://{login}@127.0.0.1:{wd.db.cluster.port}/{wd.db.name}"
    wd.config["source"]["url"] = f"{url}?{query}" if query else url


def assert_replicates(wd, owner="postgres"):
    wd.db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t OWNER TO {owner};
                  INSERT INTO t VALUES (1, 'copied'), (2, 'copied')""")
    wd.once()
    wd.db.sql("UPDATE t SET v = 'streamed' WHERE id = 2")
    wd.assert_equal("t")


def assert_refused(wd, *causes):
    """The message must name one of `causes`."""
    done = wd.run("run", "--once", code=None)
    assert done.returncode in REFUSED, done.stderr
    assert any(cause in done.stderr.lower() for cause in causes), done.stderr
    assert PASSWORD not in done.stdout + done.stderr
    assert wd.db.value("SELECT count(*) FROM pg_replication_slots") == 0


def write_secret(file, text):
    file.write_text(text)
    file.chmod(0o600)
    return str(file)


def test_scram_takes_a_percent_encoded_password(wd):
    connect_as(wd, "odd", ODD_PASSWORD, sslmode="disable")
    assert_replicates(wd)


def test_md5_password_logs_in(db, wd):
    assert db.value("SELECT rolpassword FROM pg_authid WHERE rolname = 'by_md5'").startswith("md5")
    connect_as(wd, "by_md5")
    assert_replicates(wd)


@pytest.mark.parametrize(
    "form",
    [
        "host={folder} port={port} dbname={db} user=by_socket password={password}",
        "postgresql://by_socket:{password}@{encoded}:{port}/{db}",
        "postgres:///{db}?host={folder}&port={port}&user=by_socket&password={password}",
    ],
    ids=["key=value", "as the host", "as a parameter"],
)
def test_unix_socket_connects(cluster, db, wd, form):
    folder = str(cluster.home)
    wd.config["source"]["url"] = form.format(
        folder=folder, encoded=quote(folder, safe=""), port=cluster.port, db=db.name, password=PASSWORD
    )
    assert_replicates(wd)


def test_key_value_string_takes_quotes_escapes_and_spaces(cluster, db, wd):
    escaped = ODD_PASSWORD.replace("\\", "\\\\").replace("'", "\\'")
    wd.config["source"]["url"] = (
        f"host = 127.0.0.1  port={cluster.port} dbname='{db.name}' user=odd password='{escaped}'"
    )
    assert_replicates(wd)


def test_pg_variables_supply_all_that_the_url_leaves_out(cluster, db, wd):
    wd.config["source"]["url"] = "postgres://"
    wd.environment |= {
        "PGHOST": "127.0.0.1",
        "PGPORT": str(cluster.port),
        "PGDATABASE": db.name,
        "PGUSER": "odd",
        "PGPASSWORD": ODD_PASSWORD,
    }
    assert_replicates(wd)


def test_url_wins_over_pg_variables(wd):
    connect_as(wd, "plain_only", sslmode="disable")
    wd.environment |= {"PGDATABASE": "no", "PGUSER": "no", "PGPASSWORD": "no", "PGSSLMODE": "require"}
    assert_replicates(wd)


def test_pg_variables_set_up_tls(wd, authority, stranger):
    connect_as(wd, "tls_only")
    wd.environment |= {"PGSSLMODE": "verify-full", "PGSSLROOTCERT": str(stranger.file)}
    assert_refused(wd, "certificate")
    wd.environment["PGSSLROOTCERT"] = str(authority.file)
    assert_replicates(wd)


@pytest.mark.parametrize("file", [".pgpass", "elsewhere"])
def test_first_matching_line_of_pgpass_gives_the_password(cluster, db, wd, file):
    escaped = ODD_PASSWORD.replace("\\", "\\\\").replace(":", "\\:")
    lines = ["# comment", "*:*:*:app:no", "*:*:other:odd:no", f"127.0.0.1:{cluster.port}:*:odd:{escaped}"]
    path = write_secret(wd.home / file, "\n".join([*lines, "*:*:*:*:no"]))
    if file != ".pgpass":
        wd.environment["PGPASSFILE"] = path
    connect_as(wd, "odd", password=None)
    assert_replicates(wd)


def test_pgpass_that_others_can_read_is_ignored(wd):
    write_secret(wd.home / ".pgpass", f"*:*:*:*:{PASSWORD}\n")
    (wd.home / ".pgpass").chmod(0o644)
    connect_as(wd, "postgres", password=None)
    assert_refused(wd, "password")


def test_pgpass_is_used_as_kubernetes_mounts_it(wd):
    write_secret(wd.home / ".pgpass", f"*:*:*:*:{PASSWORD}\n")
    (wd.home / ".pgpass").chmod(0o440)
    connect_as(wd, "postgres", password=None)
    assert_replicates(wd)


@pytest.fixture
def made_up_pids(db, wd):
    with CancelKeyProxy(db.cluster.port) as proxy:
        wd.config["source"]["url"] = f"{db.url(port=proxy.port)}?sslmode=disable"
        with psycopg.connect(wd.config["source"]["url"]) as connection:
            assert connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,)
        yield


def test_proxy_that_makes_up_process_ids_is_no_pooler(wd, made_up_pids):
    assert not Check(wd).subjects("error")
    assert_replicates(wd)


def test_copy_gives_way_and_names_what_it_waits_for_behind_such_a_proxy(db, wd, made_up_pids):
    create(db, "other")
    create_bulky(db, "t", 3)
    wd.config["copy"] = {"max_rate": "100KiB/s"}
    with db.connect(autocommit=False) as older:
        older.execute("DELETE FROM other WHERE id = 1")
        service = wd.spawn("run")
        service.wait_for_log(f"pids=[{older.info.backend_pid}]")
    # Other statements lock the table too, but only for a moment.
    copying = r"SELECT count(*) FROM pg_stat_activity WHERE state <> 'idle' AND query ~* '^\s*copy\M.*\mt\M'"
    eventually("the copy has its lock", lambda: db.value(copying))

    db.sql("SET LOCAL lock_timeout = '20s'; LOCK t")

    service.wait_for_log("giving way")


def test_password_file_is_read_without_its_line_end(wd):
    connect_as(wd, "odd", password=None)
    wd.config["source"]["password_file"] = write_secret(wd.home / "secret", ODD_PASSWORD + "\n")
    assert_replicates(wd)


def test_password_file_is_read_again_at_each_reconnect(new_cluster, new_waldelta):
    db = new_cluster().create_database("shop")
    db.sql("CREATE ROLE rotated LOGIN SUPERUSER PASSWORD 'first'; CREATE TABLE t (id int PRIMARY KEY)")
    wd = new_waldelta(db)
    secret = wd.home / "secret"
    wd.config["source"] = {
        "url": db.url("rotated", password=""),
        "password_file": write_secret(secret, "first"),
    }
    process = wd.start()
    wd.sync()

    db.sql("ALTER ROLE rotated PASSWORD 'second'")
    write_secret(secret, "second")
    db.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'rotated'")
    db.sql("INSERT INTO t VALUES (1)")

    eventually("it streams again", lambda: process.log().count("streaming from") > 1)
    wd.assert_equal("t")
    assert process.running


def test_missing_password_file_is_named(wd):
    connect_as(wd, "odd", password=None)
    wd.config["source"]["password_file"] = str(wd.home / "no-such-secret")
    assert "no-such-secret" in wd.once(code=2)


@pytest.mark.parametrize(
    ("sslmode", "user"),
    [
        ("disable", "plain_only"),
        ("allow", "plain_only"),
        ("allow", "tls_only"),
        ("prefer", "plain_only"),
        ("prefer", "tls_only"),
        ("require", "tls_only"),
    ],
)
def test_sslmode_finds_the_transport_that_the_server_accepts(wd, sslmode, user):
    connect_as(wd, user, sslmode=sslmode)
    assert_replicates(wd)


@pytest.mark.parametrize(("sslmode", "user"), [("disable", "tls_only"), ("require", "plain_only")])
def test_strict_sslmode_never_tries_the_other_transport(wd, sslmode, user):
    connect_as(wd, user, sslmode=sslmode)
    assert_refused(wd, "pg_hba.conf")


@pytest.mark.parametrize(("parameters", "encrypted"), [({}, True), ({"sslmode": "allow"}, False)])
def test_tls_is_tried_first_unless_sslmode_is_allow(db, wd, parameters, encrypted):
    connect_as(wd, "postgres", **parameters)
    wd.start()
    streams = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)"
    assert db.sql(streams) == [(encrypted,)]


@pytest.mark.parametrize("sslmode", ["require", "verify-ca", "verify-full"])
def test_server_must_be_signed_by_sslrootcert(wd, authority, stranger, sslmode):
    connect_as(wd, "tls_only", sslmode=sslmode, sslrootcert=stranger.file)
    assert_refused(wd, "certificate")
    connect_as(wd, "tls_only", sslmode=sslmode, sslrootcert=authority.file)
    assert_replicates(wd)


def test_only_verify_full_checks_the_host_name(new_cluster, new_waldelta, authority):
    server = new_cluster(start=False).init()
    authority.issue("misnamed", "subjectAltName=DNS:elsewhere.invalid").serve(server)
    wd = new_waldelta(server.start().database())
    connect_as(wd, "postgres", sslmode="verify-full", sslrootcert=authority.file)
    assert_refused(wd, "certificate")
    connect_as(wd, "postgres", sslmode="verify-ca", sslrootcert=authority.file)
    assert_replicates(wd)


def test_require_needs_tls_but_takes_a_self_signed_server(new_cluster, new_waldelta, stranger):
    server = new_cluster()
    wd = new_waldelta(server.database())
    connect_as(wd, "postgres", sslmode="require")
    assert_refused(wd, "ssl", "tls")

    wd.db.close()
    server.stop()
    stranger.serve(server)
    server.start()
    assert_replicates(wd)


def test_client_certificate_logs_in_without_a_password(wd, authority):
    connect_as(wd, "by_cert", password=None, sslmode="require")
    assert_refused(wd, "certificate")
    client = authority.issue("by_cert", "extendedKeyUsage=clientAuth")
    connect_as(wd, "by_cert", password=None, sslmode="require", sslcert=client.file, sslkey=client.key)
    assert_replicates(wd)


@pytest.mark.parametrize("channel_binding", ["require", "disable"])
def test_scram_over_tls_works_with_and_without_channel_binding(wd, channel_binding):
    connect_as(wd, "tls_only", sslmode="require", channel_binding=channel_binding)
    assert_replicates(wd)


@pytest.mark.parametrize(("user", "sslmode"), [("plain_only", "disable"), ("by_md5", "require")])
def test_required_channel_binding_refuses_a_login_without_it(wd, user, sslmode):
    connect_as(wd, user, sslmode=sslmode, channel_binding="require")
    assert_refused(wd, "channel binding", "channel_binding")


def test_owner_with_replication_and_create_needs_no_superuser(db, wd):
    db.sql(f"GRANT CREATE ON DATABASE {db.name} TO app")
    connect_as(wd, "app")
    assert_replicates(wd, owner="app")
    db.sql("ALTER TABLE t ADD COLUMN n int DEFAULT random() * 100")
    wd.assert_equal("t")
    wd.run("verify")


@pytest.mark.parametrize("shutdown", ["fast", "immediate"])
@pytest.mark.long
def test_stream_resumes_after_the_server_restarts(new_cluster, new_waldelta, shutdown):
    server = new_cluster()
    db = server.database()
    db.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    wd = new_waldelta(db)
    process = wd.start()
    wd.sync()
    db.sql("INSERT INTO t VALUES (2)")
    wd.sync()
    db.sql("INSERT INTO t VALUES (3)")

    db.close()
    server.stop(shutdown)
    process.wait_for_log("retrying")
    server.start()
    db.sql("INSERT INTO t VALUES (4)")

    eventually("it streams again", lambda: process.log().count("streaming from") > 1)
    wd.assert_equal("t")
    assert process.running
    assert wd.copies("t") == 1
    assert PASSWORD not in process.log()
