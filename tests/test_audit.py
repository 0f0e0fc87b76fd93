"""Verdicts, harm to classes and groups, ONNX files, and what `audit` refuses."""

import copy
import weakref

import numpy as np
import pytest
import torch
from audited import audit, audit_outputs, logits_for, lookup, nudged
from nets import Net, mlp, same_weights, shrink
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import secateurs as sec
from secateurs._audit.findings.per_class import class_figures
from secateurs._audit.outputs.measurements import measure_outputs
from secateurs._audit.outputs.pairing import Pairing
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._data.isolation import quiet

X = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


def test_flips_of_each_kind():
    answers = ([0, 0, 1, 0, 2, 1], [0, 1, 1, 1, 2, 0])
    report = audit_outputs(*(logits_for(a, 3) for a in answers), torch.tensor([0, 0, 1, 1, 2, 2]))
    assert (report["drop"], report["churn"], report["verdict"]) == (0, 0.5, "undecided")
    assert report["flips"] == {"right_to_wrong": 1, "wrong_to_right": 1, "wrong_to_wrong": 1}
    assert report["examples_needed"] > 1000
    assert [each["index"] for each in report["worst_examples"]] == [1]


def test_indices_and_groups_follow_examples_that_are_batched_out_of_order():
    labels = torch.arange(60) % 2
    before, after = logits_for(labels, 2), logits_for(labels, 2)
    after[[41, 7, 22]] = logits_for(1 - labels[[41, 7, 22]], 2) * torch.tensor([[3], [2], [1]])

    class Ragged(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return torch.full((1 + index % 3,), index), labels[index]

    models = (Net(lambda self, rows, table=table: table[rows[:, 0]]) for table in (before, after))
    groups = ["hit" if index in (41, 7, 22) else "rest" for index in range(60)]
    report = audit(*models, Ragged(), subgroups=groups)
    assert [each["index"] for each in report["worst_examples"]] == [41, 7, 22]
    assert [group["drop"] for group in report["subgroups"][0]["groups"]] == [1, 0]


def harmed_in_simulation(random, loss):
    labels = np.repeat(np.arange(10), 500)
    kind = random.random(5000)
    lost = kind < 0.03 + loss * (labels == 4)
    before, after = (
        torch.tensor((labels + wrong) % 10) for wrong in (kind > 0.9, lost | (kind > 0.93))
    )
    pairing = Pairing(lambda _: [before], lambda _: [after])
    batch = Batch(Call((before,), {}), torch.tensor(labels))
    return class_figures(measure_outputs(pairing, [batch]), {}).harmed_classes


def test_only_real_harm_is_named():
    random = np.random.default_rng(0)
    assert np.mean([bool(harmed_in_simulation(random, 0)) for _ in range(400)]) <= 0.05
    assert np.mean([4 in harmed_in_simulation(random, 0.1) for _ in range(100)]) >= 0.95


def test_groups_with_their_error_rates():
    labels = torch.tensor([1, 0, 1, 0, 0, 1, 1, 1] * 20)
    answers = torch.tensor([1, 0, 1, 1, 0, 1, 0, 0] * 20)
    columns = {"sex": (["F"] * 4 + ["M"] * 4) * 20, "all": torch.zeros(160, dtype=torch.long)}
    report = audit_outputs(logits_for(labels, 2), logits_for(answers, 2), labels, subgroups=columns)
    by_sex, (women, men) = report["subgroups"][0], report["subgroups"][0]["groups"]
    assert by_sex["between_group_index"] == {"original": 0, "candidate": pytest.approx(9 / 98)}
    assert (women["group"], women["candidate"]["false_positive_rate"]) == ("F", 0.5)
    assert men["candidate"]["false_negative_rate"] == pytest.approx(2 / 3)
    assert (men["candidate"]["accuracy"], men["harmed"]) == (0.5, True)


def test_a_candidate_with_nan_fails():
    before = logits_for(Y, 3)
    after = before.index_fill(0, (Y == 0).nonzero()[0], torch.nan)
    report = audit_outputs(before, after, Y, max_drop=0.5)
    assert report["verdict"] == "fail"
    assert "NaN" in report["notes"][0]


def test_metric_functions():
    model = mlp(8, 16, 3)
    other = nudged(model, 0.3)

    def hits(model, batches):
        model.zero_grad()
        return torch.cat([model(x).argmax(1) == y for x, y in batches])

    named, each = audit(model, other, (X, Y)), audit(model, other, iter([(X, Y)]), metric=hits)
    assert (each["metric_name"], each["drop_interval"]) == ("hits", named["drop_interval"])
    for limit, verdict in ((0.01, "pass"), (0.009, "fail")):
        scores = iter([0.95, 0.94])
        one = audit(model, other, "a game", metric=lambda *_, s=scores: next(s), max_drop=limit)
        assert (one["verdict"], "drop_interval" in one) == (verdict, False)


def export(model, path, example, **options):
    with quiet():
        torch.onnx.export(model, example, path, dynamo=False, **options)
    return path


@pytest.mark.parametrize("batch", [1, 7, None])
def test_onnx_files_with_a_fixed_or_a_free_batch(tmp_path, batch):
    model = mlp(8, 16, 3).eval()
    other = nudged(model, 0.3)
    axes = None if batch else {"x": {0: "n"}}
    files = [
        export(
            each, tmp_path / f"{number}.onnx", X[: batch or 2], input_names=["x"], dynamic_axes=axes
        )
        for number, each in enumerate((model, other))
    ]
    expected, report = audit(model, other, (X, Y)), audit(*files, (X.double().numpy(), Y))
    assert report["flips"] == expected["flips"]
    for name in ("accuracy", "macs", "params"):
        assert report["candidate"][name] == expected["candidate"][name]
    assert report["candidate"]["size_mb"] == files[1].stat().st_size / 1e6
    assert report["target"]["runtime"] == "onnxruntime"


def test_a_module_against_another_tools_file_is_timed_on_one_runtime(tmp_path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(8, 64, 3)

        def forward(self, values, mask):
            return {"logits": self.net(values * mask + mask)}

    model, mask = Masked().eval(), torch.rand(300, 8)
    axes = {name: {0: "n"} for name in ("values", "mask")}
    file = export(model, tmp_path / "a.onnx", (X, mask), input_names=[*axes], dynamic_axes=axes)
    with quiet():
        quantize_dynamic(file, tmp_path / "int8.onnx", reduce_range=True)

    def mean_logit(model, data):
        return model(mask=data["mask"], values=data["values"])["logits"].mean(1)

    report = audit(model, tmp_path / "int8.onnx", {"mask": mask, "values": X}, metric=mean_logit)
    assert 0 < report["output_error"] < 0.05
    assert (report["verdict"], report["target"]["runtime"]) == ("pass", "onnxruntime")
    assert report["candidate"]["macs"] == report["original"]["macs"] == 8 * 64 + 64 * 3


def test_costs_and_layers_agree_with_prune(trained):
    model, images, labels = trained
    result = sec.prune(model, images[:2], remove=0.5)
    report, counted = audit(model, result.model, (images, labels)), result.report.to_dict()
    assert all(report[side].items() >= counted[side].items() for side in ("original", "candidate"))
    widths = {each["name"]: each["candidate"]["width"] for each in report["layers"]}
    assert (widths["stem.0"], widths["head"], len(widths)) == (12, 6, 6)
    assert report["target"]["cpu"]


def test_attention_and_recurrence_are_counted():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Net(
        lambda m, x: m.rnn(m.encoder(x))[0][:, -1],
        encoder=encoder,
        rnn=nn.LSTM(8, 6, batch_first=True),
    )
    x = torch.randn(9, 5, 8)
    assert (
        audit(model, model, x)["original"]["macs"]
        == sec.prune(model, x).report.to_dict()["original"]["macs"]
    )


def test_the_callers_models_and_generator_are_as_they_were(trained):
    model, images, labels = copy.deepcopy(trained[0]).train(), *trained[1:]
    half, state = copy.deepcopy(model).bfloat16(), torch.get_rng_state()

    def vandal(model, data):
        return sum(each.zero_().sum() for each in model.parameters())

    loader = DataLoader(TensorDataset(images[:64], labels[:64]), 32, shuffle=True)
    report = audit(model, half, loader, metric=vandal, checks=["noise", "jacobian"])
    assert report["churn"] < 0.1
    assert same_weights(model, trained[0])
    assert model.training
    assert all(each.grad is None for each in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_large_outputs_are_let_go_batch_by_batch(monkeypatch):
    monkeypatch.setattr("secateurs._audit.audit_data._OUTPUT_BYTES", 2 * 1000 * 4)
    monkeypatch.setattr("secateurs._audit.outputs.measurements._LOOK_AHEAD_ENTRIES", 1000)
    made, alive = [], []

    def forward(self, x):
        made.append(weakref.ref(output := self.wide(x)))
        alive.append(sum(len(each()) for each in made if each() is not None))
        return output

    model = Net(forward, wide=nn.Linear(8, 1000))
    assert audit(model, model, [(X[:100], Y[:100])])["examples"] == 100
    assert max(alive) <= 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "acuracy"}, "metric must be one of"),
        ({"metric": "rmse"}, "do not fit"),
        ({"metric": "top5"}, "does not apply"),
        ({"metric": lambda model, data: "good"}, "must return one number"),
        ({"metric": lambda model: 1}, r"metric\(model, data\)"),
        ({"task": "detection"}, "task must be one of"),
        ({"max_drop": -1}, "max_drop"),
        ({"ece": "best"}, "ece must be"),
        ({"checks": ["nois"]}, "no check 'nois'"),
        ({"checks": ["laca"]}, "ood_data"),
        ({"checks": {"noise": {"sigma": 1}}}, "takes the options"),
        ({"subgroups": ["a"] * 5}, "5 values and the data has 300"),
        ({"subgroups": ["a"] * 301, "data": [(X, Y)]}, "301 values"),
        ({"subgroups": range(2000)}, "at most 1,000"),
        ({"subgroups": Y, "data": DataLoader(TensorDataset(X, Y), 9, shuffle=True)}, "shuffles"),
        ({"class_names": ["a", "b"]}, "none for class 2"),
        ({"data": (X, Y + 1)}, "label 3, but the model has 3 classes"),
        ({"data": (X, Y - 9)}, "No label counts"),
        ({"data": []}, "empty"),
        ({"candidate": mlp(8, 4)}, "cannot be paired"),
        ({"candidate": mlp(9, 3)}, "The candidate rejected"),
        ({"candidate": "missing.onnx"}, "no ONNX file"),
        ({"candidate": __file__}, "does not open as an ONNX file"),
        ({"candidate": 3}, "candidate must be"),
    ],
)
def test_what_is_refused(options, message):
    model = mlp(8, 3)
    with pytest.raises(sec.SecateursError, match=message):
        audit(**{"original": model, "candidate": model, "data": (X, Y)} | options)


