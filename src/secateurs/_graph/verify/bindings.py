"""Finding the integers that must follow a cut, such as `num_heads`, by trying them.

A recording holds only values, and `num_heads` often equals `head_dim`. So candidates are proposed
by value, and one is accepted when it removes a mismatch. All modules are tried in the same pass,
which keeps the number of passes independent of the model's depth.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import nn

from secateurs._graph.rules.flow import Flow
from secateurs._graph.rules.labels import Labels
from secateurs._graph.surgery.integers import Integer, Integers
from secateurs._graph.trace.nodes import Node
from secateurs._graph.verify.check import CheckResult, Mismatch

_MOST_GUESSES = 16


@dataclass(frozen=True, eq=False)
class Binding:
    """An integer that shrinks in proportion to some channels."""

    integer: Integer
    labels: Labels

    def value(self, kept: np.ndarray) -> int:
        return self.integer.value * int(kept[self.labels].sum()) // len(self.labels)


Guess = tuple[Binding, ...]


def edits(bindings: Iterable[Binding], kept: np.ndarray) -> dict[str, int]:
    """Return the new value of each integer that the cut changes, by address."""
    return {b.integer.address: b.value(kept) for b in bindings if b.value(kept) != b.integer.value}


def norm_bindings(model: nn.Module, flow: Flow) -> tuple[Binding, ...]:
    """Bind the channel counts of torch's norms that have no tensors to read them from.

    The search would not find these, since the norms run just as well with a stale count.
    """
    bindings = {}
    for node in flow.trace.nodes:
        if node.name in ("batch_norm", "instance_norm", "group_norm") and len(node.inputs) == 1:
            norm, labels = model.get_submodule(node.scope.path), flow.axes[node.inputs[0]][1]
            name = "num_channels" if isinstance(norm, nn.GroupNorm) else "num_features"
            is_torch_norm = isinstance(norm, nn.GroupNorm | nn.modules.batchnorm._NormBase)
            if is_torch_norm and labels is not None and getattr(norm, name) == len(labels):
                address = f"{node.scope.path}.{name}".lstrip(".")
                bindings[address] = Binding(Integer(address, len(labels), name, None), labels)
    return tuple(bindings.values())


def find_bindings(
    model: nn.Module,
    flow: Flow,
    kept: np.ndarray,
    known: tuple[Binding, ...],
    run_check: Callable[[tuple[Binding, ...]], CheckResult],
) -> tuple[tuple[Binding, ...], list[Mismatch]]:
    """Return the bindings that fix mismatches, and each module's first mismatch that remains."""
    integers = Integers(model)
    guesses: dict[Node, list[Guess]] = {}
    proven: set[str] = set()
    refuted: set[frozenset[tuple[str, int]]] = set()

    def is_shared(guess: Guess) -> bool:
        return any(map(integers.is_shared, _addresses(guess)))

    baseline = run_check(known)
    while True:
        mismatches = _first_of_each_module(baseline.mismatches)
        taken = {binding.integer.address for binding in known}
        for mismatch in mismatches:
            if mismatch.node not in guesses:
                proposed = _guesses(mismatch, model, flow, kept, integers)
                fresh = (guess for guess in proposed if taken.isdisjoint(_addresses(guess)))
                guesses[mismatch.node] = list(itertools.islice(fresh, _MOST_GUESSES))
        for queue in (guesses[mismatch.node] for mismatch in mismatches):
            queue[:] = [
                g for g in queue if taken.isdisjoint(_addresses(g)) and _guess_key(g) not in refuted
            ]
            queue.sort(key=lambda g: (is_shared(g), not all(b.integer.name in proven for b in g)))
        firsts = {
            mismatch: guesses[mismatch.node][0] for mismatch in mismatches if guesses[mismatch.node]
        }
        if not (trials := _compatible(firsts, is_shared)):
            return known, mismatches

        result = run_check((*known, *itertools.chain(*trials.values())))
        accepted = []
        for number, (mismatch, guess) in enumerate(trials.items()):
            if _is_fixed(mismatch, guess, baseline, result):
                accepted.append(guess)
            elif number and result.reached < mismatch.node.scope.start:
                continue  # another module's guess ended the run before this one was tried
            elif is_shared(guess):
                refuted.add(_guess_key(guess))
            guesses[mismatch.node].pop(0)
        known = (*known, *itertools.chain(*accepted))
        proven.update(binding.integer.name for guess in accepted for binding in guess)
        if accepted:
            baseline = result if len(accepted) == len(trials) else run_check(known)


