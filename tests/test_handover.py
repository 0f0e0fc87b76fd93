"""Each kind of model goes through the command line, and is then run as its folder's README says."""

import json
import os
import re
from pathlib import Path

import language_models as lm
import numpy as np
import pytest
import soundfile
import timm
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from task_models import LETTERS, ctc_tokenizer
from torch import nn
from users import examples_of, noise, photos, run, timm_model

import secateurs as sec

pytestmark = [pytest.mark.usefixtures("quick_timing", "_in_a_folder")]
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 1024}
PROMPTS = {"query": f"{lm.WORDS[0]} {lm.WORDS[1]} : ", "document": ": "}
TEXTS = lm.texts(48, 6)
NEW_TEXTS = [lm.texts(1, words, seed=words)[0] for words in (1, 4, 19)]
NEW_IMAGES = [noise(n, size) for n, size in enumerate([(50, 37), (41, 90), (64, 64)])]


@pytest.fixture
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("\n".join(TEXTS))


def bert(head="Model", **settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ":", *lm.WORDS]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    settings |= {"vocab_size": len(words), "max_position_embeddings": 40, "initializer_range": 0.05}
    model = getattr(transformers, f"Bert{head}")(transformers.BertConfig(**SIZES, **settings))
    for each in (model, tokenizer):
        each.save_pretrained("source")
    return model.eval(), tokenizer


def embedder(pooling="cls", include_prompt=True):
    bert()
    steps = [
        modules.Transformer("source", max_seq_length=16),
        modules.Pooling(64, pooling, include_prompt=include_prompt),
        modules.Dense(64, 24),
        modules.Normalize(),
    ]
    return SentenceTransformer(
        modules=steps, prompts=PROMPTS, similarity_fn_name="dot", device="cpu"
    )


def shrink(spec, data, options=""):
    """The budget is one that only int8 meets."""
    size = Path("source/model.safetensors").stat().st_size * 0.7 / 1e6
    options = options or f"--methods int8 --size-mb {size}"
    outcome = run(f"shrink {spec} --data {data} {options} --threads 1 --json -q -o small")
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


def by_readme(section=0, **names):
    """Run one of the README's blocks of Python in its folder, and return the variables."""
    code = re.findall(r"```python\n(.*?)```", Path("small/README.md").read_text(), re.S)[section]
    os.chdir("small")
    exec(code, names)
    os.chdir("..")
    return names


def saved_names():
    return {each.name for each in Path("small").iterdir()}


def assert_close(found, expected, share=0.1):
    expected = np.asarray(expected.detach() if torch.is_tensor(expected) else expected)
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) < share * np.linalg.norm(expected)


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_a_text_model(head):
    model, tokenizer = bert(f"For{head}", num_labels=5)
    shrink("hf:source", "texts.txt")
    tokens = tokenizer(NEW_TEXTS, padding=True, return_tensors="pt")
    expected, found = model(**tokens).logits, by_readme(texts=NEW_TEXTS)["outputs"][0]
    read = tokens["attention_mask"].bool().numpy() if expected.ndim == 3 else ...
    assert_close(found[read], expected[read])
    opened = getattr(transformers, f"AutoModelFor{head}").from_pretrained("small")
    assert torch.allclose(opened(**tokens).logits, expected, atol=1e-5)


def test_a_question_answerer_reads_a_context_of_several_windows():
    model, tokenizer = bert("ForQuestionAnswering")
    rows = [{"question": lm.WORDS[n % 5], "context": text} for n, text in enumerate(TEXTS)]
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shrink("hf:source", "questions.jsonl")
    found = by_readme(question=lm.WORDS[0], context=(context := " ".join(TEXTS[:12])))
    expected = model(**{name: torch.tensor(each) for name, each in found["inputs"].items()})
    assert len(found["outputs"][0]) > 1 and found["answer"] and found["answer"] in context
    read = found["in_context"]
    assert_close(found["outputs"][0][read], expected.start_logits[read])
    assert found["inputs"]["input_ids"][0, 1] == tokenizer.convert_tokens_to_ids(lm.WORDS[0])


@pytest.mark.parametrize("pooling", [("cls", True), ("mean", False)], ids=["cls", "without_prompt"])
def test_an_embedder_is_its_whole_pipeline(pooling):
    (original := embedder(*pooling)).save("source")
    report, opened = shrink("hf:source", "texts.txt"), SentenceTransformer("small", device="cpu")
    expected = original.encode_query(NEW_TEXTS)
    assert_close(by_readme(texts=NEW_TEXTS)["vectors"], expected, 0.03)
    assert_close(opened.encode_query(NEW_TEXTS), expected, 1e-4)
    assert (opened.prompts, opened.similarity_fn_name) == (original.prompts, "dot")
    assert report["metric_name"] == "cosine" and 0.99 < report["candidate"]["metric"] < 1


