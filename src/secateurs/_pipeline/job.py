"""Everything that `shrink` can check, and must prepare, before the long work."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from secateurs._data import trees
from secateurs._data.batches import Batch, Reader, Unpack
from secateurs._data.calls import Call, Forward, as_call, checked_outputs
from secateurs._data.models import throwaway
from secateurs._data.sampling import MOST_EXAMPLES_READ, draw_sample
from secateurs._data.sources import open_source
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError
from secateurs._evaluate.own_metric import MetricFunction
from secateurs._graph.analysis import Analysis, analyse
from secateurs._graph.protection import Protect
from secateurs._pipeline.approach import Approach
from secateurs._pipeline.budget import Budget
from secateurs._pipeline.common import sound_copy
from secateurs._pipeline.crew import Crew
from secateurs._pipeline.memory import require_memory
from secateurs._pipeline.methods import Methods
from secateurs._pipeline.stand_in import require_same_model, shaped_like, standing_in
from secateurs._pipeline.visits import Visits
from secateurs._progress import Progress
from secateurs._runtimes.deployment import Deployment, deploy
from secateurs._runtimes.onnxruntime.export import ExportError
from secateurs._runtimes.profile import Profile
from secateurs._runtimes.target import Target, as_target
from secateurs._store.workdir import Workdir
from secateurs._train.feed import Feed, Pool
from secateurs._train.state import TrainConfig

_ACTIVATION_BYTES = 200e6  # of one batch, all layers together
_LARGEST_BATCH = 32


@dataclass(frozen=True)
class Examples:
    calibration: Spool[Batch]
    count: int  # of calibration examples
    most: int  # that there may be
    evaluation: Iterable[Batch]  # can be read once
    evaluated_on: str
    divisible: bool
    notes: list[str]
    feed: Feed | None  # for training


@dataclass(frozen=True)
class Job:
    analysis: Analysis
    examples: Examples
    original: Deployment
    budget: Budget
    methods: Methods
    metric: str | MetricFunction | None
    progress: Progress
    workdir: Workdir
    approach: Approach
    config: TrainConfig | None  # None without training
    crew: Crew
    profile: Profile | None  # of the machine whose times are wanted, if it is another
    visits: Visits | None  # if data is a function


def read_examples(
    model: nn.Module,
    data: Any,
    eval_data: Any,
    forward: Forward | None,
    unpack: Unpack | None,
    protect: Protect,
    max_examples: int,
    training_batches: int,
    seed: int,
    progress: Progress,
) -> tuple[Analysis, Examples]:
    read = Reader(sound_copy(model), forward, unpack)
    source = open_source(data, read, "data")
    evaluation = None if eval_data is None else open_source(eval_data, read, "eval_data")
    progress.say("Finding the coupled channels")
    analysis = analyse(read.model, source.example.call.fresh(), protect, model)
    batch_size = _batch_size(analysis)
    require_memory(analysis, batch_size)

    progress.say("Sampling the examples")
    pool = Pool(source, training_batches, seed) if training_batches else None
    sample = draw_sample(
        pool.source if pool else source, max_examples, evaluation is None, batch_size, seed
    )
    count = sum(batch.size for batch in sample.calibration)
    notes = []
    if sample.stopped_early:
        notes.append(
            f"data has no length, so reading stopped after {MOST_EXAMPLES_READ:,} examples or more."
        )
    if evaluation is not None:
        batches, origin = evaluation.regrouped(evaluation.stream, batch_size), "eval_data"
    elif len(sample.held_out):
        batches, origin = sample.held_out, "held_out"
        notes.append(
            "Without eval_data, these examples were set aside from data, and chose nothing."
        )
    else:
        batches, origin = sample.calibration, "calibration"
        notes.append("data was too small to set any aside, so these examples also chose the cut.")
    feed = pool.feed(sample.held_out, sample.calibration) if pool else None
    return analysis, Examples(
        sample.calibration, count, max_examples, batches, origin, source.divisible, notes, feed
    )


def resampled(job: Job, visits: Visits) -> Examples:
    """With calibration examples from all the visits."""
    most, batch_size = job.examples.most, _batch_size(job.analysis)
    batches = draw_sample(visits.source(), most, False, batch_size, visits.seed).calibration
    return replace(job.examples, calibration=batches, count=sum(each.size for each in batches))


def _batch_size(analysis: Analysis) -> int:
    made = {
        v: n for n in analysis.trace.nodes if not n.op.is_view and not n.mutates for v in n.outputs
    }
    each = (
        sum(value.bytes for value in made if value in analysis.trace.varying) / analysis.call.size
    )
    return int(min(_LARGEST_BATCH, max(1, _ACTIVATION_BYTES // max(each, 1))))


def deploy_original(
    analysis: Analysis,
    examples: Examples,
    target: Target | None,
    profile: Profile | None,
    budget: Budget,
    methods: Methods,
    progress: Progress,
) -> tuple[Deployment, list[str]]:
    """The original on the target, with any note that the report must make about it."""
    chosen = as_target(target)
    if chosen.inputs is None:
        call = _typical(examples, chosen.batch_size)
    else:
        call = as_call(chosen.inputs, analysis.model, analysis.call.forward).fresh()
    if profile:
        chosen = standing_in(chosen, profile)
        call = shaped_like(call, profile) if chosen.inputs is None else call
    checked_outputs(call, throwaway(analysis.model))
    if profile:
        require_same_model(analysis, call, profile)
    try:
        progress.say(f"Preparing the original for {chosen.runtime}")
        original = deploy(analysis.model, call, chosen)
        if methods.quantizes and original.exported and len(original.exported.files) > 1:
            raise SecateursError("Quantization takes models of up to 1.5 GB. Prune this one first.")
        return original, []
    except ExportError as error:
        if methods.quantizes:
            raise SecateursError(f"{error} Without that file, it cannot be quantized.") from error
        if target is not None or budget.is_measured or budget.is_open:
            raise SecateursError(
                f"{error} To measure in PyTorch instead, pass target=Target(runtime='torch')."
            ) from error
        note = f"{error} Size and latency are those in PyTorch."
        return deploy(analysis.model, call, replace(chosen, runtime="torch")), [note]


def _typical(examples: Examples, batch_size: int) -> Call:
    """From the batch that holds the example of median size."""
    sizes = [
        (sum(tensor.numel() for tensor in trees.tensors(batch.call)) / batch.size, number)
        for number, batch in enumerate(examples.calibration)
        for _ in range(batch.size)
    ]
    call = examples.calibration[sorted(sizes)[len(sizes) // 2][1]].call
    return call.resized(batch_size) if examples.divisible else call
