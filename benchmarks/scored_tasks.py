"""A reranker, a retriever and an entity tagger, each with its field's own metric."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
import transformers
from seqeval.metrics import f1_score
from torch import Tensor, nn

from benchmarks.tasks import EXAMPLES, Embedder, Run, Task, shared_folder

_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_PASSAGE_TOKENS = 50, 300


def _in_batches(encode, texts: list) -> list[dict[str, Tensor]]:
    texts = sorted(texts[:EXAMPLES], key=lambda text: len(str(text)))
    return [dict(encode(texts[start : start + 32])) for start in range(0, len(texts), 32)]


def reranker() -> Task:
    name = _RERANKER
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encode = partial(tokenizer, padding=True, return_tensors="pt")

    def read(split: str) -> tuple[pd.DataFrame, list]:
        table = pd.read_csv(shared_folder() / f"data/wikiqa-{split}.tsv", sep="\t", quoting=3)
        return table, [*zip(table.question, table.sentence, strict=True)]

    def mean_reciprocal_rank(run: Run) -> float:
        table, pairs = read("test")
        table["score"] = [run(dict(encode([pair]))).item() for pair in pairs]
        # The worst rank among ties, since the file tends to list the right answers first.
        table["rank"] = table.groupby("question_id").score.rank(method="max", ascending=False)
        return (1 / table[table.label == 1].groupby("question_id")["rank"].min()).mean()

    pairs = read("dev")[1]
    longest = max(pairs, key=lambda pair: len(pair[1]))
    return Task(
        transformers.AutoModelForSequenceClassification.from_pretrained(name).eval(),
        _in_batches(encode, pairs),
        list,
        dict(encode([longest], max_length=48, truncation=True)),
        "",
        score=mean_reciprocal_rank,
    )


def batched_reranker() -> Task:
    """Time all the candidates of one query in a batch, taking the query with the median work."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_RERANKER)
    table = pd.read_csv(shared_folder() / "data/wikiqa-dev.tsv", sep="\t", quoting=3)
    batches = [
        dict(tokenizer([*each.question], [*each.sentence], padding=True, return_tensors="pt"))
        for _, each in table.groupby("question_id")
    ]
    batches.sort(key=lambda batch: batch["input_ids"].numel())
    return replace(reranker(), timed=batches[len(batches) // 2])


def retriever() -> Task:
    """The first half of Dolly calibrates. In the second, each prompt searches all the passages."""
    name = "intfloat/e5-small-v2"
    model, tokenizer = Embedder(name).eval(), transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "truncation": True, "return_token_type_ids": False}
    encode = partial(tokenizer, max_length=_PASSAGE_TOKENS[1], return_tensors="pt", **options)
    table = pd.read_json(shared_folder() / "data/dolly-chat.jsonl", lines=True)
    table["passage"] = "passage: " + table.prompt + " " + table.response
    table = table[[len(tokenizer.tokenize(x)) >= _PASSAGE_TOKENS[0] for x in table.passage]]
    calibration, test = table[: len(table) // 2], table[len(table) // 2 :]

    def top_ten(run: Run) -> list[set[int]]:
        questions = "query: " + test.prompt.str.split("\n").str[0]
        queries, passages = (
            nn.functional.normalize(torch.cat([run(dict(encode([x]))) for x in texts]))
            for texts in (questions, test.passage)
        )
        return [*map(set, (queries @ passages.T).topk(10).indices.tolist())]

    expected = cache(lambda: top_ten(lambda batch: model(**batch)))

    def overlap(run: Run) -> float:
        return np.mean([*map(len, map(set.intersection, top_ten(run), expected()))]) / 10

    texts = [*calibration.passage]
    batches = [dict(encode(texts[start : start + 32])) for start in range(0, len(texts), 32)]
    return Task(model, batches, list, batches[0], "", score=overlap)


def tagger() -> Task:
    name = "dslim/bert-base-NER"
    model = transformers.AutoModelForTokenClassification.from_pretrained(name).eval()
    options = {"is_split_into_words": True, "return_token_type_ids": False, "padding": True}
    encode = partial(
        transformers.AutoTokenizer.from_pretrained(name), return_tensors="pt", **options
    )

    def read(split: str) -> pd.DataFrame:
        return pd.read_json(shared_folder() / f"data/conll2003-{split}.jsonl", lines=True)

    def entity_f1(run: Run) -> float:
        table, found = read("valid")[::2], []
        for words in table.tokens:
            encoded = encode([words])
            tags = run(dict(encoded))[0].argmax(1).tolist()
            firsts = (encoded.word_to_tokens(n).start for n in range(len(words)))
            found.append([model.config.id2label[tags[each]] for each in firsts])
        return f1_score([*table.ner_tags], found)

    sentences = [*read("train").tokens]
    timed = encode([max(sentences, key=len)], max_length=32, truncation=True)
    return Task(model, _in_batches(encode, sentences), list, dict(timed), "", score=entity_f1)
