import itertools

import numpy as np
import pytest
import torch
from nets import Net, mlp, same_weights, shrink
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

import secateurs as sec
from secateurs._data.batches import Batch, Reader
from secateurs._data.calls import Call
from secateurs._data.overlap import OverlapCheck
from secateurs._data.sampling import draw_sample
from secateurs._data.sources import open_source
from secateurs._data.split import split
from secateurs._data.spool import Spool

pytestmark = pytest.mark.usefixtures("quick_timing")

X = torch.randn(203, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


class Records(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return {"image": X[index].numpy(), "mask": Y[index], "id": f"case {index}"}


def pairs(size=32):
    return list(zip(X.split(size), Y.split(size), strict=True))


LABELLED = {
    "tuple": lambda: ((X, Y), {}),
    "numpy float64": lambda: ((X.double().numpy(), Y.numpy()), {}),
    "labels in a list": lambda: ((X, Y.tolist()), {}),
    "dataset": lambda: (TensorDataset(X, Y), {}),
    "iterable dataset": lambda: (Stream(), {}),
    "loader": lambda: (DataLoader(TensorDataset(X, Y), batch_size=50), {}),
    "batches of one": lambda: (pairs(1), {}),
    "generator": lambda: ((pair for pair in pairs()), {}),
    "tuple of batches": lambda: (tuple(pairs(150)), {}),
    "keywords": lambda: ([{"input": x, "labels": y} for x, y in pairs()], {}),
    "one mapping": lambda: ({"input": X, "labels": Y}, {}),
    "nested": lambda: ([((x,), y) for x, y in pairs()], {}),
    "unpack keys": lambda: (Records(), {"unpack": ("image", "mask")}),
    "unpack function": lambda: (
        DataLoader(Records(), batch_size=7),
        {"unpack": lambda batch: (batch["image"], batch["mask"])},
    ),
}
UNLABELLED = {
    "tensor": lambda: X,
    "array": X.numpy,
    "split": lambda: X.split(32),
    "no labels in the tuple": lambda: (X, None),
    "dataset of one tensor": lambda: TensorDataset(X),
}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return mlp(8, 32, 32, 3)


def accuracy(result):
    return result.report.to_dict()["candidate"].get("accuracy")


@pytest.mark.parametrize("form", LABELLED)
def test_every_form_of_the_same_data_gives_the_same_result(model, form):
    expected = shrink(model, (X, Y), macs=0.5, max_examples=100)
    data, options = LABELLED[form]()
    result = shrink(model, data, macs=0.5, max_examples=100, **options)
    assert same_weights(result.model, expected.model)
    assert accuracy(result) == accuracy(expected) is not None


@pytest.mark.parametrize("form", UNLABELLED)
def test_labels_choose_nothing(model, form):
    result = shrink(model, UNLABELLED[form](), macs=0.5)
    assert same_weights(result.model, shrink(model, (X, Y), macs=0.5).model)
    assert accuracy(result) is None


@pytest.mark.parametrize("labelled", [False, True])
def test_two_required_arguments_are_both_inputs(labelled):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(8, 16, 3)

        def forward(self, a, b):
            return self.net(a - b)

    batches = [(x, x.flip(1), y) if labelled else (x, x.flip(1)) for x, y in pairs()]
    assert (accuracy(shrink(Pair(), batches, macs=0.5)) is not None) == labelled


def sample_of(data, most, seed=0, model=None):
    source = open_source(data, Reader(model or nn.Identity(), None, None), "data")
    return draw_sample(source, most, True, 16, seed)


def values(batches):
    return {int(value) for batch in batches for value in batch.call.args[0].flatten()}


@pytest.mark.parametrize("streamed", [False, True])
def test_the_sample_covers_all_the_data_and_is_apart_from_the_held_out(streamed):
    numbers = torch.arange(5000.0)[:, None]
    sample, other = (
        sample_of(iter(numbers.split(3)) if streamed else numbers, 200, s) for s in (0, 1)
    )
    chosen, held = values(sample.calibration), values(sample.held_out)
    assert (len(chosen), len(held)) == (200, 256)
    assert not chosen & held
    assert np.histogram(list(chosen), 5, (0, 5000))[0].min() > 20
    assert chosen != values(other.calibration)


def test_an_endless_generator_ends(monkeypatch):
    monkeypatch.setattr("secateurs._data.sampling.MOST_EXAMPLES_READ", 1000)
    assert sample_of(itertools.repeat(X), 10).stopped_early


def test_time_major_batches_stay_whole():
    model = Net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(2, 4))
    sample = sample_of([torch.randn(9, 4, 2) for _ in range(10)], 30, model=model)
    assert {batch.call.args[0].shape for batch in sample.calibration} == {(9, 4, 2)}


def test_examples_of_different_lengths():
    model = Net(lambda self, x: self.net(x).mean(1), net=mlp(8, 32, 3))
    data = [torch.randn(5, length, 8) for length in [3, 4, 9, 4, 4, 20] * 4]
    report = shrink(model, data, macs=0.5).report.to_dict()
    assert (
        report["target"]["inputs"] == "of 8 calls, from (float32[1, 3, 8]) to (float32[1, 20, 8])"
    )
    assert report["candidate"]["macs"] <= report["original"]["macs"] / 2


def test_inputs_that_the_model_changes_are_copies():
    def forward(self, features):
        return self.net(features.pop("x").relu_())

    model, before = Net(forward, net=mlp(8, 32, 3)), X.clone()
    batches = [({"x": x},) for x in X.split(50)]
    shrink(model, batches, macs=0.5)
    assert torch.equal(X, before)
    assert all("x" in batch[0] for batch in batches)


def test_spilling_to_disk_changes_nothing(trained, monkeypatch):
    model, images, _ = trained
    in_memory = shrink(model, images[:200], macs=0.5)
    monkeypatch.setattr("secateurs._data.spool.MEMORY_BYTES", 0)
    assert same_weights(shrink(model, images[:200], macs=0.5).model, in_memory.model)


def test_a_spool_keeps_to_its_bound_and_keeps_views(monkeypatch, tmp_path):
    monkeypatch.setattr("secateurs._data.spool.MEMORY_BYTES", 1000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spool = Spool()
    for number in range(5):
        whole = torch.full((10, 10), float(number))
        spool.append({"whole": whole, "view": whole.T[2:]})
    assert len(list(tmp_path.glob("*/*"))) == 3
    last = spool[4]
    last["view"].zero_()
    assert last["whole"].sum() == 4 * 20
    spool.close()
    assert not list(tmp_path.iterdir())


def test_the_report_says_where_its_examples_came_from(model):
    def origin(data, **options):
        report = shrink(model, data, macs=0.5, **options).report.to_dict()
        return report["evaluated_on"], report["calibration_examples"], report["examples"]

    assert origin(X) == ("held_out", 163, 40)
    assert origin(X, eval_data=iter(pairs())) == ("eval_data", 203, 203)
    assert origin(X[:3]) == ("calibration", 3, 3)
    assert "set aside" in str(sec.shrink(model, X, macs=0.5, progress=False).report)


def numbers_in(part):
    source = open_source(part, Reader(nn.Identity(), None, None), "data")
    batches = list(source.stream)
    assert all(
        b.labels is None or torch.equal(b.labels, b.call.args[0][:, 0].long()) for b in batches
    )
    return values(batches)


NUMBERS = torch.arange(100.0)[:, None], torch.arange(100)


@pytest.mark.parametrize(
    "data",
    [
        NUMBERS[0],
        NUMBERS[0].numpy(),
        NUMBERS,
        (NUMBERS[0], NUMBERS[1].tolist()),
        TensorDataset(*NUMBERS),
        DataLoader(TensorDataset(*NUMBERS), 64, shuffle=True),
        list(DataLoader(TensorDataset(*NUMBERS), 10)),
        [NUMBERS],
    ],
)
def test_a_split_keeps_the_form_and_loses_nothing(data):
    part, rest = split(data, 0.3, seed=0)
    assert isinstance(part, Dataset if isinstance(data, Dataset) else type(data))
    assert len(numbers_in(part)) == 30
    assert numbers_in(rest) == set(range(100)) - numbers_in(part)
    assert (
        numbers_in(split(data, 0.3, 0)[0]) == numbers_in(part) != numbers_in(split(data, 0.3, 1)[0])
    )


DISTINCT = torch.arange(300.0)[:, None]


def with_replacement(weighted=False):
    dataset = TensorDataset(DISTINCT)
    plain = RandomSampler(dataset, replacement=True, num_samples=900)
    sampler = WeightedRandomSampler(DISTINCT.flatten() + 1, 900) if weighted else plain
    return DataLoader(dataset, 32, sampler=sampler)


REPEATING = {
    "rows": lambda: DISTINCT.repeat(4, 1),
    "labelled arrays": lambda: (DISTINCT.repeat(4, 1).numpy(), np.tile(np.arange(300), 4)),
    "dataset": lambda: TensorDataset(DISTINCT.repeat(4, 1)),
    "subset": lambda: Subset(TensorDataset(DISTINCT), [*range(300)] * 3),
    "epochs": lambda: [*DISTINCT.split(3)] * 3,
    "sampler": with_replacement,
    "weighted sampler": lambda: with_replacement(weighted=True),
}


@pytest.mark.parametrize("most", [150, 1024])
@pytest.mark.parametrize("form", REPEATING)
def test_no_copy_of_a_held_out_example_calibrates(form, most):
    sample = sample_of(REPEATING[form](), most)
    chosen, held = values(sample.calibration), values(sample.held_out)
    assert not chosen & held
    assert sum(batch.size for batch in sample.held_out) == len(held) > 40
    assert 80 < len(chosen) <= sum(batch.size for batch in sample.calibration) <= most
    assert sample.has_repeats


def test_no_copy_of_a_held_out_time_major_batch_calibrates():
    model = Net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(1, 2))
    batches = [torch.full((3, 2, 1), float(number)) for number in range(60)]
    sample = sample_of(batches * 3, 1024, model=model)
    assert values(sample.calibration) == set(range(60)) - values(sample.held_out)
    assert len(sample.held_out) == 12


@pytest.mark.parametrize("form", REPEATING)
def test_a_split_keeps_the_copies_of_an_example_together(form):
    part, rest = map(numbers_in, split(REPEATING[form](), 0.3, seed=0))
    assert len(part) == 90
    assert rest == set(range(300)) - part


def test_a_text_is_recognised_whatever_its_padding():
    def batch(*rows):
        ids = torch.tensor(rows)
        return Batch(Call((), {"input_ids": ids, "attention_mask": ids > 0}), None)

    check = OverlapCheck([batch([5, 6], [7, 0])], divisible=True)
    assert len(list(check.counted([batch([5, 6, 0], [5, 6, 7], [7, 0, 0])]))) == 1
    assert check.notes()[0].startswith("2 of the 3 evaluation examples also occur")


@pytest.mark.parametrize(
    ("data", "options", "note"),
    [
        (X, {"eval_data": X}, "203 of the 203 evaluation examples also occur"),
        (X[:150], {"eval_data": iter(X[100:].split(9))}, "50 of the 103 evaluation examples also"),
        (X[:5].repeat(40, 1), {}, "40 of the 40 evaluation examples also occur"),
        (X.repeat(2, 1), {"steps": 2}, "training may have seen copies"),
        (X.repeat(2, 1), {}, None),
        (X[:150], {"eval_data": X[150:]}, None),
    ],
)
def test_the_report_says_when_its_examples_are_not_new(model, data, options, note):
    notes = shrink(model, data, macs=0.5, **options).report.to_dict()["notes"]
    found = [each for each in notes if "better than on new data" in each]
    assert [note in each for each in found] == [True] * bool(note)


def test_copies_that_a_random_transform_hides_get_a_note(model):
    dataset = TensorDataset(X)
    loader = DataLoader(
        dataset,
        50,
        sampler=RandomSampler(dataset, replacement=True),
        collate_fn=lambda rows: torch.stack([row + torch.randn(8) for (row,) in rows]),
    )
    assert "drawn with replacement" in str(shrink(model, loader, macs=0.5).report.to_dict())


def closest(model):
    with pytest.raises(sec.BudgetError) as caught:
        shrink(model, X, params=1e-6)
    return caught.value.best.model


@pytest.mark.parametrize(
    "call",
    [
        lambda model: shrink(model, X, macs=0.5).model,
        lambda model: sec.prune(model, X).model,
        lambda model: sec.distill(model, model, X, steps=1, progress=False),
        closest,
    ],
    ids=["shrink", "prune", "distill", "closest"],
)
def test_a_model_on_mps_is_worked_on_the_cpu_and_returned_on_mps(call, monkeypatch):
    """The device is only a label on the model, because most machines have no `mps`."""

    def forward(self, x):
        assert self.is_on == "cpu" or self is model
        return self.net(x)

    def to(self, device):
        self.is_on = torch.device(device).type
        return self

    model = Net(forward, net=mlp(8, 16, 3), is_on="mps")
    monkeypatch.setattr(Net, "to", to)
    for module in "_data.devices", "_api.traced_job", "_api.prune", "_api.distill":
        monkeypatch.setattr(f"secateurs.{module}.device_of", lambda net: torch.device(net.is_on))
    assert (call(model).is_on, model.is_on) == ("mps", "mps")
