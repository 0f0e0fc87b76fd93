"""The one search: measure the uncut model in each precision, and then each proposed cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from secateurs._costs.budget import Budget
from secateurs._methods.protocol import Decision
from secateurs._runtimes.protocol import QuantizationError
from secateurs._search.allocator import Allocator, Proposal
from secateurs._search.evaluator import Candidate, Evaluator
from secateurs._search.within_costs import WithinCosts
from secateurs._search.within_drop import WithinDrop


class Objective(Protocol):
    """What a kind of budget wants from the search."""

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
        try:
            candidates += _useful_options(decision, allocator, evaluator, objective, notes)
        except QuantizationError as error:
            notes.append(str(error))
    for proposal in objective.proposals(candidates):
        candidates.append(evaluator.evaluate(proposal))
    return SearchResult(candidates, objective.ranked(candidates), allocator.notes + notes)


def _useful_options(
    decision: Decision,
    allocator: Allocator,
    evaluator: Evaluator,
    objective: Objective,
    notes: list[str],
) -> list[Candidate]:
    """Measure the decision's options on the uncut model, for as long as they save anything."""
    tried: list[Candidate] = []
    for option in decision.options[:-1].tolist():
        candidate = evaluator.evaluate(allocator.uncut({decision.key: option}))
        if not evaluator.saves_anything(candidate):
            if not tried:
                notes.append(f"In {candidate.describe()}, so that was not used.")
            break
        tried.append(candidate)
        if not objective.needs_gentler(tried):
            break
    return tried
