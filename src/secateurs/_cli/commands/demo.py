"""secateurs demo"""

from secateurs._cli.arguments import DemoArguments
from secateurs._cli.commands.common import saved_text
from secateurs._cli.console import CommandOutput
from secateurs._cli.digits import run_demo


def run(given: DemoArguments) -> CommandOutput:
    return CommandOutput(f"\n{saved_text(run_demo(given.output), given.output)}")
