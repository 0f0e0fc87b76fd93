"""Norms and reductions. Over an axis that is cut, they take the channels that are kept."""

from collections.abc import Iterable

from secateurs._graph.rules.operators.elementwise import pointwise
from secateurs._graph.rules.operators.step import Axes, RuleStep, rule


def _reduce(step: RuleStep, axes: Axes) -> None:
    step.facts.reduces += [labels for labels in axes if labels is not None]


def _join_channels(step: RuleStep, names: Iterable[str]) -> Axes:
    axes = step.axes()
    axes[1] = step.join(axes[1], *(step.axes(step[name])[0] for name in names if step[name]))
    return axes


@rule("batch_norm", "instance_norm")
def channel_norm(step: RuleStep) -> Axes:
    axes = _join_channels(step, ("weight", "bias", "running_mean", "running_var"))
    if step.node.named.get("training") or step.node.named.get("use_input_stats"):
        _reduce(step, axes[:1] + axes[2:])
    return axes


@rule("layer_norm", "rms_norm")
def layer_norm(step: RuleStep) -> Axes:
    axes = pointwise(step)
    _reduce(step, axes[-len(step["normalized_shape"]) :])
    return axes


@rule("group_norm")
def group_norm(step: RuleStep) -> Axes:
    axes = _join_channels(step, ("weight", "bias"))
    if axes[1] is not None and step["num_groups"] < len(axes[1]):
        step.join_rows(axes[1].reshape(step["num_groups"], -1))
    _reduce(step, axes[1:])
    return axes


def _reduced_dims(step: RuleStep) -> list[int]:
    dims = step.node.named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(step.input.ndim)
    return [dim % step.input.ndim for dim in dims] if step.input.ndim else []


def _remaining(step: RuleStep, dims: list[int]) -> Axes:
    axes = [None if dim in dims else labels for dim, labels in enumerate(step.axes())]
    if step.output.ndim == step.input.ndim:
        return axes
    return [labels for dim, labels in enumerate(axes) if dim not in dims]


@rule("sum")
def total(step: RuleStep) -> Axes:
    dims = _reduced_dims(step)
    step.facts.sums += [(step.input, dim) for dim in dims]
    return _remaining(step, dims)


@rule("mean", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "logsumexp")
@rule("amax", "amin", "max", "min", "median", "prod", "any", "all")
def statistic(step: RuleStep) -> Axes:
    if "other" in step.node.named:
        return pointwise(step)
    indices = [value for value in step.node.outputs[1:] if not value.dtype.is_floating_point]
    if any(step.trace.users.get(value) or value in step.trace.outputs for value in indices):
        return position(step)
    dims = _reduced_dims(step)
    _reduce(step, [step.axes()[dim] for dim in dims])
    return _remaining(step, dims)


@rule("argmax", "argmin")
def position(step: RuleStep) -> Axes:
    dims = _reduced_dims(step)
    step.pinned(step.axes(), dims)
    return _remaining(step, dims)


@rule("softmax", "log_softmax", "_softmax", "_log_softmax")
def softmax(step: RuleStep) -> Axes:
    return step.pinned(step.axes(), [step["dim"]], reason="`{op}` makes them compete")


@rule("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "argsort", "topk")
@rule("flip", "roll", "_fft_r2c", "_fft_c2r", "_fft_c2c")
def along_axes(step: RuleStep) -> Axes:
    dims = step.node.named.get("dim", step.node.named.get("dims"))
    return step.pinned(
        step.axes(), [dims] if isinstance(dims, int) else dims or range(step.input.ndim)
    )
