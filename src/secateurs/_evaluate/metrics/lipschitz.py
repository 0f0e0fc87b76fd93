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

_OFF, _ON, _OPEN = 0, 1, 2
_SLACK, _SAMPLES = 1e-9, 64


@dataclass(frozen=True)
class _Region:
    states: tuple[np.ndarray, ...]  # of each hidden layer's units
    walls: np.ndarray  # rows (a, b) with a x + b > 0 inside


def lipschitz_bracket(
    layers: Layers, low: np.ndarray, high: np.ndarray, norm: float, seconds: float
) -> tuple[float, float]:
    """A lower and an upper bound, which meet unless time runs out."""
    end, order = time.perf_counter() + seconds, itertools.count()
    points = np.random.default_rng(0).uniform(low, high, (_SAMPLES, len(low)))
    lower = max(_bound(layers, _states(layers, point, point), norm) for point in points)
    whole = _Region(_states(layers, low, high), np.empty((0, len(low) + 1)))
    queue = [(-_bound(layers, whole.states, norm), next(order), whole)]
    while queue and -queue[0][0] > lower and time.perf_counter() < end:
        for part in _split(layers, heapq.heappop(queue)[2], low, high):
            bound = _bound(layers, part.states, norm)
            if any(_OPEN in states for states in part.states):
                heapq.heappush(queue, (-bound, next(order), part))
            else:
                lower = max(lower, bound)
    return lower, max(lower, -queue[0][0] if queue else 0)


def _states(layers: Layers, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    """From affine bounds. The output of a unit that may go either way is a new variable."""
    centre, terms, states = (low + high) / 2, np.diag((high - low) / 2)[:, high > low], []
    for weight, bias in layers[:-1]:
        centre, terms = weight @ centre + bias, weight @ terms
        reach = np.abs(terms).sum(1)
        state = np.where(centre + reach <= 0, _OFF, np.where(centre - reach >= 0, _ON, _OPEN))
        half = np.where(state == _OPEN, (centre + reach) / 2, 0)
        centre = np.where(state == _ON, centre, half)
        terms = np.c_[terms * (state == _ON)[:, None], np.diag(half)[:, state == _OPEN]]
        states.append(state)
    return tuple(states)


def _bound(layers: Layers, states: tuple[np.ndarray, ...], norm: float) -> float:
    """Of the Jacobian's norm, by interval arithmetic. It is exact if no unit is open."""
    low = high = layers[0][0]
    for (weight, _), state in zip(layers[1:], states, strict=True):
        on, maybe = (state == _ON)[:, None], (state == _OPEN)[:, None]
        low, high = low * on + low.clip(max=0) * maybe, high * on + high.clip(0) * maybe
        plus, minus = weight.clip(0), weight.clip(max=0)
        low, high = plus @ low + minus @ high, plus @ high + minus @ low
    is_exact = not any(_OPEN in state for state in states)
    return float(np.linalg.norm(low if is_exact else np.maximum(-low, high), norm))


def _split(layers: Layers, region: _Region, low: np.ndarray, high: np.ndarray) -> list[_Region]:
    """On the first open unit, whose input is affine in the region. Empty parts are left out."""
    depth = next((n for n, states in enumerate(region.states) if _OPEN in states), None)
    if depth is None:
        return [region]
    unit = int(np.argmax(region.states[depth] == _OPEN))
    affine = np.c_[layers[0]]
    for (weight, bias), states in zip(layers[1 : depth + 1], region.states, strict=False):
        affine = weight @ (affine * (states == _ON)[:, None])
        affine[:, -1] += bias
    wall = affine[unit]

    def settled(state: int) -> _Region:
        states = tuple(each.copy() for each in region.states)
        states[depth][unit] = state
        return replace(region, states=states)

    if (length := np.linalg.norm(wall[:-1])) == 0:
        return [settled(_ON if wall[-1] > 0 else _OFF)]
    sides = {
        state: np.r_[region.walls, [sign * wall / length]] for state, sign in ((_ON, 1), (_OFF, -1))
    }
    inhabited = [state for state, walls in sides.items() if _has_room(walls, low, high)]
    if len(inhabited) == 1:
        return [settled(inhabited[0])]
    return [replace(settled(state), walls=sides[state]) for state in inhabited]


def _has_room(walls: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """A linear program has no strict inequalities, so it maximises a common slack."""
    best = linprog(
        np.r_[np.zeros(len(low)), -1],
        np.c_[-walls[:, :-1], np.ones(len(walls))],
        walls[:, -1],
        bounds=np.c_[np.r_[low, -math.inf], np.r_[high, 1]],
    )
    # If the solver fails, the region stays, so that the upper bound holds.
    return not best.success or -best.fun > _SLACK
