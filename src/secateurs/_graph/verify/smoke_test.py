"""Running a cut model as its user will: unrecorded, with fused kernels, and in training mode."""

from collections.abc import Sequence

from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import quiet, seeded
from secateurs._data.models import throwaway
from secateurs._errors import summarise
from secateurs._graph.surgery.apply import plain
from secateurs._graph.verify.generation import generating
from secateurs._graph.verify.precision import without_tf32


def smoke_test_failure(
    original: nn.Module,
    small: nn.Module,
    call: Call,
    other_calls: Sequence[Call],
    expected: list[Tensor] | None,
) -> str | None:
    """Return why the cut model fails where the original does not, or None."""
    others = [*other_calls, *generating(original, call)]
    runs = [(call, False), (call, True), *((other, False) for other in others)]
    for each, training in runs:
        outcome = _run(small, each, training)
        if isinstance(outcome, Exception):
            if not isinstance(_run(original, each, training), Exception):
                when = "in training mode" if training else f"on the inputs {each.describe()}"
                return f"once they are cut, the model fails {when} ({summarise(outcome)})"
        elif each is call and not training and expected and _differ(outcome, expected):
            observed = _run(plain(original), call, False)
            if not _differ(_run(original, call, False), observed):
                return "once they are cut, torch's fused kernels give other results"
    return None


def _run(model: nn.Module, call: Call, training: bool) -> list[Tensor] | Exception:
    model = throwaway(model)
    model.train(training)
    try:
        with seeded(0), quiet(), without_tf32():
            return call.outputs(model)
    except Exception as error:
        return error


def _differ(first: list[Tensor] | Exception, second: list[Tensor] | Exception) -> bool:
    if isinstance(first, Exception) or isinstance(second, Exception):
        return True
    return len(first) != len(second) or not all(map(close, first, second))
