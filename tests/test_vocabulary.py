"""The method "vocabulary"."""

import random
import re

import pytest
import torch
import transformers
from nets import mlp, shrink
from reduced import check_is_ordinary, figures, outputs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import secateurs as sec

pytestmark = [
    pytest.mark.usefixtures("quick_timing"),
    pytest.mark.filterwarnings("ignore:.*config"),
]

SPECIAL = ["[UNK]", "[PAD]", "[CLS]"]
STRANGE = ["", "Ünïcödé ☃ 你好 \U0001f600", "привет мир", "<dropped 300>", "x" * 300, "\x00\t"]


def sentences(letters, count, seed):
    draw = random.Random(0)
    words = ["".join(draw.choices(letters, k=draw.randint(2, 6))) for _ in range(400)]
    draw, weights = random.Random(seed), [1 / rank**1.3 for rank in range(1, 401)]
    return [" ".join(draw.choices(words, weights, k=8)) for _ in range(count)]


LATIN, CYRILLIC = "abcdefghiklmnoprstu", "абвгдежзиклмнопрст"
TEXTS, NEW_TEXTS = sentences(LATIN, 40, 1), sentences(LATIN, 60, 2)


@pytest.fixture(scope="module", params=["WordPiece", "BPE", "Unigram"])
def tokenizer(request):
    options = {"vocab_size": 900, "special_tokens": SPECIAL, "show_progress": False}
    if request.param == "WordPiece":
        backend, trainer = Tokenizer(models.WordPiece()), trainers.WordPieceTrainer(**options)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif request.param == "BPE":
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend = Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.ByteLevel(False),
            decoders.ByteLevel(),
        )
    else:
        backend = Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **options)
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator(sentences(LATIN, 2000, 0) + sentences(CYRILLIC, 3000, 0), trainer)
    backend.add_special_tokens(["[END]"])  # the last id, which renumbering must move
    ends = [(each, backend.token_to_id(each)) for each in ("[CLS]", "[END]")]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [END]", special_tokens=ends)
    names = {"unk_token": "[UNK]", "pad_token": "[PAD]", "eos_token": "[END]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def classifier(tokenizer):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        intermediate_size=16,
        max_position_embeddings=48,
        pad_token_id=1,
        **sizes,
    )
    return transformers.BertForSequenceClassification(config).eval()


