"""Recovery by training, for any pair of models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar, cast

import torch
from torch import nn

from secateurs._api.analysed import checked_copy
from secateurs._api.work_device import in_smaller_batches, move_for_work
from secateurs._data.batches import Reader, Unpack
from secateurs._data.calls import Forward
from secateurs._data.devices import device_of, moved, read_work_device
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy
from secateurs._data.sources import open_source
from secateurs._data.spool import Spool
from secateurs._errors import require_integer
from secateurs._graph.protection import Protect, protected_names
from secateurs._graph.surgery.plan import state_shapes
from secateurs._papers.options import read_train_options
from secateurs._progress import Progress
from secateurs._store.plan_file import attached
from secateurs._store.workdir import writable_folder
from secateurs._train.data import ExamplePool
from secateurs._train.phase import Phase, train_phase
from secateurs._train.rendezvous import join_processes
from secateurs._train.rollouts import Rollouts, as_collector, collected, train_on_rollouts
from secateurs._train.state import Augment

Model = TypeVar("Model", bound=nn.Module)


def distill(
    student: Model,
    teacher: nn.Module,
    data: Any,
    *,
    steps: int = 1000,
    augment: Augment | None = None,
    recipes: Sequence[str] | Mapping[str, Mapping[str, float]] = (),
    eval_data: Any = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    protect: Protect = None,
    workdir: str | PathLike[str] | None = None,
    work_device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """Train a copy of the student to answer as the teacher does.

    Args:
        student: Any module that takes the teacher's inputs. It is not changed. If it was cut from
            the teacher, their inner features are matched too.
        teacher: Any module, on the same device. It is not changed.
        data: As for `shrink`. Labels are optional.
        steps: How many batches of 32 to train on, in each process.
        augment: A function of the model's arguments, which returns varied ones. "auto" crops and
            flips images, and splices texts.
        recipes: Names of changes to plain distillation, or a mapping from names to options.
        eval_data: Held-out data that picks the best weights. Without it, part of `data` does.
        forward: A function of a model and the inputs, which returns the outputs that matter.
        unpack: A function from a batch to `(inputs, labels)`, or the two keys that hold them.
        protect: The student's modules, or patterns of their names, whose tensors stay as they are.
        workdir: A folder for checkpoints, from which the same call resumes exactly.
        work_device: Where the training runs, as in `shrink`.
        seed: For the order of the examples and all other random choices.
        progress: Whether to show progress on standard error.

    Returns:
        The trained copy, in eval mode. On the held-out data it is never worse than the student.
    """
    options = read_train_options(steps, augment, recipes)
    require_integer("seed", seed, 0)
    asked, shown = read_work_device(work_device), Progress(progress)
    with shown.never_silent(), isolated(seed):
        trained, read = checked_copy(student), Reader(checked_copy(teacher), forward, unpack)
        protected = protected_names(protect, student, trained)
        if collect := as_collector(data):
            data = collected(collect, read.model, seed)
        source, functions = open_source(data, read, "data"), (collect, options.own_augment)
        device = move_for_work([read.model, trained], source.example.call, asked, functions, shown)
        processes = join_processes(
            trained, [read.model, state_shapes(trained), steps, options.recipes]
        )
        folder = writable_folder(workdir if processes.is_leader else None)
        pool = ExamplePool(source.on(device), steps * processes.size, seed)
        pool.fill()
        evaluation = None if eval_data is None else open_source(eval_data, read, "eval_data")
        given = evaluation and Spool.of(evaluation.stream)

        def train() -> nn.Module:
            train_data, held_out, copy = pool.split(hold_out=given is None), None, own_copy(trained)
            if evaluation and given:
                held_out = Spool.of(evaluation.regrouped(given, pool.piece_size))
                train_data = replace(train_data, held_out=held_out)
            config = options.config(train_data, seed, processes)
            phase = Phase(range(steps), attached(copy), protected)
            rest = config, phase, Progress(progress and processes.is_leader), folder
            if collect:
                train_on_rollouts(copy, Rollouts(collect, read, seed, (data,)), *rest, held_out)
            else:
                train_phase(copy, read.model, *rest)
            return copy

        trained = in_smaller_batches(train, pool.halve_pieces) if steps else trained
    return cast(Model, moved(trained, device_of(student)))
