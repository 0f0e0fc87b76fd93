"""`shrink` for LiteRT, beside its stock int8. Speed-ups are over its own float file."""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import secateurs as sec
from benchmarks import budgets, judge
from benchmarks.rows import LITERT
from benchmarks.tasks import TASKS, Task, has_data

_CALIBRATION = 256  # examples for the stock quantizer, whose ranges are a moving average


def names() -> list[str]:
    return list(LITERT) if has_data("the rows for LiteRT") else []


def run(name: str) -> dict:
    task_name, options = LITERT[name]
    task, options = TASKS[task_name](), dict(options)
    with tempfile.TemporaryDirectory() as scratch:
        files = _stock_files(task, Path(scratch))
        if times := options.pop("times_stock", None):
            options["speedup"] = times * _speedups(files, task)[0]
        target, start = sec.Target(runtime="litert", threads=1), time.perf_counter()
        result = sec.shrink(task.model, task.calibration, target=target, **options)
        seconds = time.perf_counter() - start
        result.save(Path(scratch, "small"), deploy_only=True)
        files.append(Path(scratch, "small/model.tflite"))
        speedups = _speedups(files, task)
        quality = [judge.module_quality(_as_model(each), task) for each in files]
    return {
        "original": quality[0],
        "stock": {"result": quality[1], "speedup": speedups[0]},
        "asked": options.get("speedup"),
        "result": quality[2],
        "speedup": speedups[1],
        "chose": budgets.chosen(result.report.to_dict()["compression"]),
        "seconds": seconds,
    }


def _stock_files(task: Task, folder: Path) -> list[Path]:
    import litert_torch
    from ai_edge_quantizer import Quantizer, recipe

    files = [folder / "float.tflite", folder / "stock.tflite"]
    model = litert_torch.to_channel_last_io(copy.deepcopy(task.model), args=[0]).eval()
    litert_torch.convert(model, (_channels_last(task.timed),)).export(str(files[0]))
    images = torch.cat([*map(_channels_last, task.calibration)])[:_CALIBRATION]
    feeds = {"serving_default": [{"args_0": each.numpy()} for each in images.split(1)]}
    quantizer = Quantizer(str(files[0]), recipe.static_wi8_ai8())
    quantizer.quantize(quantizer.calibrate(feeds, num_threads=1)).export_model(str(files[1]))
    return files


def _channels_last(batch: dict) -> torch.Tensor:
    return next(iter(batch.values())).movedim(1, -1).contiguous()


def _runner(file: Path):
    """The stock file takes and gives int8, so this converts, as an app would have to."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(file), num_threads=1)
    interpreter.allocate_tensors()
    given, made = interpreter.get_input_details()[0], interpreter.get_output_details()[0]

    def prepared(image: np.ndarray) -> np.ndarray:
        step, zero = given["quantization"]
        return (image / step + zero).round().clip(-128, 127).astype(np.int8) if step else image

    def run(image: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(given["index"], image)
        interpreter.invoke()
        return interpreter.get_tensor(made["index"])

    return prepared, run


def _as_model(file: Path):
    prepared, run = _runner(file)

    def model(**batch) -> torch.Tensor:
        outputs = [run(prepared(each.numpy())) for each in _channels_last(batch).split(1)]
        return torch.from_numpy(np.concatenate(outputs)).float()

    return model


def _speedups(files: list[Path], task: Task) -> list[float]:
    image = _channels_last(task.timed).numpy()
    calls = [(run, prepared(image)) for prepared, run in map(_runner, files)]
    return judge.speedups_in_turns([lambda run=run, x=x: run(x) for run, x in calls])
