"""For each certificate, mode and parameter, waldelta connects exactly when psql does, and as securely.

The server and psql are Postgres 18's, which know every parameter. Each host name stands for 127.0.0.1 by
way of `hostaddr`.
"""

import itertools
import re
import subprocess
from pathlib import Path

import pytest

from harness.certificates import Certificate, openssl
from harness.postgres import PASSWORD, Cluster
from harness.scenarios import PG18
from harness.service import binary
from harness.system import clean_environment

NAME = "db.example.test"
MODES = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]
ACCESS = """
local     all  all          scram-sha-256
host      all  by_md5       127.0.0.1/32  md5
host      all  by_password  127.0.0.1/32  password
host      all  trusted      127.0.0.1/32  trust
hostssl   all  by_cert      127.0.0.1/32  cert
hostssl   all  tls_only     127.0.0.1/32  scram-sha-256
hostnossl all  plain_only   127.0.0.1/32  scram-sha-256
host      all  postgres     127.0.0.1/32  scram-sha-256
"""
USERS = ["by_password", "trusted", "by_cert", "tls_only", "plain_only"]


class Clients:
    """psql and waldelta, each in the same empty home folder."""

    def __init__(self, server, home):
        self.server, self.home = server, home
        self.environment = clean_environment() | {"HOME": str(home), "PGSYSCONFDIR": str(home)}
        self.defaults = {
            "host": NAME,
            "hostaddr": "127.0.0.1",
            "port": server.port,
            "dbname": "postgres",
            "user": "postgres",
            "password": PASSWORD,
        }

    def text(self, parameters):
        given = (self.defaults | parameters).items()
        return " ".join(f"{key}='{value}'" for key, value in given if value is not None)

    def run(self, command, environment):
        """Returns how it connected, as the server logged that, or None if it failed. Also its stderr."""
        logged = len(self.server.log())
        done = subprocess.run(
            command,
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert "panicked" not in done.stderr and PASSWORD not in done.stderr, done.stderr
        logins = re.findall(r"connection authorized: .*", self.server.log()[logged:])
        transports = {(re.search(r"protocol=([\w.]+)", login) or [0, "plain"])[1] for login in logins}
        return (None if done.returncode else "+".join(sorted(transports))), done.stderr

    def waldelta(self, text, environment=None):
        return self.run([binary(), "init", "--sql", "--source", text], environment or {})

    def compare(self, cases, environment=None):
        """Each case is parameters, or a whole string. Returns how each connected."""
        outcomes, differences, has_tls = [], [], "ssl" in self.server.settings
        for case in cases:
            text = case if isinstance(case, str) else self.text(case)
            theirs, refusal = self.run([PG18 / "psql", "-Xw", text, "-c", "SELECT"], environment or {})
            ours, log = self.waldelta(text, environment)
            outcomes.append(theirs)
            if ours != theirs:
                differences.append(f"{case}\n  psql: {theirs} {refusal}\n  waldelta: {ours} {log}")
            elif ours == "plain" and has_tls and not re.search("disable|allow", f"{text} {environment}"):
                assert "WARN falling back to plain text" in log, case
        assert not differences, "\n".join(differences)
        return outcomes


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return Certificate.self_signed(tmp_path_factory.mktemp("certificates"), "root")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Certificate.self_signed(tmp_path_factory.mktemp("certificates"), "stranger")


@pytest.fixture(scope="module")
def server():
    made = Cluster({"log_connections": "on"}, binaries=PG18)
    try:
        (made.init().data / "pg_hba.conf").write_text(ACCESS)
        admin = made.start().database()
        for user in USERS:
            admin.sql(f"CREATE ROLE {user} SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
        admin.sql(f"SET password_encryption = md5; CREATE ROLE by_md5 SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
        admin.close()
        yield made
    finally:
        made.destroy()


@pytest.fixture
def serve(server, root, tmp_path):
    """Restarts the server with a certificate, or with none, and returns the clients."""

    def restart(certificate, **settings):
        server.stop()
        server.settings = {k: v for k, v in server.settings.items() if not k.startswith("ssl")} | settings
        if certificate:
            certificate.serve(server, clients=root)
        return Clients(server.start(), tmp_path)

    return restart


@pytest.fixture(scope="module")
def usual(root):
    return root.issue("usual", f"subjectAltName=DNS:{NAME},IP:127.0.0.1")


def chained(root, *, sends_chain):
    intermediate = root.issue("intermediate", is_authority=True)
    leaf = intermediate.issue("leaf", f"subjectAltName=DNS:{NAME}")
    leaf.file.write_text(leaf.file.read_text() + (intermediate.file.read_text() if sends_chain else ""))
    return leaf


# How each is made from the root, and for which hosts `verify-full` takes it.
CERTIFICATES = {
    "usual": (lambda root: root.issue("a", f"subjectAltName=DNS:{NAME},IP:127.0.0.1"), [NAME, "127.0.0.1"]),
    "version 1": (lambda root: root.issue_version_1(NAME), [NAME]),
    "version 1 for an address": (lambda root: root.issue_version_1("127.0.0.1"), ["127.0.0.1"]),
    "common name": (lambda root: root.issue(NAME.upper()), [NAME]),
    "common name under a name": (lambda root: root.issue(NAME, "subjectAltName=DNS:other.test"), []),
    "common name under an address": (lambda root: root.issue(NAME, "subjectAltName=IP:127.0.0.2"), [NAME]),
    "address under a name": (
        lambda root: root.issue("127.0.0.1", "subjectAltName=DNS:o.test"),
        ["127.0.0.1"],
    ),
    "address under an address": (lambda root: root.issue("127.0.0.1", "subjectAltName=IP:127.0.0.2"), []),
    "address as a name": (lambda root: root.issue("a", "subjectAltName=DNS:127.0.0.1,IP:::1"), ["127.0.0.1"]),
    "wildcard": (lambda root: root.issue("a", "subjectAltName=DNS:*.example.test"), [NAME]),
    "wildcard in the common name": (lambda root: root.issue("*.example.test"), [NAME]),
    "wildcards that do not match": (
        lambda root: root.issue("a", "subjectAltName=DNS:*.test,DNS:d*.example.test,DNS:*.db.example.test"),
        [],
    ),
    "expired": (lambda root: root.issue_version_1(NAME, days=-1), []),
    "for clients only": (lambda root: root.issue(NAME, "extendedKeyUsage=clientAuth"), []),
    "with its chain": (lambda root: chained(root, sends_chain=True), [NAME]),
    "without its chain": (lambda root: chained(root, sends_chain=False), []),
}


@pytest.mark.parametrize("kind", CERTIFICATES)
@pytest.mark.long
def test_server_certificate_in_each_mode(serve, root, stranger, kind):
    make, hosts = CERTIFICATES[kind]
    clients = serve(make(root))

    roots = [None, root.file, stranger.file]
    clients.compare({"sslmode": mode, "sslrootcert": file} for mode in MODES[2:5] for file in roots)
    full = {"sslmode": "verify-full", "sslrootcert": root.file}
    outcomes = clients.compare(full | {"host": host} for host in (NAME, "127.0.0.1"))

    assert list(itertools.compress((NAME, "127.0.0.1"), outcomes)) == hosts


def test_self_signed_server_is_its_own_root(serve, tmp_path):
    own = Certificate.self_signed(tmp_path, NAME)
    outcomes = serve(own).compare({"sslmode": mode, "sslrootcert": own.file} for mode in MODES)
    assert outcomes == ["plain"] * 2 + ["TLSv1.3"] * 4


@pytest.mark.parametrize("has_tls", [True, False])
def test_each_mode_finds_the_transport_that_the_server_allows(serve, root, usual, has_tls):
    clients = serve(usual if has_tls else None)
    users = ["postgres", "tls_only", "plain_only"]
    cases = [{"sslmode": mode, "user": user, "sslrootcert": root.file} for mode in MODES for user in users]
    assert set(clients.compare(cases)) == {None, "plain"} | ({"TLSv1.3"} if has_tls else set())


@pytest.mark.parametrize(
    "signature",
    [["-sha384"], ["-sha512"], ["-sha224"], ["-sha384", "-sigopt", "rsa_padding_mode:pss"]],
    ids=" ".join,
)
def test_channel_binding_under_each_signature(serve, root, signature):
    clients = serve(root.issue_version_1(NAME, options=signature))
    assert all(clients.compare({"channel_binding": how} for how in ("require", "prefer", "disable")))


def test_files_of_roots_and_revocations(serve, root, usual, stranger, tmp_path):
    clients = serve(usual)
    garbage, both, absent = tmp_path / "garbage", tmp_path / "both", tmp_path / "absent"
    garbage.write_text("no certificate")
    both.write_bytes((stranger.file.read_text() + root.file.read_text()).replace("\n", "\r\n").encode())
    clients.compare(
        {"sslmode": m, "sslrootcert": file} for m in MODES[2:] for file in (garbage, both, absent)
    )

    for trusted, outcome in [(root, "TLSv1.3"), (stranger, None)]:
        cases = [{"sslrootcert": "system"}, {"sslrootcert": "system", "sslmode": "require"}]
        assert clients.compare(cases, {"SSL_CERT_FILE": str(trusted.file)}) == [outcome, None]

    verify = {"sslmode": "verify-ca", "sslrootcert": root.file}
    lists = [root.revoke("none"), root.revoke("usual", usual), garbage, absent]
    assert clients.compare(verify | {"sslcrl": file} for file in lists) == ["TLSv1.3", None] + ["TLSv1.3"] * 2
    folder = tmp_path / "lists"
    folder.mkdir()
    (folder / "usual.crl").write_bytes(lists[1].read_bytes())
    openssl("rehash", folder)
    assert clients.compare([verify | {"sslcrldir": folder}]) == [None]

    (tmp_path / ".postgresql").mkdir()
    (tmp_path / ".postgresql/root.crt").write_bytes(root.file.read_bytes())
    assert clients.compare([{"sslmode": "verify-full"}]) == ["TLSv1.3"]
    (tmp_path / ".postgresql/root.crl").write_bytes(lists[1].read_bytes())
    assert clients.compare([{"sslmode": "require"}, {}]) == [None, "plain"]


def test_server_without_tls_is_mentioned_once_by_a_run(serve, new_waldelta):
    wd = new_waldelta(serve(None).server.database())
    assert wd.once().count("falling back to plain text, since the server does not offer TLS") == 1
    wd.db.close()


def test_what_psql_passes_over_in_silence_is_logged(serve, root, usual, tmp_path):
    clients, absent = serve(usual), tmp_path / "absent"
    for parameters, words in [
        ({"sslrootcert": absent}, "the server is not verified"),
        ({"sslrootcert": root.file, "sslcrl": absent}, "revocation is not checked"),
        ({"sslcert": absent}, "none is sent"),
    ]:
        outcome, log = clients.waldelta(clients.text({"sslmode": "require"} | parameters))
        assert (outcome, log.count(words)) == ("TLSv1.3", 1), log


@pytest.mark.parametrize("newest", ["TLSv1.2", "TLSv1.3"])
@pytest.mark.long
def test_client_certificates_and_their_keys(serve, root, usual, stranger, tmp_path, newest):
    clients = serve(usual, ssl_max_protocol_version=newest)
    old = root.issue_version_1("by_cert")

    def key(name, mode, *options):
        openssl("pkey", "-in", old.key, "-out", tmp_path / name, *options)
        (tmp_path / name).chmod(mode)
        return tmp_path / name

    locked, foreign = key("locked", 0o600, "-aes256", "-passout", "pass:open up"), stranger.issue("by_cert")
    cases = [
        ({}, True),
        ({"sslcertmode": "require"}, True),
        ({"sslkey": key("binary", 0o400, "-outform", "DER")}, True),
        ({"sslkey": locked, "sslpassword": "open up"}, True),
        ({"sslkey": locked, "sslpassword": "wrong"}, False),
        ({"sslkey": key("public", 0o644)}, False),
        ({"sslkey": usual.key}, False),
        ({"sslkey": tmp_path / "absent"}, False),
        ({"sslcert": foreign.file, "sslkey": foreign.key}, False),
        ({"sslcertmode": "disable"}, False),
        ({"user": "postgres", "sslcert": None, "sslcertmode": "require"}, False),
    ]
    base = {"user": "by_cert", "sslmode": "require", "sslcert": old.file, "sslkey": old.key}
    outcomes = clients.compare(base | case for case, _ in cases)
    assert outcomes == [newest if connects else None for _, connects in cases]
    clients.compare([base | {"sslkey": key("shared", 0o440)}])
    clients.compare(base | case | {"sslmode": "prefer", "user": "postgres"} for case, _ in cases)


def test_require_auth_with_each_method(serve, usual):
    lists = ["none", "password", "md5", "scram-sha-256", "md5,password", "!none", "!md5,!password", "gss"]
    users = ["trusted", "by_password", "by_md5", "postgres"]
    cases = [{"user": user, "require_auth": methods} for user in users for methods in lists]
    assert sum(map(bool, serve(usual).compare(cases))) == 11


PARAMETERS = {
    "keepalives": ["1", "0", "yes"],
    "keepalives_idle": ["60", "soon"],
    "keepalives_interval": ["5"],
    "keepalives_count": ["3"],
    "tcp_user_timeout": ["10000", "1s"],
    "connect_timeout": ["5", "0", "-1", "5s"],
    "gssencmode": ["disable", "prefer", "require", "no"],
    "krbsrvname": ["postgres"],
    "gsslib": ["gssapi"],
    "gssdelegation": ["0"],
    "client_encoding": ["UTF8", "LATIN1"],
    "options": ["-c work_mem=8MB", "-c nothing=1"],
    "application_name": ["a b"],
    "fallback_application_name": ["a"],
    "replication": ["database"],
    "target_session_attrs": ["any", "read-write", "primary", "prefer-standby", "master"],
    "load_balance_hosts": ["disable", "random", "on"],
    "channel_binding": ["require", "on"],
    "require_auth": ["md5,!password", "scram", "md5,md5"],
    "requirepeer": ["ignored over TCP"],
    "requiressl": ["1", "0"],
    "sslmode": ["on"],
    "sslcompression": ["0", "1"],
    "sslsni": ["0", "1"],
    "sslcertmode": ["allow", "on"],
    "sslnegotiation": ["postgres", "direct", "on"],
    "ssl_min_protocol_version": ["TLSv1", "tlsv1.3", "SSLv3"],
    "ssl_max_protocol_version": ["TLSv1.2", "TLSv1.1"],
    "min_protocol_version": ["3.0"],
    "max_protocol_version": ["3.0", "latest"],
    "oauth_client_id": ["unused"],
    "hostaddr": ["127.0.0.1,127.0.0.1", "not an address"],
    "service": ["absent"],
    "schema": ["public"],
}


@pytest.mark.long
def test_each_parameter(serve, usual):
    clients = serve(usual)
    clients.compare({key: value} for key, values in PARAMETERS.items() for value in values)
    assert clients.compare([{"sslmode": "require", "sslnegotiation": "direct"}]) == ["TLSv1.3"]
    assert clients.compare([{"sslmode": "disable", "requiressl": 1}]) == ["TLSv1.3"]
    url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{clients.server.port}/postgres"
    queries = [
        "keepalives=1&gssencmode=disable",
        "ssl=true",
        "ssl=1",
        "options=-c%20work_mem%3D8MB",
        "user=%00",
    ]
    assert list(map(bool, clients.compare(f"{url}?{query}" for query in queries))) == [1, 1, 0, 1, 0]


def test_variables_and_service_files(serve, usual, tmp_path):
    clients = serve(usual)
    for variable, value, outcome in [
        ("PGREQUIREAUTH", "md5", None),
        ("PGGSSENCMODE", "require", None),
        ("PGSSLMAXPROTOCOLVERSION", "TLSv1.2", "TLSv1.2"),
        ("PGSSLCERTMODE", "require", None),
        ("PGSSLMODE", "disable", "plain"),
    ]:
        assert clients.compare([{}], {variable: value}) == [outcome]
    assert clients.compare([{"user": "plain_only"}], {"PGREQUIRESSL": "1"}) == [None]

    lines = "\n".join(f"{key}={value}" for key, value in clients.defaults.items())
    for file in (".pg_service.conf", "pg_service.conf"):
        (tmp_path / file).write_text(
            f"[other]\nport=1\n\n[shop]\n# a comment\n{lines}\nsslmode=require\nsslmode=disable\n"
        )
        cases = ["service=shop", "service=shop sslmode=disable", "postgres://?service=shop"]
        assert clients.compare(cases, {"PGSSLMODE": "verify-ca"}) == ["TLSv1.3", "plain", "TLSv1.3"]
        (tmp_path / file).unlink()


def test_requirepeer_on_a_unix_socket(serve):
    clients = serve(None)
    socket = {"host": clients.server.home, "hostaddr": None, "sslmode": "require"}
    owner = Path(clients.server.data).owner()
    assert clients.compare(socket | {"requirepeer": user} for user in (owner, "other")) == ["plain", None]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("jdbc:postgresql://127.0.0.1/shop?user=app&password={}", "JDBC.*Remove `jdbc:`"),
        ("postgresql+psycopg2://app:{}@127.0.0.1/shop", "SQLAlchemy.*driver's name"),
        ("postgresql://app:{}@127.0.0.1/shop?schema=public", r"Prisma.*\[\[tables\]\]"),
        ("postgres://app:{}@127.0.0.1/shop?gssencmode=require", "GSSAPI.*sslmode=verify-full"),
    ],
)
def test_refusal_names_the_cause_and_the_right_form(server, tmp_path, url, words):
    outcome, log = Clients(server, tmp_path).waldelta(url.format(PASSWORD))
    assert outcome is None and re.search(words, log), log
    assert "GSSAPI" in words or "postgres://user:password@host:port/database" in log
