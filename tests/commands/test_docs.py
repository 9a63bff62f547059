"""The manual and `--help` are true. The metrics are in `test_http`, the README's steps in `test_setup`."""

import json
import re
import shlex
import subprocess
import tomllib

import pytest

from harness import manual
from harness.service import binary, toml
from harness.system import ROOT, clean_environment

CONFIGURATION = ROOT / "docs/configuration.md"
COMMANDS = ROOT / "docs/commands.md"
KEY_STRUCTS = ROOT / "crates/cli/src/configuration/keys.rs"


@pytest.fixture
def run(tmp_path):
    """Runs the binary in an empty folder. Nothing here names a server that it could reach."""

    def run(*args):
        environment = clean_environment() | {"HOME": str(tmp_path)}
        return subprocess.run(
            [binary(), *args], env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60
        )

    return run


@pytest.fixture
def load(run, tmp_path):
    """Has the binary read a configuration, with every address and secret replaced by a local one."""

    def load(config):
        (tmp_path / "secret").write_text("0123456789abcdef")
        nowhere = f"host={tmp_path} user=nobody"
        config = json.loads(json.dumps(config))
        config.setdefault("source", {})["url"] = nowhere
        config.setdefault("lake", {})["url"] = str(tmp_path / "lake")
        for section, key, local in [
            (config, "mask_key_file", "secret"),
            (config, "cache_dir", "cache"),
            (config["source"], "password_file", "secret"),
            (config["source"], "copy_url", nowhere),
        ]:
            if key in section:
                section[key] = local
        config["lake"].pop("options", None)
        config.get("state", {}).pop("url", None)
        (tmp_path / "example.toml").write_text("".join(f"{k} = {toml(v)}\n" for k, v in config.items()))
        return run("status", "--config", "example.toml")

    return load


def test_every_example_configuration_is_accepted(load):
    examples = [(page, code) for page in manual.PAGES for code in manual.blocks(page.read_text(), "toml")]
    assert len(examples) > 3
    for page, code in examples:
        done = load(tomllib.loads(code))
        assert done.returncode == 0, f"{page.name}:\n{code}\n{done.stderr}"


def documented_keys(title):
    return {
        key for row in manual.rows(manual.section(CONFIGURATION, title)) for key in manual.code_spans(row[0])
    }


def test_documented_keys_are_those_that_the_binary_knows(load):
    lists = {"tables": "Tables", "dynamic_tables": "Dynamic tables", "pipes": "Pipes"}
    keys = documented_keys("Keys")
    keys |= {f"{section}.{key}" for section, title in lists.items() for key in documented_keys(title)}
    inner = {key for key in keys if key.count(".") == 2}
    keys = keys - inner | {key.rpartition(".")[0] for key in inner}
    for key in keys:
        section, _, name = key.rpartition(".")
        setting = {name: [{}]}
        done = load({section: [setting] if section in lists else setting} if section else setting)
        assert "no such key" not in done.stderr, key
    assert "no such key" in load({"batch": {"size": [{}]}}).stderr

    structs = {
        name: dict(re.findall(r"(\w+): (.*),", fields))
        for name, fields in re.findall(r"(?ms)struct (\w+) \{(.*?)^\}", KEY_STRUCTS.read_text())
    }
    known = set()
    for name, kind in structs["Root"].items():
        section = structs.get(kind.removeprefix("Vec<").removesuffix(">"))
        known |= {f"{name}.{key}" for key in section} if section else {name}
    # The manual lists the keys of [defaults] once, as those of [[tables]].
    assert {key.replace("defaults.", "tables.") for key in known} == keys
    sections = {"kafka": "Kafka", "files": "Files", "http": "Requests", "csv": "Csv"}
    assert inner == {f"pipes.{name}.{key}" for name, struct in sections.items() for key in structs[struct]}
    assert set(structs["Dedupe"]) <= set(manual.code_spans(manual.section(CONFIGURATION, "Tables")))


def test_documented_commands_and_flags_are_those_of_the_help():
    text = COMMANDS.read_text()
    introduction, *sections = text.split("\n## ")
    covered = {}
    for section in sections:
        covered |= dict.fromkeys(re.split(", | and ", section.split("\n")[0]), section)
    assert set(covered) == set(manual.commands())
    for command, section in covered.items():
        linked = [
            (COMMANDS.parent / page).read_text() for page in re.findall(r"See \[.*\]\((.*)\)\.", section)
        ]
        mentioned = set(re.findall(r"--[a-z-]+", "".join([introduction, section, *linked])))
        assert manual.flags(command) <= mentioned, command


def test_every_command_line_in_the_manual_has_flags_that_exist():
    command = "|".join(manual.commands())
    seen = 0
    for page in manual.PAGES:
        text = page.read_text()
        lines = "\n".join(manual.blocks(text, "sh", "console"))
        uses = re.findall(r"(?m)^(?:\$ |sudo |\w+=\S+ )*waldelta (\S+)([^#|\n]*)", lines)
        spans = [
            re.match(rf"(?:waldelta (?=[a-z])|(?=(?:{command}) ))(\w+)(.*)", s)
            for s in manual.code_spans(text)
        ]
        for name, rest in uses + [span.groups() for span in spans if span]:
            assert name in [*manual.commands(), *manual.flags(), "--help"], f"{page.name}: {name}"
            unknown = set(re.findall(r"--[a-z-]+", rest)) - manual.flags(name) - {"--help"}
            assert not unknown, f"{page.name}: {name} {unknown}"
            seen += 1
    assert seen > 30


def test_every_example_in_the_help_parses(run):
    for command in [(), *((name,) for name in manual.commands())]:
        examples = manual.help_text(*command).split("Examples:\n")[1].split("\n\n")[0]
        lines = re.findall(r"\bwaldelta ([^#|>;&)\n]*)", examples)
        assert lines and all(any(line.startswith(name) for line in lines) for name in command), command
        for line in lines:
            # Arguments are parsed before the configuration is read, which ends the run before it connects.
            words = shlex.split(re.sub(r"""--(config|source|lake)[ =]("[^"]*"|'[^']*'|\S+)""", "", line))
            done = run(*words, "--config", "absent.toml")
            assert done.returncode == 0 or re.search("absent.toml|no source is given", done.stderr), line
            assert "Usage:" not in done.stderr and "invalid value" not in done.stderr, line


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", manual.FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_resolve_and_the_readme_lists_every_page():
    broken = []
    for page in manual.PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", manual.FENCED.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    listed = re.findall(r"\(docs/(.*?)\)", manual.section(manual.README, "Documentation"))
    assert sorted(listed) == sorted(str(page.relative_to(ROOT / "docs")) for page in manual.PAGES[1:])


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("readers.md", ["`skipChangeCommits`", "inserts", "`change_feed = true`"]),
        ("providers.md", ["| Supabase |", "REPLICATION`, from Postgres 17 on"]),
        ("providers.md", ["From Postgres 17 on, Azure", "failover slot"]),
        ("providers.md", ["IAM", "`rds.iam_auth_for_replication = 1`"]),
    ],
)
def test_pitfalls_that_only_the_manual_can_warn_of_are_in_it(page, words):
    paragraphs = (ROOT / "docs" / page).read_text().split("\n\n")
    assert any(all(word in " ".join(paragraph.split()) for word in words) for paragraph in paragraphs)
