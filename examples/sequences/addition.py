"""A dual recurrent network learns to add (Oliva and Lago-Fernández, 2021), and is shrunk.

Its recurrent layer only remembers. A second layer, which also sees the input, computes the answer.
The network takes one step a call, with its state passed in and out.
"""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import secateurs as sec
from examples.comparison import SHARE, by_magnitude, compare, run, tuned, widest

SEPARATOR = 10  # ends a sum, and asks for the last carry
LIVE = 0.01  # the least outgoing weight of a unit that counts as live. The paper names none.


class DualRNN(nn.Module):
    def __init__(self, memory: int = 20, readout: int = 32) -> None:
        super().__init__()
        self.write, self.keep = nn.Linear(22, memory), nn.Linear(memory, memory, bias=False)
        self.see, self.read = nn.Linear(22, readout), nn.Linear(memory, readout, bias=False)
        self.answer = nn.Linear(readout, 10)

    def forward(self, digits, state, noise: float = 0):
        drive = self.write(digits) + self.keep(state)
        state = (drive + noise * torch.randn_like(state) * state if noise else drive).tanh()
        return self.answer((self.see(digits) + self.read(state)).tanh()), state


def unrolled(model: DualRNN, streams, noise: float = 0):
    """The state's width is read from the model, so it can be cut."""
    state, answers = streams.new_zeros(streams.shape[0], model.keep.in_features), []
    for digits in streams.unbind(1):
        answer, state = model(digits, state, noise)
        answers.append(answer)
    return torch.stack(answers, 1)


def sums(count: int, length: int = 25, ends: float = 0.1):
    """Two one-hot streams of digits, the lowest first, and the digits of their sums."""
    digits, is_end = torch.randint(10, (count, length, 2)), torch.rand(count, length) < ends
    carry, wanted = 0, []
    for total in (digits.sum(2) * ~is_end).T:
        wanted.append((total + carry) % 10)
        carry = (total + carry) // 10
    digits[is_end] = SEPARATOR
    return F.one_hot(digits, 11).flatten(2).float(), torch.stack(wanted, 1)


def trained(model: DualRNN, steps: int, rate: float = 0.01) -> DualRNN:
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    streams, wanted = sums(8000)
    for step, rows in enumerate(torch.randint(8000, (steps, 32))):
        answers = unrolled(model, streams[rows], noise=min(1, 2 * step / steps))
        sparsity = sum(each.weight.abs().sum() for each in (model.write, model.keep, model.read))
        optimizer.zero_grad()
        (F.cross_entropy(answers.mT, wanted[rows]) + 4e-4 * sparsity).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
    return model.eval()


def is_exact(model: DualRNN, data):
    return (unrolled(model, data[0]).argmax(2) == data[1]).all(1)


def main(quick: bool) -> dict:
    torch.manual_seed(0)
    steps = 500 if quick else 3000
    test, validation = (sums(1000, 10 if quick else 100, ends=0) for _ in range(2))
    model, *others = tuned(
        lambda rate: trained(DualRNN(), steps, rate),
        [0.01] if quick else [0.003, 0.01, 0.03],
        lambda each: is_exact(each, validation).numpy(),
        1 if quick else 3,
    )
    print("Paper: no errors, with 2 live recurrent units")
    for each in model, *others:
        live = (torch.cat([each.keep.weight, each.read.weight]).abs().amax(0) > LIVE).sum()
        print(f"Here: {is_exact(each, test).float().mean():.1%} of sums exact, with {live}")

    data, distill_steps = sums(200 if quick else 8000), 10 if quick else 3000
    result = sec.shrink(
        model,
        data,
        methods="prune",
        params=SHARE,
        steps=distill_steps,
        forward=unrolled,
        metric=is_exact,
        eval_data=sums(500, 100, ends=0),
        target=sec.Target(runtime="torch"),
    )
    width = result.model.keep.in_features
    print(f"The shrunk network keeps {width} recurrent units")
    with tempfile.TemporaryDirectory() as folder:
        # The file to deploy is one step, with the narrower state.
        result.save(folder, inputs=(torch.zeros(1, 22), torch.zeros(1, width)))

    models = {"original": model, "secateurs": result.model}
    if not quick:
        cut = models["magnitude"] = by_magnitude(model, data[0][:2], unrolled)
        models["magnitude, distilled"] = sec.distill(
            cut, model, data, steps=distill_steps, forward=unrolled
        )
        models["from scratch"] = trained(
            widest(lambda n: DualRNN(5 * n // 8 or 1, n), model), steps
        )
    return compare(models, lambda each: is_exact(each, test), "Exact sums")


if __name__ == "__main__":
    run(main, __doc__)
