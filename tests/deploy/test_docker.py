"""What can be told about the image and the Compose example without a Docker engine."""

import json
import re
import tomllib

from deploy.programs import DEPLOY, KUBERNETES, run
from harness.postgres import PASSWORD
from harness.service import Process, binary
from harness.system import ROOT, free_port

DOCKERFILE = (DEPLOY / "docker/Dockerfile").read_text()


def test_the_build_has_the_projects_rust_and_every_file_that_is_built_in():
    rust = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    assert f"FROM rust:{rust}-" in DOCKERFILE

    context = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    built_in = {
        (source.parent / path).resolve().relative_to(ROOT).parts[0]
        for source in ROOT.glob("crates/*/src/**/*.rs")
        for path in re.findall(r'include_(?:str|bytes)!\(\s*"(.+?)"', source.read_text())
    }
    assert built_in
    assert built_in <= set(context)


def test_compose_accepts_the_example_and_its_variables_and_health_check_work(db, wd):
    compose = [KUBERNETES / "docker-compose", "-f", DEPLOY / "docker/compose.yaml", "config", "--format=json"]
    no_engine = {"DOCKER_HOST": f"unix://{wd.home}/none", "DOCKER_CONFIG": wd.home}
    assert "choose a password" in run(*compose, code=1, POSTGRES_PASSWORD="", **no_engine)
    rendered = run(*compose, POSTGRES_PASSWORD=PASSWORD, **no_engine)
    for theirs, ours in {
        "@postgres/shop": f"@127.0.0.1:{db.cluster.port}/{db.name}",
        "/var/lib/waldelta": str(wd.home),
        "0.0.0.0:9464": f"127.0.0.1:{(port := free_port())}",
        "127.0.0.1/9464": f"127.0.0.1/{port}",
        "$$": "$",
    }.items():
        assert theirs in rendered
        rendered = rendered.replace(theirs, ours)
    service = json.loads(rendered)["services"]["waldelta"]
    assert (service["build"]["context"], service["build"]["dockerfile"]) == (
        str(ROOT),
        "deploy/docker/Dockerfile",
    )
    health_check = service["healthcheck"]["test"][1:]
    run(*health_check, code=1)

    db.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    arguments = json.loads(re.search(r"^CMD (.+)", DOCKERFILE, re.MULTILINE)[1])
    process = Process([binary(), *arguments], wd.environment | service["environment"], wd.home / "log")
    wd.processes.append(process)
    process.wait_for_log("streaming from")

    run(*health_check)
    wd.assert_equal("t")
