"""Defines pipes, feeds them, and reads their tables with readers that are not ours."""

import json
import os
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.oracle import Location
from harness.service import Process, Waldelta
from harness.system import clean_environment, eventually, free_port

TOKEN = "a-token-of-the-tests-0123456789"


def lines(records: Iterable[Any]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class Pipe:
    """`options` is its entry in the configuration."""

    def __init__(self, wd: Waldelta, name: str = "raw.t", **options: Any) -> None:
        self.wd, self.name = wd, name
        self.options = {"name": name} | options
        wd.config.setdefault("pipes", []).append(self.options)

    def location(self, suffix: str = "") -> Location:
        return self.wd.location(self.name.replace(".", "/") + suffix)

    def rows(self, *columns: str, reader: str = "deltalake") -> list[Any]:
        """Sorted by the first column. One column gives its values, and several give tuples."""
        found = self.location().read(reader).to_pylist()
        rows = sorted(
            (tuple(row[it] for it in columns) for row in found), key=lambda it: (it[0] is None, it[0])
        )
        return [row[0] for row in rows] if len(columns) == 1 else rows

    def types(self) -> dict[str, Any]:
        return {
            it["name"]: it["type"] for it in json.loads(self.location().open().schema().to_json())["fields"]
        }

    def rescued(self) -> list[Any]:
        return [json.loads(text) for text in self.rows("_rescued") if text]

    def rejected(self) -> list[Any]:
        return sorted(self.location("_rejected").read().to_pylist(), key=lambda row: str(row["origin"]))

    def status(self) -> Any:
        return next(pipe for pipe in self.wd.status()["pipes"] if pipe["name"] == self.name)

    def wait_for_state(self, state: str) -> str:
        """Returns the reason."""
        found = eventually(f"{self.name} is {state}", lambda: (it := self.status())["state"] == state and it)
        return str(found["reason"])


class FilePipe(Pipe):
    def __init__(self, wd: Waldelta, name: str = "raw.t", **options: Any) -> None:
        self.folder = wd.home / "drop" / name
        self.folder.mkdir(parents=True)
        files = {"url": str(self.folder), "interval": "100ms"} | options.pop("files", {})
        super().__init__(wd, name, files=files, **options)

    def put(self, name: str, content: bytes | str | list[Any]) -> Path:
        """The file appears whole. A list is written as JSON Lines."""
        file, draft = self.folder / name, self.folder / ".draft"
        file.parent.mkdir(parents=True, exist_ok=True)
        content = lines(content) if isinstance(content, list) else content
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        # A file that is younger than a second would be waited for.
        os.utime(draft, (written := time.time() - 2, written))
        return draft.replace(file)

    def load(self, content: bytes | str | list[Any], name: str | None = None, code: int = 0) -> str:
        """Adds a file, and runs once. Returns the log."""
        self.put(name or f"{len(list(self.folder.iterdir())):04}", content)
        return self.wd.once(code)


class HttpPipe(Pipe):
    def __init__(self, wd: Waldelta, name: str = "raw.t", **options: Any) -> None:
        self.token_file = wd.home / f"{name}.token"
        self.token_file.write_text(TOKEN + "\n")
        ingest = wd.config.setdefault("ingest", {"listen": f"127.0.0.1:{free_port()}", "interval": "1ms"})
        self.url = f"http://{ingest['listen']}/v1/pipes/{name}"
        self.curl_options: list[str] = []
        super().__init__(wd, name, http={"token_file": str(self.token_file)}, **options)

    def curl(self, path: str, *options: str, body: bytes = b"", token: str = TOKEN) -> tuple[int, Any]:
        """The status, which is 0 without an answer, and the body."""
        command = ["curl", "--disable", "--silent", "--noproxy", "*", "--write-out", "%{http_code}"]
        command += [
            "--header",
            f"Authorization: Bearer {token}",
            *self.curl_options,
            *options,
            self.url + path,
        ]
        output = subprocess.run(command, input=body, env=clean_environment(), capture_output=True).stdout
        return int(output[-3:]), json.loads(output[:-3] or "null")

    def post(
        self, body: bytes | list[Any], query: str = "", *headers: str, token: str = TOKEN
    ) -> tuple[int, Any]:
        options = [word for header in headers for word in ("--header", header)]
        body = lines(body) if isinstance(body, list) else body
        return self.curl(f"/rows?{query}", "--data-binary", "@-", *options, body=body, token=token)

    def start(self) -> Process:
        """Starts the service, and returns once the pipe takes requests."""
        process = self.wd.spawn("run")
        process.wait_for_log("taking rows")
        eventually("the pipe takes requests", lambda: self.curl("/channels/any")[0] == 200)
        return process
