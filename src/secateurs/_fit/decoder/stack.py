"""Running a decoder one block at a time, with only that block in float32 on the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._data.decoders import (
    Passage,
    blocks_of,
    has_encoder,
    in_float32,
    is_linear,
    is_transposed,
    matrix_of,
    to_float32,
    token_table,
    weight_keys,
)
from secateurs._data.devices import has_bfloat16, on_device
from secateurs._data.models import count_parameters, throwaway
from secateurs._fit.decoder.experts import unstack
from secateurs._fit.precision import is_large_generator
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Cut

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Context:
    """All that the blocks get for one passage, beside the hidden states."""

    inputs: dict[str, Any]  # of the whole model
    arguments: list[Arguments]  # of each block
    extra_outputs: int | None  # of a block that returns a tuple

    def run(self, number: int, block: nn.Module, hidden: Tensor) -> Tensor:
        args, kwargs = self.arguments[number]
        output = block(hidden, *args, **kwargs)
        return output if isinstance(output, Tensor) else output[0]


@dataclass(frozen=True)
class BlockShape:
    """How a block's linear layers are connected. Each is named by its path in the block."""

    inputs: dict[str, str]  # for each layer in the order of running, the first with the same input
    once: frozenset[str]  # those that read the encoder, and so do not run for a new token
    last: str | None  # the layer whose output is only added to the block's output, if there is one
    producers: tuple[str, ...]  # of the inputs of that layer, if those can be removed one by one


