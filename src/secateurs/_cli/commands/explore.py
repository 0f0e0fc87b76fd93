"""secateurs explore"""

from contextlib import suppress
from pathlib import Path

from secateurs._api.exploring import Destination, run_explore
from secateurs._cli.arguments import ExploreArguments
from secateurs._cli.commands import searching
from secateurs._cli.console import CommandOutput, Exit
from secateurs._cli.settings import budget_of
from secateurs._errors import SecateursError, option_name
from secateurs._search.budget import WholeFrontier
from secateurs._store import folder
from secateurs._store.frontier_folder import PAGE, open_frontier
from secateurs._store.locks import reserved


def run(given: ExploreArguments) -> CommandOutput:
    if budgets := budget_of(given).given:
        raise SecateursError(
            f"explore takes no budget, since it shows the whole trade-off. Leave out "
            f"{option_name(next(iter(budgets)))}, or pass it to `secateurs shrink`."
        )
    if given.deploy_only:
        raise SecateursError(
            "A frontier keeps its float weights, so that it can be resumed and picked from. Leave "
            "out --deploy-only, or pass it to `secateurs shrink`."
        )
    output: Path = given.output
    options, workdir = searching.options_of(given, WholeFrontier()), searching.workdir_of(given)
    open_frontier(output)
    folder.require_creatable(output)
    with reserved(output, overwrite=False), options.progress.never_silent():
        model, data, options, add_files = searching.open_inputs(given, options)
        destination = Destination(output, given.force, add_files)
        try:
            frontier, was_stopped = run_explore(model, data, options, destination)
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
