"""Models that act or recur: distributions, data that follows the model, noisy metrics, state."""

import numpy as np
import onnxruntime
import pytest
import torch
from nets import Net, mlp, shrink, size
from torch import distributions, nn

import secateurs as sec
from secateurs._audit.own_metric import MOST_CALLS, compare_by_function

pytestmark = pytest.mark.usefixtures("quick_timing")

HEADS = {
    "logits": lambda y: distributions.Categorical(logits=y),
    "probs": lambda y: distributions.Categorical(y.softmax(1)),
    "independent": lambda y: distributions.Independent(distributions.Normal(y, y.exp()), 1),
    "squashed": lambda y: distributions.TransformedDistribution(
        distributions.Normal(y, 1), distributions.TanhTransform()
    ),
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_a_distribution_keeps_its_likelihoods(head):
    model, x = Net(lambda self, x: head(self.body(x)), body=mlp(2, 128, 3)), torch.randn(300, 2)
    small = shrink(model, x, params=0.3).model
    drawn = model(x).sample()
    assert size(small) <= 0.3 * size(model)
    assert (small(x).log_prob(drawn) - model(x).log_prob(drawn)).abs().mean() < 0.03


def test_the_file_gives_the_arguments_of_a_distribution(tmp_path):
    model = Net(lambda self, x: distributions.Normal(y := self.body(x), y.exp()), body=mlp(2, 8, 3))
    (result := sec.prune(model, x := torch.randn(4, 2))).save(tmp_path, input_names=["x"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for name in ("loc", "scale"):
        wanted = getattr(result.model(x), name).detach()
        np.testing.assert_allclose(session.run([name], {"x": x.numpy()})[0], wanted, atol=1e-5)


@pytest.mark.parametrize("steps", [0, 60])
def test_a_cut_model_is_fitted_where_it_goes(steps):
    model, far = mlp(4, 64, 64, 2), torch.randn(300, 4) + 6

    def visited(policy):
        return torch.randn(300, 4) + 6 * (size(policy) < size(model))

    def error(data):
        return (shrink(model, data, params=0.1, steps=steps).model(far) - model(far)).norm()

    assert error(visited) < error(visited(model)) / 2


def test_distill_collects_with_the_teacher_and_then_with_the_student():
    teacher, student, sizes = mlp(4, 32, 2), mlp(4, 8, 2), []

    def visited(policy):
        sizes.append(size(policy))
        return torch.randn(100, 4)

    sec.distill(student, teacher, visited, steps=6, progress=False)
    assert sizes == [size(teacher), *[size(student)] * 3]


def test_a_data_function_that_fails_is_named():
    with pytest.raises(sec.SecateursError, match=r"(?s)data function failed.*data\(model\)"):
        shrink(mlp(4, 8, 2), lambda: None, params=0.5)


def noisy_return(policy, seeds):
    starts = torch.randn(len(seeds), 4)
    return -policy(starts).square().sum(1)


def test_eval_data_may_be_what_only_the_metric_reads():
    options = {"params": 0.5, "metric": noisy_return}
    model, x = mlp(4, 32, 2), torch.randn(200, 4)
    report = shrink(model, x, eval_data=range(17), **options).report.to_dict()
    assert (report["metric_name"], report["metric_values"]) == ("noisy_return", 17)
    assert report["evaluated_on"] == "held_out"
    assert any("only your metric" in note for note in report["notes"])
    with pytest.raises(sec.SecateursError, match=r"(?s)rejected the inputs.*metric function"):
        shrink(model, x, params=0.5, metric=lambda m, x: m(x).sum(), eval_data=torch.randn(9, 5))


@pytest.mark.parametrize(("noise", "calls"), [(0, 2), (0.001, 8), (1, MOST_CALLS)])
def test_a_metric_is_repeated_until_its_noise_is_below_the_drop(noise, calls):
    seen = []

    def metric(level, _):
        seen.append(level)
        return level * (1 + noise * np.random.randn())

    paired = compare_by_function(metric, [lambda: 2, lambda: 1], None, 0, to_resolve=0.01)
    assert len(seen) == 2 * calls
    assert paired.drop == pytest.approx(1, abs=noise)


def test_max_drop_holds_for_a_noisy_metric():
    model = mlp(4, 64, 2)

    def closeness(policy, _):
        starts = torch.randn(4, 4)
        return -(policy(starts) - model(starts)).abs().mean()

    result = shrink(model, torch.randn(300, 4), max_drop=0.02, params=0.5, metric=closeness)
    assert result.report.to_dict()["metric_values"] >= 8
    assert -np.mean([closeness(result.model, None).item() for _ in range(200)]) < 0.02


def test_a_state_is_cut_with_its_cell_and_the_file_takes_one_step(tmp_path):
    def step(self, x, state):
        return self.out(state := self.cell(x, state)), state

    def unrolled(model, inputs):
        state = None
        for x in inputs.unbind(1):
            answer, state = model(x, state)
        return answer

    model = Net(step, cell=nn.GRUCell(3, 32), out=nn.Linear(32, 2))
    result = shrink(model, torch.randn(64, 4, 3), params=0.3, forward=unrolled)
    width = result.model.cell.hidden_size
    assert width < 20
    inputs = {"x": torch.randn(1, 3), "state": torch.randn(1, width)}
    result.save(tmp_path, inputs=tuple(inputs.values()), input_names=[*inputs])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(None, {name: each.numpy() for name, each in inputs.items()})
    for own, wanted in zip(found, result.model(*inputs.values()), strict=True):
        np.testing.assert_allclose(own, wanted.detach(), atol=1e-5)
