"""secateurs demo"""

from types import SimpleNamespace

from secateurs._cli.commands.common import saved_text
from secateurs._cli.console import Outcome
from secateurs._cli.digits import run_demo


def run(given: SimpleNamespace) -> Outcome:
    return Outcome(f"\n{saved_text(run_demo(given.output), given.output)}")
