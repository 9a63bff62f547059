"""A socket that takes a service's notifications, as systemd's does."""

import contextlib
import socket
import tempfile
import threading
from collections.abc import Iterator

from harness.system import eventually


class Manager:
    def __init__(self, path: str) -> None:
        self.variables = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "400000"}
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(path)
        self.lines: list[str] = []
        # A sender blocks once a few messages are unread.
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self) -> None:
        while message := self.socket.recv(65536):
            self.lines += message.decode().splitlines()

    def close(self) -> None:
        """Returns once all that was sent has been read."""
        self.socket.shutdown(socket.SHUT_RD)
        self.reader.join()

    def states(self) -> list[str]:
        return [line for line in self.lines if line in ("READY=1", "RELOADING=1", "STOPPING=1")]

    def wait_for_pings(self) -> None:
        before = self.lines.count("WATCHDOG=1")
        eventually("it pings the watchdog", lambda: self.lines.count("WATCHDOG=1") >= before + 2)


@contextlib.contextmanager
def listening() -> Iterator[Manager]:
    # A socket's path is too short for pytest's folders.
    with tempfile.TemporaryDirectory() as folder:
        manager = Manager(f"{folder}/notify")
        with manager.socket, contextlib.closing(manager):
            yield manager
