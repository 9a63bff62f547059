"""The server in a network namespace of its own, across a veth pair. That takes root, and Linux."""

import ctypes
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from harness.postgres import Cluster
from harness.proxies import TcpProxy, hang_up

# From the range that is set aside for benchmarks.
OWN_ADDRESS, SERVER_ADDRESS = "198.18.0.1", "198.18.0.2"
ROUND_TRIP = 0.004


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class DelayLine(TcpProxy):
    """Passes each read on after half the round trip, and reads on meanwhile."""

    def _relay(self, source: socket.socket, sink: socket.socket, is_reply: bool = False) -> None:
        under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
        # As much as a wide TCP window would let be under way.
        room = threading.Semaphore(4096)

        def deliver() -> None:
            with suppress(OSError):
                while (item := under_way.get())[1]:
                    time.sleep(max(item[0] - time.perf_counter(), 0))
                    sink.sendall(item[1])
                    room.release(len(item[1]) // 1024 + 1)
            room.release(4096)
            hang_up(source)
            hang_up(sink)

        delivering = threading.Thread(target=deliver, daemon=True)
        delivering.start()
        with suppress(OSError):
            while delivering.is_alive() and (data := source.recv(1 << 20)):
                for _ in range(len(data) // 1024 + 1):
                    room.acquire()
                under_way.put((time.perf_counter() + ROUND_TRIP / 2, data))
                # A kernel would not wake a process for each packet either.
                time.sleep(0.0002 if len(data) < 1 << 16 and is_reply else 0)
        under_way.put((0, b""))
        delivering.join()


class Network:
    """Starts `cluster`, which has been initialised, at the far end."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.name = cluster, f"waldelta{os.getpid()}"

    def __enter__(self) -> "Network":
        name = self.name
        ip(f"netns add {name}")
        try:
            ip(f"link add {name} type veth peer name server netns {name}")
            ip(f"address add {OWN_ADDRESS}/30 dev {name}")
            ip(f"link set {name} up")
            ip(f"-n {name} address add {SERVER_ADDRESS}/30 dev server")
            ip(f"-n {name} link set server up")
            ip(f"-n {name} link set lo up")
            with (self.cluster.data / "pg_hba.conf").open("a") as rules:
                rules.write(f"host all all {OWN_ADDRESS}/32 scram-sha-256\n")
            self.cluster.settings["listen_addresses"] = f"127.0.0.1,{SERVER_ADDRESS}"
            with self.over_loopback():
                self.cluster.start()
        except BaseException:
            ip(f"netns delete {name}")
            raise
        self.cluster.host = SERVER_ADDRESS
        return self

    def __exit__(self, *_: object) -> None:
        ip(f"link delete {self.name}")
        ip(f"netns delete {self.name}")

    @contextmanager
    def _at(self, host: str, port: int) -> Iterator[None]:
        before = self.cluster.host, self.cluster.port
        self.cluster.host, self.cluster.port = host, port
        try:
            yield
        finally:
            self.cluster.host, self.cluster.port = before

    @contextmanager
    def over_loopback(self) -> Iterator[None]:
        """The programs that this thread starts meanwhile run beside the server."""
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{self.name}") as servers:
            enter(servers.fileno())
            try:
                with self._at("127.0.0.1", self.cluster.port):
                    yield
            finally:
                enter(own.fileno())

    @contextmanager
    def with_delay(self) -> Iterator[None]:
        """New connections go through a relay at this end, which adds `ROUND_TRIP`."""
        with DelayLine(self.cluster.port, SERVER_ADDRESS) as relay, self._at("127.0.0.1", relay.port):
            yield
