"""The first stages of `shrink`: reading the data, and building the original on its runtime."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from secateurs._api.memory import batch_size_for, require_memory
from secateurs._calibrate.calibration import Calibration
from secateurs._costs.budget import Budget
from secateurs._data import trees
from secateurs._data.batches import Batch, Reader
from secateurs._data.calls import Call, as_call, checked_outputs
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, throwaway
from secateurs._data.overlap import repeat_notes
from secateurs._data.sampling import MOST_EXAMPLES_READ, draw_sample
from secateurs._data.sources import Source, open_source
from secateurs._data.split import split
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError, option, option_name, worded
from secateurs._evaluate.own_metric import MetricFunction, metric_values
from secateurs._evaluate.task_metrics.choice import TaskScoring
from secateurs._graph.analysis import Analysis
from secateurs._inputs.held_out_groups import halve_by_group
from secateurs._methods.repair import calibration_of
from secateurs._progress import Progress
from secateurs._runtimes.onnxruntime.export import ExportError
from secateurs._runtimes.protocol import Artifact, Runtime
from secateurs._runtimes.registry import open_runtime

HELD_OUT = 0.25  # of data that is split in the form in which it came


@dataclass(frozen=True)
class HeldOut:
    """The examples that neither choose nor repair a cut."""

    batches: Iterable[Batch]  # for the report; they can be read only once unless there is max_drop
    origin: str
    set_aside: Spool[Batch]  # from `data`, which training must not see
    notes: tuple[str, ...] = ()
    for_metric: Any = None  # the report's part of the user's own data, for a metric function
    for_search: Any = None  # the part that steers `max_drop`: batches, or the user's own data
    scoring: TaskScoring | None = None  # the task's own metric


@dataclass(frozen=True)
class UserData:
    """`data` and `eval_data` in the user's own form."""

    calibration: Any
    evaluation: Any
    for_metric: Any = None
    for_search: Any = None
    notes: tuple[str, ...] = ()
    scoring: TaskScoring | None = None
    origin: str = "eval_data"  # of the examples that come as evaluation data


def split_for_metric(
    given: UserData, metric: MetricFunction, read: Reader, budget: Budget, seed: int
) -> UserData:
    """Hold out data for a metric function, and refuse at once what the function cannot read."""
    data, held, for_search = given.calibration, given.evaluation, None
    if held is None:
        held, data = split(data, HELD_OUT, seed)
    held = list(held) if isinstance(held, Iterator) else held
    if budget.wants_fastest:
        for_search, held = split(held, 0.5, seed)
    try:
        with isolated(seed):
            open_source(held, read, "eval_data")
    except SecateursError as unread:
        try:
            metric_values(metric, own_copy(read.model), held, seed)
        except SecateursError as error:
            raise SecateursError(f"{unread}\n{error}") from error
        note = (
            f"The model cannot read {option_name('eval_data')}, so only your metric did. The other "
            "figures are from examples that were set aside from data."
        )
        return UserData(data, None, held, for_search, (note,))
    return UserData(data, held, held, for_search)


def open_sources(given: UserData, read: Reader) -> tuple[Source, Source | None]:
    source = open_source(given.calibration, read, "data")
    if given.evaluation is None:
        return source, None
    return source, open_source(given.evaluation, read, "eval_data")


def sample_examples(
    analysis: Analysis,
    source: Source,
    evaluation: Source | None,
    given: UserData,
    max_examples: int,
    seed: int,
    trains: bool,
) -> tuple[Calibration, HeldOut]:
    batch_size, notes = batch_size_for(analysis), list(given.notes)
    require_memory(analysis, batch_size)
    sample = draw_sample(source, max_examples, evaluation is None, batch_size, seed)
    if sample.stopped_early:
        notes.append(
            f"data has no length, so reading stopped after {MOST_EXAMPLES_READ:,} examples or more."
        )
    if evaluation is not None:
        batches, origin = evaluation.regrouped(evaluation.stream, batch_size), given.origin
    elif len(sample.held_out):
        batches, origin = sample.held_out, "held_out"
        notes.append(
            f"Without {option_name('eval_data')}, these examples were set aside from data, and "
            "chose nothing."
        )
        notes += repeat_notes(given.calibration, sample.has_repeats, trains)
    else:
        batches, origin = sample.calibration, "calibration"
        notes.append("data was too small to set any aside, so these examples also chose the cut.")
    held_out = HeldOut(
        batches,
        origin,
        sample.held_out,
        tuple(notes),
        given.for_metric,
        given.for_search,
        given.scoring,
    )
    return calibration_of(sample.calibration, source, batch_size), held_out


def split_for_max_drop(held_out: HeldOut, budget: Budget, divisible: bool) -> HeldOut:
    """Keep the batches for several readings, and give every other example to a search for it."""
    if budget.max_drop is None:
        return held_out
    if budget.wants_fastest and held_out.scoring and held_out.scoring.has_groups:
        halves = halve_by_group(held_out.batches, held_out.scoring, divisible)
        scoring = replace(held_out.scoring, on_a_part=True)
        held_out = replace(held_out, for_search=halves[0], batches=halves[1], scoring=scoring)
    search, report = Spool[Batch](), Spool[Batch]()
    is_halved = budget.wants_fastest and held_out.for_search is None
    for number, batch in enumerate(held_out.batches):
        if is_halved and divisible and batch.size > 1:
            search.append(batch.rows(range(0, batch.size, 2)))
            report.append(batch.rows(range(1, batch.size, 2)))
        else:
            (search if is_halved and number % 2 == 0 else report).append(batch)
    if not report:
        raise SecateursError("max_drop needs held-out examples, and there is only one. Pass more.")
    held_out = replace(held_out, batches=report, for_search=search or held_out.for_search)
    note = "Other held-out examples steered the search, and gave the frontier's figures."
    return replace(held_out, notes=(*held_out.notes, note)) if budget.wants_fastest else held_out


def build_original(
    runtime: Runtime,
    analysis: Analysis,
    calibration: Calibration,
    may_fall_back: bool,
    progress: Progress,
) -> tuple[Runtime, Artifact, list[str]]:
    """Build the original. If it does not export and `may_fall_back`, measure in PyTorch."""
    model, target = analysis.model, runtime.target
    smallest, typical, largest = _by_size(calibration)
    if target.inputs is not None:
        call = as_call(target.inputs, model, analysis.call.forward).fresh()
    else:
        call = typical.resized(target.batch_size) if calibration.divisible else typical
    checked_outputs(call, throwaway(model))
    progress.say(f"Preparing the original for {target.runtime}")
    try:
        return runtime, runtime.build(model, call, (smallest, largest)), []
    except ExportError as error:
        if not may_fall_back:
            flag = worded(
                python="target=Target(runtime='torch')", command_line=option("runtime", "torch")
            )
            raise SecateursError(
                f"{error} To measure in PyTorch instead, which cannot quantize, pass {flag}."
            ) from error
        runtime = open_runtime(replace(target, runtime="torch"))
        return (
            runtime,
            runtime.build(model, call),
            [f"{error} Size and latency are those in PyTorch."],
        )


def _by_size(calibration: Calibration) -> list[Call]:
    """Return the batches with the smallest, the median and the largest example."""
    sizes = sorted(
        (sum(tensor.numel() for tensor in trees.tensors(batch.call)) / batch.size, number)
        for number, batch in enumerate(calibration.batches)
        for _ in range(batch.size)
    )
    return [calibration.batches[sizes[place][1]].call for place in (0, len(sizes) // 2, -1)]
