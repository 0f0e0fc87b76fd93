"""Changes to plain distillation, by name. Their options are the keywords of their constructors."""

from secateurs._papers.recipes.centralization import Centralization
from secateurs._papers.recipes.class_smoothing import ClassSmoothing
from secateurs._papers.recipes.class_weights import ClassWeights
from secateurs._papers.recipes.jacobian import Jacobian
from secateurs._papers.recipes.keep_zeros import KeepZeros
from secateurs._papers.recipes.low_churn import LowChurn
from secateurs._papers.recipes.mean_teacher import MeanTeacher
from secateurs._papers.recipes.superclass_heads import SuperclassHeads
from secateurs._train.state import Recipe

RECIPES: dict[str, type[Recipe]] = {
    "low_churn": LowChurn,
    "class_weights": ClassWeights,
    "class_smoothing": ClassSmoothing,
    "superclass_heads": SuperclassHeads,
    "centralization": Centralization,
    "jacobian": Jacobian,
    "mean_teacher": MeanTeacher,
    "keep_zeros": KeepZeros,
}
