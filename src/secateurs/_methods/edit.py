"""All that a config changes in a model, and how to apply that."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import nn

from secateurs._data.fingerprint import fingerprint
from secateurs._data.models import own_copy
from secateurs._graph.analysis import Analysis
from secateurs._graph.branches import Branch
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.configs import has_config, saves_config
from secateurs._graph.surgery.factored import Ranks, swap_in_factors
from secateurs._graph.surgery.plan import Cut, Placeholders, Plan, extended
from secateurs._graph.surgery.reductions import InputReduction
from secateurs._graph.verify.uniform import config_edits
from secateurs._report.figures import Compression
from secateurs._runtimes.protocol import INT4, Quantization
from secateurs._store.plan_file import attached

STALE_CONFIG = (
    "The model's config cannot describe this cut, so from_pretrained will not open what "
    "save_pretrained writes. Use result.save and secateurs.load, or cut with uniform=True."
)


@dataclass(frozen=True, eq=False)
class Edit:
    analysis: Analysis
    kept: np.ndarray  # a mask over the channels' labels
    orders: Sequence[np.ndarray] = ()  # each group's units, the most needed first
    removed: Sequence[Branch] = ()
    placeholders: Placeholders = field(default_factory=dict)  # for the removed branches
    ranks: Ranks = field(default_factory=dict)
    reductions: tuple[InputReduction, ...] = ()  # applied after the repair, in this order
    changes: tuple[str, ...] = ()  # what the reductions do, as sentences for the report
    quantization: Quantization | None = None
    unseen_loss: float = 0.0  # a loss on new examples that the validation ones cannot show

    @staticmethod
    def nothing(analysis: Analysis) -> "Edit":
        return Edit(analysis, np.ones(len(analysis.coupling.group_of_label), bool))

    @property
    def is_pruned(self) -> bool:
        return bool(self.removed) or not self.kept.all()

    @property
    def needs_repair(self) -> bool:
        return self.is_pruned or bool(self.ranks)

    @property
    def is_cut(self) -> bool:
        """Whether the module changes. Quantization changes only the artifact."""
        return self.needs_repair or bool(self.reductions)

    @property
    def methods(self) -> list[str]:
        used = {"prune": self.is_pruned, "lowrank": bool(self.ranks)}
        used |= {reduction.method: True for reduction in self.reductions}
        quantized = self.quantization.methods if self.quantization else []
        return [name for name in used if used[name]] + quantized

    @property
    def key(self) -> str:
        """A digest that is the same in every process, for the cache of stages."""
        parts = self.kept, self.placeholders, self.ranks, self.reductions, self.quantization
        return fingerprint(parts)[:12]

    @property
    def stale_config(self) -> bool:
        """Whether the config that the model's library saves no longer describes the model."""
        return self.is_cut and saves_config(self.analysis.model) and self._config_edits is None

    def compression(self) -> Compression:
        described = Compression(
            tuple(self.methods), self.ranks or None, changes=self.changes or None
        )
        if (used := self.quantization) is None:
            return described
        return replace(
            described,
            quantization=used.precision,
            float_layers=tuple(sorted(used.float_layers)),
            weight_bits=None if used.precision == INT4 else used.weight_bits or None,
        )

    def unrepaired(self, keep_values: bool = True) -> nn.Module:
        """Return the edited model, which shares its uncut tensors with the original.

        Without `keep_values` its factors are random, which is enough to time it.
        """
        small = self.analysis.unrepaired(self.kept, self.placeholders)
        swap_in_factors(small, self.ranks, keep_values)
        apply_cut(small, Cut(reductions=self.reductions))
        return small

    def pruned(self, source: nn.Module | None = None) -> tuple[nn.Module, Plan]:
        """Prune a copy of the original, or of `source`, which has the original's shapes."""
        original, cut = self.analysis.model, self.analysis.cut(self.kept, self.placeholders)
        cut = replace(cut, integers=cut.integers | (self._config_edits or {}))
        by_key = apply_cut(small := own_copy(original if source is None else source), cut)
        return small, extended(attached(original), original, small, cut, by_key)

    def finished(self, small: nn.Module, plan: Plan) -> tuple[nn.Module, Plan]:
        """Factor the layers of what `pruned` returned and apply the reductions, in place."""
        if self.ranks:
            swap_in_factors(small, self.ranks, keep_values=True)
            plan = extended(plan, small, small, Cut(ranks=self.ranks), {})
        for cut in (Cut(reductions=(each,)) for each in self.reductions):
            plan = extended(plan, small, small, cut, apply_cut(small, cut))
        return small, plan

    def applied(self) -> tuple[nn.Module, Plan]:
        """Return an edited model that shares nothing with the original, and its plan."""
        return self.finished(*self.pruned())

    @cached_property
    def _config_edits(self) -> dict[str, int] | None:
        if self.placeholders or self.ranks or not has_config(self.analysis.model):
            return None
        if not all(reduction.fits_config for reduction in self.reductions):
            return None
        return config_edits(self.analysis, self.kept)
