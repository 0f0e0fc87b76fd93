"""Models by name, with their weights and their own preprocessing."""

import argparse
import json
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from nets import ResidualNet, same_weights
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from users import (
    WORDS,
    as_lists,
    examples_of,
    labels_of,
    noise,
    photos,
    run,
    text_model,
    timm_model,
    vision_transformer,
)

import secateurs as sec
from secateurs._inputs.examples.images import as_pixels
from secateurs._inputs.models import open_models
from secateurs._inputs.models.preprocessing import save_preprocessing, saved_preprocessing
from secateurs._inputs.options import ReadOptions


def opened(spec, **options):
    return open_models([spec], ReadOptions(**options))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}},
        lambda state: {"model": {f"_orig_mod.{k}": v for k, v in state.items()}},
        lambda state: {"state_dict": {f"net.{k}": v for k, v in state.items()}},
    ],
)
def test_checkpoints(tmp_path, trained, wrap):
    torch.save(wrap(trained[0].state_dict()), tmp_path / "best.pt")
    assert same_weights(opened("nets:ResidualNet", weights=tmp_path / "best.pt").first, trained[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"args": argparse.Namespace()}, "could run code"),
        ({"epoch": 3}, "no state dict"),
        (ResidualNet(8).state_dict(), r"shapes differ for 'stem.0.weight \[8, 3, 3, 3\]"),
        ({"fc.weight": torch.ones(1)}, "lacks 'stem.0.weight'.*has no 'fc.weight'"),
    ],
)
def test_checkpoints_that_cannot_be_used(tmp_path, content, message):
    torch.save(content, tmp_path / "best.pt")
    with pytest.raises(sec.SecateursError, match=message):
        opened("nets:ResidualNet", weights=tmp_path / "best.pt")


def test_timm_s_own_preprocessing(tmp_path):
    loaded, image = opened(timm_model(tmp_path / "model")), noise(size=(50, 70))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded.first))
    assert torch.equal(as_pixels(loaded.preprocessing)(image), transform(image))


def test_torchvision_s_own_preprocessing_and_a_fine_tuned_head(tmp_path):
    tuned, image = torchvision.models.squeezenet1_1(num_classes=2), noise(size=(50, 70))
    save_file(tuned.state_dict(), tmp_path / "tuned.safetensors")
    loaded = opened("torchvision:squeezenet1_1", weights=tmp_path / "tuned.safetensors")
    assert same_weights(loaded.first, tuned)
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert torch.equal(as_pixels(loaded.preprocessing)(image), transform(image))


@pytest.mark.parametrize("folders", [("Goldfish", "tench"), ("n01443537", "n01440764")])
def test_imagenet_s_classes_by_name_or_synset(tmp_path, folders):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    data = photos(tmp_path / "photos", folders, each=1)
    labels = labels_of(examples_of("timm:test_resnet", data, weights=tmp_path / "weights.pt"))
    assert dict(zip(sorted(folders), labels, strict=True)) == {folders[0]: 1, folders[1]: 0}


def test_an_image_processor_is_saved_and_read_back(tmp_path):
    examples = examples_of(vision_transformer(tmp_path / "vit"), photos(tmp_path / "photos"))
    save_preprocessing(examples.preprocessing, tmp_path)
    pixels = as_pixels(saved_preprocessing(tmp_path))(noise())
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "vit")
    assert torch.equal(pixels, processor(noise(), return_tensors="pt").pixel_values[0])
    assert torch.equal(pixels, examples.first(1)[0][0])


def test_a_word_s_label_goes_to_its_first_token(tmp_path):
    model = text_model(tmp_path, "BertForTokenClassification", ["O", "B-ART", "I-ART"])
    rows = [(["good", "films", "bad"], ["B-ART", "I-ART", "O"]), (["very"], ["O"])]
    lines = [json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in rows]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    labels = labels_of(examples_of(model, tmp_path / "a.jsonl"))
    assert labels == [[-100, 1, 2, -100, 0], [-100, 0, -100, -100, -100]]


def test_a_language_model_reads_all_the_text_in_windows(tmp_path):
    model, text = text_model(tmp_path, "GPT2LMHeadModel", None), "very good film\n\nbad , bad " * 30
    (tmp_path / "a.txt").write_text(text)
    windows = as_lists(examples_of(model, tmp_path / "a.txt", max_length=8))
    assert {WORDS[ids[0]] for (ids,), _ in windows} == {"[CLS]"}  # this tokenizer's BOS
    assert [WORDS[n] for (ids,), _ in windows for n in ids[1:]] == text.split()
    assert {len(ids[0]) for ids, labels in windows[:-1] if ids == labels} == {8}


