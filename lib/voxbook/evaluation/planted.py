"""Pairs with a ground-truth displacement, and a transform's errors on them.

Cases are generated and scored with SciPy and SimpleITK, so they share no resampling code with the method under test.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image, create_sitk_image

_BIAS_SCALE = 45.0  # mm: a coil's sensitivity varies over about a quarter of the head


@dataclass(frozen=True)
class Recipe:
    """The parameters of a planted case. Directions and fields are drawn from `seed`.

    Attributes:
        degrees, shift: A rotation about the grid's centre, and a translation in mm.
        bend: The 99th percentile, in mm, of a free-form displacement: white noise smoothed by a Gaussian of
            `bend_scale` mm. No evaluated method uses this model.
        bias: Each image is multiplied by its own smooth field, which reaches `1 ± bias`.
        noise: Rician noise in each image, as a fraction of its 99th percentile; or the fixed and the moving image's.
        blobs: The number of spherical lesions, dark in the first image and bright in the second.
    """

    seed: int
    degrees: float = 0.0
    shift: float = 0.0
    bend: float = 0.0
    bend_scale: float = 16.0
    bias: float = 0.0
    noise: float | tuple[float, float] = 0.0
    blobs: int = 0


@dataclass(frozen=True, eq=False)
class Case:
    """`fixed(x) = first(x + truth(x))` and `moving = second`, each then corrupted by a bias field and noise.

    Attributes:
        truth: `(*shape, dim)` displacement in mm.
        head: The mask within which errors are measured: the head, scalp included, eroded by three voxels.
        clean_moving: `second`, without bias or noise.
    """

    fixed: Image
    moving: Image
    truth: np.ndarray
    head: np.ndarray
    clean_moving: Image

    def compute_displacement_error(self, transform: sitk.Transform) -> float:
        """RMS distance in mm from the true displacement, in the head."""
        residuals = compute_displacement(transform, self.fixed.grid) - self.truth
        return self._compute_masked_rms(np.linalg.norm(residuals, axis=-1))

    def compute_image_error(self, transform: sitk.Transform, clean: bool = False) -> float:
        """RMS difference, in the head, between the warped moving image and the clean one under the true warp.

        Intensities are scaled so that the clean image spans [0, 1]. With `clean`, the clean image is warped too, which
        leaves only misalignment: otherwise noise and bias set a lower bound on the error.
        """
        source, reference = self.moving if not clean else self.clean_moving, self.fixed.to_sitk()
        warped = sitk.Resample(source.to_sitk(), reference, transform)
        expected = sitk.Resample(
            self.clean_moving.to_sitk(), reference, _build_field_transform(self.truth, self.fixed.grid)
        )
        intensity_range = float(np.ptp(self.clean_moving.numpy()))
        return self._compute_masked_rms(sitk.GetArrayFromImage(warped - expected)) / intensity_range

    def scale_intensities(self, factor: float) -> "Case":
        """The same case with every intensity multiplied by `factor`."""
        fixed, moving, clean = (Image(factor * i.data, i.grid) for i in (self.fixed, self.moving, self.clean_moving))
        return Case(fixed, moving, self.truth, self.head, clean)

    def _compute_masked_rms(self, values: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.square(values[self.head], dtype=np.float64))))


def plant_deformation(first: Image, second: Image, recipe: Recipe) -> Case:
    """Create a case from two aligned images of one head."""
    rng, grid = np.random.default_rng(recipe.seed), first.grid
    if recipe.blobs:
        first, second = _add_lesion_pair(first, second, recipe)

    def sample_direction() -> np.ndarray:
        vector = rng.standard_normal(grid.dim)
        return vector / np.linalg.norm(vector)

    def sample_smooth_field(image_grid: Grid, scale: float) -> np.ndarray:
        spectrum = np.fft.fftn(rng.standard_normal(image_grid.shape))
        return np.fft.ifftn(ndimage.fourier_gaussian(spectrum, scale / image_grid.spacing[::-1])).real

    def simulate_scan(voxels: np.ndarray, image_grid: Grid, noise: float) -> Image:
        gain = sample_smooth_field(image_grid, _BIAS_SCALE)
        signal = voxels * (1 + recipe.bias / np.abs(gain).max() * gain)
        real, imaginary = noise * np.percentile(signal, 99) * rng.standard_normal((2, *image_grid.shape))
        return Image(torch.from_numpy(np.hypot(signal + real, imaginary)).float(), image_grid)

    axis = sample_direction() if grid.dim == 3 else np.eye(3)[2]
    rotation = Rotation.from_rotvec(recipe.degrees * axis, degrees=True).as_matrix()[: grid.dim, : grid.dim]
    truth = (grid.points().numpy() - grid.centre) @ (rotation - np.eye(grid.dim)).T + recipe.shift * sample_direction()
    deformation = np.stack([sample_smooth_field(grid, recipe.bend_scale) for _ in range(grid.dim)], -1)
    truth += recipe.bend / np.percentile(np.linalg.norm(deformation, axis=-1), 99) * deformation

    warp, source = _build_field_transform(truth, grid), first.data.float().numpy()
    warped = sitk.GetArrayFromImage(sitk.Resample(create_sitk_image(source, grid), warp, sitk.sitkBSpline))
    head = sitk.Resample(
        create_sitk_image(_compute_head_mask(source).astype(np.uint8), grid), warp, sitk.sitkNearestNeighbor
    )
    clean = Image(second.data.float(), second.grid)
    fixed_noise, moving_noise = np.broadcast_to(recipe.noise, 2)
    fixed = simulate_scan(warped.clip(0), grid, fixed_noise)
    moving = simulate_scan(clean.numpy(), clean.grid, moving_noise)
    return Case(fixed, moving, truth.astype(np.float32), sitk.GetArrayFromImage(head) > 0, clean)


def _add_lesion_pair(first: Image, second: Image, recipe: Recipe) -> tuple[Image, Image]:
    rng, grid = np.random.default_rng([recipe.seed, 1]), first.grid
    centres = grid.centre + rng.uniform(-0.18, 0.18, (recipe.blobs, grid.dim)) * grid.extent  # within the brain
    radii = rng.uniform(4, 10, recipe.blobs)

    def add_lesions(image: Image, brightness: float) -> Image:
        depth = (radii - np.linalg.norm(image.grid.points().numpy()[..., None, :] - centres, axis=-1)).max(-1)
        fraction = torch.from_numpy(depth * (4 / image.grid.voxel)).sigmoid().float()
        value = torch.tensor(brightness * np.percentile(image.numpy(), 99), dtype=torch.float32)
        return Image(image.data.float().lerp(value, fraction), image.grid)

    return add_lesions(first, 0.2), add_lesions(second, 1.0)


def compute_displacement(transform: sitk.Transform, grid: Grid) -> np.ndarray:
    """`T(x) - x` on a grid according to SimpleITK: `(*shape, dim)` in mm."""
    geometry = (values.ravel().tolist() for values in (grid.size, grid.origin, grid.spacing, grid.direction))
    return sitk.GetArrayFromImage(sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat64, *geometry))


def _build_field_transform(displacement: np.ndarray, grid: Grid) -> sitk.Transform:
    return sitk.DisplacementFieldTransform(create_sitk_image(displacement.astype(np.float64), grid))


def _compute_head_mask(voxels: np.ndarray) -> np.ndarray:
    smoothed = ndimage.gaussian_filter(voxels, 1)
    shell = ndimage.binary_closing(smoothed > np.percentile(smoothed, 99) / 5, iterations=4)
    in_plane = ndimage.generate_binary_structure(2, 1)  # slice by slice, since the neck is open
    filled = ndimage.binary_fill_holes(shell, in_plane.reshape([1, 3, 3][-voxels.ndim :]))
    return ndimage.binary_erosion(filled, iterations=3)
