"""secateurs explore"""

from contextlib import suppress
from functools import partial
from pathlib import Path

from secateurs._api.exploring import Destination, run_explore
from secateurs._api.shrink_inputs import InputOptions
from secateurs._cli.arguments import ExploreArguments
from secateurs._cli.commands import searching
from secateurs._cli.commands.common import metric_of, names_in
from secateurs._cli.console import CommandOutput, Exit
from secateurs._errors import SecateursError, option_name
from secateurs._inputs.models.pooling import saved_pooling
from secateurs._inputs.models.preprocessing import save_preprocessing
from secateurs._inputs.task_files import as_data
from secateurs._inputs.user_data import UserData
from secateurs._papers.options import read_train_options
from secateurs._store import folder
from secateurs._store.frontier_folder import PAGE, open_frontier
from secateurs._store.locks import reserved


def run(given: ExploreArguments) -> CommandOutput:
    if budgets := searching.budgets(given):
        raise SecateursError(
            f"explore takes no budget, since it shows the whole trade-off. Leave out "
            f"{option_name(next(iter(budgets)))}, or pass it to `secateurs shrink`."
        )
    output: Path = given.output
    progress, workdir = searching.progress_of(given), searching.workdir_of(given)
    training = read_train_options(
        given.steps, given.augment, names_in(given.recipes), given.criterion, given.schedule
    )
    open_frontier(output)
    folder.require_creatable(output)
    with reserved(output, overwrite=False), progress.never_silent():
        model, data, eval_data = searching.open_model_and_data(given, progress)
        task = searching.task_options(eval_data or data, given)
        options = InputOptions(
            protect=given.protect or None,
            uniform=given.uniform,
            metric=metric_of(given),
            queries=task.get("queries"),
            tokenizer=task.get("tokenizer"),
            max_examples=given.max_examples,
            seed=given.seed,
            subgroups=task["subgroups"],
        )
        add_files = partial(save_preprocessing, (eval_data or data).preprocessing)
        destination = Destination(
            workdir, output, given.force, add_files, pooling=saved_pooling(given.model)
        )
        examples, methods = UserData(as_data(data), as_data(eval_data)), names_in(given.methods)
        target = searching.named_target(given)
        try:
            frontier, was_stopped = run_explore(
                model, examples, options, methods, training, target, progress, destination
            )
            if not (given.workdir or was_stopped):
                searching.clear_stages(workdir)
        finally:
            if not given.workdir:
                with suppress(OSError):
                    workdir.rmdir()  # only if nothing is left to resume from
    names = [*frontier._stored.points]
    text = f"{frontier}\n\nSaved in {output}: {PAGE}, and the results {', '.join(names)}"
    figures = {x: each.report.to_dict() for x, each in zip(names, frontier.results, strict=True)}
    if was_stopped:
        error = "Stopped before the end. The same command goes on from these results."
        return CommandOutput(text, figures, Exit.STOPPED, error)
    return CommandOutput(text, figures)
