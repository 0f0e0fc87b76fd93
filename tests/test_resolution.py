"""The method "resolution"."""

import json
from contextlib import nullcontext

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from machines import Machine
from nets import Net, ResidualNet, conv, enlivened, mlp, shrink
from reduced import check_is_ordinary, figures, outputs, smooth_images, vision_transformer
from torch import nn

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


def resized(model, images, **options):
    return shrink(model, images, **{"macs": 0.6, "methods": ["resolution"]} | options)


def test_a_cnn_gives_what_it_gave_for_a_smaller_image_at_any_size(tmp_path):
    model, images = enlivened(ResidualNet()), smooth_images(40)
    result = resized(model, images, macs=0.57, target=sec.Target())
    assert figures(result)["compression"]["changes"] == ["It works on 24 of 32 pixels a side."]
    for side in (32, 64):
        given = smooth_images(3, side)
        smaller = F.interpolate(given, side * 3 // 4, mode="bilinear")
        torch.testing.assert_close(result.model(given), model(smaller))
    check_is_ordinary(result, model, smooth_images(3, 48), tmp_path)
    assert json.loads((tmp_path / "plan.json").read_text())["format"] == 3


@pytest.mark.parametrize("reads_its_size", [False, True])
def test_a_resize_of_the_input_is_written_into_the_file_without_an_export(
    reads_its_size, tmp_path, monkeypatch
):
    def forward(net, x):
        return net.body(x) * (x.shape[-1] / 32 if reads_its_size else 1)

    exports, export = [], torch.onnx.export
    monkeypatch.setattr("torch.onnx.export", lambda **x: exports.append(x) or export(**x))
    model = Net(forward, body=enlivened(ResidualNet()))
    result = resized(model, smooth_images(40), macs=0.57, target=sec.Target())
    assert len(exports) == 1 + reads_its_size
    result.save(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for given in (smooth_images(3, 32), smooth_images(2, 50)):
        (got,) = session.run(None, {"input": given.numpy()})
        assert got == pytest.approx(result.model(given).detach().numpy(), abs=1e-4)


@pytest.mark.parametrize("kind", ["hf", "timm", "torchvision", "dinov2", "own"])
def test_a_vision_transformer_takes_its_old_size_with_fewer_patches(kind, tmp_path):
    model, images = vision_transformer(kind), smooth_images(24)
    with pytest.warns(match="config") if kind in ("hf", "dinov2") else torch.no_grad():
        result = resized(model, images)
    report = figures(result)
    assert 0.4 < report["candidate"]["macs"] / report["original"]["macs"] <= 0.6
    assert report["output_error"] < 0.25
    assert bool(result.plan.kept) == (kind != "dinov2")  # which resamples its own table
    if kind == "torchvision":
        check_is_ordinary(result, model, images[:1], tmp_path)


class SmallUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = conv(3, 8), conv(8, 8, stride=2), conv(16, 2)

    def forward(self, image):
        skip = self.down(image)
        maps = self.up(torch.cat([skip, F.interpolate(self.middle(skip), scale_factor=2.0)], 1))
        return {"scores": maps, "mask": maps.argmax(1)}


def test_dense_outputs_are_resized_back(tmp_path):
    model, images = enlivened(SmallUNet()), smooth_images(24)
    result = resized(model, images)
    masks = [each(images)["mask"] for each in (model, result.model)]
    assert masks[1].dtype == torch.int64
    assert (masks[0] == masks[1]).float().mean() > 0.85
    assert result.model(smooth_images(1, 64))["scores"].shape == (1, 2, 64, 64)
    check_is_ordinary(result, model, images[:1], tmp_path)


def test_a_signal_gets_fewer_samples():
    layers = nn.Conv1d(2, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3)
    signals = F.interpolate(torch.randn(30, 2, 4), size=64, mode="linear")
    changes = figures(resized(nn.Sequential(*layers), signals))["compression"]["changes"]
    assert changes == ["It works on 36 of 64 samples."]


def needs_fine_detail():
    """Its first layer responds to a checkerboard of pixels, and half its channels are idle."""
    model = nn.Sequential(
        nn.Conv2d(1, 16, 2), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1),
        nn.Flatten(), nn.Linear(16, 4, bias=False),
    )  # fmt: skip
    model[0].weight.data = torch.randn(16, 1, 1, 1) * torch.tensor([[1.0, -1], [-1, 1]])
    model[0].bias.data[8:] = -100
    board = (torch.arange(24)[:, None] + torch.arange(24)) % 2 * 2.0 - 1
    return model.eval(), board * torch.rand(80, 1, 1, 1) + 0.05 * torch.randn(80, 1, 24, 24)


def test_a_model_that_reads_fine_detail_comes_back_unresized(monkeypatch):
    model, images = needs_fine_detail()
    assert figures(resized(model, images))["output_error"] > 0.2
    assert (
        "resolution"
        not in figures(resized(model, images, methods="auto"))["compression"]["methods"]
    )
    Machine(monkeypatch).by_macs = True
    within = shrink(model, images, max_drop=0.02, metric="output_error", methods=["resolution"])
    assert figures(within)["compression"]["methods"] == []


def test_auto_resizes_a_model_that_reads_only_coarse_features():
    model = nn.Sequential(
        conv(3, 4, 1), nn.Tanh(), conv(4, 4, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    )
    result = resized(enlivened(model), smooth_images(60), methods="auto", macs=0.4)
    assert figures(result)["compression"]["methods"] == ["resolution"]


@pytest.mark.parametrize(
    ("model", "inputs", "reason"),
    [
        (mlp(8, 16, 2), torch.randn(20, 8), "no convolution"),
        (
            nn.Sequential(conv(3, 4), nn.Flatten(), nn.Linear(1024, 2)),
            torch.randn(20, 3, 16, 16),
            "fails on a smaller",
        ),
        (
            Net(lambda m, x: m.boxes(x).flatten(2), boxes=conv(3, 6)),
            torch.randn(20, 3, 16, 16),
            "change their shapes",
        ),
    ],
)
def test_a_model_that_it_does_not_suit_gets_the_reason(model, inputs, reason):
    assert reason in repr(sec.inspect(model, inputs)).partition("resolution: does not apply")[2]
    with pytest.raises(sec.SecateursError, match=f"'resolution' does not suit.*{reason}"):
        resized(model, inputs)


def test_a_resized_model_can_be_pruned_and_resized_again(tmp_path):
    model, images = enlivened(ResidualNet()), smooth_images(40)
    again = resized(resized(model, images).model, images, methods=["prune"]).model
    last = resized(again, images)
    last.save(tmp_path)
    torch.testing.assert_close(
        outputs(sec.load(tmp_path, model), images), outputs(last.model, images)
    )
    report = figures(sec.prune(model, images[:1], remove=0))
    assert figures(last)["candidate"]["macs"] <= 0.6**3 * report["original"]["macs"]


@pytest.mark.parametrize(
    "change", [{"after": [64, 64]}, {"module": "stem.0.__class__"}, {"steps": [0, 0]}]
)
def test_a_damaged_resize_in_a_plan_is_refused(change, tmp_path):
    resized(model := enlivened(ResidualNet()), smooth_images(10)).save(tmp_path)
    plan = json.loads((tmp_path / "plan.json").read_text())
    plan["cuts"][-1]["adapters"][0] |= change
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(sec.SecateursError, match="plan"):
        sec.load(tmp_path, model)


def test_a_timed_budget_does_not_stop_at_a_size_that_is_far_too_fast(monkeypatch):
    """The predicted time of few pixels is too high here, and the sizes are coarse."""
    Machine(monkeypatch).by_macs = True
    model, images = enlivened(ResidualNet()), smooth_images(40)
    result = shrink(model, images, speedup=1.65, methods=["resolution"])
    assert figures(result)["compression"]["changes"] == ["It works on 24 of 32 pixels a side."]


def unpadded():
    return nn.Sequential(nn.Conv2d(3, 8, 5), nn.ReLU(), nn.Conv2d(8, 2, 3)).eval()


def test_maps_that_do_not_grow_with_the_image_refuse_other_sizes(tmp_path):
    result = resized(model := unpadded(), smooth_images(24), target=sec.Target())
    assert figures(result)["compression"]["changes"][0].endswith("It takes no other size.")
    check_is_ordinary(result, model, smooth_images(2), tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_inputs()[0].shape[1:] == [3, 32, 32]
    with pytest.raises(sec.SecateursError, match=r"only the size \(32, 32\)"):
        sec.load(tmp_path, model)(smooth_images(1, 64))


@pytest.mark.parametrize(
    ("layer", "takes_others"),
    [
        (nn.Conv2d(8, 2, 3, stride=2, padding=1), True),
        (nn.Conv2d(8, 2, 2, stride=2), False),  # It rounds down.
        (nn.Conv2d(8, 2, 3, stride=32, padding=1), False),  # At the example, its map is 1 x 1.
    ],
)
def test_strided_maps_have_the_originals_shape_or_are_refused(layer, takes_others):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), layer).eval()
    small = resized(model, smooth_images(24)).model
    for image in (torch.randn(1, 3, 45, 131), smooth_images(1, 256)):
        with nullcontext() if takes_others else pytest.raises(sec.SecateursError, match="only the"):
            assert small(image).shape == model(image).shape


def test_no_resize_is_chosen_that_refuses_the_targets_size():
    target = sec.Target(runtime="torch", inputs=smooth_images(1, 48))
    with pytest.raises(sec.BudgetError) as caught:
        resized(unpadded(), smooth_images(24), target=target)
    assert "resolution was not lowered" in str(caught.value.best.report)


def test_a_repair_that_blurs_classes_loses_to_a_resize_with_a_larger_squared_error(monkeypatch):
    """Each of 64 channels finds one rare class. The other 64 logits echo fine detail."""

    def forward(net, x):
        detail = (x[..., 1:] - x[..., :-1]).abs().mean((1, 2, 3))
        echo = 80 * (detail[:, None] - 0.056) * torch.tensor([1, -1] * 32)
        return net.body(x) + F.pad(echo - 6, (64, 0))

    colours = F.normalize(torch.randn(64, 64), dim=1)
    layers = nn.Conv2d(64, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    body = nn.Sequential(*layers, nn.Linear(64, 128, bias=False))
    body[0].weight.data, body[0].bias.data = colours[..., None, None], torch.full((64,), -0.5)
    body[4].weight.data = 20 * torch.eye(128, 64)
    labels = torch.arange(640) % 64
    images = colours[labels][..., None, None] + 0.05 * torch.randn(640, 64, 16, 16)
    model = Net(lambda net, x: net.inner(x), inner=Net(forward, body=body))
    Machine(monkeypatch).by_macs = True
    result = shrink(model, images, speedup=1.5, methods=["prune", "resolution"])
    assert figures(result)["compression"]["methods"] == ["resolution"]
    assert torch.equal(result.model(images).argmax(1), labels)
