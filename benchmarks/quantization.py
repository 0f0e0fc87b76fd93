"""Budgets in size and in accuracy, beside other quantizers."""

import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from statistics import median

import onnx
import torch
from onnxruntime import quantization as ort

from benchmarks import budgets, judge
from benchmarks.retime import openvino
from benchmarks.rows import QUANTIZATION
from benchmarks.tasks import EXAMPLES, Task, case, has_data, load_task, sst2_batches
from secateurs._runtimes.onnxruntime.quantize.int8 import products_overflow

_PEER_EXAMPLES = 64


class _Feeds(ort.CalibrationDataReader):
    def __init__(self, task: Task) -> None:
        self._feeds = iter(_feeds(task))

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def _feeds(task: Task) -> list[dict]:
    every = max(1, len(task.calibration) // _PEER_EXAMPLES)
    firsts = [{name: x[:1] for name, x in batch.items()} for batch in task.calibration[::every]]
    return [*map(judge.feed_of, firsts)]


def _has_convolutions(source: Path) -> bool:
    return sum(node.op_type == "Conv" for node in onnx.load(source).graph.node) > 1


def _defaults(source: Path, file: Path, task: Task) -> None:
    if _has_convolutions(source):
        ort.quantize_static(source, file, _Feeds(task))
    else:
        ort.quantize_dynamic(source, file)


def _configured(source: Path, file: Path, task: Task) -> None:
    options = {"per_channel": True, "reduce_range": products_overflow()}
    if _has_convolutions(source):
        ort.quant_pre_process(source, file, skip_symbolic_shape=True)
        options |= {"activation_type": ort.QuantType.QUInt8}
        options |= {"extra_options": {"CalibMovingAverage": True}}
        ort.quantize_static(file, file, _Feeds(task), **options)
    else:
        ort.quantize_dynamic(source, file, ["MatMul", "Gather"], **options)


def _nncf(source: Path, file: Path, task: Task) -> None:
    os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
    library = openvino()
    import nncf

    if task.is_text:  # it finds the tied table only once that is folded
        ort.quant_pre_process(source, source := file, skip_symbolic_shape=True)
    is_native = task.runtime == "openvino"
    model, feeds = (library.Core().read_model if is_native else onnx.load)(source), _feeds(task)
    if task.is_text:
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_ASYM)
    else:
        kind = None if _has_convolutions(source) else nncf.ModelType.TRANSFORMER
        options = {"preset": nncf.QuantizationPreset.MIXED, "subset_size": len(feeds)}
        model = nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, **options)
    (library.save_model if is_native else onnx.save)(model, file)


_PEERS = {
    "ONNX Runtime, defaults": _defaults,
    "ONNX Runtime, configured": _configured,
    "NNCF": _nncf,
}


def stock_for(task: Task) -> str:
    return "NNCF" if task.runtime == "openvino" else "ONNX Runtime, configured"


def names() -> list[str]:
    return list(QUANTIZATION) if has_data("quantization") else []


def run(name: str) -> dict:
    return measure(*QUANTIZATION[name], processes=3)


def measure(task_name: str, options: dict | str, processes: int) -> dict:
    """Measure `shrink` with these options, or the peer of this name."""
    task_name, task = load_task(task_name)
    if isinstance(options, str):
        return by_peer(task_name, task, options)
    if "max_drop" in options:
        task, options = _with_labels(task, options)
    if "vocabulary" in options["methods"]:
        options = options | {"tokenizer": task.tokenizer}
    figures = budgets.shrink_and_measure(task_name, task, options, processes)
    return figures | {"pass_seconds": budgets.pass_seconds(task)}


def _with_labels(task: Task, options: dict) -> tuple[Task, dict]:
    """Hold out labelled examples for the search and its report: most photographs, or more texts."""
    if "input_ids" in task.timed:
        calibrated = {
            tuple(x[x > 0].tolist()) for each in task.calibration for x in each["input_ids"]
        }
        held_out = []
        for batch, labels in sst2_batches("train", 3 * EXAMPLES):
            is_new = [tuple(x[x > 0].tolist()) not in calibrated for x in batch["input_ids"]]
            held_out += [({key: x[is_new] for key, x in batch.items()}, labels[is_new])]
        return task, options | {"eval_data": [each for each in held_out if len(each[1])]}
    images = torch.cat([next(iter(batch.values())) for batch in task.calibration])
    labels, held = case("imagenet").images("calibration")[1], torch.arange(len(images)) // 8 % 8 > 0
    options = options | {"eval_data": (images[held], labels[held])}
    return replace(task, calibration=task.calibration[::8]), options


def by_peer(task_name: str, task: Task, peer: str) -> dict:
    original_file, before = judge.original(task_name, task)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        source = judge.flexible_export(task_name, task)
        file = Path(scratch, "model.xml" if task.runtime == "openvino" else "model.onnx")
        try:
            _PEERS[peer](source, file, task)
        except ImportError:
            raise  # a missing package is no failure of the tool, and must not replace its row
        except Exception as error:
            return judge.failure("cannot quantize this model", error)
        try:
            result = judge.file_quality(file, task)
        except Exception as error:
            return judge.failure("its file fails in ONNX Runtime", error)
        return {
            "original": before,
            "result": result,
            "speedup": median(judge.speedups(original_file, file, task, 3)),
            "size_mb": sum(each.stat().st_size for each in Path(scratch).iterdir()) / 1e6,
        }
