"""Choosing and repairing, on problems with a known answer."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from nets import Net, mlp, shrink
from torch import nn

from secateurs._data.calls import as_call
from secateurs._fit.moments import Gram
from secateurs._fit.readers import ObsMatrices
from secateurs._fit.repair.activation import through_activation
from secateurs._fit.repair.response import Response
from secateurs._fit.repair.ridge import Fold, best_fit
from secateurs._fit.repair.samples import RowSample
from secateurs._graph.trace.replay import Programs
from secateurs._methods.channels.obs import eliminate

pytestmark = pytest.mark.usefixtures("quick_timing")


@pytest.mark.parametrize("run", [1, 3])
def test_the_surgeons_losses_are_those_of_an_exact_refit(run):
    width = 6
    x = (
        torch.randn(200, width * run, dtype=torch.float64)
        @ torch.randn(width * run, width * run).double()
    )
    weight = torch.randn(4, width * run, dtype=torch.float64)
    curve = eliminate(
        [ObsMatrices((x.T @ x).inverse()[None].contiguous(), weight[None].clone())], width
    )

    def residual(units):
        part = x.unflatten(1, (width, run))[:, units].flatten(1)
        return (
            (part @ torch.linalg.lstsq(part, x @ weight.T).solution - x @ weight.T).square().sum()
        )

    for count in range(1, width):
        before = curve.order[: count + 1].tolist()
        assert curve.losses[count] == pytest.approx(residual(before[:-1]))
        assert curve.losses[count] == pytest.approx(
            min(residual([unit for unit in before if unit != going]) for going in before)
        )


LAYERS = {
    "linear": lambda: (nn.Linear(5, 3, bias=False), torch.randn(2, 4, 5)),
    "einsum": lambda: (
        Net(
            lambda m, x: torch.einsum("bhi,hoi->boh", x, m.w), w=nn.Parameter(torch.randn(2, 3, 5))
        ),
        torch.randn(4, 2, 5),
    ),
    "dilated": lambda: (nn.Conv1d(4, 6, 3, 2, 3, dilation=2, bias=False), torch.randn(2, 4, 9)),
    "same": lambda: (nn.Conv2d(2, 3, (2, 3), padding="same", bias=False), torch.randn(2, 2, 4, 5)),
    "grouped": lambda: (
        nn.Conv3d(4, 6, 2, padding=1, groups=2, bias=False),
        torch.randn(2, 4, 3, 3, 2),
    ),
    "transposed": lambda: (
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, bias=False),
        torch.randn(2, 4, 3, 4),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_is_a_matrix_product_of_its_rows(name):
    layer, x = LAYERS[name]()
    ((site,),) = Programs(layer)(as_call(x, layer, None)).layers.values()
    rows = torch.arange(site.rows)
    product = site.input_rows(x, rows) @ site.weight_matrix(next(layer.parameters())).mT
    torch.testing.assert_close(product, site.output_rows(layer(x), rows))


@pytest.mark.parametrize(("most_bytes", "files"), [(1e9, 0), (1e6, 1), (0, 2)])
def test_a_gram_matrix_in_pieces_equals_the_whole(most_bytes, files, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rows, gram, other = torch.randn(2, 900, 700), Gram(most_bytes=most_bytes), Gram()
    for piece in rows[:, :600].split([1, 30, 400, 169], 1):
        gram.add(piece)
    for piece in rows[:, 600:].split([290, 10], 1):
        other.add(piece)
    gram.merge(other.state())
    whole, close = rows.mT @ rows, partial(torch.testing.assert_close, atol=1e-3, rtol=1e-4)
    close(gram.total(), whole)
    close(gram.diagonal(), whole.diagonal(dim1=1, dim2=2))
    close(gram.last_column(), whole[:, :, -1])
    assert len(list(tmp_path.glob("*/*"))) == files


def folds(x, errors):
    training, validation = Fold(), Fold()
    for fold, rows in ((training, slice(0, 400)), (validation, slice(400, None))):
        fold.add(x[None, rows], errors[None, rows], torch.ones(len(x[rows])))
    return training, validation


def test_the_ridge_recovers_a_change_despite_dead_and_repeated_columns():
    x = torch.randn(500, 6)
    x[:, 0], x[:, 1] = 0, x[:, 2]
    errors = x @ torch.randn(6, 3) + 2
    (change,) = best_fit(*folds(x, errors), with_offset=True).change.mT
    torch.testing.assert_close(
        F.linear(x, change[:, :-1], change[:, -1]), errors, atol=1e-2, rtol=0
    )
    assert change[:, 0].abs().max() == 0


@pytest.mark.parametrize("with_offset", [False, True])
def test_few_wide_rows_give_the_fit_that_their_gram_matrix_gives(with_offset, monkeypatch):
    x = torch.randn(500, 20) @ torch.randn(20, 1600) + torch.randn(500, 1600) + 1
    errors = x @ torch.randn(1600, 2) / 40 + torch.randn(500, 2)
    summed = best_fit(*folds(x, errors), with_offset).change
    monkeypatch.setattr("secateurs._fit.moments._WIDE", 100)
    training, validation = folds(x, errors)
    assert training.gram.rows() is not None
    few = best_fit(training, validation, with_offset).change
    torch.testing.assert_close(few, summed, atol=0.01 * summed.abs().max(), rtol=0)


def test_a_large_layer_chooses_its_ridge_on_some_outputs_and_fits_them_all(monkeypatch):
    x = torch.randn(500, 200)
    errors = x @ torch.randn(200, 1024) / 14 + torch.randn(500, 1024)
    whole = best_fit(*folds(x, errors), with_offset=True).change
    monkeypatch.setattr("secateurs._fit.repair.ridge._MOST_WEIGHTS_TO_TRY_WHOLE", 0)
    torch.testing.assert_close(best_fit(*folds(x, errors), with_offset=True).change, whole)


def test_a_flattening_too_wide_for_a_gram_matrix():
    """Its 131,072 columns would need 69 GB."""
    model = nn.Sequential(nn.Conv2d(1, 32, 1), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 64 * 64, 3))
    images = F.interpolate(torch.randn(100, 1, 2, 2), 64)
    result = shrink(model, images, params=0.25)
    assert result.report.to_dict()["output_error"] < 0.1


def test_a_change_that_does_not_carry_over_is_not_made():
    x = torch.randn(500, 6)
    errors = x * torch.where(torch.arange(500) < 400, 1, -1)[:, None]
    assert best_fit(*folds(x, errors), with_offset=False) is None


def test_errors_that_a_relu_hides_do_not_spoil_the_fit():
    x, true = torch.randn(500, 6), 0.3 * torch.randn(6, 3)
    preactivations = 3 * x[:, :3]
    errors = x @ true - 4.0 * (preactivations + x @ true < 0)
    layer = nn.ReLU()
    (relu,) = Programs(layer)(as_call(x, layer, None)).trace.nodes
    response = Response(torch.ones(1, 1, 3), torch.zeros(1, 1, 3), relu)
    evidence = RowSample(
        x[None], errors[None], preactivations[None], torch.ones(500), torch.zeros(500)
    )
    fit = best_fit(*folds(x, errors), with_offset=True)

    def visible_error(change):
        reached = preactivations + x @ change[0, :-1] + change[0, -1]
        return (reached.relu() - (preactivations + errors).relu()).square().mean()

    improved = through_activation(fit, response, [evidence], [evidence])
    assert visible_error(improved) < 0.75 * visible_error(fit.change)
    # Where the linear fit is exact on the validation rows, no round can be kept.
    exact = replace(evidence, errors=x[None] @ fit.change[:, :-1] + fit.change[:, -1:])
    assert torch.equal(through_activation(fit, response, [evidence], [exact]), fit.change)


def test_a_model_whose_path_depends_on_its_layers_is_recorded_with_their_results():
    def forward(m, x):
        return m.up(x) if m.gate(x).sum() > 0 else m.down(x)

    model = Net(forward, gate=nn.Linear(2, 1, bias=False), up=mlp(2, 4, 1), down=mlp(2, 4, 1))
    programs, x = Programs(model), model.gate.weight.detach()
    taken = [[*programs(as_call(each, model, None)).layers][-1] for each in (x, -x, x, -x)]
    assert taken == ["up.2.weight", "down.2.weight"] * 2


def test_repeated_and_dead_units_go_for_free():
    model = mlp(8, 24, 3)
    with torch.no_grad():
        for tensor in model[0].parameters():
            tensor[8:16] = 3 * tensor[:8]
        model[0].bias[16:] = -100
    result = shrink(model, torch.randn(400, 8), macs=0.34)
    assert sorted(unit % 8 for unit in result.plan.kept["0.bias"][0] if unit < 16) == [*range(8)]
    assert result.report.to_dict()["output_error"] < 1e-2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_repeated_recurrent_units_go_for_free(kind, monkeypatch):
    layer, head = kind(3, 16, batch_first=True), nn.Linear(16, 2)
    model, x = (
        Net(lambda m, x: m.head(m.layer(x)[0]), layer=layer, head=head),
        torch.randn(200, 12, 3),
    )
    with torch.no_grad():
        layer.weight_hh_l0 *= 2
        for tensor in layer.parameters():
            gates = tensor.unflatten(0, (-1, 2, 8))
            gates[:, 1] = gates[:, 0]

    def error():
        return shrink(model, x, params=0.35).report.to_dict()["output_error"]

    forced = error()
    monkeypatch.setattr("secateurs._fit.repair.refit.is_recurrent", lambda *_: False)
    assert forced < min(0.01, error() / 2)


@pytest.mark.parametrize("count", [2, 8, 32])
def test_few_examples_do_no_harm(trained, count, monkeypatch):
    model, images, _ = trained
    options = {"macs": 0.3, "eval_data": images[300:]}
    repaired = shrink(model, images[:count], **options).report.to_dict()
    monkeypatch.setattr("secateurs._methods.repair.refit", lambda *_: None)
    unrepaired = shrink(model, images[:count], **options).report.to_dict()
    assert repaired["output_error"] <= unrepaired["output_error"]


def test_a_repair_in_bfloat16_is_as_good_as_one_in_float32(trained, monkeypatch):
    model, images, _ = trained

    def error():
        small = shrink(model, images[:300], macs=0.4).model
        return (small(images[300:]) - model(images[300:])).square().mean().item()

    exact = error()
    for module in ("_train.shared_statistics", "_methods.repair"):
        monkeypatch.setattr(f"secateurs.{module}.passes_in_bfloat16", lambda *_: True)
    assert exact != error() < 1.15 * exact
