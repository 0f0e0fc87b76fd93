"""An agent walks a parse tree to find the opinions about a target (Dai, Wang and Zhang, 2021).

Each move follows an edge and tags the word that it reaches. The agent first imitates the best
paths, and then learns from tree search. It is tested without search, beside two taggers.

The data is TOWE's 16res (github.com/NJUNLP/TOWE): SemEval 2016's reviews by Pontiki and others,
whose opinions Fan and others marked, with the parses of Chen and others
(github.com/CCChenhao997/EMCGCN-ASTE). A line of JSON holds `split`, `sentence_id`, `words`, `heads`
(-1 for the root), `relations`, and `target` and `opinion` as strings of B, I and O.
"""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import secateurs as sec
from examples.comparison import SHARE, compare, descend, magnitude_rows, paired, run, widest
from examples.language import sentences
from examples.language.sentences import WIDTH, best_epoch, padded, without_padding, word_inputs

TAGS, LONGEST, SIMULATIONS, EXPLORATION, BATCH = "OBI", 8, 24, 5, 16

# A move is (relation and direction, word, tag, the word's tag in the target). A path is a tuple of
# moves, of which the first only names the start. Choice 0 stops, and choice n is the nth move.
Move = tuple[int, int, int, int]


def generated(count: int = 500) -> list[dict]:
    def row(number: int) -> dict:
        words = [f"{kind}{np.random.randint(9)}" for kind in ("the", "dish", "was", "good") * 2]
        tree = {
            "heads": [1, 3, 3, -1, 5, 7, 7, 3],
            "relations": ["det", "nsubj", "cop", "conj"] * 2,
        }
        target, opinion = [("OBOOOOOO", "OOOBOOOO"), ("OOOOOBOO", "OOOOOOOB")][number % 2]
        place = {"split": "test" if number < 100 else "train", "sentence_id": number}
        return place | tree | {"words": words, "target": target, "opinion": opinion}

    return [*map(row, range(count))]


def add_moves(rows: list[dict]) -> int:
    """Give each row its `moves` from each word and its `start`. Returns the number of relations."""
    names = sorted({name for row in rows for name in row["relations"]})
    for row in rows:
        row["moves"], target = [[] for _ in row["words"]], [*map(TAGS.index, row["target"])]
        row["start"] = ((0, row["target"].index("B"), 0, 1),)
        for word, head in enumerate(row["heads"]):
            relation = 1 + 2 * names.index(row["relations"][word])
            for up, (source, end) in enumerate([(head, word), (word, head)] if head >= 0 else []):
                row["moves"][source] += [(relation + up, end, tag, target[end]) for tag in range(3)]
    return 1 + 2 * len(names)


def options(row: dict, path: tuple) -> list[Move]:
    visited = {move[1] for move in path}
    return [x for x in row["moves"][path[-1][1]] if x[1] not in visited and len(path) <= LONGEST]


def reward(row: dict, path: tuple) -> float:
    wanted, moves = [row["opinion"][move[1]] for move in path[1:]], len(path) - 1
    if not moves:
        return -1
    right = sum(TAGS[move[2]] == tag for move, tag in zip(path[1:], wanted, strict=True))
    reached = (moves - wanted.count("O")) / max(len(row["opinion"].replace("O", "")), 1)
    return reached * right / moves - moves / LONGEST