def test_an_embedder_with_uniform_widths_opens_in_its_library():
    embedder().save("source")
    shrink("hf:source", "texts.txt", "--params 0.8 --uniform")
    opened = SentenceTransformer("small", device="cpu")
    assert opened[0].auto_model.config.intermediate_size < SIZES["intermediate_size"]
    assert_close(by_readme(texts=NEW_TEXTS)["vectors"], opened.encode_query(NEW_TEXTS), 1e-4)


def test_an_embedders_texts_get_its_prompts_or_those_that_are_given():
    (model := embedder()).save("source")

    def starts(**options):
        batches = examples_of("hf:source", Path("texts.txt"), **options)
        texts = [
            x for inputs, _ in batches for x in model.tokenizer.batch_decode(inputs["input_ids"])
        ]
        return {text.removeprefix("[CLS] ").partition(":")[0].strip() for text in texts}

    assert starts() == {PROMPTS["query"][:-3], ""}
    assert starts(prompt=[f"{lm.WORDS[3]}: "]) == {lm.WORDS[3]}
    bert("ForSequenceClassification")
    assert "--prompt is for" in run("shrink hf:source --data texts.txt --prompt a -o x").output


def test_a_module_with_code_of_its_own_is_refused_by_name():
    embedder().save("source")
    listed = json.loads((file := Path("source/modules.json")).read_text())
    file.write_text(json.dumps([*listed[:2], listed[2] | {"type": "mine.Projection"}]))
    outcome = run("shrink hf:source --data texts.txt -o small")
    assert outcome.exit_code == 1 and "mine.Projection" in outcome.output


def test_a_sentence_transformer_from_python_takes_plain_texts_and_opens_again():
    original = embedder("mean")
    result = sec.shrink(original, TEXTS, size_mb=0.45, methods="int8", progress=False)
    result.save("small")
    expected, opened = original.encode_query(NEW_TEXTS), SentenceTransformer("small", device="cpu")
    assert_close(by_readme(texts=NEW_TEXTS)["vectors"], expected, 0.03)
    for model in opened, sec.load("small", original):
        assert_close(model.encode_query(NEW_TEXTS), expected, 1e-4)


