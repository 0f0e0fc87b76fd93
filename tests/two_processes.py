"""A user's script, which `test_processes.py` runs alone and under torchrun."""

import os
import sys
from pathlib import Path

import pytest
import torch
from nets import ResidualNet, blobs, enlivened, mlp, shrink

import secateurs as sec
from secateurs._train import rendezvous


def work(folder: Path, rank: int) -> dict:
    torch.manual_seed(0)
    model, (images, _), seen = enlivened(ResidualNet(12)), blobs(240), []

    def watched(x):
        seen.append(x.sum().item())
        return x

    repaired = shrink(model, images, macs=0.5)
    torch.manual_seed(rank)
    student = sec.distill(ResidualNet(6), model, images, steps=3, augment=watched, progress=False)
    gated = shrink(model, images, macs=0.5, steps=12, schedule="gator")
    if rank:
        gated.save(folder / "by the second")
    try:
        shrink(model, images, size_mb=1e-6)
    except sec.BudgetError as error:
        refusal = str(error)
    models = {"repaired": repaired.model, "student": student, "gated": gated.model}
    weights = {name: each.state_dict() for name, each in models.items()}
    return weights | {"kept": repaired.plan.kept, "seen": seen, "refusal": refusal}


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    figures = work(folder, rank)
    if rank:
        rendezvous._WAIT_SECONDS = 0.1
        with pytest.warns(UserWarning, match="alone"):
            shrink(mlp(4, 16, 2), torch.randn(40, 4), macs=0.5).save(folder / "alone")
    torch.save(figures, folder / f"{rank}.pt")
