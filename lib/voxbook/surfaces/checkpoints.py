"""Checkpoints: dictionaries of tensors, numbers and strings, loadable with `weights_only=True`."""

import warnings
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import voxbook
from voxbook.base.atomic import AnyPath, stage_file
from voxbook.base.errors import InputError
from voxbook.base.paths import require_file
from voxbook.surfaces.network import Architecture, TopoPreservingUNet3D
from voxbook.surfaces.plans import Plan

_KIND, _FORMAT = "voxbook surface network", 1


def convert_to_builtins(value: Any) -> Any:
    """Recursively replace NumPy scalars and arrays, which `weights_only` rejects, with Python numbers and tuples."""
    if isinstance(value, dict):
        return {key: convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return (list if isinstance(value, list) else tuple)(map(convert_to_builtins, value))
    return value.item() if isinstance(value, np.generic) else value


def save_checkpoint(path: Path, plan: Plan, network: TopoPreservingUNet3D, **extra_fields: Any) -> None:
    header = {"kind": _KIND, "format": _FORMAT, "voxbook": voxbook.__version__, "plan": asdict(plan)}
    with stage_file(path) as staged_path, staged_path.open("wb") as file:  # Python's file raises OSError on a full disk
        torch.save(convert_to_builtins(header | extra_fields) | {"weights": network.state_dict()}, file)


def load_checkpoint(path: AnyPath) -> tuple[TopoPreservingUNet3D, dict[str, Any]]:
    """Return the network, on the CPU, and the checkpoint dictionary."""
    path = require_file(path)
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            is_corrupt = archive.testzip()  # torch.load does not verify checksums
            checkpoint = None if is_corrupt else torch.load(path, "cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception:  # the unpickler raises many exception types
        checkpoint = None
    if not isinstance(checkpoint, dict) or checkpoint.get("kind") != _KIND:
        raise InputError(f"{path} is not a checkpoint of voxbook surface train, or it is damaged")
    if checkpoint.get("format") != _FORMAT:
        raise InputError(f"{path} was written by a newer voxbook, {checkpoint.get('voxbook')}")
    try:
        with torch.device("meta"):
            network = TopoPreservingUNet3D(architecture := Architecture(**checkpoint["plan"]["architecture"]))
        network.load_state_dict(dict(checkpoint["weights"]), assign=True)  # copied, since assign modifies its metadata
        Plan(architecture, patch=checkpoint["plan"]["patch"])
    except KeyError as error:
        raise InputError(f"{path} is an incomplete checkpoint: it has no {error}") from None
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the weights in {path} do not match its architecture") from None
    return network.float(), checkpoint
