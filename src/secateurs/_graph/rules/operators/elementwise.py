"""Operators that treat every element alike, and those that make tensors of one value."""

from secateurs._graph.rules.operators.step import Axes, RuleStep, rule

IDENTITIES = {"alias", "clone", "contiguous", "detach", "lift_fresh", "resolve_conj", "resolve_neg"}
IDENTITIES |= {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"}


# Every operator that torch tags as pointwise gets this rule too.
@rule("add", "sub", "mul", "div", "where", "masked_fill", "copy", "fill", "zero", "floor_divide")
@rule("gelu", "mish", "hardswish", "hardsigmoid", "hardtanh", "relu6", "leaky_relu", "threshold")
@rule("elu", "selu", "celu", "softplus", "softshrink", "hardshrink", "log_sigmoid", "rrelu")
@rule("complex", "polar", "real", "imag", "_conj")
def pointwise(step: RuleStep) -> Axes:
    return step.broadcast(step.output.shape, step.shaped(*step.node.inputs))


@rule(*IDENTITIES, "to", "_to_copy", "type_as", "zeros_like", "ones_like", "full_like")
def same_axes(step: RuleStep) -> Axes:
    return step.axes()


@rule("empty_like", "rand_like", "randn_like", "normal", "uniform", "bernoulli")
def noise(step: RuleStep) -> Axes:
    step.facts.random = True
    return pointwise(step)


@rule("zeros", "ones", "full", "empty", "rand", "randn")
@rule("new_zeros", "new_ones", "new_full", "new_empty")
def filled(step: RuleStep) -> Axes:
    """Let any axis of a new tensor shrink. The check finds out whether the model's code agrees."""
    step.facts.random = True
    return [step.fresh(length, preference=-1) for length in step.output.shape]


@rule("prelu")
def prelu(step: RuleStep) -> Axes:
    axes = step.axes()
    if step["weight"].shape not in ((), (1,)):
        axes[1] = step.join(axes[1], *step.axes(step["weight"]))
    return axes


@rule("glu")
def gated_halves(step: RuleStep) -> Axes:
    axes = step.axes()
    if (labels := axes[step["dim"]]) is not None:
        axes[step["dim"]] = step.join_rows(labels.reshape(2, -1))
    return axes
