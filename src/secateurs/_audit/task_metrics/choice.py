"""Which task metric a job gets: the one that was named, or the one that the model implies."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from torch import nn

from secateurs._audit.task_metrics import TASK_METRICS
from secateurs._audit.task_metrics.entities import are_entity_tags
from secateurs._audit.task_metrics.interface import MetricDefinition, TaskContext
from secateurs._errors import SecateursError, option_name, summarise
from secateurs._extras import how_to_install

# Endings of Hugging Face's class names, and torchvision's detectors.
_BY_CLASS = {
    "map": ("ForObjectDetection", "GeneralizedRCNN", "RetinaNet", "FCOS", "SSD"),
    "wer": ("ForCTC", "SpeechEncoderDecoderModel", "ForSpeechToText"),
    "psnr": ("ForImageSuperResolution",),
}
_AUDIO_INPUTS = ("input_features", "input_values")


@dataclass(frozen=True)
class TaskScoring:
    """A task metric, set up for one job."""

    definition: MetricDefinition
    context: TaskContext
    decides: bool  # whether the verdict rests on it; otherwise it is shown beside the verdict's
    reads_halves: bool = False  # whether examples 2i and 2i + 1 may be the texts of one pair
    on_a_part: bool = False  # whether only some of the examples that have queries are scored

    @property
    def has_groups(self) -> bool:
        """Whether some examples are scored together, and so must be held out together."""
        return self.context.queries is not None or self.reads_halves

    def groups(self, index: np.ndarray) -> np.ndarray:
        """Return the number of each of these examples' query, or else of its pair."""
        return index // 2 if self.context.queries is None else self.context.queries[index]

    def require(self) -> None:
        """Raise if something that the metric needs is missing."""
        self.definition.require(self.context)
        try:
            if library := self.definition.library:
                import_module(library)
        except ImportError as error:
            raise SecateursError(
                f"This metric is computed with {library}, which could not be imported "
                f"({summarise(error)}). {how_to_install('metrics')}"
            ) from error

    def require_examples_to_show(self) -> None:
        if self.decides and not self.definition.shares_labels:
            raise SecateursError(
                f"The metric '{self.definition.name}' ranks no single examples by their harm, so "
                f"leave out {option_name('show_examples')}."
            )

    def require_queries_for(self, examples: int) -> None:
        if (queries := self.context.queries) is not None and len(queries) != examples:
            raise SecateursError(
                f"queries must hold one value for each example, but it has {len(queries):,} values "
                f"and the data has {examples:,} examples."
            )


def task_context(
    model: Any, queries: np.ndarray | None, tokenizer: Any, class_names: Mapping[int, str]
) -> TaskContext:
    """Take the config and the class names from the model, also where a wrapper holds it."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    configs = [each.config for each in modules if hasattr(each, "config")]
    found = (getattr(each, "id2label", None) for each in (*modules[:1], *configs, *modules))
    names = class_names or next((each for each in found if isinstance(each, Mapping)), {})
    by_number = {int(number): str(name) for number, name in names.items()}
    ordered = [by_number.get(number, "") for number in range(len(by_number))]
    return TaskContext(queries, tokenizer, ordered, next(iter(configs), None))


def choose_scoring(
    metric: Any, model: Any, context: TaskContext, embeds_pairs: bool
) -> TaskScoring | None:
    """Set up the task metric that was named, or else the one that the model implies, if any.

    `embeds_pairs` says that the examples are the two halves of pairs of texts.
    """
    if metric is None and context.windows:  # No default metric can read spans.
        metric = "squad_f1"
    if isinstance(metric, str) and metric in TASK_METRICS:
        scoring = TaskScoring(TASK_METRICS[metric], context, True, metric == "spearman")
        scoring.require()
        if (
            context.queries is not None
            and scoring.definition.task != "ranking"
            and not context.windows
        ):
            raise SecateursError(
                f"Queries are for 'mrr' and 'ndcg@10', but the metric is '{metric}'."
            )
        return scoring
    name = _implied_metric(model, context, embeds_pairs)
    return TaskScoring(TASK_METRICS[name], context, False, embeds_pairs) if name else None


def _implied_metric(model: Any, context: TaskContext, embeds_pairs: bool) -> str | None:
    if context.queries is not None:
        return "squad_f1" if context.windows else "mrr"
    if embeds_pairs:
        return "spearman"
    if are_entity_tags(context.class_names):
        return "entity_f1"
    for module in model.modules() if isinstance(model, nn.Module) else ():
        classes = [each.__name__ for each in type(module).__mro__]
        for name, endings in _BY_CLASS.items():
            if any(each.endswith(endings) for each in classes):
                return name
        takes_audio = getattr(module, "main_input_name", None) in _AUDIO_INPUTS
        if takes_audio and any(each.endswith("ForConditionalGeneration") for each in classes):
            return "wer"
        has_one_score = getattr(context.config, "num_labels", None) == 1
        if has_one_score and any(each.endswith("ForSequenceClassification") for each in classes):
            return "spearman"
    return None
