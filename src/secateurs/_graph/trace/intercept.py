"""Running a model so that each of its operators passes through our hands, whole."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from secateurs._data.isolation import seeded
from secateurs._graph.rules.operators import IDENTITIES, rule_for
from secateurs._graph.trace.nodes import operator_name

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class Interceptor(TorchDispatchMode):
    """Hands operators to `handle`. One that has no rule is first taken apart, if it can be."""

    def handle(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Guarding the mode against torch.compile imports all of it, which takes seconds.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _comes_apart(op):
            return self.handle(op, args, kwargs)
        with self, _without_fused_kernels(operator_name(op) in _RECURRENT):
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            # Without autograd, operators such as `linear` arrive before torch takes them apart.
            with seeded(0), warnings.catch_warnings(action="ignore"), torch.inference_mode(), self:
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)


@cache
def is_identity(op: OpOverload) -> bool:
    """Whether torch may skip the operator or not, depending on sizes and memory layout."""
    return operator_name(op) in IDENTITIES and not op._schema.is_mutable


@cache
def _comes_apart(op: OpOverload) -> bool:
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return (
        rule_for(op) is None
        and torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite)
    )


@contextmanager
def _without_fused_kernels(needed: bool) -> Iterator[None]:
    """A recurrent layer then comes apart into linear layers and gates, which have rules."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(mkldnn and not needed)
    torch._C._set_cudnn_enabled(cudnn and not needed)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)
