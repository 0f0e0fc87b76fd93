"""A result's folder in the user's own runtime and library."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import language_models as lm
import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from nets import ResidualNet
from torch import nn

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._runtimes.kernels import layer_kernels, non_empty, timed_trace
from secateurs._runtimes.registry import open_runtime

pytestmark = [pytest.mark.usefixtures("quick_timing"), pytest.mark.filterwarnings("ignore")]
OPENVINO = sec.Target(runtime="openvino", threads=1)


def run_readme(folder, monkeypatch, without="SentenceTransformer", **names):
    """sentence-transformers' ONNX back end does not install beside transformers 5."""
    monkeypatch.chdir(folder)
    for code in re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S):
        if without not in code:
            exec(code, names)
    return names


def test_openvino_gets_static_int8_in_its_own_files(tmp_path, monkeypatch):
    layers = nn.Conv2d(16, 128, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 128), nn.Linear(128, 4)
    model, images = nn.Sequential(*layers), torch.randn(200, 16, 4, 4)
    options = {"methods": ["int8"], "target": OPENVINO, "progress": False}
    result = sec.shrink(model, images, size_mb=0.2, **options)
    result.save(tmp_path)
    report, files = result.report.to_dict(), [*tmp_path.glob("openvino_model.*")]
    assert sum(each.stat().st_size for each in files) == pytest.approx(
        report["candidate"]["size_mb"] * 1e6
    )
    assert (
        not (tmp_path / "model.onnx").exists()
        and report["compression"]["quantization"] == "static int8"
    )
    assert "Timed on openvino" in str(result.report)
    found = run_readme(tmp_path, monkeypatch, inputs={"input": images.numpy()}, original=model)
    error = (torch.from_numpy(found["outputs"][0]) - model(images)).norm() / model(images).norm()
    audited = sec.audit(
        model, tmp_path / "openvino_model.xml", images, target=OPENVINO, progress=False
    )
    assert audited.to_dict()["output_error"] == pytest.approx(error.item(), rel=0.2)
    assert 0 < error < 0.1
    by_default = sec.audit(model, tmp_path / "openvino_model.xml", images, progress=False)
    assert by_default.to_dict()["target"]["runtime"] == "openvino"
    with pytest.raises(sec.SecateursError, match="runtime='openvino'"):
        sec.audit(model, tmp_path / "openvino_model.xml", images, target=sec.Target())


def test_openvino_times_layers_in_float_and_in_int8():
    trace = timed_trace(ResidualNet().eval(), Call((torch.randn(1, 3, 8, 8),), {}))
    floats = non_empty(layer_kernels(trace))
    kernels = [*floats][-2:] + [replace(each, int8=True) for each in floats][-2:]
    assert all(each > 0 for each in open_runtime(OPENVINO).layer_times(kernels))


def test_importing_openvino_loads_no_telemetry():
    code = "import sys, secateurs._runtimes.openvino.session as s; s.library().Core(); "
    code += "sys.exit(any('openvino_telemetry' in each for each in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def encoder(kind=transformers.BertModel):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 64,
    }
    return kind(transformers.BertConfig(vocab_size=lm.ROWS, **sizes)).eval()


def save_encoder(folder, kind=transformers.BertModel):
    encoder(kind).save_pretrained(folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *lm.WORDS]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)


@pytest.mark.parametrize("uniform", [True, False])
def test_from_pretrained_opens_the_folder_only_if_the_config_describes_it(
    uniform, tmp_path, monkeypatch
):
    model, ids = encoder(transformers.BertForSequenceClassification), torch.randint(300, (2, 9))
    options = {"uniform": True} if uniform else {"protect": "bert.encoder.layer.0"}
    result = sec.prune(model, {"input_ids": ids}, remove=0.5, **options)
    result.save(tmp_path)
    open_it = transformers.AutoModelForSequenceClassification.from_pretrained
    if uniform:
        assert torch.equal(open_it(tmp_path)(ids).logits, result.model(ids).logits)
    else:
        with pytest.raises((OSError, ValueError), match=r"secateurs\.load"):
            open_it(tmp_path, ignore_mismatched_sizes=True)
    found = run_readme(tmp_path, monkeypatch, inputs={"input_ids": ids.numpy()}, original=model)
    np.testing.assert_allclose(found["outputs"][0], found["model"](ids).logits.detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_sentence_transformers_opens_the_folder_with_its_onnx_back_end(kind, tmp_path):
    if not (python := os.environ.get("SECATEURS_OPTIMUM_PYTHON")):
        pytest.skip(
            "SECATEURS_OPTIMUM_PYTHON must name a Python that has sentence-transformers[onnx]."
        )
    source, small, texts = tmp_path / "source", tmp_path / "small", lm.texts(60, 8)
    is_embedder = kind == "SentenceTransformer"
    save_encoder(
        source,
        transformers.BertModel if is_embedder else transformers.BertForSequenceClassification,
    )
    wrapper = getattr(sentence_transformers, kind)(str(source))
    given = texts if is_embedder else [*zip(texts, texts[::-1], strict=True)]
    model = wrapper if is_embedder else wrapper.model
    result = sec.shrink(model, given, params=0.9, tokenizer=wrapper.tokenizer, progress=False)
    result.save(small)
    method = "encode" if is_embedder else "predict"
    code = f"import sys, numpy; from sentence_transformers import {kind} as Model; "
    code += f"numpy.save(sys.argv[1], Model({str(small)!r}, backend='onnx').{method}({given[:3]}))"
    subprocess.run([python, "-c", code, tmp_path / "found.npy"], check=True)
    if is_embedder:
        expected = result.model.encode(texts[:3])
    else:
        tokens = wrapper.tokenizer(
            *map(list, zip(*given[:3], strict=True)), padding=True, return_tensors="pt"
        )
        expected = result.model(**tokens).logits.detach()
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), expected, atol=1e-5)
