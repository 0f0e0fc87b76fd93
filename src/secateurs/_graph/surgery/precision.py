"""A module that computes in 16 or 8 bits, and takes and returns the types that it did before."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._errors import SecateursError, summarise
from secateurs._extras import optional

FILE_NAME = "precision.json"
_FORMAT = 1
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float8": torch.bfloat16}
_FLOAT8_STEP = 16  # Its kernels take only multiples of this.


@dataclass(frozen=True)
class Precision:
    name: str
    float_layers: Collection[str] = ()  # the weights that float8 leaves in bfloat16

    @property
    def casts(self) -> bool:
        return self.name in _DTYPES

    def cast(self, model: nn.Module) -> nn.Module:
        """Give the model its 16-bit type, in place, unless it has that already."""
        dtype = _DTYPES.get(self.name)
        before = next((x.dtype for x in model.parameters() if x.is_floating_point()), dtype)
        if dtype and before and before != dtype:
            model.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
            model.register_forward_hook(partial(_cast_outputs, before))
            model.to(dtype)
        return model

    def apply(self, model: nn.Module) -> nn.Module:
        """Also round the linear layers to float8, which no file of weights can hold."""
        self.cast(model)
        if self.name == "float8":
            torchao, layers = optional("torchao.quantization"), self.float8_layers(model)
            scheme = torchao.Float8DynamicActivationFloat8WeightConfig(set_inductor_config=False)
            torchao.quantize_(model, scheme, lambda _, name: name in layers)
        return model

    def float8_layers(self, model: nn.Module) -> set[str]:
        return {
            name
            for name, layer in model.named_modules()
            if type(layer) is nn.Linear and f"{name}.weight" not in self.float_layers
            if not any(each % _FLOAT8_STEP for each in layer.weight.shape)
        }

    def write(self, folder: Path) -> None:
        fields = {"format": _FORMAT, "name": self.name, "float_layers": sorted(self.float_layers)}
        (folder / FILE_NAME).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def read_precision(folder: Path) -> Precision:
    if not (file := folder / FILE_NAME).is_file():
        return Precision("float")
    try:
        fields = json.loads(file.read_bytes())
        if fields["format"] != _FORMAT or fields["name"] not in _DTYPES:
            raise ValueError("its format or its precision is unknown")
        return Precision(fields["name"], frozenset(fields["float_layers"]))
    except (KeyError, TypeError, ValueError) as error:
        raise SecateursError(
            f"'{file}' is damaged, or from a later version of secateurs ({summarise(error)})."
        ) from error


def _cast_inputs(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return (*(_cast(dtype, x) for x in args),), {key: _cast(dtype, x) for key, x in kwargs.items()}


def _cast_outputs(dtype: torch.dtype, _: nn.Module, __: Any, outputs: Any) -> Any:
    return _cast(dtype, outputs)


def _cast(dtype: torch.dtype, tree: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    # torch.compile would split its graph at the walk through a container.
    return cast(tree) if isinstance(tree, Tensor) else trees.mapped(cast, tree)
