"""Loopback proxies that make a healthy server look slow, dead or forgetful."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from typing import Self
from urllib.parse import unquote

from harness.system import eventually


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Listener:
    """Accepts connections and counts them. By itself it closes each at once."""

    def __init__(self) -> None:
        self.socket = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port: int = self.socket.getsockname()[1]
        self.accepted = 0
        self.connections: set[socket.socket] = set()
        self.closed = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self) -> None:
        with self.socket, suppress(OSError):
            while True:
                client, _ = self.socket.accept()
                self.accepted += 1
                threading.Thread(target=self._run, args=(client,), daemon=True).start()

    def _run(self, client: socket.socket) -> None:
        with suppress(OSError, HTTPException), self.tracked(client):
            self.serve(client)

    @contextmanager
    def tracked(self, connection: socket.socket) -> Iterator[socket.socket]:
        self.connections.add(connection)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield connection
        finally:
            self.connections.discard(connection)
            connection.close()

    def serve(self, client: socket.socket) -> None:
        pass

    def drop(self) -> None:
        """Closes the connections that are open now."""
        for connection in list(self.connections):
            hang_up(connection)

    def close(self) -> None:
        self.closed.set()
        hang_up(self.socket)
        self.drop()


class TcpProxy(Listener):
    """Relays bytes to `upstream`, each read `delay` seconds late. While `refusing`, it lets nobody in."""

    def __init__(self, upstream: int, host: str = "127.0.0.1") -> None:
        self.upstream, self.host = upstream, host
        self.delay = 0.0
        self.refusing = False
        self.relayed = 0
        self.silent: set[socket.socket] = set()
        super().__init__()

    def go_silent(self) -> None:
        """The connections that are open now pass nothing more, not even a close. New ones work."""
        self.silent |= self.connections

    def serve(self, client: socket.socket) -> None:
        if self.refusing:
            return
        with self.tracked(socket.create_connection((self.host, self.upstream))) as server:
            replies = threading.Thread(target=self._relay, args=(server, client, True), daemon=True)
            replies.start()
            self._relay(client, server)
            replies.join()

    def changed(self, reply: bytes, relayed: int) -> bytes:
        """What the client gets for these bytes of the server's, which come after `relayed` others."""
        return reply

    def _relay(self, source: socket.socket, sink: socket.socket, is_reply: bool = False) -> None:
        relayed = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(self.delay)
                if source not in self.silent:
                    sink.sendall(self.changed(data, relayed) if is_reply else data)
                    relayed += len(data)
                    self.relayed += len(data)
        if source not in self.silent:
            hang_up(sink)


class CancelKeyProxy(TcpProxy):
    """Passes all through but the process id in BackendKeyData, as Neon's proxy does. It takes no TLS."""

    KEY_DATA = b"K\0\0\0\x0c"

    def changed(self, reply: bytes, relayed: int) -> bytes:
        start = reply.find(self.KEY_DATA) + len(self.KEY_DATA)
        if relayed > 4096 or self.KEY_DATA not in reply:
            return reply
        return reply[:start] + b"\x7f" + reply[start + 1 :]


@dataclass
class Request:
    """Header names are in lower case."""

    method: str
    target: str
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)

    @property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


Match = Callable[[Request], bool]
Forward = Callable[[], Reply]
Action = Callable[[Request, Forward], Reply | None]
"""Decides what becomes of a request. None closes the connection with no reply."""


@dataclass
class Rule:
    """Lets `skip` matching requests by, then applies `action` to the next `times`, or to all."""

    match: Match
    action: Action
    skip: int
    times: int | None
    hits: list[Request] = field(default_factory=list)
    finished: int = 0

    def takes(self, request: Request) -> bool:
        if (self.times is not None and len(self.hits) >= self.times) or not self.match(request):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.hits.append(request)
        return True

    def wait(self, count: int = 1) -> None:
        eventually(f"{count} requests meet the rule", lambda: len(self.hits) >= count)

    def wait_until_finished(self) -> None:
        eventually("the rule's action has run", lambda: self.finished)

    def lift(self) -> None:
        self.times = 0


