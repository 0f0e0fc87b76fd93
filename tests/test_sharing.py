"""Weights that are tied, computed, frozen, wrapped or of another type."""

import copy

import pytest
import torch
from battery import check_cut, check_repair, check_trains, without_onnx
from nets import Net, ResidualNet, mlp, same_weights, shrink, size
from torch import nn
from torch.nn.utils import parametrizations, prune

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")


@pytest.fixture
def no_export():
    with without_onnx():
        yield


def tied():
    model = nn.Sequential(nn.Embedding(20, 16), *mlp(16, 24, 16), nn.Linear(16, 20, bias=False))
    model[-1].weight = model[0].weight
    return model


def test_tied_weights_stay_tied(tmp_path):
    ids = torch.randint(20, (4, 5))
    check_repair(tied(), (ids,))
    result = check_cut(tied(), ids, at_least=0.3)
    assert result.plan.kept["0.weight"] == result.plan.kept["4.weight"]
    result.save(tmp_path)
    for model in (result.model, sec.load(tmp_path, tied())):
        assert model[0].weight is model[-1].weight


REPARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm_by_column": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "weight_norm_of_all": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "old_weight_norm": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.2),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("kind", REPARAMETRIZATIONS)
def test_computed_weights_keep_their_values(kind, tmp_path, no_export):
    def build():
        model = mlp(6, 16, 16, 3)
        REPARAMETRIZATIONS[kind](model[2])
        return model

    model, x = build(), torch.randn(8, 6)
    model(x).sum().backward()
    before = model.eval()(x)
    result = sec.prune(model, x)
    small, kept = result.model, result.plan.kept
    small(x)
    expected = model[2].weight[kept["4.weight"][1]][:, kept["0.weight"][0]]
    torch.testing.assert_close(small[2].weight, expected)
    assert torch.equal(model(x), before)
    assert (small.state_dict().keys() == model.state_dict().keys()) == ("weight_norm" in kind)
    assert set(result.plan.removed) == model.state_dict().keys() - small.state_dict().keys()

    for each in (result, check_repair(model, (x,), name="computed_weights"), sec.prune(small, x)):
        each.save(tmp_path)
        loaded = sec.load(tmp_path, build())
        loaded.load_state_dict(each.model.state_dict())
        assert torch.equal(loaded(x), each.model(x))
    check_trains(sec.prune(model, x), x)


def test_frozen_layers_stay_frozen(trained):
    model = copy.deepcopy(trained[0])
    model.stem.requires_grad_(False)
    small = shrink(model, trained[1][:50], macs=0.6).model
    assert all(p.requires_grad != name.startswith("stem") for name, p in small.named_parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_models_keep_their_type(trained, dtype, tmp_path):
    model, images = copy.deepcopy(trained[0]).to(dtype), trained[1][:200]
    check_cut(model, images[:2].to(dtype), at_least=0.4)
    result = shrink(model, images, macs=0.5)
    assert result.report.to_dict()["churn"] < 0.1
    assert {parameter.dtype for parameter in result.model.parameters()} == {dtype}
    result.save(tmp_path)
    assert same_weights(sec.load(tmp_path, ResidualNet().to(dtype)), result.model)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


def compiled_inside(model):
    model.blocks = torch.compile(model.blocks, backend="eager")
    return model


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        compiled_inside,
        compiled_in_place,
        nn.DataParallel,
        nn.parallel.DistributedDataParallel,
    ],
)
def test_wrappers_are_taken_off(trained, wrap, request):
    if wrap is nn.parallel.DistributedDataParallel:
        request.getfixturevalue("process_group")
    inner, x = copy.deepcopy(trained[0]), trained[1][:2]
    protected = inner.blocks[0].first
    small = sec.prune(wrap(inner), x, protect=[protected]).model
    assert type(small) is ResidualNet
    assert same_weights(small, sec.prune(trained[0], x, protect="blocks.0.first").model)


def test_a_tensor_cached_during_forward_does_not_spoil_the_result():
    def forward(m, x):
        if m.cache is None:
            m.cache = torch.ones(x.shape[1])
        return m.net(x * m.cache)

    model, x = Net(forward, net=mlp(4, 8, 2), cache=None), torch.randn(2, 4, requires_grad=True)
    result = sec.prune(model, x)
    result.model(x).sum().backward()
    assert model.cache is None
    assert size(result.model) < size(model)


def test_norms_without_tensors_state_their_new_size():
    norms = [
        nn.GroupNorm(4, 16, affine=False),
        nn.InstanceNorm1d(16),
        nn.BatchNorm1d(16, affine=False, track_running_stats=False),
    ]
    layers = [layer for norm in norms for layer in (norm, nn.Conv1d(16, 16, 1))]
    model = nn.Sequential(nn.Conv1d(3, 16, 1), *layers)
    small = sec.prune(model, torch.randn(2, 3, 5), remove=0.5).model
    assert small[1].num_channels == small[3].num_features == small[5].num_features == 8


def test_composite_layers_state_their_new_sizes():
    model = nn.ModuleList(
        [
            nn.Linear(3, 16),
            nn.Transformer(16, 4, 1, 1, 8, batch_first=True),
            nn.AdaptiveLogSoftmaxWithLoss(16, 20, [10]),
        ]
    )

    def forward(model, x):
        return model[2].log_prob(model[1](model[0](x), model[0](x))[:, 0])

    small = sec.prune(model, torch.randn(2, 5, 3), remove=0.5, forward=forward).model
    assert (small[1].d_model, small[1].nhead, small[2].in_features) == (8, 2, 8)


def test_any_library_that_saves_a_config_warns_of_a_cut():
    class Saved(nn.Sequential):
        @classmethod
        def from_pretrained(cls, folder):
            return cls(*mlp(6, 12, 3))

    with pytest.warns(UserWarning, match="from_pretrained"):
        sec.prune(Saved(*mlp(6, 12, 3)), torch.randn(2, 6))
