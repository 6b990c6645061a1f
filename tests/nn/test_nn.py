import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torch.autograd import forward_ad

import voxbook
from voxbook import Grid, Image, InexactGradientWarning, InputError, nn
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.gradients import evaluate_probe
from voxbook.evaluation.planted import Recipe
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.variants import GaussNewton, Method, Solver

SPACING = (2.8, 2.6)
dims, seeds = st.sampled_from([2, 3]), st.integers(0, 1000)


@pytest.fixture(scope="module")
def batch():
    """Fixed, moving, true displacement and head mask of three deformed pairs."""
    cases = [
        create_phantom_case(Recipe(seed, 4, 3, bend=5, bend_scale=28, noise=0.02), Grid.of((88, 72), SPACING))
        for seed in (60, 61, 62)
    ]
    parts = [(c.fixed.numpy()[None], c.moving.numpy()[None], np.moveaxis(c.truth, -1, 0), c.head[None]) for c in cases]
    return [torch.from_numpy(np.stack(part)) for part in zip(*parts, strict=True)]


def compute_rmse(displacement, truth, head):
    return (displacement - truth).square().sum(1, keepdim=True)[head].mean().sqrt()


def create_random_tensor(rng, *shape):
    return torch.from_numpy(rng.random(shape))


@given(dims, seeds)
def test_mind_is_per_channel_and_scale_invariant(dim, seed):
    rng = np.random.default_rng(seed)
    images, spacing = create_random_tensor(rng, 2, 2, *rng.integers(3, 9, dim)), rng.uniform(1, 3, dim)
    gains = torch.tensor([[1e-3, -1], [50, -1e4]]).view(2, 2, *[1] * dim)
    described = nn.mind(images * gains + 7, spacing.tolist())
    descriptor = voxbook.SelfSimilarity.named("ssc", dim).for_spacing(spacing)
    torch.testing.assert_close(described[1, 12:], descriptor(images[1, 1]))
    torch.testing.assert_close(described[0, :12], descriptor(images[0, 0]))


@pytest.mark.parametrize("shape", [(1, 1, 30, 35, 40), (2, 2, 190, 170)])
def test_large_images_get_the_same_descriptors_from_the_kernel(rng, shape):
    images = create_random_tensor(rng, *shape)
    images[..., :9, :], images[1:, 1:] = 0, 3
    torch.testing.assert_close(nn.mind(images.float(), 2).double(), nn.mind(images, 2), atol=2e-5, rtol=0)


@given(dims, seeds, st.booleans())
def test_warp_and_the_grid_agree_with_resample(dim, seed, align_corners):
    rng = np.random.default_rng(seed)
    spacing, shape = rng.uniform(1, 3, dim).tolist(), rng.integers(3, 7, dim)
    moving, displacement = create_random_tensor(rng, 1, 1, *(shape + 2)), create_random_tensor(rng, 1, dim, *shape)
    grid = Grid.of(shape, spacing)
    field = FreeFormTransform(displacement[0], grid, degree=1)
    expected = voxbook.resample(Image(moving[0, 0], Grid.of(shape + 2, spacing)), field, grid).data
    torch.testing.assert_close(nn.warp(moving, displacement, spacing)[0, 0], expected)
    points = nn.to_grid_sample(displacement, spacing, moving.shape[2:], align_corners)
    torch.testing.assert_close(
        torch.nn.functional.grid_sample(moving, points, align_corners=align_corners)[0, 0], expected
    )


def test_labels_keep_their_values():
    labels = torch.arange(20).view(1, 1, 4, 5) + 2**40
    displacement = torch.tensor([2.0, 0.0]).view(1, 2, 1, 1).expand(1, 2, 4, 5)
    assert nn.warp(labels, displacement, (2, 1), "nearest")[..., :-1].equal(labels[..., 1:])


def test_loss_ignores_masked_voxels_and_accepts_empty_mask(batch):
    fixed, moving, _, head = batch
    corrupted = moving.clone()
    corrupted[..., :2, :2] = 100
    loss = nn.MINDLoss(SPACING, reduction="none")
    torch.testing.assert_close(loss(fixed, corrupted, head), loss(fixed, moving, head))
    assert (loss(fixed, corrupted) != loss(fixed, moving)).all()
    assert loss(fixed, 1 - 3 * fixed).max() < 1e-9
    empty = loss(fixed, corrupted.requires_grad_(), torch.zeros_like(head[:1]))
    assert not empty.any() and torch.autograd.grad(empty.sum(), corrupted)[0].isfinite().all()


