"""Folders that releases have saved. They are never written again, and must always open."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from nets import mlp
from torch import nn

import secateurs as sec
from secateurs._store.frontier_folder import open_frontier

pytestmark = pytest.mark.usefixtures("quick_timing")

FOLDERS = sorted(Path(__file__).with_name("released").glob("format-*"))
RELEASE = Path(__file__).with_name("released") / "0.2.0"
EXAMPLES = json.loads((RELEASE / "examples.json").read_text())


class Original(nn.Module):
    """It was cut twice, with an edited integer, narrowed attention and stand-ins."""

    def __init__(self):
        super().__init__()
        self.width = 8
        self.entry = nn.Linear(3, 8)
        self.middle = nn.Linear(8, 8)
        self.layer = nn.TransformerEncoderLayer(8, 4, 8, batch_first=True)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.entry(x).relu().view(len(x), -1, self.width)
        return self.head(self.layer(self.middle(x)))


class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(8, 2, 8, batch_first=True, norm_first=True)


class Adaptable(nn.Module):
    """From format 3 on. Its image was resized, its patches merged and its vocabulary cut."""

    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, 8, 2, 2), nn.Parameter(torch.zeros(1, 37, 8))
        self.words, self.blocks = nn.Embedding(20, 8), nn.Sequential(Block(), Block())

    def forward(self, x):
        first = self.words(x[:, 0, 0, :1].abs().mul(8).long().clamp(max=19))
        tokens = torch.cat([first, self.patches(x).flatten(2).mT], 1) + self.positions
        return self.blocks(tokens)[:, 0]


def original_of(folder):
    return Adaptable() if folder.name == "format-3" else Original()


def test_a_released_frontier_opens():
    frontier = open_frontier(Path(__file__).with_name("released") / "frontier-1")
    assert [each.drop > 0 for each in frontier.points.values()] == [True, True]
    assert len(frontier.visits) == 2


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_folder_opens(folder):
    example = json.loads((folder / "example.json").read_text())
    output = sec.load(folder, original_of(folder))(torch.tensor(example["input"]))
    torch.testing.assert_close(output, torch.tensor(example["output"]))


@pytest.mark.parametrize("runtime", EXAMPLES)
def test_a_released_result_opens_for_each_runtime(runtime):
    folder, example, original = RELEASE / runtime, EXAMPLES[runtime], mlp(16, 64, 64, 4)
    if generates := (folder / "config.json").is_file():
        original = pytest.importorskip("language_models").decoder(width=32, blocks=1, head_dim=16)
    output = sec.load(folder, original)(x := torch.tensor(example["input"]))
    found = (output.logits if generates else output).flatten()[:8]
    torch.testing.assert_close(found, torch.tensor(example["output"]), atol=1e-4, rtol=1e-4)

    figures = json.loads((folder / "report.json").read_text())
    assert sec.Report(figures).to_dict() == figures
    assert "Parameters" in str(sec.Report(figures))

    (file,) = (each for each in folder.iterdir() if each.suffix in (".onnx", ".xml", ".gguf"))
    target = sec.Target(runtime="openvino" if file.suffix == ".xml" else "onnxruntime")
    short = {"new_tokens": 4, "prompt_tokens": 8} if generates else {}
    (timing,) = sec.measure([file], None if generates else x, target=replace(target, **short))
    assert timing.latency_ms > 0


def test_every_result_of_a_released_frontier_opens():
    frontier = open_frontier(RELEASE / "frontier")
    assert len(frontier.points) == 8
    for name, figures in frontier.points.items():
        small = sec.load(frontier.path / name, mlp(16, 64, 64, 4))
        assert sum(each.numel() for each in small.parameters()) == figures.candidate.params
