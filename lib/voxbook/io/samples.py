"""Real scans for the tests, the benchmarks and the book. `python -m voxbook.io.samples` downloads them."""

import os
import sys
from importlib.resources import files
from pathlib import Path

from voxbook.base.errors import InputError
from voxbook.base.extras import require_extra

with require_extra("book"):
    import pooch

_REGISTRY = Path(str(files("voxbook.io") / "samples.txt"))


def _create_store(registry: Path) -> pooch.Pooch:
    store = pooch.create(path=pooch.os_cache("voxbook"), base_url="", env="VOXBOOK_DATA")
    store.load_registry(registry)
    return store


def find_sample_directory(registry: Path = _REGISTRY) -> Path | None:
    """Return `VOXBOOK_DATA`, or else the user's cache directory if the download is complete. Never downloads."""
    name = os.environ.get("VOXBOOK_DATA")
    if name and not Path(name).is_dir():
        raise InputError(f"VOXBOOK_DATA is set to {name}, which is not a directory")
    store = _create_store(registry)
    directory = Path(store.abspath).resolve()
    return directory if name or all((directory / file).exists() for file in store.registry) else None


def download_samples(registry: Path = _REGISTRY) -> Path:
    """Download the missing files, and verify every file's hash. An existing file is never replaced.

    Failures are raised together, once every other file is fetched.
    """
    store = _create_store(registry)
    failures = []
    for name, expected_hash in store.registry.items():
        path = Path(store.abspath) / name
        if path.exists() and f"sha256:{pooch.file_hash(str(path))}" != expected_hash:
            failures.append(f"{path} is not the published file; move it away to download that one")
            continue
        try:
            store.fetch(name)
        except (OSError, ValueError) as error:  # no connection or a full disk; a wrong hash
            failures.append(f"could not download {name}: {error}")
    if failures:
        raise InputError(f"{len(failures)} of {len(store.registry)} files failed:\n" + "\n".join(failures))
    return Path(store.abspath)


if __name__ == "__main__":
    try:
        print(f"The sample data is in {download_samples()}")
    except InputError as failure:
        sys.exit(str(failure))