def test_a_cross_encoder_keeps_its_activation():
    bert("ForSequenceClassification", num_labels=1)
    (original := CrossEncoder("source", activation_fn=nn.Identity())).save("source")
    rows = [f"{a},{b}" for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
    Path("pairs.csv").write_text("\n".join(["sentence1,sentence2", *rows]))
    shrink("hf:source", "pairs.csv")
    expected = original.predict(pairs := [*zip(NEW_TEXTS, NEW_TEXTS[::-1], strict=True)])
    assert_close(CrossEncoder("small").predict(pairs), expected, 1e-4)
    assert_close(by_readme(pairs=pairs)["outputs"][0][:, 0], expected)


def test_a_language_model_keeps_the_sources_files_but_no_data_and_no_pickle():
    model, tokenizer = lm.decoder(), lm.byte_level_tokenizer()
    model.generation_config.update(eos_token_id=[2, 3], do_sample=True, temperature=0.3)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    for each in (model, tokenizer):
        each.save_pretrained("source")
    for name in "LICENSE", "README.md", "serving.json", "training_args.bin", "predictions.txt":
        Path("source", name).write_text("{}")
    Path("texts.txt").rename("source/texts.txt")
    shrink("hf:source", "source/texts.txt", "--params 0.9 --uniform --max-length 32")
    kept = "LICENSE", "serving.json", "tokenizer.json", "generation_config.json"
    for name in *kept, "additional_chat_templates/tool_use.jinja":
        assert Path("small", name).read_bytes() == Path("source", name).read_bytes()
    names = saved_names()
    assert "MODEL_CARD.md" in names
    assert not names & {"training_args.bin", "predictions.txt", "texts.txt"}
    opened = transformers.AutoModelForCausalLM.from_pretrained("small")
    assert opened.config.use_cache and opened.generation_config.eos_token_id == [2, 3]
    logits = opened(**tokenizer(NEW_TEXTS[2:], return_tensors="pt")).logits
    assert_close(by_readme(texts=NEW_TEXTS[2:])["outputs"][0], logits, 1e-4)


@pytest.mark.parametrize(
    "kind",
    [
        "ViTForImageClassification",
        pytest.param("BeitForSemanticSegmentation", marks=pytest.mark.slow),
    ],
)
def test_a_hugging_face_model_for_images(kind):
    settings = SIZES | {"image_size": 16, "patch_size": 4, "num_labels": 5}
    if is_dense := "Segmentation" in kind:
        settings |= {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "intermediate_size": 64}
    model = (built := getattr(transformers, kind))(built.config_class(**settings)).eval()
    processor = transformers.ViTImageProcessor(
        size={"height": 16, "width": 16}, image_std=[0.3] * 3
    )
    for each in (model, processor):
        each.save_pretrained("source")
    folder = photos(Path("photos"), ["all"], 10 if is_dense else 40)
    shrink("hf:source --no-labels", folder, "--params 1 --methods prune" * is_dense)
    expected = model(**processor(NEW_IMAGES, return_tensors="pt")).logits
    assert_close(by_readme(images=NEW_IMAGES)["outputs"][0], expected)


def test_a_timm_model_needs_only_pillow_and_the_runtime():
    spec = timm_model(Path("source"))
    shrink(spec, photos(Path("photos"), each=20), "--params 1 --deploy-only")
    model = timm.create_model(spec.removeprefix("timm:"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    found, pixels = by_readme(images=NEW_IMAGES), torch.stack([*map(transform, NEW_IMAGES)])
    assert_close(*found["inputs"].values(), pixels, 1e-5)
    assert_close(found["outputs"][0], model(pixels))
    assert "`test_resnet" in (readme := Path("small/README.md").read_text())
    assert "x as fast" in readme or "unchanged" in readme
    assert "torch" not in readme.partition("## What")[0]


def test_a_model_for_speech(tmp_path):
    sizes = {"conv_dim": [8], "conv_kernel": [40], "conv_stride": [40], "vocab_size": len(LETTERS)}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **sizes)).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor()
    for each in model, transformers.Wav2Vec2Processor(extractor, ctc_tokenizer(tmp_path)):
        each.save_pretrained("source")
    Path("clips").mkdir()
    *clips, new = (np.random.default_rng(n).uniform(-1, 1, 800 + 80 * n) for n in range(13))
    for number, clip in enumerate(clips):
        soundfile.write(f"clips/{number}.wav", clip, 16000)
    shrink("hf:source", "clips")
    found = by_readme(recording=new)
    expected = model(**extractor(new, sampling_rate=16000, return_tensors="pt")).logits
    assert_close(found["outputs"][0], expected)
    assert isinstance(found["text"], str)


def test_an_onnx_file_with_a_tokenizer():
    model, tokenizer = bert("ForSequenceClassification", num_labels=5)
    tokens = tokenizer(NEW_TEXTS, padding=True, return_tensors="pt")
    sec.prune(model, dict(tokens), remove=0).save("exported")
    shrink("exported/model.onnx --tokenizer source", "texts.txt")
    assert_close(by_readme(texts=NEW_TEXTS)["outputs"][0], model(**tokens).logits)


def wide():
    return nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 3))


def test_deploy_only_leaves_out_the_float_weights_and_is_still_a_result():
    model, rows = wide(), torch.randn(64, 8)
    result = sec.shrink(model, rows, size_mb=0.15, methods="int8", progress=False)
    result.save("small")
    whole = saved_names()
    result.save("small", deploy_only=True)
    assert whole - saved_names() == {"model.safetensors"}
    assert_close(by_readme(inputs={"input": rows.numpy()})["outputs"][0], model(rows))
    assert "secateurs.load" not in Path("small/README.md").read_text()
    with pytest.raises(sec.SecateursError, match="deploy_only"):
        sec.load("small", model)
    result.save("small")
    assert torch.equal(sec.load("small", model)(rows), result.model(rows))
    with pytest.raises(sec.SecateursError, match="for PyTorch"):
        sec.prune(model, rows, remove=0.5).save("other", deploy_only=True)


def test_a_save_without_the_runtimes_file_is_an_error_and_keeps_the_earlier_result():
    result = sec.shrink(wide(), torch.randn(64, 8), params=0.5, methods="prune", progress=False)
    result.save("small")
    before = {each: each.read_bytes() for each in Path("small").iterdir()}
    result.model[1] = Bessel()
    result.model[0].bias.data += 1
    with pytest.raises(sec.SecateursError, match="bessel"):
        result.save("small")
    assert {each: each.read_bytes() for each in Path("small").iterdir()} == before


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)
