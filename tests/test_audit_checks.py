"""The checks that run on request."""

import numpy as np
import pytest
import torch
from audited import audit, lookup, nudged
from nets import Net, enlivened, mlp
from torch import nn
from torchmetrics.functional.classification import binary_auroc

import secateurs as sec
from secateurs._audit.checks import jacobian, laca, ood, read_checks, universal
from secateurs._data.batches import Batch
from secateurs._data.calls import Call


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def test_ood_scores():
    scores = ood.scores(torch.tensor([[2.0, 0, 0], [12, 10, 10]]))
    assert scores["softmax"] == near([0.78699, 0.78699])
    assert scores["energy"] == near([2.23954, 12.23954])
    found = ood.separation(np.array([0.9, 0.8, 0.6, 0.4]), np.array([0.6, 0.3, 0.2]))
    assert found == near({"auroc": 0.875, "accepted": 1 / 3})
    assert laca.score(np.array([[[0.5, 0.46, 0.04]], [[0.02, 0.03, 0.95]]])) == near([0.04])


def test_out_of_distribution_inputs(trained):
    model, images, labels = trained
    other, ood_inputs = nudged(model, 0.02), torch.randn(100, 3, 6, 6)
    checks = audit(model, other, (images, labels), ood_data=ood_inputs, checks=["laca"])["checks"]
    energy = other(torch.cat([images, ood_inputs])).detach().logsumexp(1)
    expected = binary_auroc(energy / 100, torch.arange(700) < 600).item()
    assert checks["ood"]["candidate"]["energy_auroc"] == pytest.approx(expected, abs=1e-4)
    assert checks["laca"]["original"]["auroc"] > 0.6


def test_every_check_of_a_model_against_itself_gives_the_same_twice(trained):
    model, images, labels = trained
    names = {"noise": {"size": 2}, "universal": {"size": 1, "steps": 3}, "jacobian": {}, "laca": {}}
    checks = audit(model, model, (images[:120], labels[:120]), ood_data=-images[:20], checks=names)[
        "checks"
    ]
    assert checks.keys() == {"ood", *names}
    assert all(each["original"] == each["candidate"] != {} for each in checks.values())
    assert checks["noise"]["original"]["noisy"] < checks["noise"]["original"]["clean"]
    errors = checks["universal"]["original"]
    assert errors["attacked_error"] > errors["random_error"] + 0.2


def test_the_universal_perturbation_of_a_linear_model():
    weight = torch.tensor([1, -2, 0.5])
    inputs = torch.tensor([0.3, 0.6, 0.6, 0.2])[:, None] * torch.tensor([1.0, 0, 0])
    batches = [Batch(Call((inputs,), {}), torch.ones(4, dtype=torch.long))]

    def logits(call):
        return torch.stack([torch.zeros(4), call.args[0] @ weight], 1)

    shift = universal.fit(logits, batches, torch.zeros(3), 0.1, 5)
    assert shift.tolist() == near([-0.1, 0.1, -0.1])
    assert universal.error_rate(logits, batches, shift) == 0.5


@pytest.mark.parametrize(("classes", "tolerance"), [(4, 1e-5), (300, 0.1)])
def test_the_jacobian_of_a_linear_model_is_its_weight(classes, tolerance):
    model = nn.Linear(64, classes)
    found = audit(model, model, torch.randn(40, 64), checks="jacobian")["checks"]["jacobian"]
    assert found["original"]["norm"] == pytest.approx(model.weight.norm().item(), rel=tolerance)
    assert found["original"]["cosine"] == near(1)
    pair = torch.tensor([[1.0, 0], [0, 2]]), torch.tensor([[2.0, 0], [1, 0]])
    assert jacobian.cosine(*pair).item() == near(0.4)


def test_lipschitz_reads_a_network_with_batch_norm():
    layers = nn.Linear(2, 5), nn.BatchNorm1d(5), nn.ReLU(True), nn.Dropout(), nn.Linear(5, 3)
    model, x = enlivened(nn.Sequential(*layers)), 6 * torch.rand(1000, 2) - 3
    found = audit(model, model, x, checks=["lipschitz"])["checks"]["lipschitz"]["original"]
    slopes = torch.func.vmap(torch.func.jacrev(lambda row: model(row[None])[0]))(x)
    assert (
        found["lower"] == found["upper"] == near(torch.linalg.matrix_norm(slopes, 2).max().item())
    )


@pytest.mark.parametrize(
    ("check", "model", "data", "reason"),
    [
        ("lipschitz", Net(lambda m, x: m.net(x) + x, net=mlp(4, 8, 4)), torch.randn(9, 4), "chain"),
        ("lipschitz", nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(9, 4), "chain"),
        ("noise", lookup(torch.randn(9, 3)), torch.arange(9), "whole numbers"),
        ("universal", mlp(4, 1), torch.randn(9, 4), "one class"),
    ],
)
def test_a_check_that_does_not_apply_leaves_a_note(check, model, data, reason):
    report = audit(model, model, data, checks=[check])
    assert "checks" not in report
    assert reason in report["notes"][-1]


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        (["nois"], "There is no check 'nois'"),
        (5, "There is no check 5"),
        ({"noise": {"steps": 2}}, r"takes the options \['size'\]"),
        ({"noise": {"size": 0}}, "above 0"),
        ("laca", "ood_data"),
    ],
)
def test_bad_checks_are_refused(checks, message):
    with pytest.raises(sec.SecateursError, match=message):
        read_checks(checks, has_ood_data=False)


def test_checks_take_names_or_options():
    given = {"lipschitz": {"seconds": 0.5}, "universal": {"steps": 2.5}, "noise": None}
    assert read_checks(given, has_ood_data=True) == {"ood": {}} | given | {"noise": {}}
    assert read_checks("noise", has_ood_data=False) == {"noise": {}}
