"""One pair of files, registered into one directory. Importing this does not load torch."""

import hashlib
import json
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from math import isfinite
from pathlib import Path
from typing import Any, SupportsFloat

import voxbook
from voxbook.base.atomic import lock_directory, refuse_to_overwrite, stage_outputs, write_text
from voxbook.base.errors import InputError, collect_warnings
from voxbook.base.memory import PROCESS_BYTES
from voxbook.base.ownership import compute_file_digest, has_signature, is_own_page, refuse_foreign_files
from voxbook.base.stderr import defer_stderr

OUTPUTS = TRANSFORM, WARPED, REPORT, RESULT = "transform.h5", "warped.nii.gz", "report.html", "result.json"
PREVIEW = "preview.png"
INPUTS = "fixed", "moving", "fixed_mask", "moving_mask", "initial"
_RESULT_FORMAT = 1
_OUTDATED_SUFFIX = ".outdated"
_LIBRARIES = "torch", "numba", "numpy", "scipy", "SimpleITK", "nibabel"

Record = dict[str, Any]
"""The contents of `result.json`."""


@dataclass(frozen=True)
class Settings:
    """`model`, `stiffness`, `knot_spacing`, `fill` and `device` are `register`'s, and `matrix` is `load_transform`'s.

    The fingerprint hashes the repr, which omits `device` so that a batch resumes on another one.
    """

    model: str = "auto"
    stiffness: float | None = None
    knot_spacing: float | None = None
    fill: float | None = None
    matrix: str | None = None
    report: bool = True
    device: str = field(default="cpu", repr=False)

    def __post_init__(self) -> None:
        """NumPy scalars are not JSON, and the fingerprint must not distinguish 1 from 1.0."""
        for name in "stiffness", "knot_spacing", "fill":
            if isinstance(value := getattr(self, name), SupportsFloat):
                object.__setattr__(self, name, float(value))
        object.__setattr__(self, "report", bool(self.report))
        object.__setattr__(self, "device", str(self.device))


