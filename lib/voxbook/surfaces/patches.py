"""Labelled volumes, their cross-validation folds, and the sampling of training patches."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from voxbook.base.errors import InputError
from voxbook.io.competition import Entry, read_entries
from voxbook.surfaces.components import map_in_threads
from voxbook.surfaces.volumes import IGNORE, SHEET, Normalisation, as_label, as_volume

_CENTRE_COUNT = 8192  # per volume and kind of centre; a full run samples 800 patches per volume
_CACHE_BYTES = 2**32


def read_labelled_entries(directory: Path, report_progress: Callable[[str], None]) -> list[Entry]:
    """Return the entries of `train.csv`, skipping those without files, of which the competition has some."""
    listed = read_entries(directory, "train")
    entries = [entry for entry in listed if entry.image.exists() or entry.label.exists()]
    if not entries:
        raise InputError(f"no listed volume has its files, such as {listed[0].image}")
    if missing := sorted(set(listed) - set(entries)):
        ids = ", ".join(entry.id for entry in missing[:20])
        report_progress(f"skipping {len(missing)} of {len(listed)} ids with no files: {ids}")
    return entries


def assign_stratified_folds(scrolls: Sequence[str], fold_count: int) -> np.ndarray:
    """Return each volume's fold: round-robin over each scroll's volumes, shuffled independently of the plan's seed."""
    shuffled = np.random.default_rng(42).permutation(len(scrolls))
    return np.argsort(shuffled[np.argsort(np.array(scrolls)[shuffled], kind="stable")]) % fold_count


def _read_entry(entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    scan = as_volume(entry.image, "the scan")
    return scan, as_label(entry.label, scan.shape, str(entry.image))


@dataclass(frozen=True, eq=False)
class _VolumeSummary:
    entry: Entry
    normalisation: Normalisation
    sheet_centres: np.ndarray
    valid_centres: np.ndarray
    checksum: int
    byte_count: int

    @classmethod
    def from_entry(cls, entry: Entry) -> "_VolumeSummary":
        scan, label = _read_entry(entry)
        rng, voxels = np.random.default_rng(0), map(np.flatnonzero, (label == SHEET, label != IGNORE))
        centres = (rng.choice(indices, _CENTRE_COUNT) if len(indices) else indices for indices in voxels)
        sheet_centres, valid_centres = centres
        checksum = zlib.crc32(label.data, zlib.crc32(scan.data))
        return cls(
            entry, Normalisation.from_volume(scan), sheet_centres, valid_centres, checksum, scan.nbytes + label.nbytes
        )


class PatchSampler:
    """Validates every volume once and caches up to 4 GB of them. Volumes with only ignored voxels are skipped."""

    def __init__(self, entries: Sequence[Entry], side: int, role: str) -> None:
        self._side = side
        summaries = map_in_threads(_VolumeSummary.from_entry, entries)
        self._summaries = [summary for summary in summaries if len(summary.valid_centres)]
        if not any(len(summary.sheet_centres) for summary in self._summaries):
            raise InputError(f"no {role} volume has a voxel labelled 1: add volumes, or choose other folds")
        cache_size = _CACHE_BYTES // max(summary.byte_count for summary in self._summaries)
        self._read_cached = lru_cache(cache_size)(_read_entry)
        self.checksums = [summary.checksum for summary in self._summaries]

    def __len__(self) -> int:
        return len(self._summaries)

    def sample_patch(self, index: int, rng: np.random.Generator, foreground: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a normalised patch and its label, each `(1, side, side, side)`, shifted to lie inside the volume."""
        summary = self._summaries[index]
        scan, label = self._read_cached(summary.entry)
        is_foreground = rng.random() < foreground and len(summary.sheet_centres)
        centres = summary.sheet_centres if is_foreground else summary.valid_centres
        corner = np.array(np.unravel_index(rng.choice(centres), scan.shape)) - self._side // 2
        corner = np.minimum(corner, np.array(scan.shape) - self._side).clip(0)
        box = tuple(map(slice, corner, corner + self._side))
        padding = [(0, self._side - size) for size in label[box].shape]
        scan = np.pad(summary.normalisation(scan[box]), padding, "reflect")
        return scan[None], np.pad(label[box], padding, constant_values=IGNORE)[None]
