"""Keeping a model's outputs in memory."""

from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call, Predictor
from secateurs._data.fingerprint import fingerprint
from secateurs._data.spool import MEMORY_BYTES


def remembering(predict: Predictor) -> Predictor:
    """Keep a model's outputs while there is room, since they are needed several times."""
    known: dict[str, list[Tensor]] = {}
    room = MEMORY_BYTES

    def outputs(call: Call) -> list[Tensor]:
        nonlocal room
        if (key := fingerprint([*trees.tensors(call), call.outline()])) in known:
            return known[key]
        found = predict(call)
        if (room := room - sum(each.nbytes for each in found)) >= 0:
            known[key] = found
        return found

    return outputs