def test_minimizing_loss_recovers_planted_deformations(batch):
    fixed, moving, truth, head = batch
    lattice = torch.zeros(3, 2, 7, 6, requires_grad=True)
    optimizer, loss = torch.optim.Adam([lattice], 0.3), nn.MINDLoss(SPACING)
    for _ in range(120):
        displacement = torch.nn.functional.interpolate(lattice, fixed.shape[2:], mode="bicubic", align_corners=True)
        optimizer.zero_grad()
        loss(fixed, nn.warp(moving, displacement, SPACING, padding="border"), head).backward()
        optimizer.step()
    assert compute_rmse(displacement, truth, head) < 0.5 * compute_rmse(0 * truth, truth, head)


def test_layer_is_register_on_each_pair(batch):
    fixed, moving, truth, head = batch
    actual = nn.Registration(spacing=SPACING)(fixed, moving[..., :-3], fixed_mask=head)
    assert actual.converged.all() and compute_rmse(actual.displacement, truth, head) < 1
    pair = (Image(image, Grid.of(image.shape, SPACING)) for image in (fixed[1, 0], moving[1, 0, :, :-3]))
    assert actual.displacement[1].equal(voxbook.register(*pair, fixed_mask=head[1, 0]).displacement.movedim(-1, 0))
    rewarped = nn.warp(moving[..., :-3], actual.displacement, SPACING)
    torch.testing.assert_close(rewarped * head, actual.warped * head, atol=1e-4, rtol=0)


class LearnedDescriptor(torch.nn.Module):
    """Squared responses of four filters, over their sum. They start with a mean, which lets intensity leak in."""

    def __init__(self):
        super().__init__()
        filters = torch.randn(4, 1, 3, 3, generator=torch.Generator().manual_seed(0)) / 3
        self.filters = torch.nn.Parameter(filters - 0.85 * filters.mean((2, 3), keepdim=True))

    def forward(self, images):
        energy = torch.nn.functional.conv2d(images, self.filters, padding=1) ** 2
        return energy / (energy.sum(1, keepdim=True) + 0.05)


def test_training_through_layer_improves_held_out_pair(batch):
    fixed, moving, truth, head = batch
    layer = nn.Registration(spacing=SPACING, descriptor=LearnedDescriptor(), stiffness=1.0, learn_stiffness=True)
    assert {name for name, _ in layer.named_parameters()} == {"log_stiffness", "descriptor.filters"}

    def compute_error(pairs):
        return compute_rmse(layer(fixed[pairs], moving[pairs]).displacement, truth[pairs], head[pairs])

    with torch.no_grad():
        before = compute_error([2])
    optimizer = torch.optim.Adam(layer.parameters(), 0.005)
    for _ in range(6):
        optimizer.zero_grad()
        compute_error([0, 1]).backward()
        optimizer.step()
    with torch.no_grad():
        assert compute_error([2]) < 0.8 * before


def test_gradients_to_a_closure_and_through_it_match_finite_differences(batch):
    """This descriptor sees the image's offset and scale, so their normalisation must be differentiated too."""
    images = [Image(part[0, 0].double(), Grid.of(part.shape[2:], SPACING)) for part in batch[:2]]
    direction = torch.randn(images[1].grid.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))

    def evaluate(parameters):
        def describe(x):
            return nn.mind((parameters[0] * x).tanh(), descriptor="mind")

        return evaluate_probe(
            images,
            [images[0].data, images[1].data + parameters[1] * direction],
            descriptor=describe,
            model="affine",
            tol=1e-10,
        )

    parameters, step = torch.tensor([0.5, 0.0], dtype=torch.float64), 1e-6
    expected = torch.stack(
        [
            (evaluate(parameters + step * e) - evaluate(parameters - step * e)) / (2 * step)
            for e in torch.eye(2).double()
        ]
    )
    torch.testing.assert_close(
        torch.autograd.grad(evaluate(parameters.requires_grad_()), parameters)[0], expected, rtol=1e-4, atol=0
    )


def test_result_is_invariant_to_descriptor_scale(batch):
    fixed, moving = batch[0][:1], batch[1][:1]
    small, large = (
        nn.Registration(spacing=SPACING, descriptor=lambda x, k=k: k * nn.mind(x))(fixed, moving)
        for k in (2.0**-12, 256)
    )
    torch.testing.assert_close(small.displacement, large.displacement, atol=0.02, rtol=0)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_layer_ignores_the_callers_mode(batch, mode):
    layer = nn.Registration("affine", SPACING, LearnedDescriptor())
    with torch.no_grad():
        expected = layer(batch[0][:1], batch[1][:1]).displacement
        with mode():
            assert layer(batch[0][:1].clone(), batch[1][:1].clone()).displacement.equal(expected)


