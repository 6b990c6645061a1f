"""The hyperparameters of a training run."""

from dataclasses import dataclass, field
from math import inf

from voxbook.base.errors import InputError
from voxbook.surfaces.augmentation import Augmentation
from voxbook.surfaces.losses import SheetLoss
from voxbook.surfaces.network import Architecture

MAX_PATCH_SIZE = 512  # voxels; one patch of this side already exceeds any GPU's memory


@dataclass(frozen=True)
class Plan:
    """Training hyperparameters. The defaults train the full network, which needs about 80 GB of GPU memory.

    Attributes:
        patch: Side of a patch, in voxels.
        batch: Patches per step, summed over all processes.
        steps: Steps per epoch. By default, enough for one patch per training volume.
        warm_up: Epochs of linear learning-rate warm-up before the cosine decay, limited to a tenth of the run.
        foreground: Fraction of patches centred on a sheet voxel. The others are centred on any non-ignored voxel.
        precision: `"bfloat16"`, `"float32"`, or `"auto"` for bfloat16 if the device supports it in hardware.
        fold, folds: Zero-based index of the validation fold, and the number of folds.
    """

    architecture: Architecture = field(default_factory=Architecture)
    loss: SheetLoss = field(default_factory=SheetLoss)
    augmentation: Augmentation = field(default_factory=Augmentation)
    patch: int = 192
    batch: int = 4
    epochs: int = 800
    steps: int | None = None
    learning_rate: float = 3e-4
    weight_decay: float = 1e-2
    warm_up: int = 5
    validate_every: int = 5
    foreground: float = 0.6
    precision: str = "auto"
    fold: int = 0
    folds: int = 3
    seed: int = 42

    def __post_init__(self) -> None:
        stride = self.architecture.stride
        if not 0 < self.patch <= MAX_PATCH_SIZE or self.patch % stride:
            raise InputError(f"patch must be a multiple of {stride} up to {MAX_PATCH_SIZE}, got {self.patch}")
        for name in "batch", "epochs", "steps", "validate_every":
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be at least 1, got {value}")
        if not 0 <= self.fold < self.folds or self.folds < 2:
            raise InputError(f"fold must be in [0, folds) and folds at least 2, got {self.fold} and {self.folds}")
        if not 0 < self.learning_rate < inf:
            raise InputError(f"learning_rate must be positive and finite, got {self.learning_rate}")
        if not 0 <= self.foreground <= 1:
            raise InputError(f"foreground must be in [0, 1], got {self.foreground}")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed must be in [0, 2³²), got {self.seed}")


PLANS = {
    "full": Plan(),
    "small": Plan(
        Architecture((8, 16, 32, 32), (1, 1, 1, 1)),
        patch=32,
        batch=2,
        epochs=20,
        steps=50,
        learning_rate=1e-2,
        warm_up=1,
        validate_every=2,
    ),
}
"""`small` trains in a minute or two on a CPU."""
