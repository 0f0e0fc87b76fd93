from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secateurs._knapsack import knapsack
from secateurs._search.polynomial import Cost, Length
from secateurs._search.solver import LossCurve, choose_in_steps, choose_widths


@pytest.mark.parametrize(("limit", "widths"), [(8, (3, 1)), (7, (1, 2)), (10, (3, 2)), (4, None)])
def test_the_knapsack_beats_greedy_by_ratio(limit, widths):
    values = [np.cumsum([9, 5, 4]), np.cumsum([8, 7, 1])]
    costs = [np.array([[3, 6, 6]]), np.array([[2, 4, 6]])]
    picks = knapsack([each[-1] - each for each in values], costs, np.array([limit]))
    assert (picks and tuple(pick + 1 for pick in picks)) == widths


def width(group):
    return Length(0, ((group, 1),))


@pytest.mark.parametrize(("worth_of_the_33rd", "kept"), [(1, 32), (100, 33)])
def test_widths_keep_to_steps_only_where_that_loses_little(worth_of_the_33rd, kept):
    widths = np.arange(1, 65)
    losses = 64 - widths + (worth_of_the_33rd - 1) * (widths < 33)
    limits = [(Cost([(1, [width(0)])], 1), 33)]
    assert choose_in_steps([LossCurve(widths, losses)], limits, {0: 4}).tolist() == [kept]


@settings(max_examples=40)
@given(st.integers(0, 2**32 - 1), st.floats(0.1, 0.9))
def test_widths_whose_costs_multiply_come_close_to_brute_force(seed, share):
    random = np.random.default_rng(seed)
    widths = np.arange(1, 9)
    menus = [LossCurve(widths, random.uniform(0.2, 5) * (8 / widths - 1)) for _ in range(3)]
    terms = [[width(0)], [width(0), width(1)], [width(1), width(2)], [width(2)]]
    cost = Cost([(random.uniform(1, 3), term) for term in terms], 3)
    limit = share * cost(np.full(3, 8))

    def loss(chosen):
        return sum(menu.losses[each - 1] for menu, each in zip(menus, chosen, strict=True))

    best = min(loss(each) for each in product(widths, repeat=3) if cost(np.array(each)) <= limit)
    chosen = choose_widths(menus, [(cost, limit)])
    assert cost(chosen) <= limit
    assert loss(chosen) <= 1.3 * best


def test_no_group_is_narrowed_below_the_width_at_which_it_stops_saving():
    widths = np.array([2, 4, 8, 16, 24])
    menus = [LossCurve(widths, scale * (24.0 - widths)) for scale in (0.1, 1)]
    charged = {group: np.maximum(np.arange(25), 8) for group in (0, 1)}
    cost = Cost([(1, [width(0)]), (1, [width(1)])], 2).with_charges(charged)
    assert cost(np.array([2, 4])) == 16
    assert choose_widths(menus, [(cost, 24)]).tolist() == [8, 16]


def test_a_branch_goes_when_its_fixed_cost_outweighs_what_it_does():
    inner = LossCurve(np.arange(1, 5), np.array([3.0, 2, 1, 0]))
    menus = [inner, LossCurve(np.array([0, 1]), np.array([4.0, 0]), inner=(0,)), inner]
    cost = Cost([(1, [width(0), width(1)]), (20, [width(1)]), (1, [width(2)])], 3)
    assert choose_widths(menus, [(cost, 10)])[1:].tolist() == [0, 4]
    assert choose_widths(menus, [(cost, 27)])[1] == 1
