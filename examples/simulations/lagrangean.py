"""A nonlinear network of complex neurons conserves its energy (Wedemann and Plastino, 2021).

The paper is theory alone, so this integrates its equations of motion for random networks. The
baseline has the same equations without the imaginary unit, as a Hopfield network does.
"""

import numpy as np
from scipy.integrate import solve_ivp

from examples.comparison import paired, run

NEURONS, DURATION = 8, 20


def gain(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + abs(z) ** 2)


def energy(z: np.ndarray, weights: np.ndarray, drive: np.ndarray) -> float:
    sent = gain(z) * z
    return (sent.conj() @ weights @ sent).real + 2 * drive @ z.real


def force(z: np.ndarray, weights: np.ndarray, drive: np.ndarray) -> np.ndarray:
    """The right side of the paper's equation 14."""
    slope, heard = -(gain(z) ** 2), weights @ (gain(z) * z)
    return (gain(z) + abs(z) ** 2 * slope) * heard + z**2 * slope * heard.conj() + drive


def drifts(seed: int, factor: complex, input_size: float) -> tuple[float, float]:
    """The greatest change of the energy, and that of the squared norm."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(NEURONS + 1, NEURONS, 2)) @ [1, 1j]
    weights = (values[1:] + values[1:].conj().T) / NEURONS**0.5
    network, exact = (weights, input_size * random.normal(size=NEURONS)), {"rtol": 1e-11}
    path = solve_ivp(
        lambda _, z: factor * force(z, *network), (0, DURATION), values[0], atol=1e-12, **exact
    ).y.T
    return np.ptp([energy(z, *network) for z in path]), np.ptp((abs(path) ** 2).sum(1))


def main(quick: bool) -> dict:
    seeds = range(2 if quick else 20)
    free, driven, hopfield = (
        np.transpose([drifts(seed, *case) for seed in seeds])
        for case in ((-1j, 0), (-1j, 0.3), (-1, 0.3))
    )
    print("Paper: with constant inputs, the energy and the squared norm are both conserved")
    print("Change of energy, beside the baseline's:", paired(driven[0], hopfield[0]))
    print("Change of squared norm, with inputs and without:", paired(driven[1], free[1]))
    return {"energy": driven[0].max(), "norm": free[1].max(), "baseline": hopfield[0].min()}


if __name__ == "__main__":
    run(main, __doc__)
