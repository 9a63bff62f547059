"""Throw-away object stores on loopback. Every client is given an endpoint and keys."""

import base64
import hashlib
import hmac
import itertools
import json
import os
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from datetime import UTC, datetime
from email.utils import formatdate
from http.client import HTTPConnection
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

from harness.service import Waldelta
from harness.system import TOOLS, clean_environment, eventually, free_port


class Store(ABC):
    """A server that keeps its objects and its port across `stop` and `start`."""

    scheme: str

    def __init__(self) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="waldelta-store-"))
        self.port = free_port()
        self.process: subprocess.Popen[bytes] | None = None
        self.numbers = itertools.count()

    @abstractmethod
    def command(self) -> tuple[list[str], dict[str, str]]:
        """The server's arguments and environment."""

    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def create_bucket(self, name: str) -> None: ...

    @abstractmethod
    def options(self, port: int | None = None) -> dict[str, str]:
        """What object_store needs to reach the server, or a proxy of it on `port`."""

    def start(self) -> Self:
        command, environment = self.command()
        environment = clean_environment() | {"HOME": str(self.home)} | environment
        log = self.home / "log"
        with log.open("ab") as output:
            process = subprocess.Popen(command, env=environment, cwd=self.home, stdout=output, stderr=output)
        self.process = process

        def answers() -> bool:
            assert process.poll() is None, log.read_text()
            try:
                return self.is_ready()
            except OSError:
                return False

        eventually("the store answers", answers)
        return self

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()

    def destroy(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def attach(self, wd: Waldelta, port: int | None = None) -> str:
        """Puts the lake in a new bucket, which it returns. The service uses `port`; readers go direct."""
        bucket = f"bucket{next(self.numbers)}"
        self.create_bucket(bucket)
        wd.config["lake"] |= {"url": f"{self.scheme}://{bucket}/lake", "options": self.options(port)}
        wd.reader_options = self.options()
        return bucket

    def send(self, method: str, path: str, headers: dict[str, str], body: bytes = b"") -> tuple[int, bytes]:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


class Minio(Store):
    scheme = "s3"
    KEY_ID = "waldelta-test"
    SECRET = "s3cret-store-key"
    REGION = "us-east-1"

    def command(self) -> tuple[list[str], dict[str, str]]:
        program = str(TOOLS / "minio/bin/minio")
        return [program, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"], {
            "MINIO_ROOT_USER": self.KEY_ID,
            "MINIO_ROOT_PASSWORD": self.SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def is_ready(self) -> bool:
        return self.send("GET", "/minio/health/cluster", {})[0] == 200

    def create_bucket(self, name: str) -> None:
        self.signed("PUT", f"/{name}")

    def options(self, port: int | None = None) -> dict[str, str]:
        return {
            "aws_endpoint": f"http://127.0.0.1:{port or self.port}",
            "aws_access_key_id": self.KEY_ID,
            "aws_secret_access_key": self.SECRET,
            "aws_region": self.REGION,
            "aws_allow_http": "true",
        }

    def allow_anonymous(self, bucket: str) -> None:
        resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        grant = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
        self.signed("PUT", f"/{bucket}?policy=", policy.encode())

    def temporary_credentials(self) -> dict[str, str]:
        """New keys from the server's own STS, named as in an AWS credentials file."""
        reply = self.signed("POST", "/", b"Action=AssumeRole&Version=2011-06-15", "sts")
        found = {node.tag.rpartition("}")[2]: node.text or "" for node in ElementTree.XML(reply).iter()}
        return {
            "aws_access_key_id": found["AccessKeyId"],
            "aws_secret_access_key": found["SecretAccessKey"],
            "aws_session_token": found["SessionToken"],
        }

    def signed(self, method: str, target: str, body: bytes = b"", service: str = "s3") -> bytes:
        """Sends a request under AWS Signature Version 4. Its query must be in canonical form."""
        path, _, query = target.partition("?")
        now = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
        digest = hashlib.sha256(body).hexdigest()
        headers = {
            "content-type": "application/x-www-form-urlencoded",
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": digest,
            "x-amz-date": now,
        }
        names, scope = ";".join(headers), f"{now[:8]}/{self.REGION}/{service}/aws4_request"
        lines = [f"{k}:{v}" for k, v in headers.items()]
        request = "\n".join([method, path, query, *lines, "", names, digest])
        text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request.encode()).hexdigest()])
        signature = f"AWS4{self.SECRET}".encode()
        for part in [*scope.split("/"), text]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.KEY_ID}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        status, reply = self.send(method, target, headers, body)
        assert status < 300, reply
        return reply


class Azurite(Store):
    scheme = "az"
    ACCOUNT = "waldeltatest"
    KEY = base64.b64encode(b"s3cret-store-key").decode()

    def command(self) -> tuple[list[str], dict[str, str]]:
        return [
            str(TOOLS / "azurite/node_modules/.bin/azurite-blob"),
            "--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--location", str(self.home),
            "--silent", "--disableTelemetry", "--skipApiVersionCheck",
        ], {"AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self.KEY}"}  # fmt: skip

    def is_ready(self) -> bool:
        return self.send("GET", "/", {})[0] < 500

    def create_bucket(self, name: str) -> None:
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        path = f"/{self.ACCOUNT}/{name}"
        lines = ["PUT", *[""] * 11, *(f"{k}:{v}" for k, v in headers.items())]
        text = "\n".join([*lines, f"/{self.ACCOUNT}{path}", "restype:container"])
        signature = base64.b64encode(hmac.digest(base64.b64decode(self.KEY), text.encode(), "sha256"))
        headers["authorization"] = f"SharedKey {self.ACCOUNT}:{signature.decode()}"
        status, reply = self.send("PUT", f"{path}?restype=container", headers)
        assert status == 201, reply

    def options(self, port: int | None = None) -> dict[str, str]:
        return {
            "azure_storage_endpoint": f"http://127.0.0.1:{port or self.port}/{self.ACCOUNT}",
            "azure_storage_account_name": self.ACCOUNT,
            "azure_storage_account_key": self.KEY,
            "azure_allow_http": "true",
            "azure_storage_use_emulator": "true",
        }

    def attach(self, wd: Waldelta, port: int | None = None) -> str:
        """Azurite cannot list from an offset, which Delta readers do.

        object_store makes up for that in emulator mode, where the address comes from the environment.
        """
        os.environ["AZURITE_BLOB_STORAGE_URL"] = f"http://127.0.0.1:{self.port}"
        wd.environment["AZURITE_BLOB_STORAGE_URL"] = f"http://127.0.0.1:{port or self.port}"
        return super().attach(wd, port)
