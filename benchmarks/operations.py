"""Applying, inverting and differentiating a B-spline transform, and reading and writing, against SimpleITK, at 1 mm."""

import tempfile
from pathlib import Path

import SimpleITK as sitk
import torch

import voxbook
from cases import load_case_factories
from common import measure_warm_seconds, record_result


def main():
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
    case = load_case_factories("benchmark")["T2-T1, bias and noise"]()
    fixed, moving, ours = case.fixed, case.moving, voxbook.register(case.fixed, case.moving, "bspline").transform
    itk_fixed, itk_moving, itk_transform = fixed.to_sitk(), moving.to_sitk(), ours.to_sitk()
    geometry = itk_fixed.GetSize(), itk_fixed.GetOrigin(), itk_fixed.GetSpacing(), itk_fixed.GetDirection()

    def compute_field(transform):
        return sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat64, *geometry)

    def apply_itk_inverse():
        affine, spline = (itk_transform.GetNthTransform(index) for index in range(2))
        inverse_deformation = sitk.DisplacementFieldTransform(sitk.InvertDisplacementField(compute_field(spline)))
        return sitk.Resample(itk_fixed, itk_moving, sitk.CompositeTransform([inverse_deformation, affine.GetInverse()]))

    with tempfile.TemporaryDirectory() as directory:
        operations = {
            f"apply, {name}": (
                lambda name=name: voxbook.resample(moving, ours, fixed, name),
                lambda kind=kind: sitk.Resample(itk_moving, itk_fixed, itk_transform, kind),
            )
            for name, kind in {
                "linear": sitk.sitkLinear,
                "nearest": sitk.sitkNearestNeighbor,
                "cubic": sitk.sitkBSpline,
            }.items()
        }
        operations["apply the inverse"] = lambda: voxbook.resample(fixed, ours.inverse(), moving), apply_itk_inverse
        operations["Jacobian"] = (
            lambda: ours.jacobian(fixed.grid),
            lambda: sitk.DisplacementFieldJacobianDeterminant(compute_field(itk_transform)),
        )
        for suffix in ".nii.gz", ".nii":
            path = Path(directory, "image" + suffix)
            operations[f"write {suffix}"] = (
                lambda p=path: voxbook.save_image(moving, p),
                lambda p=path: sitk.WriteImage(itk_moving, p),
            )
            operations[f"read {suffix}"] = lambda p=path: voxbook.load_image(p), lambda p=path: sitk.ReadImage(p)
        for name, calls in operations.items():
            for method, call in zip(("voxbook", "SimpleITK"), calls, strict=True):
                seconds = measure_warm_seconds(call, repeat_below=3)
                record_result("operations", {"case": name, "method": method, "seconds": seconds})


if __name__ == "__main__":
    main()
