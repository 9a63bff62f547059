"""The alert rules and the dashboard, before promtool and a real Prometheus."""

import json
import re

import yaml

from deploy.programs import DEPLOY, PROMETHEUS, prometheus, run
from harness import dynamic
from harness.pipes import FilePipe
from harness.system import eventually, free_port

RULES = DEPLOY / "prometheus/alerts.yml"
RULE_TESTS = DEPLOY / "prometheus/alerts.test.yml"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())


def expanded(query):
    """As Grafana would send it."""
    for variable, value in {"$pipeline": "shop", "$target": ".*", "$__rate_interval": "1m"}.items():
        query = query.replace(variable, value)
    return query


def test_promtool_sees_each_alert_fire_and_stay_silent():
    run(PROMETHEUS / "promtool", "check", "rules", "--lint-fatal", RULES)
    run(PROMETHEUS / "promtool", "test", "rules", RULE_TESTS)

    alerts = [rule["alert"] for g in yaml.safe_load(RULES.read_text())["groups"] for rule in g["rules"]]
    checks = [c for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for c in test["alert_rule_test"]]
    assert {(check["alertname"], "exp_alerts" in check) for check in checks} == {
        (alert, fires) for alert in alerts for fires in (True, False)
    }


def test_each_dashboard_query_has_data_and_the_alerts_follow_a_real_service(
    new_cluster, new_waldelta, tmp_path
):
    db = new_cluster({"max_slot_wal_keep_size": "1GB"}).create_database("shop")
    db.sql("""CREATE TABLE orders (id serial PRIMARY KEY, total numeric(8,2));
              CREATE TABLE events (id serial PRIMARY KEY, at timestamptz DEFAULT now());
              INSERT INTO orders (total) VALUES (1); INSERT INTO events DEFAULT VALUES""")
    wd = new_waldelta(db)
    dedupe = {"key": ["id"], "time": "at", "lookback": "1d"}
    wd.config["name"] = "shop"
    wd.config["tables"] = [
        {"name": "orders", "change_feed": True, "on_schema_change": "stop"},
        {"name": "events", "mode": "append", "dedupe": dedupe},
    ]
    dynamic.define(wd, "gold.events", "SELECT count(*) AS n FROM events")
    FilePipe(wd).put("a", [{"id": 1}])
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    wd.config["http"] = {"listen": addresses[0]}
    writer = wd.start()
    wd.config["http"] = {"listen": addresses[1]}
    standby = wd.spawn("run")
    standby.wait_for_log("standing by")
    wd.sync()
    wd.run("changes", "orders", "--consumer", "billing")
    wd.run("verify")

    with prometheus(tmp_path, addresses) as server:

        def alerts():
            """Pending ones too."""
            return {alert["labels"]["alertname"] for alert in server.get("alerts")["alerts"]}

        eventually("both are scraped", lambda: server.numbers("up") == [1, 1])
        db.sql("INSERT INTO orders (total) VALUES (2); INSERT INTO events DEFAULT VALUES")
        wd.sync()
        for panel in DASHBOARD["panels"]:
            for query in (expanded(target["expr"]) for target in panel["targets"]):
                eventually(f"{panel['title']} has data: {query}", lambda q=query: server.numbers(q))
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            assert server.get(f"label/{label}/values", **{"match[]": expanded(series)})

        assert set(re.findall(r"waldelta_\w+", RULES.read_text())) <= set(server.get("label/__name__/values"))
        assert server.numbers("waldelta_wal_room_bytes + waldelta_retained_wal_bytes"), "the labels match"
        assert {rule["health"] for g in server.get("rules")["groups"] for rule in g["rules"]} == {"ok"}
        eventually("a sound service has no alert", lambda: not alerts())

        db.sql("INSERT INTO orders (total) VALUES ('NaN')")
        eventually("the first rescued value is noticed", lambda: alerts() == {"WaldeltaValuesRescued"})
        db.sql("ALTER TABLE orders DROP total; INSERT INTO orders DEFAULT VALUES")
        eventually("the failed table is noticed", lambda: "WaldeltaTableFailed" in alerts())
        standby.stop()
        writer.stop()
        eventually("their end is noticed", lambda: alerts() >= {"WaldeltaNoWriter", "WaldeltaDown"})
