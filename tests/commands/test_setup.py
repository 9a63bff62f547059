"""From nothing to a service and back: the README's steps, `init`, `init --sql` and `teardown`."""

import json
import os
import re
import subprocess
import sys
import tomllib
from urllib.parse import quote

import psycopg
import pytest

from harness import manual, oracle
from harness.certificates import Certificate
from harness.faults import wait_until_slots_are_free
from harness.operating import Check, Endpoints, Metrics, invoke, lake_files, psql, source_objects
from harness.postgres import PASSWORD
from harness.scenarios import PG18, churn, create, in_state, published
from harness.service import Process, binary
from harness.system import free_port

pytest_plugins = ["harness.store_fixtures"]

ROLE_PASSWORD = "an0ther-Pw"


def slots_and_publications(db):
    query = "SELECT 'slot ' || slot_name FROM pg_replication_slots UNION SELECT pubname FROM pg_publication"
    return {name for (name,) in db.sql(query)}


def managed_database(server, authority):
    """Takes only TLS. Its administrator owns the tables, and is no superuser."""
    # Before 15, psql looks for an address only in the common name.
    authority.issue("127.0.0.1", "subjectAltName=IP:127.0.0.1").serve(server.init())
    (server.data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
    db = server.start().create_database("shop")
    db.sql(f"""CREATE ROLE admin LOGIN CREATEROLE REPLICATION PASSWORD '{PASSWORD}';
               ALTER DATABASE shop OWNER TO admin; ALTER SCHEMA public OWNER TO admin; SET ROLE admin""")
    create(db, "orders", "customers")
    db.sql("CREATE TABLE notes (text text); INSERT INTO notes VALUES ('no identity'); RESET ROLE")
    return db


MIGRATE = """
import json, sys, django
from django.conf import settings
from django.core.management import call_command

apps = [f"django.contrib.{it}" for it in ("contenttypes", "auth", "admin", "sessions")]
settings.configure(INSTALLED_APPS=apps, DATABASES={"default": json.loads(sys.argv[1])})
django.setup()
call_command("migrate", *sys.argv[2:], skip_checks=True)
"""


def django_migrate(db, role, step):
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": db.name,
        "USER": role,
        "PASSWORD": PASSWORD,
    }
    database |= {"HOST": "127.0.0.1", "PORT": db.cluster.port}
    subprocess.run([sys.executable, "-c", MIGRATE, json.dumps(database), *step.split()], check=True)


