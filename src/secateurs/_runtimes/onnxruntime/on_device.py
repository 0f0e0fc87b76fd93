"""Measure on the machine that will run the model. It needs only onnxruntime and numpy.

python on_device.py profile        writes profile.json, for secateurs.Target(profile=...)
python on_device.py check small/   compares a saved result with the original
"""

import argparse
import json
import platform
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

MANIFEST, EXAMPLES, ORIGINAL, OVERFLOW = "probe.json", "examples.npz", "float.onnx", "overflow.onnx"
VERSION, FLOAT = 1, "float"
EMPTY_LAYERS = 3  # at the end of a file of layers, to measure the profiler's own overhead
_LEAST_MS = 1e-3
_LAYER_RUNS = 12
_INSTANCES, _SECONDS_EACH_INSTANCE = 5, 0.5
_LOOP_CALLS, _LOOP_MS = 20, 100
# The output error may be this many times the reported one, plus this margin.
_ERROR_FACTOR, _ERROR_MARGIN = 2, 0.02


def open_session(
    file: Path | bytes,
    threads: int | None,
    profile_in: Path | None = None,
    providers: Any = None,
    lengths: dict[str, int] | None = None,
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = int(threads or 0)
    # Idle threads would go on spinning, and slow down whichever model is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, length in (lengths or {}).items():
        options.add_free_dimension_override_by_name(name, length)
    if profile_in:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_in / "profile")
    return onnxruntime.InferenceSession(file, options, providers or ["CPUExecutionProvider"])


def layer_times(
    open_in: Callable[[Path], onnxruntime.InferenceSession], repeat: Callable[[Any], object]
) -> list[list[float]]:
    """Time each layer with the profiler, which leaves out a lone layer's layout conversions."""
    with tempfile.TemporaryDirectory(prefix="secateurs-") as folder:
        session = open_in(Path(folder))
        feed = {
            each.name: np.ones(each.shape, np.uint8 if "uint8" in each.type else np.float32)
            for each in session.get_inputs()
        }
        repeat(partial(session.run, None, feed))
        events = json.loads(Path(session.end_profiling()).read_bytes())
    times = defaultdict(list)
    for event in events:
        if event["name"].startswith("layer:"):
            times[int(event["name"].split(":")[1])].append(event["dur"] / 1e3)
    real, empty = np.split(np.array([times[n] for n in range(len(feed))]), [-EMPTY_LAYERS])
    return (np.maximum(real - np.quantile(empty[:, 1:], 0.25), 0) + _LEAST_MS).tolist()


def usual_time(times: list[float]) -> float:
    """Return a low quantile after the warm-up run, since a busy machine only adds time."""
    return float(np.quantile(times[1:], 0.25))


def overflows(probe: Path | bytes) -> bool:
    """Return whether this CPU's int8 kernels saturate on 8-bit weights."""
    (sums,) = open_session(probe, None).run(None, {"x": np.full((8, 64), 255, np.uint8)})
    return bool((sums != 64 * 255 * 127).any())


def runner(session: onnxruntime.InferenceSession, arrays: list[np.ndarray]) -> Callable[[], Any]:
    """Return a function that runs the session. Inputs go by order, as names may differ."""
    names = [each.name for each in session.get_inputs()]
    return partial(session.run, None, dict(zip(names, arrays, strict=True)))


def read_calls(file: Path) -> list[list[np.ndarray]]:
    """Read the saved calls' arguments. The first call is the one to time."""
    calls = defaultdict(list)
    with np.load(file) as arrays:
        for name in arrays.files:
            calls[name.split("_")[0]].append(arrays[name])
    return list(calls.values())


