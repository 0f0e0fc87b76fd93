"""GGUF files and cached decoders, loaded in their real runtimes and compared with PyTorch."""

import re
from dataclasses import replace
from pathlib import Path

import gguf
import language_models as lm
import onnx
import onnxruntime_genai as genai
import pytest
import tokenizers
import torch
import transformers

import secateurs as sec
from secateurs._data.calls import Call
from secateurs._data.decoders import matrix_of, weight_keys
from secateurs._fit.weight_types import Remainder, to_nearest
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Cut
from secateurs._runtimes.generation import greedy
from secateurs._runtimes.llamacpp.session import GgufModel
from secateurs._runtimes.registry import open_generating_runtime
from secateurs._runtimes.workload import Workload

GGUF, ONNX = sec.Target(runtime="llama.cpp", threads=1), sec.Target(new_tokens=8, threads=1)
BOTH = pytest.mark.parametrize("target", [GGUF, ONNX], ids=["gguf", "onnx"])
IDS = [1, 40, 300, 7, 266, 90, 310, 12, 55]
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
DECODERS = {
    "llama": {},
    "llama, untied and scaled": {"tie_word_embeddings": False, "rope_parameters": LLAMA_3},
    "mistral": {"sliding_window": 100},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gpt2": {},
}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def written(model, target, weights=None, source=None, tokenizer=None):
    tokenizer = tokenizer or lm.byte_level_tokenizer()
    workload = Workload([Call((), source or {})])
    original = open_generating_runtime(target).build(model, workload, tokenizer)
    return original.with_weights(model, weights, tokenizer) if weights else original


def error_of(files, model):
    expected, generator = model(torch.tensor([IDS])).logits[0, 3:], files.generator()
    found = torch.stack([generator.start(IDS[:4], {}, 8), *map(generator.step, IDS[4:])])
    return (found - expected).norm() / expected.norm()


def genai_greedy(folder, prompt, count):
    model = genai.Model(str(folder))
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=len(prompt) + count)
    generator = genai.Generator(model, options)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()[len(prompt) :]


@BOTH
@pytest.mark.parametrize("name", DECODERS)
def test_a_float_file_gives_the_logits_and_the_tokens_of_pytorch(name, target):
    model = lm.decoder(name.partition(",")[0], **DECODERS[name])
    files = written(model, target)
    assert error_of(files, model) < (5e-3 if target is GGUF else 1e-4)
    if target is ONNX:
        expected = lm.torch_greedy(model, IDS, 12)
        assert greedy(files.generator(), IDS, {}, 12, ()) == expected
        assert genai_greedy(files.folder.path, IDS, 12) == expected


@pytest.mark.parametrize("kind", ["gemma", "phi3"])
def test_the_cached_export_takes_families_that_it_does_not_know(kind):
    model = lm.decoder(kind, pad_token_id=0)
    assert error_of(written(model, ONNX), model) < 1e-4


@BOTH
def test_uneven_widths_heads_and_a_removed_block(target):
    model, kept = lm.decoder(blocks=3), {}
    for name, axis, count in (("mlp.gate", 0, 96), ("mlp.up", 0, 96), ("mlp.down", 1, 96)):
        kept[f"model.layers.0.{name}_proj.weight"] = {axis: [*range(count)]}
    for name, axis, count in (("q", 0, 32), ("k", 0, 16), ("v", 0, 16), ("o", 1, 32)):
        kept[f"model.layers.2.self_attn.{name}_proj.weight"] = {axis: [*range(count)]}
    apply_cut(model, Cut(kept, placeholders={"model.layers.1": ("input", 0)}))
    files = written(model, target)
    assert error_of(files, model) < 5e-3
    if target is GGUF:
        assert (
            gguf.GGUFReader(files.folder.path / "model.gguf")
            .fields["general.architecture"]
            .contents()
            == "deci"
        )
    else:
        assert genai_greedy(files.folder.path, IDS, 8) == lm.torch_greedy(model, IDS, 8)


