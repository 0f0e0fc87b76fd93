"""A whole runtime, for chains of linear layers: NumPy runs a file of their weights."""

import io
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from secateurs._data.calls import Call
from secateurs._runtimes.protocol import FileModule, ModuleArtifact, ModuleRuntime
from secateurs._runtimes.saving import Saved, Usage
from secateurs._runtimes.turns import time_in_sequence

FILE = "model.chain"


def run(weights, x):
    for number in range(0, len(weights), 2):
        x = (np.maximum(x, 0) if number else x) @ weights[number].T + weights[number + 1]
    return x


class ChainModule(FileModule):
    def __init__(self, file):
        super().__init__()
        self.file, self.input_names, self.weights = file, ["x"], [*np.load(file).values()]

    def forward(self, x):
        return torch.from_numpy(run(self.weights, x.numpy()))

    def counts(self, call):
        return {"size_mb": self.file.stat().st_size / 1e6}

    def opener(self, call, may_resize=True):
        return lambda: [partial(self, *call.args)]

    def returning(self, like):
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class ChainArtifact(ModuleArtifact):
    file_name = FILE

    @property
    def content(self):
        np.savez(file := io.BytesIO(), *(each.numpy() for each in self.model.state_dict().values()))
        return file.getvalue()

    @property
    def size(self):
        return len(self.content)

    def as_module(self):
        return ChainModule(io.BytesIO(self.content))

    def runs(self, workload, at_its_best=False):
        return [partial(self.as_module(), *call.args) for call in workload.calls]

    def predictor(self, divisible):
        return partial(Call.outputs, model=self.as_module())

    def with_model(self, model):
        return replace(self, model=model)

    def save(self, folder, options):
        size = (folder / FILE).write_bytes(self.content)
        return Saved(size, [Usage("In NumPy:", f"weights = numpy.load(folder + '/{FILE}')")])

    def saved_in(self, folder, model, precision):
        return self.with_model(model)


class ChainRuntime(ModuleRuntime):
    file_names = (FILE,)

    def build(self, model, workload, tokenizer=None):
        return ChainArtifact(model=model, workload=workload, target=self.target)

    def open(self, file):
        return ChainModule(file)

    def layer_times(self, kernels):
        weights = [np.ones(each.weight_shape) for each in kernels]
        return [*map(min, time_in_sequence([each.sum for each in weights]))]
