"""`shrink`, `audit` and `measure` for targets that generate."""

import copy
import json
import shutil
import subprocess
import sys

import language_models as lm
import pytest
import torch
from test_generator_files import genai_greedy
from typer.testing import CliRunner

import secateurs as sec
from secateurs._audit import generation as audit
from secateurs._cli import app
from secateurs._data.decoders import Passage
from secateurs._fit.decoder.equalization import find_links, rescale
from secateurs._fit.decoder.stack import Stack
from secateurs._fit.weight_types import WeightType
from secateurs._inputs.passages import PassageReader
from secateurs._methods.generator import rounding
from secateurs._progress import Progress
from secateurs._runtimes.generation import TokenSettings
from secateurs._runtimes.llamacpp.session import open_gguf
from secateurs._runtimes.llamacpp.vocabulary import pieces_of
from secateurs._runtimes.onnxruntime.cached.session import open_decoder
from secateurs._runtimes.protocol import Runtime
from secateurs._runtimes.timing import Timing, TimingPair

SHORT = {"new_tokens": 8, "prompt_tokens": 16, "threads": 1}
GGUF, ONNX = sec.Target(runtime="llama.cpp", **SHORT), sec.Target(**SHORT)
BOTH = pytest.mark.parametrize("target", [GGUF, ONNX], ids=["gguf", "onnx"])


@pytest.fixture(autouse=True)
def _quick(quick_timing, monkeypatch):
    monkeypatch.setattr("secateurs._runtimes.generation._FIRST_TOKEN_SECONDS", 0)
    monkeypatch.setattr(audit, "_ANSWER_TOKENS", 4)


@pytest.fixture
def timed_by_size(monkeypatch):
    """A made-up machine, on which a token takes as long as reading the file does."""

    def time(self, original, built, instances=None):
        speedup = original.size / built.size
        return TimingPair(
            Timing(10, 10, 1, (1, 1)),
            Timing(10 / speedup, 10 / speedup, speedup, (speedup, speedup)),
        )

    monkeypatch.setattr(Runtime, "time", time)


def shrink(model, target=GGUF, data=None, **options):
    options = {
        "methods": "auto",
        "tokenizer": lm.byte_level_tokenizer(),
        "progress": False,
    } | options
    return sec.shrink(model, lm.chats(40) if data is None else data, target=target, **options)


def deployed_bytes(folder):
    names = "model.gguf", "model.onnx", "model.onnx.data", "encoder.onnx", "genai_config.json"
    return sum((folder / name).stat().st_size for name in names if (folder / name).exists())


@BOTH
def test_a_size_budget_is_used_up_and_the_folder_runs(target, tmp_path):
    model = lm.decoder(width=128).bfloat16()
    before = copy.deepcopy(model.state_dict())
    result = shrink(model, target, size_mb=0.29, show_examples=True)
    result.save(tmp_path)
    report = result.report.to_dict()
    assert 0.28e6 < deployed_bytes(tmp_path) == pytest.approx(report["candidate"]["size_mb"] * 1e6)
    assert deployed_bytes(tmp_path) <= 0.29e6
    assert report["budget_met"] and len({*report["compression"]["weight_types"].values()}) > 1
    assert 0 < report["divergence"] < report["generation"]["divergence_p99"] < 0.05
    assert report["candidate"]["first_token_ms"] > 0
    assert report["generation"]["answers"][0]["prompt"].endswith("assistant")
    assert "Answers" in (tmp_path / "report.html").read_text()
    if target is ONNX:
        assert len(genai_greedy(tmp_path, [1, 5], 4)) == 4

    assert type(sec.load(tmp_path, model)) is type(result.model) is type(model)
    for weight in result.model.parameters():
        weight.data.add_(1)
    assert all(torch.equal(each, before[key]) for key, each in model.state_dict().items())
    with pytest.raises(sec.SecateursError, match="no longer match"):
        result.save(tmp_path)
    assert deployed_bytes(tmp_path) == pytest.approx(report["candidate"]["size_mb"] * 1e6)


def test_compensation_and_the_refit_lower_the_divergence(monkeypatch):
    def divergence():
        return shrink(lm.decoder(blocks=4), size_mb=0.125, methods=["int4"]).report.to_dict()[
            "divergence"
        ]

    ours = divergence()
    monkeypatch.setattr(rounding, "best_fit", lambda *_, **__: None)
    without_refit = divergence()
    monkeypatch.setattr(
        rounding,
        "with_compensation",
        lambda x, kind, how: rounding.to_nearest(x, kind, how.importance),
    )
    assert ours < without_refit < divergence()


