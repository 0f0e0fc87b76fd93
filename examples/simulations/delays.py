"""One neuron learns delays, and knows its pattern at other speeds (Arnold, Stratton, Wiles, 2021).

The paper does not give the charge of a spike. Here it holds the mean voltage 8.5 mV above rest.
The baseline is the same neuron with the random delays that it starts from.
"""

import numpy as np
from scipy.signal import lfilter

from examples.comparison import paired, run

INPUTS, IN_PATTERN, LENGTH, PERIOD, ONSET = 2000, 500, 50, 200, 60  # times are in ms
RATE, TAU, MEAN_VOLTAGE = 0.01, 3, 8.5  # spikes in a ms; ms; mV above rest
THRESHOLD, TEST_THRESHOLD = 10, 13  # -55 and -52 mV
ALPHA, BETA, ETA = 3, 20, 0.04
TAPS, DECAY = np.arange(40), 1 - 1 / TAU


def spikes(pattern: np.ndarray, factor: float, random) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and times of one period. A negative factor reverses the pattern."""
    length = round(abs(factor) * LENGTH)
    own = ONSET + (abs(factor) * (pattern if factor > 0 else LENGTH - 1 - pattern)).astype(int)
    counts = np.full(PERIOD, INPUTS * RATE)
    counts[ONSET : ONSET + length] -= IN_PATTERN / length  # so that the total rate is constant
    times = np.arange(PERIOD).repeat(random.poisson(counts))
    is_during = (times >= ONSET) & (times < ONSET + length)
    others = random.integers(IN_PATTERN * is_during, INPUTS)
    return np.r_[:IN_PATTERN, others], np.r_[own, times]


def current(delays, variances, inputs, times) -> np.ndarray:
    """Every spike carries the same charge. What falls after the period's end starts the period."""
    shapes = np.exp(-((TAPS - delays[:, None]) ** 2) / variances[:, None])
    shapes *= MEAN_VOLTAGE / (TAU * INPUTS * RATE) / shapes.sum(1, keepdims=True)
    return np.bincount(((times[:, None] + TAPS) % PERIOD).ravel(), shapes[inputs].ravel(), PERIOD)


def learn(delays, variances, pattern, periods: int, random) -> None:
    voltage, last = MEAN_VOLTAGE, np.full(INPUTS, -np.inf)
    for _ in range(periods):
        inputs, times = spikes(pattern, 1, random)
        for now, amount in enumerate(current(delays, variances, inputs, times).tolist()):
            if (voltage := DECAY * voltage + amount) >= THRESHOLD:
                np.maximum.at(last, inputs[times <= now], times[times <= now])
                voltage, since, step = 0, now - last, ETA * (variances + 0.9) ** 2
                gap = since - delays
                delays += step * np.where(abs(gap) >= ALPHA, np.sign(gap), -1.0 * (since >= ALPHA))
                variances += step * np.where(abs(gap) >= BETA, 1, -1)
                delays.clip(1, 20, delays), variances.clip(0.1, 10, variances)
        np.maximum.at(last, inputs, times)
        last -= PERIOD


def accuracy(delays, variances, pattern, factor: float, random) -> float:
    """The share of patterns with a spike, times the share of pauses without one."""
    drive = [current(delays, variances, *spikes(pattern, factor, random)) for _ in range(101)]
    is_above = lfilter([1], [1, -DECAY], np.ravel(drive)).reshape(-1, PERIOD)[1:] >= TEST_THRESHOLD
    during = np.s_[ONSET : ONSET + round(abs(factor) * LENGTH) + 20]
    return is_above[:, during].any(1).mean() * (1 - np.delete(is_above, during, 1).any(1).mean())


def main(quick: bool) -> dict:
    factors, before, after = (0.5, 1, 1.5, -1), [], []
    for seed in range(2 if quick else 10):
        random = np.random.default_rng(seed)
        pattern = random.integers(LENGTH, size=IN_PATTERN)
        neuron = random.uniform(1, 20, INPUTS), np.full(INPUTS, 2.0), pattern
        before.append([accuracy(*neuron, factor, random) for factor in factors])
        learn(*neuron, 600 if quick else 1500, random)
        after.append([accuracy(*neuron, factor, random) for factor in factors])
    print("Paper: above 99% at 0.5 to 1.5 times the length, and next to none when reversed")
    for factor, *pair in zip(factors, np.transpose(after), np.transpose(before), strict=True):
        print(f"At {factor} times the length, trained and untrained:", paired(*pair))
    return dict(zip(factors, np.mean(after, 0), strict=True))


if __name__ == "__main__":
    run(main, __doc__)
