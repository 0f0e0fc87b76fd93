"""compressed-tensors checkpoints, read back through transformers."""

import copy
import json
from functools import partial

import language_models as lm
import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_generator_folders import run_readme
from typer.testing import CliRunner

import secateurs as sec
from secateurs._cli import app

VLLM = sec.Target(runtime="vllm", new_tokens=8, prompt_tokens=16)
FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


@pytest.fixture(autouse=True)
def _short_answers(monkeypatch):
    monkeypatch.setattr("secateurs._audit.generation._ANSWER_TOKENS", 4)


def shrink(model, **options):
    options = {"tokenizer": lm.byte_level_tokenizer(), "progress": False} | options
    return sec.shrink(model, lm.chats(40), target=VLLM, **options)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", "bfloat16"), ("qwen3", "float16"), ("gemma2", "float32")]
)
def test_the_folder_is_a_checkpoint_with_the_reported_divergence(
    kind, dtype, tmp_path, monkeypatch
):
    model = lm.decoder(kind, width=128, tie_word_embeddings=kind != "qwen3").to(
        getattr(torch, dtype)
    )
    limit = 0.33 + 0.09 * (kind == "qwen3")
    result = shrink(model, size_mb=limit, eval_data=(texts := lm.texts(4, 20, seed=5)))
    result.save(tmp_path)
    report = result.report.to_dict()
    assert "speedup" not in report and "not timed" in str(result.report)
    assert sum(x.stat().st_size for x in tmp_path.glob("*.safetensors")) < limit * 1e6

    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    groups = config["config_groups"].values()
    assert {each["weights"]["num_bits"] for each in groups} == {4, 8} and "lm_head" in config[
        "ignore"
    ]
    for layers in (each["targets"] for each in groups):
        for names in FUSED:
            assert (
                len({frozenset(x[:15] for x in layers if x.endswith(name)) for name in names}) == 1
            )

    assert divergence_of(tmp_path, model, texts) == pytest.approx(report["divergence"], rel=0.02)
    assert divergence_of(tmp_path, model, texts) < divergence(to_nearest(model), model, texts)
    assert isinstance(run_readme(tmp_path, "pipeline", monkeypatch, prompt="Hi")["answer"], str)


@torch.no_grad()
def to_nearest(model):
    """Round the blocks' layers plainly to 4 bits, in groups of 64."""
    model = copy.deepcopy(model).float()
    for weight in (x for x in model.model.layers.parameters() if x.ndim == 2):
        step = weight.view(-1, 64).abs().amax(1, keepdim=True) / 7
        weight.view(-1, 64).div_(step).round_().mul_(step)
    return model


def divergence_of(folder, model, texts):
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return divergence(opened, model, texts)


def divergence(opened, model, texts):
    terms = []
    for text in texts:
        ids = torch.tensor([lm.byte_level_tokenizer().encode(text)[:-1]])
        old, new = (x(ids).logits[0].log_softmax(1) for x in (model.float(), opened))
        terms.append((old.exp() * (old - new)).sum(1))
    return torch.cat(terms).mean().item()


def with_experts(kind="mixtral"):
    counts = {"num_local_experts": 4} if kind == "mixtral" else {"num_experts": 4}
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    return lm.decoder(kind, num_experts_per_tok=2, **counts, **sizes)


@pytest.mark.parametrize(
    ("make", "methods", "name", "dtype"),
    [
        (lm.decoder, "int8", "model.layers.0.mlp.up_proj.weight", torch.int8),
        (lm.decoder, "float8", "model.layers.0.mlp.up_proj.weight", torch.float8_e4m3fn),
        (with_experts, "auto", "model.layers.1.block_sparse_moe.experts.3.w3.weight_packed", None),
        (
            partial(with_experts, "qwen2_moe"),
            "float8",
            "model.layers.1.mlp.experts.3.up_proj.weight",
            torch.float8_e4m3fn,
        ),
    ],
)
def test_named_schemes_and_experts_are_stored_as_servers_read_them(
    make, methods, name, dtype, tmp_path
):
    model, texts = make(), lm.texts(4, 20, seed=5)
    result = shrink(model, methods=methods, eval_data=texts)
    result.save(tmp_path)
    stored = load_file(tmp_path / "model-00001-of-00001.safetensors")
    assert stored[name].dtype == (dtype or torch.int32)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert {"input_activations" in x for x in groups["config_groups"].values()} == {bool(dtype)}
    reported = result.report.to_dict()["divergence"]
    assert 0 < reported < 0.05
    assert divergence_of(tmp_path, model, texts) == pytest.approx(reported, rel=0.05)


def test_max_drop_gives_a_smaller_checkpoint_within_it():
    report = shrink(lm.decoder(width=128), max_drop=0.002).report.to_dict()
    assert report["divergence"] <= 0.002 and "frontier" not in report
    assert report["candidate"]["size_mb"] < 0.65 * report["original"]["size_mb"]


def test_the_command_line_keeps_the_config_and_audits_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lm.decoder(width=128, a_field_of_the_future=7).save_pretrained("source")
    lm.byte_level_tokenizer().save_pretrained("source")
    (tmp_path / "texts.txt").write_text("\n".join(lm.texts(60)))
    flags = "--data texts.txt --new-tokens 8 --prompt-tokens 16 --json"
    ended = CliRunner().invoke(app, f"shrink hf:source --runtime vllm {flags} -o small")
    assert ended.exit_code == 0, ended.output
    assert json.loads((tmp_path / "small/config.json").read_text())["a_field_of_the_future"] == 7
    ended = CliRunner().invoke(app, f"audit hf:source small --max-drop 0.2 {flags}")
    assert ended.exit_code == 0, ended.output
    report = json.loads(ended.stdout)
    assert "speedup" not in report and report["divergence"] > 0


def test_what_a_checkpoint_cannot_give_is_refused():
    for options, message in [
        ({"speedup": 2}, "Nothing is timed"),
        ({"params": 0.5}, "only quantized"),
    ]:
        with pytest.raises(sec.SecateursError, match=message):
            shrink(lm.decoder(), **options)
    with pytest.raises(sec.SecateursError, match="Linear layers"):
        shrink(lm.decoder("gpt2"))
    with pytest.raises(sec.SecateursError, match="experts in W8A8"):
        shrink(with_experts(), methods="int8")
