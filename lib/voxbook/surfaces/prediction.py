"""Sliding-window inference of voxelwise sheet probabilities."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import chain

import numpy as np
import torch
from torch import nn

from voxbook.base.atomic import AnyPath
from voxbook.base.errors import InputError
from voxbook.surfaces.checkpoints import load_checkpoint
from voxbook.surfaces.devices import (
    choose_precision,
    enable_autocast,
    explain_out_of_memory,
    get_device,
    list_devices,
    move_network,
)
from voxbook.surfaces.volumes import Normalisation, VolumeSource, as_volume
from voxbook.surfaces.windows import Box, Windows, create_box

_FLIPS = (), (2,), (3,), (4,)
_BATCH_VOXELS = {"cpu": 2**17, "cuda": 2**23}  # about one core's cache, and one window of 192³


class Predictor:
    """Sliding-window inference with a trained network.

    Args:
        side: Side of a window, in voxels.
        overlap: Fraction of the side that adjacent windows share.
        flips: Whether to average the probabilities of each window and of its flips along each of the three axes.
        precision: `"float32"`, `"bfloat16"`, `"float16"`, or `"auto"` for half precision if the hardware has it.
        devices: The devices to distribute the windows over. By default all GPUs, or else the CPU.
    """

    def __init__(
        self,
        network: nn.Module,
        side: int,
        overlap: float = 0.5,
        flips: bool = True,
        precision: str = "auto",
        devices: Sequence[str] | None = None,
    ) -> None:
        if not 0 <= overlap <= 0.9:
            raise InputError(f"overlap must be in [0, 0.9], got {overlap}")
        self.side, self.overlap, self._flips = side, overlap, _FLIPS[: 4 if flips else 1]
        self.settings = {"overlap": overlap, "flips": flips, "precision": precision}
        self._devices = [get_device(name) for name in devices or list_devices()]
        self._precisions = [choose_precision(device, precision, training=False) for device in self._devices]
        self._networks = [deepcopy(network).eval() for _ in self._devices]
        for replica, device in zip(self._networks, self._devices, strict=True):
            move_network(replica, device)

    @classmethod
    def load(cls, checkpoint: AnyPath, **options: object) -> "Predictor":
        """Load a checkpoint, using its training patch size as the window side."""
        network, contents = load_checkpoint(checkpoint)
        return cls(network, contents["plan"]["patch"], **options)  # type: ignore[arg-type]

    def __call__(self, scan: VolumeSource, progress: Callable[[int, int], None] | None = None) -> np.ndarray:
        """Return float32 probabilities for an array or a TIFF file. Calls `progress(done_count, window_count)`."""
        voxels = as_volume(scan, "the scan")
        box = create_box((0, 0, 0), voxels.shape)
        return self.predict_box(voxels.__getitem__, voxels.shape, box, Normalisation.from_volume(voxels), progress)

    def predict_box(
        self,
        read: Callable[[Box], np.ndarray],
        shape: tuple[int, ...],
        box: Box,
        normalisation: Normalisation,
        progress: Callable[[int, int], None] | None = None,
    ) -> np.ndarray:
        """Predict one `box` of a volume of `shape`, as whole-volume inference would. All-zero windows give 0."""
        windows = Windows(shape, self.side, self.overlap)
        input_box, corners = windows.get_input_box(box), windows.list_corners(box)
        voxels, group_size = read(input_box), max(1, self._batch_size // len(self._flips))

        def predict_group(device: int, first: int) -> list[np.ndarray]:
            inputs = [windows.extract(voxels, input_box, corner) for corner in corners[first : first + group_size]]
            nonzero = [normalisation(window) for window in inputs if window.any()]
            result = iter(self._predict_windows(device, np.stack(nonzero)) if nonzero else [])
            return [next(result) if window.any() else window for window in inputs]

        def iterate_predictions() -> Iterator[np.ndarray]:
            devices = range(len(self._devices))
            with ThreadPoolExecutor(len(devices)) as pool:
                for first in range(0, len(corners), group_size * len(devices)):
                    futures = [pool.submit(predict_group, index, first + index * group_size) for index in devices[1:]]
                    yield from chain(predict_group(0, first), *(future.result() for future in futures))
                    if progress:
                        progress(min(first + group_size * len(devices), len(corners)), len(corners))

        probabilities = windows.blend(box, iterate_predictions())
        if not np.isfinite(probabilities).all():
            raise InputError("the network's output is not finite: use precision float32")
        return probabilities.clip(0, 1, out=probabilities)

    @property
    def _batch_size(self) -> int:
        return max(1, _BATCH_VOXELS[self._devices[0].type] // self.side**3)

    @explain_out_of_memory("free some of it, or use device cpu")
    @torch.inference_mode()
    def _predict_windows(self, index: int, windows: np.ndarray) -> np.ndarray:
        device = self._devices[index]
        scans = torch.from_numpy(windows[:, None]).to(device)
        flipped = torch.cat([scans.flip(axes) for axes in self._flips])
        with enable_autocast(self._precisions[index], device):
            logits = torch.cat([self._networks[index](batch) for batch in flipped.split(self._batch_size)])
        passes = zip(logits.float().sigmoid().split(len(scans)), self._flips, strict=True)
        return torch.stack([output.flip(axes) for output, axes in passes]).mean(0)[:, 0].cpu().numpy()


def resolve_precision(devices: Sequence[str] | None) -> str:
    """Return the name of the precision that `"auto"` selects on the first of `devices`."""
    precision = choose_precision(get_device((devices or list_devices())[0]), "auto", training=False)
    return str(precision).removeprefix("torch.")
