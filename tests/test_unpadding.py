"""Quantized files that do no work on the padding of a batch."""

import onnx
import onnxruntime
import pytest
import torch
import transformers
from nets import Net

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")

SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 256, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}


def texts(count=48, length=12, is_padded=True):
    lengths = torch.randint(3, length + 1, (count, 1))
    mask = ((torch.arange(length) < lengths) | (not is_padded)).long()
    return {"input_ids": torch.randint(1, 50, (count, length)) * mask, "attention_mask": mask}


def with_head(head, kind="bert", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)

    def forward(net, input_ids, attention_mask):
        return head(net.encoder(input_ids, attention_mask)[0], attention_mask[..., None])

    return Net(forward, encoder=transformers.AutoModel.from_config(config)).eval()


def mean_of_the_real(tokens, mask):
    return (tokens * mask).sum(1) / mask.sum(1)


def saved(model, folder, data=None):
    target, size = sec.Target(batch_size=8), 2e-6 * sum(x.numel() for x in model.parameters())
    options = {"methods": "int8", "target": target, "progress": False}
    result = sec.shrink(model, data or texts(), size_mb=size, **options)
    result.save(folder)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def run(batch):
        return torch.tensor(session.run(None, {k: x.numpy() for k, x in batch.items()})[0])

    skips = any(x.op_type == "NonZero" for x in onnx.load(folder / "model.onnx").graph.node)
    return run, skips, " ".join(result.report.to_dict().get("notes", ()))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("head", "kind", "settings"),
    [
        (mean_of_the_real, "bert", {}),
        (lambda tokens, _: tokens[:, 0], "bert", {}),
        (lambda tokens, mask: (tokens - 5 + (mask - 1) * 1e4).amax(1), "bert", {}),
        (mean_of_the_real, "modernbert", {"local_attention": 4}),
    ],
    ids=["mean", "first", "max", "rotary, with a window"],
)
def test_any_padding_gives_the_originals_outputs(head, kind, settings, tmp_path):
    run, skips, notes = saved(model := with_head(head, kind, **settings), tmp_path)
    assert skips and "padding" not in notes
    right = texts(5, 20)
    left = {name: each.flip(1) for name, each in right.items()}
    gaps = right | {"attention_mask": right["attention_mask"] * (torch.arange(20) % 3 != 1)}
    for batch in (right, left, gaps, texts(1, 7, is_padded=False)):
        assert error(run(batch), model(**batch)) < 0.05
    # In a file that worked on the padding, its tokens would move the ranges of dynamic int8.
    longer = {name: torch.nn.functional.pad(each, (0, 9)) for name, each in right.items()}
    longer["input_ids"][:, 20:] = 7
    assert error(run(longer), run(right)) < 0.01


def test_the_report_says_that_the_vectors_of_padding_are_not_computed(tmp_path):
    run, skips, notes = saved(model := with_head(lambda tokens, _: tokens), tmp_path)
    batch = texts(5, 20)
    assert skips and "does no work on padding" in notes
    assert error(run(batch), model(**batch) * batch["attention_mask"][..., None]) < 0.05


@pytest.mark.parametrize(
    "head",
    [lambda tokens, _: tokens.mean(1), lambda tokens, _: tokens[..., 0]],
    ids=["a mean without the mask", "a score for each position"],
)
def test_padding_that_is_read_is_computed(head, tmp_path):
    run, skips, _ = saved(model := with_head(head), tmp_path)
    assert not skips
    assert error(run(batch := texts(5, 20)), model(**batch)) < 0.05


def test_a_file_for_texts_without_padding_stays_plain(tmp_path):
    assert not saved(with_head(mean_of_the_real), tmp_path, texts(is_padded=False))[1]