def language_model(tokenizer, **options):
    ids = {"bos_token_id": 2, "eos_token_id": tokenizer.eos_token_id} | options
    sizes = {"n_positions": 48, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_inner": 16}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), use_cache=False, **sizes, **ids)
    return transformers.GPT2LMHeadModel(config).eval()


def cut(model, tokenizer, **options):
    options = {"params": 0.66, "methods": ["vocabulary"], "eval_data": NEW_TEXTS} | options
    return shrink(model, TEXTS, tokenizer=tokenizer, **options)


def encoded(tokenizer, texts):
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def test_seen_texts_are_unchanged_and_any_text_gets_only_kept_tokens(tokenizer, tmp_path):
    model = classifier(tokenizer)
    result = cut(model, tokenizer)
    seen = encoded(tokenizer, TEXTS)
    with torch.no_grad():
        torch.testing.assert_close(outputs(result.model, seen), outputs(model, seen))
    every_id = {"input_ids": torch.arange(len(tokenizer))[:, None]}
    assert outputs(result.model, every_id)[0].isfinite().all()

    check_is_ordinary(result, model, encoded(tokenizer, sentences(CYRILLIC, 3, 5)), tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    kept = set(result.plan.kept["bert.embeddings.word_embeddings.weight"][0])
    assert saved(TEXTS).input_ids == tokenizer(TEXTS).input_ids
    others = [*NEW_TEXTS, *STRANGE, *sentences(CYRILLIC, 20, 5)]
    assert {each for ids in saved(others).input_ids for each in ids} <= kept
    assert tokenizer.unk_token_id not in saved(" ".join(sentences(LATIN, 300, 7))).input_ids

    changed = sum(saved(text).input_ids != tokenizer(text).input_ids for text in NEW_TEXTS)
    assert f"Of the report's 60 texts, {changed / 60:.1%} are tokenized" in str(result.report)


def test_the_other_script_goes_first_and_is_named(tokenizer):
    result = cut(classifier(tokenizer), tokenizer, params=0.52)
    assert re.search(
        r"keeps \d+ of \d+ tokens. These scripts were dropped: Cyrillic", str(result.report)
    )


def test_a_tied_output_layer_keeps_its_width_and_never_predicts_a_dropped_token(
    tokenizer, tmp_path
):
    model = language_model(tokenizer)
    result = cut(model, tokenizer)
    kept, seen = result.plan.kept["lm_head.weight"][0], encoded(tokenizer, TEXTS[:4])
    assert result.model.lm_head.weight is result.model.transformer.wte.weight
    with torch.no_grad():
        new, old = (each(**seen).logits for each in (result.model, model))
    torch.testing.assert_close(new[..., kept], old[..., kept])
    dropped = sorted({*range(len(tokenizer))} - {*kept})
    assert new.isfinite().all()
    assert (new[..., dropped].amax(2) < new[..., kept].amin(2)).all()
    generated = result.model.generate(seen["input_ids"][:1, :3], max_new_tokens=5, do_sample=True)
    assert {*generated[0].tolist()} <= {*kept}


def test_with_uniform_the_tokens_are_renumbered_for_from_pretrained(tokenizer, tmp_path):
    model = language_model(tokenizer)
    result = cut(model, tokenizer, uniform=True)
    result.model.save_pretrained(tmp_path / "hub")
    result.tokenizer.save_pretrained(tmp_path / "hub")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "hub")
    kept = result.plan.kept["lm_head.weight"][0]
    assert len(saved) == again.config.vocab_size == len(kept)
    assert again.config.eos_token_id == again.generation_config.eos_token_id == saved.eos_token_id
    assert max(max(ids) for ids in saved([*STRANGE, *NEW_TEXTS]).input_ids) < len(kept)
    result.save(tmp_path / "ours")
    with torch.no_grad():
        expected = model(**encoded(tokenizer, TEXTS)).logits[..., kept]
        for each in (again, sec.load(tmp_path / "ours", model)):
            torch.testing.assert_close(each(**encoded(saved, TEXTS)).logits, expected)


@pytest.mark.parametrize("tokenizer", ["WordPiece"], indirect=True)
def test_bad_input_and_the_advice_on_a_missed_size(tokenizer):
    model, batch = classifier(tokenizer), encoded(tokenizer, TEXTS)
    with pytest.raises(sec.SecateursError, match="needs the model's tokenizer"):
        shrink(model, [batch], params=0.6, methods=["vocabulary"])
    with pytest.raises(sec.SecateursError, match=r"'vocabulary' does not suit.*no nn.Embedding"):
        shrink(mlp(4, 8, 2), torch.randn(9, 4), params=0.6, methods=["vocabulary"])
    with pytest.raises(sec.BudgetError, match=r"token table is \d+% of this model.*'vocabulary'"):
        shrink(model, [batch], size_mb=0.02, methods=["lowrank"])
    unasked = shrink(model, TEXTS, params=0.9, methods="auto", tokenizer=tokenizer)
    assert "vocabulary" not in figures(unasked)["compression"]["methods"]
    model.resize_token_embeddings(10 * len(tokenizer), mean_resizing=False)
    with pytest.raises(sec.SecateursError, match="tokenizer that the model was trained with"):
        cut(model, tokenizer)


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("tokenizer", ["BPE"], indirect=True)
def test_each_logit_of_an_untied_output_layer_is_that_of_the_tokenizers_token(tokenizer, uniform):
    model = language_model(tokenizer, tie_word_embeddings=False)
    result = cut(model, tokenizer, uniform=uniform)
    with torch.no_grad():
        new = result.model(**encoded(result.tokenizer, TEXTS[:4])).logits
        old = model(**encoded(tokenizer, TEXTS[:4])).logits
    best = result.tokenizer.convert_ids_to_tokens(new.argmax(2).flatten().tolist())
    ids = torch.tensor(tokenizer.convert_tokens_to_ids(best)).view(4, -1, 1)
    assert new.shape[2] == len(result.tokenizer)
    torch.testing.assert_close(new.amax(2, keepdim=True), old.gather(2, ids))


@pytest.mark.parametrize("tokenizer", ["BPE"], indirect=True)
def test_logits_that_cannot_be_renumbered_are_refused(tokenizer):
    def forward(model, input_ids):
        return model(input_ids).logits + model.offsets

    (model := language_model(tokenizer)).register_buffer("offsets", torch.randn(len(tokenizer)))
    with pytest.raises(sec.SecateursError, match="'offsets' has an entry for each token"):
        cut(model, tokenizer, uniform=True, forward=forward)
