"""Block types: their bytes against the gguf package's own reader, and rounding onto them."""

import gguf
import numpy as np
import pytest
import torch

from secateurs._fit.rounding import compensation, held_out_damping, with_compensation
from secateurs._fit.weight_types import Rounded, WeightType, to_nearest
from secateurs._runtimes.llamacpp.packing import TYPES as GGUF_TYPES
from secateurs._runtimes.llamacpp.packing import packed
from secateurs._runtimes.onnxruntime.cached.weights import TYPES as ONNX_TYPES

CODEBOOKS, TYPES = (tuple(x for x in GGUF_TYPES if bool(x.codec) == has) for has in (True, False))


def named(types):
    return pytest.mark.parametrize("kind", types, ids=lambda kind: kind.name)


def correlated_inputs(columns=512):
    mixing = torch.randn(columns, columns) * torch.logspace(0, -2, columns)[:, None]
    return torch.randn(2048, columns) @ mixing * torch.rand(columns).add(0.2)


@named(TYPES)
def test_gguf_reads_back_the_very_values_that_were_rounded(kind):
    matrix = torch.randn(6, 512) * torch.rand(6, 16).repeat_interleave(32, 1)
    matrix[0], matrix[1, :32], matrix[2] = 0, 0.5, matrix[2].abs()
    rounded = to_nearest(matrix, kind, torch.ones(512))
    content = packed(rounded).numpy()
    assert content.size * 8 == kind.bits * matrix.numel()
    read = gguf.dequantize(content, gguf.GGMLQuantizationType[kind.name])
    np.testing.assert_allclose(read, rounded.values(), atol=1e-6)
    assert (rounded.values() - matrix).norm() < 2 / len(kind.levels) * matrix.norm()


@named([each for each in TYPES if each.name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1")])
def test_the_fitted_scales_beat_those_of_the_gguf_package(kind):
    matrix, stored = torch.randn(16, 256), gguf.GGMLQuantizationType[kind.name]
    theirs = gguf.dequantize(gguf.quantize(matrix.numpy(), stored), stored)
    ours = to_nearest(matrix, kind, torch.ones(256)).values()
    assert (ours - matrix).norm() < np.linalg.norm(theirs - matrix.numpy())


@named(TYPES + ONNX_TYPES)
def test_compensation_lowers_the_error_of_the_outputs(kind):
    inputs, matrix = correlated_inputs(), torch.randn(16, 512)
    gram = inputs.T @ inputs
    both = (
        to_nearest(matrix, kind, gram.diagonal()),
        with_compensation(matrix, kind, compensation(gram, kind.tile, 0.01)),
    )
    nearest, compensated = (((each.values() - matrix) @ inputs.T).norm() for each in both)
    assert compensated < 0.7 * nearest


@named(CODEBOOKS)
def test_a_codebook_has_its_bits_and_gains_from_compensation_between_its_tiles(kind):
    inputs, matrix = correlated_inputs(1024), torch.randn(16, 1024)
    gram = inputs.T @ inputs
    nearest = to_nearest(matrix, kind, gram.diagonal())
    compensated = with_compensation(matrix, kind, compensation(gram, kind.tile, 0.01))
    assert packed(compensated).numel() * 8 == kind.bits * matrix.numel()
    assert (nearest.values() - matrix).norm() < 2 / 2**kind.bits * matrix.norm()
    errors = [((each.values() - matrix) @ inputs.T).norm() for each in (nearest, compensated)]
    assert errors[1] < 0.7 * errors[0]


def test_the_damping_grows_as_the_rows_get_fewer():
    rows = correlated_inputs(128) + torch.randn(2048, 128)
    held_out = rows[1024:].T @ rows[1024:]
    many, few = (held_out_damping(rows[:n].T @ rows[:n], held_out) for n in (1024, 48))
    assert many < 0.2 < few


@named(TYPES[:6] + ONNX_TYPES[:1])
def test_with_independent_inputs_compensation_changes_nothing(kind):
    matrix, energy = torch.randn(8, 512), torch.rand(512) + 0.5
    how = compensation(energy.diag(), kind.tile, 0)
    assert torch.equal(
        with_compensation(matrix, kind, how).codes, to_nearest(matrix, kind, how.importance).codes
    )


def test_the_matrices_of_a_draft_differ_so_that_no_runtime_can_share_them():
    kind = WeightType("int4", 4.5, tuple(range(16)), 32, "zero point")
    assert (
        len({Rounded.blank(kind, 2, 64, seed).codes.numpy().tobytes() for seed in range(50)}) == 50
    )