@pytest.mark.parametrize(
    ("kind", "target"), [("llama", GGUF), ("qwen2", GGUF), ("gpt2", GGUF), ("gpt2", ONNX)]
)
def test_units_that_do_nothing_are_the_ones_to_go(kind, target, tmp_path):
    model = lm.decoder(kind)
    for name, weight in model.named_parameters():
        if name.endswith(("down_proj.weight", "mlp.c_proj.weight")):
            (weight.data.T if kind == "gpt2" else weight.data)[:, ::2] = 0
    result = shrink(model, target, params=0.8, methods=["prune"])
    report = result.report.to_dict()
    assert report["candidate"]["params"] <= 0.8 * report["original"]["params"]
    assert report["divergence"] < 1e-4
    result.save(tmp_path)
    ids = torch.tensor([[1, 5, 9]])
    assert torch.equal(sec.load(tmp_path, model)(ids).logits, result.model(ids).logits)


@BOTH
def test_a_block_that_does_little_is_removed_for_speed(target, timed_by_size):
    model = lm.decoder(blocks=4)
    for layer in (model.model.layers[2].self_attn.o_proj, model.model.layers[2].mlp.down_proj):
        layer.weight.data *= 1e-3
    result = shrink(model, target, speedup=1.15, methods=["prune"])
    assert result.report.to_dict()["compression"]["changes"] == ["1 of 4 blocks are removed."]
    assert result.report.to_dict()["divergence"] < 1e-4
    ids = torch.tensor([[1, 5, 9]])
    assert result.model.generate(ids, max_new_tokens=4)[0, 3:].tolist() == lm.torch_greedy(
        result.model, [1, 5, 9], 4
    )


def test_a_timed_budget_and_max_drop_trade_time_for_divergence(timed_by_size):
    model = lm.decoder(width=128)
    fast = shrink(model, speedup=2.3).report.to_dict()
    assert 2.3 <= fast["speedup"] < 2.3 * 1.12
    careful = shrink(model, max_drop=fast["divergence"] / 2).report.to_dict()
    assert careful["budget_met"] and 1.5 < careful["speedup"] < fast["speedup"]
    with pytest.raises(sec.BudgetError, match="speedup=40 was asked") as caught:
        shrink(model, speedup=40)
    assert caught.value.best.report.to_dict()["speedup"] > fast["speedup"]


