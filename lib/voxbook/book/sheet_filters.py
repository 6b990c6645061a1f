"""Sheet segmentation by classical filters. Needs the `book` extra."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from voxbook.base.extras import require_extra
from voxbook.evaluation.scrolls import Scroll
from voxbook.surfaces.scoring import score
from voxbook.surfaces.volumes import Normalisation

with require_extra("book"):
    from skimage.feature import hessian_matrix, hessian_matrix_eigvals

SIGMAS, FRACTIONS = (0.7, 1.4, 2.0, 3.0, 4.5, 6.5), (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)


def compute_brightness(scan: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(scan, sigma)


def compute_ridge_strength(scan: np.ndarray, sigma: float) -> np.ndarray:
    """Ridge strength at scale `sigma`: the negated smallest eigenvalue of the Hessian."""
    return -hessian_matrix_eigvals(hessian_matrix(scan, sigma, "reflect", use_gaussian_derivatives=False))[-1]


@dataclass(frozen=True)
class Filter:
    """Selects the fraction `share` of voxels with the highest `response` at a scale of `sigma` voxels."""

    response: Callable[[np.ndarray, float], np.ndarray]
    sigma: float
    share: float

    def __call__(self, scan: np.ndarray) -> np.ndarray:
        return _select_top_fraction(self.response(Normalisation.from_volume(scan)(scan), self.sigma), self.share)

    @classmethod
    def fit_parameters(cls, response: Callable[[np.ndarray, float], np.ndarray], scrolls: Sequence[Scroll]) -> "Filter":
        """Grid search for the filter with the highest mean score on `scrolls`."""
        totals = dict.fromkeys(product(SIGMAS, FRACTIONS), 0.0)
        for scroll, sigma in product(scrolls, SIGMAS):
            values = response(Normalisation.from_volume(scroll.scan)(scroll.scan), sigma)
            for fraction in FRACTIONS:
                totals[sigma, fraction] += score(_select_top_fraction(values, fraction), scroll.label).score
        return cls(response, *max(totals, key=totals.__getitem__))


def _select_top_fraction(values: np.ndarray, fraction: float) -> np.ndarray:
    return values > np.quantile(values, 1 - fraction)
