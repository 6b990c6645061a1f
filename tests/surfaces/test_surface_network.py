"""The network, its losses and its augmentation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from voxbook.surfaces import PLANS, Architecture, Augmentation, SheetLoss, TopoPreservingUNet3D, losses
from voxbook.surfaces.layers import GroupNorm, PaddedConv3d, concatenate_channels
from voxbook.surfaces.training import Learner


def create_label(thickness, side=16):
    label = torch.zeros(1, 1, side, side, side, dtype=torch.uint8)
    label[..., 3 : 3 + thickness] = label[..., 9 : 9 + thickness] = 1
    return label


def test_training_step_updates_every_parameter_of_full_network(rng):
    learner = Learner(replace(PLANS["full"], patch=32, batch=1), torch.device("cpu"))
    before = [parameter.clone() for parameter in learner.network.parameters()]
    assert 9.5e6 < sum(map(torch.numel, before)) < 10.5e6
    assert learner.step(rng.normal(size=(1, 1, 32, 32, 32)).astype("f"), create_label(2, 32).numpy(), [0]).isfinite()
    for old, new in zip(before, learner.network.parameters(), strict=True):
        assert new.grad.isfinite().all() and new.grad.any() and not torch.equal(old, new)


@pytest.mark.parametrize("plain", [False, True])
def test_deep_heads_have_strides_4_8_16(plain):
    network = TopoPreservingUNet3D(Architecture((4,) * 6, (1,) * 6, not plain, not plain))
    assert [output.shape[2:] for output in network(torch.zeros(1, 1, 32, 32, 64), deep=True)] == [
        (32 // step, 32 // step, 64 // step) for step in (1, 4, 8, 16)
    ]


def test_layers_match_torch():
    torch.manual_seed(0)
    features = torch.randn(2, 8, 2, 4, 5).to(memory_format=torch.channels_last_3d).requires_grad_()
    norm = GroupNorm(4, 8)
    torch.nn.init.normal_(norm.weight)
    torch.nn.init.normal_(norm.bias)
    for layer in norm, PaddedConv3d(8, 2, (7, 3, 1), bias=True):
        outputs = layer(features), type(layer).__base__.forward(layer, features)
        torch.testing.assert_close(*outputs)
        gradients = (torch.autograd.grad(output.sin().sum(), [features, *layer.parameters()]) for output in outputs)
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        half = (features + 20).bfloat16()
        torch.testing.assert_close(norm(half), torch.nn.GroupNorm.forward(norm, half.float()).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(2, 2), (8, 8), (16, 8), (6, 4), (3, 1), (40, 8)])
@torch.no_grad()
def test_concatenate_channels_matches_torch(dtype, sizes):
    expected = torch.randn(2, sum(sizes), 3, 4, 5).to(dtype, memory_format=torch.channels_last_3d)
    assert torch.equal(concatenate_channels(*expected.split(sizes, 1)), expected)


def test_ignored_voxels_affect_neither_loss_nor_gradient():
    torch.manual_seed(0)
    label = create_label(2)
    label[..., :8, 4:12, :] = 2
    ignored = [label == 2, torch.nn.functional.avg_pool3d(label.float(), 4) == 2]
    outputs = [torch.randn(mask.shape, requires_grad=True) for mask in ignored]
    (loss := SheetLoss()(outputs, label)).backward()
    assert loss == SheetLoss()([output + 9 * mask for output, mask in zip(outputs, ignored, strict=True)], label)
    for output, mask in zip(outputs, ignored, strict=True):
        assert not output.grad[mask].any() and output.grad[~mask].all()
    assert SheetLoss()(outputs, torch.full_like(label, 2)) == 0


@pytest.mark.parametrize("thickness", [1, 2, 3])
@pytest.mark.parametrize("term", ["dice", "bce", "centreline", "surface", "laplacian"])
def test_each_loss_penalises_holes_and_bridges(thickness, term):
    loss = SheetLoss(**{name: float(name == term) for name in vars(SheetLoss()) if name != "deep"})
    label = create_label(thickness)
    broken, bridged = label.clone(), label.clone()
    broken[..., 7, 7, :8], bridged[..., 7, 7, 3:10] = 0, 1
    perfect, *faulty = (loss([40.0 * mask - 20], label) for mask in (label, broken, bridged))
    assert perfect < 1e-6 and min(faulty) > 2e-5


def test_surface_loss_matches_scipy_distance_transform(rng):
    t = ndimage.gaussian_filter(rng.normal(size=(20,) * 3), 3) > 0.02
    distance = np.minimum(ndimage.distance_transform_cdt(t) + ndimage.distance_transform_cdt(~t), 5)
    p = rng.random(t.shape)
    actual = losses.surface_loss(*(torch.tensor(array)[None, None].double() for array in (p, t, np.ones_like(t))))
    assert actual == pytest.approx((abs(p - t) * distance / 5).mean())


def test_flips_and_rotations_are_lossless_under_autocast():
    line = torch.arange(192.0)
    scans = (line[:, None, None] + 0 * line[:, None] + line / 1000)[None, None]
    with torch.autocast("cpu", torch.bfloat16):
        augmented, labels = Augmentation(chance=0)(scans, (scans % 2).byte(), [3])
    torch.testing.assert_close(augmented.flatten().sort().values, scans.flatten().sort().values, atol=2e-4, rtol=0)
    assert torch.equal(labels, ((augmented + 5e-4) % 2).byte())


def test_augmentation_samples_all_16_slice_preserving_symmetries():
    scans = torch.arange(64.0).view(1, 1, 4, 4, 4).expand(200, -1, -1, -1, -1)
    augmented = Augmentation(chance=0)(scans, scans.byte() % 2, range(200))[0].round()
    assert len(augmented.unique(dim=0)) == 16 and (augmented.diff(dim=2).abs() == 16).all()


@pytest.mark.parametrize("kind", ["elastic", "scaling", "noise", "contrast", "brightness", "cuboids"])
def test_each_augmentation_changes_scan_and_keeps_label_aligned(kind):
    baseline = Augmentation(1, 0, 0, 0, 0, 0, 0)
    labels = create_label(4, 24).expand(4, -1, -1, -1, -1)
    augmentation, scans = replace(baseline, **{kind: getattr(Augmentation(), kind)}), 1.0 + labels
    augmented, augmented_labels = augmentation(scans, labels, range(4))
    assert not torch.allclose(augmented, baseline(scans, labels, range(4))[0], atol=1e-3)
    assert ((augmented > 1.5) == (augmented_labels == 1))[augmented_labels != 2].float().mean() > 0.98
    assert torch.equal(augmentation(scans[2:], labels[2:], [2, 3])[0], augmented[2:])
