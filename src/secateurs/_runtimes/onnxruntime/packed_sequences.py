"""Helping the TorchScript exporter with packed sequences.

It turns packing, a recurrent layer and padding into one ONNX node with `sequence_lens`. That
fails if the layer's output is never padded again, and ignores the length to which it is padded.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class PackedSequenceTracing(TorchFunctionMode):
    """Pads every packed output, and trims padded tensors to the length that PyTorch gives them."""

    def __init__(self) -> None:
        super().__init__()
        self.padded: list[Tensor] = []  # must be outputs of the trace, or it drops them
        self._packings: list[tuple[Tensor, Tensor]] = []  # batch sizes, with their lengths

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name == "_pack_padded_sequence":
            self._packings.append((result[1], args[1]))
        elif name == "size" and args[1:] == (0,):
            # The number of steps, which is the default length of the padded tensor.
            return next((n.max() for sizes, n in self._packings if sizes is args[0]), result)
        elif name in _RECURRENT and any(sizes is args[1] for sizes, _ in self._packings):
            self.padded.append(torch._pad_packed_sequence(result[0], args[1], False, 0.0, 0)[0])
        elif name == "_pad_packed_sequence":
            _, _, batch_first, _, steps = args
            return result[0][:, :steps] if batch_first else result[0][:steps], result[1]
        return result
