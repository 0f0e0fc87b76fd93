"""Published ways to choose units while the whole model trains, by name."""

from secateurs._train.schedules.fade import Fade
from secateurs._train.schedules.gator import Gator
from secateurs._train.schedules.halp import Halp
from secateurs._train.schedules.masking import Schedule
from secateurs._train.schedules.slimming import Slimming

SCHEDULES: dict[str, type[Schedule]] = {
    "gator": Gator,
    "halp": Halp,
    "fade": Fade,
    "slimming": Slimming,
}
