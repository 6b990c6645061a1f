from itertools import combinations

import numpy as np
import pytest
import SimpleITK as sitk

import voxbook
from voxbook.cli.main import main
from voxbook.evaluation.clinical import load_clinical_case
from voxbook.evaluation.fixtures import load_brainweb, load_recipes
from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.evaluation.planted import compute_displacement, plant_deformation


@pytest.mark.parametrize(
    ("patient", "fixed", "moving"),
    [
        ("patient01", "study1_T1W", "study1_T2W"),
        ("patient01", "study1_T1W", "study2_T2W"),
        ("patient01", "study2_T2W", "study1_FLAIR"),
        ("patient04", "study1_FLAIR", "study1_T1W"),
    ],
)
def test_command_agrees_with_the_published_alignment(samples, tmp_path, patient, fixed, moving):
    paths = [samples / "ms" / patient / f"{name}.nii.gz" for name in (fixed, moving)]
    case = load_clinical_case(*paths, seed=5)
    voxbook.save_image(case.moving, tmp_path / "moved.nii")
    assert main(["register", str(paths[0]), str(tmp_path / "moved.nii"), "-o", str(tmp_path), "--no-report"]) == 0
    assert case.compute_distance(voxbook.load_transform(tmp_path / "transform.h5")) < 1.5
    assert case.compute_distance(voxbook.AffineTransform(np.eye(4))) > 5


def test_scalp_does_not_slide_between_t2_and_flair(samples):
    """Fluid is bright in one and dark in the other, so the brain's apparent outline differs by millimetres."""
    pair = [samples / f"ms/patient01/study1_{name}.nii.gz" for name in ("T2W", "FLAIR")]
    deformable, affine = voxbook.register(*pair, "bspline"), voxbook.register(*pair, "affine")
    tissue = deformable.fixed.data.float() > 0.2 * deformable.fixed.data.float().mean()
    assert (deformable.displacement - affine.displacement)[tissue].square().sum(-1).mean().sqrt() < 1.0


def test_itk_rotated_slice(samples):
    slices = samples / "slices"
    result = voxbook.register(slices / "BrainT1SliceBorder20.png", slices / "BrainProtonDensitySliceR10X13Y17.png")
    truth = compute_displacement(sitk.Euler2DTransform((110, 128), np.radians(10), (13.10, 15.92)), result.fixed.grid)
    assert np.sqrt(np.square(result.displacement.numpy() - truth).sum(-1).mean()) < 0.3


def test_whole_brainweb_head(samples, fixtures):
    case = plant_deformation(*load_brainweb(samples), load_recipes(fixtures, "brainweb")["bias-noise"])
    residuals = (voxbook.register(case.fixed, case.moving).displacement.numpy() - case.truth)[case.head]
    assert compute_rms_norm(residuals) < 0.5


@pytest.mark.parametrize(("first", "second"), list(combinations(["RAS_nifti2", "LAS", "LPS", "AIR", "PIL", "SPL"], 2)))
def test_axis_order_does_not_change_result(headers, first, second):
    result = voxbook.register(headers / f"{first}.nii.gz", headers / f"{second}.nii.gz")
    assert result.displacement.norm(dim=-1).max() < 0.05
    assert not result.failed
