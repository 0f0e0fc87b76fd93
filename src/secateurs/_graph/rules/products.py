"""Axes that are the product of others, as when a width is split into heads and a head size.

Only one factor of a product may shrink. Which one is decided after the whole pass is known,
because later operators pin some factors (the head size) and favour others (the heads).
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from secateurs._graph.rules.labels import FREE, Labels, Links, Pin


@dataclass(frozen=True, eq=False)
class Product:
    """An axis that runs over all combinations of its factors' indices, the last fastest."""

    whole: Labels
    factors: tuple[Labels, ...]
    unchosen: Pin

    def spread(self, position: int) -> Labels:
        """Return the factor's label at every index of the whole axis."""
        shape = [len(factor) for factor in self.factors]
        column = [length if axis == position else 1 for axis, length in enumerate(shape)]
        return np.broadcast_to(self.factors[position].reshape(column), shape).ravel()


def resolve(links: Links, products: list[Product]) -> dict[Product, Labels]:
    """Join every product to the one factor that shrinks, and return those factors."""
    chosen: dict[Product, Labels] = {}
    waiting = products
    for decide_from in (1, -1):
        while len(undecided := _settle(links, waiting, chosen, None)) < len(waiting):
            waiting = undecided
        waiting = _settle(links, waiting, chosen, decide_from)
    return chosen


def _settle(
    links: Links, products: list[Product], chosen: dict[Product, Labels], decide_from: int | None
) -> list[Product]:
    """Resolve the products that have no choice left, or a factor with this much preference."""
    undecided = []
    for product in products:
        pins = [int(links.pin_numbers(each).max()) for each in (product.whole, *product.factors)]
        free = [position for position, pin in enumerate(pins[1:]) if pin == FREE]
        if pins[0] != FREE or not free:
            # Of the factors' pins, the latest is the one that took away the last choice.
            reason = pins[0] if pins[0] != FREE else max(pins[1:])
            for labels in (product.whole, *product.factors):
                links.pin(labels, reason)
            continue
        if len(free) > 1:
            if decide_from is None:
                undecided.append(product)
                continue
            merits = {position: _merit(links, product, position) for position in free}
            free.sort(key=merits.__getitem__, reverse=True)
            if merits[free[0]][1] < decide_from:
                undecided.append(product)
                continue
        for position in free[1:]:
            links.pin(product.factors[position], product.unchosen)
        chosen[product] = product.factors[free[0]]
        links.prefer(chosen[product])
        links.join(product.whole, product.spread(free[0]))
    return undecided


def _merit(links: Links, product: Product, position: int) -> tuple[bool, int, int]:
    """Rank a factor by whether it has several units, then by preference, then by how many."""
    ends = links.roots(np.concatenate([product.whole, product.spread(position)]))
    roots, numbers = np.unique(ends, return_inverse=True)
    edges = numbers.reshape(2, -1)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (len(roots), len(roots)))
    _, components = connected_components(graph, directed=False)
    units = len(np.setdiff1d(components, components[links.pin_numbers(roots) != FREE]))
    return units > 1, links.preference(product.factors[position]), units
