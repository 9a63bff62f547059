"""The folders of a crate import only from those that the manual's map lists before them."""

import re

import pytest

from harness.system import ROOT


@pytest.mark.parametrize("crate", ["writer", "replication", "dynamic-tables", "pipes"])
def test_map_has_every_folder_in_an_order_without_cycles(crate):
    source = ROOT / "crates" / crate / "src"
    section = (ROOT / "docs/architecture.md").read_text().split(f"### `crates/{crate}`")[1].split("\n#")[0]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    order = re.findall(r"`(\w+)(?:/|\.rs)`", " ".join(rows))
    assert set(order) == {path.stem for path in source.iterdir()} - {"lib", "tests"}

    for number, name in enumerate(order):
        for file in [*source.glob(f"{name}.rs"), *source.glob(f"{name}/**/*.rs")]:
            code = re.sub("//.*", "", file.read_text())
            assert set(re.findall(r"\bcrate::(\w+|\W)", code)) <= set(order[: number + 1]), file
