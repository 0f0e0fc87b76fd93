"""Describing every kind of matrix product in one form, and every convolution in another."""

from dataclasses import dataclass

from secateurs._graph.trace.nodes import Node, Value

Letters = tuple[str, ...]

_MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot"}
_WITH_BIAS = {"addmm", "baddbmm"}
CONTRACTIONS = ("linear", "bilinear", "einsum", *_MATRIX_PRODUCTS, *_WITH_BIAS)
CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))


@dataclass(frozen=True)
class Contraction:
    """A sum of products, with a letter for each axis as in `einsum`."""

    operands: list[tuple[Value, Letters]]
    output: Letters
    bias: Value | None = None


def as_contraction(node: Node) -> Contraction:
    if node.name == "einsum":
        return _einsum(node.args[0], node.args[1])
    if node.name == "linear":
        x, weight = node.args[:2]
        leading, out = _leading(x.ndim - 1), ("o",) * (weight.ndim - 1)
        operands = [(x, (*leading, "i")), (weight, (*out, "i"))]
        return Contraction(operands, (*leading, *out), node.named["bias"])
    if node.name == "bilinear":
        first, second, weight = node.args[:3]
        leading = _leading(first.ndim - 1)
        operands = [(first, (*leading, "i")), (second, (*leading, "j")), (weight, ("o", "i", "j"))]
        return Contraction(operands, (*leading, "o"), node.named["bias"])
    bias = node.args[0] if node.name in _WITH_BIAS else None
    left, right = node.inputs[-2:]
    rows, columns = ("r",) * (left.ndim > 1), ("c",) * (right.ndim > 1)
    operands = [
        (left, (*_leading(left.ndim - 2), *rows, "i")),
        (right, (*_leading(right.ndim - 2), "i", *columns)),
    ]
    return Contraction(operands, (*_leading(max(left.ndim, right.ndim) - 2), *rows, *columns), bias)


def _leading(count: int) -> Letters:
    """Return letters for the axes that broadcast, which are counted from the right."""
    return tuple(str(number) for number in range(count, 0, -1))


def _einsum(equation: str, values: list[Value]) -> Contraction:
    def letters_of(term: str, ndim: int) -> Letters:
        before, dots, after = term.partition("...")
        return (*before, *_leading(ndim - len(before + after) if dots else 0), *after)

    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = [
        (v, letters_of(term, v.ndim)) for v, term in zip(values, left.split(","), strict=True)
    ]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    broadcast = max(sum(letter.isdigit() for letter in letters) for _, letters in operands)
    return Contraction(operands, letters_of(right, len(right.replace("...", "")) + broadcast))


@dataclass(frozen=True)
class Convolution:
    """The settings of a convolution, with one entry for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before the first position
    dilation: tuple[int, ...]
    groups: int
    transposed: bool

    @property
    def channel_axis(self) -> int:
        return -len(self.kernel) - 1

    @property
    def is_pointwise(self) -> bool:
        return not self.transposed and {*self.kernel, *self.stride} == {1} and not any(self.padding)


def as_convolution(node: Node) -> Convolution:
    kernel = node.named["weight"].shape[2:]

    def each_axis(name: str) -> tuple[int, ...]:
        numbers = tuple(node.named[name])
        return numbers * (len(kernel) // len(numbers))

    dilation = each_axis("dilation")
    if isinstance(mode := node.named["padding"], str):
        reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        padding = tuple(each // 2 if mode == "same" else 0 for each in reach)
    else:
        padding = each_axis("padding")
    transposed = "transpose" in node.name
    return Convolution(
        kernel, each_axis("stride"), padding, dilation, node.named["groups"], transposed
    )
