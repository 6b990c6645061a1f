"""Results on a GPU against the CPU's, and objects that span both devices."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import voxbook
from voxbook import Grid, Image, nn
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.planted import Recipe
from voxbook.evaluation.scrolls import generate_scroll, save_scrolls
from voxbook.surfaces import PLANS, Architecture, Predictor, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GRIDS = {2: Grid.of((110, 96), 2.0), 3: Grid.of((36, 44, 40), 5.0)}


def create_case(dim):
    return create_phantom_case(Recipe(seed=70, degrees=6, shift=5, bend=5, noise=0.02), GRIDS[dim])


@pytest.mark.parametrize("model", ["rigid", "affine", "bspline"])
@pytest.mark.parametrize("dim", GRIDS)
def test_registration_agrees_with_the_cpu(dim, model):
    case = create_case(dim)
    expected, actual = (voxbook.register(case.fixed, case.moving, model, device=name) for name in ("cpu", "cuda"))
    assert actual.displacement.is_cuda and not actual.failed
    assert (actual.displacement.cpu() - expected.displacement)[case.head].norm(dim=-1).mean() < 0.05


@pytest.mark.parametrize("dim", GRIDS)
def test_dense_model_agrees_with_the_cpu(dim):
    case = create_case(dim)
    expected, actual = (
        voxbook.register(case.clean_moving, case.moving, "diffeomorphic", device=name) for name in ("cpu", "cuda")
    )
    assert actual.displacement.is_cuda and actual.min_jacobian > 0
    assert (actual.displacement.cpu() - expected.displacement)[case.head].norm(dim=-1).mean() < 0.1


@pytest.mark.parametrize("model", ["affine", "bspline", "diffeomorphic"])
def test_transform_on_the_gpu_takes_inputs_on_the_cpu(model, tmp_path):
    case = create_case(3)
    result, grid = voxbook.register(case.fixed, case.moving, model, device="cuda"), case.fixed.grid
    voxbook.save_transform(result.transform, tmp_path / "t.h5")
    voxbook.save_report(result, tmp_path / "report.html")
    on_gpu, on_cpu = result.transform, voxbook.load_transform(tmp_path / "t.h5")
    points = grid.lattice(5).points()
    operations = [
        lambda transform: transform.inverse()(points),
        lambda transform: transform.inverse()(points.cuda()),
        lambda transform: transform.inverse().jacobian(grid),
        lambda transform: transform.then(on_cpu).displacement(grid),
        lambda transform: torch.tensor(transform.inverse_residual(grid, case.moving.grid)),
    ]
    for image in case.moving, result.moving:
        for interpolation in "nearest", "linear", "cubic":
            operations.append(lambda transform, a=image, b=interpolation: voxbook.resample(a, transform, grid, b).data)
        operations.append(lambda transform, a=image: voxbook.resample(a, transform.inverse(), grid).data)
        operations.append(lambda _, a=image: voxbook.resample(a, None, grid).data)
    for operation in operations:
        torch.testing.assert_close(operation(on_gpu).cpu(), operation(on_cpu).cpu(), atol=1e-3, rtol=0)
    for tool in "ants", "fsl", "lta":
        actual, expected = (
            voxbook.export_transform(transform, tool, grid, grid, tmp_path / name)
            for name, transform in {"gpu": on_gpu, "cpu": on_cpu}.items()
        )
        for pair in zip(actual, expected, strict=True):
            if pair[0].suffix == ".gz":
                np.testing.assert_allclose(*(voxbook.load_series(path).data for path in pair), atol=1e-3)


def test_channels_masks_and_missing_voxels_agree_with_the_cpu():
    case = create_case(2)
    data = torch.stack([case.moving.data, 1 - case.moving.data], -1)
    data[:9, :9] = torch.nan
    expected, actual = (
        voxbook.register(case.fixed, Image(data, case.moving.grid), "affine", fixed_mask=case.head, device=name)
        for name in ("cpu", "cuda")
    )
    assert (actual.warped.data.cpu() - expected.warped.data).abs().mean() < 1e-3


def test_gradients_agree_with_the_cpu():
    case, gradients = create_case(2), []
    for device in "cpu", "cuda":
        fixed, moving = (image.data[None, None].to(device) for image in (case.fixed, case.moving))
        moving = moving.clone().requires_grad_()
        displacement = nn.Registration(spacing=2.0, stiffness=2.0)(fixed, moving).displacement
        loss = displacement.square().mean() + nn.MINDLoss(2.0)(fixed, nn.warp(moving, displacement, 2.0))
        gradients.append(torch.autograd.grad(loss, moving)[0].cpu())
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()


def test_sheet_network_trains_and_predicts_as_on_the_cpu(tmp_path):
    save_scrolls(tmp_path / "data", 6, 0, 40, seed=700)
    plan = replace(PLANS["small"], architecture=Architecture((8, 8), (1, 1)), patch=16, epochs=8, steps=40)
    assert max(row["dice"] or 0 for row in train(tmp_path / "data", tmp_path, plan, "cuda")) > 0.45
    scan = generate_scroll(710, 48).scan
    actual, expected = (Predictor.load(tmp_path / "best.pt", devices=[name])(scan) for name in ("cuda", "cpu"))
    assert np.abs(actual - expected).mean() < 0.01
