"""A recurrent graph network learns waves of hidden speeds (Karlbauer and others, 2021).

One cell runs at every node of a lattice. Each node has a static code, which is fitted by gradient
and comes to stand for the local speed. So that minutes of training suffice, the cell here also sees
its neighbours' values, predicts an acceleration, and trains on short windows. The code scales its
inputs and it has no biases, so calm water stays calm.
"""

import copy

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn

import secateurs as sec
from examples.comparison import SHARE, by_magnitude, compare, run, widest

SPEEDS = torch.tensor([0.2, 0.3, 0.5, 0.6, 0.8, 0.9])
NEW_SPEEDS = torch.cat([SPEEDS, torch.tensor([0.4, 0.7, 1.0])])
GUIDED, FREE = 30, 90  # steps of a test
SHORT_GUIDED, SHORT_FREE = 4, 12  # steps of a training window


def around(field):
    """The mean of the four neighbours, with zeros beyond the border."""
    padded = F.pad(field, (1, 1, 1, 1))
    rows, columns = padded[:, :-2] + padded[:, 2:], padded[:, :, :-2] + padded[:, :, 2:]
    return (rows[:, :, 1:-1] + columns[:, 1:-1]) / 4


def waves(speeds, count: int):
    """Each begins as a bump at a random place."""
    side = len(speeds)
    y, x = torch.arange(side) - (side - 1) * torch.rand(2, count, 1)
    frames = [torch.exp(-(y[:, :, None] ** 2 + x[:, None] ** 2) / 3)] * 2
    for _ in range(GUIDED + FREE - 1):
        before, now = frames[-2:]
        frames.append(2 * now - before + speeds**2 * (around(now) - now))
    return torch.stack(frames[1:], 1)


class Cell(nn.Module):
    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.sense = nn.Linear(3, 2 * width // 3 or 1, bias=False)
        self.place = nn.Linear(1, self.sense.out_features)
        self.memory = nn.LSTMCell(self.sense.out_features, width, bias=False)
        self.answer = nn.Linear(width, 2, bias=False)

    def forward(self, field, before, codes, messages, state):
        seen = torch.stack([field - before, 5 * (around(field) - field), around(messages)], 3)
        inputs = self.sense(seen) * self.place(codes[..., None]).sigmoid()
        state = self.memory(inputs.flatten(0, 2), state)
        push, messages = self.answer(state[0]).view(*field.shape, 2).unbind(3)
        return 2 * field - before + push / 5, messages, state


def rollout(cell: Cell, guide, codes, steps: int = SHORT_FREE):
    """The steps after the guiding frames, each predicted from the prediction before."""
    state, messages, frames = None, torch.zeros_like(codes), list(guide.unbind(1))
    for step in range(1, guide.shape[1] + steps - 1):
        field, messages, state = cell(frames[step], frames[step - 1], codes, messages, state)
        frames += [field] * (step + 1 == len(frames))
    return torch.stack(frames[-steps:], 1)


def short_windows(sequences, count: int):
    """Guiding frames, and those that follow."""
    windows = sequences.unfold(1, SHORT_GUIDED + SHORT_FREE, 1).movedim(-1, 2)
    picked = windows[tuple(torch.randint(each, (count,)) for each in windows.shape[:2])]
    return picked[:, :SHORT_GUIDED], picked[:, SHORT_GUIDED:]


def fit(cell: Cell, sequences, steps: int, *, weights: bool, codes: bool = True):
    """Returns the map's codes, which are zero if it is to have none."""
    raw = torch.zeros(sequences.shape[2:], requires_grad=True)
    groups = [{"params": [raw] * codes}, {"params": list(cell.parameters()) * weights}]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [0.03 if weights else 0.2, 0.01], steps, pct_start=0.1, cycle_momentum=False
    )
    for step in range(steps):
        guide, wanted = short_windows(sequences, 2)
        # It feeds itself for longer as it learns.
        free = min(SHORT_FREE, 1 + 2 * SHORT_FREE * step // steps) if weights else SHORT_FREE
        with torch.enable_grad():
            predicted = rollout(cell, guide, raw.expand(2, -1, -1), free)
            optimizer.zero_grad()
            F.mse_loss(predicted, wanted[:, :free]).log().backward()
        nn.utils.clip_grad_norm_(cell.parameters(), 1)
        optimizer.step()
        schedule.step()
        if weights:
            raw.data = (raw.data - raw.data.mean()) / raw.data.std().clamp(min=1)
    return raw.detach()


def rollout_error(cell: Cell, sequences, codes):
    predicted = rollout(cell, sequences[:, :GUIDED], codes.expand(len(sequences), -1, -1), FREE)
    return (predicted - sequences[:, GUIDED:]).square().mean((1, 2, 3))


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    side, steps, code_steps = (8, 400, 80) if quick else (16, 800, 200)
    speeds, new_speeds = (x[torch.randint(len(x), (side, side))] for x in (SPEEDS, NEW_SPEEDS))
    sequences, known, test = (
        waves(speeds, 100),
        waves(new_speeds, 16),
        waves(new_speeds, 10 if quick else 100),
    )
    cell = Cell()
    codes = fit(cell, sequences, steps, weights=True)

    # A corner of the map is enough to shrink on, since every node runs the same cell.
    count, distill_steps = (16, 40) if quick else (8000, 600)
    guide, wanted = short_windows(waves(speeds[:6, :6], 200), count)
    data = (guide, codes[:6, :6].expand(count, -1, -1)), wanted
    options = {"steps": distill_steps, "forward": rollout}
    result = sec.shrink(
        cell,
        data,
        methods="prune",
        params=SHARE,
        max_examples=256,
        metric=lambda model, held_out: -rollout_error(model, held_out, codes),
        eval_data=waves(speeds, 10),
        target=sec.Target(runtime="torch"),
        **options,
    )

    models = {"original": cell, "secateurs": result.model}
    if not quick:
        cut = models["magnitude"] = by_magnitude(cell, [x[:2] for x in data[0]], rollout)
        models["magnitude, distilled"] = sec.distill(cut, cell, data, **options)
        models["from scratch"], models["without codes"] = widest(Cell, cell), Cell()
        fit(models["from scratch"], sequences, steps, weights=True)
        fit(models["without codes"], sequences, steps, weights=True, codes=False)

    names = {model: name for name, model in models.items()}

    def error_on_the_new_map(model: Cell):
        torch.manual_seed(1)
        found = torch.zeros(side, side)
        if names[model] != "without codes":
            found = fit(
                copy.deepcopy(model).requires_grad_(False), known, code_steps, weights=False
            )
            order = abs(spearmanr(found.flatten(), new_speeds.flatten()).statistic)
            print(f"Rank correlation of codes and speeds, {names[model]}: {order:.2f}")
        return rollout_error(model, test, found)

    print("Paper: an error of 3.87e-4 with codes, and 8.69e-4 without")
    scores = compare(models, error_on_the_new_map, f"Squared error over {FREE} free steps")
    print(f"Predicting zero gives {(calm := test[:, GUIDED:].square().mean().item()):.3g}")
    return scores | {"zero": calm}


if __name__ == "__main__":
    run(main, __doc__)
