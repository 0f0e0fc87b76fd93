"""What the methods that reduce the input share. Their losses are measured, and not predicted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._audit.costs.timed import count_macs
from secateurs._data.calls import Call
from secateurs._data.isolation import quiet
from secateurs._data.models import throwaway
from secateurs._errors import option
from secateurs._fit.precision import quick_outputs
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.reductions import InputReduction
from secateurs._graph.trace.nodes import Node
from secateurs._methods.costs.latency import LatencyModel
from secateurs._methods.costs.terms import Effect
from secateurs._methods.edit import Edit
from secateurs._methods.protocol import Decision, Method
from secateurs._runtimes.protocol import Artifact, ModuleRuntime
from secateurs._search.allocator import Config
from secateurs._search.budget import MACS, TIME

_WHOLE = 1000  # Options are thousandths of the work.
# Each option is measured on as many examples as take so many MACs, but no fewer than these.
_MACS_EACH_OPTION, _LEAST_EXAMPLES = 1.3e11, 24
_CLEARLY_LESS = 0.85  # a ratio of two losses
_UNHURRIED = 480  # seconds. A job with less time measures on fewer.


@dataclass(frozen=True)
class MeasuredReduction:
    """A reduction, with the share of the work that it leaves and its loss over all the examples."""

    reduction: InputReduction
    share: float
    loss: float
    sentence: str  # for the report


class ReductionMethod(Method):
    reduces_input, repairs = True, False
    saves = frozenset({TIME, MACS})

    @classmethod
    def conflict(
        cls, runtime: ModuleRuntime, uniform: bool, original: Artifact | None
    ) -> str | None:
        reason = f"No config describes '{cls.name}': drop it or {option('uniform', True)}."
        return reason if uniform else None

    def for_target(self, decision: Decision, latency: LatencyModel | None) -> Decision:
        if latency is None or not isinstance(decision.detail, dict):  # only `decision_between`'s
            return decision
        shares = np.arange(_WHOLE + 1) / _WHOLE
        return replace(decision, charged=_WHOLE * latency.time_at(shares))

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        chosen = [x.detail[config[x.key]] for x in decisions if x.is_changed(config)]
        return with_reductions(edit, chosen)

    @cached_property
    def original_macs(self) -> int:
        return max(count_macs(self.baseline.analysis.model, self.baseline.analysis.call), 1)

    @cached_property
    def _examples(self) -> float:
        """How many examples measure each option."""
        enough = max(_LEAST_EXAMPLES, _MACS_EACH_OPTION / self.original_macs)
        return max(enough * min(self.baseline.progress.clock.limit / _UNHURRIED, 1), 4)

    def one_example(self, call: Call) -> Call:
        return call.resized(1) if self.baseline.artifact.workload.divisible else call

    @cached_property
    def _other_sizes(self) -> list[Call]:
        """The sizes of the target and of the data, which the validation examples may lack."""
        workload, own = self.baseline.artifact.workload, self.baseline.analysis.call.outline(1)
        calls = {each.outline(1): each for each in (workload.calls[0], *workload.others)}
        return [self.one_example(call) for outline, call in calls.items() if outline != own]

    def measured_loss(self, analysis: Analysis, reduction: InputReduction) -> float:
        """Return infinity if the reduced model fails, or changes an output's shape."""
        model, baseline = reduced(analysis, reduction), self.baseline

        def predict(call: Call) -> list[Tensor]:
            outputs = quick_outputs(call, model, baseline.bfloat16)
            expected = baseline.original_outputs(call)
            if [each.shape for each in outputs] != [each.shape for each in expected]:
                raise ValueError("the outputs have other shapes")
            return outputs

        try:
            with quiet():
                for call in self._other_sizes:
                    predict(call)
                loss = baseline.loss(predict, self._examples) * baseline.calibration.count
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # The user's code may refuse an example in any way.
            return math.inf
        finally:
            torch.clear_autocast_cache()  # which holds this copy's weights in bfloat16
        return math.inf if math.isnan(loss) else loss


def reduced(analysis: Analysis, reduction: InputReduction) -> nn.Module:
    """Return a cheap copy of the original with the reduction."""
    reduction.apply(model := throwaway(analysis.model))
    return model


def with_reductions(edit: Edit, chosen: list[MeasuredReduction]) -> Edit:
    reductions = (*edit.reductions, *(each.reduction for each in chosen))
    changes = (*edit.changes, *(each.sentence for each in chosen))
    return replace(edit, reductions=reductions, changes=changes)


def decision_between(
    key: str, choices: Iterable[MeasuredReduction], nodes: Iterable[Node]
) -> list[Decision]:
    """Keep the choices that no cheaper one clearly beats. Their shares are of these nodes.

    A large squared error levels off while the answers still get worse. So from one choice to the
    next, the loss is taken to grow at least as the work shrinks.
    """
    by_option: dict[int, MeasuredReduction] = {}
    least = math.inf
    for choice in sorted(choices, key=lambda each: (each.share, each.loss)):
        option = max(math.ceil(choice.share * _WHOLE), 1)
        if _CLEARLY_LESS * choice.loss < least and option < _WHOLE:
            least = min(choice.loss, least)
            by_option[option] = min(by_option.get(option, choice), choice, key=lambda x: x.loss)
    useful, floor = dict[int, MeasuredReduction](), 0.0
    for option, choice in sorted(by_option.items(), reverse=True):
        floor = max(floor, choice.loss * option)
        useful = {option: replace(choice, loss=floor / option), **useful}
    if not useful:
        return []
    options, losses = [*useful, _WHOLE], [*(each.loss for each in useful.values()), 0]
    effect = Effect(_WHOLE, nodes=frozenset(nodes))
    return [Decision(key, np.array(options), np.array(losses), effect, useful)]
