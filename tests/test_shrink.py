import copy
import random

import numpy as np
import pytest
import torch
from nets import Net, mlp, same_weights, shrink, size
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


def test_the_report_agrees_with_an_evaluation_by_hand(trained):
    model, images, labels = trained
    held = images[300:], labels[300:]
    result = sec.shrink(model, images[:300], macs=0.1, eval_data=held, progress=False)
    report = result.report.to_dict()
    before, after = (each(held[0]).argmax(1) for each in (model, result.model))
    assert report["original"]["accuracy"] == pytest.approx((before == held[1]).float().mean())
    assert report["candidate"]["accuracy"] == pytest.approx((after == held[1]).float().mean())
    assert report["churn"] == pytest.approx((before != after).float().mean())
    assert report["churn"] > 0
    assert report["candidate"]["params"] == size(result.model)
    assert report["target"]["runtime"] == "onnxruntime"
    for row in ("Accuracy", "Parameters", "MACs", "Size", "Latency", "predictions changed"):
        assert row in str(result.report)


def test_far_better_than_magnitude_at_the_same_size(trained):
    model, images, _ = trained
    pruned = sec.prune(model, images[:2], remove=0.4).model
    shrunk = shrink(model, images[:300], params=size(pruned) / size(model)).model
    held = images[300:]
    errors = [(each(held) - model(held)).square().mean() for each in (shrunk, pruned)]
    assert errors[0] < errors[1] / 5


def global_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.mkldnn.enabled,
    )


def test_the_callers_model_and_state_are_as_they_were(trained, tmp_path):
    model, images, labels = copy.deepcopy(trained[0]).train(), *trained[1:]
    before, state = copy.deepcopy(model), global_state()
    loader = DataLoader(TensorDataset(images[:99], labels[:99]), 32, shuffle=True)
    result = shrink(model, loader, macs=0.5, target=sec.Target(runtime="torch", threads=1))
    result.save(tmp_path)
    sec.load(tmp_path, model)
    sec.inspect(model, images[:1])
    sec.prune(model, images[:1])
    assert global_state() == state
    assert same_weights(model, before)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    theirs = {tensor.data_ptr() for tensor in model.state_dict().values()}
    assert theirs.isdisjoint(tensor.data_ptr() for tensor in result.model.state_dict().values())


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_change_nothing(trained, mode):
    model, images, _ = trained
    with mode():
        result = shrink(copy.deepcopy(model).train(), images[:60].clone(), macs=0.5)
    assert same_weights(result.model, shrink(model, images[:60], macs=0.5).model)
    result.model(images).sum().backward()


def test_the_seed_decides(trained):
    model, images, _ = trained
    first, again, other = (
        shrink(model, images, macs=0.5, max_examples=64, seed=s) for s in (1, 1, 2)
    )
    assert same_weights(first.model, again.model)
    assert not same_weights(first.model, other.model)


@pytest.mark.parametrize("protect", [lambda m: [m.blocks[0].first], lambda m: "blocks.0.fi*"])
def test_protected_tensors_stay_as_they_are(trained, protect):
    model, images, _ = trained
    result = shrink(model, images[:60], macs=0.8, protect=protect(model))
    assert same_weights(result.model.blocks[0].first, model.blocks[0].first)
    assert size(result.model.blocks[1]) < size(model.blocks[1])


def test_only_what_forward_returns_is_pinned(tmp_path):
    def both(self, x):
        features = self.body(x)
        return {"features": features, "logits": self.head(features)}

    model, x = Net(both, body=mlp(8, 16, 16), head=nn.Linear(16, 3)), torch.randn(99, 8)
    assert shrink(model, x, params=0.6).model.head.in_features == 16
    result = shrink(model, x, params=0.3, forward=lambda m, x: {"scores": m(x)["logits"]})
    assert result.model.head.in_features < 16
    result.save(tmp_path, opset=20)
    assert b"scores" in (tmp_path / "model.onnx").read_bytes()


def test_outputs_count_alike_whatever_their_scale():
    def model(scale):
        torch.manual_seed(0)
        return Net(lambda m, x: (m.a(x) * scale, m.b(x)), a=mlp(8, 32, 3), b=mlp(8, 32, 3))

    x = torch.randn(200, 8)
    assert shrink(model(1024), x, macs=0.5).plan.kept == shrink(model(1), x, macs=0.5).plan.kept


def test_progress_goes_to_standard_error_and_can_be_turned_off(capsys):
    shrink(mlp(8, 16, 3), torch.randn(20, 8), macs=0.5)
    assert capsys.readouterr() == ("", "")
    shrink(mlp(8, 16, 3), torch.randn(20, 8), macs=0.5, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "Refitting" in err


def test_regression_has_no_accuracy():
    x = torch.randn(50, 8)
    report = shrink(mlp(8, 16, 3), (x, x[:, :3]), macs=0.5).report.to_dict()
    assert "churn" not in report
    assert (report["metric_name"], "accuracy" in report["candidate"]) == ("r2", False)
    assert 0 < report["output_error"] < 1