def best_path(row: dict, path: tuple) -> tuple:
    right = [move for move in options(row, path) if TAGS[move[2]] == row["opinion"][move[1]]]
    return max([path, *(best_path(row, (*path, x)) for x in right)], key=partial(reward, row))


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class Walker(nn.Module):
    def __init__(self, relations: int, width: int = 64) -> None:
        super().__init__()
        state, self.drop = 50 * width // 64 or 1, nn.Dropout(0.3)
        self.reader = nn.GRU(WIDTH, width, batch_first=True, bidirectional=True)
        self.relation = nn.Embedding(relations, state)
        self.tag, self.target = nn.Embedding(3, 10), nn.Embedding(3, 10)
        self.move = mlp(state + 2 * width + 20, width, width)
        self.path = nn.GRU(width, state, batch_first=True)
        self.value, self.stop = mlp(state, width, 1), mlp(state, width, width)
        self.logit = mlp(state + width, width, 1)

    def read(self, vectors: Tensor, is_word: Tensor) -> Tensor:
        return self.drop(without_padding(self.reader, self.drop(vectors), is_word))

    def encode(self, words: Tensor, moves: Tensor) -> Tensor:
        relation, word, tag, target = moves.unbind(2)
        reached = words.gather(1, word[..., None].expand(-1, -1, words.shape[2]))
        parts = self.relation(relation), reached, self.tag(tag), self.target(target)
        return self.move(torch.cat(parts, 2))

    def judge(self, states: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
        choices = torch.cat([self.stop(states)[:, :, None], moves], 2)
        pairs = torch.cat([states[:, :, None].expand(-1, -1, choices.shape[2], -1), choices], 3)
        return self.logit(pairs)[..., 0], self.value(states)[..., 0]

    def forward(self, vectors, is_word, path, moves, is_choice) -> tuple[Tensor, Tensor]:
        """After each move of the path: the choices' logits, and the value."""
        words = self.read(vectors, is_word)
        states = self.path(self.encode(words, path))[0]
        moves = self.encode(words, moves.flatten(1, 2)).unflatten(1, moves.shape[1:3])
        logits, values = self.judge(states, moves)
        return logits.masked_fill(~is_choice, -torch.inf), values


def walker_inputs(rows: list[dict], paths: list[tuple]) -> tuple[Tensor, ...]:
    own = zip(rows, paths, strict=True)
    lists = [[options(row, path[: n + 1]) for n in range(len(path))] for row, path in own]
    counts = padded([len(each) for each in steps] for steps in lists)
    moves = np.zeros((*counts.shape, counts.max(), 4), int)
    for number, steps in enumerate(lists):
        for step, each in enumerate(steps):
            moves[number, step, : len(each)] = np.reshape(each, (-1, 4))
    is_choice = torch.arange(counts.max() + 1) <= counts[..., None]
    return *word_inputs(rows), padded(paths), torch.tensor(moves), is_choice


@torch.no_grad()
def greedy_paths(model: Walker, rows: list[dict]) -> list[tuple]:
    paths, walking = [row["start"] for row in rows], [*range(len(rows))]
    while walking:
        inputs = walker_inputs([rows[n] for n in walking], [paths[n] for n in walking])
        choices = zip(walking, model(*inputs)[0][:, -1].argmax(1).tolist(), strict=True)
        walking = {n: choice for n, choice in choices if choice}
        for n, choice in walking.items():
            paths[n] = (*paths[n], options(rows[n], paths[n])[choice - 1])
    return paths


def imitated(_: Walker, row: dict) -> tuple[tuple, list]:
    """The best path, and as the policy at each of its states the choice that it made."""
    path = best_path(row, row["start"])
    choices = [1 + options(row, path[:n]).index(path[n]) for n in range(1, len(path))]
    return path, [np.eye(choice + 1)[choice] for choice in (*choices, 0)]


@dataclass
class Node:
    path: tuple
    moves: list[Move]
    state: Tensor
    value: float
    prior: np.ndarray
    visits: np.ndarray
    total: np.ndarray
    children: dict = field(default_factory=dict)


@torch.inference_mode()
def searched(model: Walker, row: dict) -> tuple[tuple, list]:
    """A path that tree search chose, and its policy at each state."""
    every = [*row["start"], *(move for each in row["moves"] for move in each)]
    codes = model.encode(model.read(*word_inputs([row])), torch.tensor([every]))
    number_of = {move: number for number, move in enumerate(every)}

    def expand(path: tuple, state: Tensor | None) -> Node:
        moves, state = options(row, path), model.path(codes[:, number_of[path[-1]], None], state)[1]
        logits, value = model.judge(state, codes[:, None, [number_of[move] for move in moves]])
        prior = logits[0, 0].softmax(0).numpy()
        return Node(path, moves, state, value.item(), prior, *np.zeros((2, len(prior))))

    def simulate(node: Node) -> float:
        bonus = EXPLORATION * node.prior * np.sqrt(1 + node.visits.sum()) / (1 + node.visits)
        choice = np.argmax(node.total / node.visits.clip(1) + bonus)
        if choice == 0:
            value = reward(row, node.path)
        elif choice in node.children:
            value = simulate(node.children[choice])
        else:
            node.children[choice] = expand((*node.path, node.moves[choice - 1]), node.state)
            value = node.children[choice].value
        node.visits[choice] += 1
        node.total[choice] += value
        return value

    node, policies = expand(row["start"], None), []
    while True:
        for _ in range(SIMULATIONS):
            simulate(node)
        policies.append(node.visits / node.visits.sum())
        if not (choice := np.random.choice(len(node.visits), p=policies[-1])):
            return node.path, policies
        node = node.children[choice]


def learn(model: Walker, rows: list[dict], teacher, epochs: int):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=2e-5, fused=True)
    for _ in range(epochs):
        for batch in sentences.batches(rows, BATCH):
            paths, policies = zip(*(teacher(model.eval(), row) for row in batch), strict=True)
            logits, values = model.train()(*walker_inputs(batch, paths))
            wanted = np.zeros(logits.shape, np.float32)
            for number, steps in enumerate(policies):
                for step, policy in enumerate(steps):
                    wanted[number, step, : len(policy)] = policy
            wanted, rewards = torch.tensor(wanted), torch.tensor([*map(reward, batch, paths)])
            entropy = -(wanted * logits.log_softmax(2).where(wanted > 0, 0)).sum(2)
            descend(optimizer, (entropy + (values - rewards[:, None]) ** 2)[wanted.any(2)].mean())
        yield


