"""A GGUF file as the model."""

import json
import re
import shutil
import subprocess
import sys

import gguf
import language_models as lm
import llama_cpp
import numpy as np
import pytest
from gguf_files import ARCHITECTURES, tensors_of, write_gguf
from test_generator_folders import hurry, run_readme
from typer.testing import CliRunner

import secateurs as sec
from secateurs._cli import app

SHORT = sec.Target(new_tokens=8, prompt_tokens=16, threads=1)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    hurry(monkeypatch)
    monkeypatch.setattr("secateurs._audit.generation._ANSWER_TOKENS", 4)


def shrink(file, share=None, **options):
    size = {"size_mb": share * file.stat().st_size / 1e6} if share else {}
    return sec.shrink(file, lm.chats(40), target=SHORT, progress=False, **size | options)


def divergence(original, file):
    """Measured through llama-cpp-python's own interface, on other texts."""
    models = [llama_cpp.Llama(str(x), logits_all=True, verbose=False) for x in (original, file)]
    ids, logs = models[0].tokenize(" ".join(lm.texts(3, seed=9)).encode())[:120], []
    for model in models:
        model.eval(ids)
        scores = model.scores[: len(ids)]
        logs.append(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
    return (np.exp(logs[0]) * (logs[0] - logs[1])).sum(1).mean()


def stock(original, file, kind):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure, options.nthread = gguf.LlamaFileType[f"MOSTLY_{kind}"], True, 1
    assert not llama_cpp.llama_model_quantize(bytes(original), bytes(file), options)
    return file


def fields_of(file):
    return {name: each.contents() for name, each in gguf.GGUFReader(file).fields.items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_architecture_keeps_its_metadata_and_loses_less_than_by_stock_rounding(
    name, tmp_path, monkeypatch
):
    original = write_gguf(tmp_path / "model-bf16.gguf", name)
    peer = stock(original, tmp_path / "stock.gguf", "Q4_0")
    result = shrink(original, size_mb=(peer.stat().st_size + 200) / 1e6)
    assert result.model is None
    result.save(tmp_path / "small")
    file = tmp_path / "small/model.gguf"
    assert file.stat().st_size <= peer.stat().st_size + 200
    before, after = fields_of(original), fields_of(file)
    added = {"general.file_type", "general.quantization_version", "GGUF.kv_count"}
    assert {key for key in before | after if before.get(key) != after.get(key)} == added
    before, after = tensors_of(original), tensors_of(file)
    for key in (x for x in before if before[x].tensor_type.name == "F32"):
        assert np.array_equal(before[key].data, after[key].data)
    assert divergence(original, file) < 0.8 * divergence(original, peer)
    assert "temperature=0.25)" in (tmp_path / "small/README.md").read_text()
    assert isinstance(
        run_readme(tmp_path / "small", "llama_cpp", monkeypatch, prompt="Hi")["answer"], str
    )


def test_a_tight_budget_gets_codebooks(tmp_path):
    original = write_gguf(tmp_path / "model.gguf", "granite", width=256, blocks=1)
    peer = stock(original, tmp_path / "stock.gguf", "Q2_K")
    result = shrink(original, size_mb=peer.stat().st_size / 1e6)
    result.save(tmp_path / "small")
    types = result.report.to_dict()["compression"]["weight_types"].values()
    assert any(re.match("IQ[23]", each) for each in types)
    assert divergence(original, tmp_path / "small/model.gguf") < 0.6 * divergence(original, peer)


def test_a_layer_with_one_huge_input_gets_a_type_whose_kernel_rounds_short_blocks(tmp_path):
    """llama.cpp rounds the inputs of a K-quant in blocks of 256, and those of others in 32."""
    original = write_gguf(tmp_path / "model.gguf", "granite", width=256, kind="F32")
    tensors = {each.name: each.data for each in gguf.GGUFReader(original, "r+").tensors}
    tensors["blk.1.ffn_norm.weight"][0] = 150
    tensors["blk.1.ffn_gate.weight"][:, 0] = tensors["blk.1.ffn_up.weight"][:, 0] = 0
    types = shrink(original, 0.13).report.to_dict()["compression"]["weight_types"]
    is_long = {key: name.endswith(("_K", "_XS")) for key, name in types.items()}
    assert not any(is_long[f"blk.1.ffn_{x}.weight"] for x in ("gate", "up"))
    assert all(is_long[f"blk.0.ffn_{x}.weight"] for x in ("gate", "up"))


def test_a_quantized_file_is_the_reference_and_protected_tensors_stay(tmp_path):
    original = write_gguf(tmp_path / "model.gguf", "granite", kind="Q8_0")
    result = shrink(original, 0.9, protect=["blk.0"])
    assert "quantized already (Q8_0), and is the reference" in str(result.report)
    changed = result.report.to_dict()["compression"]["weight_types"]
    assert changed and not any(key.startswith("blk.0.") for key in changed)


def test_the_command_line_joins_a_split_file_and_names_a_missing_part(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf(tmp_path / "model.gguf", "qwen3moe", split_max_tensors=15)
    first, second = sorted(tmp_path.glob("model-*.gguf"))
    lines = (json.dumps({"messages": each}) for each in lm.chats(40))
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    flags = "--data chats.jsonl --new-tokens 8 --prompt-tokens 16 --threads 1 --json -o"
    ended = CliRunner().invoke(app, f"shrink {first.name} {flags} small")
    assert ended.exit_code == 0, ended.output
    report = json.loads(ended.stdout)
    assert report["candidate"]["size_mb"] < 0.5 * report["original"]["size_mb"]
    assert divergence(first, tmp_path / "small/model.gguf") < 0.1
    assert not (tmp_path / "small/model.safetensors").exists()
    ended = CliRunner().invoke(app, f"shrink {second.name} {flags} other")
    assert ended.exit_code == 1 and "Name the first" in ended.output
    second.unlink()
    ended = CliRunner().invoke(app, f"shrink {first.name} {flags} other")
    assert ended.exit_code == 1 and f"'{second.name}' is missing" in ended.output


def test_explore_and_max_drop(tmp_path, monkeypatch):
    monkeypatch.setattr("secateurs._api.exploring._MOST_RESULTS", 4)
    original = write_gguf(tmp_path / "model.gguf", "phi3")
    frontier = sec.explore(original, lm.chats(40), target=SHORT, progress=False)
    smallest = min(frontier.results, key=lambda x: x.report.to_dict()["candidate"]["size_mb"])
    smallest.save(tmp_path / "small")
    assert smallest.model is None
    assert (tmp_path / "small/model.gguf").stat().st_size < original.stat().st_size / 2
    assert shrink(original, max_drop=1e-3).report.to_dict()["divergence"] <= 1e-3


@pytest.mark.parametrize("from_file", [True, False])
def test_without_data_a_language_model_is_calibrated_on_its_own_samples(from_file, tmp_path):
    options = {"target": SHORT, "max_examples": 64, "progress": False}
    if from_file:
        result = sec.shrink(write_gguf(tmp_path / "model.gguf", "olmoe"), **options)
    else:
        result = sec.shrink(lm.decoder(), tokenizer=lm.byte_level_tokenizer(), **options)
    report = result.report.to_dict()
    assert "own samples" in str(result.report) and report["evaluated_on"] == "held_out"
    assert report["calibration_examples"] >= 8 and 0 < report["divergence"] < 0.05


def test_without_data_any_other_model_is_told_what_to_bring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sec.SecateursError, match="needs data: a few hundred examples"):
        sec.shrink(lm.decoder())
    with pytest.raises(sec.SecateursError, match="that its encoder reads"):
        sec.shrink(lm.t5(), target=SHORT)
    ended = CliRunner().invoke(app, "shrink timm:resnet18 -o unused")
    assert ended.exit_code == 1 and "needs --data" in ended.output


def test_a_second_run_resumes_and_writes_the_same_file(tmp_path, monkeypatch):
    original = write_gguf(tmp_path / "model.gguf", "granite")
    shrink(original, 0.4, workdir=tmp_path / "work").save(tmp_path / "first")
    monkeypatch.setattr("secateurs._methods.stored.space.collect_inputs", None)
    shrink(original, 0.4, workdir=tmp_path / "work").save(tmp_path / "second")
    assert len({(tmp_path / x / "model.gguf").read_bytes() for x in ("first", "second")}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size_mb": 0.01}, "smallest types that suit its rows the file takes 0.0"),
        ({"params": 0.5}, "only quantized"),
        ({"protect": ["mlp"]}, "names none of the file's matrices"),
        ({"tokenizer": lm.byte_level_tokenizer()}, "its own tokenizer"),
    ],
)
def test_what_cannot_work_is_refused_before_the_work(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr("secateurs._methods.stored.space.collect_inputs", None)
    with pytest.raises(sec.SecateursError, match=message):
        shrink(write_gguf(tmp_path / "model.gguf", "granite"), **options)


def test_a_damaged_file_and_a_full_disk_are_refused(tmp_path, monkeypatch):
    original = write_gguf(tmp_path / "model.gguf", "granite")
    (damaged := tmp_path / "cut.gguf").write_bytes(original.read_bytes()[:-999])
    with pytest.raises(sec.SecateursError, match=r"cannot run .*cut\.gguf"):
        shrink(damaged)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(sec.SecateursError, match="set TMPDIR"):
        shrink(original)


_UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv.pop(1)),) * 2)
from secateurs._cli import app
app()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits all that is allocated")
def test_a_file_that_is_larger_than_the_memory_is_shrunk(tmp_path):
    """The cap counts all memory but the pages of mapped files, which the system can take back."""
    cap, original = 2_400_000_000, write_gguf(tmp_path / "f32.gguf", "olmoe", 1024, "F32", 16)
    assert original.stat().st_size > cap
    (data := tmp_path / "chats.jsonl").write_text(
        "\n".join(json.dumps({"messages": each}) for each in lm.chats(40))
    )
    arguments = cap, "shrink", original, "--data", data, "--size-mb", 420, "-o", tmp_path / "small"
    arguments += "--prompt-tokens", 16, "--new-tokens", 8, "--threads", 2
    ended = subprocess.run(
        [sys.executable, "-c", _UNDER_A_CAP, *map(str, arguments)], stderr=subprocess.PIPE
    )
    assert ended.returncode == 0, ended.stderr.decode()
    assert (tmp_path / "small/model.gguf").stat().st_size <= 420e6
    assert divergence(original, tmp_path / "small/model.gguf") < 0.2
