"""A neural field finds the places where a driver stops (Ferreira and others, 2021).

It should also find those that are visited briefly but often, which the usual rule of 20 minutes
within 200 m misses. The tracks are simulated, so the places are known. A plain map of the time
spent in each cell is the control. A unit is 500 m, and there is a point every 30 s.
"""

import numpy as np
from scipy import ndimage, stats
from sklearn.cluster import AgglomerativeClustering

from examples.comparison import paired, run

CELLS, CELL, DAYS, SPEED = 96, 0.25, 10, 0.8
STEP, STRENGTH, SPREAD, THRESHOLD = 0.1, 0.05, 0.4, 0.16
GRID = np.stack(np.mgrid[:CELLS, :CELLS], -1) * CELL
# Each place's points in a visit, and the share of the days with one. The last is passed by chance.
VISITS = (80, 1), (50, 1), (60, 0.3), (12, 1), (10, 0.8), (10, 0.1)


def track(random) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points, the places that count as stops, and the number of points at each."""
    lots = random.choice(16, len(VISITS), replace=False)
    places = 3 + 6 * np.c_[lots // 4, lots % 4] + random.uniform(-1, 1, (len(VISITS), 2))
    points = [places[0]]
    for day in range(DAYS):
        for n in random.permutation(len(VISITS)):
            if day < DAYS * VISITS[n][1]:
                count = int(np.linalg.norm(places[n] - points[-1]) / SPEED)
                points += [*np.linspace(points[-1], places[n], count), *[places[n]] * VISITS[n][0]]
    times = np.prod(VISITS, 1) * DAYS
    return points + random.normal(0, 0.04, (len(points), 2)), places[:-1], times[:-1]


def bump(centre: np.ndarray, spread: float) -> np.ndarray:
    across, down = np.exp(-((GRID[:, 0, 0] - centre[:, None]) ** 2) / (2 * spread**2))
    return np.outer(across, down)


def field(points: np.ndarray) -> np.ndarray:
    middle = GRID[CELLS // 2, CELLS // 2]
    hat = np.fft.rfft2(np.fft.ifftshift(4 * bump(middle, 0.5) - 1.5 * bump(middle, 1))) * CELL**2
    u, v = np.zeros((2, CELLS, CELLS))
    for point in points:
        flow = v - u + np.fft.irfft2(hat * np.fft.rfft2(u > THRESHOLD))
        u, v = u + STEP * (flow + STRENGTH * bump(point, SPREAD)), v - STEP * flow
    return u


def time_map(points: np.ndarray) -> np.ndarray:
    """What the field would hold without its lateral weights."""
    return sum(bump(point, SPREAD) for point in points) * STEP * STRENGTH / 2


def peaks(activity: np.ndarray) -> np.ndarray:
    regions, count = ndimage.label(activity > THRESHOLD)
    return CELL * np.array(ndimage.maximum_position(activity, regions, range(1, count + 1)))


def long_stays(points: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(points, 40, 0)
    stays = windows[np.linalg.norm(windows - windows[..., :1], axis=1).max(1) < 0.4].mean(2)
    labels = (
        AgglomerativeClustering(None, linkage="single", distance_threshold=1).fit(stays).labels_
    )
    return np.array([stays[labels == each].mean(0) for each in np.unique(labels)])


def f1(found: np.ndarray, places: np.ndarray) -> float:
    hits = (np.linalg.norm(found[:, None] - places, axis=2).min(0) < 0.5).sum()
    return 2 * hits / (len(found) + len(places))


def main(quick: bool) -> dict:
    rows = []
    for seed in range(2 if quick else 30):
        points, places, times = track(np.random.default_rng(seed))
        activity = field(points)
        found = peaks(activity), long_stays(points), peaks(time_map(points))
        heights = activity[*(places / CELL).round().astype(int).T]
        rows.append([*(f1(each, places) for each in found), stats.pearsonr(heights, times)[0]])
    ours, rule, control, correlation = np.transpose(rows)
    print("Paper: the field also finds brief, frequent stops, and its bumps' heights are the times")
    print("F1, against the rule of 20 minutes:", paired(ours, rule))
    print("F1, against the map of times:", paired(ours, control))
    print(f"Heights and times correlate by {correlation.mean():.3f}")
    return {"field": ours.mean(), "rule": rule.mean(), "correlation": correlation.mean()}


if __name__ == "__main__":
    run(main, __doc__)
