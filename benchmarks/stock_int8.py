"""Stock int8: the file of the runtime's own quantizer, well configured."""

import os
import tempfile
import warnings
from pathlib import Path
from statistics import median

import onnx
from onnxruntime import quantization as ort

from benchmarks import judge
from benchmarks.retime import openvino
from benchmarks.tasks import Task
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

    feeds, kind = _feeds(task), None if _has_convolutions(source) else nncf.ModelType.TRANSFORMER
    options = {"preset": nncf.QuantizationPreset.MIXED, "subset_size": len(feeds)}
    model = library.Core().read_model(source)
    library.save_model(nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, **options), file)


def measure(task_name: str, task: Task) -> dict:
    original_file, before = judge.original(task_name, task)
    quantize, name = (
        (_nncf, "model.xml") if task.runtime == "openvino" else (_configured, "model.onnx")
    )
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        quantize(judge.flexible_export(task_name, task), file := Path(scratch, name), task)
        return {
            "original": before,
            "result": judge.file_quality(file, task),
            "speedup": median(judge.speedups(original_file, file, task, 3)),
            "size_mb": sum(each.stat().st_size for each in Path(scratch).iterdir()) / 1e6,
        }
