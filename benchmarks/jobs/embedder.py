"""A sentence embedder, on the sentences of SST-2 and WikiText-2."""

import re
from importlib import import_module

import numpy as np
import onnxruntime
import transformers

from benchmarks.jobs.manual import costs, run_section

_TEXTS, _TESTED = 2048, 1024


def _tiny() -> tuple[str, list[str]]:
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnopqrstuvwxyz"]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=128, **sizes)
    transformers.BertModel(config).save_pretrained("bert")
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained("bert")
    random = np.random.default_rng(0)
    return "bert", [" ".join(random.choice(words[4:], random.integers(2, 9))) for _ in range(160)]


def _sentences(sst2: str, wikitext: str, count: int) -> list[str]:
    data = import_module("benchmarks.tasks").shared_folder() / "data"
    reviews = [line.split("\t")[0] for line in (data / sst2).read_text().splitlines()[1:]]
    articles = re.findall(r"[A-Z][^.=\n]{40,240} \.", (data / wikitext).read_text())
    random = np.random.default_rng(0)
    picked = [random.choice(each, count // 2, replace=False) for each in (reviews, articles)]
    return sorted(np.concatenate(picked).tolist(), key=len)


def run(name: str, quick: bool) -> dict:
    if quick:
        folder, texts = _tiny()
        replacements, tested = {name: folder, "max_drop=0.02": "params=0.7"}, texts[:32]
    else:
        replacements, texts = {}, _sentences("sst2-train.tsv", "wikitext2-valid.txt", _TEXTS)
        tested = _sentences("sst2-dev.tsv", "wikitext2-test.txt", _TESTED)
    variables = run_section("A sentence embedder", replacements, texts=texts)
    model, session = variables["model"], onnxruntime.InferenceSession("small/model.onnx")

    def deployed(text: str) -> np.ndarray:
        features = model.preprocess([text])
        feed = {each.name: features[each.name].numpy() for each in session.get_inputs()}
        return session.run(["sentence_embedding"], feed)[0]

    old, new = model.encode(tested), np.concatenate([*map(deployed, tested)])
    encoded = variables["result"].model.encode(tested)
    old, new, encoded = (x / np.linalg.norm(x, axis=1)[:, None] for x in (old, new, encoded))
    nearest = [np.argsort(9 * np.eye(len(old)) - each @ old.T)[:, :10] for each in (old, new)]
    recall = np.mean([np.isin(*pair) for pair in zip(*nearest, strict=True)])
    cosine, report = float((old * new).sum(1).mean()), variables["result"].report.to_dict()
    methods = " and ".join(report["compression"]["methods"])
    return costs(report) | {
        "quality": f"Cosine {cosine:.3f}, recall@10 {recall:.1%}, by {methods}",
        "cosine": cosine,
        "cosine_of_encode": float((old * encoded).sum(1).mean()),
        "metric_name": report["metric_name"],
    }
