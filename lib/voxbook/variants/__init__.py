"""The parts of a `Method`, for `register(..., method=Method(...))`. The book's chapters compare them."""

from voxbook.registration.config import Method, Stage
from voxbook.registration.differentiation.implicit import implicit
from voxbook.registration.model_selection.stiffness import MaximumMarginalLikelihood
from voxbook.registration.objectives.data_term import Measure
from voxbook.registration.objectives.descriptor_distance import Descriptors
from voxbook.registration.objectives.intensity_metric import IntensityMetric
from voxbook.registration.objectives.robust_losses import Robust
from voxbook.registration.optimizers.adam import Adam
from voxbook.registration.optimizers.levenberg_marquardt import Solver
from voxbook.registration.optimizers.step_rules import LBFGS, GaussNewton
from voxbook.registration.pyramid.voxel_weights import above_noise
from voxbook.variants.anderson import Anderson
from voxbook.variants.approximate_adjoints import Unrolled, gauss_newton
from voxbook.variants.bias_correction import CorrectBias, DistrustBias
from voxbook.variants.information_metric import MutualInformation, mutual_information
from voxbook.variants.l_curve import LCurve
from voxbook.variants.multi_scale_metric import multi_scale
from voxbook.variants.siren import Siren
from voxbook.variants.stored_fields import StoredFields
from voxbook.variants.structure_tensor import CoRotation, StructureTensor
from voxbook.variants.voxel_weights import InverseDescriptorVariance, inverse_local_variance, uniform

__all__ = [
    "LBFGS",
    "Adam",
    "Anderson",
    "CoRotation",
    "CorrectBias",
    "Descriptors",
    "DistrustBias",
    "GaussNewton",
    "IntensityMetric",
    "InverseDescriptorVariance",
    "LCurve",
    "MaximumMarginalLikelihood",
    "Measure",
    "Method",
    "MutualInformation",
    "Robust",
    "Siren",
    "Solver",
    "Stage",
    "StoredFields",
    "StructureTensor",
    "Unrolled",
    "above_noise",
    "gauss_newton",
    "implicit",
    "inverse_local_variance",
    "multi_scale",
    "mutual_information",
    "uniform",
]
