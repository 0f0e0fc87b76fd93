"""What the search needs from a kind of model. A traced model and a generator each provide it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from secateurs._report.figures import Figures
from secateurs._runtimes.protocol import Artifact
from secateurs._search.allocator import Config, Problem


@dataclass(frozen=True, eq=False)
class Candidate:
    """A finished model: cut, repaired and built for the runtime."""

    config: Config
    artifact: Any  # an `Artifact`, whose module may share tensors with the original
    figures: Figures  # what the report says about its making


class SearchSpace(Protocol):
    """All the ways to shrink one model. A config names one of them."""

    can_repair: bool  # whether any of its methods cuts weights
    wants_repair: bool  # whether the user has asked for those
    is_large: bool  # whether the model is, so that a repair takes several times as long as the rest

    @property
    def notes(self) -> list[str]:
        """What the report must say about the methods."""

    def precisions(self, cost: str) -> Iterator[list[Config]]:
        """Yield the uncut configs of each precision that lowers the cost, the lossiest first."""

    def problem(self, uncut: Artifact, latency_ms: float, repairs: bool) -> Problem:
        """List the cuts, with times predicted from this uncut artifact and its latency.

        Without `repairs`, the methods that cut weights are left out, and so need no statistics.
        """

    def accepts(self, config: Config) -> bool:
        """Check that the model's code can follow a cut. If not, later problems lack that cut."""

    def counts(self, config: Config) -> dict[str, int]:
        """Count the MACs and the parameters."""

    def draft(self, config: Config) -> Artifact:
        """Build an artifact that has the right time and size, whatever its weights are."""

    def finish(self, config: Config) -> Candidate: ...

    def refine(self, candidate: Candidate) -> Candidate:
        """Improve the weights by training, or in spare minutes. No shape changes."""

    def spread(self) -> float:
        """Return the share of the outputs' size that decides the answers. It is usually 1."""

    def loss(self, candidate: Candidate) -> float:
        """Measure the squared output error, on examples that the report does not use."""

    def class_loss(self, candidate: Candidate) -> float | None:
        """Measure that error at the likely classes. Return None unless there are many classes."""
