"""Returning tissue that did not move to the headers' pose, after a sliding organ has dragged it along.

In a deep breath the liver moves by about the distance between two ribs. The coarse levels move the body wall with it,
and the fine levels then match each rib to its neighbour, which is a local minimum that no small step leaves.
"""

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.fields import design_gaussian_filters, filter_axes
from voxbook.geometry.transforms import AffineTransform, Transform
from voxbook.geometry.unfolding import remove_folding
from voxbook.registration.objectives.local_correlation import LocalCorrelationTerm, compute_local_correlation
from voxbook.registration.objectives.similarity import DescribedPair
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.diffeomorphic import DiffeomorphicModel

_MIN_HEADER_SIMILARITY = 0.25  # two breaths give 0.5; two people's abdomens, which this would harm, under 0.2
_MIN_DISTANCE = 2  # voxels; the next level can correct less than this by itself
_MAX_DISTANCE = 0.15  # of the field of view; a rib's neighbour is about 0.11 away
_MIN_ADVANTAGE = 0.01  # in the squared local correlation, so that uniform regions keep their field
_WINDOW = np.full(3, 1 / 3)  # small, since the wall is thin
_VOTE_SIGMA, _BLEND_SIGMA = 1.5, 0.7  # voxels


def restore_static_regions(level: Level, quality_level: Level, transform: Transform) -> Transform:
    """Replace `transform` by the identity wherever that matches better on `level`, unless that leaves a fold."""
    grid, identity = level.grid, AffineTransform(torch.eye(level.grid.dim + 1, device=level.device))
    if DescribedPair(quality_level, identity).similarity < _MIN_HEADER_SIMILARITY:
        return transform
    model = DiffeomorphicModel(grid, transform)
    term, field = LocalCorrelationTerm(level, model), model.upsample_parameters(None, transform)
    static = model.affine.inverse().displacement(grid, torch.float32).movedim(-1, 0).contiguous()

    def correlate(candidate: Tensor) -> Tensor:
        warped, weight = term.warp(candidate)
        return weight * compute_local_correlation(term.fixed, warped, [_WINDOW] * grid.dim)[0]

    advantage = filter_axes(correlate(static) - correlate(field), design_gaussian_filters(grid, _VOTE_SIGMA))
    distance = (static - field).square_().sum(0).sqrt_()
    is_in_range = (distance > _MIN_DISTANCE * grid.spacing.min()) & (distance < _MAX_DISTANCE * grid.extent.max())
    blend = filter_axes(
        ((advantage > _MIN_ADVANTAGE) & is_in_range).float(), design_gaussian_filters(grid, _BLEND_SIGMA)
    )
    restored, min_jacobian = remove_folding(field.lerp(static, blend), grid, 0.0)
    return model.to_transform(restored) if min_jacobian >= 0 else transform