def test_labels_that_fit_no_task_cost_shrink_only_a_note(quick_timing):
    report = shrink(mlp(8, 16, 3), (X, Y + 5), macs=0.5).report.to_dict()
    assert (report["verdict"], report["examples"]) == ("undecided", 60)
    assert 0 < report["output_error"] < 1
    assert any("but the model has 3 classes" in note for note in report["notes"])


def test_a_target_sets_the_timed_batch(quick_timing):
    model = lookup(X)
    target = sec.Target(runtime="torch", batch_size=5, threads=1)
    timed = audit(model, model, torch.arange(300), target=target)["target"]
    assert (timed["batch_size"], timed["threads"]) == (5, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.jit.trace(model, X),
        lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
        lambda model: torch.export.export(
            model, (X,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        ).module(),
    ],
    ids=["TorchScript", "quantized", "exported"],
)
def test_modules_from_other_tools(convert):
    model = mlp(8, 16, 3).eval()
    other = convert(model)
    for pair in ((model, other), (other, model)):
        report = audit(
            *pair,
            (X, Y),
            checks={"jacobian": {}, "lipschitz": {"seconds": 0.01}, "laca": {}},
            ood_data=-X[:9],
        )
        assert report["churn"] < 0.05
        assert report["candidate"].get("macs", 176) == 176
