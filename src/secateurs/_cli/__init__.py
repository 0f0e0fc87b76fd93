"""The `secateurs` program. Torch is imported only once a command runs."""

import atexit
import gc
import time
from importlib import import_module

from typer import Typer

from secateurs._cli import arguments
from secateurs._cli.console import CommandOutput, run_and_exit
from secateurs._cli.settings import require_valid
from secateurs._data.heap import without_collection
from secateurs._errors import command_line_flags

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


_COMMANDS = {
    "demo": arguments.DemoArguments,
    "inspect": arguments.InspectArguments,
    "shrink": arguments.ShrinkArguments,
    "explore": arguments.ExploreArguments,
    "audit": arguments.AuditArguments,
    "measure": arguments.MeasureArguments,
    "probe": arguments.ProbeArguments,
}
for _name, _arguments in _COMMANDS.items():
    app.command(_name)(_arguments)


def _run(given: arguments.Arguments) -> None:
    """Hand the parsed arguments to the module in `commands` that has the command's name."""
    given.context.meta["started"] = time.monotonic()
    atexit.register(gc.freeze)  # or Python spends a second or two on collecting as it exits

    def command() -> CommandOutput:
        require_valid(given)
        with without_collection():
            module = import_module(f"secateurs._cli.commands.{given.context.command.name}")
        return module.run(given)

    with command_line_flags(given.flags()):
        run_and_exit(command, getattr(given, "json", False))


@app.callback(result_callback=_run)
def main() -> None:
    """Shrink a trained PyTorch network to a measured budget.

    A model is timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, file.py:callable or
    package.module:callable, or an ONNX or GGUF file. For audit and measure it may also be a
    saved folder.

    \b
    Examples:
      secateurs explore timm:resnet18.a1_in1k --data photos/ --minutes 5 -o frontier/
      secateurs shrink timm:resnet18.a1_in1k --data photos/ --speedup 2 -o small/
      secateurs audit timm:resnet18.a1_in1k small/ --data other-photos/
      secateurs inspect timm:resnet50.a1_in1k

    \b
    Exit codes: 0 done, 1 bad input, 2 bad usage, 3 audit failed or result ruined,
    4 audit undecided, 5 budget out of reach, 130 stopped.
    """
