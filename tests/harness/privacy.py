"""Looks for text that must have reached no file."""

from pathlib import Path

from pyarrow import parquet

from harness.service import Waldelta

KEY = "a mask key for the tests"
SECRET = "topsecret"


def assert_hidden(wd: Waldelta, *outputs: str, texts: tuple[str, ...] = (SECRET, KEY)) -> None:
    """Searches the outputs, the logs, and each file of lake and cache, Parquet also decompressed."""
    places: dict[str | Path, bytes] = {f"output {n}": output.encode() for n, output in enumerate(outputs)}
    places |= {process.log_file: process.log().encode() for process in wd.processes}
    for file in [*wd.lake.rglob("*"), *wd.cache.rglob("*")]:
        if file.is_file():
            content = file.read_bytes()
            decoded = parquet.ParquetFile(file).read().to_pydict() if content.endswith(b"PAR1") else ""
            places[file] = f"{file}{decoded}".encode() + content
    assert not [(text, place) for text in texts for place, found in places.items() if text.encode() in found]
