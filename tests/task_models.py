"""Tiny models and tokenizers for the tests of each task's own metric."""

import json

import pytest
import torch
from torch import nn

import secateurs as sec

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *"abcdefghijklmnopqrstuvwxyz"]
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]


class Lookup(nn.Module):
    """Returns prepared outputs. Each example's first input value is its number."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, x):
        rows = x.reshape(len(x), -1)[:, 0].long()
        if isinstance(self.outputs, dict):
            return {name: values[rows] for name, values in self.outputs.items()}
        if isinstance(self.outputs, list):
            return [self.outputs[row] for row in rows]
        return self.outputs[rows]


def numbered(count, *shape):
    return torch.arange(count).float().reshape(-1, *[1] * len(shape)).repeat(1, *shape)


def audited(original, candidate, data, **options):
    models = (
        each if isinstance(each, nn.Module) else Lookup(each) for each in (original, candidate)
    )
    return sec.audit(*models, data, progress=False, **options).to_dict()


def values(report):
    return report["original"]["metric"], report["candidate"]["metric"]


def notes(report):
    return " ".join(report["notes"])


def word_tokenizer():
    transformers = pytest.importorskip("transformers")
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def ctc_tokenizer(folder):
    transformers = pytest.importorskip("transformers")
    (folder / "vocab.json").write_text(json.dumps({each: n for n, each in enumerate(LETTERS)}))
    return transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))


def tiny_bert(head, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    settings = {"num_hidden_layers": 1, "initializer_range": 0.5} | sizes | options
    config = transformers.BertConfig(vocab_size=len(WORDS), **settings)
    return getattr(transformers, f"Bert{head}")(config).eval()


def tiny_whisper():
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=len(WORDS),
        d_model=16,
        num_mel_bins=4,
        max_source_positions=8,
        max_target_positions=10,
        pad_token_id=0,
        bos_token_id=2,
        eos_token_id=3,
        decoder_start_token_id=2,
        init_std=0.7,
        use_cache=False,
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def perturbed(model, size):
    changed = type(model)(model.config).eval()
    changed.load_state_dict(model.state_dict())
    for weight in changed.parameters():
        weight.data += size * torch.randn_like(weight)
    return changed


def sentences(count, words=5):
    letters = torch.randint(6, len(WORDS), (count, words)).tolist()
    return [" ".join(WORDS[letter] for letter in row) for row in letters]
