"""Published ways to choose units while the whole model trains, by name."""

from secateurs._papers.schedules.fade import Fade
from secateurs._papers.schedules.gator import Gator
from secateurs._papers.schedules.halp import Halp
from secateurs._papers.schedules.masking import Schedule
from secateurs._papers.schedules.slimming import Slimming

SCHEDULES: dict[str, type[Schedule]] = {
    "gator": Gator,
    "halp": Halp,
    "fade": Fade,
    "slimming": Slimming,
}