@BOTH
def test_every_type_computes_what_its_rounded_weights_do(target):
    form, rounded = open_generating_runtime(target), {}
    model = lm.decoder(width=256, blocks=max(2, -(-len(form.types) // 7)), intermediate_size=256)
    layers = {key: module for module, key in weight_keys(model).items()}
    for number, (key, layer) in enumerate(layers.items()):
        rounded[key] = to_nearest(
            matrix_of(layer), form.types[number % len(form.types)], torch.ones(256)
        )
        matrix_of(layer).copy_(rounded[key].values())
    assert {each.type for each in rounded.values()} == {*form.types}
    files = written(model, target, rounded.get)
    assert error_of(files, model) < 0.04  # from rounding the activations to 8 bits
    stored = sum(each.values().numel() * each.type.bits / 8 for each in rounded.values())
    assert files.size - stored < 80_000  # which a second copy of the tied table would exceed


def test_a_tables_remainder_is_added_where_it_is_looked_up_and_multiplied():
    model, kind = lm.decoder(), open_generating_runtime(ONNX).types[2]
    table, count = model.get_input_embeddings().weight, kind.remainder_rows(lm.ROWS)
    rows = torch.tensor([*IDS[::2], *range(100, 95 + count)]).sort().values
    first, rest = (to_nearest(x, kind, torch.ones(64)) for x in (table, table[-count:]))
    rounded = replace(first, remainder=Remainder(rows, rest))
    table.copy_(first.values()).index_add_(0, rows, rest.values())
    files = written(model, ONNX, {"model.embed_tokens.weight": rounded}.get)
    assert error_of(files, model) < 0.01
    assert genai_greedy(files.folder.path, IDS, 8) == greedy(files.generator(), IDS, {}, 8, ())


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_the_documented_loop_generates_what_an_encoder_decoder_does(name):
    model = getattr(lm, name)()
    example, source = (
        {"input_ids": torch.tensor([IDS[:n]])}
        if name == "t5"
        else {"input_features": torch.randn(1, 8, 20)}
        for n in (4, 9)
    )
    files, expected = (
        written(model, ONNX, source=example),
        lm.torch_greedy(model, [1, 5], 10, **source),
    )
    generator = files.generator()
    assert greedy(generator, [1, 5], source, 10, ()) == expected
    logits = model(**source, decoder_input_ids=torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(generator.logits(IDS, source), logits, atol=1e-3, rtol=1e-3)

    page = (Path(__file__).parents[1] / "docs/language-models.md").read_text()
    exec(
        next(x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "encoder.onnx" in x),
        names := {},
    )
    arrays = {key: each.numpy() for key, each in source.items()}
    assert names["generate"](files.folder.path, arrays, [1, 5], end=-1, most=10) == expected


@pytest.mark.parametrize("make", [lm.byte_level_tokenizer, lm.sentencepiece_tokenizer])
def test_the_file_holds_the_tokenizer_and_the_chat_template(make):
    tokenizer = make()
    files = written(lm.decoder(), GGUF, tokenizer=tokenizer)
    loaded = GgufModel(files.folder.path / "model.gguf")
    for text in (*lm.texts(3, seed=5), "Größe: 7 ü\n"):
        assert loaded.encode(text) == tokenizer.encode(text)
        assert loaded.decode(loaded.encode(text)).strip() == text.strip()
    (chat,) = lm.chats(1)
    assert loaded.apply_chat_template(chat) == tokenizer.apply_chat_template(chat, tokenize=False)


def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused():
    backend = tokenizers.Tokenizer.from_str(lm.byte_level_tokenizer().backend_tokenizer.to_str())
    backend.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(sec.SecateursError, match="would split text differently"):
        written(
            lm.decoder(),
            GGUF,
            tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=backend),
        )


def test_a_decoder_whose_head_size_is_only_in_its_config_runs():
    """onnxruntime-genai's own builder writes such files."""
    files = written(model := lm.decoder(), ONNX)
    graph = onnx.load(file := files.folder.path / "model.onnx", load_external_data=False)
    for each in (*graph.graph.input, *graph.graph.output):
        if len(axes := each.type.tensor_type.shape.dim) == 4:
            axes[3].dim_param = "head_size"
    onnx.save(graph, file)
    assert error_of(files, model) < 1e-4