def _timings(files: list[Path], arrays: list[np.ndarray], threads: int | None) -> list[dict]:
    """Time the files in turns, and give each one's latency and its speed-up over the first."""

    def loop(run: Callable[[], Any]) -> list[float]:
        times: list[float] = []
        while len(times) < _LOOP_CALLS and sum(times) < _LOOP_MS:
            start = time.perf_counter()
            run()
            times.append(1e3 * (time.perf_counter() - start))
        return times

    def steady_ms(run: Callable[[], Any]) -> float:
        loop(run)
        return float(np.median(loop(run)))

    rounds: list[list[float]] = []
    for _ in range(_INSTANCES):
        runs = [runner(open_session(file, threads), arrays) for file in files]
        end = time.perf_counter() + _SECONDS_EACH_INSTANCE
        rounds.append([*map(steady_ms, runs)])
        while time.perf_counter() < end:
            rounds.append([*map(steady_ms, runs)])
    times = np.array(rounds).T
    return [
        {"latency_ms": float(np.median(each)), "speedup": float(np.median(times[0] / each))}
        for each in times
    ]


def profile(folder: Path, threads: int | None) -> dict:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    layers = {}
    for file, names in manifest["layers"].items():
        opener = partial(open_session, folder / file, threads)
        found = layer_times(opener, lambda run: [run() for _ in range(_LAYER_RUNS)])
        copies = defaultdict(list)
        for name, times in zip(names, found, strict=True):
            copies[name].append(usual_time(times))
        layers.update({name: float(np.median(times)) for name, times in copies.items()})
    timed, files = (
        read_calls(folder / EXAMPLES)[0],
        [folder / file for file in manifest["models"].values()],
    )
    return {
        "version": manifest["version"],
        "model": manifest["model"],
        "shapes": [list(array.shape) for array in timed],
        "machine": platform.machine(),
        "onnxruntime": onnxruntime.__version__,
        "threads": threads,
        "products_overflow": overflows(folder / OVERFLOW),
        "models": dict(zip(manifest["models"], _timings(files, timed, threads), strict=True)),
        "layers": layers,
    }


def check(folder: Path, result: Path, threads: int | None) -> dict:
    report = json.loads((result / "report.json").read_bytes())
    files, calls = [folder / ORIGINAL, result / "model.onnx"], read_calls(folder / EXAMPLES)
    threads = threads or report.get("target", {}).get("threads")
    error = _output_error([open_session(file, threads) for file in files], calls)
    original, small = _timings(files, calls[0], threads)
    budget, expected = report.get("budget", {}), report.get("output_error", np.inf)
    checks = {
        "outputs": error <= _ERROR_FACTOR * expected + _ERROR_MARGIN,
        "speedup": small["speedup"] >= budget.get("speedup", 0),
        "latency_ms": small["latency_ms"] <= budget.get("latency_ms", np.inf),
    }
    reported = report | report["candidate"]
    measured = small | {"output_error": error if np.isfinite(error) else None}
    return {
        "measured": measured | {"original_latency_ms": original["latency_ms"]},
        "reported": {name: reported.get(name) for name in measured},
        "failed": [name for name, holds in checks.items() if not holds],
    }


def _output_error(sessions: list[onnxruntime.InferenceSession], calls: list[list]) -> float:
    """Return the second session's output error, relative to the norm of the first's outputs."""
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for arrays in calls:
        pairs = zip(*(runner(each, arrays)() for each in sessions), strict=True)
        for number, (old, new) in enumerate(pairs):
            if old.dtype.kind == "f" and old.shape == new.shape:
                old, new = (each[np.isfinite(old)].astype(float) for each in (old, new))
                sums[number] += np.square(new - old).sum(), np.square(old).sum()
    return float(np.mean([part / whole for part, whole in sums.values() if whole] or [0]) ** 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["profile", "check"])
    parser.add_argument("result", nargs="?", type=Path, help="for check, a saved result's folder")
    parser.add_argument("--threads", type=int, help="CPU threads for one call")
    given, folder = parser.parse_args(), Path(__file__).parent
    if (given.command == "check") != bool(given.result):
        parser.error("check takes a saved result's folder, and profile takes none")
    if given.threads is not None and given.threads < 1:
        parser.error("--threads must be at least 1")
    try:
        if given.command == "profile":
            (file := folder / "profile.json").write_text(json.dumps(profile(folder, given.threads)))
            print(f"Wrote {file}")
            return
        figures = check(folder, given.result, given.threads)
    except Exception as error:  # the runtime's own errors have no common base
        sys.exit(f"Error: {error}")
    print(json.dumps(figures, indent=2))
    sys.exit(3 if figures["failed"] else 0)


if __name__ == "__main__":
    main()
