"""The one search: measure the uncut model in each precision, and then each proposed cut."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from secateurs._costs.budget import Budget
from secateurs._methods.protocol import Decision
from secateurs._runtimes.protocol import QuantizationError
from secateurs._search.allocator import Allocator, Proposal
from secateurs._search.evaluator import Candidate, Evaluator
from secateurs._search.pace import Step
from secateurs._search.within_costs import WithinCosts
from secateurs._search.within_drop import WithinDrop


class Objective(Protocol):
    """What a kind of budget wants from the search."""

    notes: list[str]

    def needs_gentler(self, tried: Sequence[Candidate]) -> bool:
        """Whether to try a measured decision's next option, after those that have been tried."""

    def proposals(self, candidates: list[Candidate]) -> Iterator[Proposal]:
        """Yield what to evaluate next. Each candidate is appended before the next is asked for."""

    def ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return the candidates that may become the result, the best first."""


@dataclass(frozen=True)
class SearchResult:
    measured: list[Candidate]
    ranked: list[Candidate]
    notes: list[str]


def search(allocator: Allocator, evaluator: Evaluator, budget: Budget) -> SearchResult:
    kind = WithinDrop if budget.wants_fastest else WithinCosts
    objective: Objective = kind(allocator, evaluator, budget)
    candidates, notes = [evaluator.evaluate(allocator.uncut({}))], list[str]()
    for decision in allocator.measured_decisions:
        candidates += useful_options(decision, allocator, evaluator, objective.needs_gentler, notes)
    for proposal in objective.proposals(candidates):
        candidates.append(evaluator.evaluate(proposal))
    return SearchResult(
        candidates, objective.ranked(candidates), allocator.notes + objective.notes + notes
    )


def useful_options(
    decision: Decision,
    allocator: Allocator,
    evaluator: Evaluator,
    needs_gentler: Callable[[Sequence[Candidate]], bool],
    notes: list[str],
) -> Iterator[Candidate]:
    """Measure the decision's options on the uncut model, for as long as they save anything."""
    tried: list[Candidate] = []
    for option in decision.options[:-1].tolist():
        try:
            candidate = evaluator.evaluate(allocator.uncut({decision.key: option}))
        except QuantizationError as error:
            notes.append(str(error))
            return
        if not evaluator.saves_anything(candidate):
            notes += [f"In {candidate.describe()}, so that was not used."] * (not tried)
            return
        tried.append(candidate)
        yield candidate
        if not (evaluator.pace.allows(Step.QUANTIZED, Step.ADAPTED) and needs_gentler(tried)):
            return