@dataclass(frozen=True)
class Job:
    """Nothing that it writes names an input path, since those often carry a patient's name.

    Attributes:
        paths: An entry, perhaps None, for each of `INPUTS`.
        id: The pair's id in a cohort, whose page also needs a preview.
    """

    paths: dict[str, Path | None]
    settings: Settings
    directory: Path
    id: str | None = None

    @property
    def output_names(self) -> list[str]:
        """In commit order, with `result.json` last."""
        views = [REPORT, *[PREVIEW] * (self.id is not None)]
        return [TRANSFORM, WARPED, *views * self.settings.report, RESULT]

    def run(self, progress: Callable[[object], None] | None = None) -> Record:
        with lock_directory(self.directory):
            return self._register(self._load_inputs(), progress)

    def resume(self) -> tuple[Record, bool]:
        """Run unless the directory holds this job's complete result. Return the record, and whether it was reused."""
        with lock_directory(self.directory, wait=True):  # a stopped batch's remote worker may still hold the lock
            inputs = self._load_inputs()
            if not (self.directory / RESULT).exists():
                for path in self._list_own_outputs(_OUTDATED_SUFFIX):
                    if not path.with_suffix("").exists():
                        path.rename(path.with_suffix(""))
            with suppress(OSError, ValueError, KeyError, TypeError):  # absent, truncated, or without these keys
                record = json.loads((self.directory / RESULT).read_bytes())
                is_current = record["fingerprint"] == self._compute_fingerprint(_compute_digests(inputs))
                if is_current and record["outputs"] == self._compute_output_digests(self.directory):
                    return record, True
            return self._register(inputs, None), False

    def mark_outdated(self) -> None:
        """Rename any earlier outputs, so that they are not mistaken for current ones. `resume` restores them."""
        if self.directory.is_dir():
            with lock_directory(self.directory):
                for path in self._list_own_outputs():
                    path.replace(path.with_name(path.name + _OUTDATED_SUFFIX))
                if is_own_result(path := self.directory / (RESULT + _OUTDATED_SUFFIX)):
                    _remove_input_paths(path)

    def estimate_memory(self) -> int:
        """The bytes that a process needs for this job, from the headers. An unreadable input needs none."""
        from voxbook.io.images import as_grid
        from voxbook.registration.inputs import estimate_memory

        with suppress(InputError, OSError), defer_stderr(), collect_warnings():  # `run` repeats them
            fixed, moving = (as_grid(self.paths[role] or "") for role in ("fixed", "moving"))
            return PROCESS_BYTES + estimate_memory(fixed, moving, self.settings.model in ("auto", "diffeomorphic"))
        return PROCESS_BYTES

    def _list_own_outputs(self, suffix: str = "") -> list[Path]:
        """The text outputs are recognized by their contents, and identify the binary ones."""
        paths = {name: self.directory / (name + suffix) for name in (*OUTPUTS, PREVIEW)}
        names = [RESULT] * is_own_result(paths[RESULT])
        names += [REPORT] * is_own_page(paths[REPORT], "(.* registered to .*|Registration.*)")
        binary_names = [TRANSFORM, WARPED, PREVIEW] * bool(names)
        with suppress(OSError, ValueError, KeyError, TypeError):
            binary_names = [name for name in binary_names if name in json.loads(paths[RESULT].read_bytes())["outputs"]]
        return [paths[name] for name in (*binary_names, *reversed(names)) if paths[name].is_file()]

    def _load_inputs(self) -> dict[str, Any]:
        from voxbook.io.images import ImageReader
        from voxbook.io.transforms import list_transform_paths
        from voxbook.registration.inputs import read_pair

        paths = {name: path for name, path in self.paths.items() if path is not None}
        outputs = [self.directory / name for name in (*OUTPUTS, PREVIEW)]
        refuse_to_overwrite(outputs, paths.values())
        with defer_stderr():
            readers = {name: ImageReader(path, "mask" in name) for name, path in paths.items() if name != "initial"}
            data_paths = [path for reader in readers.values() for path in reader.paths]
            refuse_to_overwrite(
                outputs, data_paths + (list_transform_paths(paths["initial"]) if "initial" in paths else [])
            )
            self._refuse_foreign_outputs()
            fixed, moving = read_pair(readers.pop("fixed"), readers.pop("moving"))
            inputs: dict[str, Any] = {"fixed": fixed, "moving": moving}
            inputs |= {name: reader.read_image() for name, reader in readers.items()}
            if "initial" in paths:
                grids = {"fixed": fixed.grid, "moving": moving.grid}
                inputs["initial"] = voxbook.load_transform(paths["initial"], matrix=self.settings.matrix, **grids)
        return inputs

    def _refuse_foreign_outputs(self) -> None:
        own_outputs = self._list_own_outputs()
        refuse_foreign_files(path for name in self.output_names if (path := self.directory / name) not in own_outputs)

    def _register(self, inputs: dict[str, Any], progress: Callable[[object], None] | None) -> Record:
        import torch

        settings, start_time = self.settings, time.perf_counter()
        previous_names = [path.name for suffix in ("", _OUTDATED_SUFFIX) for path in self._list_own_outputs(suffix)]
        superseded = [*sorted(set(previous_names) - set(self.output_names)), *self.output_names]
        with stage_outputs(self.directory, self.directory, superseded) as scratch:
            options = {
                name: getattr(settings, name) for name in ("model", "stiffness", "knot_spacing", "fill", "device")
            }
            with collect_warnings():  # a failure is in the record
                result = voxbook.register(**inputs, **options, progress=progress)
            seconds = time.perf_counter() - start_time
            if progress is not None:
                progress("writing")
            self._save_result(result, scratch)
            digests = _compute_digests(inputs)
            fill = settings.fill if isfinite(settings.fill or 0) else str(settings.fill)  # JSON has no NaN
            record = {
                "format": _RESULT_FORMAT,
                "voxbook": voxbook.__version__,
                "inputs": {name: digests.get(name) for name in INPUTS},
                "settings": vars(settings) | {"fill": fill, "threads": torch.get_num_threads()},
                "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
                "seconds": round(seconds, 3),
                "inverse_residual": result.transform.inverse_residual(result.fixed.grid),
                **result.summary(),
                "fingerprint": self._compute_fingerprint(digests),
                "outputs": self._compute_output_digests(scratch),
            }
            (scratch / RESULT).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        return record

    def _save_result(self, result: Any, scratch: Path) -> None:
        from voxbook.visualization.report import save_preview

        with defer_stderr():
            voxbook.save_transform(result.transform, scratch / TRANSFORM)
            voxbook.save_image(result.warped, scratch / WARPED)
        if REPORT in self.output_names:
            voxbook.save_report(result, scratch / REPORT, pair_id=self.id)
        if PREVIEW in self.output_names:
            save_preview(result, scratch / PREVIEW)

    def _compute_fingerprint(self, digests: dict[str, str]) -> str:
        return hashlib.sha256(repr((voxbook.__version__, self.settings, digests)).encode()).hexdigest()

    def _compute_output_digests(self, directory: Path) -> dict[str, str]:
        """Raises `OSError` if one is missing."""
        return {name: compute_file_digest(directory / name) for name in self.output_names if name != RESULT}


def is_own_result(path: Path) -> bool:
    return has_signature(path, r'\{\s*"format": \d+,\s*"voxbook"')


def _remove_input_paths(result_path: Path) -> None:
    """Version 0.3.0 recorded the inputs' paths instead of their digests."""
    with suppress(ValueError, KeyError, AttributeError):  # truncated, or without inputs
        record = json.loads(result_path.read_bytes())
        if names := [name for name, value in record["inputs"].items() if value and not value.startswith("sha256:")]:
            record["inputs"] |= dict.fromkeys(names)
            write_text(result_path, json.dumps(record, indent=2) + "\n")


def _compute_digests(inputs: dict[str, Any]) -> dict[str, str]:
    """Hash the loaded voxels and grids, which covers directories and detached data files, and ignores timestamps."""
    digests = {}
    for name, value in inputs.items():
        if name == "initial":
            digest = hashlib.sha256(value.nearest_affine(inputs["fixed"].grid).matrix.numpy().round(6).tobytes())
        else:
            digest = hashlib.sha256(repr((value.data.shape, value.data.dtype, value.grid.to_world.tolist())).encode())
            digest.update(value.numpy())
            digest.update(repr(value.metadata).encode())
            for array in value.grid.placement, *(value.grid.nifti.fields.values() if value.grid.nifti else ()):
                digest.update(repr(None if array is None else array.tolist()).encode())  # the output header has them
        digests[name] = f"sha256:{digest.hexdigest()}"
    return digests
