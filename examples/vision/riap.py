"""Padding early keeps what spreads beyond a tile's border (Li, Poon and Yang, 2021).

Of a stage's two convolutions, the first pads by 2 and the second not at all. Retinas stand in for
the paper's kidneys. Layers of one shape then run on maps of two sizes, so the budget is in MACs.

The data is DRIVE, by Staal, Abramoff, Niemeijer and others (drive.grand-challenge.org), in the file
that glunet.py describes.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import secateurs as sec
from examples.comparison import SHARE, compare, magnitude_rows, paired, run, size, widest
from examples.vision.retina import UNet, crops, overlap, photographs, plain_stage, trained

TILE, BORDER = 32, 2
PADDINGS = {"early": {"pads": (2, 0)}, "zeros": {}, "replication": {"mode": "replicate"}}


def own_influence(pads: tuple[int, ...], length: int = 9) -> list[float]:
    """How much each input moves its own output, through convolutions of ones."""
    x = torch.eye(length)[:, None]
    for padding in pads:
        x = F.conv1d(x, torch.ones(1, 1, 3), padding=padding)
    return x[:, 0].diagonal().tolist()


def network(width: int = 8, padding: str = "early") -> UNet:
    return UNet([width, 2 * width, 4 * width], partial(plain_stage, **PADDINGS[padding]))


def entropy_and_dice(model: UNet, images: Tensor, vessels: Tensor) -> Tensor:
    logits = model(images)
    soft_dice = 2 * (logits.sigmoid() * vessels).sum() / (logits.sigmoid() + vessels).sum()
    return F.binary_cross_entropy_with_logits(logits, vessels) + 1 - soft_dice


@torch.no_grad()
def dice(model: UNet, planes: Tensor) -> dict[str, np.ndarray]:
    """Of each photograph, when it is cut into tiles that do not overlap."""
    tiles = F.unfold(planes[:, :1], TILE, stride=TILE).mT.unflatten(2, (1, TILE, TILE))
    logits = torch.stack([model(each.contiguous()) for each in tiles]).flatten(2).mT
    logits = F.fold(logits, planes.shape[2:], TILE, stride=TILE)
    rows, columns = ((torch.arange(n) + BORDER) % TILE < 2 * BORDER for n in planes.shape[2:])
    border = rows[:, None] | columns
    parts = {"border": border, "interior": ~border, "whole": True}
    ious = {name: overlap(logits, planes, where).numpy() for name, where in parts.items()}
    return {name: 2 * each / (1 + each) for name, each in ious.items()}


def operations(model: UNet) -> int:
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 1, TILE, TILE))
    return counter.get_total_flops()


def main(quick: bool, data: Path | None = None) -> dict:
    torch.manual_seed(0)
    training, test = photographs(data, "train"), photographs(data, "test")
    steps, distill_steps = (120, 30) if quick else (1500, 500)
    influence = own_influence((2, 2, 0, 0))
    print(f"Own influence: {influence}, and with zero padding {own_influence((1, 1, 1, 1))}")

    def fitted(model: UNet) -> UNet:
        return trained(model, entropy_and_dice, training, steps, TILE)

    model = fitted(network())
    if not quick:
        runs = {"early": [model, fitted(network()), fitted(network())]}
        runs |= {x: [fitted(network(padding=x)) for _ in range(3)] for x in [*PADDINGS][1:]}
        found = {name: [dice(each, test) for each in own] for name, own in runs.items()}
        print("Paper: a Dice of 0.8920, against 0.8828 with zero padding")
        for other in [*PADDINGS][1:]:
            for part in ("border", "interior"):
                means = (np.mean([x[part] for x in found[name]], 0) for name in ("early", other))
                print(f"Here, against {other}, {part}:", paired(*means))

    images = crops(training, 256 if quick else 8000, TILE)[:, :1].contiguous()
    result = sec.shrink(
        model, images, methods="prune", macs=SHARE, steps=distill_steps, max_examples=512
    )
    kept = operations(result.model) / operations(model)
    print(f"By torch's own count, {kept:.1%} of the operations are kept")

    models, share = {"original": model, "secateurs": result.model}, size(result.model) / size(model)
    if not quick:
        models |= magnitude_rows(model, images[:2], images, distill_steps, share=share)
        models["from scratch"] = fitted(widest(network, model, share))
    scores = compare(models, lambda each: dice(each, test)["whole"], "Dice")
    return scores | {"influence": influence, "operations": kept}


if __name__ == "__main__":
    run(main, __doc__, data="the photographs")
