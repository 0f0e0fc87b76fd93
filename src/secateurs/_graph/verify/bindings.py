"""Finding the integers that must follow a cut, such as `num_heads`, by trying them.

A recording holds only values, and `num_heads` often equals `head_dim`. So candidates are proposed
by value, and one is accepted when the check's fault goes away. All modules try at the same time,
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
from secateurs._graph.verify.check import Fault, Verdict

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
    try_out: Callable[[tuple[Binding, ...]], Verdict],
) -> tuple[tuple[Binding, ...], list[Fault]]:
    """The bindings that mend faults, and each module's first fault that none mends."""
    integers = Integers(model)
    guesses: dict[Node, list[Guess]] = {}
    proven: set[str] = set()
    refuted: set[frozenset[tuple[str, int]]] = set()

    def is_shared(guess: Guess) -> bool:
        return any(map(integers.is_shared, _addresses(guess)))

    baseline = try_out(known)
    while True:
        faults = _first_of_each_module(baseline.faults)
        taken = {binding.integer.address for binding in known}
        for fault in faults:
            if fault.node not in guesses:
                proposed = _guesses(fault, model, flow, kept, integers)
                fresh = (guess for guess in proposed if taken.isdisjoint(_addresses(guess)))
                guesses[fault.node] = list(itertools.islice(fresh, _MOST_GUESSES))
        for queue in (guesses[fault.node] for fault in faults):
            queue[:] = [
                g for g in queue if taken.isdisjoint(_addresses(g)) and _gist(g) not in refuted
            ]
            queue.sort(key=lambda g: (is_shared(g), not all(b.integer.name in proven for b in g)))
        firsts = {fault: guesses[fault.node][0] for fault in faults if guesses[fault.node]}
        if not (trials := _compatible(firsts, is_shared)):
            return known, faults

        verdict = try_out((*known, *itertools.chain(*trials.values())))
        accepted = []
        for number, (fault, guess) in enumerate(trials.items()):
            if _mended(fault, guess, baseline, verdict):
                accepted.append(guess)
            elif number and verdict.reached < fault.node.scope.start:
                continue  # another module's guess ended the run before this one was tried
            elif is_shared(guess):
                refuted.add(_gist(guess))
            guesses[fault.node].pop(0)
        known = (*known, *itertools.chain(*accepted))
        proven.update(binding.integer.name for guess in accepted for binding in guess)
        if accepted:
            baseline = verdict if len(accepted) == len(trials) else try_out(known)


def _compatible(
    guesses: dict[Fault, Guess], is_shared: Callable[[Guess], bool]
) -> dict[Fault, Guess]:
    """Those to try in one pass. An integer that modules share would spoil the others' tries."""
    trials: dict[Fault, Guess] = {}
    busy: set[str] = set()
    for fault, guess in guesses.items():
        if not is_shared(guess) and busy.isdisjoint(_addresses(guess)):
            trials[fault] = guess
            busy.update(_addresses(guess))
    return trials or dict(itertools.islice(guesses.items(), 1))


def _gist(guess: Guess) -> frozenset[tuple[str, int]]:
    return frozenset((binding.integer.address, len(binding.labels)) for binding in guess)


def _addresses(guess: Guess) -> list[str]:
    return [binding.integer.address for binding in guess]


def _first_of_each_module(faults: list[Fault]) -> list[Fault]:
    first: dict[str, Fault] = {}
    for fault in faults:
        first.setdefault(fault.node.scope.path, fault)
    return list(first.values())


def _mended(fault: Fault, guess: Guess, before: Verdict, after: Verdict) -> bool:
    """The fault is gone, and nothing new went wrong before it where the integers are read."""
    node, old = fault.node, {each.node for each in before.faults}
    owners = [
        scope
        for scope in node.scope.outwards()
        if any(address.rpartition(".")[0] == scope.path for address in _addresses(guess))
    ]
    start = min(scope.start for scope in (node.scope, *owners))
    return after.reached > node.index and not any(
        each.node is node or (start <= each.node.index < node.index and each.node not in old)
        for each in after.faults
    )


def _guesses(
    fault: Fault, model: nn.Module, flow: Flow, kept: np.ndarray, integers: Integers
) -> Iterator[Guess]:
    """The likeliest first: integers that the running code names, with exactly the old size."""
    node = fault.node
    paths = list(dict.fromkeys(scope.path for scope in node.scope.outwards()))
    children = [
        f"{path}.{name}".lstrip(".")
        for path in paths
        for name in model.get_submodule(path)._modules.keys() & fault.names
        if model.get_submodule(path)._modules[name] is not None
    ]
    nearby = list(
        dict.fromkeys(each for path in paths + sorted(children) for each in integers.of(path))
    )
    named = [each for each in nearby if each.name in fault.names]
    unnamed = [each for each in integers.of(node.scope.path) if each.name not in fault.names]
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
