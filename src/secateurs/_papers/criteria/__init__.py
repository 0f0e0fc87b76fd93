"""The twelve criteria that He et al. (2021) blend. Each scores every unit; higher means keep."""

from secateurs._papers.criteria.activations import BY_ACTIVATIONS
from secateurs._papers.criteria.taylor import BY_GRADIENTS
from secateurs._papers.criteria.weights import BY_WEIGHTS

CRITERIA = (*BY_WEIGHTS, *BY_ACTIVATIONS, *BY_GRADIENTS)
