"""Every pruning method on ResNet-20, at half the MACs and with the same training."""

import torch
import torch.nn.functional as F
from torch import nn

import secateurs as sec
from benchmarks import judge, peer_cuts, peers
from benchmarks.tasks import TASKS, Task, has_data
from benchmarks.training_data import training_data
from secateurs._papers.criteria import CRITERIA
from secateurs._papers.schedules import SCHEDULES

_STEPS = 200
_PEER = "Torch-Pruning"
ROWS = {"default": {}}
ROWS |= {f"schedule {name}": {"schedule": name} for name in ("rounds", *SCHEDULES)}
ROWS |= {f"criterion {name}": {"criterion": name} for name in (*CRITERIA, "blend")}


def names() -> list[str]:
    return [*ROWS, _PEER] if has_data("the published methods") else []


def run(name: str) -> dict:
    task, training = TASKS["ResNet-20"](), training_data("ResNet-20")
    if name == _PEER:
        torch.manual_seed(0)
        variant, cut, ratio = peers.best_variant(peer_cuts.torch_pruning(task), task, 0.5)
        return {"variant": variant} | _figures(_fine_tuned(cut(ratio), **training), task)
    options = {"target": sec.Target(runtime="torch"), "eval_data": [task.timed], "progress": False}
    result = sec.shrink(
        task.model, methods="prune", macs=0.5, steps=_STEPS, **training, **options, **ROWS[name]
    )
    return _figures(result.model, task)


def _fine_tuned(model: nn.Module, data: tuple, augment) -> nn.Module:
    """Fine-tune in the usual way, by SGD with momentum on the labels."""
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01, 0.9, weight_decay=1e-4)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for rows in torch.randperm(len(data[0])).split(32)[:_STEPS]:
        optimizer.zero_grad()
        F.cross_entropy(model(augment(data[0][rows])), data[1][rows]).backward()
        optimizer.step()
        cosine.step()
    return model.eval()


def _figures(model: nn.Module, task: Task) -> dict:
    macs = peers.count_macs(model, task) / peers.count_macs(task.model, task)
    return {"result": judge.module_quality(model, task), "macs": macs}
