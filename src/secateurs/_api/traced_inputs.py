"""Analysing a traced model, and dividing its data into calibration and held-out examples."""

from dataclasses import replace
from typing import Any

from torch import nn

from secateurs._api.analysed import checked_copy
from secateurs._api.extensions import Extensions
from secateurs._api.job import Options
from secateurs._api.memory import batch_size_for, input_values_for, require_memory
from secateurs._api.work_device import move_for_work
from secateurs._audit.findings.subgroups import (
    Subgroups,
    examples_for_groups,
    read_subgroups,
    require_one_each,
)
from secateurs._audit.held_out import HeldOut
from secateurs._data.batches import Batch, Reader
from secateurs._data.isolation import freeing_copies
from secateurs._data.overlap import repeat_notes
from secateurs._data.sampling import MOST_EXAMPLES_READ, draw_sample
from secateurs._data.sources import is_shuffled, open_source
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError, option_name
from secateurs._fit.calibration import Calibration
from secateurs._fit.repair.refit import VALIDATE_EVERY
from secateurs._graph.analysis import Analysis, analyse
from secateurs._graph.experts import with_experts
from secateurs._graph.onnx.graph import OnnxGraph
from secateurs._graph.verify.uniform import linked_groups, with_size_fields
from secateurs._inputs.examples.batches import data_notes
from secateurs._inputs.for_task import hold_out_for_task, prepare_for_task
from secateurs._inputs.held_out_groups import halve_by_group
from secateurs._inputs.user_data import UserData, split_for_metric
from secateurs._methods.baseline import examples_for_8_bits
from secateurs._methods.repair import MOST_VALIDATION_EXAMPLES, calibration_of
from secateurs._runtimes.registry import open_file
from secateurs._runtimes.target import require_no_prompt
from secateurs._search.budget import Budget
from secateurs._store.plan_file import attached

# Without a budget, the losses of a few precisions are compared with one limit, and not with each
# other's, so a rougher measure makes the same choice.
_VALIDATED_WITHOUT_BUDGET = 48


def read_inputs(
    model: nn.Module, data: Any, options: Options, extensions: Extensions, prunes: bool
) -> tuple[Analysis, Calibration, HeldOut]:
    given, budget, progress = UserData(data, options.eval_data), options.budget, options.progress
    metric, most, seed = options.metric, options.max_examples, options.seed
    require_no_prompt(options.target)
    read = Reader(checked_copy(model), options.forward, options.unpack)
    given = extensions.first_rollout(given)
    given, read = prepare_for_task(given, read, metric, options.queries, options.tokenizer)
    if callable(metric):
        given = split_for_metric(given, metric, read, budget, seed)
    given = extensions.keep_for_rollouts(given, read)
    source, evaluation = open_source(given.calibration, read, "data"), None
    if given.evaluation is not None:
        evaluation = open_source(given.evaluation, read, "eval_data")
    given, source, evaluation = hold_out_for_task(given, source, evaluation, read, most, seed)

    if isinstance(model, OnnxGraph) and attached(model) is None and options.forward is None:
        model.require_faithful(source.example.call, open_file(model.file))
    if options.show_examples and given.scoring:
        given.scoring.require_examples_to_show()
    subgroups = _subgroups(options, given, (evaluation or source).count)

    functions = callable(metric), *extensions.functions, options.target and options.target.function
    device = move_for_work(
        [read.model], source.example.call, options.work_device, functions, progress
    )
    source, evaluation = source.on(device), evaluation and evaluation.on(device)

    progress.say("Finding the coupled channels" if prunes else "Recording the model")
    with freeing_copies(read.model):
        analysis = analyse(read.model, source.example.call.fresh(), options.protect, model, prunes)
    # Criteria and gates rank no experts.
    if prunes and not (options.training.criterion or options.training.has_gates):
        analysis = with_experts(analysis)
    analysis, _ = linked_groups(with_size_fields(analysis, options.uniform))
    peak = require_memory(analysis, batch_size := batch_size_for(analysis))
    progress.tell(f"Estimated memory: about {peak / 1e9:.1f} GB at the peak.")

    progress.say("Sampling the examples")
    source = replace(extensions.keep_for_training(source), most_values=input_values_for(analysis))
    evaluation = evaluation and replace(evaluation, most_values=source.most_values)
    wanted = examples_for_groups(subgroups)
    validated, needed = MOST_VALIDATION_EXAMPLES, most
    if budget.is_empty:
        validated = _VALIDATED_WITHOUT_BUDGET
        needed = max(VALIDATE_EVERY * validated, examples_for_8_bits(analysis))
    sample = draw_sample(source, most, evaluation is None, batch_size, seed, wanted, needed)
    notes = [*dict.fromkeys((*data_notes(data), *data_notes(options.eval_data))), *given.notes]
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
        notes += repeat_notes(given.calibration, sample.has_repeats, options.training.steps > 0)
    else:
        batches, origin = sample.calibration, "calibration"
        notes.append("data was too small to set any aside, so these examples also chose the cut.")
    for_function = given.for_metric, given.for_search
    # In these cases they are counted, or read several times.
    is_reread = metric or options.tokenizer is not None or device.type != "cpu"
    if progress.clock.is_limited or not budget.given or is_reread:
        batches = batches if isinstance(batches, Spool) else Spool.of(batches)
    count = (evaluation and evaluation.count) or 0
    count = sum(each.size for each in batches) if isinstance(batches, Spool) else count
    held_out = HeldOut(
        batches,
        origin,
        sample.held_out,
        metric,
        given.scoring,
        (*notes,),
        *for_function,
        count,
        subgroups,
        given.calibration if given.evaluation is None else given.evaluation,
    )
    calibration = calibration_of(sample.calibration, source.divisible, batch_size, validated)
    return analysis, calibration, _split_for_max_drop(held_out, budget, source.divisible)


def _subgroups(options: Options, given: UserData, count: int | None) -> Subgroups:
    if not (subgroups := read_subgroups(options.subgroups)):
        return {}
    if callable(options.metric) or (
        given.scoring and (given.scoring.decides or given.scoring.has_groups)
    ):
        raise SecateursError(
            "Groups are compared by metrics that each example has on its own, such as accuracy. "
            f"Leave out {option_name('subgroups')}, or choose such a metric."
        )
    if is_shuffled(given.calibration if given.evaluation is None else given.evaluation):
        raise SecateursError(
            "A DataLoader that shuffles cannot be matched with subgroups. Pass its .dataset, or a "
            "loader with shuffle=False."
        )
    if count is not None:
        require_one_each(subgroups, count)
    return subgroups


def _split_for_max_drop(held_out: HeldOut, budget: Budget, divisible: bool) -> HeldOut:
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
    count, search_part = sum(each.size for each in report), search or held_out.for_search
    held_out = replace(held_out, batches=report, for_search=search_part, count=count)
    note = "Other held-out examples steered the search, and gave the frontier's figures."
    return replace(held_out, notes=(*held_out.notes, note)) if budget.wants_fastest else held_out