@pytest.mark.parametrize("binaries", [None, PG18], ids=["default server", "18"])
@pytest.mark.long
def test_readme_leads_to_a_monitored_service(new_cluster, new_waldelta, minio, tmp_path, binaries):
    authority = Certificate.self_signed(tmp_path, "root")
    server = new_cluster(start=False, binaries=binaries)
    db = managed_database(server, authority)
    wd, port = new_waldelta(db), free_port()
    minio.attach(wd)
    (wd.home / "root.crt").write_bytes(authority.file.read_bytes())
    (wd.home / ".pgpass").write_text(f"*:*:*:waldelta:{ROLE_PASSWORD}\n*:*:*:*:{PASSWORD}\n")
    (wd.home / ".pgpass").chmod(0o600)
    (wd.home / "bin").mkdir()
    (wd.home / "bin/waldelta").symlink_to(binary().resolve())
    environment = wd.environment | {key.upper(): value for key, value in minio.options().items()}
    environment |= {"PATH": f"{wd.home / 'bin'}:{server.bin}:{os.environ['PATH']}", "no_proxy": "*"}
    environment["PGPASSFILE"] = str(wd.home / ".pgpass")  # Before 15, psql ignores HOME.

    (steps,) = manual.blocks(manual.section(manual.README, "In production"), "sh")
    for theirs, ours in [
        ("9464", str(port)),
        ("db.example.com", f"127.0.0.1:{server.port}"),
        ("s3://company-lake/shop", wd.config["lake"]["url"]),
    ]:
        assert theirs in steps
        steps = steps.replace(theirs, ours)
    if server.version < 16:
        # Only a superuser may create or alter a replication role there. Managed services lift that rule.
        db.sql("CREATE ROLE waldelta LOGIN REPLICATION")
        steps = re.sub(r"admin(?=@.*\\password)", "postgres", steps)
    variables, steps = steps.split("\n\n", 1)

    def shell(step):
        return ["bash", "-ec", f"cd {wd.home}\n{variables}\n{step}"]

    def follow(step):
        done = subprocess.run(
            shell(step),
            env=environment,
            input=f"{ROLE_PASSWORD}\n" * 2,
            start_new_session=True,  # With no terminal, psql reads the new password from stdin.
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, f"{step}\n{done.stdout}{done.stderr}"
        return done.stdout

    outputs = []
    for step in filter(None, steps.splitlines()):
        if step.endswith("&"):
            wd.processes.append(Process(shell(f"exec env {step[:-1]}"), environment, wd.home / "run.log"))
        else:
            outputs.append(follow(step))
    *_, status, metrics = outputs
    assert re.search(r"public\.orders +streaming", status) and re.search(r"public\.notes +skipped", status)
    assert Metrics(metrics).get("writer") == 1
    service = Endpoints(wd.processes[0])
    service.wait_for_metric(1, "table_state", "orders", state="streaming")

    db.sql(f"{churn('orders')} UPDATE notes SET text = 'still allowed'")
    db.sql("ALTER TABLE customers ADD n int DEFAULT random() * 100")
    follow("waldelta verify --config waldelta.toml")
    for table in ("orders", "customers"):
        oracle.assert_equal(db, ("public", table), wd.location(table))
    streams = "SELECT rolname, rolsuper, ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid), pg_roles"
    assert set(db.sql(f"{streams} WHERE oid = usesysid")) == {("waldelta", False, True)}
    assert db.sql("SELECT tablename FROM pg_tables WHERE tableowner = 'waldelta'") == []

    for step in ("contenttypes 0001", "auth 0001", "auth 0008", "admin", ""):
        django_migrate(db, "admin", step)
        db.sql("""INSERT INTO django_migrations (app, name, applied) VALUES ('shop', 'between', now())""")
        follow("waldelta wait --config waldelta.toml")
    db.sql("INSERT INTO auth_group (name) VALUES ('staff'); UPDATE auth_permission SET name = upper(name)")
    follow("waldelta wait --config waldelta.toml")
    tables = [
        name for (name,) in db.sql("SELECT tablename FROM pg_tables WHERE tablename ~ '^(auth|django)_'")
    ]
    assert len(tables) == 10
    for table in tables:
        oracle.assert_equal(db, ("public", table), wd.location(table))
    assert re.match(r"Tables +12 streaming, 1 skipped\n", follow("waldelta status --config waldelta.toml"))
    assert not re.search("awaiting|ERROR", service.process.log())

    service.process.stop()
    wait_until_slots_are_free(db)
    follow("waldelta teardown --yes --config waldelta.toml")
    assert slots_and_publications(db) == set()


def test_init_writes_a_file_that_works_as_it_is(db, wd):
    create(db, "t", '"line\nbreak = ""1"""')
    db.sql("CREATE TABLE keyless (n int); CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)")
    before, file = source_objects(db), wd.home / "waldelta.toml"
    init = ("init", "--source", db.url(), "--lake", str(wd.lake))

    printed = invoke(wd, *init, "--stdout").stdout
    assert not file.exists()
    invoke(wd, *init)
    assert file.read_text().strip() == printed.strip()
    assert (source_objects(db), lake_files(wd)) == (before, {})
    assert PASSWORD not in printed
    assert tomllib.loads(printed)["lake"]["url"] == str(wd.lake)
    comments = "\n".join(line for line in printed.splitlines() if line.startswith("#"))
    for phrase in (r"public\.t\b", r"keyless.*REPLICA IDENTITY FULL", r"scratch.*SET LOGGED"):
        assert re.search(phrase, comments, re.DOTALL), printed

    file.write_text(f"{printed}\n# mine\n")
    assert "waldelta.toml" in invoke(wd, *init, code=2).stderr
    assert file.read_text().endswith("# mine\n")
    invoke(wd, *init, "--config", "other.toml")

    wd.environment["PGPASSWORD"] = PASSWORD
    invoke(wd, "run", "--once", "--config", "other.toml")
    oracle.assert_equal(db, ("public", "t"), wd.location("t"))
    assert len(published(db)) == 2


def test_script_lets_a_role_that_owns_nothing_replicate_the_selected_tables(db, wd):
    role = f'Lake "{db.name}"'
    db.sql("""CREATE SCHEMA "Odd's $$ schema";
              CREATE TABLE parts (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
              CREATE TABLE part1 PARTITION OF parts FOR VALUES FROM (0) TO (100);
              CREATE TABLE events (n int); CREATE TABLE keyless (n int);
              INSERT INTO parts VALUES (1, 'a'); INSERT INTO events VALUES (1);
              INSERT INTO keyless VALUES (1)""")
    create(db, "t", "guarded", "secret", '"Odd\'s $$ schema"."a;b"')
    db.sql("ALTER TABLE guarded ENABLE ROW LEVEL SECURITY")
    wd.config |= {"name": "shop", "exclude": ["secret"]}
    wd.config["tables"] = [{"name": "*.*"}, {"name": "events", "mode": "append"}]

    before = source_objects(db)
    script = wd.run("init", "--sql", "--role", role).stdout
    assert source_objects(db) == before
    psql(db, script)
    psql(db, script)
    attributes = "SELECT rolcanlogin, rolreplication, rolsuper, rolpassword FROM pg_authid WHERE rolname = %s"
    assert db.sql(attributes, [role]) == [(True, True, False, None)]
    owners = db.sql("SELECT pubname, pg_get_userbyid(pubowner) FROM pg_publication ORDER BY 1")
    assert owners == [("shop", role), ("shop_inserts", role)]
    assert not db.value("SELECT has_table_privilege(%s, 'secret', 'SELECT')", [role])
    assert not published(db) & {"secret", "keyless"}
    db.sql("UPDATE keyless SET n = 2; UPDATE events SET n = n")

    psql(db, f"""ALTER ROLE "{role.replace('"', '""')}" PASSWORD '{PASSWORD}'""")
    wd.config["source"]["url"] = db.url(quote(role))
    assert not (report := Check(wd)).subjects("error"), report
    wd.once()
    db.sql(
        f"{churn('t')} {churn('guarded')} INSERT INTO parts VALUES (2, 'b'); INSERT INTO events VALUES (2)"
    )
    wd.assert_equal("t", "guarded", "parts", "events")
    assert "Odd's $$ schema.a;b" in in_state(wd, "streaming")

    create(db, "later")
    wd.config["tables"].append({"name": "guarded", "mode": "append"})
    # The connected role is now the default, since it cannot create others.
    assert role.replace('"', '""') in wd.run("init", "--sql").stdout
    wd.assert_equal("t", "later", "guarded")
    assert wd.copies("t") == 1


def test_script_needs_a_source_but_no_lake(db, wd):
    create(db, "t")
    assert "--source" in invoke(wd, "init", "--sql", code=2).stderr
    assert re.search(r'ROLE "?waldelta\b', invoke(wd, "init", "--sql", "--source", db.url()).stdout)
    assert not (wd.home / "waldelta.toml").exists()


def test_teardown_drops_only_what_this_pipeline_made(db, wd, new_waldelta):
    create(db, "t")
    db.sql("CREATE PUBLICATION by_dba FOR TABLE t")
    guest, stranger = new_waldelta(db), new_waldelta(db)
    guest.config["name"] = "guest"
    guest.config["source"]["publication"] = "by_dba"
    guest.once()
    process = wd.start()
    wd.sync()
    everything = {"slot waldelta", "waldelta", "waldelta_inserts", "slot guest", "by_dba"}

    wd.run("teardown", "--yes", code=3)
    process.stop()
    wait_until_slots_are_free(db)
    stranger.run("teardown", "--yes", code=3)
    unconfirmed = invoke(wd, "teardown", "--config", "waldelta.toml", code=2)
    assert all(word in unconfirmed.stdout + unconfirmed.stderr for word in ("waldelta_inserts", "--yes"))
    assert slots_and_publications(db) == everything

    def teardown(service):
        return json.loads(service.run("teardown", "--yes", "--json").stdout)

    tables = {file: data for file, data in lake_files(wd).items() if "/_waldelta/" not in file}
    assert teardown(wd) == {"slot": "waldelta", "publications": ["waldelta", "waldelta_inserts"]}
    assert teardown(wd) == {"slot": None, "publications": []}
    assert slots_and_publications(db) == {"slot guest", "by_dba"}
    assert teardown(guest) == {"slot": "guest", "publications": []}
    assert slots_and_publications(db) == {"by_dba"}
    assert tables.items() <= lake_files(wd).items()

    db.sql(churn("t"))
    assert "resync" in wd.once(code=3)
    wd.run("resync", "--all")
    wd.assert_equal("t")


@pytest.mark.parametrize(
    ("form", "works"),
    [
        ("postgres://{role}:Tick%40Tock%2FTuck@{address}/{db}", True),
        ("postgres://{address}/{db}?user={role}&password=Tick%40Tock%2FTuck", True),
        ("host=127.0.0.1 port={port} dbname={db} user={role} password='Tick@Tock/Tuck'", True),
        ("postgres://{role}:Tick@Tock/Tuck@{address}/{db}", False),
    ],
    ids=["encoded", "parameter", "key=value", "not encoded"],
)
def test_password_with_at_and_slash_is_never_shown(cluster, db, wd, form, works):
    role = f"{db.name}_odd"
    create(db, "t")
    db.sql(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'Tick@Tock/Tuck'")
    url = form.format(role=role, address=f"127.0.0.1:{cluster.port}", port=cluster.port, db=db.name)
    wd.config["log"] = {"level": "debug"}
    wd.config["source"]["url"] = url

    runs = [invoke(wd, "init", "--source", url, "--lake", "lake", "--config", "new.toml", code=None)]
    for command in ("init --sql", "check", "check --json", "run --once --log-format json", "teardown --yes"):
        runs.append(wd.run(*command.split(), code=None))
    for done in runs:
        assert not re.search("Tick|Tock|Tuck", done.stdout + done.stderr), done
        assert done.returncode == 0 or (not works and done.returncode == 2 and "%2F" in done.stderr), done
    if runs[0].returncode == 0:
        assert not re.search("Tick|Tock|Tuck", (wd.home / "new.toml").read_text())
        wd.environment["PGPASSWORD"] = "Tick@Tock/Tuck"
        invoke(wd, "status", "--config", "new.toml")


def test_second_teardown_leaves_the_slot_of_a_later_lake_with_the_same_publication(db, wd, new_waldelta):
    create(db, "t")
    db.sql("CREATE PUBLICATION dba FOR TABLE t")
    later = new_waldelta(db)
    for pipeline in (wd, later):
        pipeline.config["source"]["publication"] = "dba"
    wd.once()
    wd.run("teardown", "--yes")
    later.once()

    assert "another lake" in wd.run("teardown", "--yes", code=3).stderr
    later.once()


def test_script_adds_no_table_to_somebody_elses_publication(db, wd):
    create(db, "t", "theirs")
    db.sql("CREATE PUBLICATION shop FOR TABLE theirs")
    wd.config["name"] = "shop"

    with pytest.raises(psycopg.errors.RaiseException, match="not made for waldelta"):
        db.sql(wd.run("init", "--sql", "--role", "postgres").stdout)

    assert db.sql("SELECT tablename FROM pg_publication_tables") == [("theirs",)]


def test_init_refuses_a_lake_url_with_a_secret(db, wd):
    lake = f"file://{wd.home}/lake?sig=SEKRET"
    done = invoke(wd, "init", "--source", db.url(), "--lake", lake, "--stdout", code=2)

    assert "lake.options" in done.stderr and "SEKRET" not in done.stdout + done.stderr


def test_script_needs_no_lake_and_calls_only_built_in_functions(db, wd):
    create(db, "t")
    db.sql("""CREATE TABLE calls (who text);
              CREATE FUNCTION public.format(text, text, regclass) RETURNS text LANGUAGE sql AS
              $$ INSERT INTO public.calls VALUES (current_user); SELECT pg_catalog.format($1, $2, $3) $$""")
    wd.config["lake"] = {"url": "s3://bucket/lake", "options": {"aws_endpoint": "http://127.0.0.1:1"}}

    psql(db, wd.run("init", "--sql", "--role", f"r_{db.name}").stdout)

    assert db.sql("SELECT who FROM calls") == []


def test_script_works_for_a_role_that_the_administrator_may_not_join(new_cluster, new_waldelta):
    """As on Neon, where the console makes the role."""
    db = new_cluster(binaries=PG18).create_database("shop")
    db.sql(f"""CREATE ROLE waldelta LOGIN REPLICATION NOINHERIT PASSWORD '{PASSWORD}';
               CREATE ROLE admin LOGIN CREATEROLE PASSWORD '{PASSWORD}';
               ALTER DATABASE shop OWNER TO admin; SET ROLE admin""")
    wd = new_waldelta(db)
    wd.config["source"]["url"] = db.url("waldelta")

    for table in ("orders", "later"):
        create(db, table)
        psql(db, invoke(wd, "init", "--sql", "--source", db.url("admin")).stdout, "admin")
        wd.once()
        db.sql(churn(table))
        wd.assert_equal(table)

    db.sql("ALTER TABLE later DROP CONSTRAINT later_pkey")
    wd.once()
    assert published(db) == {"orders"}
    assert not db.value("SELECT pg_has_role('waldelta', 'admin', 'MEMBER')")
    wait_until_slots_are_free(db)
    wd.run("teardown", "--yes")
    assert slots_and_publications(db) == set()
