"""secateurs demo"""

from secateurs._cli.arguments import DemoArguments
from secateurs._cli.commands.common import saved_text
from secateurs._cli.console import CommandOutput
from secateurs._cli.digits import run_demo


def run(given: DemoArguments) -> CommandOutput:
    frontier, result = run_demo(given.output)
    picked = "The result with the least drop that is twice as fast, or else the closest:"
    return CommandOutput(f"\n{frontier}\n\n{picked}\n\n{saved_text(result, given.output)}")
