"""Small blocks of voxels: the resolution at which data terms and models exchange gradients and Hessians."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.grid import Grid


@dataclass(frozen=True, eq=False)
class Cells:
    """Blocks of `voxels` `[z, y, x]` that tile the grid of a pyramid level."""

    level_grid: Grid
    voxels: tuple[int, ...]
    device: torch.device
    _splat_matrices: dict[int, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def build(cls, counts: np.ndarray | int, level_grid: Grid, device: torch.device) -> "Cells":
        """About `counts` cells along each array axis, and at least two."""
        shape = np.array(level_grid.shape)
        return cls(level_grid, tuple(np.clip(np.round(shape / counts), 1, shape // 2).astype(int).tolist()), device)

    @cached_property
    def grid(self) -> Grid:
        """The cells' centres."""
        return self.level_grid.pooled(self.voxels[::-1])

    def build_sum_pooling_matrices(self, padding: int) -> list[Tensor]:
        """Per array axis, the `(cells, voxels)` matrix that sums each cell of a volume with `padding` on each side."""
        return [((position + 0.5).floor() == cells).double() for position, cells in self._compute_indices(padding)]

    def get_linear_splat_matrices(self, padding: int) -> list[Tensor]:
        """Likewise, the transpose of linear interpolation between cell centres, extrapolated past the outer ones.

        Gradients are pooled with these. A shear has opposite gradients at neighbouring voxels, and box sums would put
        them into different cells.
        """
        if padding not in self._splat_matrices:
            matrices = self._splat_matrices[padding] = []
            for position, cells in self._compute_indices(padding):
                lower = position.floor().clamp(0, len(cells) - 2)
                matrices.append((cells == lower) * (lower + 1 - position) + (cells == lower + 1) * (position - lower))
        return self._splat_matrices[padding]

    def _compute_indices(self, padding: int) -> list[tuple[Tensor, Tensor]]:
        """Per array axis, each voxel's continuous cell index, and the cells' indices as a column."""
        return [
            (
                (torch.arange(-padding, length + padding, dtype=torch.float64, device=self.device) + 0.5) / size - 0.5,
                torch.arange(count, device=self.device)[:, None],
            )
            for length, size, count in zip(self.level_grid.shape, self.voxels, self.grid.shape, strict=True)
        ]
