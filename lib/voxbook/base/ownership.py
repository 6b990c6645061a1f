"""Recognizing voxbook's own earlier outputs in a directory, which are the only files there that it replaces."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from voxbook.base.errors import InputError

_SIGNATURE_BYTES = 2**12


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_signature(path: Path, pattern: str) -> bool:
    """Whether the start of the file matches `pattern`, so that an output is recognized even when truncated."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern.encode(), file.read(_SIGNATURE_BYTES), re.S) is not None


def is_own_page(path: Path, title_pattern: str) -> bool:
    """Whether the file is an HTML page of ours whose title matches `title_pattern`."""
    head = r'<!doctype html>\s*<html lang="en">\s*<head>\s*<meta charset="utf-8">\s*<meta name="viewport"[^>]*>\s*'
    return has_signature(path, rf"{head}<title>{title_pattern}</title>")


def refuse_foreign_files(paths: Iterable[Path]) -> None:
    """Raise if one of `paths`, none of which is known to be ours, exists. An empty file has nothing to lose."""
    for path in paths:
        if path.is_file() and path.stat().st_size:
            raise InputError(f"{path} is not an earlier output of this command: move it, or choose another output")


def list_recorded_files(manifest: Path) -> dict[str, str]:
    """The digests, by name, of the files beside `manifest` that are unchanged since it recorded them."""
    try:
        recorded = dict(json.loads(manifest.read_bytes())["outputs"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    paths = {manifest.parent / Path(name).name: digest for name, digest in recorded.items()}
    return {
        path.name: digest for path, digest in paths.items() if path.is_file() and compute_file_digest(path) == digest
    }


def update_manifest(manifest: Path, scratch: Path, names: Iterable[str]) -> None:
    """Stage `manifest` with the digests of `names` in `scratch`. Only a recorded or identical file may be replaced."""
    digests, recorded = {name: compute_file_digest(scratch / name) for name in names}, list_recorded_files(manifest)
    unrecorded = [manifest.parent / name for name in digests if name not in recorded]
    refuse_foreign_files(
        path for path in unrecorded if path.is_file() and compute_file_digest(path) != digests[path.name]
    )
    (scratch / manifest.name).write_text(json.dumps({"format": 1, "outputs": recorded | digests}), encoding="ascii")
