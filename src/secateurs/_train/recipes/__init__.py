"""Changes to plain distillation, by name. Their options are the keywords of their constructors."""

from secateurs._train.lesson import Recipe
from secateurs._train.recipes.centralization import Centralization
from secateurs._train.recipes.class_smoothing import ClassSmoothing
from secateurs._train.recipes.class_weights import ClassWeights
from secateurs._train.recipes.jacobian import Jacobian
from secateurs._train.recipes.keep_zeros import KeepZeros
from secateurs._train.recipes.low_churn import LowChurn
from secateurs._train.recipes.mean_teacher import MeanTeacher
from secateurs._train.recipes.superclass_heads import SuperclassHeads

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
