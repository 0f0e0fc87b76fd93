"""An agent masks words before the sentiment towards an aspect is read (Li and others, 2021).

The agent learns by REINFORCE, in turns with the classifier. Its choices are discrete, so only the
encoder and the classifier are shrunk, with the original agent's mask as an input.

The data is the restaurant reviews of SemEval 2014's task 4, by Pontiki and others, with CoreNLP's
parses (github.com/CCChenhao997/DualGCN-ABSA). A line of JSON holds `split`, `sentence_id`, `words`,
`heads` (-1 for the root), the aspect's `start` and `end`, and a `label`.
"""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import shortest_path
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import SHARE, by_magnitude, compare, descend, paired, run, widest
from examples.language import sentences
from examples.language.sentences import WIDTH, best_epoch, padded, without_padding, word_inputs

LABELS, NEAR, BATCH = ["positive", "neutral", "negative"], 5, 32


def generated(count: int = 900) -> list[dict]:
    def row(number: int) -> dict:
        words = [f"word{n}" for n in np.random.randint(30, size=np.random.randint(5, 12))]
        words[np.random.randint(2, len(words))] = label = LABELS[number % 3]
        place = {"split": "test" if number < 200 else "train", "sentence_id": number}
        tree = {"words": words, "heads": [*range(-1, len(words) - 1)], "start": 1, "end": 2}
        return place | tree | {"label": label}

    return [*map(row, range(count))]


def add_weights(row: dict) -> None:
    """The share of each word in the aspect, and a weight that halves the words far from it."""
    places = np.arange(len(row["words"]))
    aspect = (row["start"] <= places) & (places < row["end"])
    distances = shortest_path(np.equal.outer(row["heads"], places), directed=False)[aspect].min(0)
    row["aspect"] = np.float32(aspect / aspect.sum())
    row["nearness"] = np.float32(np.where(distances > NEAR, 0.5, 1))


def inputs_of(rows: list[dict]) -> tuple[Tensor, ...]:
    return *word_inputs(rows), *(padded(row[x] for row in rows) for x in ("aspect", "nearness"))


def labels_of(rows: list[dict]) -> Tensor:
    return torch.tensor([LABELS.index(row["label"]) for row in rows])


def attended(queries: Tensor, keys: Tensor, is_word: Tensor) -> Tensor:
    return (queries @ keys.mT).masked_fill(~is_word[:, None], -torch.inf).softmax(2) @ keys


