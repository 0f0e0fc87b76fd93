"""A recurrent network learns to copy by target propagation (Dai and Chin, 2021), and is shrunk.

No gradient passes through time. A learned inverse of the recurrence carries a target for the state
backwards instead. The network reads 10 symbols, waits for a cue, and repeats them.
"""

from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import SHARE, compare, descend, magnitude_rows, paired, run, widest

SYMBOLS, BLANK, CUE = 8, 8, 9
BATCH, TARGET_STEP, INVERSE_ALONE = 20, 0.1, 1000


class Copier(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.rnn, self.head = nn.RNN(10, width, batch_first=True), nn.Linear(width, 9)
        nn.init.orthogonal_(self.rnn.weight_hh_l0)
        nn.init.orthogonal_(self.rnn.weight_ih_l0)
        nn.init.zeros_(self.rnn.bias_hh_l0)
        nn.init.zeros_(self.rnn.bias_ih_l0)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0])


def sequences(count: int, length: int) -> tuple[Tensor, Tensor]:
    """`length` is both the number of symbols and the delay."""
    symbols = torch.randint(SYMBOLS, (count, length))
    shown = F.pad(symbols, (0, 2 * length), value=BLANK)
    shown[:, 2 * length - 1] = CUE
    return F.one_hot(shown, 10).float(), F.pad(symbols, (2 * length, 0), value=BLANK)


def nesterov(parameters, rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, rate, momentum=0.9, nesterov=True, fused=True)


def by_targets(model: Copier, length: int, steps: int, rate: float, inverse_rate: float) -> Copier:
    rnn, inverse = model.rnn, nn.Linear(model.rnn.hidden_size, model.rnn.hidden_size)
    nn.init.orthogonal_(inverse.weight)
    forwards = nesterov(model.parameters(), rate)
    backwards = nesterov(inverse.parameters(), inverse_rate)
    for step in range(steps):
        x, wanted = sequences(BATCH, length)
        with torch.no_grad():
            states = rnn(x)[0].transpose(0, 1)
        before, wanted = F.pad(states[:-1], (0, 0, 0, 0, 1, 0)), wanted.T
        drive = F.linear(x.transpose(0, 1), rnn.weight_ih_l0)
        recalled = (drive.detach() + inverse(states)).tanh()
        descend(backwards, len(states) * F.mse_loss(recalled, before))
        if step < INVERSE_ALONE:
            continue
        logits = model.head(states)
        with torch.no_grad():
            slope = (logits.softmax(2) - F.one_hot(wanted, 9)) @ model.head.weight
            targets, offset = states - TARGET_STEP * slope, drive + inverse.bias
            targets[:-1] -= (drive + inverse(states)).tanh()[1:]
            for t in range(len(states) - 1, 0, -1):
                targets[t - 1] += offset[t].addmm(targets[t], inverse.weight.T).tanh()
        again = (drive + rnn.bias_ih_l0 + F.linear(before, rnn.weight_hh_l0, rnn.bias_hh_l0)).tanh()
        error = F.cross_entropy(logits.flatten(0, 1), wanted.flatten())
        descend(forwards, error + len(states) * F.mse_loss(again, targets))
    return model.eval()


def by_gradients(model: Copier, length: int, steps: int, rate: float, adam: bool) -> Copier:
    optimizer = (partial(torch.optim.Adam, fused=True) if adam else nesterov)(
        model.parameters(), rate
    )
    for _ in range(steps):
        x, wanted = sequences(BATCH, length)
        descend(optimizer, F.cross_entropy(model(x).mT, wanted), clip=float(adam))
    return model.eval()


@torch.no_grad()
def is_exact(model: Copier, data: tuple) -> Tensor:
    return (model(data[0]).argmax(2) == data[1]).all(1).float()


def best_settings(train, choices, validation: tuple) -> tuple:
    """Those with the lowest loss after 3,000 batches."""

    def loss(settings: tuple) -> float:
        logits = train(Copier(), validation[1].shape[1] // 3, 3000, *settings)(validation[0])
        return F.cross_entropy(logits.mT, validation[1]).nan_to_num(100).item()

    losses = {settings: loss(settings) for settings in choices}
    print(f"Validation losses {train.__name__}:", {k: round(v, 3) for k, v in losses.items()})
    return min(losses, key=losses.get)


def radius(model: Copier) -> float:
    return torch.linalg.eigvals(model.rnn.weight_hh_l0.detach()).abs().max().item()


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    length, steps, distill_steps = (2, 3000, 500) if quick else (10, 25_000, 10_000)
    validation, test, rates = sequences(500, length), sequences(2000, length), (0.1, 0.1)
    if not quick:
        rates = best_settings(by_targets, product((0.01, 0.1, 1), (0.001, 0.1)), validation)
    model = by_targets(Copier(), length, steps, *rates)
    if not quick:
        print("Paper: 100% of the sequences, against 0% by backpropagation")
        plain = best_settings(by_gradients, product((0.001, 0.01, 0.1), [False]), validation)
        for name, settings in {"SGD": plain, "Adam": (1e-3, True)}.items():
            other = by_gradients(Copier(), length, steps, *settings)
            scores = (is_exact(each, test).numpy() for each in (model, other))
            print(f"Here, against backpropagation with {name}:", paired(*scores))

    data = sequences(1000 if quick else 50_000, length)
    shrink = partial(
        sec.shrink, model, data, methods="prune", params=SHARE, target=sec.Target(runtime="torch")
    )
    models = {"original": model, "secateurs": shrink(steps=distill_steps).model}
    if not quick:
        models["repair alone"] = shrink().model
        models |= magnitude_rows(model, data[0][:2], data, distill_steps)
        models["from scratch"] = by_targets(widest(Copier, model), length, steps, *rates)
    print("Spectral radius:", {name: round(radius(each), 2) for name, each in models.items()})
    return compare(models, lambda each: is_exact(each, test), "Exact sequences")


if __name__ == "__main__":
    run(main, __doc__)
