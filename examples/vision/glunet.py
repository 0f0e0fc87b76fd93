"""GLUNet marks the vessels of a retina (Wang and Quan, 2021), and is shrunk.

It is a U-Net with dense stages, attention on its skip connections, and a branch that predicts
edges. Ours is far narrower than the paper's and has no pretrained encoder.

The data is DRIVE, by Staal, Abramoff, Niemeijer and others (drive.grand-challenge.org), as an .npz
file. For `train_` and `test_`, it holds the green channel as `images`, and masks of 0 and 1 as
`vessels` and `field`.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import SHARE, compare, magnitude_rows, means, paired, run, tuned, widest
from examples.vision.retina import UNet, crops, overlap, photographs, trained, unit

CROP, EDGE_WIDTH, EDGE_WEIGHTS = 48, 4, (1, 0.75, 0.5, 0.25)


class DenseStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        growth = max(outputs // 2, 1)
        self.layers = nn.ModuleList(unit(inputs + n * growth, growth) for n in range(2))
        self.join = unit(inputs + 2 * growth, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return self.join(x)


class AttentiveSkip(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before, self.after = (
            nn.Sequential(unit(width, width), unit(width, width)) for _ in range(2)
        )
        hidden = max(width // 4, 1)
        self.channels = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.places = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, skip: Tensor) -> Tensor:
        x = skip + self.before(skip)
        gate = self.channels(x.mean((2, 3))) + self.channels(x.amax((2, 3)))
        x = x * gate.sigmoid()[:, :, None, None]
        x = x * self.places(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()
        return skip + x + self.after(x)


class GLUNet(UNet):
    def __init__(self, width: int = 8) -> None:
        widths, joined = [width * 2**level for level in range(4)], 4 * EDGE_WIDTH
        super().__init__(widths, DenseStage)
        self.skips = nn.ModuleList([*map(AttentiveSkip, widths[:-1]), nn.Identity()])
        self.edges = nn.ModuleList(
            nn.Sequential(unit(each, EDGE_WIDTH, 1), unit(EDGE_WIDTH, EDGE_WIDTH))
            for each in widths
        )
        self.edge_head, self.guide = nn.Conv2d(joined, 1, 1), unit(joined, EDGE_WIDTH, 1)
        self.head = nn.Conv2d(width + EDGE_WIDTH, 1, 3, padding=1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        levels = self.encode(x)
        edges = [
            F.interpolate(EDGE_WEIGHTS[n] * self.edges[n](level), scale_factor=2**n)
            for n, level in enumerate(levels)
        ]
        edges = torch.cat(edges, 1)
        x = self.decode([skip(level) for skip, level in zip(self.skips, levels, strict=True)])
        return self.head(torch.cat([x, self.guide(edges)], 1)), self.edge_head(edges)


def vessels_only(model: GLUNet, images: Tensor) -> Tensor:
    return model(images)[0]


def lovasz_and_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    errors, order = (wanted - logits.sigmoid()).abs().flatten().sort(descending=True)
    marked = wanted.flatten()[order]
    classes = torch.stack([marked, 1 - marked])
    total = classes.sum(1, keepdim=True)
    jaccard = 1 - (total - classes.cumsum(1)) / (total + (1 - classes).cumsum(1))
    lovasz = (F.pad(jaccard, (1, 0)).diff() @ errors).mean()
    return lovasz + F.binary_cross_entropy_with_logits(logits, wanted)


def with_edges(model: GLUNet, images: Tensor, vessels: Tensor) -> Tensor:
    (mask, edges), eroded = model(images), -F.max_pool2d(-vessels, 3, 1, 1)
    return 0.7 * lovasz_and_entropy(mask, vessels) + 0.3 * lovasz_and_entropy(
        edges, vessels - eroded
    )


def without_edges(model: UNet, images: Tensor, vessels: Tensor) -> Tensor:
    return lovasz_and_entropy(model(images), vessels)


@torch.no_grad()
def iou(model: nn.Module, planes: Tensor, forward=vessels_only) -> Tensor:
    return overlap(torch.cat([forward(model, x) for x in planes[:, :1].split(1)]), planes)


def main(quick: bool, data: Path | None = None) -> dict:
    torch.manual_seed(0)
    training, test = photographs(data, "train"), photographs(data, "test")
    steps, side, distill_steps = (100, 24, 30) if quick else (1200, CROP, 300)

    def runs(build, loss, forward) -> list:
        """Four of the training photographs choose the rate."""
        return tuned(
            lambda rate: trained(build(), loss, training, steps, side, rate),
            (3e-3, 1e-2),
            lambda each: iou(each, training[:4], forward).numpy(),
        )

    if quick:
        model = trained(GLUNet(), with_edges, training, steps, side)
    else:
        model, *_ = ours = runs(GLUNet, with_edges, vessels_only)
        plain = runs(lambda: UNet([8, 16, 32, 64]), without_edges, UNet.forward)
        print("Paper: an IoU of 0.8040, against the U-Net's 0.6942")
        print(
            "Here:",
            paired(
                means(ours, lambda x: iou(x, test).numpy()),
                means(plain, lambda x: iou(x, test, UNet.forward).numpy()),
            ),
        )

    images = crops(training, 256 if quick else 4000, side)[:, :1].contiguous()
    options = {"steps": distill_steps, "forward": vessels_only}
    result = sec.shrink(model, images, methods="prune", params=SHARE, max_examples=256, **options)
    print(result.report)

    models = {"original": model, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(model, images[:2], images, **options)
        models["from scratch"] = trained(widest(GLUNet, model), with_edges, training, steps, side)
    return compare(models, lambda each: iou(each, test), "IoU")


if __name__ == "__main__":
    run(main, __doc__, data="the photographs")
