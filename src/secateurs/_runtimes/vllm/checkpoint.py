"""Writing a Hugging Face decoder with its linear layers packed, as compressed-tensors has them."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from secateurs._data.decoders import has_encoder, weight_keys
from secateurs._data.isolation import silenced
from secateurs._data.models import count_parameters
from secateurs._errors import SecateursError
from secateurs._fit.decoder.experts import MATRICES, as_stored, stacked_experts
from secateurs._fit.weight_types import Rounded, WeightType
from secateurs._runtimes.generation import Weights
from secateurs._runtimes.vllm.types import STORED_AS

# Not model.safetensors, which in a result's folder means the float weights.
INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00001.safetensors"
CONFIG = "config.json"
_EXPERTS = r"re:.*experts\.\d+\."  # By this pattern transformers finds their one scheme.


class CheckpointWriter:
    holds_uneven_widths = False

    def __init__(self, model: Any) -> None:
        held = [x for x in model.modules() if isinstance(x, nn.Linear | nn.Embedding)]
        plain = nn.ModuleList([*held, *stacked_experts(model).values()])
        if has_encoder(model) or count_parameters(plain) < count_parameters(model) / 2:
            raise SecateursError(
                "compressed-tensors is written for decoders whose weights are in nn.Linear layers "
                "or in experts that are stored one by one, so not for GPT-2, gpt-oss or an "
                "encoder. Shrink a GGUF file of this model, or use ONNX Runtime with new_tokens."
            )
        self._dtype = torch.float16 if model.dtype == torch.float16 else torch.bfloat16

    def write(self, model: Any, tokenizer: Any, weights: Weights, folder: Path) -> None:
        state, schemes = self._state(model, weights)
        with silenced():
            model.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
        with safe_open((folder / "model.safetensors").rename(folder / SHARD), "pt") as opened:
            index = {"metadata": {}, "weight_map": dict.fromkeys(opened.keys(), SHARD)}
        (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")
        settings: dict[str, Any] = {"dtype": str(self._dtype).removeprefix("torch.")}
        if schemes:
            named = {name for each in schemes for name in each["targets"]}
            formats = {each["format"] for each in schemes}
            settings["quantization_config"] = {
                "quant_method": "compressed-tensors",
                "format": formats.pop(),  # One method's types all have the same.
                "quantization_status": "compressed",
                "ignore": [name for name in _matrices(model) if name not in named],
                "config_groups": {f"group_{n}": each for n, each in enumerate(schemes)},
            }
        update_config(folder, settings)

    def _state(self, model: Any, weights: Weights) -> tuple[dict[str, Tensor], list[dict]]:
        """Return the tensors to save, and the schemes that describe them."""
        state, keys = model.state_dict(keep_vars=True), weight_keys(model)
        packed, groups, experts = dict[str, Tensor](), defaultdict(list), {}
        for name, layer in model.named_modules():
            if layer in keys and (rounded := weights(keys[layer])):
                groups[rounded.type.name].append((name, rounded.type))
                del state[f"{name}.weight"]
                packed |= {f"{name}.weight{k}": x for k, x in self._parts(rounded).items()}
        for key in (f"{path}.{name}" for path in stacked_experts(model) for name in MATRICES):
            if own := [
                *filter(None, (weights(f"{key}.{n}.weight") for n in range(len(state[key]))))
            ]:
                experts, stack = _scheme(own[0].type, [_EXPERTS]), state.pop(key)
                packed |= self._expert_parts(model, key, stack, own)
        # Tied weights stay one tensor, so that transformers stores them once.
        narrow = {x: x.data.to(self._dtype) for x in state.values() if x.is_floating_point()}
        schemes = [_scheme(each[0][1], [name for name, _ in each]) for each in groups.values()]
        state = {key: narrow.get(x, x) for key, x in state.items()}
        return state | packed, [*schemes, *[experts] * bool(experts)]

    def _expert_parts(
        self, model: Any, key: str, stack: Tensor, matrices: list[Rounded]
    ) -> dict[str, Tensor]:
        """The numbers of the rows go through the conversion, to show where each is stored."""
        count, rows = stack.shape[:2]
        numbers, found = torch.arange(count * rows).view(count, rows, 1), dict[str, Tensor]()
        for name, own in as_stored(model, key, numbers).items():
            own = own.flatten()  # Some versions of transformers squeeze the last axis.
            part = matrices[int(own[0]) // rows].rows(own % rows)
            found |= {name + suffix: x for suffix, x in self._parts(part).items()}
        return found

    def _parts(self, matrix: Rounded) -> dict[str, Tensor]:
        """Return the tensors by their suffixes. A word's first code lies in its lowest bits."""
        codes, scale = matrix.codes, matrix.scales.step.to(self._dtype).contiguous()
        if dtype := STORED_AS.get(matrix.type.name):
            return {"": torch.tensor(matrix.type.levels)[codes.int()].to(dtype), "_scale": scale}
        stored = codes[:, ::2] | codes[:, 1::2] << 4 if matrix.type.bits < 8 else codes
        words = stored.contiguous().view(torch.int32)
        return {"_packed": words, "_scale": scale, "_shape": torch.tensor(codes.shape)}


def update_config(folder: Path, settings: dict[str, Any]) -> None:
    config = json.loads((folder / CONFIG).read_bytes()) | settings
    for outdated in ("transformers_weights", "torch_dtype"):
        config.pop(outdated, None)
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _matrices(model: nn.Module) -> list[str]:
    """List the modules that a server may take for linear layers, which routers are too."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(weight := getattr(module, "weight", None), Tensor)
        if weight.ndim == 2 and not isinstance(module, nn.Embedding)
    ]


def _scheme(kind: WeightType, layers: list[str]) -> dict[str, Any]:
    number = "float" if kind.with_activations == "float8" else "int"
    common = {"num_bits": int(kind.bits), "type": number, "symmetric": True}
    if not kind.with_activations:
        weights = common | {"strategy": "group", "group_size": kind.block}
        return {"targets": layers, "format": "pack-quantized", "weights": weights}
    return {
        "targets": layers,
        "format": f"{number}-quantized",
        "weights": common | {"strategy": "channel"},
        "input_activations": common | {"strategy": "token", "dynamic": True},
    }
