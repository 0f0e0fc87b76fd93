"""The method "tokens"."""

import re
from collections import Counter

import onnx
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from machines import Machine
from nets import ResidualNet, shrink
from reduced import OwnViT, check_is_ordinary, figures, outputs, smooth_images, vision_transformer

import secateurs as sec
from secateurs._graph.surgery.merging import Merged, merge, unmerge
from secateurs._graph.surgery.token_reduction import TokenReduction
from secateurs._methods.tokens.schedules import schedule, work_share

pytestmark = [
    pytest.mark.usefixtures("quick_timing"),
    pytest.mark.filterwarnings("ignore:.*config"),
]


@given(st.integers(3, 20), st.integers(0, 2), st.data())
def test_merging_keeps_the_sum_of_the_tokens_and_knows_where_each_went(tokens, protected, data):
    count = data.draw(st.integers(protected + 1, tokens))
    x = first = torch.randn(2, tokens, 4)
    state = Merged(torch.ones(2, tokens), torch.arange(tokens).expand(2, -1))
    for each in ((tokens + count) // 2, count):
        if each < x.shape[1]:
            x, state = merge(
                x, torch.randn_like(x), torch.rand(x.shape[:2]), state, each, protected
            )
    assert x.shape == (2, count, 4)
    assert torch.equal(x[:, :protected], first[:, :protected])
    torch.testing.assert_close((x * state.sizes[..., None]).sum(1), first.sum(1))
    torch.testing.assert_close(unmerge(x, state.homes).sum(1), first.sum(1))


@pytest.mark.parametrize("kind", ["hf", "timm", "torchvision", "own"])
def test_merging_equal_tokens_changes_nothing(kind):
    """A merged token must draw the attention of all those that it stands for."""
    model = vision_transformer(kind)
    for name, weight in model.named_parameters():
        if "pos" in name:
            weight.data.zero_()
    images = torch.randn(2, 3, 8, 4).repeat(1, 1, 4, 8)
    images[:, :, :4, :8] = torch.randn(2, 3, 4, 8)
    blocks = [
        path for path, _ in model.named_modules() if re.search(r"(blocks|layers?)[._]\d$", path)
    ]
    leading = int(kind != "own")
    with torch.no_grad():
        expected = outputs(model, images)
        counts = tuple(leading + each for each in (64, 20, 8))
        TokenReduction(tuple(blocks), counts, leading, leading, bool(leading)).apply(model)
        torch.testing.assert_close(outputs(model, images), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["hf", "timm", "torchvision", "dinov2", "own"])
def test_a_vision_transformer_meets_its_budget_with_fewer_tokens(kind, tmp_path):
    model, images = vision_transformer(kind), smooth_images(24)
    result = shrink(model, images, macs=0.65, methods=["tokens"])
    report = figures(result)
    assert 0.55 < report["candidate"]["macs"] / report["original"]["macs"] <= 0.65
    assert report["output_error"] < 0.2
    assert re.match(r"By merging, 6[45] tokens fall to \d+", report["compression"]["changes"][0])
    if kind == "timm":
        check_is_ordinary(result, model, images[:3], tmp_path)
        again = sec.prune(result.model, images[:2], remove=0.25)
        assert figures(again)["candidate"]["params"] < 0.8 * report["candidate"]["params"]
        assert again.model(images).shape == (24, 5)


@pytest.mark.slow
def test_attention_stays_fused_and_in_int8(monkeypatch, tmp_path):
    Machine(monkeypatch).by_macs = True
    model = vision_transformer("hf")
    result = sec.shrink(
        model, smooth_images(24), speedup=3.8, methods=["tokens", "int8"], progress=False
    )
    assert figures(result)["compression"]["methods"] == ["tokens", "int8"]
    assert figures(result)["output_error"] < 0.2
    result.save(tmp_path)
    operators = Counter(node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node)
    assert operators["MultiHeadAttention"] == 3
    assert operators["MatMulInteger"] >= 18


def bert(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return kind(transformers.BertConfig(vocab_size=50, intermediate_size=128, **sizes)).eval()


def texts(count, length):
    mask = torch.arange(length) < torch.randint(4, length + 1, (count, 1))
    return {"input_ids": torch.randint(50, (count, length)) * mask, "attention_mask": mask.long()}


def test_a_text_classifier_skips_the_rows_that_nothing_reads_and_loses_nothing(tmp_path):
    model = bert(transformers.BertForSequenceClassification)
    result = shrink(model, [texts(16, 12)], macs=0.75, methods=["tokens"], target=sec.Target())
    longer = texts(3, 20)
    with torch.no_grad():
        torch.testing.assert_close(outputs(result.model, longer), outputs(model, longer))
    check_is_ordinary(result, model, longer, tmp_path)


@pytest.mark.parametrize(
    ("make", "inputs", "reason"),
    [
        (lambda: bert(transformers.BertForTokenClassification), texts(8, 12), "need every token"),
        (lambda: OwnViT(dense=True), smooth_images(8), "need every token"),
        (ResidualNet, smooth_images(8), "no blocks with attention"),
    ],
)
def test_a_model_that_it_does_not_suit_gets_the_reason(make, inputs, reason):
    assert reason in repr(sec.inspect(make(), inputs)).partition("tokens: does not apply")[2]
    with pytest.raises(sec.SecateursError, match=f"'tokens' does not suit.*{reason}"):
        shrink(make(), [inputs], macs=0.8, methods=["tokens"])


@given(st.floats(0.3, 0.95), st.sampled_from([0.7, 1, 2]))
def test_a_schedule_falls_and_leaves_the_share_that_was_asked(share, delay):
    counts = schedule(197, 1, 12, share, delay)
    assert counts[0] == 197
    assert [*counts] == sorted(counts, reverse=True)
    assert share - 0.01 < work_share(counts) <= share


def test_skipped_rows_are_computed_for_a_caller_who_asks_for_them():
    model = bert(transformers.BertForSequenceClassification)
    model.set_attn_implementation("eager")
    small, inputs = shrink(model, [texts(16, 12)], macs=0.75, methods=["tokens"]).model, texts(3, 9)
    for call in (
        lambda each: each(**inputs, output_hidden_states=True).hidden_states,
        lambda each: each(**inputs, output_attentions=True).attentions,
        lambda each: each.bert(**inputs).last_hidden_state,
    ):
        torch.testing.assert_close(call(small), call(model))


def test_no_rows_are_skipped_that_the_model_returns_and_only_forward_leaves_out():
    with pytest.raises(sec.SecateursError, match="own outputs may need every token"):
        options = {"methods": ["tokens"], "forward": lambda model, **x: model(**x).pooler_output}
        shrink(bert(transformers.BertModel), [texts(16, 12)], macs=0.75, **options)


def test_merged_tokens_refuse_masks_and_hidden_states_and_are_unmerged_for_a_backbone():
    model, images = vision_transformer("hf"), smooth_images(24)
    small = shrink(model, images, macs=0.65, methods=["tokens"]).model
    assert small.vit(images).last_hidden_state.shape == (24, 65, 32)
    for each in (small, small.vit):
        with pytest.raises(sec.SecateursError, match="merges tokens"):
            each(images, output_hidden_states=True)
    mask = torch.ones(24, 65, dtype=torch.long)
    with pytest.raises(sec.SecateursError, match="no mask fits"):
        small(images, attention_mask=mask.tril(30))
    with pytest.raises(sec.BudgetError):
        shrink(model, {"pixel_values": images, "attention_mask": mask}, macs=0.65, methods="tokens")
