"""Finding by trial whether a resized model can give the original's shapes at other input sizes."""

import math
from dataclasses import replace

from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.isolation import quiet, seeded
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.resize import Resize, Size
from secateurs._methods.measured import reduced

_LARGEST_STRIDE = 64


def suits_other_sizes(analysis: Analysis, call: Call, resize: Resize, patch: int) -> bool:
    """Whether the original's outputs keep their shapes, or grow as those that are resized back."""

    def shapes(size: Size) -> tuple[list[Size], list[Size]]:
        """Return the outer module's and the call's, or empty lists if the model refuses."""
        probe = replace(resize, after=size, steps=(1,) * len(size), outputs={})
        model, inner = reduced(analysis, probe), list[Tensor]()
        model.get_submodule(resize.outer).register_forward_hook(
            lambda _, __, output: inner.extend(trees.tensors(output))
        )
        try:
            with quiet(), seeded(0):
                final = call.outputs(model)
        except Exception:
            return [], []
        return [tuple(x.shape) for x in inner], [tuple(x.shape) for x in final]

    def sizes(*extras: int) -> set[Size]:
        """An axis that is not resized may take no other length, so it is also left as it is."""
        axes = [*zip(resize.before, resize.after, strict=True)]
        return {
            tuple(old + extra * (on_all or new != old) for old, new in axes)
            for extra in extras
            for on_all in (True, False)
        }

    own, final = shapes(resize.before)
    far = max(_LARGEST_STRIDE, math.lcm(_LARGEST_STRIDE // 2, patch))
    if not resize.outputs:
        return all(shapes(size)[1] in ([], final) for size in sizes(far))

    def restored(size: Size) -> list[Size]:
        back = {number: resize.output_size(number, size) for number in resize.outputs}
        return [(*x[: -len(size)], *back[n]) if n in back else x for n, x in enumerate(own)]

    # Strides round up or down, which shows next to a multiple of them.
    return all(shapes(size)[0] in ([], restored(size)) for size in sizes(1, -1, far // 2 - 3, far))
