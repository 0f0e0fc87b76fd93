"""Scaling a layer's columns before they are rounded, and undoing that in the module before it.

Neighbouring weights share a step, though their inputs differ much in size. A column that is scaled
up gets a finer grid at its neighbours' cost, as in AWQ (Lin et al., 2024) and SmoothQuant (Xiao et
al., 2023). The block's outputs stay the same.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from secateurs._data.decoders import is_linear, is_transposed
from secateurs._data.models import throwaway
from secateurs._fit.decoder.stack import BlockShape, Stack, watching
from secateurs._fit.precision import exact_products

_TOLERANCE = 1e-4


class Link(NamedTuple):
    """A norm or a linear layer whose outputs reach only some layers' inputs, and in proportion."""

    source: str
    readers: Sequence[str]
    places: Tensor  # for each of the readers' columns, the source's output that it takes
    scales: Tensor  # by which those outputs are divided

    def column_scales(self) -> Tensor:
        return self.scales[self.places]


class Weighed(NamedTuple):
    """A matrix, and how much the errors in its rows and columns count."""

    matrix: Tensor
    rows: Tensor  # each one's share
    factor: Tensor  # the Cholesky factor of its inputs' Gram matrix


def rescale(block: nn.Module, link: Link) -> None:
    """Weights are replaced and not overwritten, since they are shared with the original."""
    source = block.get_submodule(link.source)
    for each in source.parameters():
        is_by_row = each.ndim == 2 and not is_transposed(source)
        each.data = each.data / (link.scales[:, None] if is_by_row else link.scales).to(each)
    for name in link.readers:
        layer: Any = block.get_submodule(name)
        scales = link.column_scales().to(layer.weight)
        layer.weight.data = layer.weight.data * (
            scales[:, None] if is_transposed(layer) else scales
        )


@exact_products()
def find_links(stack: Stack, number: int) -> list[Link]:
    """Try each module of a loaded block, so that no architecture needs code of its own."""
    block, shape, (hidden, context) = stack.blocks[number], stack.shapes[number], stack.entered
    skipped = {name for name in shape.inputs if stack.key(number, name) in stack.experts}

    def watched(changed: nn.Module) -> tuple[Tensor, dict[str, Tensor]]:
        layers = {x: changed.get_submodule(x) for x in shape.inputs.values() if x not in skipped}
        seen = dict[str, Tensor]()
        with watching(layers, lambda name, x, _: seen.update({name: x.flatten(0, -2)})):
            return context.run(number, changed, hidden) - hidden, seen

    (expected, before), links = watched(block), dict[str, Link]()
    for source, count in _sources(block, shape, skipped):
        # Each output grows by a factor that names it, and is large enough to meet any clipping.
        factors = torch.arange(count, 2 * count).to(expected)
        link = Link(source, (), torch.arange(count), 1 / factors)
        rescale(changed := throwaway(block), link)
        after = watched(changed)[1]
        first = next((x for x in before if not _is_close(after[x], before[x])), None)
        if first is None or after[first].shape != before[first].shape:
            continue
        ratios = (after[first] * before[first]).sum(0) / before[first].square().sum(0)
        # An input that was zero throughout shows no ratio, and is taken for that of its own place.
        own = torch.arange(len(ratios)).to(ratios) + count
        index = (ratios.where(ratios.isfinite(), own).round() - count).clamp(0, count - 1).long()
        readers = [name for name, leader in shape.inputs.items() if leader == first]
        link = link._replace(readers=readers, places=index.cpu())
        if _is_close(after[first], before[first] * factors[index]):
            rescale(changed := throwaway(block), link)
            if _is_close(watched(changed)[0], expected):
                links[first] = link
    return [*links.values()]


def _sources(
    block: nn.Module, shape: BlockShape, skipped: Collection[str]
) -> Iterator[tuple[str, int]]:
    """Yield the modules that may scale their outputs, each with the number of those."""
    for name, module in block.named_modules():
        weight, shapes = getattr(module, "weight", None), {x.shape for x in module.parameters()}
        if not isinstance(weight, nn.Parameter) or name in skipped or name == shape.last:
            continue
        if is_linear(module) and name in shape.inputs:
            yield name, weight.shape[is_transposed(module)]
        elif weight.ndim == 1 and len(shapes) == 1:
            yield name, len(weight)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    is_alike = found.shape == expected.shape
    return is_alike and bool((found - expected).norm() <= _TOLERANCE * expected.norm())


def balanced(block: nn.Module, link: Link, readers: Sequence[Weighed]) -> Link:
    """Return the link with the scales at which its readers' rounding loses least.

    A reader's loss is about its columns' mean importance times their mean square, both after
    scaling. That is least where a scale's fourth power is the ratio of the two.
    """
    importances = [each.factor.diagonal().square() for each in readers]
    sizes = [each.rows @ each.matrix.square() for each in readers]

    def pooled(own: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor:
        total = torch.stack([x * y.mean() for x, y in zip(own, others, strict=True)]).sum(0).cpu()
        total = torch.zeros(len(link.scales)).index_add_(0, link.places, total)
        total = total / total.median().clamp_min(1e-30)
        return total + 1  # An input that these texts hardly use may matter in others.

    scales = (pooled(importances, sizes) / pooled(sizes, importances)) ** 0.25
    if (weight := block.get_parameter(f"{link.source}.weight").data.cpu()).ndim == 1:
        stored = (weight / scales).bfloat16()  # as a checkpoint may store it
        scales = (weight / stored).where(stored != 0, scales)
    return link._replace(scales=scales)