def _compatible(
    guesses: dict[Mismatch, Guess], is_shared: Callable[[Guess], bool]
) -> dict[Mismatch, Guess]:
    """Choose the guesses for one pass. An integer that modules share must be tried alone."""
    trials: dict[Mismatch, Guess] = {}
    busy: set[str] = set()
    for mismatch, guess in guesses.items():
        if not is_shared(guess) and busy.isdisjoint(_addresses(guess)):
            trials[mismatch] = guess
            busy.update(_addresses(guess))
    return trials or dict(itertools.islice(guesses.items(), 1))


def _guess_key(guess: Guess) -> frozenset[tuple[str, int]]:
    return frozenset((binding.integer.address, len(binding.labels)) for binding in guess)


def _addresses(guess: Guess) -> list[str]:
    return [binding.integer.address for binding in guess]


def _first_of_each_module(mismatches: list[Mismatch]) -> list[Mismatch]:
    first: dict[str, Mismatch] = {}
    for mismatch in mismatches:
        first.setdefault(mismatch.node.scope.path, mismatch)
    return list(first.values())


def _is_fixed(mismatch: Mismatch, guess: Guess, before: CheckResult, after: CheckResult) -> bool:
    """Whether the mismatch is gone, with no new one before it where the integers are read."""
    node, old = mismatch.node, {each.node for each in before.mismatches}
    owners = [
        scope
        for scope in node.scope.outwards()
        if any(address.rpartition(".")[0] == scope.path for address in _addresses(guess))
    ]
    start = min(scope.start for scope in (node.scope, *owners))
    return after.reached > node.index and not any(
        each.node is node or (start <= each.node.index < node.index and each.node not in old)
        for each in after.mismatches
    )


def _guesses(
    mismatch: Mismatch, model: nn.Module, flow: Flow, kept: np.ndarray, integers: Integers
) -> Iterator[Guess]:
    """Yield bindings to try, first integers that the running code names, with the old size."""
    node = mismatch.node
    paths = list(dict.fromkeys(scope.path for scope in node.scope.outwards()))
    children = [
        f"{path}.{name}".lstrip(".")
        for path in paths
        for name in model.get_submodule(path)._modules.keys() & mismatch.names
        if model.get_submodule(path)._modules[name] is not None
    ]
    nearby = list(
        dict.fromkeys(each for path in paths + sorted(children) for each in integers.of(path))
    )
    named = [each for each in nearby if each.name in mismatch.names]
    unnamed = [each for each in integers.of(node.scope.path) if each.name not in mismatch.names]
    counts = {
        (len(labels), int(kept[labels].sum())): labels for labels in reversed(flow.labels_at(node))
    }
    cut = [labels for (before, after), labels in reversed(counts.items()) if after < before]

    def exact(candidates: list[Integer]) -> list[Binding]:
        return [
            Binding(each, labels)
            for each in candidates
            for labels in cut
            if len(labels) == each.value
        ]

    in_proportion = {
        (each, each.value * kept[labels].sum() // len(labels)): Binding(each, labels)
        for each in named
        for labels in cut
        if each.value > 1
        and (each.value % len(labels) == 0) != (len(labels) % each.value == 0)
        and each.value * kept[labels].sum() % len(labels) == 0
    }
    pieces = flow.facts[node].sizes
    for sequence, members in itertools.groupby(named + unnamed, lambda each: each.sequence):
        listed = list(members)
        if sequence and [each.value for each in listed] == [len(piece) for piece in pieces]:
            yield tuple(map(Binding, listed, pieces))
    singles = [*exact(named), *in_proportion.values()]
    yield from ((binding,) for binding in (*singles, *exact(unnamed)))
    for count in (2, 3, 4):
        for guess in itertools.combinations(singles[:8], count):
            if len(set(_addresses(guess))) == count:
                yield guess
