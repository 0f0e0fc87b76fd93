"""Noise keeps a digital network chaotic, unless the noise repeats (Redd and Obafemi-Ajayi, 2021).

A network learns the logistic map and runs on its own outputs, rounded to 14 bits. Noise spans eight
of their steps. An output counts as chaotic if its last 100 values have not come before. The paper
also has the Hénon map, and looks for repeats in the autocorrelation.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from examples.comparison import paired, run

LEVELS, LENGTH, SPAN, TAIL = 2**14, 10_000, 8, 100


def learned_map(random) -> tuple[np.ndarray, float]:
    """The network's output at every level, and its greatest error. Its last layer is fitted."""
    x = np.arange(LEVELS + 1) / LEVELS
    hidden, wanted = np.tanh(np.c_[x, x**0] @ random.normal(0, 2, (2, 16))), 3.99 * x * (1 - x)
    outputs = hidden @ np.linalg.lstsq(hidden[::16], wanted[::16], rcond=1e-9)[0]
    return LEVELS * outputs, abs(outputs - wanted).max()


def periods(outputs: np.ndarray, noise: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The length after which each run repeats, or 0 if it does not."""
    states = [starts]
    for step in range(LENGTH):
        states.append((outputs[states[-1]] + noise[step % len(noise)]).round().astype(int))
    windows = sliding_window_view(np.transpose(states), TAIL, 1)[:, ::-1]
    is_same = (windows[:, 1:] == windows[:, :1]).all(2)
    return (is_same.argmax(1) + 1) * is_same.any(1)


def main(quick: bool) -> dict:
    random, runs = np.random.default_rng(0), 20 if quick else 200
    outputs, error = learned_map(random)
    noise = random.uniform(-SPAN / 2, SPAN / 2, (LENGTH, runs))
    starts = random.integers(LEVELS // 10, LEVELS - LEVELS // 10, runs)
    fresh, silent = (periods(outputs, each, starts) == 0 for each in (noise, 0 * noise))
    print("Paper: the shorter the noise, the fewer outputs are chaotic: 3 of 10 at 4,096")
    print("Chaotic with noise that never repeats, and with none:", paired(fresh, silent))
    for length in (8192, 4096, 1024, 256, 64):
        found = periods(outputs, noise[:length], starts)
        multiples = f"{sum(found[found > 0] % length == 0)} of {sum(found > 0)}"
        print(f"Noise of {length}: {paired(found == 0, fresh)}; {multiples} periods are multiples")
    return {"error": error, "fresh": fresh.mean(), "repeating": (found == 0).mean()}


if __name__ == "__main__":
    run(main, __doc__)