class Tagger(nn.Module):
    """TC-BiLSTM, which sees the target's mean vector. With `marked` it also sees its place."""

    def __init__(self, marked: bool) -> None:
        super().__init__()
        self.target = nn.Embedding(3, 10 * marked)
        self.reader = nn.LSTM(2 * WIDTH + 10 * marked, 64, batch_first=True, bidirectional=True)
        self.drop, self.head = nn.Dropout(0.3), nn.Linear(128, 3)

    def forward(self, rows: list[dict]) -> Tensor:
        (vectors, is_word), target = word_inputs(rows), tag_numbers(rows, "target", 0)
        mean = F.normalize((target > 0).float(), 1)[:, None] @ vectors
        x = self.drop(torch.cat([vectors, mean.expand_as(vectors)], 2))
        x = without_padding(self.reader, torch.cat([x, self.target(target)], 2), is_word)
        return self.head(self.drop(x))


def tag_numbers(rows: list[dict], key: str, padding: int) -> Tensor:
    return padded(([*map(TAGS.index, row[key])] for row in rows), padding)


def learn_tags(model: Tagger, rows: list[dict], epochs: int):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=2e-5, fused=True)
    for _ in range(epochs):
        for batch in sentences.batches(rows, BATCH):
            descend(
                optimizer, F.cross_entropy(model(batch).mT, tag_numbers(batch, "opinion", -100))
            )
        yield


@torch.no_grad()
def f1(model: Walker | Tagger, rows: list[dict]) -> np.ndarray:
    """Of exact spans."""
    if isinstance(model, Tagger):
        answers = [dict(enumerate(each)) for each in model(rows).argmax(2).tolist()]
    else:
        answers = [{move[1]: move[2] for move in path} for path in greedy_paths(model, rows)]
    counts = []
    for row, answer in zip(rows, answers, strict=True):
        tags = "".join(TAGS[answer.get(word, 0)] for word in range(len(row["words"])))
        found, wanted = (
            {x.span() for x in re.finditer("[BI]I*", y)} for y in (tags, row["opinion"])
        )
        counts.append([len(found & wanted), len(found), len(wanted)])
    return sentences.f1_by_sentence(rows, np.array(counts))


def trained(model: Walker, training: list, validation: list, epochs: tuple) -> list[Walker]:
    """After imitation, and after search."""
    return [
        best_epoch(model, learn(model, training, teacher, count), partial(f1, rows=validation))
        for teacher, count in zip((imitated, searched), epochs, strict=True)
    ]


def main(quick: bool, data: Path | None = None) -> dict:
    torch.manual_seed(0)
    np.random.seed(0)
    training, validation, test = sentences.splits(data, generated)
    network = partial(Walker, add_moves(training + validation + test))
    epochs, steps = ((3, 1), 30) if quick else ((11, 4), 300)
    imitator, model = trained(network(), training, validation, epochs)
    if not quick:
        print("Paper: an F1 of 0.8532 without search in testing, against TC-BiLSTM's 0.7310")
        others = {"imitation alone": imitator}
        for name, tagger in {"TC-BiLSTM": Tagger(False), "a marked target": Tagger(True)}.items():
            learning = learn_tags(tagger, training, sum(epochs))
            others[name] = best_epoch(tagger, learning, partial(f1, rows=validation))
        for name, other in others.items():
            print(f"Here, against {name}:", paired(f1(model, test), f1(other, test)))

    def visited(walker: Walker) -> list[tuple]:
        batches = sentences.batches(training, 32)
        return [walker_inputs(batch, greedy_paths(walker, batch)) for batch in batches]

    result = sec.shrink(
        model,
        visited,
        methods="prune",
        params=SHARE,
        steps=steps,
        target=sec.Target(runtime="torch"),
    )
    print(result.report)

    models = {"original": model, "secateurs": result.model}
    if not quick:
        models |= magnitude_rows(model, visited(model)[0], visited, steps)
        models["from scratch"] = trained(widest(network, model), training, validation, epochs)[1]
    return compare(models, partial(f1, rows=test), "F1")


if __name__ == "__main__":
    run(main, __doc__, data="the sentences")
