"""The variance of a wide network's weights survives training (Eguchi and Amaba, 2021).

The paper also says that the scaled sum of the output weights moves, while that of the input weights
does not. It gives no data, so the networks fit ten points of a curve. The baseline is narrow.
"""

import torch

from examples.comparison import descend, paired, run

X = torch.linspace(-1, 1, 10)
Y = (3 * X).sin() + 3


def trained(width: int, runs: int, steps: int) -> dict:
    """Each figure has one value for each run."""
    start = torch.randn(3, runs, width)
    optimizer = torch.optim.SGD([weights := start.clone().requires_grad_()], 0.2)
    for _ in range(steps):
        thresholds, inner, outer = weights[:, :, None]
        outputs = (outer * (inner * X[:, None] + thresholds).relu()).sum(2) / width**0.5
        losses = (outputs - Y).square().mean(1)
        descend(optimizer, losses.sum() / 2)
    end = weights.detach()
    sums, variances = (end - start).sum(2).abs() / width**0.5, (end.var(2) - start.var(2)).abs()
    return {"loss": losses.detach(), "inner": sums[1], "outer": sums[2], "energy": variances[2]}


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    widths = (10, 1000) if quick else (10, 100, 1000, 10_000)
    found = [trained(width, 5 if quick else 20, 300 if quick else 1000) for width in widths]
    print("Paper: as the width grows, only the outer sum moves, and the variance stays")
    for width, own in zip(widths, found, strict=True):
        print(f"Width {width}, at a loss of {own['loss'].mean():.3f}")
        print("  change of the outer and the inner sum:", paired(own["outer"], own["inner"]))
        print("  change of variance, beside width 10:", paired(own["energy"], found[0]["energy"]))
    return {name: each.mean().item() for name, each in found[-1].items()}


if __name__ == "__main__":
    run(main, __doc__)
