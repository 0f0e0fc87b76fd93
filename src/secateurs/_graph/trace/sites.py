"""The places where a recording applies a weight to an activation, each seen as a matrix product.

Whatever the operator, a site has inputs (groups, rows, columns), a weight matrix
(groups, outputs, columns) and outputs (groups, rows, outputs). A row is a token or a position.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from secateurs._graph.trace.contractions import (
    CONTRACTIONS,
    CONVOLUTIONS,
    Convolution,
    as_contraction,
    as_convolution,
)
from secateurs._graph.trace.nodes import Node, Trace, Value

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Dense:
    """The axes of a product's three tensors, each sorted into the three axes of its matrix form."""

    input: tuple[Dims, Dims, Dims]
    weight: tuple[Dims, Dims, Dims]
    output: tuple[Dims, Dims, Dims]


@dataclass(frozen=True, eq=False)
class Site:
    """One use of a layer's weight on an activation."""

    node: Node
    input: Value
    weight: Value
    bias: Value | None
    form: Dense | Convolution

    @property
    def output(self) -> Value:
        return self.node.outputs[0]

    @property
    def output_dims(self) -> Dims:
        """Return the axes of the output that hold the layer's own channels."""
        if isinstance(self.form, Dense):
            return self.form.output[2]
        return (self.output.ndim + self.form.channel_axis,)

    @property
    def rows(self) -> int:
        if isinstance(self.form, Dense):
            return math.prod(self.output.shape[dim] for dim in self.form.output[1])
        return math.prod(self.output.shape) // self.output.shape[self.form.channel_axis]

    @property
    def columns(self) -> int:
        if isinstance(self.form, Dense):
            return math.prod(self.weight.shape[dim] for dim in self.form.weight[2])
        return math.prod(self.weight.shape) // self.output.shape[self.form.channel_axis]

    @property
    def column_dims(self) -> Dims:
        """Return the axes of the weight that hold the channels which it reads."""
        if isinstance(self.form, Dense):
            return self.form.weight[2]
        return (0,) if self.form.transposed else (1,)

    def weight_view(self, weight: Tensor) -> Tensor:
        """Return a view of the weight with its axes in the order of the matrix form."""
        if isinstance(self.form, Dense):
            return weight.permute(*sum(self.form.weight, ()))
        grouped = weight.unflatten(0, (self.form.groups, -1))
        return grouped.movedim(1 if self.form.transposed else 2, -1)

    def weight_matrix(self, weight: Tensor) -> Tensor:
        if isinstance(self.form, Dense):
            return _as_matrices(weight, self.form.weight)
        return self.weight_view(weight).flatten(2)

    def spread_bias(self, bias: Tensor) -> Tensor:
        if isinstance(self.form, Convolution):
            bias = bias.view(-1, *[1] * len(self.form.kernel))
        return bias.expand(self.output.shape)

    def row_energy(self, output: Tensor) -> Tensor:
        """Return each row's sum of squares."""
        if isinstance(self.form, Dense):
            return _as_matrices(output, self.form.output).square().sum((0, 2))
        planes = _as_planes(output, self.form)
        if planes.stride(1) == 1:
            return torch.linalg.vector_norm(planes.mT, dim=2).flatten().square_()
        return planes.square().sum(1).flatten()

    def output_rows(self, output: Tensor, rows: Tensor) -> Tensor:
        if isinstance(self.form, Dense):
            return _as_matrices(output, self.form.output)[:, rows]
        picked = _positions(_as_planes(output, self.form), rows)
        return picked.unflatten(1, (self.form.groups, -1)).transpose(0, 1)

    def input_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        if isinstance(self.form, Dense):
            return _as_matrices(x, self.form.input)[:, rows]
        return _patches(x, rows, self.form, self.output.shape[self.form.channel_axis + 1 :])


def find_layers(trace: Trace) -> dict[str, list[Site]]:
    """Return the sites by layer, in order of first use. A layer called twice has two sites.

    A layer's key is its weight's name, with a suffix after `#` if the weight holds several layers.
    It is the same in every recording of a model, before and after a cut.
    """
    layers: dict[str, list[Site]] = {}
    parts: dict[str, list[object]] = {}
    for node in trace.nodes:
        if (site := _as_site(trace, node)) is None:
            continue
        name, separator = trace.learned[site.weight], "#"
        if (index := stack_index(trace, site.weight)) is not None:
            name, separator = stacked_key(name, index), "."
        roles = site.form.weight if isinstance(site.form, Dense) else site.form.transposed
        part = site.weight.shape, site.weight.place, roles
        if part not in parts.setdefault(name, []):
            parts[name].append(part)
        number = parts[name].index(part)
        layers.setdefault(f"{name}{separator}{number}" if number else name, []).append(site)
    return layers


def stack_index(trace: Trace, weight: Value) -> int | None:
    """Return which matrix of a stack a weight is, as an expert's is, or None if it is in none."""
    while weight in trace.weight_views and (node := trace.makers.get(weight)):
        weight = node.inputs[0]
        if node.name == "select" and weight.ndim == 3 and node.named["dim"] % 3 == 0:
            stack = trace.weights_by_name[trace.weight_views[weight]]
            is_first_axis = stack.ndim == 3 and stack.place[:2] == weight.place[:2]
            return node.named["index"] % weight.shape[0] if is_first_axis else None
    return None


