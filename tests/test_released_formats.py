"""Folders that releases have saved. They are never written again, and must always open."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import secateurs as sec

FOLDERS = sorted(Path(__file__).with_name("released").glob("format-*"))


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


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_folder_opens(folder):
    example = json.loads((folder / "example.json").read_text())
    output = sec.load(folder, Original())(torch.tensor(example["input"]))
    torch.testing.assert_close(output, torch.tensor(example["output"]))
