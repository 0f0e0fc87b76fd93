"""Quality and speed of anyone's result, measured in one way and without the library's help."""

import json
import subprocess
import sys
import tempfile
import timeit
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import Tensor, nn

from benchmarks.retime import session
from benchmarks.store import ROOT, cache_file
from benchmarks.tasks import Run, Task, stsb


def logits(output) -> Tensor:
    return getattr(output, "logits", output)


def feed_of(batch: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def plain_export(model: nn.Module, task: Task, file: Path, quick: bool = False) -> None:
    """Export with fixed shapes. `quick` uses the older exporter for images: same graph, sooner."""
    options = {"verbose": False, "external_data": False, "input_names": list(task.timed)}
    is_image = all(tensor.ndim == 4 for tensor in task.timed.values())
    torch.onnx.export(
        model, (), file, kwargs=task.timed, dynamo=not (quick and is_image), **options
    )


def flexible_export(name: str, task: Task) -> Path:
    """Return an export of the original that takes texts of any length."""
    if all(tensor.is_floating_point() for tensor in task.timed.values()):
        return original(name, task)[0]
    if not (file := cache_file("originals", f"{name} flexible", ".onnx")).exists():
        shapes = {key: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for key in task.timed}
        options = {"verbose": False, "external_data": False, "dynamic_shapes": shapes}
        torch.onnx.export(task.model, (), file, kwargs=task.timed, **options)
    return file


def original(name: str, task: Task) -> tuple[Path, float]:
    """Return the original's export and quality, which are cached for all of a model's rows."""
    file, quality = (cache_file("originals", name, suffix) for suffix in (".onnx", ".json"))
    if not quality.exists():
        plain_export(task.model, task, file)
        quality.write_text(json.dumps(float_quality(task.model, file, task)))
    return file, json.loads(quality.read_text())


def float_quality(model: nn.Module, file: Path, task: Task) -> float:
    """Measure a float model. Its export has fixed shapes, so texts run in PyTorch."""
    if all(tensor.is_floating_point() for tensor in task.timed.values()):
        return file_quality(file, task)
    return module_quality(model, task)


@torch.no_grad()
def module_quality(model: nn.Module, task: Task) -> float:
    return _quality(lambda batch: logits(model(**batch)), task)


def file_quality(file: Path, task: Task) -> float:
    return _quality(one_by_one(file), task)


def one_by_one(file: Path) -> Run:
    """Run a file with one example in each call, as it is timed."""
    opened = session(file)

    def run(batch: dict[str, Tensor]) -> Tensor:
        rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        feeds = [{name: tensor[None].numpy() for name, tensor in row.items()} for row in rows]
        return torch.from_numpy(np.concatenate([opened.run(None, feed)[0] for feed in feeds]))

    return run


def embeddings(run: Run, task: Task) -> Tensor:
    """Embed the first sentence of each pair, and then the second of each."""
    texts = np.array([*stsb("dev").sentence1, *stsb("dev").sentence2])
    lengths = np.array([*map(len, task.tokenizer(texts.tolist()).input_ids)])
    found = {}
    for length in np.unique(lengths):  # so that nothing is padded
        rows = np.flatnonzero(lengths == length)
        batch = task.tokenizer(
            texts[rows].tolist(), return_token_type_ids=False, return_tensors="pt"
        )
        found.update(zip(rows, run(dict(batch)), strict=True))
    return torch.stack([found[row] for row in range(len(texts))])


def _quality(run: Run, task: Task) -> float:
    if task.score:
        return float(task.score(run))
    if task.tokenizer:
        pairs = embeddings(run, task).unflatten(0, (2, -1))
        return spearmanr(F.cosine_similarity(*pairs), stsb("dev").score).statistic.item()
    if task.is_text:
        losses = [F.cross_entropy(run(batch)[0, :-1], ids[0, 1:]) for batch, ids in task.test]
        return torch.stack(losses).mean().exp().item()
    hits = [run(batch).argmax(1) == labels for batch, labels in task.test]
    return torch.cat(hits).double().mean().item()


def speedups(original_file: Path, file: Path, task: Task, processes: int) -> list[float]:
    """Return the file's speed-up over the original, as timed by each of so many new processes."""
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(feed := Path(scratch, "feed.npz"), **feed_of(task.timed))
        command = [sys.executable, "-m", "benchmarks.retime", original_file, file, feed]
        return [float(subprocess.check_output(command, cwd=ROOT)) for _ in range(processes)]


def seconds_in_turns(calls: Sequence[Callable[[], object]]) -> list[list[float]]:
    """Return the median time of each call, in each of 10 rounds of 20 calls."""
    return [[median(timeit.repeat(x, number=1, repeat=20)) for x in calls] for _ in range(10)]


def speedups_in_turns(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Return the speed-up of each call over the first."""
    rounds = seconds_in_turns(calls)
    return [median(each[0] / each[n] for each in rounds) for n in range(1, len(calls))]


def drop(before: float, after: float, task: Task) -> float:
    """Return the fall in accuracy, or the relative rise in perplexity."""
    return after / before - 1 if task.is_text else before - after


def failure(phrase: str, error: Exception) -> dict:
    """Return the figures of a row that failed. The table shows the phrase."""
    traceback.print_exception(error)
    return {"failure": phrase, "error": type(error).__name__}
