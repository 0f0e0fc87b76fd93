"""Finding out whether all of torchrun's processes make the same call, and joining them if so."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
from torch import distributed, nn

from secateurs._data.fingerprint import fingerprint
from secateurs._extras import how_to_install
from secateurs._process_group import ProcessGroup

_WAIT_SECONDS = 120.0
# The others wait for as long as the first one repairs and times.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
_calls: Counter[str] = Counter()


def process_count() -> int:
    """Return the number of processes that `torchrun` has started, or 1 without it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def join_processes(model: nn.Module, job: Iterable[Any]) -> ProcessGroup:
    """Join the other processes, or warn and work alone if they do not make the same call.

    `job` holds what must be equal in every process.
    """
    if process_count() == 1:
        return ProcessGroup()
    if not find_spec("accelerate"):
        return _work_alone(f"Sharing it needs accelerate. {how_to_install('scale')}")
    if not _all_arrive(fingerprint(job)):
        return _work_alone("The others did not make the same call, with the same model and data.")
    from accelerate import PartialState

    threads = torch.get_num_threads()
    state = PartialState(
        cpu=all(each.is_cpu for each in model.parameters()), timeout=_COLLECTIVE_TIMEOUT
    )
    torch.set_num_threads(threads)
    return ProcessGroup(state.process_index, state.num_processes)


def _work_alone(reason: str) -> ProcessGroup:
    warnings.warn(f"This process does all the work alone. {reason}", stacklevel=4)
    return ProcessGroup()


def _all_arrive(job: str) -> bool:
    """Wait for all processes to arrive with the same job, and return whether they did.

    The last to arrive or the first to time out decides, so that all get the same answer.
    """
    _calls[job] += 1
    key = f"secateurs/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{job}/{_calls[job]}"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        store = distributed.TCPStore(*address, timeout=timedelta(seconds=_WAIT_SECONDS))
    except distributed.DistError:
        return False
    end, arrived = time.monotonic() + _WAIT_SECONDS, store.add(key, 1)
    while arrived < process_count() and time.monotonic() < end:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    verdict = "all" if arrived == process_count() else "some"
    return store.compare_set(f"{key}/verdict", "", verdict) == b"all"