def stacked_key(name: str, index: int) -> str:
    """Return the key of one matrix of a stack. It does not depend on which others are used."""
    return f"{name}#[{index}]"


def owns_weight(trace: Trace, layers: dict[str, list[Site]], key: str) -> bool:
    """Whether the layer's weight can be rewritten without changing anything else."""
    name = trace.weight_views.get(layers[key][0].weight)
    if name is None:
        return False
    sharing = [sites for other, sites in layers.items() if other.partition("#")[0] == name]
    whole = trace.weights_by_name[name]
    apart = sum(math.prod(sites[0].weight.shape) for sites in sharing) <= math.prod(whole.shape)
    return apart and final_users(trace, whole) <= {site.node for each in sharing for site in each}


def final_users(trace: Trace, weight: Value) -> set[Node]:
    """Return the nodes that compute with a weight, directly or through views of it."""
    users: set[Node] = set()
    for node in trace.users.get(weight, ()):
        if node.outputs and node.outputs[0] in trace.weight_views:
            users.update(*(final_users(trace, view) for view in node.outputs))
        else:
            users.add(node)
    return users


def _as_site(trace: Trace, node: Node) -> Site | None:
    if node.name in CONVOLUTIONS:
        x, weight, bias = node.inputs[0], node.named["weight"], node.named["bias"]
        return (
            Site(node, x, weight, bias, as_convolution(node)) if weight in trace.learned else None
        )
    if node.name not in CONTRACTIONS:
        return None
    form = as_contraction(node)
    scaled = node.named.get("alpha", 1) != 1 or node.named.get("beta", 1) != 1
    if scaled or len(form.operands) != 2:
        return None
    (x, x_letters), (weight, weight_letters) = form.operands
    if weight not in trace.learned:
        (weight, weight_letters), (x, x_letters) = form.operands
    if weight not in trace.learned:
        return None

    lengths = dict(zip(x_letters, x.shape, strict=True))
    weight_lengths = dict(zip(weight_letters, weight.shape, strict=True))
    shared = [letter for letter in weight_letters if lengths.get(letter) == weight_lengths[letter]]
    groups = [letter for letter in shared if letter in form.output]
    columns = [letter for letter in shared if letter not in form.output]
    outputs = [c for c in weight_letters if c not in shared and lengths.get(c, 1) == 1]
    rows = [letter for letter in x_letters if letter not in shared and letter not in outputs]

    def axis_sets(letters: tuple[str, ...], *wanted: list[str]) -> tuple[Dims, Dims, Dims]:
        first, second, third = (
            tuple(letters.index(c) for c in axis_set if c in letters) for axis_set in wanted
        )
        broadcast = tuple(d for d in range(len(letters)) if d not in (*first, *second, *third))
        return first, (*broadcast, *second), third

    if not columns or not set(rows + outputs) <= set(form.output):
        return None
    dense = Dense(
        axis_sets(x_letters, groups, rows, columns),
        axis_sets(weight_letters, groups, outputs, columns),
        axis_sets(form.output, groups, rows, outputs),
    )
    return Site(node, x, weight, form.bias, dense)


def _as_matrices(tensor: Tensor, axis_sets: tuple[Dims, Dims, Dims]) -> Tensor:
    shape = [math.prod(tensor.shape[dim] for dim in axis_set) for axis_set in axis_sets]
    return tensor.permute(*sum(axis_sets, ())).reshape(shape)


def _as_planes(tensor: Tensor, form: Convolution) -> Tensor:
    """Reshape to (examples, channels, positions), also for an input without a batch axis."""
    planes = tensor.flatten(form.channel_axis + 1)
    return planes if planes.ndim == 3 else planes[None]


def _positions(planes: Tensor, index: Tensor) -> Tensor:
    """Return the channels at some positions, which are numbered through all the examples."""
    if planes.mT.is_contiguous():
        return planes.mT.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)
    return planes[index // planes.shape[2], :, index % planes.shape[2]]


def _patches(x: Tensor, rows: Tensor, form: Convolution, output_size: Dims) -> Tensor:
    """Return the input patch that the kernel covers at each of the given output positions."""
    if form.is_pointwise:
        return _positions(_as_planes(x, form), rows).unflatten(1, (form.groups, -1)).transpose(0, 1)
    example, position = rows // math.prod(output_size), rows % math.prod(output_size)
    source = torch.zeros_like(rows)[:, None]
    inside = torch.ones_like(source, dtype=torch.bool)
    for dim, length in enumerate(x.shape[form.channel_axis + 1 :]):
        here = position // math.prod(output_size[dim + 1 :]) % output_size[dim]
        taps = torch.arange(form.kernel[dim], device=rows.device) * form.dilation[dim]
        if form.transposed:
            offset = here[:, None] + form.padding[dim] - taps
            index = torch.where(offset % form.stride[dim] == 0, offset // form.stride[dim], -1)
        else:
            index = here[:, None] * form.stride[dim] - form.padding[dim] + taps
        inside = (inside[:, :, None] & ((index >= 0) & (index < length))[:, None]).flatten(1)
        source = (source[:, :, None] * length + index.clamp(0, length - 1)[:, None]).flatten(1)
    planes = _as_planes(x, form)
    patches = _positions(planes, example[:, None] * planes.shape[2] + source)
    patches[~inside] = 0
    return patches.unflatten(2, (form.groups, -1)).permute(2, 0, 1, 3).flatten(2)
