"""An independent record of what happened to a table, kept by a trigger, and the checks that rest on it.

`audit.<table>` has the watched columns, then `_n` (the order), `_op` and `_xid`. It knows nothing of the WAL.
Only one transaction at a time may write to a watched table.
"""

from collections import Counter, defaultdict
from itertools import groupby, pairwise
from typing import Any

from harness import modes, oracle
from harness.modes import Record
from harness.postgres import Database, quote
from harness.service import Waldelta


def watch(db: Database, table: str, columns: list[str] | None = None) -> None:
    """Records the rows of a table of public as `copy`, and from now on each change to it."""
    names = columns or oracle.source_rows(db, ("public", table), where="false")[0]
    key = modes.key_of(db, f"public.{table}")

    def of(row: str, chosen: list[str]) -> str:
        return ", ".join(f"{row}.{quote(name)}" for name in chosen)

    def note(op: str, row: str) -> str:
        return f"INSERT INTO audit.{table} SELECT {of(row, names)}, '{op}'"

    same_key = f"ROW({of('OLD', key)}) = ROW({of('NEW', key)})" if key else "false"
    db.sql(f"""
        CREATE SCHEMA IF NOT EXISTS audit;
        CREATE TABLE audit.{table} AS SELECT {of(table, names)}, 'copy' AS _op FROM {table};
        ALTER TABLE audit.{table} ADD _n bigserial, ADD _xid text DEFAULT pg_current_xact_id()::text;
        CREATE FUNCTION audit.{table}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF TG_OP = 'TRUNCATE' THEN INSERT INTO audit.{table} (_op) VALUES ('truncate');
            ELSIF TG_OP = 'UPDATE' AND {same_key} THEN {note("update", "NEW")};
            ELSIF TG_OP = 'UPDATE' THEN {note("delete, of an update", "OLD")};
                                        {note("insert, of an update", "NEW")};
            ELSIF TG_OP = 'INSERT' THEN {note("insert", "NEW")};
            ELSE {note("delete", "OLD")};
            END IF;
            RETURN NULL;
        END $$;
        CREATE TRIGGER audit_rows AFTER INSERT OR UPDATE OR DELETE ON {table}
            FOR EACH ROW EXECUTE FUNCTION audit.{table}();
        CREATE TRIGGER audit_truncate AFTER TRUNCATE ON {table} EXECUTE FUNCTION audit.{table}()""")


def inserted(table: str, first_by: list[str] | None = None) -> str:
    """The condition for the audit's rows that `append` must hold: all, or the first for each key."""
    new = "_op IN ('copy', 'insert')"
    if not first_by:
        return new
    return f"_n IN (SELECT min(_n) FROM audit.{table} WHERE {new} GROUP BY {', '.join(first_by)})"


def read(db: Database, table: str) -> tuple[list[str], list[Record]]:
    """The watched columns, and the changes in their order, each with its `_committed_at`."""
    time = {"_committed_at": "pg_xact_commit_timestamp(_xid::xid)"}
    names, rows = oracle.source_rows(db, ("audit", table), computed=time)
    changes = sorted((dict(zip(names, row, strict=True)) for row in rows), key=lambda change: change["_n"])
    return names[: names.index("_op")], [c | {"_op": c["_op"].partition(",")[0]} for c in changes]


def pick(row: Record, names: list[str]) -> tuple[Any, ...]:
    return tuple(row[name] for name in names)


