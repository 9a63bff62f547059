"""The tarball and the .deb, unpacked but not installed, and the systemd units in them."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest

from deploy.installed import assert_replicates
from deploy.programs import DEPLOY, fetch, run
from harness.postgres import PASSWORD
from harness.service import Process, binary
from harness.system import ROOT, eventually, free_port

UNITS = ["waldelta.service", "waldelta-once.service", "waldelta-once.timer"]
PREFIXES = {"deb": "usr", "tarball": "usr/local"}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist with a space")
    run(ROOT / "scripts/dist", folder, WALDELTA_BIN=binary(), GZIP_LEVEL=1)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=PREFIXES)
def unpacked(request, dist):
    """A root directory, and the prefix in it that has the package."""
    root = dist / request.param
    prefix = root / PREFIXES[request.param]
    prefix.mkdir(parents=True)
    if request.param == "deb":
        run("dpkg-deb", "-x", *dist.glob("*.deb"), root)
    else:
        run("tar", "-x", "-f", *dist.glob("*.tar.gz"), "-C", prefix, "--strip-components=1")
    return root, prefix


def test_the_packed_binary_replicates_a_table(unpacked, wd):
    _, prefix = unpacked
    assert_replicates(prefix / "bin/waldelta", wd)


def test_packages_have_the_licence_and_completions(unpacked):
    _, prefix = unpacked
    assert (prefix / "share/doc/waldelta/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert next(prefix.glob("share/zsh/*/_waldelta")).read_text().startswith("#compdef waldelta")
    assert "complete -c waldelta" in (prefix / "share/fish/vendor_completions.d/waldelta.fish").read_text()
    script = prefix / "share/bash-completion/completions/waldelta"
    assert "waldelta" in run("bash", "-c", 'source "$0" && complete -p waldelta', script)


def test_the_deb_names_its_version_and_libraries_and_the_sums_are_right(dist):
    (deb,) = dist.glob("*.deb")
    assert run("dpkg-deb", "-f", deb, "Version").split() == run(binary(), "--version").split()[1:]
    assert "libc6 (>= " in run("dpkg-deb", "-f", deb, "Depends")
    assert {line.split()[1] for line in run("dpkg-deb", "-c", deb).splitlines()} == {"root/root"}
    assert (dist / "SHA256SUMS").read_text().splitlines() == [
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}"
        for file in (*dist.glob("*.tar.gz"), deb)
    ]


def test_systemd_accepts_the_units_where_they_are_installed(unpacked):
    root, _ = unpacked
    # What the system would add: systemd's own targets, and procps.
    for target in Path("/lib/systemd/system").glob("*.target"):
        (root / "usr/lib/systemd/system").mkdir(parents=True, exist_ok=True)
        shutil.copy(target, root / "usr/lib/systemd/system")
    (root / "usr/bin").mkdir(exist_ok=True)
    shutil.copy(shutil.which("kill"), root / "usr/bin")

    done = subprocess.run(
        ["systemd-analyze", "verify", f"--root={root}", *UNITS], capture_output=True, text=True, check=False
    )

    # A misspelt setting is only a warning.
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.parametrize("unit", UNITS[:2])
def test_systemd_rates_the_services_as_confined(unit):
    report = run("systemd-analyze", "security", "--offline=yes", "--threshold=20", DEPLOY / "systemd" / unit)
    assert "Overall exposure level" in report


def test_the_example_configuration_works_with_the_commands_of_both_units(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    address = f"127.0.0.1:{free_port()}"
    example = (DEPLOY / "waldelta.example.toml").read_text()
    for theirs, ours in {
        "postgres://waldelta@db/shop?sslmode=verify-full&sslrootcert=system": db.url(password=""),
        "127.0.0.1:9464": address,
        "/etc/waldelta": wd.home,
        "/var/lib/waldelta": wd.home,
        "/var/cache/waldelta": wd.cache,
    }.items():
        assert theirs in example
        example = example.replace(theirs, str(ours))
    (wd.home / "waldelta.toml").write_text(example)
    (wd.home / "password").write_text(PASSWORD)

    def command(unit):
        lines = (DEPLOY / "systemd" / unit).read_text().splitlines()
        (start,) = (line for line in lines if line.startswith("ExecStart=waldelta "))
        return [binary(), *start.replace("/etc/waldelta", str(wd.home)).split()[1:]]

    run(*command("waldelta-once.service"))
    assert wd.location("t").read().num_rows == 1

    wd.processes.append(service := Process(command("waldelta.service"), wd.environment, wd.home / "log"))
    eventually("it is ready", lambda: fetch(f"http://{address}/readyz")[0] == 200)
    db.sql("INSERT INTO t VALUES (2)")
    # The timer's run works through the service, although the address is taken.
    run(*command("waldelta-once.service"))
    assert wd.location("t").read().num_rows == 2
    service.stop()
