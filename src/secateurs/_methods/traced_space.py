"""The search space of a traced model: its methods' decisions, and the making of their edits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import nn

from secateurs._audit.costs.timed import count_macs
from secateurs._data.models import count_parameters
from secateurs._fit.calibration import is_large
from secateurs._fit.output_loss import is_wide, weighted_by_class
from secateurs._graph.surgery.resize import Resize
from secateurs._methods.baseline import Baseline
from secateurs._methods.costs import counts
from secateurs._methods.costs.latency import LatencyModel, measure_latency
from secateurs._methods.costs.nominal_latency import nominal_latency
from secateurs._methods.costs.terms import CostTerms
from secateurs._methods.edit import STALE_CONFIG, Edit
from secateurs._methods.faster_cuts import preferring_fast_cuts
from secateurs._methods.protocol import Decision, EditRejected, Method
from secateurs._methods.registry import applicable
from secateurs._methods.repair import Repaired
from secateurs._methods.resolution.trials import as_input_resize
from secateurs._report.figures import Figures, merged
from secateurs._runtimes.protocol import Artifact, ModuleArtifact, QuantizationError
from secateurs._search.allocator import Config, Problem, Variable
from secateurs._search.budget import MACS, PARAMS, SIZE, TIME, Budget
from secateurs._search.solver import LossCurve
from secateurs._search.space import Candidate

_USUAL_ERROR = 2.0  # a measured loss over the one that the statistics predict


@dataclass(frozen=True)
class Stages:
    """What gives a cut model its weights. Training and the published methods plug in here."""

    repair: Callable[[Edit], Repaired]
    refine: Callable[[Repaired], Repaired] = lambda repaired: repaired  # It changes no shape.
    wants_repair: bool = False  # whether the user has asked for weights to be cut
    has_own_widths: bool = False  # whether a schedule chooses them


class TracedSpace:
    """Holds every method's decisions, and narrows them whenever a method rejects an edit."""

    def __init__(
        self,
        methods: Sequence[Method],
        baseline: Baseline,
        budget: Budget,
        stages: Stages,
    ) -> None:
        self.methods, self.baseline, self.budget = methods, baseline, budget
        self.stages, self.analysis = stages, baseline.analysis
        self.can_repair = any(each.repairs for each in methods)
        self.wants_repair, self.is_large = stages.wants_repair, is_large(baseline.analysis)
        self._routes = bool(self.analysis.trace.decisions)  # so that its time depends on values
        self._say = baseline.progress.say
        self._decisions: dict[Method, list[Decision]] = {}
        self._locked: set[str] = set()
        self._notes: list[str] = []
        self._edits: dict[frozenset, Edit] = {}
        self._repaired: dict[frozenset, Repaired] = {}
        # The float drafts of edits without a repair, which are already the finished files.
        self._exports: dict[str, ModuleArtifact] = {}
        self.latency = cache(self._measure_latency)

    @property
    def notes(self) -> list[str]:
        return [*self._notes, *(note for each in self.methods for note in each.notes)]

    def precisions(self, cost: str) -> Iterator[list[Config]]:
        for method in (each for each in self.methods if not each.cuts):
            if method.saves & {cost, *self.budget.limited} or SIZE not in self.budget.costs:
                for decision in self.decisions_of(method):
                    yield [{decision.key: option} for option in decision.options[:-1].tolist()]

    def problem(self, uncut: Artifact, latency_ms: float, repairs: bool) -> Problem:
        methods = [each for each in self.methods if each.cuts and (repairs or not each.repairs)]
        assert isinstance(uncut, ModuleArtifact)
        has_exact_savings = self.budget.is_empty and uncut.skips_unread_tokens
        if has_exact_savings or not any([*map(self.decisions_of, methods)]):
            return Problem()
        latency = self.latency(uncut, latency_ms) if self.budget.is_timed else None
        problem = self._problem(methods, latency)
        # MACs stand in for time, unless something is measured.
        stands_in = self.budget.macs and self.budget.counted.keys() == self.budget.costs
        if stands_in and uncut.target.device == "cpu" and not self.stages.has_own_widths:
            nominal = self._problem(methods, nominal_latency(self.baseline.runtime, self.analysis))
            return preferring_fast_cuts(problem, nominal, self.budget.counted)
        return problem

    def accepts(self, config: Config) -> bool:
        try:
            self.analysis = self.edit(config).analysis
        except EditRejected as rejection:
            self._locked.update(rejection.keys)
            if rejection.analysis:
                applicable([type(each) for each in self.methods], rejection.analysis)
                self.analysis = rejection.analysis
                self._decisions = {x: own for x, own in self._decisions.items() if not x.cuts}
            return False
        if self.edit(config).is_cut and (reason := self.baseline.artifact.why_not_cut):
            self._locked.update(config)
            self._notes = [reason]
            return False
        return True

    def edit(self, config: Config) -> Edit:
        if (key := frozenset(config.items())) not in self._edits:
            edit = Edit.nothing(self.analysis)
            for method in self.methods:
                decisions = self._decisions.get(method, [])
                if any(each.is_changed(config) for each in decisions):
                    edit = method.edit(edit, decisions, config)
            self._edits[key] = edit
        return self._edits[key]

    def repaired(self, config: Config) -> Repaired | None:
        """Return the module of a finished cut."""
        return self._repaired.get(frozenset(config.items()))

    def counts(self, config: Config) -> dict[str, int]:
        """A repair can change the count, by sending tokens to other experts."""
        model = x.model if (x := self.repaired(config)) else self.edit(config).unrepaired()
        return {MACS: count_macs(model, self.analysis.call), PARAMS: count_parameters(model)}

    def draft(self, config: Config) -> Artifact:
        return self._draft(config).only_to_time()

    def _draft(self, config: Config) -> ModuleArtifact:
        edit, original = self.edit(config), self.baseline.artifact
        if edited := self._by_editing(edit, model := edit.unrepaired(self._routes)):
            return edited
        artifact = None if SIZE in self.budget.costs else original.quick_draft(model)
        if artifact is None:
            artifact = original.with_model(model)
            if not edit.needs_repair:
                self._exports[edit.key] = artifact
        if not (wanted := edit.quantization):
            return artifact
        # The finished file uses up whatever room is left, so a draft is made as small as can be.
        smallest = replace(wanted, most_bytes=wanted.most_bytes and 0, is_draft=True)
        try:
            return self.baseline.runtime.quantizer(artifact, [artifact.call], {})(smallest)
        except QuantizationError:
            return artifact

    def finish(self, config: Config) -> Candidate:
        if (edit := self.edit(config)).is_cut:
            return self._built(config, self.stages.repair(edit), self._exports.pop(edit.key, None))
        artifact = self.baseline.artifact
        if edit.quantization:
            self._say(f"Quantizing to {edit.quantization.precision}")
            artifact = self.baseline.quantizer(edit.quantization)
        return Candidate(config, artifact, Figures(compression=edit.compression()))

    def refine(self, candidate: Candidate) -> Candidate:
        if (repaired := self.repaired(candidate.config)) is None:
            return candidate
        refined = self.stages.refine(repaired)
        return (
            candidate if refined is repaired else self._built(candidate.config, refined, None, True)
        )

    def spread(self) -> float:
        return self.baseline.spread()

    def loss(self, candidate: Candidate) -> float:
        predictor = candidate.artifact.predictor(self.baseline.calibration.divisible)
        return self.baseline.loss(predictor) + self.edit(candidate.config).unseen_loss

    def class_loss(self, candidate: Candidate) -> float | None:
        baseline = self.baseline
        if not any(map(is_wide, baseline.original_outputs(baseline.artifact.call))):
            return None
        predictor = candidate.artifact.predictor(baseline.calibration.divisible)
        return baseline.loss(predictor, adjust=weighted_by_class)

    def decisions_of(self, method: Method) -> list[Decision]:
        """List them on first use, since ranking units is slow and only a cut needs it."""
        if method not in self._decisions:
            self._say(f"Predicting the losses of {method.subject}")
            self._decisions[method] = method.decisions(self.analysis)
        return self._decisions[method]

    def replace_method(self, old: Method, new: Method) -> None:
        self.methods = [new if each is old else each for each in self.methods]
        self._edits.clear()

    def _built(
        self,
        config: Config,
        repaired: Repaired,
        exported: ModuleArtifact | None,
        is_refined: bool = False,
    ) -> Candidate:
        """Leave the model in float, with a note, if it cannot be quantized."""
        self._repaired[frozenset(config.items())] = repaired
        edit, notes = repaired.edit, [STALE_CONFIG] * repaired.edit.stale_config
        self._say("Building the cut model")
        edited = None if is_refined else self._by_editing(edit, repaired.model)
        artifact = edited or exported or self.baseline.artifact.with_model(repaired.model)
        artifact = replace(artifact, model=repaired.model)
        if edit.quantization and not edited:
            self._say(f"Quantizing to {edit.quantization.precision}")
            try:
                quantizer = self.baseline.quantizer_for(
                    artifact, not (edit.needs_repair or is_refined)
                )
                artifact = quantizer(edit.quantization)
            except QuantizationError as error:
                edit, notes = replace(edit, quantization=None), [*notes, str(error)]
        figures = Figures(compression=edit.compression(), notes=(*notes,))
        return Candidate(config, artifact, merged(repaired.figures, figures))

    def _by_editing(self, edit: Edit, model: nn.Module) -> ModuleArtifact | None:
        """A resize changes no weight, so the uncut file of its precision may need only an edit."""
        wanted, baseline, only = edit.quantization, self.baseline, edit.reductions[:1]
        if edit.needs_repair or len(edit.reductions) != 1 or not isinstance(only[0], Resize):
            return None
        if not (resize := as_input_resize(edit.analysis.model, only[0], baseline.artifact.call)):
            return None
        uncut = baseline.quantizer(wanted) if wanted else baseline.artifact
        return uncut.with_resize(model, resize)

    def _problem(self, methods: list[Method], latency: LatencyModel | None) -> Problem:
        owned = [(x, x.for_target(each, latency)) for x in methods for each in self.decisions_of(x)]
        effects = [each.effect for _, each in owned if each.effect]
        terms = CostTerms(self.analysis, effects)
        costs = {MACS: counts.macs(terms), PARAMS: counts.parameters(terms)}
        costs[SIZE] = counts.weight_bytes(terms)
        if latency:
            charged = {n: x.charged for n, (_, x) in enumerate(owned) if x.charged is not None}
            costs[TIME] = latency.cost(terms).with_charges(charged)
        variables = []
        for (method, decision), effect in zip(owned, effects, strict=True):
            scale = (_USUAL_ERROR if method.repairs else 1) / self.baseline.calibration.count
            inner = tuple(n for n, other in enumerate(effects) if effect.encloses(other))
            curve = LossCurve(decision.options, scale * decision.losses, inner)
            curve = curve.fixed_at(-1) if decision.key in self._locked else curve
            variables.append(Variable(decision.key, method.name, curve, decision.step))
        reductions = frozenset(each.name for each in methods if not each.repairs)
        return Problem(variables, costs, terms.whole, reductions)

    def _measure_latency(self, uncut: ModuleArtifact, latency_ms: float) -> LatencyModel:
        self._say("Timing the layers")
        return measure_latency(self.baseline.runtime, uncut, latency_ms)
