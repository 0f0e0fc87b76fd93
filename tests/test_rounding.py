import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secateurs._fit.rounding import Grid, balanced, block_grid, compensated, nearest


def whole_numbers(weight):
    ones = torch.ones(*weight.shape[:2], 1)
    return Grid(ones, 100 * ones, 200, weight.shape[2])


def test_squant_on_the_worked_example():
    kernels = torch.tensor([[0.4, 1.3, 2.2], [0.35, 1.05, -1], [0.25, 0.1, 3]])
    weight = kernels.T.reshape(1, 1, 9)
    codes = balanced(weight, whole_numbers(weight), taps=3) - 100
    assert codes.view(3, 3).T.tolist() == [[1, 1, 2], [1, 1, -1], [0, 0, 3]]


@given(st.sampled_from([1, 3, 9]), st.integers(1, 40), st.integers(0, 99))
def test_squant_bounds_the_error_of_weights_kernels_and_outputs(taps, channels, seed):
    weight = 5 * torch.randn(2, 3, taps * channels, generator=torch.Generator().manual_seed(seed))
    errors = balanced(weight, whole_numbers(weight), taps) - 100 - weight
    assert errors.abs().max() < 1
    assert errors.unflatten(2, (taps, -1)).sum(2).abs().max() <= 1.001
    assert errors.sum(2).abs().max() <= 0.501


def test_compensation_is_plain_rounding_for_independent_inputs():
    weight = torch.randn(2, 5, 70)
    grid = block_grid(weight, 4, 32, torch.ones(2, 70))
    gram = torch.diag_embed(torch.rand(2, 70) + 0.1)
    assert torch.equal(compensated(weight, grid, gram, 0.01), nearest(weight, grid))


def test_compensation_lowers_the_error_on_correlated_inputs():
    weight = torch.randn(1, 20, 150)
    x = torch.randn(2000, 15) @ torch.randn(15, 150) + 0.3 * torch.randn(2000, 150)
    grid = block_grid(weight, 4, 32, x.square().mean(0)[None])
    codes = compensated(weight, grid, (x[:1000].T @ x[:1000])[None], 0.01), nearest(weight, grid)
    careful, plain = ((x[1000:] @ (grid.values(each) - weight)[0].T).std() for each in codes)
    assert careful < 0.5 * plain
    assert 0 <= codes[0].min() <= codes[0].max() <= 15


@pytest.mark.parametrize("scale", [0, 1e-3, 100])
def test_eight_bits_are_within_a_step_at_any_scale(scale):
    weight = scale * torch.randn(1, 4, 50)
    grid = block_grid(weight, 8, 32, torch.ones(1, 50))
    assert (grid.values(nearest(weight, grid)) - weight).abs().max() <= grid.step.max()
