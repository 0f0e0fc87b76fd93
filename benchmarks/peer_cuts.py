"""Other tools' ways to cut a model, each as a function of how much to remove."""

import copy
import re
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.judge import logits
from benchmarks.tasks import Task

Cutter = Callable[[float], nn.Module]

_TAYLOR_BATCHES = 8


def with_gradients(task: Task) -> nn.Module:
    """Return a copy with gradients, of the loss on classes drawn from the model's own outputs."""
    model = copy.deepcopy(task.model)
    for batch in task.calibration[:: max(1, len(task.calibration) // _TAYLOR_BATCHES)]:
        scores = logits(model(**batch))
        F.cross_entropy(scores, scores.softmax(1).multinomial(1)[:, 0]).backward()
    return model


def _copy(model: nn.Module) -> nn.Module:
    duplicate = copy.deepcopy(model)
    for old, new in zip(model.parameters(), duplicate.parameters(), strict=True):
        new.grad = None if old.grad is None else old.grad.clone()
    return duplicate


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}


def _width_step(model: nn.Module) -> int:
    """Return the multiple to which widths are rounded: 16 suits the CPU, but not narrow models."""
    return 16 if max(len(each.weight) for each in _layers(model).values()) > 64 else 4


def torch_pruning(task: Task) -> dict[str, Cutter]:
    import torch_pruning as tp

    source = with_gradients(task)

    def cut(importance, everywhere: bool, inner_only: bool, ratio: float) -> nn.Module:
        model = _copy(source)
        layers = _layers(model)
        outer = [m for name, m in layers.items() if not re.fullmatch(task.inner, name)]
        heads = [m for name, m in layers.items() if re.search(r"\.[qkv]_", name)]
        pruner = tp.pruner.MetaPruner(
            model,
            task.timed,
            importance,
            pruning_ratio=ratio,
            global_pruning=everywhere,
            ignored_layers=outer if inner_only else outer[-1:],
            round_to=_width_step(model),
            num_heads=dict.fromkeys(heads, model.config.num_attention_heads) if heads else {},
            prune_num_heads=True,
            prune_head_dims=False,
            head_pruning_ratio=ratio,
            output_transform=logits,
        )
        pruner.step()
        return model

    magnitude, taylor = tp.importance.GroupMagnitudeImportance, tp.importance.GroupTaylorImportance
    return {
        "uniform magnitude": partial(cut, magnitude(), False, True),
        "global magnitude": partial(cut, magnitude(), True, True),
        "uniform Taylor": partial(cut, taylor(), False, True),
        "global Taylor": partial(cut, taylor(), True, True),
        "global Taylor, all channels": partial(cut, taylor(), True, False),
    }


def kirigami(task: Task) -> dict[str, Cutter]:
    from torch_kirigami import DependencyGraph, pruning

    source = with_gradients(task)

    def cut(metric, scope: str, ratio: float) -> nn.Module:
        model = _copy(source)
        graph = DependencyGraph.build(model, args=tuple(task.timed.values()))
        targets = [name for name in _layers(model) if re.fullmatch(task.inner, name)]
        steps = pruning.Granularity(by_path=dict.fromkeys(targets, _width_step(model)))
        pruner = pruning.Pruner(model, graph=graph, granularity=steps)
        pruner.prune(
            pruner.discover_candidates(targets=targets),
            budget=pruning.ChannelRatio(ratio, scope=scope),
            strategy=pruning.Greedy(metric),
        )
        return model

    return {
        "uniform magnitude": partial(cut, pruning.GroupMagnitude(p=2), "local"),
        "global Taylor": partial(cut, pruning.WeightTaylor(), "global"),
    }


def fastnas(task: Task) -> dict[str, Cutter]:
    import modelopt.torch.prune as prune

    images = [next(iter(batch.values())) for batch in task.calibration]
    with torch.no_grad():
        expected = [task.model(x).softmax(1) for x in images[-2:]]
    config = prune.fastnas.FastNASConfig()
    config["nn.Conv2d"]["*"]["channel_divisor"] = _width_step(task.model)
    config["nn.BatchNorm2d"]["*"]["feature_divisor"] = _width_step(task.model)
    scratch = tempfile.TemporaryDirectory()

    @torch.no_grad()
    def score(model: nn.Module) -> float:
        pairs = zip(images[-2:], expected, strict=True)
        return -sum(F.cross_entropy(model.eval()(x), probs).item() for x, probs in pairs)

    def cut(ratio: float) -> nn.Module:
        model, _ = prune.prune(
            copy.deepcopy(task.model),
            mode=[("fastnas", config)],
            constraints={"flops": f"{100 * (1 - ratio)}%"},
            dummy_input=images[0][:1],
            config={
                # It wants 50 batches to estimate BatchNorm statistics.
                "data_loader": [(x, None) for x in torch.cat(images).split(8)[:50]],
                "score_func": score,
                "checkpoint": f"{scratch.name}/search.pth",
                "verbose": False,
            },
        )
        return model

    return {"its search": cut}


@torch.no_grad()
def with_fresh_norms(model: nn.Module, task: Task, examples: int) -> nn.Module:
    """Estimate the BatchNorm statistics again from that many calibration examples."""
    norms = [each for each in model.eval().modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None
    # Large batches, whose statistics are close to the data's.
    images = (next(iter(batch.values())) for batch in task.calibration)
    each = max(1, 32 // len(next(iter(task.calibration[0].values()))))
    while norms and examples > 0 and (parts := list(islice(images, each))):
        examples -= len(model(torch.cat(parts)))
    return model.eval()


TOOLS = {"Torch-Pruning": torch_pruning, "torch-kirigami": kirigami, "FastNAS": fastnas}
