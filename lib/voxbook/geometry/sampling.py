"""Interpolation of voxels at continuous indices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from voxbook.base.dispatch import with_kernels
from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry import sampling_kernels as kernels
from voxbook.geometry.separable import PointField, SeparableField, multiply_axis
from voxbook.geometry.splines import evaluate_spline

NO_FADE = (-1.0, 0.0)  # fade depths that give every point inside the array a weight of 1
_LANE_COUNT = 16  # float32 values in the widest vector register; rows of this multiple need no scalar remainder loop


def _sample_points_on_cpu(coefficients: Tensor, index: Tensor, degree: int) -> Tensor:
    volume = coefficients.detach().double().reshape(len(coefficients), -1, *coefficients.shape[-2:]).contiguous()
    points = index.detach().double().reshape(-1, index.shape[-1]).contiguous()
    out = np.empty((len(volume), len(points)))
    thread_count = choose_thread_count(out.size * (degree + 1))
    launch_kernel(kernels.sample_points, thread_count, volume.numpy(), points.numpy(), degree, out)
    return torch.from_numpy(out).view(len(volume), *index.shape[:-1]).to(coefficients.dtype)


@with_kernels(lambda *_: True, cpu=_sample_points_on_cpu)
def sample_at(coefficients: Tensor, index: Tensor, degree: int) -> Tensor:
    """`evaluate_spline` for an `index` of any dtype and device."""
    return evaluate_spline(coefficients, index.to(coefficients), degree)


def normalize_indices(index: Tensor, size: Tensor, align_corners: bool = False) -> Tensor:
    """Convert indices `(..., dim)` into an array of `size` `(x, y, z)` to the coordinates of `grid_sample`."""
    scale = 2 / (size - 1).clamp(min=1) if align_corners else 2 / size
    return torch.addcmul(-torch.ones_like(size) if align_corners else 1 / size - 1, index, scale)


def compute_row_coefficients(field: SeparableField) -> np.ndarray:
    """A field's coefficients along x in each of its rows: `(rows, 3, terms)` in float32. A 2D field has z = 0."""
    dim, lines = len(field.bases), field.coefficients.detach().movedim(0, -2).float()
    for axis in range(dim - 1):
        lines = multiply_axis(lines, field.bases[axis].to(lines), axis - dim - 1)
    lines = lines.flatten(0, -3)
    return (lines if dim == 3 else torch.nn.functional.pad(lines, (0, 0, 0, 1))).contiguous().numpy()


def pack_row_basis(basis: Tensor) -> np.ndarray:
    """Transpose a `(length, terms)` basis and pad its length, as the kernels expect."""
    return torch.nn.functional.pad(basis.T.float(), (0, -len(basis) % _LANE_COUNT)).contiguous().numpy()


def sample_field_on_cpu(interpolator: "Interpolator", index: SeparableField) -> tuple[Tensor, Tensor]:
    """The kernel of `Interpolator.__call__`."""
    lines, shape = compute_row_coefficients(index), index.shape
    values, overlap = (np.empty((len(lines), shape[-1]), np.float32) for _ in range(2))
    arguments = interpolator.padded, lines, pack_row_basis(index.bases[-1]), interpolator.degree, interpolator.ramps
    launch_kernel(kernels.sample_rows, choose_thread_count(values.size), *arguments, values, overlap)
    return torch.from_numpy(values).view(shape), torch.from_numpy(overlap).view(shape)


def is_separable_float32(interpolator: "Interpolator", index: PointField, *_: object) -> bool:
    return interpolator.data.dtype == torch.float32 and isinstance(index, SeparableField)


@dataclass(frozen=True, eq=False)
class Interpolator:
    """Interpolates one array repeatedly at fields of indices, with a weight that falls to 0 at the array's border.

    Attributes:
        data: Spline coefficients `[z, y, x]`.
        degree: 1 for linear interpolation; 2 for a slightly smoothing spline with a continuous derivative.
        fade: Per axis `(x, y, z)`, the depths from the border, in voxels, between which the weight rises from 0 to 1.
    """

    data: Tensor
    degree: int
    fade: np.ndarray

    @property
    def tensors(self) -> tuple[Tensor]:
        return (self.data,)

    @with_kernels(is_separable_float32, cpu=sample_field_on_cpu)
    def __call__(self, index: PointField) -> tuple[Tensor, Tensor]:
        """Return the values and the overlap weights, each of the field's shape."""
        points = index.to_dense(self.data.dtype)
        return sample_at(self.data[None], points, self.degree)[0], self.compute_overlap(points)

    def compute_overlap(self, points: Tensor) -> Tensor:
        """The product over the axes of `3t² - 2t³`, where t is the position in the fade, at indices `(..., dim)`."""
        size = points.new_tensor(self.data.shape[::-1])
        begin, end = points.new_tensor(self.fade).T
        depth = ((torch.minimum(points + 0.5, size - 0.5 - points) - begin) / (end - begin)).clamp(0, 1)
        overlap, *others = (depth.square() * (3 - 2 * depth)).unbind(-1)
        for other in others:
            overlap = overlap * other
        return overlap

    @cached_property
    def padded(self) -> np.ndarray:
        padded = np.pad(self.data.detach().contiguous().numpy(), (kernels.PAD_BEFORE, kernels.PAD_AFTER), mode="edge")
        return padded.reshape(-1, *padded.shape[-2:])

    @cached_property
    def ramps(self) -> np.ndarray:
        """The start and the inverse width of each axis's fade. The z axis of a 2D image has weight 1."""
        fade = np.vstack([self.fade, [NO_FADE]])[:3]
        return np.column_stack([fade[:, 0], 1 / (fade[:, 1] - fade[:, 0])]).astype(np.float32)
