"""The default measure: a robust distance between descriptors."""

from dataclasses import dataclass, field

from torch import Tensor

from voxbook.registration.objectives.data_term import DataTerm, Measure
from voxbook.registration.objectives.dense_distance import build_dense_term
from voxbook.registration.objectives.robust_losses import Robust
from voxbook.registration.objectives.samplers import SubgridSampler, is_subgrid_worthwhile
from voxbook.registration.objectives.subgrid_distance import build_subgrid_term
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.protocol import TransformModel

_MAX_LINEAR_PARAMETERS = 16  # a homogeneous matrix in 3D
_LINEAR_SAMPLE_DIVISOR = 5  # a rigid or affine transform has few parameters, and needs this many times fewer samples


@dataclass(frozen=True, kw_only=True)
class Descriptors(Measure):
    """`ρ(|d[moving ∘ T] - d[fixed]|²)`: the moving image is warped first and then described.

    Attributes:
        forward_share: The fraction of the gradient that comes from the warped image rather than the fixed one. 0 is
            purely inverse-compositional. ½ is symmetric, and is the most accurate on noisy and clinical scans.
        samples: A 3D level with over twice as many usable voxels is compared on a subgrid of at most this many points,
            without the descriptor's patch. `None` compares every voxel, as is always done with a custom descriptor.
    """

    robust: Robust = field(default_factory=Robust)
    forward_share: float = 0.5
    samples: int | None = 600_000

    def build_term(self, level: Level, model: TransformModel, start: Tensor, octaves: int = 0) -> DataTerm:
        arguments = model, start, self.robust, octaves, self.forward_share
        if self.samples is not None and level.fixed.custom is None and level.grid.dim == 3:
            max_count = self.samples // (_LINEAR_SAMPLE_DIVISOR if start.numel() <= _MAX_LINEAR_PARAMETERS else 1)
            if is_subgrid_worthwhile(level, model.transform_points(start), max_count):
                return build_subgrid_term(SubgridSampler.build(level, max_count), *arguments)
        return build_dense_term(level, *arguments)
