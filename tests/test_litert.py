"""Files for phones. test_methods_and_runtimes.py takes each method through this runtime too."""

import json
import re
from importlib.metadata import requires
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import Net, conv, enlivened, mlp
from task_models import sentences, tiny_bert, word_tokenizer
from torch import nn
from users import photos, run, timm_model

import secateurs as sec

Interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
pytestmark = pytest.mark.usefixtures("quick_timing")

OPTIONS = {"target": sec.Target(runtime="litert", threads=1), "progress": False}


def in_int8(model, data, folder, **options):
    """The budget is met only if most weights have 8 bits."""
    size_mb = 2.4e-6 * sum(each.numel() for each in model.parameters())
    result = sec.shrink(model, data, size_mb=size_mb, methods="int8", **OPTIONS, **options)
    result.save(folder)
    report = result.report.to_dict()
    assert (folder / "model.tflite").stat().st_size == round(1e6 * report["candidate"]["size_mb"])
    return report


def as_the_readme_says(folder, **found):
    blocks = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    exec(blocks[0].replace('"."', repr(str(folder))), found)
    return [*map(torch.from_numpy, found["outputs"])]


def on_an_image(folder, x):
    (name,) = Interpreter(str(folder / "model.tflite")).get_signature_runner().get_input_details()
    return as_the_readme_says(folder, inputs={name: x.movedim(1, -1).contiguous().numpy()})


def error(found, expected):
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm()).item()


def backbone(activation):
    layers = nn.Conv2d(96, 96, 3, padding=1, groups=96), activation(), conv(96, 96)
    return nn.Sequential(conv(3, 96), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *layers)


def test_a_segmenter_with_hard_swish_is_one_partition_with_its_channels_last(tmp_path):
    def segment(net, x):
        return F.interpolate(net.head(net.layers(x)), scale_factor=2, mode="bilinear")

    model = enlivened(Net(segment, layers=backbone(nn.Hardswish), head=nn.Conv2d(96, 5, 1)))
    x = torch.randn(60, 3, 16, 12)
    report = in_int8(model, x, tmp_path)
    assert not any("XNNPACK" in note for note in report["notes"])
    assert any("adb shell" in note for note in report["notes"])
    (masks,) = on_an_image(tmp_path, x[:1])
    assert 0 < error(masks.movedim(-1, 1), model(x[:1])) < 0.05


def test_a_detector_keeps_its_outputs_in_order_and_its_slow_operators_are_named(tmp_path):
    def detect(net, x):
        scores, boxes = net.head(net.layers(x)).flatten(2).mT.split([3, 4], -1)
        return boxes.cumsum(-1), scores.sigmoid()

    model = enlivened(Net(detect, layers=backbone(nn.SiLU), head=nn.Conv2d(96, 7, 1)))
    x = torch.randn(60, 3, 12, 12)
    assert any(re.search("XNNPACK.*CUMSUM", each) for each in in_int8(model, x, tmp_path)["notes"])
    outputs = on_an_image(tmp_path, x[:1])
    assert all(error(*pair) < 0.05 for pair in zip(outputs, model(x[:1]), strict=True))


def test_a_text_classifier_takes_texts_padded_to_the_longest(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "max_position_embeddings": 16}
    model = tiny_bert("ForSequenceClassification", initializer_range=0.05, **sizes)
    tokenizer, texts = word_tokenizer(), [*sentences(40, 3), *sentences(40, 14)]
    report = in_int8(model, texts, tmp_path, tokenizer=tokenizer)
    assert any("padded to 16 tokens" in note for note in report["notes"])
    (logits,) = as_the_readme_says(tmp_path, texts=texts[:1])
    assert error(logits, model(**tokenizer(texts[:1], return_tensors="pt")).logits) < 0.05


def test_the_command_line_saves_what_an_app_needs_and_audits_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, _ = timm_model(Path("resnet")), photos(Path("photos"), each=8)
    options = "--data photos --runtime litert --methods int8 --size-mb 1.2 --deploy-only"
    outcome = run(f"shrink {model} {options} -o app")
    assert outcome.exit_code == 0, outcome.output
    assert not [*Path("app").glob("*.safetensors"), *Path("app").glob("*.onnx")]
    assert "cat" in Path("app/preprocessing.json").read_text()
    assert "```kotlin" in Path("app/README.md").read_text()
    report = json.loads(run(f"audit {model} app --data photos --json").stdout)
    assert report["target"]["runtime"] == "litert"
    assert 0 < report["output_error"] < 0.1


def test_a_file_of_the_stock_tools_with_int8_inputs_is_audited_and_measured(tmp_path):
    import litert_torch
    from ai_edge_quantizer import Quantizer, recipe

    model = enlivened(nn.Sequential(conv(3, 8), nn.Flatten(), nn.Linear(8 * 36, 4)))
    x, files = torch.randn(1, 3, 6, 6), [tmp_path / "float.tflite", tmp_path / "int8.tflite"]
    image = x.movedim(1, -1).contiguous()
    wrapped = litert_torch.to_channel_last_io(model, args=[0]).eval()
    litert_torch.convert(wrapped, (image,)).export(str(files[0]))
    quantizer = Quantizer(str(files[0]), recipe.static_wi8_ai8())
    # Its ranges are a moving average, so only a single example is certain to fit them.
    feeds = {"serving_default": [{"args_0": image.numpy()}]}
    quantizer.quantize(quantizer.calibrate(feeds, num_threads=1)).export_model(str(files[1]))
    assert Interpreter(str(files[1])).get_input_details()[0]["dtype"] == np.int8

    exact, rounded = (sec.audit(model, each, x, progress=False).to_dict() for each in files)
    assert exact["output_error"] < 1e-5 < rounded["output_error"] < 0.1
    assert all(each.latency_ms > 0 for each in sec.measure(files, x))
    files[0].write_bytes(files[0].read_bytes()[:200])
    with pytest.raises(sec.SecateursError, match=r"float\.tflite.*LiteRT"):
        sec.audit(model, files[0], x, progress=False)


def test_a_model_that_does_not_convert_is_refused_with_its_operator_and_line():
    class Bessel(nn.Module):
        def forward(self, x):
            return torch.special.i0e(x)

    model = nn.Sequential(mlp(4, 32, 2), Bessel())
    with pytest.raises(sec.SecateursError, match=r"LiteRT.*i0e.*test_litert\.py:\d+"):
        sec.shrink(model, torch.randn(40, 4), size_mb=0.001, **OPTIONS)


def test_a_torch_that_the_converter_does_not_take_gets_the_remedy(monkeypatch):
    assert any(each.startswith("torch") for each in requires("litert-torch"))
    monkeypatch.setattr("secateurs._runtimes.litert.convert.version", lambda _: "1.0")
    with pytest.raises(sec.SecateursError, match=r"needs torch.*is torch 1\.0.*\[litert\]"):
        sec.shrink(mlp(4, 32, 2), torch.randn(40, 4), size_mb=0.001, **OPTIONS)
