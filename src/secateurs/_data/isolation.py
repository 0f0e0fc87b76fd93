"""The process's global state: set for our work, and given back as it was."""

import io
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators for a while. A GPU that is not in use is left asleep."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Seeded generators and no gradients, whatever the caller had switched on."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(int(seed))
    np.random.seed(seed % 2**32)
    try:
        with (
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
def quiet() -> Iterator[None]:
    """For trial runs, whose logs, warnings and printed graphs say nothing to the user."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    sink = io.StringIO()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(sink), redirect_stdout(sink):
            yield
    finally:
        logging.disable(level)