@BOTH
def test_a_named_vocabulary_is_cut_and_any_text_still_runs(target, tmp_path):
    model = lm.decoder()
    result = shrink(model, target, params=0.97, methods=["vocabulary"])
    result.save(tmp_path)
    assert "vocabulary" in result.report.to_dict()["compression"]["methods"]
    tokenizer = lm.byte_level_tokenizer()
    ids = tokenizer.encode(text := "zebras quietly vex jumbo ü")
    assert result.tokenizer.encode(text) != ids  # Some of these tokens are dropped.
    if target is GGUF:
        generator = open_gguf(tmp_path / "model.gguf", 1, pieces_of(tokenizer, lm.ROWS))
    else:
        generator = open_decoder(tmp_path / "model.onnx", 1)
    expected = result.model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(
        generator.logits(ids, {}).softmax(1), expected.softmax(1), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_decoder_is_quantized(name, tmp_path, timed_by_size):
    data = (
        lm.texts(12, 8)
        if name == "t5"
        else [
            {"input_features": x, "decoder_input_ids": torch.randint(300, (30,))}
            for x in torch.randn(12, 8, 20)
        ]
    )
    result = shrink(model := getattr(lm, name)(), ONNX, data, speedup=2, eval_data=data[:3])
    result.save(tmp_path)
    options = {"tokenizer": result.tokenizer, "target": ONNX, "progress": False}
    again, report = (
        sec.audit(model, tmp_path / "model.onnx", data[:3], **options),
        result.report.to_dict(),
    )
    assert again.to_dict()["divergence"] == pytest.approx(report["divergence"])
    assert report["budget_met"] and report["churn"] < 0.5
    assert (tmp_path / "encoder.onnx").is_file() and not (tmp_path / "genai_config.json").exists()


def test_a_killed_run_resumes_at_its_block(tmp_path, monkeypatch):
    model, fitted, fit = lm.decoder(blocks=3), [], rounding.Rounder._fit
    shrink(model, size_mb=0.11).save(tmp_path / "whole")

    def counted(self, number, *rest):
        fitted.append(number)
        if fitted == [0, 1, 2]:
            raise KeyboardInterrupt
        return fit(self, number, *rest)

    monkeypatch.setattr(rounding.Rounder, "_fit", counted)
    with pytest.raises(KeyboardInterrupt):
        shrink(model, size_mb=0.11, workdir=tmp_path / "work")
    resumed = shrink(model, size_mb=0.11, workdir=tmp_path / "work")
    assert fitted == [0, 1, 2, 2]
    whole = json.loads((tmp_path / "whole/report.json").read_text())
    assert resumed.report.to_dict()["divergence"] == pytest.approx(whole["divergence"], rel=0.05)


class Scripted:
    """A generator that reads texts like the model, but writes what it is given."""

    def __init__(self, script):
        self.script = script

    def start(self, *_):
        self.tokens = iter(self.script)
        return self.step(0)

    def step(self, _):
        return torch.eye(100)[next(self.tokens)]

    def logits(self, ids, _):
        return torch.eye(100)[ids]


@pytest.mark.parametrize(
    ("script", "verdict"), [(range(99, 0, -1), "pass"), ([1, 2, 3] * 30, "fail")]
)
def test_a_model_that_starts_to_loop_does_not_pass(script, verdict, monkeypatch):
    monkeypatch.setattr(audit, "_ANSWER_TOKENS", 64)
    sides, passages, shown = (
        (Scripted(range(99)), Scripted(script)),
        [Passage(torch.arange(9), 3)] * 6,
        Progress(False),
    )
    answers = [
        *audit.answer_prompts(sides, passages, TokenSettings(None, 99, None, []), 100, shown)
    ]
    figures = audit.quality_figures(
        audit.score_tokens(*sides, passages, shown), answers, "divergence", 0.01
    )
    assert (figures.divergence, figures.verdict) == (0, verdict)


def test_every_form_of_a_chat_goes_through_the_template():
    tokenizer, (chat,) = lm.byte_level_tokenizer(), lm.chats(1)
    prompt, answer = (each["content"] for each in chat)
    shared = [{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}]
    forms = [
        chat,
        {"messages": chat},
        {"Prompt": prompt, "response": answer, "id": 3},
        {"conversations": json.dumps(shared)},
    ]
    expected = tokenizer.apply_chat_template(chat, return_dict=False)
    asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    passages = [*PassageReader(tokenizer, 512, lm.ROWS).shuffled(forms, "data", 0)]
    assert [(each.ids.tolist(), each.prompt) for each in passages] == [(expected, len(asked))] * 4


def test_short_calibration_texts_get_a_warning():
    target = sec.Target(runtime="llama.cpp", prompt_tokens=60, threads=1)
    with pytest.warns(UserWarning, match="target's sequence has 124"):
        shrink(lm.decoder(), target, lm.texts(20, words=5), size_mb=0.09)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": lambda: lm.decoder("gemma")}, "this one is 'gemma'"),
        ({"model": lambda: lm.decoder(hidden_act="relu")}, "cannot express this model"),
        ({"model": lambda: torch.nn.Linear(2, 2)}, "this is a Linear"),
        ({"tokenizer": None}, "holds the model's tokenizer"),
        ({"tokenizer": None, "target": ONNX}, "Texts need the model's tokenizer"),
        ({"target": sec.Target(runtime="llama.cpp")}, "more than the model's context of 128"),
        ({"data": []}, "holds no text"),
        ({"data": [{"messages": "hello"}]}, "needs a list of messages"),
        ({"data": torch.full((4, 9), 999)}, "not one of the model's 352"),
        ({"methods": ["lowrank"]}, "cannot be used with a KV cache"),
        ({"metric": "accuracy"}, "judged by one of"),
        ({"steps": 5}, "do not go with a target that generates"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(options, cause, monkeypatch):
    monkeypatch.delattr("secateurs._api.generator_job.measure_sensitivity")
    options = {"model": lm.decoder, "size_mb": 0.09} | options
    with pytest.raises(sec.SecateursError, match=cause):
        shrink(options.pop("model")(), **options)


def test_a_missing_extra_and_a_full_disk_name_their_remedy(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(sec.SecateursError, match="set TMPDIR"):
        shrink(lm.decoder(), size_mb=0.09)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(sec.SecateursError, match=r"secateurs\[llamacpp\]"):
        shrink(lm.decoder(), size_mb=0.09)


@pytest.fixture
def saved_model(tmp_path):
    lm.decoder().save_pretrained(tmp_path / "model")
    lm.byte_level_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": x}) + "\n" for x in lm.chats(40))
    )
    return (
        f"hf:{tmp_path / 'model'}",
        "--data",
        str(tmp_path / "chats.jsonl"),
        "--prompt-tokens",
        "16",
        "--threads",
        "1",
    )


@pytest.mark.parametrize(
    "flags", ["--runtime llama.cpp --size-mb 0.1", "--new-tokens 8 --size-mb 0.15"]
)
def test_the_command_line_shrinks_audits_and_measures(flags, saved_model, tmp_path):
    def run(*arguments):
        outcome = CliRunner().invoke(app, [*map(str, arguments), "--json", "-q"])
        assert outcome.exit_code in (0, 3, 4) and outcome.stdout, (
            outcome.stderr or outcome.exception
        )
        return json.loads(outcome.stdout)

    (model, *data), small = saved_model, tmp_path / "small"
    made = run("shrink", model, *data, *flags.split(), "--methods", "auto", "-o", small)
    assert run("audit", model, small, *data)["divergence"] == pytest.approx(
        made["divergence"], rel=0.5
    )
    assert len(run("measure", model, small, *data[2:])) == 2
    if (small / "model.gguf").exists():  # On its own, the file brings its tokenizer and template.
        alone = shutil.copy(small / "model.gguf", tmp_path / "other.GGUF")
        assert run("audit", alone, alone, *data)["verdict"] == "pass"


@pytest.mark.slow
def test_processes_share_the_texts(saved_model, tmp_path):
    flags = ["--runtime", "llama.cpp", "--size-mb", "0.09", "--methods", "auto", "-o"]
    command = ["shrink", *saved_model, *flags]
    script = tmp_path / "run.py"
    script.write_text("from secateurs._cli import app; app()")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    done = subprocess.run(
        [*launcher, script, *command, tmp_path / "two"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "alone" not in done.stderr, done.stderr
    CliRunner().invoke(app, [*command, str(tmp_path / "one")])
    one, two = (json.loads((tmp_path / x / "report.json").read_text()) for x in ("one", "two"))
    assert two["divergence"] == pytest.approx(one["divergence"], rel=0.25)


def test_an_ordinary_file_beside_an_encoder_is_not_taken_for_a_decoder(tmp_path):
    x = torch.randn(8, 4)
    torch.onnx.export(torch.nn.Linear(4, 2), (x,), tmp_path / "encoder.onnx", dynamo=False)
    file = shutil.copy(tmp_path / "encoder.onnx", tmp_path / "model.onnx")
    assert (
        sec.audit(tmp_path / "encoder.onnx", file, x, progress=False).to_dict()["output_error"] == 0
    )


def test_without_a_budget_the_file_is_about_as_small_as_q4_k_m_and_holds_no_text(tmp_path):
    model = lm.decoder(width=256)
    result = shrink(model)
    result.save(tmp_path)
    report = result.report.to_dict()
    bits = 8e6 * report["candidate"]["size_mb"] / report["original"]["params"]
    assert 4.5 < bits < 5.5
    assert not report["generation"]["answers"]
    words = lm.chats(1)[0][0]["content"].split()
    assert " ".join(words[:2]) not in (tmp_path / "report.html").read_text()


def test_explore_makes_files_that_generate(timed_by_size, monkeypatch, tmp_path):
    monkeypatch.setattr("secateurs._api.exploring._MOST_RESULTS", 3)
    options = {"tokenizer": lm.byte_level_tokenizer(), "target": GGUF, "progress": False}
    frontier = sec.explore(lm.decoder(width=128), lm.chats(40), **options)
    reports = [each.report.to_dict() for each in frontier.results]
    assert len(reports) >= 2
    assert reports[0]["divergence"] < reports[-1]["divergence"]
    frontier.pick(speedup=1.5).save(tmp_path)
    assert sec.measure([tmp_path / "model.gguf"], None, target=GGUF)[0].latency_ms > 0


def test_a_layer_with_one_huge_input_gets_a_type_whose_kernel_rounds_short_blocks():
    """llama.cpp rounds the inputs of a K-quant in blocks of 256, and those of others in 32."""
    model = lm.decoder(width=256)
    block = model.model.layers[1]
    with torch.no_grad():
        block.post_attention_layernorm.weight[0] = 150
        block.mlp.gate_proj.weight[:, 0] = block.mlp.up_proj.weight[:, 0] = 0
    report = shrink(model, size_mb=0.85).report.to_dict()
    types = report["compression"]["weight_types"]
    is_long = {key: name.endswith(("_K", "_XS")) for key, name in types.items()}
    assert not any(is_long[f"model.layers.1.mlp.{x}_proj.weight"] for x in ("gate", "up"))
    assert all(is_long[f"model.layers.0.mlp.{x}_proj.weight"] for x in ("gate", "up"))


def divergence_of(result):
    return result.report.to_dict()["divergence"]


@pytest.mark.parametrize(
    ("kind", "changes", "sources"),
    [
        ("qwen2", {}, {"input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"}),
        ("gpt2", {}, {"ln_1", "ln_2"}),
        ("gemma2", {"pad_token_id": 0}, {"v_proj", "up_proj"}),  # Its norms add 1 to their weights.
        ("phi3", {"pad_token_id": 0}, {"input_layernorm", "post_attention_layernorm"}),
        ("olmo", {"clip_qkv": 20.0}, {"up_proj"}),  # Only values that are scaled would be clipped.
    ],
)
@torch.no_grad()
def test_only_scales_that_keep_the_outputs_are_moved(kind, changes, sources):
    model, ids = lm.decoder(kind, **changes), torch.arange(3, 40)
    stack = Stack(model, Passage(ids[:8], 0, {}), torch.device("cpu"))
    links = find_links(stack, 1)
    assert {each.source.split(".")[-1] for each in links} == sources
    for link in links:
        rescale(stack.blocks[1], link._replace(scales=torch.randn(len(link.scales)).exp()))
    expected = model(ids[None]).logits[0]
    torch.testing.assert_close(stack.logits(ids.tolist(), {}), expected, atol=1e-4, rtol=0)


def test_moving_a_scale_from_weights_into_their_norm_costs_little():
    plain, moved = lm.decoder(), lm.decoder()
    for block in moved.model.layers:
        block.post_attention_layernorm.weight.data[::8] *= 16
        for layer in (block.mlp.gate_proj, block.mlp.up_proj):
            layer.weight.data[:, ::8] /= 16
    before, after = (shrink(x, size_mb=0.075) for x in (plain, moved))
    assert divergence_of(after) < 1.5 * divergence_of(before)  # Unequalized, it is 2.6 times.
    kept = after.model.state_dict()
    assert all(torch.equal(kept[key], each) for key, each in moved.state_dict().items())


@pytest.mark.parametrize("methods", [["int4"], ["int4", "vocabulary"]], ids=" and ".join)
def test_a_remainder_lowers_the_error_of_a_4_bit_table(methods, monkeypatch, tmp_path):
    model, ids = lm.decoder(blocks=1), lm.byte_level_tokenizer().encode(lm.texts(1, seed=5)[0])

    def error_of_the_smallest():
        budget = {"params": 0.97} if "vocabulary" in methods else {}
        with pytest.raises(sec.BudgetError) as caught:
            shrink(model, ONNX, methods=methods, size_mb=0.01, protect="model.layers", **budget)
        caught.value.best.save(tmp_path)
        found = open_decoder(tmp_path / "model.onnx", 1).logits(ids, {}).softmax(1)
        return (found - caught.value.best.model(torch.tensor([ids])).logits[0].softmax(1)).norm()

    ours = error_of_the_smallest()
    monkeypatch.setattr(WeightType, "remainder_rows", lambda *_: 0)
    assert ours < 0.8 * error_of_the_smallest()


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_a_large_models_passes_in_bfloat16_hardly_change_its_result(kind, monkeypatch):
    def divergence_of_the_smallest():
        with pytest.raises(sec.BudgetError) as caught:
            shrink(lm.decoder(kind), methods=["int4"], size_mb=0.01)
        return divergence_of(caught.value.best)

    exact = divergence_of_the_smallest()
    monkeypatch.setattr("secateurs._fit.decoder.stack.is_large_generator", lambda _: True)
    monkeypatch.setattr("secateurs._fit.decoder.stack.has_bfloat16", lambda _: True)
    rounded = divergence_of_the_smallest()
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.2)
