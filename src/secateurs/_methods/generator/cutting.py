"""The module that an edit leaves, and the vocabularies that the search may choose from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from secateurs._data.decoders import Passage, matrix_of, weight_keys
from secateurs._data.models import save_weights, stored_tensors, throwaway
from secateurs._data.scratch import Scratch
from secateurs._fit.decoder.stack import Stack, narrowing
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Cut, Plan, extended
from secateurs._graph.surgery.token_tables import KeptVocabulary
from secateurs._methods.generator.decisions import DecoderEdit
from secateurs._methods.vocabulary.pieces import read_pieces
from secateurs._methods.vocabulary.ranking import rank_tokens
from secateurs._store.plan_file import attached

_VOCABULARIES = 12
_NATS_EACH_DROPPED = 20  # about what a token's probability loses when its logit is the floor


def cut_model(
    model: nn.Module,
    stack: Stack,
    orders: Mapping[int, list[int]],
    edit: DecoderEdit,
    refitted: Mapping[str, Tensor],
) -> tuple[nn.Module, Plan]:
    """Return a model that shares its uncut tensors with the original, and its plan."""
    cut, small = Cut(), throwaway(model).eval()
    for number, width in edit.widths.items():
        units = sorted(orders[number][:width])
        part = narrowing(stack.blocks[number], stack.shapes[number], units, stack.paths[number])
        cut.kept.update(part.kept)
        cut.integers.update(part.integers)
    for number in sorted(edit.removed):
        cut.placeholders[stack.paths[number]] = "input", stack.tuple_length
    plan = extended(attached(model), model, small, cut, apply_cut(small, cut))
    for layer, key in weight_keys(small).items():
        if key in refitted:
            matrix_of(layer).copy_(refitted[key])  # Slicing has given it memory of its own.
    if edit.tokens:
        cut = Cut(reductions=(edit.tokens,))
        plan = extended(plan, small, small, cut, apply_cut(small, cut))
    return small, plan


def with_vectors(model: nn.Module, vectors: Mapping[str, Tensor]) -> nn.Module:
    """Return a copy with the norms and biases that go with the rounded matrices."""
    model = throwaway(model)
    for key, values in vectors.items():
        parameter = model.get_parameter(key)
        parameter.data = values.to(parameter)
    return model


def with_own_weights(model: nn.Module) -> nn.Module:
    """Stop sharing weights with the original, by mapping them from a file as copy-on-write."""
    scratch = Scratch()
    save_weights(model, file := scratch.path / "weights.safetensors")
    mapped = load_file(file)
    for key, tensor in stored_tensors(model).items():
        tensor.data = mapped[key].to(tensor.device)
    return model


def vocabularies(
    stack: Stack, tokenizer: Any, passages: Sequence[Passage], probabilities: Tensor
) -> Iterator[tuple[KeptVocabulary, float]]:
    """Yield smaller vocabularies with their losses. The model's own predictions count as text."""
    rows, ids = len(probabilities), torch.cat([each.ids for each in passages])
    pieces, expected = read_pieces(tokenizer, rows), probabilities.numpy()
    ranking = rank_tokens(
        pieces, np.bincount(ids, minlength=rows) + (expected * len(ids)).round().astype(int)
    )
    paths = {module: path for path, module in stack.model.named_modules()}
    for count in np.unique(
        np.geomspace(max(ranking.least, rows / 16), rows, _VOCABULARIES).astype(int)
    )[:-1]:
        kept = np.zeros(rows, bool)
        kept[ranking.order[:count]] = True
        reduction = KeptVocabulary(
            (paths[stack.table],),
            (paths[stack.head],),
            tuple(np.flatnonzero(kept).tolist()),
            substitutes=torch.from_numpy(pieces.substitutes(kept)),
        )
        yield reduction, _NATS_EACH_DROPPED * float(expected[~kept].sum())
