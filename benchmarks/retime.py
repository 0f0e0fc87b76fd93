"""Print the speed-up of one file over another, in their steady state, in a process of its own."""

import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

_CALLS, _SECONDS = 20, 2


class OpenVinoSession:
    def __init__(self, file) -> None:
        compiled = openvino().compile_model(file, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
        self._request = compiled.create_infer_request()

    def run(self, _, feed: dict) -> tuple:
        return self._request.infer(feed, share_inputs=True).to_tuple()


def openvino():
    sys.modules.setdefault("openvino_telemetry", None)  # or the import is reported to its makers
    import openvino

    return openvino


def session(file, like=None):
    """Open the file in the runtime that its own name, or that of the file `like`, calls for."""
    if Path(like or file).suffix == ".xml":
        return OpenVinoSession(file)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file, options)


def speedup(original_file, small_file, feed: dict) -> float:
    original, small = session(original_file, small_file), session(small_file)

    def seconds(model) -> float:
        """Return the median call of a plain loop, after calls that do not count."""
        run, end = partial(model.run, None, feed), time.perf_counter() + _SECONDS
        for _ in range(_CALLS):
            if time.perf_counter() < end:  # A slow model settles at once.
                run()
        return float(np.median(timeit.repeat(run, number=1, repeat=_CALLS)))

    ratios, end = [], time.perf_counter() + _SECONDS
    while not ratios or time.perf_counter() < end:
        ratios.append(seconds(original) / seconds(small))
    return float(np.median(ratios))


if __name__ == "__main__":
    print(speedup(sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3]))))
