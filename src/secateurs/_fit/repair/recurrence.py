"""The fit of layers that read their own earlier outputs, as in a recurrent network.

The cut model's states drift from the original's, and a fit to them no longer holds once it has
changed them: it can even make the recurrence chaotic. So such a layer is fitted to the original's
own states instead (teacher forcing).
"""

import torch
from torch import Tensor

from secateurs._fit.moments import Gram
from secateurs._fit.precision import exact_products
from secateurs._fit.repair.ridge import fit_to_gram
from secateurs._graph.trace.nodes import Trace
from secateurs._graph.trace.sites import Site

_RIDGE = 1e-3


def is_recurrent(trace: Trace, sites: list[Site]) -> bool:
    reached = {sites[0].output}
    for node in trace.nodes[sites[0].node.index : sites[-1].node.index]:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return any(site.input in reached for site in sites[1:])


@exact_products()
def forced_change(matrix: Tensor, kept: Tensor, inputs: Gram, with_offset: bool) -> Tensor | None:
    """Return the change by which the kept columns replace the others, or None if there is none.

    `matrix` is the original's weight, and `kept` a mask over it.
    """
    outputs, columns = kept[0].any(1).to(matrix.device), kept[0].any(0).to(matrix.device)
    if len(matrix) > 1 or columns.all() or not columns.any() or inputs.rows() is not None:
        return None
    with_constant = torch.cat([columns, columns.new_ones(1)])
    gram = inputs.total()[:, with_constant]
    cross = gram[:, :, ~with_constant] @ matrix[:, outputs][:, :, ~columns].float().mT
    return fit_to_gram(gram[:, :, with_constant], cross, with_offset, _RIDGE).change