def byte_level_tokenizer(folder, **special):
    """Save a tokenizer like GPT-2's, in which "a" and " a" (Ġa) differ and no BOS is added."""
    tokens = ["<end>", "<pad>", "a", "b", "Ġ", "Ġa", "Ġb"]
    core = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [("Ġ", "a"), ("Ġ", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<end>", eos_token="<end>", **special
    )
    tokenizer.save_pretrained(folder)
    return tokens


def test_a_window_gets_no_start_token_that_the_tokenizer_would_not_add(tmp_path):
    model = text_model(tmp_path, "GPT2LMHeadModel", None)
    tokens = byte_level_tokenizer(tmp_path)
    (tmp_path / "a.txt").write_text("a b a b")
    assert [tokens[n] for n in labels_of(examples_of(model, tmp_path / "a.txt"))[0]] == [
        *("a", "Ġb", "Ġa", "Ġb")
    ]


def test_split_words_get_the_tokens_that_they_have_in_a_sentence(tmp_path):
    model = text_model(tmp_path, "RobertaForTokenClassification", ["O", "B-ART"])
    tokens = byte_level_tokenizer(tmp_path, pad_token="<pad>")
    (tmp_path / "a.jsonl").write_text(json.dumps({"tokens": ["a", "ba"], "ner_tags": [0, 1]}))
    ((inputs, labels),) = examples_of(model, tmp_path / "a.jsonl")
    assert [tokens[n] for n in inputs["input_ids"][0]] == ["Ġa", "Ġb", "a"]
    assert labels.tolist() == [[0, 1, -100]]


@pytest.mark.parametrize("in_tokenizer", [{}, {"pad_token": "<pad>"}])
@pytest.mark.parametrize("in_config", [None, 0, 1])
def test_padding_does_not_change_a_decoder_s_answer(tmp_path, in_tokenizer, in_config):
    spec = text_model(tmp_path, "GPT2ForSequenceClassification")
    byte_level_tokenizer(tmp_path, **in_tokenizer)
    config = json.loads((tmp_path / "config.json").read_text()) | {"pad_token_id": in_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "a.txt").write_text("a\nb a b a\n")
    model, examples = opened(spec).first, examples_of(spec, tmp_path / "a.txt")
    alone, padded = (model(**examples.first(count)).logits[0] for count in (1, 2))
    torch.testing.assert_close(padded, alone)


@pytest.mark.parametrize("weights", ["tuned", "tuned/model.safetensors", "shards", "wrapped.pt"])
def test_weights_as_transformers_or_a_training_wrapper_saved_them(tmp_path, weights):
    base = vision_transformer(tmp_path / "base")
    classes = ["cat", "dog"] if weights == "wrapped.pt" else ["ant", "bee", "fly"]
    tuned = opened(vision_transformer(tmp_path / "tuned", classes)).first
    tuned.save_pretrained(tmp_path / "shards", max_shard_size="4KB")
    torch.save({f"net.{k}": v for k, v in tuned.state_dict().items()}, tmp_path / "wrapped.pt")
    loaded = opened(base, weights=tmp_path / weights)
    assert same_weights(loaded.first, tuned)
    assert loaded.preprocessing.classes == classes


def test_saved_weights_without_their_config_must_fit_the_named_model(tmp_path):
    base, file = vision_transformer(tmp_path / "base"), tmp_path / "best.safetensors"
    tuned = opened(vision_transformer(tmp_path / "tuned")).first
    (tmp_path / "tuned/model.safetensors").rename(file)
    assert same_weights(opened(base, weights=file).first, tuned)
    with pytest.raises(sec.SecateursError, match=r"shapes differ for 'classifier.bias \[2\], not"):
        opened(vision_transformer(tmp_path / "other", "abc"), weights=file)
    with pytest.raises(sec.SecateursError, match="does not fit the model: it lacks"):
        opened(text_model(tmp_path / "bert"), weights=file)


@pytest.mark.parametrize(
    ("name", "auxiliary"),
    [
        ("googlenet", False),
        pytest.param("googlenet", True, marks=pytest.mark.slow),
        pytest.param("inception_v3", False, marks=pytest.mark.slow),
        pytest.param("inception_v3", True, marks=pytest.mark.slow),
    ],
)
def test_torchvision_builds_a_checkpoint_s_model_as_its_pretrained_one(tmp_path, name, auxiliary):
    tuned = torchvision.models.get_model(name, aux_logits=auxiliary, init_weights=False)
    tuned.fc = torch.nn.Linear(tuned.fc.in_features, 3)  # auxiliary heads keep 1,000 classes
    torch.save({f"model.{k}": v for k, v in tuned.state_dict().items()}, tmp_path / "tuned.pt")
    model = opened(f"torchvision:{name}", weights=tmp_path / "tuned.pt").first
    assert model.transform_input
    assert same_weights(model, tuned)


def test_code_that_a_saved_model_names_never_runs(tmp_path):
    model = text_model(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    for change in (
        {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
        {"architectures": ["own.Model"], "auto_map": {"AutoModel": "own.Model"}},
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        assert run(f"inspect {model}").exit_code == 1
    assert not (tmp_path / "ran").exists()


def test_an_encoder_decoder_that_classifies_needs_no_new_tokens(tmp_path):
    classifier = opened(text_model(tmp_path / "classifier", "BartForSequenceClassification"))
    assert classifier.preprocessing.classes == ["NEGATIVE", "POSITIVE"]
    assert type(classifier.first).__name__ == "BartForSequenceClassification"
    with pytest.raises(sec.SecateursError, match="write text only with --new-tokens"):
        opened(text_model(tmp_path / "writer", "BartForConditionalGeneration"))


def test_a_head_without_weights_is_refused(tmp_path):
    model = text_model(tmp_path, "BertModel")
    assert opened(model).preprocessing.kind == "text_without_labels"
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    with pytest.raises(sec.SecateursError, match=r"no weights for 'classifier\.bias'"):
        opened(model)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet18", "no file or folder 'resnet18'. Write timm:NAME"),
        ("timm:resnet18", "pip install '.[timm]'"),
        ("torchvision:nothing", "no image classifier 'nothing'"),
        ("absent.py:build", "no file 'absent.py'"),
        ("faulty.py:absent", "no function or class 'absent'"),
        ("faulty.py:build", "at line 2 (ZeroDivisionError"),
        ("faulty.py:number", "returned a int"),
        ("nets:ResidualNet", "Give --input-shape or --data"),
    ],
)
def test_a_model_that_cannot_be_opened(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "timm", None)
    Path("faulty.py").write_text("def build():\n    1 / 0\nnumber = lambda: 3\n")
    outcome = run(f"inspect {spec}")
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert message in outcome.stderr
