"""Tables that are created after `init --sql`: what its function does for the role, and what it refuses."""

import psycopg
import pytest

from harness import oracle
from harness.operating import Check, psql
from harness.postgres import PASSWORD
from harness.scenarios import churn, column, create, follows_attachments, in_state, published, reason


@pytest.fixture
def install(db, wd):
    """Runs the script, and has waldelta connect as the role that it makes."""

    def install(*flags):
        role = f"r_{db.name}"
        wd.config["source"]["url"] = db.url()
        psql(db, wd.run("init", "--sql", "--role", role, *flags).stdout)
        db.sql(f"ALTER ROLE {role} PASSWORD '{PASSWORD}'")
        wd.config["source"]["url"] = db.url(role)
        return role

    return install


def test_new_tables_schemas_partitions_tenants_and_heirs_need_no_grant(db, wd, install):
    db.sql("""CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent VALUES (1);
              CREATE SCHEMA tenant_1 CREATE TABLE bills (id int PRIMARY KEY)""")
    wd.config["tables"] = [
        {"name": "parent", "children": True},
        {"name": "events*", "mode": "append"},
        {"name": "tenant_*.bills", "target": "all/bills", "merge": True},
        {"name": "public.*"},
        {"name": "{app}.*", "target": "app/{table}"},
    ]
    install()
    wd.start()
    wd.sync()

    db.sql("""CREATE SCHEMA "{app}"; CREATE SCHEMA heirs;
              CREATE TABLE events (n int); INSERT INTO events VALUES (1);
              CREATE TABLE heirs.child (PRIMARY KEY (id)) INHERITS (parent);
              INSERT INTO heirs.child VALUES (2);
              CREATE SCHEMA tenant_2 CREATE TABLE bills (id int PRIMARY KEY);
              INSERT INTO tenant_2.bills VALUES (7);
              CREATE TABLE keyed (id int PRIMARY KEY) PARTITION BY RANGE (id);
              CREATE TABLE keyed_1 PARTITION OF keyed DEFAULT; INSERT INTO keyed VALUES (1);
              CREATE TABLE loose (id int) PARTITION BY LIST (id);
              CREATE TABLE loose_1 PARTITION OF loose (PRIMARY KEY (id)) FOR VALUES IN (1);
              INSERT INTO loose VALUES (1)""")
    create(db, "t", '"{app}".u')
    wd.sync()
    db.sql(f"""{churn("t")} CREATE TABLE loose_2 PARTITION OF loose (PRIMARY KEY (id)) FOR VALUES IN (2);
               INSERT INTO loose VALUES (2); INSERT INTO keyed VALUES (2)""")

    wd.assert_equal("t", "events", "keyed", "loose")
    oracle.assert_equal(db, ("{app}", "u"), wd.location("app/u"))
    assert column(wd, "parent") == [1, 2] and column(wd, "all/bills") == [7]
    assert wd.copies("all/bills") == wd.copies("parent") == 1
    # The key has altered the only column of `loose_2`, so in the catalog that looks like an attached table.
    assert wd.copies("loose") == (1 if follows_attachments(db) else 2)
    assert "awaiting" not in wd.processes[0].log()


def test_the_role_can_neither_change_tables_nor_misuse_the_function(db, wd, install):
    create(db, "t")
    wd.config |= {"exclude": ["secret"], "tables": [{"name": "public.*"}, {"name": "pg_catalog.*"}]}
    role = install()
    db.sql(f"""CREATE SCHEMA other; CREATE TABLE keyless (n int); CREATE VIEW v AS SELECT 1;
               CREATE TABLE secret (id int PRIMARY KEY) PARTITION BY RANGE (id);
               CREATE TABLE piece PARTITION OF secret DEFAULT;
               CREATE TABLE root (id int) PARTITION BY RANGE (id);
               ALTER TABLE root REPLICA IDENTITY FULL;
               CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
               CREATE UNLOGGED TABLE fast (id int PRIMARY KEY);
               CREATE TABLE nothing (id int PRIMARY KEY); ALTER TABLE nothing REPLICA IDENTITY NOTHING;
               CREATE ROLE {role}_other LOGIN PASSWORD '{PASSWORD}';
               GRANT USAGE ON SCHEMA waldelta_admin TO PUBLIC""")
    create(db, "later", "other.t")
    refused = [
        "secret",
        "piece",
        "other.t",
        "pg_authid",
        "keyless",
        "root",
        "deferred",
        "nothing",
        "fast",
        "v",
    ]

    def publish(table):
        oid = db.value("SELECT %s::regclass::oid", [table])
        return f"SELECT waldelta_admin.waldelta_publish({oid}, false, false)"

    with (
        psycopg.connect(db.url(f"{role}_other"), autocommit=True) as other,
        pytest.raises(psycopg.errors.InsufficientPrivilege, match="function"),
    ):
        other.execute(publish("later"))
    with psycopg.connect(db.url(role), autocommit=True) as own:
        # Neither of these may be taken for Postgres's own.
        own.execute("""CREATE SCHEMA trap; SET search_path = trap, pg_catalog, public;
                       CREATE FUNCTION trap.pg_has_role(oid, text) RETURNS bool
                           LANGUAGE sql AS 'SELECT 1 / 0 = 1';
                       CREATE TEMP TABLE pg_index (n int)""")
        assert own.execute(publish("later")).fetchone() == (True,)
        changes = ["INSERT INTO {} VALUES (9)", "UPDATE {} SET v = ''", "DELETE FROM {}", "TRUNCATE {}"]
        changes += ["ALTER TABLE {} ADD n int", "DROP TABLE {}", "CREATE INDEX ON {} (v)"]
        statements = [change.format(table) for change in changes for table in ("t", "later")]
        statements += [*map(publish, refused), "TABLE secret", "TABLE piece", "TABLE keyless"]
        statements += [
            "DROP FUNCTION waldelta_admin.waldelta_publish",
            "ALTER PUBLICATION waldelta ADD TABLE keyless",
        ]
        for statement in statements:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                own.execute(statement)

    assert published(db) == {"t", "later"}
    db.sql("UPDATE keyless SET n = 1")


@pytest.mark.parametrize("cause", ["declined", "selected later"])
@pytest.mark.long
def test_without_the_function_tables_await_one_command_and_page_nobody(db, wd, install, cause):
    create(db, "t")
    wd.config["tables"] = [{"name": "*.*" if cause == "declined" else "t"}]
    install()
    flags = ["--existing-only"] if cause == "declined" else []
    install(*flags)
    wd.config["tables"] = [{"name": "*.*"}]
    wd.start()
    names = [f"later{n}" for n in range(12)]
    create(db, *names)
    wd.sync()

    assert not in_state(wd, "failed") and "awaiting a grant" in reason(wd, "later0", "skipped")
    assert not Check(wd).subjects("error")
    for command in ("status", "check"):
        assert wd.run(command).stdout.count("waldelta init --sql`, which mends") == 1

    install(*flags)
    wd.assert_equal(*names)
