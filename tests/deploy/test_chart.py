"""The Helm chart, before a real API server, and its pods as real processes."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml

from deploy.programs import DEPLOY, fetch, helm, kubernetes
from harness import dynamic, oracle
from harness.postgres import PASSWORD
from harness.service import Process, binary, toml
from harness.system import ROOT, eventually, free_port

EVERYTHING_ELSE = {
    "image": {"repository": "mine/waldelta", "tag": "1", "pullSecrets": ["pull"]},
    "config": (DEPLOY / "waldelta.example.toml").read_text(),
    "secrets": {"env": ["postgres", "s3"], "files": "files"},
    "cache": {"storageClass": "fast", "size": "1Gi"},
    "address": "[::]",
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "serviceAccount": {"annotations": {"role": "lake"}},
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "volumes": [{"name": "lake", "persistentVolumeClaim": {"claimName": "lake"}}],
    "volumeMounts": [{"name": "lake", "mountPath": "/lake"}],
    "podAnnotations": {"a": "b"},
    "podLabels": {"c": "d"},
    "nodeSelector": {"disk": "ssd"},
    "tolerations": [{"key": "data", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
}
# The values, and the kinds that they give besides a ConfigMap and a ServiceAccount.
MODES = {
    "defaults": ({}, "Service StatefulSet"),
    "standby": ({"standby": True}, "PodDisruptionBudget Service StatefulSet"),
    "refreshers": (
        {"refreshers": 2, "standby": True},
        "Service" + 3 * " PodDisruptionBudget StatefulSet",
    ),
    "ingest": ({"ingestPort": 9465, "pipelines": 2}, "Service Service Service StatefulSet StatefulSet"),
    "ephemeral": ({"cache": {"persistent": False}}, "Service StatefulSet"),
    "cronjob": ({"mode": "cronjob"}, "CronJob PersistentVolumeClaim"),
    "cronjob-ephemeral": ({"mode": "cronjob", "cache": {"persistent": False}}, "CronJob"),
    "two-pipelines": (
        {"pipelines": 2, "standby": True} | EVERYTHING_ELSE,
        "PodDisruptionBudget PodDisruptionBudget PodMonitor Service StatefulSet StatefulSet",
    ),
    "two-cronjobs-with-as-long-a-name-as-helm-will-allow-x": (
        {"pipelines": 2, "mode": "cronjob"} | EVERYTHING_ELSE,
        "CronJob CronJob PersistentVolumeClaim PersistentVolumeClaim",
    ),
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as server:
        # Stands in for the Prometheus Operator's definition, and checks no field.
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        definition = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        server.create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            {"metadata": {"name": "podmonitors.monitoring.coreos.com"}, "spec": definition},
        )
        yield server


def render(home, release, values):
    return list(filter(None, yaml.safe_load_all(helm(home, "template", release, values=values))))


def pods(objects):
    """The first pod of each pipeline, as its controller would make it."""
    for one in objects:
        if one["kind"] in ("CronJob", "StatefulSet"):
            spec = one["spec"].get("jobTemplate", one)["spec"]
            pod = spec["template"]
            pod["metadata"]["name"] = f"{one['metadata']['name']}-0"
            for claim in spec.get("volumeClaimTemplates", []):
                name = claim["metadata"]["name"]
                pod["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
            yield pod


@pytest.mark.parametrize("release", MODES)
def test_kubernetes_accepts_the_chart_and_its_pods_under_the_restricted_policy(api, release):
    values, kinds = MODES[release]
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.create("/api/v1/namespaces", {"metadata": {"name": release, "labels": labels}})

    helm(api.home, "lint", "--strict", values=values)
    # Server-side apply refuses unknown fields.
    helm(api.home, "install", "--namespace", release, "--server-side=true", release, values=values)

    objects = render(api.home, release, values)
    assert sorted(one["kind"] for one in objects) == sorted(["ConfigMap", "ServiceAccount", *kinds.split()])
    for pod in pods(objects):
        api.create(f"/api/v1/namespaces/{release}/pods", pod)


def test_an_upgrade_can_change_the_configuration_and_the_mode_but_not_the_pipelines(api):
    def upgrade(code=0, **values):
        return helm(api.home, "upgrade", "--install", "shop", values={"pipelines": 2} | values, code=code)

    def stored():
        return json.loads(api.request("/apis/apps/v1/namespaces/default/statefulsets/waldelta-shop-2")[1])

    upgrade()
    before = stored()["spec"]["template"]
    upgrade(config='exclude = ["public.logs"]')
    assert stored()["spec"]["template"] != before, "the pods must restart"
    upgrade(standby=True)
    assert stored()["spec"]["replicas"] == 2

    assert "the lake belongs to 2" in upgrade(code=1, pipelines=3)
    assert "create job waldelta-shop-2-now" in upgrade(mode="cronjob")
    assert stored()["reason"] == "NotFound"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {"repository": ""}}, "image.repository: build"),
        ({"pipelines": 0}, "pipelines"),
        ({"standy": True}, "standy"),
        ({"mode": "cronjob", "standby": True}, "needs mode=service"),
        ({"refreshers": 1, "pipelines": 2}, "one pipeline"),
        ({"config": 'pipes = [{ name = "t", http = { token_file = "f" } }]'}, "ingestPort"),
        ({"config": "name = shop"}, "not TOML"),
        ({"config": 'shard = "1/2"', "pipelines": 2}, "leave `shard` out"),
        ({"config": f'name = "{"x" * 50}"', "pipelines": 2}, "shorten `name`"),
    ],
)
def test_wrong_values_are_refused(tmp_path, values, message):
    assert message in helm(tmp_path, "template", values=values, code=1)


def test_the_chart_has_the_projects_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert yaml.safe_load((DEPLOY / "helm/waldelta/Chart.yaml").read_text())["appVersion"] == version


class Pod:
    """A pod's container as a process, with its volumes in a folder and its port on loopback."""

    def __init__(self, wd, pod, objects):
        (self.container,) = pod["spec"]["containers"]
        home = wd.home / f"pod{len(wd.processes)}"
        mounts = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        del mounts["tmp"]

        def moved(text):
            for name, path in mounts.items():
                text = text.replace(path, str(home / name))
            return text

        (config,) = (one["data"] for one in objects if one["kind"] == "ConfigMap")
        for volume, files in {"config": config, "secrets": {"password": PASSWORD}, "cache": {}}.items():
            Path(moved(mounts[volume])).mkdir(parents=True)
            for name, text in files.items():
                (home / volume / name).write_text(moved(text))

        self.variables = wd.environment | {v["name"]: moved(v["value"]) for v in self.container["env"]}
        self.address = f"127.0.0.1:{free_port()}"
        for port in self.container.get("ports", []):
            assert self.variables["WALDELTA_HTTP__LISTEN"] == f"0.0.0.0:{port['containerPort']}"
            self.variables["WALDELTA_HTTP__LISTEN"] = self.address
        command = [binary(), *map(moved, self.container["args"])]
        self.process = Process(command, self.variables, home / "log")
        wd.processes.append(self.process)

    def probe(self, kind):
        assert self.process.running, self.process.log()
        status, body = fetch(f"http://{self.address}{self.container[kind]['httpGet']['path']}")
        return status == 200 and body.strip()

    def wait_until(self, role):
        eventually(f"it is ready as {role}", lambda: self.probe("readinessProbe") == role)
        assert self.probe("livenessProbe")


