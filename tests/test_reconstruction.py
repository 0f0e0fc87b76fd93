"""Fitting whole blocks in the time that `minutes` leaves. A made-up clock gives the times."""

import copy
from types import SimpleNamespace

import pytest
import torch
from nets import Block, Net, conv, mlp, same_weights, shrink
from reduced import smooth_images
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from secateurs import _clock
from secateurs._data.calls import as_call
from secateurs._fit.blocks import descent
from secateurs._fit.blocks.boundaries import END, START, block_ends, boundaries, own_parameters
from secateurs._fit.blocks.errors import BlockErrors
from secateurs._graph.trace.replay import Programs
from secateurs._methods import reconstruction

pytestmark = [
    pytest.mark.usefixtures("quick_timing"),
    pytest.mark.filterwarnings("ignore:.*config"),
]


@pytest.fixture(autouse=True)
def time(monkeypatch):
    stopped = SimpleNamespace(now=0.0, monotonic=lambda: stopped.now)
    monkeypatch.setattr(_clock, "time", stopped)
    monkeypatch.setattr(reconstruction, "_MOST_EPOCHS", 20)
    monkeypatch.setattr(reconstruction, "_MOST_COPIES", 2)
    return stopped


def deep():
    blocks = nn.Sequential(*(Block(12) for _ in range(6)))
    parts = {"stem": conv(3, 12), "blocks": blocks, "head": nn.Conv2d(12, 6, 1)}
    model = Net(lambda m, x: m.head(m.blocks(m.stem(x).relu())), **parts)
    torch.optim.swa_utils.update_bn([smooth_images(32, 16)], model)
    return model.eval()


def program_of(model, x):
    return Programs(model)(as_call(x, model, None))


def test_blocks_end_only_where_a_single_activation_passes():
    program = program_of(deep(), smooth_images(2, 16))
    found = boundaries(program.trace, program.layers)
    firsts = [f"blocks.{n}.first.0.weight" for n in range(6)]
    assert [*found] == [START, *firsts, "head.weight", END]
    del found[START], found[END]
    assert block_ends(program, found) == [START, firsts[3], END]


def test_a_block_does_not_change_a_weight_that_another_uses():
    shared, own = nn.Linear(4, 4), nn.Linear(4, 4)
    model = Net(lambda m, x: m.shared(m.own(m.shared(x))), shared=shared, own=own)
    trace = program_of(model, torch.randn(2, 4)).trace
    assert own_parameters(trace, 1, 3) == ["own.weight", "own.bias"]


def images():
    return deep(), smooth_images(320, 16), {}


def texts():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.BertConfig(
        vocab_size=30, num_hidden_layers=2, initializer_range=0.15, **sizes
    )
    mask = 1 * (torch.arange(12) < torch.randint(4, 13, (640, 1)))
    data = {"input_ids": torch.randint(1, 30, mask.shape) * mask, "attention_mask": mask}
    return transformers.BertForTokenClassification(config).eval(), data, {}


def factored():
    """A function of two numbers fits through thin layers, but only if they change together."""
    return mlp(2, 64, 64, 64, 1), torch.randn(640, 2), {"methods": "lowrank", "macs": 0.1}


def weight_normed():
    model = mlp(8, 48, 48, 3)
    weight_norm(model[2])
    return model, torch.randn(640, 8), {}


def rows(data, index):
    return {name: x[index] for name, x in data.items()} if isinstance(data, dict) else data[index]


@pytest.mark.parametrize("job", [images, texts, factored, weight_normed])
def test_spare_minutes_lower_the_error_on_new_examples_and_keep_the_cut(job):
    model, data, options = job()
    original, new = copy.deepcopy(model), rows(data, slice(128))
    data = [rows(data, slice(128, None))]
    options = {"macs": 0.3, "methods": "prune", "eval_data": [new]} | options
    quick, patient = (shrink(model, data, minutes=x, **options) for x in (None, 10))
    errors = [x.report.to_dict()["output_error"] for x in (quick, patient)]
    assert errors[1] < 0.95 * errors[0]
    assert patient.plan.kept == quick.plan.kept
    assert "fitting whole blocks" in str(patient.report)
    assert same_weights(model, original)


