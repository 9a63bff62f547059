"""`cargo install` from a git URL, which builds the last commit. `make test-install` runs this."""

import os

from deploy.installed import assert_replicates
from deploy.programs import run
from harness.system import ROOT


def test_cargo_install_from_git_gives_a_binary_that_replicates(wd, tmp_path):
    # The debug profile and the checkout's target directory spare it the dependencies. Cargo takes the
    # checkout's crates and the clone's for the same, so neither may find the other's.
    target = os.environ.get("CARGO_TARGET_DIR", ROOT / "target")
    clean = ["cargo", "clean", "--workspace", "--manifest-path", ROOT / "Cargo.toml", "--target-dir", target]
    run(*clean)
    try:
        run(
            "cargo", "install", "--locked", "--git", ROOT.as_uri(), "waldelta",
            "--debug", "--target-dir", target, "--root", tmp_path / "installed",
        )  # fmt: skip
    finally:
        run(*clean)

    assert_replicates(tmp_path / "installed/bin/waldelta", wd)
