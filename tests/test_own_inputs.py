"""Each model reads the raw examples with its own tokenizer or image preprocessing."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from nets import shrink
from task_models import TAGS, WORDS, audited, tiny_bert, word_tokenizer
from users import photos, run, timm_model

pytestmark = pytest.mark.usefixtures("quick_timing")

LETTERS = "abcdefghij"
PLURALS = [f"{letter}s" for letter in LETTERS]


def tokenizer_of(words):
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


# It has whole words in the places of the last letters, which the usual one spells as "a ##s".
WHOLE = [*WORDS[: -len(PLURALS)], *PLURALS]


def texts_of(count, seed=0, words=(*LETTERS, *PLURALS)):
    draw = random.Random(seed)
    return [" ".join(draw.choices(words, k=draw.randint(2, 6))) for _ in range(count)]


@torch.no_grad()
def first_outputs(model, tokenizer, texts):
    return [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]


def saved(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


def report_of(command):
    return json.loads(run(f"{command} --runtime torch --json -q").stdout)


def divergence(old, new):
    old, new = (torch.stack(each).log_softmax(1) for each in (old, new))
    return pytest.approx(
        F.kl_div(new, old, reduction="batchmean", log_target=True).item(), rel=1e-3
    )


def test_a_classifier_and_an_embedder_read_with_their_own_tokenizers(tmp_path):
    texts, tokenizers = texts_of(40), (tokenizer_of(WHOLE), word_tokenizer())
    (file := tmp_path / "texts.txt").write_text("\n".join(texts))
    for head in ("ForSequenceClassification", "Model"):
        model = tiny_bert(head)
        specs = [saved(model, each, tmp_path / f"{head}{n}") for n, each in enumerate(tokenizers)]
        report = report_of(f"audit {' '.join(specs)} --data {file}")
        old, new = (first_outputs(model, each, texts) for each in tokenizers)
        if head == "Model":
            means = (torch.stack([states.mean(0) for states in each]) for each in (old, new))
            expected = F.cosine_similarity(*means).mean().item()
            assert report["candidate"]["cosine"] == pytest.approx(expected, rel=1e-4)
        else:
            assert report["divergence"] == divergence(old, new)


def test_a_words_tag_is_that_of_its_first_token_in_each_tokenizer():
    model = tiny_bert("ForTokenClassification", id2label=dict(enumerate(TAGS)))
    words, own = [text.split() for text in texts_of(30)], word_tokenizer()

    def tags(sentence):
        tokens = own(sentence, is_split_into_words=True, return_tensors="pt")
        firsts = [tokens.word_ids().index(number) for number in range(len(sentence))]
        return model(**tokens).logits[0, firsts].argmax(1).tolist()

    report = audited(
        model, model, (words, [*map(tags, words)]), tokenizer=(tokenizer_of(WHOLE), own)
    )
    assert report["original"]["accuracy"] < 0.9
    assert report["candidate"]["accuracy"] == 1


def test_a_language_model_with_a_broken_tokenizer_fails(tmp_path):
    model = tiny_bert("LMHeadModel", is_decoder=True)
    tokenizers = word_tokenizer(), tokenizer_of([*WORDS[:6], *WORDS[:5:-1]])
    specs = [saved(model, each, tmp_path / str(n)) for n, each in enumerate(tokenizers)]
    (file := tmp_path / "texts.txt").write_text("\n".join(texts_of(40, words=LETTERS)))
    options = f"--data {file} --max-length 16 --metric agreement"
    assert report_of(f"audit {' '.join(specs)} {options}")["verdict"] == "fail"


def test_after_a_cut_vocabulary_the_figures_are_those_of_the_saved_tokenizer(tmp_path):
    model, tokenizer = (
        tiny_bert("ForSequenceClassification", max_position_embeddings=16),
        tokenizer_of(WHOLE),
    )
    seen, new = texts_of(40, words=LETTERS), texts_of(40, 1)
    options = {"methods": "vocabulary", "params": 0.96, "uniform": True}
    result = shrink(model, seen, eval_data=new, tokenizer=tokenizer, **options)
    assert any(len(result.tokenizer.tokenize(each)) == 2 for each in PLURALS)
    expected = divergence(
        first_outputs(model, tokenizer, new), first_outputs(result.model, result.tokenizer, new)
    )
    assert result.report.to_dict()["divergence"] == expected
    result.save(tmp_path / "small")
    (file := tmp_path / "texts.txt").write_text("\n".join(new))
    spec = saved(model, tokenizer, tmp_path / "original")
    assert report_of(f"audit {spec} {tmp_path / 'small'} --data {file}")["divergence"] == expected


def test_image_models_prepare_the_images_in_their_own_ways(tmp_path):
    specs = []
    for name in ("a", "b"):
        torch.manual_seed(0)
        specs.append(timm_model(tmp_path / name))
    config = json.loads((file := tmp_path / "b/config.json").read_text())
    config["pretrained_cfg"] |= {"input_size": [3, 24, 24], "mean": [9, 9, 9]}
    file.write_text(json.dumps(config))
    data = f"--data {photos(tmp_path / 'photos')}"
    report = report_of(f"audit {' '.join(specs)} {data}")
    assert report["candidate"]["nll"] == pytest.approx(
        report_of(f"audit {specs[1]} {specs[1]} {data}")["original"]["nll"], rel=1e-4
    )
    assert report["output_error"] > 0.1
    assert report["candidate"]["macs"] < report["original"]["macs"]
