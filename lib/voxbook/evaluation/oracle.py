"""The independent reference: SimpleITK's Mattes mutual information, affine and then B-spline."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from voxbook.geometry.image import Image


@dataclass(frozen=True)
class OracleSettings:
    """The defaults are the optimum of `benchmarks/tune_oracle.py` on seeds that the gate does not use, and are frozen.

    Attributes:
        first_step: Initial step length of the linear stages' gradient descent, in mm.
        bins: Bin count of the joint histogram, per image.
        sampling: The fraction of voxels that the B-spline's metric samples.
        knot_spacing: In mm on the last level, before the first level's mesh is rounded to whole spans.
        mesh_scales: The B-spline mesh on each of its three levels, relative to the first.
        smoothing: Gaussian σ in voxels on the last level.
        iterations: L-BFGS iterations per level. With no bending penalty, early stopping is the only regulariser.
    """

    bins: int = 32
    sampling: float = 0.25
    knot_spacing: float = 32.0
    mesh_scales: tuple[int, int, int] = (1, 2, 4)
    smoothing: float = 0.0
    iterations: int = 80
    first_step: float = 3.0
    seed: int = 1


DEFAULT_SETTINGS = OracleSettings()


def compute_mattes_information(fixed: Image, moving: Image, bins: int) -> float:
    """SimpleITK's mutual information of two images as their headers align them, in nats, from every voxel."""
    metric = sitk.ImageRegistrationMethod()
    metric.SetMetricAsMattesMutualInformation(bins)
    metric.SetInitialTransform(sitk.TranslationTransform(fixed.grid.dim))
    return -metric.MetricEvaluate(*(sitk.Cast(image.to_sitk(), sitk.sitkFloat64) for image in (fixed, moving)))


def run_oracle(
    fixed: Image,
    moving: Image,
    settings: OracleSettings = DEFAULT_SETTINGS,
    threads: int = 1,
    linear_sampling: float = 1.0,
) -> sitk.Transform:
    """Register with SimpleITK, by default on one thread so that the result is deterministic.

    `linear_sampling` is the fraction of voxels that the rigid and affine stages sample.
    """
    images = [sitk.Cast(image.to_sitk(), sitk.sitkFloat32) for image in (fixed, moving)]

    def create_stage(sampling: float) -> sitk.ImageRegistrationMethod:
        stage = sitk.ImageRegistrationMethod()
        stage.SetNumberOfWorkUnits(threads)
        stage.SetMetricAsMattesMutualInformation(settings.bins)
        stage.SetMetricSamplingStrategy(stage.RANDOM if sampling < 1 else stage.NONE)
        stage.SetMetricSamplingPercentage(sampling, settings.seed)
        stage.SetInterpolator(sitk.sitkLinear)
        stage.SetShrinkFactorsPerLevel([4, 2, 1])
        stage.SetSmoothingSigmasPerLevel([2, 1, settings.smoothing])
        stage.SmoothingSigmasAreSpecifiedInPhysicalUnitsOff()
        return stage

    def fit_linear(transform: sitk.Transform) -> None:
        stage = create_stage(linear_sampling)
        stage.SetOptimizerAsRegularStepGradientDescent(settings.first_step, 1e-3, 200, 0.6, 1e-8)
        stage.SetOptimizerScalesFromPhysicalShift()
        stage.SetInitialTransform(transform)
        stage.Execute(*images)

    centred = sitk.CenteredTransformInitializerFilter.GEOMETRY
    euler = sitk.Euler2DTransform() if fixed.grid.dim == 2 else sitk.Euler3DTransform()
    rigid = sitk.CenteredTransformInitializer(*images, euler, centred)
    fit_linear(rigid)  # without a rigid stage, the affine stage fits a rotation as a shear
    affine = sitk.AffineTransform(rigid.GetMatrix(), rigid.GetTranslation(), rigid.GetCenter())
    fit_linear(affine)

    mesh = np.maximum(np.round(fixed.grid.extent / (settings.knot_spacing * settings.mesh_scales[-1])), 1)
    spline = sitk.BSplineTransformInitializer(images[0], mesh.astype(int).tolist())
    free_form = create_stage(settings.sampling)
    free_form.SetOptimizerAsLBFGS2(solutionAccuracy=1e-6, numberOfIterations=settings.iterations)
    free_form.SetMovingInitialTransform(affine)
    free_form.SetInitialTransformAsBSpline(spline, scaleFactors=list(settings.mesh_scales))
    free_form.Execute(*images)
    return sitk.CompositeTransform([affine, spline])
