"""Clinical pairs with a published alignment: the longitudinal MS scans of Lesjak et al., Neuroinformatics 2016."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.geometry.transforms import AffineTransform, CompositeTransform, Transform
from voxbook.io.images import load_image
from voxbook.io.transforms import load_transform


@dataclass(frozen=True, eq=False)
class ClinicalCase:
    """Two scans and the published affine transform between them, which is accurate to about 1 mm."""

    fixed: Image
    moving: Image
    reference: Transform

    def compute_distance(self, transform: Callable[[torch.Tensor], torch.Tensor]) -> float:
        """RMS distance in mm from `reference`, over the central 40% of each axis of the fixed image."""
        grid, points_per_axis = self.fixed.grid, 15
        points = grid.window(
            0.3 * (grid.size - 1), 0.4 * (grid.size - 1) / (points_per_axis - 1), points_per_axis
        ).points()
        return compute_rms_norm(transform(points) - self.reference(points))


def list_clinical_pairs(directory: Path) -> list[tuple[Path, Path]]:
    """Every ordered pair of one patient's scans, within and across visits."""
    patients = sorted((directory / "ms").glob("patient*"))
    return [pair for patient in patients for pair in permutations(sorted(patient.glob("study*.nii.gz")), 2)]


def load_clinical_case(
    fixed: Path, moving: Path, seed: int, degrees: float = 10.0, shift: float = 10.0
) -> ClinicalCase:
    """Load a pair and perturb the moving header, because the scans of one visit are already nearly aligned."""
    perturbed, perturbation = perturb_header(
        load_image(moving), np.random.default_rng(seed).standard_normal((2, 3)), degrees, shift
    )
    across_visits = _get_visit(fixed) != _get_visit(moving)
    chain = [
        perturbation,
        _load_reference_transform(moving, across_visits),
        _load_reference_transform(fixed, across_visits).inverse(),
    ]
    return ClinicalCase(load_image(fixed), perturbed, CompositeTransform(chain))


def perturb_header(image: Image, vectors: np.ndarray, degrees: float, shift: float) -> tuple[Image, AffineTransform]:
    """Rotate the header by `degrees` about `vectors[0]` at its centre, and shift it `shift` mm along `vectors[1]`.

    Returns the image, with unchanged voxels, and the applied transform.
    """
    (axis, heading), dim = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), image.grid.dim
    rotation_vector = degrees * (axis if dim == 3 else np.eye(3)[2])
    rotation = Rotation.from_rotvec(rotation_vector, degrees=True).as_matrix()[:dim, :dim]
    perturbation = AffineTransform.from_point_pair(image.grid.centre, image.grid.centre + shift * heading, rotation)
    return Image(image.data, Grid(image.grid.shape, perturbation.matrix.numpy() @ image.grid.to_world)), perturbation


def _get_visit(scan: Path) -> str:
    return scan.name.split("_")[0]


def _load_reference_transform(scan: Path, across_visits: bool) -> Transform:
    """The transform to `scan` from its visit's FLAIR or, with `across_visits`, from the common space of both visits."""
    name = scan.name.removesuffix(".nii.gz")
    files = [] if name.endswith("FLAIR") else [f"{name}_intrastudy_to_FLAIR.txt"]
    files += [f"{_get_visit(scan)}_FLAIR_to_common_space.txt"] if across_visits else []
    return CompositeTransform(
        [AffineTransform(torch.eye(4)), *(load_transform(scan.with_name(file)) for file in files)]
    )