def test_two_pipelines_cover_each_table_exactly_once_in_both_modes(db, wd):
    tables = [f"t{number}" for number in range(10)]
    for table in tables:
        db.sql(f"CREATE TABLE {table} (id serial PRIMARY KEY)")
    config = f"""name = "shop"
        source = {{ url = "{db.url(password="")}", password_file = "/run/secrets/waldelta/password" }}
        lake = {{ url = "{wd.lake}" }}
        batch = {{ interval = "100ms" }}"""

    def start(**values):
        values = {"config": config, "pipelines": 2, "secrets": {"files": "postgres"}} | values
        objects = render(wd.home, "shop", values)
        return [Pod(wd, pod, objects) for pod in pods(objects)]

    def write():
        db.sql(";".join(f"INSERT INTO {table} DEFAULT VALUES" for table in tables))

    def catch_up_and_compare():
        for job in start(mode="cronjob"):
            assert job.process.popen.wait(120) == 0, job.process.log()
        for table in tables:
            oracle.assert_equal(db, ("public", table), wd.location(table))

    write()
    catch_up_and_compare()

    writers = start(standby=True)
    for writer in writers:
        writer.wait_until("writer")
    standbys = start(standby=True)
    for standby in standbys:
        standby.wait_until("standby")
    writers[0].process.stop()
    write()
    standbys[0].wait_until("writer")
    catch_up_and_compare()

    shares = [json.loads(fetch(f"http://{pod.address}/status")[1])["tables"] for pod in standbys]
    assert all(shares)
    assert sorted(table["name"] for share in shares for table in share) == [f"public.{t}" for t in tables]
    assert db.sql("SELECT tablename FROM pg_publication_tables ORDER BY 1") == [(t,) for t in tables]
    assert db.sql("SELECT slot_name FROM pg_replication_slots WHERE NOT temporary ORDER BY 1") == [
        ("shop_1_of_2",),
        ("shop_2_of_2",),
    ]
    assert {wd.copies(table) for table in tables} == {1}

    # Where Helm cannot look at the cluster, another count gets this far.
    for job in start(mode="cronjob", pipelines=1):
        assert job.process.popen.wait(120) == 3, job.process.log()
    assert db.value("SELECT count(*) FROM pg_replication_slots WHERE NOT temporary") == 2


def test_refreshers_keep_the_dynamic_tables_in_pods_of_their_own(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    for number in range(6):
        dynamic.define(wd, f"sum{number}", f"SELECT sum(id) + {number} AS total FROM t")
    config = "".join(f"{key} = {toml(value)}\n" for key, value in wd.config.items())
    objects = render(wd.home, "shop", {"config": config, "refreshers": 2, "secrets": {"files": "postgres"}})
    pipeline, *refreshers = (Pod(wd, pod, objects) for pod in pods(objects))
    pipeline.wait_until("writer")
    db.sql("INSERT INTO t VALUES (2)")
    wd.sync()
    dynamic.assert_answers(wd)

    def tables_of(pod):
        return fetch(f"http://{pod.address}/metrics")[1].count("\nwaldelta_dynamic_table_rows{")

    for pod in refreshers:
        pod.wait_until("standby")
    eventually("each table is reported once", lambda: sum(map(tables_of, refreshers)) == 6)
    assert all(map(tables_of, refreshers)) and not tables_of(pipeline)
