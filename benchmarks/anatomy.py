"""Other anatomy, with no known warp: a lung CT and its follow-up, and brain slices of two people.

No method gets a mask. Dice is that of the lungs' or the brains' masks. The correlation and the
smallest Jacobian determinant are within the fixed mask.
These files are not in the download: see docs/measurements.md.
"""

import numpy as np
import SimpleITK as sitk

import voxbook
from common import parse_subsets, record_result, require_samples
from peers import run_method
from voxbook.evaluation.metrics import compute_dice
from voxbook.evaluation.planted import compute_displacement


def load_pairs():
    def load_images(*names):
        return [voxbook.load_image(require_samples() / name) for name in names]

    yield (
        "lung",
        load_images("lung/baseline.mha", "lung/followup.mha"),
        load_images("lung/baseline_mask.mha", "lung/followup_mask.mha"),
    )
    brains = load_images("headers/r16slice.nii.gz", "headers/r64slice.nii.gz")
    yield "two people", brains, [voxbook.Image(brain.data > 0.1 * brain.data.max(), brain.grid) for brain in brains]


def compute_metrics(images, masks, transform):
    fixed, grid = images[0], images[0].grid

    def warp_image(image, interpolator):
        return sitk.GetArrayFromImage(sitk.Resample(image.to_sitk(), fixed.to_sitk(), transform, interpolator))

    fixed_mask, warped_mask = masks[0].numpy() > 0, warp_image(masks[1], sitk.sitkNearestNeighbor) > 0
    index_displacement = compute_displacement(transform, grid) @ grid.to_index[:-1, :-1].T
    derivatives = np.stack(np.gradient(index_displacement, axis=tuple(range(grid.dim)))[::-1], -1)[fixed_mask]
    return {
        "Dice": compute_dice(fixed_mask, warped_mask),
        "correlation": np.corrcoef(fixed.numpy()[fixed_mask], warp_image(images[1], sitk.sitkLinear)[fixed_mask])[0, 1],
        "smallest Jacobian": np.linalg.det(np.eye(grid.dim) + derivatives).min(),
    }


def main():
    options = parse_subsets(__doc__, methods=["nothing", "voxbook", "voxbook, flexible", "elastix"])
    for name, images, masks in load_pairs():
        for method in options.methods:
            transform, _ = run_method(method, *images)
            record_result("anatomy", {"case": name, "method": method} | compute_metrics(images, masks, transform))


if __name__ == "__main__":
    main()
