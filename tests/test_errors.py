import pytest
import torch
from nets import Net, mlp, shrink
from torch import nn
from torch.utils.data import TensorDataset

import secateurs as sec

X = torch.randn(40, 8)


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr(
        "secateurs._train.shared_statistics.collect", lambda *_: pytest.fail("too late")
    )


@pytest.mark.usefixtures("no_long_work")
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        (iter([]), {}, "empty"),
        (X[:0], {}, "empty"),
        ([X[:0]], {}, "empty"),
        (TensorDataset(X[:0]), {}, "empty"),
        (X, {"eval_data": []}, "eval_data is empty"),
        (None, {}, "needs data: a few hundred examples"),
        ("photos/", {}, "must be a Dataset"),
        (X[:, :5], {}, r"rejected the inputs \(float32\[2, 5\]\).*shapes"),
        (X, {"eval_data": X[:, :5]}, "rejected"),
        ([{"image": X, "mask": X}], {}, "unpack="),
        ([{"image": X}], {"unpack": ("image", "mask")}, "KeyError: 'mask'"),
        ([X], {"unpack": lambda batch: batch}, r"must return \(inputs, labels\)"),
        ([X], {"unpack": "image"}, "two keys"),
        ((X, torch.zeros(39)), {}, r"\[40, 39\] rows"),
        (X.index_fill(0, torch.tensor([7]), torch.nan), {}, "NaN"),
        (X, {"macs": None}, "needs a budget"),
        (X, {"speedup": 0.5}, "speedup must be above 1"),
        (X, {"speedup": "2"}, "speedup must be"),
        (X, {"macs": 2}, "macs must be the share to keep"),
        (X, {"params": 0}, "params must be"),
        (X, {"size_mb": -1}, "size_mb must be"),
        (X, {"latency_ms": float("nan")}, "latency_ms must be"),
        (X, {"max_examples": 0}, "max_examples must be"),
        (X, {"target": "torch"}, "secateurs.Target"),
        (X, {"target": sec.Target(inputs=X[:, :5])}, "rejected"),
        (X, {"forward": "encode"}, "forward must be a function"),
        (X, {"forward": lambda model, x: None}, "returned no tensor"),
        (X, {"protect": "00"}, "matches no module or tensor. Did you mean '0'"),
        (X, {"protect": [nn.Linear(1, 1)]}, "this very model"),
        (X, {"protect": "*"}, "nothing to cut(.|\n)*protect="),
    ],
)
def test_bad_input_is_named_before_the_long_work(data, options, message):
    with pytest.raises(sec.SecateursError, match=message):
        shrink(mlp(8, 16, 3), data, **{"macs": 0.5} | options)


CALLS = [sec.inspect, sec.prune, lambda model, x: shrink(model, x, macs=0.5)]


@pytest.mark.usefixtures("no_long_work")
@pytest.mark.parametrize("call", CALLS)
def test_unusable_models(call):
    broken = mlp(8, 16, 3)
    broken[2].weight.data[0, 0] = torch.nan
    for model, message in [
        (broken, r"'2\.weight' holds NaN"),
        (broken.state_dict(), "must be a torch.nn.Module"),
        (nn.LazyLinear(3), "no values yet"),
    ]:
        with pytest.raises(sec.SecateursError, match=message):
            call(model, X)


@pytest.mark.usefixtures("no_long_work")
@pytest.mark.parametrize("call", CALLS[1:])
@pytest.mark.parametrize("model", [nn.Linear(8, 3), nn.ReLU()])
def test_nothing_to_cut(call, model):
    with pytest.raises(sec.SecateursError, match="nothing to cut"):
        call(model, X)


def test_nan_activations_name_the_layer():
    model = Net(lambda self, x: self.b(self.a(x).log()), a=nn.Linear(8, 16), b=nn.Linear(16, 3))
    with pytest.raises(sec.SecateursError, match=r"activations of the layer 'b\.weight' hold NaN"):
        shrink(model, X, macs=0.5)


def test_a_later_batch_that_the_model_rejects():
    with pytest.raises(sec.SecateursError, match=r"rejected the inputs \(float32\[\d+, 5\]"):
        shrink(mlp(8, 16, 3), [X, X, X[:, :5]], macs=0.5)


@pytest.mark.parametrize("remove", [-0.1, 1, 30, None])
def test_nonsensical_share(remove):
    with pytest.raises(sec.SecateursError, match="remove must be"):
        sec.prune(mlp(8, 16, 3), X, remove=remove)


@pytest.mark.parametrize(
    "option", [{"runtime": "tensorrt"}, {"device": "gpu"}, {"batch_size": 0}, {"threads": 1.5}]
)
def test_nonsensical_target(option):
    with pytest.raises(sec.SecateursError, match=f"{next(iter(option))} must be"):
        sec.Target(**option)
