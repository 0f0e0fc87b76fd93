"""Trying the ways to quantize on the uncut model, and measuring each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from secateurs._calibrate.divergence import divergence
from secateurs._calibrate.statistics import Statistics
from secateurs._data.spool import Spool
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.forecast import Forecast
from secateurs._pipeline.job import Job
from secateurs._pipeline.methods import Methods
from secateurs._pipeline.sample import range_calls
from secateurs._pipeline.trial_data import Judge
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.onnxruntime.quantize.int8 import products_overflow
from secateurs._runtimes.onnxruntime.quantize.layers import Layer
from secateurs._runtimes.onnxruntime.quantize.quantizer import (
    DYNAMIC,
    PACKED,
    STATIC,
    Quantization,
    QuantizationError,
    Quantizer,
)
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.timing import Timing
from secateurs._store.stages import digest, kept_timings

_CLIPS = (0.0, 0.003, 0.02, 0.08)
_MOST_RETREATS = 3
_DAMAGE_LEFT = 1 / 3  # by each retreat
# Errors that are not worth a retreat: alone, and where a cut is needed anyway.
_HARMLESS, _HARMLESS_BESIDE_A_CUT = 1e-3, 4e-3
_LEAST_MACS = 0.1  # the share that one kind of layer must have to be worth a recipe
LEAST_SPEEDUP = 1.02


@dataclass(frozen=True)
class Precision:
    """The uncut model by one recipe, or without one in float."""

    recipe: Quantization | None
    deployment: Deployment
    timings: list[Timing]  # the original's, then its own
    error: float = 0.0  # by `divergence`, for each example
    in_int8: frozenset[str] = frozenset()  # the keys of the layers
    forecast: Forecast | None = None  # for a profile's machine, whose times `timings` then holds

    def on_target(self, here: list[Timing], choice: Choice | None = None) -> list[Timing]:
        return self.forecast.timings(here, choice) if self.forecast else here


def unquantized(job: Job) -> Precision:
    timings = kept_timings(job.workdir, "original", lambda: [job.original.alone()]) * 2
    return _with_timings(job, Precision(None, job.original, []), timings, gain=1)


def _with_timings(job: Job, precision: Precision, here: list[Timing], gain: float) -> Precision:
    if job.profile:
        forecast = Forecast(job, job.profile, here[1], gain, precision.in_int8)
        precision = replace(precision, forecast=forecast)
    return replace(precision, timings=precision.on_target(here))


def survey_precisions(
    job: Job, statistics: Statistics, judge: Judge | None
) -> tuple[list[Precision], list[str]]:
    """Those that could be of use, with notes on those that are not."""
    job.progress.say("Preparing to quantize")
    calls = range_calls(job, job.original)
    quantizer = Quantizer(job.original, calls, statistics.layers)
    expected = Spool.of(map(_session(job.original).outputs, calls))

    def attempt(recipe: Quantization) -> Precision:
        session = _session(deployment := quantizer(recipe))
        pairs = zip(expected, calls, strict=True)
        error = sum(divergence(outputs, session.outputs(call), call) for outputs, call in pairs)
        keys = frozenset(x.key for x in quantizer.products(recipe) if recipe.kind != PACKED)
        return Precision(recipe, deployment, [], error / sum(call.size for call in calls), keys)

    found, notes = [], []
    for recipe in _first_recipes(job, quantizer):
        try:
            tried = [*_retreats(job, quantizer, recipe, attempt, judge)]
        except QuantizationError as error:
            notes.append(str(error))
            continue
        found += (useful := [each for each in tried if _is_useful(job, each)])
        if not useful:
            notes.append(
                f"In {recipe.kind} the model ran {tried[0].timings[1].speedup:.2f}x as fast, with "
                f"outputs that moved by {tried[0].error ** 0.5:.1%}, so that was not used."
            )
    return found, notes if found or notes else ["The model has no float32 layer to quantize."]


def _session(deployment: Deployment) -> Session:
    assert deployment.exported is not None
    return Session(deployment.exported.file, deployment.target)


def _first_recipes(job: Job, quantizer: Quantizer) -> Iterator[Quantization]:
    size = job.budget.size_mb
    recipe = partial(
        Quantization,
        floats=frozenset(job.analysis.protected),
        weight_bits=7 if job.original.target.portable or products_overflow() else 8,
        most_bytes=size and size * 1e6,
        is_timed=job.budget.is_timed,
    )
    for kind in worthwhile_kinds(job.methods, quantizer):
        is_wanted = kind != PACKED or size or not job.methods.int8
        if is_wanted and (job.profile is None or kind in job.profile.speedups):
            yield recipe(kind)


def worthwhile_kinds(methods: Methods, quantizer: Quantizer) -> Iterator[str]:
    total = sum(layer.macs for layer in quantizer.layers)
    convolved = sum(layer.macs for layer in quantizer.layers if layer.weight.is_convolution)
    if methods.int8 and convolved > _LEAST_MACS * total:
        yield STATIC
    if methods.int8 and (total - convolved > _LEAST_MACS * total or quantizer.recurrent):
        yield DYNAMIC
    if methods.int4 and quantizer.layers:
        yield PACKED


def _retreats(
    job: Job,
    quantizer: Quantizer,
    recipe: Quantization,
    attempt: Callable[[Quantization], Precision],
    judge: Judge | None,
) -> Iterator[Precision]:
    """The recipe with its best ranges, and then with more and more layers left in float."""
    best = attempt(recipe)
    for clip in _CLIPS[1:] if recipe.kind == STATIC else ():
        if (other := attempt(replace(recipe, clip=clip))).error >= best.error:
            break
        best, recipe = other, replace(recipe, clip=clip)
    yield (first := (best := _timed(job, best)))
    for _ in range(_MOST_RETREATS if recipe.kind != PACKED else 0):
        if not _is_useful(job, replace(best, error=0)) or _is_harmless(job, best, judge):
            return
        recipe = replace(recipe, floats=recipe.floats | _worst(quantizer.damages(recipe)))
        if not quantizer.products(recipe):
            return
        if (other := attempt(recipe)).error < 0.9 * best.error:
            yield (best := _timed(job, other, first))


def _is_harmless(job: Job, precision: Precision, judge: Judge | None) -> bool:
    if judge:
        drop = judge(precision.deployment)
        return drop.drop + (drop.standard_error or 0) <= (job.budget.max_drop or 0)
    slack = job.budget.slack(precision.deployment.size, precision.timings[1])
    needs_a_cut = min(slack.values(), default=1) < 1
    return precision.error < (_HARMLESS_BESIDE_A_CUT if needs_a_cut else _HARMLESS)


def _worst(damages: dict[Layer, float]) -> set[str]:
    """Those that do most of the damage, for the least work."""
    keys, left = set(), sum(damages.values())
    enough = left * _DAMAGE_LEFT
    for layer in sorted(damages, key=lambda layer: -damages[layer] / max(layer.macs, 1)):
        if left > enough:
            keys.add(layer.key)
            left -= damages[layer]
    return keys


def _timed(job: Job, precision: Precision, first: Precision | None = None) -> Precision:
    """`first` is the same recipe before any layer went back to float."""
    recipe = precision.recipe
    assert recipe is not None
    name, deployment = digest(recipe.kind, sorted(recipe.floats)), precision.deployment
    timings = kept_timings(job.workdir, name, lambda: deployment.against(job.original))
    gain = 1.0
    if first and first.forecast:
        gain = first.forecast.gain ** (len(precision.in_int8) / max(len(first.in_int8), 1))
    elif job.profile:
        gain = job.profile.speedups[recipe.kind] / timings[1].speedup
    timings = (precision := _with_timings(job, precision, timings, gain)).timings
    job.progress.say(
        f"Measured {recipe.kind} with {len(recipe.floats)} layers in float: "
        f"{deployment.size / 1e6:.3g} MB, {timings[1].speedup:.2f}x as fast, "
        f"outputs moved by {precision.error**0.5:.1%}"
    )
    return precision


def _is_useful(job: Job, precision: Precision) -> bool:
    if not math.isfinite(precision.error):
        return False
    is_smaller = job.budget.size_mb is not None and precision.deployment.size < job.original.size
    return is_smaller or precision.timings[1].speedup > LEAST_SPEEDUP