def assert_changelog(wd: Waldelta, table: str, target: str) -> None:
    """Leaving copies aside, the entries are the audit's: in its order, transactions and times."""
    names, changes = read(wd.db, table)
    changes = [change for change in changes if change["_op"] != "copy"]
    full = wd.db.value("SELECT relreplident = 'f' FROM pg_class WHERE oid = %s::regclass", [table])
    sent = names if full else modes.key_of(wd.db, f"public.{table}")
    stored = modes.rows(wd, target, "changelog")
    copies = {entry["_lsn"]: entry["_committed_at"] for entry in stored if entry["_op"] == "copy"}
    entries = [entry for entry in stored if entry["_lsn"] not in copies]
    assert changes, "nothing has happened"

    wanted = []
    for _, transaction in groupby(changes, lambda change: change["_xid"]):
        for seq, change in enumerate(transaction):
            values = [change[name] if change["_op"] != "delete" or name in sent else None for name in names]
            wanted.append((change["_op"], seq, *values))
    for number, (entry, expected) in enumerate(zip(entries, wanted, strict=False)):
        found = pick(entry, ["_op", "_seq", *names])
        assert found == expected, f"{target}, entry {number}: {found!r:.700}, expected {expected!r:.700}"
    assert len(entries) == len(wanted), f"{target}: {len(entries)} entries, expected {len(wanted)}"

    pairs = list(zip(entries, changes, strict=True))
    transactions = {(entry["_lsn"], change["_xid"]) for entry, change in pairs}
    assert len(transactions) == len(dict(transactions)) == len({xid for _, xid in transactions}), target
    for entry, change in pairs:
        time = max([change["_committed_at"], *(at for lsn, at in copies.items() if lsn < entry["_lsn"])])
        assert entry["_committed_at"] == time, f"{target}: {entry!r:.700}, expected the time {time}"


def versions(db: Database, table: str) -> tuple[list[str], dict[Any, list[Any]]]:
    """The watched columns, and for each key what each transaction left: its values, or None if no row."""
    (names, changes), key = read(db, table), modes.key_of(db, f"public.{table}")
    states: dict[Any, list[Any]] = defaultdict(list)
    for _, transaction in groupby(changes, lambda change: change["_xid"]):
        net: dict[Any, Any] = {}
        for change in transaction:
            if change["_op"] == "truncate":
                net = dict.fromkeys(states)
            else:
                net[pick(change, key)] = None if change["_op"] == "delete" else pick(change, names)
        for row, values in net.items():
            states[row].append(values)
    return names, states


def assert_history(wd: Waldelta, table: str, target: str) -> None:
    """Each key has exactly the versions that were committed, in their order, and none overlap."""
    (names, states), key = versions(wd.db, table), modes.key_of(wd.db, f"public.{table}")
    stored: dict[Any, list[Record]] = defaultdict(list)
    for version in sorted(modes.rows(wd, target, "history"), key=lambda row: row["_lsn"]):
        stored[pick(version, key)].append(version)
    for row in states.keys() | stored.keys():
        found = [(pick(version, names), version["_valid_to"] is None) for version in stored[row]]
        wanted = [(values, n == len(states[row])) for n, values in enumerate(states[row], 1) if values]
        assert found == wanted, f"{target}, key {row}: {found!r:.700}, expected {wanted!r:.700}"
        for old, new in pairwise(stored[row]):
            assert old["_valid_from"] <= old["_valid_to"] <= new["_valid_from"], (target, old, new)


def assert_tombstones(wd: Waldelta, table: str, target: str) -> None:
    """Each deleted key has its last values. A table without a key must have had no update or TRUNCATE."""
    names, changes = read(wd.db, table)
    if key := modes.key_of(wd.db, f"public.{table}"):
        last = {pick(change, key): pick(change, names) for change in changes if change["_op"] != "truncate"}
        wanted = Counter(last[row] for row, states in versions(wd.db, table)[1].items() if states[-1] is None)
    else:
        wanted = Counter(pick(change, names) for change in changes if change["_op"] == "delete")
    rows = modes.rows(wd, target, "soft_delete")
    found = Counter(pick(row, names) for row in rows if row["_deleted_at"])
    oracle.assert_same(f"the tombstones of {target}", (names, found), (names, wanted))


def assert_all_recorded(wd: Waldelta) -> None:
    """Checks each listed target that records more than the current rows. `append` has `expected_rows`."""
    checks = {"changelog": assert_changelog, "history": assert_history, "soft_delete": assert_tombstones}
    entries = [entry for entry in wd.config["tables"] if modes.kind(entry) in checks]
    assert entries
    for entry in entries:
        checks[modes.kind(entry)](wd, entry["name"].removeprefix("public."), entry["target"])
