"""The solver's torch definitions on a simulated GPU, against its kernels on the CPU."""

import pytest
import torch
from scipy import ndimage

import voxbook
from simulated_device import SimulatedDevice
from voxbook import Grid
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.planted import Recipe

GRIDS = {2: Grid.of((64, 56), 3.5), 3: Grid.of((24, 30, 26), 7.0)}


@pytest.fixture(autouse=True)
def report_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def create_case(dim):
    return create_phantom_case(Recipe(seed=70, degrees=6, shift=5, bend=5, noise=0.02), GRIDS[dim])


def test_simulated_device_rejects_mixed_operands():
    with SimulatedDevice(), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device="cuda") + torch.ones(2)


@pytest.mark.parametrize(
    ("dim", "options"),
    [
        (2, {}),
        (2, {"model": "diffeomorphic", "stiffness": 4}),
        (3, {"model": "bspline"}),
        (3, {"model": "diffeomorphic", "stiffness": 4}),
    ],
)
def test_registration_agrees_with_the_cpu(dim, options):
    case = create_case(dim)
    expected = voxbook.register(case.fixed, case.moving, **options).displacement
    with SimulatedDevice():
        displacement = voxbook.register(case.fixed, case.moving, device="cuda", **options).displacement
        assert displacement.is_cuda
        actual = displacement.cpu()
    assert (actual - expected)[case.head].norm(dim=-1).mean() < 0.05


def test_local_change_is_fitted_on_the_device(rng):
    texture = ndimage.gaussian_filter(rng.normal(size=(96, 96)), 1.5)
    bump = ndimage.gaussian_filter((torch.eye(96)[40, :, None] * torch.eye(96)[50]).numpy(), 5)
    displacement = torch.stack(torch.gradient(torch.from_numpy(bump))).numpy() * 300
    index = torch.cartesian_prod(*[torch.arange(96)] * 2).T.view(2, 96, 96).numpy() + displacement
    images = [one + rng.normal(0, 0.01, one.shape) for one in (ndimage.map_coordinates(texture, index), texture)]
    with SimulatedDevice():
        assert "local change" in voxbook.register(*images, device="cuda").selection_reason


def test_command_writes_its_outputs_from_the_device(command, tmp_path):
    case = create_case(2)
    voxbook.save_image(case.fixed, tmp_path / "a.nii"), voxbook.save_image(case.moving, tmp_path / "b.nii")
    with SimulatedDevice():
        for model in "bspline", "diffeomorphic":
            options = "--device", "cuda", "--model", model, "--stiffness", "2"
            assert command("register", tmp_path / "a.nii", tmp_path / "b.nii", "-o", tmp_path / model, *options) == 0
    assert case.compute_displacement_error(voxbook.load_transform(tmp_path / "bspline/transform.h5").to_sitk()) < 2.5