class Classifier(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.reader = nn.LSTM(WIDTH, width, batch_first=True, bidirectional=True)
        self.first = nn.Conv1d(4 * width, 4 * width, 3, padding=1)
        self.second = nn.Conv1d(4 * width, 2 * width, 3, padding=1)
        self.query, self.drop = nn.Parameter(torch.zeros(1, 1, 2 * width)), nn.Dropout(0.6)
        self.head = nn.Sequential(nn.Linear(4 * width, width), nn.ReLU(), nn.Linear(width, 3))

    def encode(self, vectors, is_word, aspect, nearness) -> tuple[Tensor, Tensor]:
        words = without_padding(self.reader, self.drop(vectors), is_word) * nearness[..., None]
        return words, aspect[:, None] @ words

    def classify(self, words, aspect, is_word, keep) -> Tensor:
        words, inside = words * keep[..., None], is_word[:, None]
        x = torch.cat([words, aspect.expand_as(words)], 2).mT * inside
        x = self.second(self.first(x).relu() * inside).relu().mT
        pooled = attended(aspect, x, is_word), attended(self.query, words, is_word)
        return self.head(self.drop(torch.cat(pooled, 2)[:, 0]))

    def forward(self, vectors, is_word, aspect, nearness, keep) -> Tensor:
        return self.classify(*self.encode(vectors, is_word, aspect, nearness), is_word, keep)


class Agent(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.bilinear, self.action = nn.Linear(width, width, bias=False), nn.Embedding(2, 16)
        self.cell, self.head = nn.GRUCell(2 * width + 16, width), nn.Linear(width, 1)
        nn.init.constant_(self.head.bias, 2)

    def forward(self, words: Tensor, aspect: Tensor, is_word: Tensor) -> tuple[Tensor, Tensor]:
        """Which words to keep, and the log-probability of those choices."""
        u = words + aspect
        u = u + attended(u, u, is_word) + attended(self.bilinear(u), u, is_word)
        state, keep, steps = torch.zeros_like(u[:, 0]), torch.ones(len(u)), []
        for word in u.unbind(1):
            context = attended(state[:, None], u, is_word)[:, 0]
            state = self.cell(torch.cat([word, self.action(keep.long()), context], 1), state)
            logit = self.head(state)[:, 0]
            keep = logit.detach().sigmoid().bernoulli() if self.training else (logit > 0).float()
            steps.append(torch.stack([keep, F.logsigmoid(logit * (2 * keep - 1))]))
        keep, likelihoods = torch.stack(steps, 2) * is_word
        return keep.detach(), likelihoods.sum(1)


class System(nn.Module):
    def __init__(self, classifier: Classifier, agent: Agent | None = None) -> None:
        super().__init__()
        self.classifier, self.agent = classifier, agent

    def forward(self, rows: list[dict]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The logits, the mask and its log-probability."""
        inputs = inputs_of(rows)
        encoded, is_word = self.classifier.encode(*inputs), inputs[1]
        keep, likelihood = self.agent(*encoded, is_word) if self.agent else (is_word.float(), None)
        return self.classifier.classify(*encoded, is_word, keep), keep, likelihood


def learn(system: System, rows: list[dict], epochs: int, is_encoder_frozen: bool):
    """In each epoch the agent learns, if there is one, and then the classifier."""
    parts = [each for each in (system.agent, system.classifier) if each]
    optimizers = [
        torch.optim.Adam(x.parameters(), 1e-3, weight_decay=1e-4, fused=True) for x in parts
    ]
    for _ in range(epochs):
        for part, optimizer in zip(parts, optimizers, strict=True):
            system.eval().requires_grad_(False)
            part.train().requires_grad_(True)
            system.classifier.reader.requires_grad_(not is_encoder_frozen)
            for batch in sentences.batches(rows, BATCH):
                (logits, _, likelihood), labels = system(batch), labels_of(batch)
                if part is system.agent:
                    reward = (logits.argmax(1) == labels).float()
                    descend(optimizer, -((reward - reward.mean()) * likelihood).mean())
                else:
                    descend(optimizer, F.cross_entropy(logits, labels))
        yield


@torch.no_grad()
def masks_of(system: System, rows: list[dict]) -> list[tuple[list[dict], Tensor]]:
    by_length = sorted(rows, key=lambda row: len(row["words"]))
    batches = [by_length[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    return [(batch, system(batch)[1]) for batch in batches]


@torch.no_grad()
def macro_f1(classifier: Classifier, masked: list[tuple]) -> np.ndarray:
    rows = [row for batch, _ in masked for row in batch]
    answers = torch.cat([classifier(*inputs_of(batch), keep).argmax(1) for batch, keep in masked])
    found, wanted = F.one_hot(answers, 3), F.one_hot(labels_of(rows), 3)
    return sentences.f1_by_sentence(rows, torch.stack([found * wanted, found, wanted], 1).numpy())


def score(system: System, rows: list[dict]) -> np.ndarray:
    return macro_f1(system.classifier, masks_of(system, rows))


def trained(system: System, training: list, validation: list, epochs: int, frozen=False) -> System:
    system = copy.deepcopy(system)
    learning = learn(system, training, epochs, frozen)
    return best_epoch(system, learning, partial(score, rows=validation)).requires_grad_(True)


def main(quick: bool, data: Path | None = None) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    training, validation, test = sentences.splits(data, generated)
    for row in training + validation + test:
        add_weights(row)
    epochs, turns, seeds = (4, 1, 1) if quick else (10, 4, 3)
    fit = partial(trained, training=training, validation=validation)
    starts = [fit(System(Classifier()), epochs=epochs) for _ in range(seeds)]
    systems = [fit(System(x.classifier, Agent()), epochs=turns, frozen=True) for x in starts]
    if not quick:
        plain = [fit(each, epochs=turns, frozen=True) for each in starts]
        print("Paper: a macro F1 of 0.7614, against 0.7516 without the agent")
        means = (np.mean([score(each, test) for each in own], 0) for own in (systems, plain))
        print("Here:", paired(*means))
        for system in systems:
            kept = sum(keep.sum().item() for _, keep in masks_of(system, test))
            print(f"  words masked: {1 - kept / sum(len(row['words']) for row in test):.1%}")

    model, masked = systems[0].classifier, masks_of(systems[0], test)
    batches = [(*inputs_of(batch), keep) for batch, keep in masks_of(systems[0], training)]
    result = sec.shrink(
        model, batches, methods="prune", params=SHARE, target=sec.Target(runtime="torch")
    )
    print(result.report)

    models = {"original": model, "secateurs": result.model}
    if not quick:
        alone = score(System(model), test)
        print("With the agent and with it deleted:", paired(macro_f1(model, masked), alone))
        models["magnitude"] = by_magnitude(model, batches[0])
        small = fit(System(widest(Classifier, model)), epochs=epochs)
        models["from scratch"] = fit(small, epochs=turns, frozen=True).classifier
    return compare(models, partial(macro_f1, masked=masked), "Macro F1")


if __name__ == "__main__":
    run(main, __doc__, data="the reviews")
