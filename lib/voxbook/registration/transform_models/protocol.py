"""The interface of a transform model."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from voxbook.geometry.grid import Grid
from voxbook.geometry.separable import PointField
from voxbook.geometry.transforms import Transform
from voxbook.registration.terms import Term
from voxbook.registration.transform_models.cells import Cells


class TransformModel(Protocol):
    """A family of transforms on the grid of one pyramid level.

    A step is a small displacement of the fixed image's points, scaled so that a step of norm 1 moves them by about
    1 mm RMS. Data terms see it only at the centres of `cells`.

    Attributes:
        name: As `Result.history` shows it.
        composes_initial: Whether the transform is composed with the previous stage's, and not only started from it.
    """

    name: str
    grid: Grid
    cells: Cells
    composes_initial: bool

    @property
    def regularizer(self) -> Term | None:
        """The penalty that the stiffness weights, if there is one."""

    def upsample_parameters(self, coarser: Tensor | None, initial: Transform) -> Tensor:
        """The parameters to start from, given those of the next coarser level or, on the first level, None."""

    def transform_points(self, parameters: Tensor) -> PointField:
        """T at each voxel of the grid, in mm. A `SeparableField` takes the fused kernels; a `DenseField` does not."""

    def update_parameters(self, parameters: Tensor, step: Tensor) -> Tensor: ...

    def to_transform(self, parameters: Tensor) -> Transform: ...

    def compute_min_jacobian(self, parameters: Tensor) -> float:
        """The smallest Jacobian determinant of the model's own part of the transform."""

    def remove_folding(self, parameters: Tensor, min_jacobian: float) -> Tensor:
        """Nearby parameters that reach `min_jacobian`. If they do not, the pipeline raises the stiffness instead."""

    def apply_jacobian(self, step: Tensor) -> Tensor:
        """`J step`: the displacement at each cell, `(..., dim, *cells)` in mm."""

    def apply_jacobian_transpose(self, cell_gradient: Tensor) -> Tensor: ...

    def project_hessian_diagonal(self, cell_hessians: Tensor) -> Tensor:
        """The diagonal of `Jᵀ H J`, for blocks H of shape `(dim, dim, *cells)`."""

    def with_grid(self, grid: Grid) -> "TransformModel":
        """The same parameters and steps, on another level's grid."""

    def with_initial(self, initial: Transform) -> "TransformModel":
        """The same model on top of an equal transform that carries gradients."""


ModelBuilder = Callable[[Grid, Transform, bool], TransformModel]
"""Maps a level's grid, the previous stage's transform and whether the level is the stage's finest to the model."""
