"""Bounds on the Lipschitz constant of a ReLU network on a box, by branch and bound.

Bhowmick, D'Souza and Srinivasa Raghavan, LipBaB: Computing Exact Lipschitz Constant of ReLU
Networks (2021).
"""

import heapq
import itertools
import math
import time
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linprog

Layers = list[tuple[np.ndarray, np.ndarray]]  # weights and biases, with a ReLU between each two

_OFF, _ON, _UNSTABLE = 0, 1, 2
_SLACK, _SAMPLES = 1e-9, 64


@dataclass(frozen=True)
class _Region:
    states: tuple[np.ndarray, ...]  # of each hidden layer's units
    halfspaces: np.ndarray  # rows (a, b) with a x + b > 0 inside


def lipschitz_bracket(
    layers: Layers, low: np.ndarray, high: np.ndarray, norm: float, seconds: float
) -> tuple[float, float]:
    """Return a lower and an upper bound, which are equal unless time runs out."""
    end, order = time.perf_counter() + seconds, itertools.count()
    points = np.random.default_rng(0).uniform(low, high, (_SAMPLES, len(low)))
    lower = max(_bound(layers, _states(layers, point, point), norm) for point in points)
    whole = _Region(_states(layers, low, high), np.empty((0, len(low) + 1)))
    queue = [(-_bound(layers, whole.states, norm), next(order), whole)]
    while queue and -queue[0][0] > lower and time.perf_counter() < end:
        for part in _split(layers, heapq.heappop(queue)[2], low, high):
            bound = _bound(layers, part.states, norm)
            if any(_UNSTABLE in states for states in part.states):
                heapq.heappush(queue, (-bound, next(order), part))
            else:
                lower = max(lower, bound)
    return lower, max(lower, -queue[0][0] if queue else 0)


def _states(layers: Layers, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    """Find which ReLUs are off, on or unstable on a box, by affine arithmetic."""
    centre, terms, states = (low + high) / 2, np.diag((high - low) / 2)[:, high > low], []
    for weight, bias in layers[:-1]:
        centre, terms = weight @ centre + bias, weight @ terms
        radius = np.abs(terms).sum(1)
        state = np.where(centre + radius <= 0, _OFF, np.where(centre - radius >= 0, _ON, _UNSTABLE))
        half = np.where(state == _UNSTABLE, (centre + radius) / 2, 0)
        centre = np.where(state == _ON, centre, half)
        terms = np.c_[terms * (state == _ON)[:, None], np.diag(half)[:, state == _UNSTABLE]]
        states.append(state)
    return tuple(states)


def _bound(layers: Layers, states: tuple[np.ndarray, ...], norm: float) -> float:
    """Bound the Jacobian's norm by interval arithmetic. It is exact if no ReLU is unstable."""
    low = high = layers[0][0]
    for (weight, _), state in zip(layers[1:], states, strict=True):
        on, maybe = (state == _ON)[:, None], (state == _UNSTABLE)[:, None]
        low, high = low * on + low.clip(max=0) * maybe, high * on + high.clip(0) * maybe
        plus, minus = weight.clip(0), weight.clip(max=0)
        low, high = plus @ low + minus @ high, plus @ high + minus @ low
    is_exact = not any(_UNSTABLE in state for state in states)
    return float(np.linalg.norm(low if is_exact else np.maximum(-low, high), norm))


def _split(layers: Layers, region: _Region, low: np.ndarray, high: np.ndarray) -> list[_Region]:
    """Split a region on its first unstable ReLU, and return the parts that are not empty."""
    depth = next((n for n, states in enumerate(region.states) if _UNSTABLE in states), None)
    if depth is None:
        return [region]
    unit = int(np.argmax(region.states[depth] == _UNSTABLE))
    affine = np.c_[layers[0]]
    for (weight, bias), states in zip(layers[1 : depth + 1], region.states, strict=False):
        affine = weight @ (affine * (states == _ON)[:, None])
        affine[:, -1] += bias
    boundary = affine[unit]

    def fixed(state: int) -> _Region:
        states = tuple(each.copy() for each in region.states)
        states[depth][unit] = state
        return replace(region, states=states)

    if (length := np.linalg.norm(boundary[:-1])) == 0:
        return [fixed(_ON if boundary[-1] > 0 else _OFF)]
    sides = {
        state: np.r_[region.halfspaces, [sign * boundary / length]]
        for state, sign in ((_ON, 1), (_OFF, -1))
    }
    feasible = [state for state, halfspaces in sides.items() if _is_feasible(halfspaces, low, high)]
    if len(feasible) == 1:
        return [fixed(feasible[0])]
    return [replace(fixed(state), halfspaces=sides[state]) for state in feasible]


def _is_feasible(halfspaces: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Return whether a region has an interior, by maximising its inequalities' common slack."""
    best = linprog(
        np.r_[np.zeros(len(low)), -1],
        np.c_[-halfspaces[:, :-1], np.ones(len(halfspaces))],
        halfspaces[:, -1],
        bounds=np.c_[np.r_[low, -math.inf], np.r_[high, 1]],
    )
    # If the solver fails, the region stays, so that the upper bound holds.
    return not best.success or -best.fun > _SLACK