def test_protected_layers_and_input_reductions_stay_as_they_were():
    model, x = deep(), smooth_images(128, 32)
    options = {"macs": 0.02, "methods": ("prune", "resolution"), "protect": ["stem"]}
    quick, patient = (shrink(model, x, minutes=each, **options) for each in (None, 10))
    assert patient.report.to_dict()["compression"]["methods"] == ["prune", "resolution"]
    assert not same_weights(quick.model, patient.model)
    assert same_weights(patient.model.stem, model.stem)
    assert patient.model(x[:2]).shape == (2, 6, 32, 32)


def test_steps_that_do_harm_are_undone(monkeypatch):
    monkeypatch.setattr(descent, "_DENSE_RATE", 1e4)
    monkeypatch.setattr(descent, "_LARGEST_RATE", 1e4)
    model, x = mlp(8, 48, 48, 3), torch.randn(512, 8)
    quick, patient = (shrink(model, x, macs=0.3, minutes=each) for each in (None, 10))
    assert same_weights(quick.model, patient.model)
    assert "fitting whole blocks" not in str(patient.report)


def test_the_steps_end_when_the_time_does(monkeypatch, time):
    def slow_step(*_):
        time.now += 1

    monkeypatch.setattr(torch.optim.Adam, "zero_grad", slow_step)
    shrink(deep(), smooth_images(256, 16), macs=0.3, minutes=2)
    assert 80 < time.now <= 120


def test_blocks_are_fitted_before_training_in_the_time_that_it_leaves(monkeypatch, time):
    def slow_step(*_):
        time.now += 1

    monkeypatch.setattr(torch.optim.Adam, "step", slow_step)
    result = shrink(deep(), smooth_images(256, 16), macs=0.3, steps=200, minutes=7)
    assert 300 < time.now <= 420
    assert result.report.to_dict()["training"]["steps"] == 200


def test_fitting_blocks_before_a_short_training_lowers_the_error():
    model, x = deep(), smooth_images(448, 16)
    options = {"macs": 0.3, "steps": 10, "eval_data": x[:128]}
    quick, patient = (shrink(model, x[128:], minutes=each, **options) for each in (None, 10))
    errors = [each.report.to_dict()["output_error"] for each in (quick, patient)]
    assert errors[1] < 0.95 * errors[0]


def test_blocks_are_fitted_on_training_examples_but_never_on_those_that_validate(monkeypatch):
    def recorded(self, batches):
        seen.extend(row for batch in batches for row in batch.call.args[0][:, 0].tolist())
        return start(self, batches)

    seen, start = [], BlockErrors.on
    monkeypatch.setattr(BlockErrors, "on", recorded)
    monkeypatch.setattr(reconstruction, "_MOST_COPIES", 12)
    x = torch.randn(600, 8)
    shrink(mlp(8, 48, 48, 3), x, macs=0.3, steps=2, max_examples=128, eval_data=x[:8], minutes=10)
    assert len(seen) == len(set(seen)) > 500


def test_training_resumes_from_the_blocks_that_were_fitted_before(monkeypatch, tmp_path):
    model, x = mlp(8, 48, 48, 3), torch.randn(512, 8)
    options = {"macs": 0.3, "steps": 8, "minutes": 10, "workdir": tmp_path}
    first = shrink(model, x, **options)
    monkeypatch.setattr(reconstruction, "_MOST_EPOCHS", 1)  # as if less time were left
    again = shrink(model, x, **options)
    assert same_weights(first.model, again.model)
    assert "fitting whole blocks" in str(again.report)


def test_a_model_that_rejects_varied_examples_still_gets_a_result():
    def sorted_ids_only(model, ids):
        assert ids.diff().min() >= 0
        return model.layers(model.table(ids))

    model = Net(sorted_ids_only, table=nn.Embedding(50, 8), layers=mlp(8, 48, 48, 3))
    result = shrink(model, torch.randint(50, (256, 12)).sort().values, macs=0.3, minutes=10)
    assert result.report.to_dict()["budget_met"]