@pytest.mark.parametrize("flat", [False, True])
def test_unconverged_solve_has_zero_gradient_and_warns(batch, flat):
    moving = (batch[1][:1] * (not flat)).requires_grad_()
    slow_method = Method(solver=Solver(steps=lambda: GaussNewton(0.005)))
    actual = nn.Registration("affine", SPACING, method=slow_method)(batch[0][:1], moving)
    assert not actual.converged.any()
    with pytest.warns(InexactGradientWarning, match="did not converge"):
        (actual.warped.sum() + actual.displacement.sum()).backward()
    assert not moving.grad.any()


def test_second_derivative_and_forward_mode_through_a_registration_raise(batch):
    layer, moving = nn.Registration("affine", SPACING), batch[1][:1].clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(layer(batch[0][:1], moving).displacement.sum(), moving, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(InputError, match="not forward mode"):
        layer(batch[0][:1], forward_ad.make_dual(batch[1][:1], torch.ones_like(moving)))


@pytest.mark.parametrize("side", [64, 192])
@pytest.mark.parametrize("value", [1e5, -1e9, np.nan, np.inf])
def test_loss_ignores_one_outlier_or_nonfinite_pixel(side, value):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(side, side)), 2)
    fixed = torch.from_numpy(120 + 300 * noise).float()[None, None]
    moving = fixed.roll(2, -1)
    expected = float(nn.MINDLoss()(fixed, moving))
    fixed[..., 5, 5] = moving[..., 5, 5] = value
    assert float(nn.MINDLoss()(fixed, moving)) == pytest.approx(expected, rel=0.03)
    (loss := nn.MINDLoss()(fixed, moving.requires_grad_())).backward()
    assert float(loss.detach()) == pytest.approx(expected, rel=0.03)
    assert moving.grad.isfinite().all() and moving.grad.any()


def test_descriptor_of_a_large_image_has_forward_mode_and_func_derivatives():
    images, tangent = torch.rand(2, 1, 1, 192, 192, generator=torch.Generator().manual_seed(0))
    step = 1e-6 * tangent.double()
    expected = ((nn.mind(images + step) - nn.mind(images - step)) / 2e-6).float()
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(nn.mind(forward_ad.make_dual(images, tangent))).tangent
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(torch.func.jvp(nn.mind, (images,), (tangent,))[1], actual)
    torch.testing.assert_close(torch.func.vmap(nn.mind)(images[None])[0], nn.mind(images), atol=1e-4, rtol=0)


def test_nearest_warp_keeps_every_integer():
    labels = 2**53 + torch.arange(48).view(2, 2, 3, 4)
    displacement = torch.zeros(2, 2, 3, 4)
    displacement[1, 0] = 1.2
    actual = nn.warp(labels, displacement, interpolation="nearest")
    assert actual[0].equal(labels[0]) and actual[1].equal(torch.nn.functional.pad(labels[1, ..., 1:], (0, 1)))


@pytest.mark.parametrize(
    ("descriptor", "message"),
    [
        (lambda x: x[0], "must map"),
        (torch.nn.Conv2d(1, 2, 3), "must map"),
        (lambda x: x.detach().numpy(), "ndarray"),
        (lambda x: x.log(), "NaN"),
        (lambda x: (x > 0).float(), "differentiable"),
        (torch.nn.Dropout(), "eval"),
        (3, "function or module"),
    ],
)
def test_invalid_descriptor_is_refused(batch, descriptor, message):
    with pytest.raises(InputError, match=message):
        voxbook.register(batch[0][0, 0], batch[1][0, 0], descriptor=descriptor)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nn.mind(x[0]),
        lambda x: nn.mind(x, (1, 2, 3)),
        lambda x: nn.mind(x, mask=x[:, 0]),
        lambda x: nn.MINDLoss()(x, x[:1]),
        lambda x: nn.warp(x, torch.zeros(3, 88, 72, 2)),
        lambda x: nn.Registration()(x, x[:2]),
        lambda x: nn.Registration(learn_stiffness=True),
    ],
)
def test_mismatched_shapes_are_refused(batch, call):
    with pytest.raises(InputError):
        call(batch[0])
