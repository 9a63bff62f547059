"""What a person or a log collector sees: logs, `status --watch`, progress bars, prompts and completions."""

import json
import os
import pty
import re
import signal
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress
from datetime import datetime

import pytest

from harness import manual
from harness.faults import wait_until_slots_are_free
from harness.operating import invoke
from harness.scenarios import churn, create, create_bulky
from harness.system import eventually

ESCAPE = "\x1b["
RATE = r"\d ?(\w*B|rows)/s"


class Terminal:
    """A command with a pseudo-terminal for its input and both outputs."""

    def __init__(self, wd, *args):
        self.ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (40, 160))
        environment = wd.environment | {"TERM": "xterm"}
        self.popen = subprocess.Popen(
            wd.command(*args), env=environment, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)
        self.output = b""
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self):
        with suppress(OSError):
            while data := os.read(self.ours, 1 << 16):
                self.output += data

    @property
    def text(self):
        return self.output.decode(errors="replace")

    def wait_for(self, pattern):
        eventually(f"the terminal shows {pattern}", lambda: re.search(pattern, self.text), timeout=30)

    def finish(self):
        code = self.popen.wait(60)
        self.reader.join()
        return code


@contextmanager
def on_terminal(wd, *args):
    terminal = Terminal(wd, *args)
    try:
        yield terminal
    finally:
        terminal.popen.kill()
        terminal.finish()
        os.close(terminal.ours)
        print(terminal.text[-3000:])


def json_lines(text):
    lines = [json.loads(line) for line in text.splitlines()]
    assert all(datetime.fromisoformat(line["timestamp"]) and line["message"] for line in lines)
    return lines


def test_logs_are_json_lines_up_to_the_final_error(db, wd):
    create(db, "t")
    wd.config["log"] = {"format": "JSON"}
    lines = json_lines(wd.once())
    assert {line["level"].lower() for line in lines} == {"info"}
    assert any("public.t" in line.values() or "public/t" in line.values() for line in lines), lines

    wd.config["tables"] = [{"name": "nowhere"}]
    last = json_lines(wd.once(code=3))[-1]
    assert last["level"].lower() == "error" and "public.nowhere" in last["message"]
    assert not wd.run("run", "--once", "--log-format", "text", code=3).stderr.startswith("{")

    (only,) = json_lines(invoke(wd, "run", "--config", "absent.toml", "--log-format", "json", code=2).stderr)
    assert "absent.toml" in only["message"]


def test_log_is_quiet_and_has_levels(db, wd):
    create(db, "t")
    wd.config["log"] = {"level": "warn"}
    assert wd.once() == ""
    del wd.config["log"]
    process = wd.start()
    wd.sync()
    before = process.log()
    for _ in range(3):
        db.sql(churn("t"))
        wd.sync()
    assert process.log() == before


def test_status_watch_follows_the_service_until_it_is_interrupted(db, wd):
    create(db, "t")
    wd.start()
    wd.sync()
    wd.config["log"] = {"level": "warn"}
    piped = wd.spawn("status", "--watch", "--json")
    with on_terminal(wd, "status", "--watch") as terminal:
        terminal.wait_for(r"public\.t +streaming +3 ")
        piped.wait_for_log("\n")
        db.sql("INSERT INTO t VALUES (4, 'd')")
        terminal.wait_for(r"public\.t +streaming +4 ")
        assert ESCAPE in terminal.text
        terminal.popen.send_signal(signal.SIGINT)
        assert terminal.finish() == 0
    piped.wait_for_log('"rows":4')
    piped.stop(signal.SIGINT)
    rows = [json.loads(line)["tables"][0]["rows"] for line in piped.log().splitlines()]
    assert (rows[0], rows[-1]) == (3, 4)


@pytest.mark.long
def test_copy_and_verify_show_progress_only_on_a_terminal(db, wd):
    create_bulky(db, "t", 1)
    db.sql("ANALYZE t")
    wd.config["copy"] = {"max_rate": "500KiB/s"}
    for command in (["run", "--once"], ["verify"]):
        with on_terminal(wd, *command) as terminal:
            assert terminal.finish() == 0
        assert re.search(rf"public.t[^\r\n]*{RATE}[^\r\n]*(left|ETA)", terminal.text, re.IGNORECASE), command

    wd.run("resync", "t")
    for command in (["run", "--once"], ["verify"]):
        done = wd.run(*command)
        assert not re.search(f"{re.escape(ESCAPE)}|\r|{RATE}.*left", done.stdout + done.stderr)


def test_teardown_asks_on_a_terminal(db, wd):
    create(db, "t")
    wd.once()
    wait_until_slots_are_free(db)
    for answer, slots_left in [(b"\n", 1), (b"no\n", 1), (b"yes\n", 0)]:
        with on_terminal(wd, "teardown") as terminal:
            terminal.wait_for(r"(?s)waldelta_inserts.*\?")
            os.write(terminal.ours, answer)
            assert (terminal.finish() == 0) == (slots_left == 0)
        assert db.value("SELECT count(*) FROM pg_replication_slots") == slots_left


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "elvish", "powershell"])
def test_completions_know_every_command_and_need_no_configuration(wd, shell):
    script = invoke(wd, "completions", shell).stdout
    assert all(word in script for word in [*manual.commands(), "once", "log-format"])


def test_bash_completes_a_command_and_a_flag(wd):
    (wd.home / "completions").write_text(invoke(wd, "completions", "bash").stdout)
    for words, wanted in [("waldelta tear", "teardown"), ("waldelta status --wa", "--watch")]:
        script = f"""source completions; COMP_WORDS=({words}); COMP_CWORD={words.count(" ")}
                     _waldelta waldelta "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo $COMPREPLY"""
        assert subprocess.check_output(["bash", "-c", script], cwd=wd.home, text=True).strip() == wanted


def test_values_that_changes_shows_cannot_steer_the_terminal(db, wd):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, E'é\\x1b]0;title\\u009b')")
    wd.config["defaults"] = {"change_feed": True}
    wd.once()

    with on_terminal(wd, "changes", "t", "--format", "csv") as terminal:
        assert terminal.finish() == 0

    assert "1,é\ufffd]0;title\ufffd,insert" in terminal.text