class HttpProxy(Listener):
    """Stands before an object store. The first rule that takes a request decides; the rest pass.

    It keeps the Host header, so that signatures stay valid. A reader in this process must not use it:
    deltalake keeps the interpreter locked while it waits for a reply.
    """

    def __init__(self, upstream: int) -> None:
        self.upstream = upstream
        self.rules: list[Rule] = []
        self.requests: list[Request] = []
        self.lock = threading.Lock()
        super().__init__()

    def on(self, match: Match, action: Action, *, skip: int = 0, times: int | None = None) -> Rule:
        rule = Rule(match, action, skip, times)
        with self.lock:
            self.rules.append(rule)
        return rule

    def count(self, match: Match) -> int:
        return sum(map(match, list(self.requests)))

    def serve(self, client: socket.socket) -> None:
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def relay(self) -> None:
                headers = {name.lower(): value for name, value in self.headers.items()}
                assert "transfer-encoding" not in headers, "chunked requests are not supported"
                length = int(headers.get("content-length", 0))
                request = Request(self.command, self.path, headers, self.rfile.read(length))
                reply = proxy._answer(request) if len(request.body) == length else None
                if reply is None:
                    self.close_connection = True
                    return
                self.send_response_only(reply.status)
                for name, value in ({"content-length": str(len(reply.body))} | reply.headers).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(reply.body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        Handler(client, ("127.0.0.1", 0), self)  # type: ignore[arg-type]

    def _answer(self, request: Request) -> Reply | None:
        with self.lock:
            self.requests.append(Request(request.method, request.target, request.headers, b""))
            rule = next((rule for rule in self.rules if rule.takes(request)), None)
        if rule is None:
            return self._forward(request)
        try:
            return rule.action(request, lambda: self._forward(request))
        finally:
            rule.finished += 1

    def _forward(self, request: Request) -> Reply:
        connection = HTTPConnection("127.0.0.1", self.upstream, timeout=60)
        try:
            connection.request(request.method, request.target, request.body or None, request.headers)
            response = connection.getresponse()
            hop_by_hop = ("connection", "keep-alive", "transfer-encoding")
            headers = {k.lower(): v for k, v in response.getheaders() if k.lower() not in hop_by_hop}
            return Reply(response.status, response.read(), headers)
        finally:
            connection.close()


def anything(_: Request) -> bool:
    return True


def writes(part: str = "") -> Match:
    """Requests that store something at a path that contains `part`."""
    return lambda request: request.method in ("PUT", "POST") and part in request.path


def commits(table: str, kind: str = "") -> Match:
    """The PUTs of a table's log entries; with `kind`, only those of a copy, batch or compact."""
    in_log = writes(f"/{table}/_delta_log/")
    marker = f'"{kind}"'.encode() if kind else b""
    return lambda request: in_log(request) and request.path.endswith(".json") and marker in request.body


def deletes(part: str = "") -> Match:
    """Single and bulk deletes that name `part`."""

    def match(request: Request) -> bool:
        bulk = request.method == "POST" and "?delete" in request.target
        return (request.method == "DELETE" and part in request.path) or (
            bulk and part.encode() in request.body
        )

    return match


checkpoints = writes("/checkpoint/")


def fail(status: int = 503, code: str = "ServiceUnavailable") -> Action:
    body = f"<Error><Code>{code}</Code><Message>injected by the test</Message></Error>".encode()
    return lambda _request, _forward: Reply(status, body)


def drop(_request: Request, _forward: Forward) -> None:
    """The request is lost."""


def swallow(_: Request, forward: Forward) -> None:
    """The store carries the request out, and its reply is lost."""
    forward()


def fail_after(request: Request, forward: Forward) -> Reply | None:
    """The store carries the request out, and reports an error all the same."""
    forward()
    return fail(500, "InternalError")(request, forward)


def delay(seconds: float) -> Action:
    def action(_: Request, forward: Forward) -> Reply:
        time.sleep(seconds)
        return forward()

    return action


def hold(release: threading.Event) -> Action:
    """The request reaches the store once `release` is set, even if its sender has gone."""
    return lambda _, forward: forward() if release.wait(120) else None


def ignore_precondition(request: Request, forward: Forward) -> Reply:
    """Strips If-None-Match, and the signature that covers it: the bucket must be open to anybody."""
    for name in ("if-none-match", "authorization"):
        request.headers.pop(name, None)
    return forward()


def before(hook: Callable[[], object]) -> Action:
    """Calls `hook` in place of the store."""

    def action(_request: Request, _forward: Forward) -> None:
        hook()

    return action


def after(hook: Callable[[], object]) -> Action:
    """Calls `hook` when the store has carried the request out. No reply follows."""

    def action(_: Request, forward: Forward) -> None:
        forward()
        hook()

    return action
