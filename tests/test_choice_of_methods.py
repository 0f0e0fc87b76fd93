"""When a search pays for the layers' statistics. Its predictions and timings are made up."""

from types import SimpleNamespace as Fake

import pytest

from secateurs._costs.budget import Budget
from secateurs._runtimes.timing import Timing
from secateurs._search.allocator import Allocation
from secateurs._search.within_costs import WithinCosts


def uncut(speedup, divergence):
    timing = Fake(candidate=Timing(1 / speedup, 1 / speedup, speedup, (speedup, speedup)))
    parts = {"allocation": Allocation({}), "artifact": Fake(size=1), "readings": None}
    return Fake(timing=timing, divergence=divergence, **parts)


def search(resize_loss, is_thorough=False):
    """Return a search of a large job, and the list of its allocations that need statistics."""

    def allocate(request):
        if "prune" in request.left_out:
            return Allocation({}, {"resolution": resize_loss or 0}, fits=resize_loss is not None)
        slow.append(request)
        return Allocation({}, {"prune": 0.01})

    slow = []
    allocator = Fake(
        first_corrections={"prune": 2, "resolution": 1},
        slow_methods=frozenset({"prune"}),
        has_quick_methods=True,
        is_thorough=is_thorough,
        allocate=allocate,
    )
    evaluator = Fake(
        pace=Fake(clock=Fake(is_limited=False), allows=lambda *_: True),
        timer=Fake(latency=lambda _: None, original=None),
        baseline=Fake(calibration=Fake(is_large=lambda _: True), analysis=None),
    )
    return WithinCosts(allocator, evaluator, Budget(speedup=5)), slow


def test_statistics_are_not_collected_for_a_precision_that_the_next_one_beats():
    objective, slow = search(resize_loss=0.08)
    coarse, gentler = uncut(2, 0.05), uncut(1.9, 0.01)
    assert objective.needs_gentler([coarse])
    assert objective.needs_gentler([coarse, gentler])
    assert not slow
    assert "Cutting weights was not tried" in objective.notes[0]


@pytest.mark.parametrize(
    ("resize_loss", "is_thorough"),
    [(0.2, False), (None, False), (0.08, True)],
    ids=["a resize loses much", "no resize is fast enough", "pruning was named"],
)
def test_pruning_is_weighed_where_a_resize_will_not_do(resize_loss, is_thorough):
    objective, slow = search(resize_loss, is_thorough)
    objective.needs_gentler([uncut(2, 0.05), uncut(1.9, 0.01)])
    assert slow
    assert not objective.notes


def test_no_more_layers_go_back_to_float_once_that_loses_more():
    objective, _ = search(resize_loss=0.05)
    assert not objective.needs_gentler([uncut(2, 0.01), uncut(1.9, 0.02)])
