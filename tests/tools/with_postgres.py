"""Runs a command with TEST_POSTGRES_URL naming a throw-away server, for the state store's Rust tests."""

import os
import subprocess
import sys

from harness.postgres import Cluster


def main() -> int:
    cluster = Cluster()
    try:
        url = cluster.init().start().database().url()
        return subprocess.run(
            sys.argv[1:], env=os.environ | {"TEST_POSTGRES_URL": url}, check=False
        ).returncode
    finally:
        cluster.destroy()


if __name__ == "__main__":
    sys.exit(main())
