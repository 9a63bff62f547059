"""A Kafka-protocol broker on loopback: the mock cluster of librdkafka, from the wheel of confluent-kafka.

It keeps 5 MiB of each partition in memory, and gives aborted records to every consumer.
"""

import ctypes
import json
import re
import socket
import ssl
import struct
from base64 import b64encode
from http.server import BaseHTTPRequestHandler
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import confluent_kafka
import fastavro

from harness.certificates import Certificate
from harness.proxies import Listener

LIST_OFFSETS, METADATA, SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 2, 3, 17, 18, 36


def library() -> ctypes.CDLL:
    folder = Path(confluent_kafka.__file__).parent.with_suffix(".libs")
    own = ctypes.CDLL(str(next(folder.glob("librdkafka*"))))
    for function in ("new", "conf_new", "mock_cluster_new"):
        getattr(own, f"rd_kafka_{function}").restype = ctypes.c_void_p
    own.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return own


class Broker:
    def __init__(self) -> None:
        self._library = library()
        settings = ctypes.c_void_p(self._library.rd_kafka_conf_new())
        self._library.rd_kafka_conf_set(settings, b"log_level", b"0", None, ctypes.c_size_t(0))
        self._client = ctypes.c_void_p(self._library.rd_kafka_new(0, settings, None, ctypes.c_size_t(0)))
        self._cluster = ctypes.c_void_p(self._library.rd_kafka_mock_cluster_new(self._client, 1))
        self._library.rd_kafka_mock_set_controller_id(self._cluster, 1)
        self.address: str = self._library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        self.port = int(self.address.removeprefix("127.0.0.1:"))
        self.options: dict[str, str] = {}
        """What a client needs besides the address."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._client)

    def _call(self, function: str, *arguments: object) -> None:
        assert not getattr(self._library, f"rd_kafka_mock_{function}")(self._cluster, *arguments), function

    def create(self, topic: str, partitions: int = 1) -> dict[str, Any]:
        """Returns a pipe's `kafka`."""
        self._call("topic_create", topic.encode(), partitions, 1)
        return {"brokers": self.address, "topic": topic, "options": dict(self.options)}

    def delete(self, topic: str) -> None:
        self._call("topic_delete", topic.encode())

    def expire(self, topic: str, partition: int, before: int) -> None:
        self._call("partition_delete_records", topic.encode(), partition, ctypes.c_int64(before))

    def stop(self) -> None:
        self._call("broker_set_down", 1)

    def start(self) -> None:
        self._call("broker_set_up", 1)

    def advertise(self, port: int) -> None:
        self._library.rd_kafka_mock_broker_set_host_port(self._cluster, 1, b"127.0.0.1", port)
        self.address = f"127.0.0.1:{port}"

    def settings(self, **more: Any) -> dict[str, Any]:
        own = {"bootstrap.servers": self.address, "enable.metrics.push": False, "log_level": 0}
        return own | self.options | {key.replace("_", "."): value for key, value in more.items()}

    def producer(self, **settings: Any) -> confluent_kafka.Producer:
        return confluent_kafka.Producer(self.settings(reconnect_backoff_max_ms=200, **settings))

    def send(self, topic: str, *values: Any, key: Any = None, codec: str = "none", **more: Any) -> None:
        """Bytes and None go as they are, and all else as JSON."""
        producer, failures = self.producer(compression_codec=codec), []
        for value in values:
            value = value if value is None or isinstance(value, bytes) else json.dumps(value)
            producer.produce(topic, value, key, on_delivery=lambda error, _: failures.append(error), **more)
        assert producer.flush(30) == 0 and not any(failures), failures


class Front(Listener):
    """A proxy that adds what the mock lacks: TLS, SASL PLAIN, offsets by time, and a late partition."""

    def __init__(self, broker: Broker, certificate: Certificate | None = None, password: str = "") -> None:
        self.upstream, self.password = broker.port, password
        self.hides_second_partition = False
        self.offsets_at: dict[int, int] = {}
        """The answer for each time in milliseconds. The mock knows no offset for any time."""
        self.tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.tls and certificate:
            self.tls.load_cert_chain(certificate.file, certificate.key)
        super().__init__()
        broker.advertise(self.port)

    def serve(self, client: socket.socket) -> None:
        client = self.tls.wrap_socket(client, server_side=True) if self.tls else client
        is_admitted = not self.password
        with client, self.tracked(socket.create_connection(("127.0.0.1", self.upstream))) as server:
            requests, replies = client.makefile("rb"), server.makefile("rb")
            while length := requests.read(4):
                request = requests.read(int.from_bytes(length))
                kind = int.from_bytes(request[:2])
                if kind == SASL_HANDSHAKE:
                    reply = request[4:8] + struct.pack(">hih", 0, 1, 5) + b"PLAIN"
                elif kind == SASL_AUTHENTICATE:
                    is_admitted = request.endswith(b"\0" + self.password.encode())
                    reply = request[4:8] + struct.pack(">hhiq", 0 if is_admitted else 58, -1, 0, 0)
                elif is_admitted or kind == API_VERSIONS:
                    server.sendall(length + request)
                    if not (reply := replies.read(int.from_bytes(replies.read(4)))):
                        return
                    reply = self._changed(request, reply)
                else:
                    return
                client.sendall(len(reply).to_bytes(4) + reply)

    def _changed(self, request: bytes, reply: bytes) -> bytes:
        kind, version = struct.unpack(">hh", request[:4])
        for time, offset in self.offsets_at.items():
            if kind == LIST_OFFSETS and time.to_bytes(8) in request:
                return reply.replace(b"\xff" * 16, struct.pack(">qq", time, offset))
        if (kind, version) == (API_VERSIONS, 0):
            sasl = struct.pack(">6h", SASL_HANDSHAKE, 0, 1, SASL_AUTHENTICATE, 0, 1)
            return reply[:6] + (int.from_bytes(reply[6:10]) + 2).to_bytes(4) + reply[10:] + sasl
        if kind == METADATA and self.hides_second_partition:
            # A count of two, plus one, and then each partition's error, number and 20 more bytes.
            return re.sub(rb"(?s)\x03(\0{6}.{20})\0{5}\x01.{20}", b"\x02\\1", reply)
        return reply


class Registry(Listener):
    """The one route of a schema registry that a consumer uses."""

    def __init__(self, login: str) -> None:
        self.schemas: list[Any] = []
        self.authorization = "Basic " + b64encode(login.encode()).decode()
        super().__init__()
        self.url = f"http://{login}@127.0.0.1:{self.port}"

    def encode(self, schema: Any, value: Any) -> bytes:
        if schema not in self.schemas:
            self.schemas.append(schema)
        message = BytesIO()
        fastavro.schemaless_writer(message, schema, value)
        return struct.pack(">bi", 0, self.schemas.index(schema)) + message.getvalue()

    def serve(self, client: socket.socket) -> None:
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                found = registry.schemas[int(self.path.removeprefix("/schemas/ids/")) :][:1]
                is_admitted = self.headers["Authorization"] == registry.authorization
                self.send_response(401 if not is_admitted else 200 if found else 404)
                self.end_headers()
                body = {"schema": json.dumps(found[0])} if found else {"error_code": 40403}
                self.wfile.write(json.dumps(body if is_admitted else {}).encode())

            def log_message(self, format: str, *args: Any) -> None:
                pass

        Handler(client, ("127.0.0.1", 0), None)  # type: ignore[arg-type]
