"""`explore`: from a model and data to the trade-off between time, size and quality."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from os import PathLike
from typing import Any

import torch
from torch import nn

from secateurs._api.exploring import Destination, run_explore
from secateurs._api.frontier import Frontier
from secateurs._api.job import Options
from secateurs._api.stored_job import opened
from secateurs._audit.own_metric import MetricFunction
from secateurs._data.batches import Unpack
from secateurs._data.calls import Forward
from secateurs._errors import SecateursError, option
from secateurs._graph.protection import Protect
from secateurs._runtimes.target import Target
from secateurs._search.budget import Budget, WholeFrontier
from secateurs._train.state import Augment


def explore(
    model: nn.Module | str | PathLike[str],
    data: Any = None,
    *,
    minutes: float | None = None,
    methods: Sequence[str] = "auto",
    metric: str | MetricFunction | None = None,
    queries: Any = None,
    subgroups: Any = None,
    tokenizer: Any = None,
    steps: int = 0,
    augment: Augment | None = None,
    recipes: Sequence[str] | Mapping[str, Mapping[str, float]] = (),
    criterion: str | Mapping[str, Mapping[str, float]] | None = None,
    schedule: str | Mapping[str, Mapping[str, float]] | None = None,
    target: Target | None = None,
    eval_data: Any = None,
    max_examples: int = 1024,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    protect: Protect = None,
    uniform: bool = False,
    show_examples: bool = False,
    workdir: str | PathLike[str] | None = None,
    work_device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = True,
    **budget: Any,
) -> Frontier:
    """Return finished results all along the trade-off between time, size and quality.

    Ctrl-C ends the search, which then returns the results that are finished, with a warning.

    Args:
        model: Any module, or the path of an ONNX or a GGUF file. It is not changed.
        data: As in `shrink`.
        minutes: The time that the call may take. At most twelve results are made.
        methods: As in `shrink`.
        metric: As in `shrink`.
        queries: As in `shrink`.
        subgroups: As in `shrink`. The frontier then shows the worst group's drop.
        tokenizer: As in `shrink`.
        steps: How many batches of distillation follow each cut.
        augment: As in `shrink`.
        recipes: As in `shrink`.
        criterion: As in `shrink`.
        schedule: "once" or "rounds". The other schedules need a budget.
        target: Where time is measured. By default ONNX Runtime on the CPU, one example a call.
        eval_data: Held-out data for all the reports. Without it, part of `data` is set aside.
        max_examples: As in `shrink`.
        forward: As in `shrink`.
        unpack: As in `shrink`.
        protect: As in `shrink`.
        uniform: As in `shrink`.
        show_examples: As in `shrink`.
        workdir: A folder for the finished results and stages, from which the same call goes on.
            Without it, the results lie in a temporary folder for as long as they are referred to.
        work_device: As in `shrink`.
        seed: For the sample of examples and all other random choices.
        progress: Whether to show progress on standard error.
        budget: None is taken. Give it to the frontier's `pick`, or to `shrink`.
    """
    options = Options.of(locals(), WholeFrontier())
    for name, value in budget.items():
        if name not in (each.name for each in fields(Budget)):
            raise TypeError(f"explore() got an unexpected keyword argument {name!r}")
        raise SecateursError(
            "explore takes no budget, since it shows the whole trade-off. "
            f"Pass {option(name, value)} to the frontier's pick, or to shrink."
        )
    frontier, was_stopped = run_explore(opened(model), data, options, Destination())
    if was_stopped:
        warnings.warn("explore was stopped, and returns only the finished results.", stacklevel=2)
    return frontier
