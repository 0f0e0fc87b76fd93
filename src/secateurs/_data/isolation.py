"""Setting the process's global state for our work, and restoring it afterwards."""

import gc
import io
import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch

from secateurs._data.devices import is_out_of_memory
from secateurs._data.heap import trim_heap
from secateurs._data.scratch import explaining_full_disk
from secateurs._errors import SecateursError, option

_WORTH_COLLECTING_BYTES = 32e6
_is_inside = ContextVar("inside a public call", default=False)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators inside the block. This does not initialise CUDA."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run a public call with seeded generators, without gradients and without autocast.

    The caller's state is restored afterwards, and a full disk or GPU is a `SecateursError`.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(int(seed))
    np.random.seed(seed % 2**32)
    try:
        with (
            explaining_full_disk(),
            _explaining_full_gpu(not _is_inside.get()),
            _older_objects_frozen(),
            seeded(int(seed)),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _explaining_full_gpu(is_outermost: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (is_outermost and is_out_of_memory(error)):
            raise
        raise SecateursError(
            "The GPU has run out of memory. Close other programs that use it, or use "
            f"{option('work_device', 'cpu')}."
        ) from error


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Spare each garbage collection the imported libraries' objects, which take half a second."""
    with ExitStack() as stack:
        # Counting them is slow too, and every training step comes through here.
        if not (_is_inside.get() or gc.get_freeze_count()):
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(_is_inside.reset, _is_inside.set(True))
        yield


@contextmanager
def freeing_copies(model: torch.nn.Module) -> Iterator[None]:
    """Collect garbage before and after the block, if a copy of the model is worth the pause.

    Copies of modules and an exporter's graphs hold reference cycles. Python collects those by the
    number of objects, however large their tensors are.
    """
    is_large = sum(each.nbytes for each in model.parameters()) > _WORTH_COLLECTING_BYTES
    if is_large:
        gc.collect()
        trim_heap()
    yield
    if is_large:
        gc.collect()
        trim_heap()


@contextmanager
def quiet() -> Iterator[None]:
    """Hide logs, warnings and printed text, for trial runs that the user did not ask for."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    sink = io.StringIO()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(sink), redirect_stdout(sink):
            yield
    finally:
        logging.disable(level)


@contextmanager
def silenced() -> Iterator[None]:
    """Discard all output, also that of C++ code, such as the graph that a failed export prints."""
    with ExitStack() as stack:
        sink = stack.enter_context(Path(os.devnull).open("wb"))
        for descriptor in (1, 2):
            with suppress(OSError):  # a process without a console has none
                stack.callback(os.close, saved := os.dup(descriptor))
                stack.callback(os.dup2, saved, descriptor)
                os.dup2(sink.fileno(), descriptor)
        with quiet():
            yield
