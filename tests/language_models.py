"""Tiny language models with random weights, their tokenizers, and texts for them."""

import json
import random
from functools import cache

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, trainers

WORDS = ("the", "a", "quick", "brown", "fox", "dog", "cat", "jumps", "runs", "over", "under")
WORDS += ("and", "can't", "12", "345", "river", "hill", "naïve")
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ROWS = 352  # of the token table, which has some to spare


def texts(count, words=40, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=words)) + "." for _ in range(count)]


def chats(count):
    pairs = zip(texts(count, 10, 1), texts(count, 30, 2), strict=True)
    return [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]


def _wrapped(backend):
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **special
    )


@cache
def byte_level_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(
        vocab_size=ROWS - 8, special_tokens=["<unk>", "<s>", "</s>"], **options
    )
    backend.train_from_iterator([*texts(20), "zebras quietly vex jumbo packs " * 3], trainer)
    return _wrapped(backend)


@cache
def sentencepiece_tokenizer():
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train_from_iterator(texts(20), vocab_size=80, show_progress=False)
    model = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *[*model["vocab"]][1:]]
    vocabulary, merges = {x: n for n, x in enumerate(pieces)}, [*map(tuple, model["merges"])]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return _wrapped(backend)


def decoder(kind="llama", width=64, blocks=2, **changes):
    """Every weight is random, the norms' and biases' too, so that a misplaced one shows."""
    settings = {"vocab_size": ROWS, "bos_token_id": 1, "eos_token_id": 2, "hidden_size": width}
    settings |= {
        "num_hidden_layers": blocks,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
    }
    if kind != "gpt2":
        settings |= {
            "num_key_value_heads": 2,
            "intermediate_size": 2 * width,
            "head_dim": width // 4,
        }
    config = transformers.AutoConfig.for_model(
        kind, **settings | {"tie_word_embeddings": True} | changes
    )
    return _randomised(transformers.AutoModelForCausalLM.from_config(config), width)


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=ROWS, decoder_start_token_id=0, eos_token_id=2, **sizes
    )
    return _randomised(transformers.T5ForConditionalGeneration(config), 64)


def whisper():
    sizes = {
        "d_model": 64,
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "max_target_positions": 64,
    }
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 128}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=ROWS, begin_suppress_tokens=None, **sizes, **tokens
    )
    return _randomised(transformers.WhisperForConditionalGeneration(config), 64)


@torch.no_grad()
def _randomised(model, width):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.copy_(1 + 0.2 * noise if is_gain else noise * width**-0.5)
    return model.eval()


@torch.no_grad()
def torch_greedy(model, prompt, count, **source):
    """Decode without a cache, so that nothing is shared with the code under test."""
    ids = [*prompt]
    for _ in range(count):
        name = "decoder_input_ids" if source else "input_ids"
        ids.append(int(model(**source, **{name: torch.tensor([ids])}).logits[0, -1].argmax()))
    return ids[len(prompt) :]
