"""Running a model so that we see each of its operators before torch decomposes it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from secateurs._data.isolation import seeded
from secateurs._graph.rules.operators import IDENTITIES, rule_for
from secateurs._graph.trace.nodes import operator_name

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_GROUPED_PRODUCTS = {"_grouped_mm", "transformers::grouped_mm_fallback"}


class Interceptor(TorchDispatchMode):
    """Passes operators to `handle`. One that has no rule is first decomposed, if possible."""

    def handle(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def note_grouped_input(self, tensor: Tensor) -> None:
        """Called with the input of each grouped matrix product, before it is decomposed."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Guarding the mode against torch.compile imports all of it, which takes seconds.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator_name(op) in _GROUPED_PRODUCTS and _is_by_rows(*args, **kwargs):
            self.note_grouped_input(args[0])
            with self:
                return _product_by_group(*args[:3], **kwargs)
        if not _is_decomposed(op):
            return self.handle(op, args, kwargs)
        with self, _without_fused_kernels(operator_name(op) in _RECURRENT):
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            # Without autograd, operators such as `linear` arrive before torch decomposes them.
            with seeded(0), warnings.catch_warnings(action="ignore"), torch.inference_mode(), self:
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)


def _is_by_rows(x: Tensor, weights: Tensor, offs: Any = None, *options: Any, **named: Any) -> bool:
    """Whether a grouped product only gives each run of the input's rows its own matrix."""
    is_plain = all(each is None for each in (*options, *named.values()))
    return is_plain and (x.ndim, weights.ndim) == (2, 3) and int(offs[-1]) == len(x)


def _product_by_group(x: Tensor, weights: Tensor, offs: Tensor, **_: Any) -> Tensor:
    """Compute a grouped product as one product for each group, which makes each a layer."""
    sizes = [end - start for start, end in pairwise([0, *map(int, offs.unbind())])]
    return torch.cat([rows @ weights[n] for n, rows in enumerate(x.split(sizes))])


@cache
def is_identity(op: OpOverload) -> bool:
    """Whether torch may skip the operator or not, depending on sizes and memory layout."""
    return operator_name(op) in IDENTITIES and not op._schema.is_mutable


@cache
def _is_decomposed(op: OpOverload) -> bool:
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return (
        rule_for(op) is None
        and torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite)
    )


@contextmanager
def _without_fused_kernels(needed: bool) -> Iterator[None]:
    """Make a recurrent layer decompose into linear layers and gates, which have rules."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(mkldnn and not needed)
    torch._C._set_cudnn_enabled(cudnn and not needed)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)
