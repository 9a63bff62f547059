"""Short-lived certificates, made by openssl."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.postgres import Cluster


@dataclass(frozen=True)
class Certificate:
    file: Path
    key: Path

    @classmethod
    def self_signed(cls, folder: Path, name: str) -> "Certificate":
        return cls._make(folder, name, [], ["basicConstraints=critical,CA:TRUE"])

    def issue(self, name: str, *extensions: str) -> "Certificate":
        signer = ["-CA", str(self.file), "-CAkey", str(self.key)]
        return self._make(self.file.parent, name, signer, ["basicConstraints=critical,CA:FALSE", *extensions])

    @classmethod
    def _make(cls, folder: Path, name: str, signer: list[str], extensions: list[str]) -> "Certificate":
        made = cls(folder / f"{name}.crt", folder / f"{name}.key")
        subprocess.run(
            [
                "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2",
                "-subj", f"/CN={name}", "-out", made.file, "-keyout", made.key, *signer,
                *(word for extension in extensions for word in ("-addext", extension)),
            ],
            capture_output=True,
            check=True,
        )  # fmt: skip
        made.key.chmod(0o600)
        return made

    def serve(self, cluster: Cluster, clients: "Certificate | None" = None) -> None:
        """Turns TLS on from the cluster's next start. `clients` is the authority that it trusts."""
        files = {"ssl_cert_file": self.file, "ssl_key_file": self.key}
        if clients:
            files["ssl_ca_file"] = clients.file
        for setting, original in files.items():
            copy = cluster.home / setting
            copy.write_bytes(original.read_bytes())
            copy.chmod(0o600)
            cluster.give(copy)
            cluster.settings[setting] = str(copy)
        cluster.settings["ssl"] = "on"
