"""The conditions on input sizes under which a captured graph is valid.

`torch.export` records a condition wherever Python code branches on a size. The ONNX file drops
them all, so it must be checked at lengths that break them.
"""

from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from secateurs._runtimes.onnxruntime.axes import Axis, InputDim

_LONGEST = 2**20  # conditions beyond this are about integer overflow
_USUAL_LENGTHS = {*range(2, 18), *(2**power + extra for power in range(5, 14) for extra in (0, 1))}


@dataclass(frozen=True)
class SizeAssumptions:
    conditions: frozenset[Any] = frozenset()  # SymPy expressions
    symbols: dict[InputDim, Any] = field(default_factory=dict)
    example: dict[Any, Any] = field(default_factory=dict)  # each symbol's length when captured
    frozen: frozenset[InputDim] = frozenset()  # those that must keep that length

    def breaking_lengths(self, axis: Axis) -> set[int]:
        """Return, for each condition that this axis can break alone, the least length that does."""
        varied = {self.symbols[dim] for dim in axis if dim in self.symbols}
        others = {symbol: n for symbol, n in self.example.items() if symbol not in varied}
        found = set()
        for condition in {each.xreplace(others) for each in self.conditions}:
            if not condition.free_symbols or not condition.free_symbols <= varied:
                continue
            named = {int(n) + step for n in condition.atoms(sympy.Integer) for step in (-1, 0, 1)}
            for n in sorted(n for n in _USUAL_LENGTHS | named if 1 < n < _LONGEST):
                if not _holds(condition, dict.fromkeys(varied, sympy.Integer(n))):
                    found.add(n)
                    break
        return found


def size_assumptions(program: ExportedProgram) -> SizeAssumptions:
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    sizes: dict[InputDim, Any] = {
        (number, dim): size.node
        for number, tensor in enumerate(inputs)
        for dim, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    if not sizes:
        return SizeAssumptions()
    shape_env = next(iter(sizes.values())).shape_env
    asserts = [each for group in shape_env.deferred_runtime_asserts.values() for each in group]
    conditions = {each.expr for each in (*shape_env.guards, *asserts)}
    for symbol, bounds in program.range_constraints.items():
        conditions |= {symbol >= bounds.lower, symbol <= min(bounds.upper, _LONGEST)}
    pinned = {symbol for symbol, each in program.range_constraints.items() if each.is_singleton()}
    symbolic = {dim: size for dim, size in sizes.items() if size.expr.is_Symbol}
    return SizeAssumptions(
        frozenset(map(sympy.sympify, conditions)),
        {dim: size.expr for dim, size in symbolic.items()},
        {size.expr: sympy.Integer(size.hint) for size in symbolic.values()},
        frozenset(
            dim for dim, size in sizes.items() if size.expr.is_Integer or size.expr in pinned
        ),
    )


def _holds(condition: Any, lengths: dict[Any, Any]) -> bool:
    try:
        return bool(condition.xreplace(lengths))
    except (ZeroDivisionError, AssertionError):  # torch's Mod asserts that its operands are valid
        return False