class Stack:
    def __init__(
        self, model: Any, example: Passage, device: torch.device, unstacks: bool = False
    ) -> None:
        model = throwaway(model).eval().requires_grad_(False)
        self.model: Any = model
        self.device = device
        self._is_large = is_large_generator(count_parameters(model))
        self.paths, self.blocks = map(list, zip(*blocks_of(self.model).items(), strict=True))
        experts = unstack(model) if unstacks else set()
        self.keys = weight_keys(model)
        self.experts = [key for layer, key in self.keys.items() if layer in experts]
        self.head: Any = cast(Any, model).get_output_embeddings()
        self.table, self._example = token_table(self.model), example
        inside = {id(x) for block in self.blocks for x in (*block.parameters(), *block.buffers())}
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data = tensor.data if id(tensor) in inside else to_float32(tensor.data, device)

    def loaded(self, block: nn.Module) -> AbstractContextManager[None]:
        return in_float32(block, self.device)

    @contextmanager
    def quickly(self, module: nn.Module) -> Iterator[None]:
        """Let a large model's linear layers multiply in bfloat16, where that is twice as fast.

        All else stays in float32. The layers' weights must not change meanwhile.
        """
        gains = self._is_large and has_bfloat16(self.device)
        with ExitStack() as stack:
            for layer in linear_layers(module).values() if gains else ():
                layer.forward = partial(_in_bfloat16, matrix_of(layer).bfloat16(), layer.bias)
                stack.callback(delattr, layer, "forward")
            yield

    def key(self, number: int, name: str) -> str:
        return self.keys[self.blocks[number].get_submodule(name)]

    def enter(self, passage: Passage) -> tuple[Tensor, Context]:
        """Return the first block's input. That block runs only if it hands more to the others."""
        inputs, seen, outputs = self._inputs(passage), list[Arguments](), list[Any]()
        is_skipped = passage is not self._example and not self.tuple_length

        def record(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            seen.append((args, kwargs))
            if not outputs and is_skipped:
                outputs.append(args[0])
            elif not outputs:
                with self.loaded(self.blocks[0]):
                    outputs.append(forward(*args, **kwargs))
            if len(seen) == len(self.blocks):
                raise _Enough
            return outputs[0]

        with self._wrapped(record), suppress(_Enough):
            self.model(**inputs)
        extra = None if isinstance(outputs[0], Tensor) else len(outputs[0]) - 1
        return seen[0][0][0], Context(inputs, [(args[1:], kwargs) for args, kwargs in seen], extra)

    def after_blocks(self, hidden: Tensor, context: Context) -> Tensor:
        """Run what follows the last block."""
        output = (
            hidden if context.extra_outputs is None else (hidden, *[None] * context.extra_outputs)
        )
        with self._wrapped(lambda *_, **__: output):
            return self.model(**context.inputs).logits[0]

    def logits(self, ids: Sequence[int], source: Mapping[str, Tensor]) -> Tensor:
        """Run the whole model in float32."""

        def run(forward: Any, *args: Any, **kwargs: Any) -> Any:
            with self.loaded(forward.__self__):
                return forward(*args, **kwargs)

        with self._wrapped(run):
            return self.model(**self._inputs(Passage(torch.tensor(ids), 0, source))).logits[0].cpu()

    @cached_property
    def entered(self) -> tuple[Tensor, Context]:
        """A few tokens on which to try a block."""
        return self.enter(self._example)

    @cached_property
    def tuple_length(self) -> int:
        """Of a block's output, or 0 if that is a tensor."""
        extra = self.entered[1].extra_outputs
        return 0 if extra is None else extra + 1

    @cached_property
    def shapes(self) -> list[BlockShape]:
        hidden, context = self.entered
        shapes = []
        for number, block in enumerate(self.blocks):
            with self.loaded(block):
                shapes.append(
                    _shape_of(block, partial(context.run, number, hidden=hidden), context)
                )
        return shapes

    def _inputs(self, passage: Passage) -> dict[str, Any]:
        passage = on_device(passage, self.device)
        if not has_encoder(self.model):
            return {"input_ids": passage.ids[None], "use_cache": False}
        encoded = (self.model.get_encoder()(**passage.source)[0],)
        return {
            "decoder_input_ids": passage.ids[None],
            "encoder_outputs": encoded,
            "use_cache": False,
        }

    @contextmanager
    def _wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.blocks:
                block.forward = partial(wrapper, block.forward)
                stack.callback(delattr, block, "forward")
            yield


class _Enough(Exception):
    """Ends a forward pass early."""


def _in_bfloat16(matrix: Tensor, bias: Any, inputs: Tensor) -> Tensor:
    outputs = F.linear(inputs.bfloat16(), matrix).to(inputs.dtype)
    return outputs if bias is None else outputs + bias


def linear_layers(block: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in block.named_modules() if is_linear(module)}


@contextmanager
def watching(
    layers: dict[str, nn.Module], hook: Callable[[str, Tensor, Tensor], Any]
) -> Iterator[None]:
    """Call `hook` with each layer's name, input and output. What it returns replaces the output."""

    def forward_hook(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Any:
        return hook(name, inputs[0], output)

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.callback(layer.register_forward_hook(partial(forward_hook, name)).remove)
        yield


def narrowing(block: nn.Module, shape: BlockShape, units: Sequence[int], path: str = "") -> Cut:
    """Return the cut that keeps these inputs of the last layer of the block at `path`."""
    assert shape.last is not None
    cut = Cut()
    for name in (*shape.producers, shape.last):
        layer, prefix = block.get_submodule(name), f"{path}.{name}".lstrip(".")
        cut.kept[f"{prefix}.weight"] = {int(is_transposed(layer) != (name == shape.last)): [*units]}
        if name != shape.last and layer.bias is not None:
            cut.kept[f"{prefix}.bias"] = {0: [*units]}
        if name != shape.last and is_transposed(layer):
            cut.integers[f"{prefix}.nf"] = len(units)
    return cut


def _shape_of(block: nn.Module, run: Callable[[nn.Module], Tensor], context: Context) -> BlockShape:
    layers, seen = linear_layers(block), dict[str, Tensor]()
    with watching(layers, lambda name, x, _: seen.update({name: x})):
        expected = run(block)
    inputs = {name: next(first for first in seen if seen[first] is x) for name, x in seen.items()}
    encoded = context.inputs.get("encoder_outputs", [None])[0]
    shape = BlockShape(inputs, frozenset(name for name in seen if seen[name] is encoded), None, ())
    if not seen:
        return shape
    *others, last = seen
    tolerance = 1e-3 * float(expected.abs().max())
    shift = torch.linspace(-1, 1, len(matrix_of(layers[last]))).to(expected) * expected.abs().max()
    with watching({last: layers[last]}, lambda _, x, output: output + shift):
        if len(shift) != expected.shape[-1] or not torch.allclose(
            run(block), expected + shift, atol=tolerance
        ):
            return shape
    width = seen[last].shape[-1]
    producers = tuple(x for x in others if inputs[x] == inputs[others[-1]])
    shape = replace(shape, last=last)
    if not producers or any(len(matrix_of(layers[x])) != width for x in producers):
        return shape
    # Removing units must equal zeroing them, whatever lies between the layers.
    dropped = seen[last][..., 1::2] @ matrix_of(layers[last])[:, 1::2].T
    narrow, with_producers = throwaway(block), replace(shape, producers=producers)
    apply_cut(narrow, narrowing(block, with_producers, range(0, width, 2)))
    with suppress(RuntimeError):
        if torch.allclose(run(narrow), expected - dropped, atol=tolerance):
            return with_producers
    return shape
