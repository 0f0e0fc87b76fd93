import copy
import warnings

import pytest
import torch
from battery import check_onnx
from nets import enlivened, mlp, same_weights, shrink, size
from oracle import gap, masked

import secateurs as sec

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:The model's config cannot describe")

TEXT = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "intermediate_size": 96,
}
T5 = {
    "d_model": 64,
    "d_kv": 8,
    "d_ff": 96,
    "num_layers": 2,
    "num_heads": 8,
    "decoder_start_token_id": 0,
}
BART = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 8, "ffn_dim": 96}.items()
}
GENERATORS = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 8}),
    "grouped_query": ("LlamaForCausalLM", SIZES | {"num_key_value_heads": 4}),
    "multi_query": ("LlamaForCausalLM", SIZES | {"num_key_value_heads": 1}),
    "head_norms": ("Qwen3ForCausalLM", SIZES | {"num_key_value_heads": 2, "head_dim": 16}),
    "fused_by_head": ("GPTNeoXForCausalLM", SIZES),
    "fused_and_uneven": ("Phi3ForCausalLM", SIZES | {"num_key_value_heads": 4}),
    "t5": ("T5ForConditionalGeneration", T5),
    "bart": ("BartForConditionalGeneration", BART | {"d_model": 64, "max_position_embeddings": 40}),
}
MODELS = GENERATORS | {"bert": ("BertForSequenceClassification", SIZES)}


def build(name):
    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    return enlivened(kind(kind.config_class(**TEXT, **MODELS[name][1])))


def inputs_for(model, count=2, length=7):
    ids = torch.randint(3, 50, (count, length))
    return {"input_ids": ids} | (
        {"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {}
    )


def generated_logits(model, **options):
    """At another batch size and length than any example's, with padding."""
    ids = torch.randint(3, 50, (3, 11), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(11) >= torch.tensor([[0], [2], [4]])).long()
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True}
    output = model.generate(
        ids, attention_mask=mask, return_dict_in_generate=True, **settings, **options
    )
    return torch.stack(output.logits)


@pytest.mark.parametrize("name", GENERATORS)
def test_generation_with_a_cache_equals_the_masked_original(name):
    model = build(name)
    result = sec.prune(model, inputs_for(model))
    assert any("attn" in key.lower() or "attention" in key.lower() for key in result.plan.kept)
    assert size(result.model) < 0.7 * size(model)
    expected = generated_logits(masked(model, result.plan), use_cache=False)
    torch.testing.assert_close(
        generated_logits(result.model, use_cache=True), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_branch_that_fills_the_cache_is_never_removed(use_cache, quick_timing):
    model = build("gpt2")
    model.config.use_cache = use_cache
    with pytest.raises(sec.BudgetError) as caught:
        shrink(model, [inputs_for(model, 20)], macs=1e-6)
    best = caught.value.best
    assert any(".mlp." in key for key in best.plan.removed)
    assert not any(".attn." in key for key in best.plan.removed)
    cached, uncached = (generated_logits(best.model, use_cache=flag) for flag in (True, False))
    torch.testing.assert_close(cached, uncached)


def check_opens(result, folder):
    result.model.save_pretrained(folder)
    opened = type(result.model).from_pretrained(folder)
    inputs = inputs_for(opened, 3, 9)
    assert torch.equal(opened(**inputs).logits, result.model(**inputs).logits)


@pytest.mark.parametrize("name", MODELS)
def test_a_uniform_cut_opens_with_from_pretrained(name, tmp_path):
    model = build(name)
    config, inputs = copy.deepcopy(model.config), inputs_for(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = sec.prune(model, inputs, uniform=True)
    assert size(result.model) < 0.92 * size(model)
    assert gap(model, result, inputs) < 1e-5
    assert model.config == config
    check_opens(result, tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "grouped_query", "bert"])
def test_a_uniform_shrink_opens_with_from_pretrained(name, tmp_path, quick_timing):
    model = build(name)
    result = shrink(model, [inputs_for(model, 60)], params=0.6, uniform=True)
    assert size(result.model) <= 0.6 * size(model)
    check_opens(result, tmp_path)


def test_the_config_is_updated_where_it_happens_to_fit_and_the_user_told_where_not(tmp_path):
    model = build("bert")
    with pytest.warns(UserWarning, match="from_pretrained will not open"):
        result = sec.prune(model, inputs_for(model), remove=0.3)
    assert "uniform=True" in str(result.report)
    result = sec.prune(model, inputs_for(model), remove=0.25)
    assert (result.model.config.hidden_size, result.model.config.num_attention_heads) == (48, 6)
    check_opens(result, tmp_path)


def test_uniform_needs_a_config():
    with pytest.raises(sec.SecateursError, match="no such config"):
        sec.prune(mlp(2, 4, 2), torch.randn(1, 2), uniform=True)


def test_trainer_then_save_and_load(tmp_path):
    model = build("gpt2")
    result = sec.prune(model, inputs_for(model), uniform=True)
    before = copy.deepcopy(result.model)
    data = [{"input_ids": ids, "labels": ids} for ids in inputs_for(model, 8)["input_ids"]]
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, report_to=[], use_cpu=True
    )
    transformers.Trainer(result.model, arguments, train_dataset=data).train()
    assert not same_weights(result.model, before)

    result.save(tmp_path / "small")
    loaded = sec.load(tmp_path / "small", build("gpt2"))
    assert same_weights(loaded, result.model)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert loaded.config.n_embd == result.model.config.n_embd < 64
    result.model.eval()
    check_onnx(result, inputs_for(model, 3, 12), tmp_path / "small")


def test_padding_does_not_reach_the_statistics(quick_timing):
    model, ids = build("bert"), torch.randint(3, 50, (60, 8))
    mask = (torch.arange(8) < torch.randint(2, 9, (60, 1))).long()
    first, second = (
        shrink(model, {"input_ids": ids.where(mask == 1, pad), "attention_mask": mask}, macs=0.5)
        for pad in (0, 7)
    )
    assert same_weights(first.model, second.model)
