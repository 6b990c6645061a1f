"""What a registration returns."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from voxbook.base.modes import disable_autocast_and_inference_mode
from voxbook.geometry.image import Image, as_float
from voxbook.geometry.transforms import Transform
from voxbook.registration.optimizers.protocol import StopReason
from voxbook.registration.quality_control.agreement import MIN_AGREEMENT, QualityMetrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A dense field can raise a wrong pose's agreement above the threshold, but not its similarity to the right pose's.
_MAX_SIMILARITY_LOSS = 0.1


class RegistrationFailedWarning(UserWarning):
    """`register` returned a result whose `failed` is true."""


@dataclass(frozen=True)
class LevelRecord:
    """One stage on one pyramid level.

    Attributes:
        stage: `"rigid"`, `"affine"`, `"bspline"` or `"diffeomorphic"`.
        spacing: The level's voxel size `(x, y, z)` in mm.
        costs: The cost (in mm², except for a dense field) at the start and after each iteration, with the stiffness of
            that moment.
        residual: The length of the last step in mm RMS, which estimates the distance to the exact solution.
        stiffness: The regularizer's final weight, for a deformable model.
    """

    stage: str
    spacing: tuple[float, ...]
    iterations: int
    stop_reason: StopReason
    costs: tuple[float, ...]
    residual: float
    stiffness: float | None

    def __str__(self) -> str:
        size = " × ".join(f"{length:.3g}" for length in self.spacing)
        stiffness = "" if self.stiffness is None else f", stiffness {float(f'{self.stiffness:.3g}'):.7g}"
        return f"{self.stage} at {size} mm: {self.iterations} iterations{stiffness}, {self.stop_reason}"


@dataclass(frozen=True, eq=False)
class Result:
    """A registration of `moving` to `fixed`.

    Attributes:
        failed: Whether the quality metrics below indicate a wrong alignment, or the images have no structure.
        model: The requested model, or the one that `"auto"` chose. A `"diffeomorphic"` transform may be a B-spline.
        selection_reason: The evidence for that choice, or for or against a dense field. Otherwise None.
        transform: Maps fixed points to moving points, in mm: `warped(x) = moving(transform(x))`.
        warped: The moving image on the fixed grid, linearly interpolated, with all of its channels.
        diagnosis: If `failed`, the likely cause and what to try. Otherwise None.
        quality_map: The local correlation of the descriptors, on a coarse grid over the fixed image. It is low where
            the images are misaligned or differ, and NaN where they have no structure.
        history: Each stage and level, in order.
        similarity_before, similarity_after: The descriptors' correlation on a coarse level, under the headers as given
            and under `transform`. It is near 1 for an image against itself and about 0 for unrelated ones.
        agreement: The weighted 15th percentile of that correlation over blocks of the image.
        sharpness: The relative drop of the blocks' correlation under a 2-voxel shift. It is measured only for a rigid
            or affine result with a low agreement, which may be correct if the images have little in common.
        min_jacobian: The transform's smallest Jacobian determinant in the field of view. At 0 space would fold.
    """

    failed: bool = field(init=False)
    model: str
    stop_reason: StopReason
    similarity_before: float
    similarity_after: float
    agreement: float
    sharpness: float | None
    min_jacobian: float
    history: tuple[LevelRecord, ...]
    transform: Transform
    warped: Image
    fixed: Image
    moving: Image
    quality_map: Image
    diagnosis: str | None = None
    selection_reason: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "failed", self.failure is not None)
        object.__setattr__(self, "diagnosis", self.diagnosis if self.failed else None)

    def __repr__(self) -> str:
        metrics = "similarity_before", "similarity_after", "agreement", "min_jacobian"
        values = ", ".join(f"{name}={getattr(self, name):.3g}" for name in metrics)
        return f"Result(failed={self.failed}, model={self.model!r}, converged={self.converged}, {values})"

    def _repr_html_(self) -> str:
        from voxbook.visualization.notebook import format_html

        return format_html(self)

    def plot(self) -> "Figure":
        """A Matplotlib figure of the fixed image's edges on the moving one, before and after, in the central planes."""
        from voxbook.visualization.notebook import plot_result

        return plot_result(self)

    @property
    def converged(self) -> bool:
        """Whether the last level met the tolerance, or completed a dense field's fixed schedule."""
        return self.stop_reason.is_success

    @property
    def failure(self) -> str | None:
        """The reason if `failed` is true, and otherwise None."""
        if self.stop_reason == StopReason.NO_STRUCTURE:
            return str(self.stop_reason)
        if not QualityMetrics(self.agreement, self.sharpness).passes():
            return f"the images do not match: their agreement is {self.agreement:.2f}, under {MIN_AGREEMENT}"
        if self.similarity_after < self.similarity_before - _MAX_SIMILARITY_LOSS:
            change = f"from {self.similarity_before:.2f} to {self.similarity_after:.2f}"
            return f"the images do not match as well as under their headers: their similarity fell {change}"
        return None

    @property
    def iterations(self) -> int:
        return sum(record.iterations for record in self.history)

    @property
    def residual(self) -> float:
        """The estimated distance, in mm RMS, to the exact solution of the equation that gradients differentiate."""
        return self.history[-1].residual if self.history else 0.0

    @property
    def stiffness(self) -> float | None:
        """The regularizer's weight on the last level; None for a rigid or affine model."""
        return self.history[-1].stiffness if self.history else None

    @cached_property
    def displacement(self) -> Tensor:
        """`T(x) - x` at each fixed voxel, computed on first use: `(*fixed shape, dim)` in mm, as `(x, y, z)`."""
        dtype = torch.promote_types(as_float(self.fixed.data[:0]).dtype, self.warped.data.dtype)
        # The value is cached, so it must not depend on the modes of its first caller.
        with torch.enable_grad(), disable_autocast_and_inference_mode(self.fixed.data.device):
            return self.transform.displacement(self.fixed.grid, dtype)

    def merge_channels(self) -> "Result":
        """The same result with each image reduced to the one channel that was registered."""
        return replace(self, **{name: getattr(self, name).merge_channels() for name in ("fixed", "moving", "warped")})

    def summary(self) -> dict[str, Any]:
        """The scalar results and the history, as a dictionary that JSON can encode."""
        names = "model selection_reason failed failure diagnosis converged stop_reason iterations residual stiffness"
        names += " similarity_before similarity_after agreement sharpness min_jacobian"
        return {name: getattr(self, name) for name in names.split()} | {"levels": list(map(asdict, self.history))}
