import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secateurs._fit.rounding import balanced, compensation, with_compensation
from secateurs._fit.weight_types import to_nearest
from secateurs._runtimes.onnxruntime.quantize.blocks import block_type

INT4 = block_type(4, 32)


def test_squant_on_the_worked_example():
    kernels = torch.tensor([[0.4, 1.3, 2.2], [0.35, 1.05, -1], [0.25, 0.1, 3]])
    weight = kernels.T.reshape(1, 1, 9)
    codes = balanced(weight, taps=3)
    assert codes.view(3, 3).T.tolist() == [[1, 1, 2], [1, 1, -1], [0, 0, 3]]


@given(st.sampled_from([1, 3, 9]), st.integers(1, 40), st.integers(0, 99))
def test_squant_bounds_the_error_of_weights_kernels_and_outputs(taps, channels, seed):
    weight = 5 * torch.randn(2, 3, taps * channels, generator=torch.Generator().manual_seed(seed))
    errors = balanced(weight, taps) - weight
    assert errors.abs().max() < 1
    assert errors.unflatten(2, (taps, -1)).sum(2).abs().max() <= 1.001
    assert errors.sum(2).abs().max() <= 0.501


def test_compensation_is_plain_rounding_for_independent_inputs():
    weight = torch.randn(2, 5, 70)
    how = compensation(torch.diag_embed(torch.rand(2, 70) + 0.1), INT4.tile, 0.01)
    plain = to_nearest(weight, INT4, how.importance)
    assert torch.equal(with_compensation(weight, INT4, how).codes, plain.codes)


def test_compensation_lowers_the_error_on_correlated_inputs():
    weight = torch.randn(1, 20, 150)
    x = torch.randn(2000, 15) @ torch.randn(15, 150) + 0.3 * torch.randn(2000, 150)
    how = compensation((x[:1000].T @ x[:1000])[None], INT4.tile, 0.01)
    both = with_compensation(weight, INT4, how), to_nearest(weight, INT4, x.square().mean(0)[None])
    careful, plain = ((x[1000:] @ (each.values() - weight)[0].T).std() for each in both)
    assert careful < 0.5 * plain
    assert both[0].codes.max() <= 15


def test_each_group_of_a_convolution_is_rounded_by_its_own_inputs():
    weight, x = torch.randn(2, 6, 45), torch.randn(2, 500, 8) @ torch.randn(2, 8, 45)
    rounded = with_compensation(weight, INT4, compensation(x.mT @ x, INT4.tile, 0.01))
    plain = to_nearest(weight, INT4, x.square().sum(1))
    errors = [(x @ (each.values() - weight).mT).std((1, 2)) for each in (rounded, plain)]
    assert (errors[0] < 0.5 * errors[1]).all()


@pytest.mark.parametrize("scale", [0, 1e-3, 100])
def test_eight_bits_are_within_a_step_at_any_scale(scale):
    weight = scale * torch.randn(1, 4, 50)
    rounded = to_nearest(weight, block_type(8, 32), torch.ones(1, 50))
    assert (rounded.values() - weight).abs().max() <= rounded.scales.step.max()
