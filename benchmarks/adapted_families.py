"""Half the MACs by fewer pixels and tokens, for one small member of every timm family."""

import traceback

import torch
import torch.nn.functional as F

import secateurs as sec
from benchmarks import families
from benchmarks.families import names, nets
from secateurs._runtimes import timing, turns

__all__ = ["names", "run"]

METHODS = ("resolution", "tokens")


def run(family: str) -> dict:
    # No time is reported here, so the timings are made as short as they can be.
    timing._LEAST_INSTANCES = 2
    turns._SECONDS_EACH_INSTANCE = timing._PATIENCE_SECONDS = 0
    name = families.small_member(family)
    options, shape = families.lighter(name)
    torch.manual_seed(0)
    model = nets.enlivened(families.build(name, options))
    images = F.interpolate(torch.randn(2, shape[0], 8, 8), shape[1:], mode="bicubic")
    row = {"model": name, "options": options}
    try:
        result = _halved(model, images[:1], METHODS)
        if result is None:
            return row | {"outcome": "Neither applies"}
        report = result.report.to_dict()
        assert result.model(images).shape == model(images).shape
        families.train_and_reload(result, families.build(name, options), images)
    except Exception as error:
        traceback.print_exc()
        return row | {"failure": type(error).__name__}
    used = " and ".join(f"`{each}`" for each in report["compression"]["methods"])
    outcome = f"Met with {used}" if report["budget_met"] else "Applies, but does not reach half"
    return row | {"outcome": outcome, "changes": report["compression"].get("changes")}


def _halved(model: torch.nn.Module, image: torch.Tensor, methods: tuple) -> sec.Result | None:
    """Naming a method that does not apply is an error, so each such one is left out in turn."""
    try:
        return nets.shrink(model, image, macs=0.5, methods=methods)
    except sec.BudgetError as error:
        return error.best
    except sec.SecateursError as error:
        others = tuple(each for each in methods if f"'{each}' does not suit" not in str(error))
        if others == methods:
            raise
        return _halved(model, image, others) if others else None
