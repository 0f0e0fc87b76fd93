"""Working on fewer pixels: one decision, whose options are sizes and places for a resize."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from secateurs._audit.costs.timed import count_macs
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.resize import Resize, Size
from secateurs._graph.trace.nodes import Trace
from secateurs._methods.measured import (
    MeasuredReduction,
    ReductionMethod,
    decision_between,
    reduced,
)
from secateurs._methods.protocol import Decision
from secateurs._methods.resolution.other_sizes import suits_other_sizes
from secateurs._methods.resolution.places import (
    Image,
    Place,
    find_image,
    front_places,
    later_places,
)
from secateurs._methods.resolution.trials import UnsuitableSizeError, smaller_sizes, working_resize

_CLEARLY_BETTER = 0.85  # the share of the front's loss that a later place must get below
_HOPELESS = 0.5  # a loss after which no smaller size is measured
_OTHER_SIZES = (
    "The resolution was not lowered, because the model would then not give the original's shapes "
    "at every size in the data and the target."
)
# By recording: the number of the front place that works, or why none does.
_fronts: WeakKeyDictionary[Trace, int | str] = WeakKeyDictionary()


class Resolution(ReductionMethod):
    name, subject = "resolution", "lowering the resolution"

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        if analysis.trace not in _fronts:
            _fronts[analysis.trace] = _working_front(analysis)
        return found if isinstance(found := _fronts[analysis.trace], str) else None

    def decisions(self, analysis: Analysis) -> list[Decision]:
        image, number = find_image(analysis), _fronts[analysis.trace]
        assert image is not None and isinstance(number, int)
        front = front_places(analysis.trace, image)[number]
        measured = self._at_all_sizes(analysis, image, front)
        if measured and all(x.loss == np.inf for x in measured):
            self.notes.append(_OTHER_SIZES)
        choices = [*measured, *self._between(analysis, image, front, measured)]
        for place in later_places(analysis.trace, image) if measured else ():
            sizes = smaller_sizes(place.size, 1)
            middle = self._measured(analysis, image, place, sizes[len(sizes) // 3 :])
            if (first := next(middle, None)) and _beats(first, measured):
                choices += self._at_all_sizes(analysis, image, place)
        nodes = [
            x for x in analysis.trace.nodes if not analysis.trace.varying.isdisjoint(x.outputs)
        ]
        return decision_between("resolution", choices, nodes)

    def _at_all_sizes(
        self, analysis: Analysis, image: Image, place: Place
    ) -> list[MeasuredReduction]:
        choices, patch = [], image.patch if place.size == image.size else 1
        for choice in self._measured(analysis, image, place, smaller_sizes(place.size, patch)):
            choices.append(choice)
            if choice.loss > _HOPELESS * self.baseline.calibration.count and len(choices) > 2:
                break
        return choices

    def _measured(
        self, analysis: Analysis, image: Image, place: Place, sizes: list[Size]
    ) -> Iterator[MeasuredReduction]:
        for size in sizes:
            with suppress(UnsuitableSizeError):
                resize = self._resize(analysis, image, place, size)
                yield self._choice(analysis, resize, image, self.measured_loss(analysis, resize))

    def _between(
        self, analysis: Analysis, image: Image, place: Place, measured: list[MeasuredReduction]
    ) -> Iterator[MeasuredReduction]:
        """Whole patches make coarse steps. Halve them, by lowering one side before the other."""
        for larger, smaller in (
            pairwise(measured) if len(place.size) == 2 and image.patch > 1 else ()
        ):
            assert isinstance(larger.reduction, Resize) and isinstance(smaller.reduction, Resize)
            size = smaller.reduction.after[0], larger.reduction.after[1]
            with suppress(UnsuitableSizeError):
                resize = self._resize(analysis, image, place, size)
                yield self._choice(analysis, resize, image, (larger.loss + smaller.loss) / 2)

    def _resize(self, analysis: Analysis, image: Image, place: Place, size: Size) -> Resize:
        """Return a resize whose outputs have the original's shapes at every size that it takes."""
        if (resize := working_resize(analysis, image, place, size)).takes_one_size:
            return resize
        if (key := (place, *resize.outputs)) not in self._suits_other_sizes:
            call = self.one_example(analysis.call)
            self._suits_other_sizes[key] = suits_other_sizes(analysis, call, resize, image.patch)
        return replace(resize, one_size=not self._suits_other_sizes[key])

    @cached_property
    def _suits_other_sizes(self) -> dict[object, bool]:
        return {}

    def _choice(
        self, analysis: Analysis, resize: Resize, image: Image, loss: float
    ) -> MeasuredReduction:
        macs = count_macs(reduced(analysis, resize), analysis.call)
        words = _in_words(resize, image) + " It takes no other size." * resize.takes_one_size
        return MeasuredReduction(resize, macs / self.original_macs, loss, words)


def _working_front(analysis: Analysis) -> int | str:
    if (image := find_image(analysis)) is None:
        return "no convolution or patch embedding reads an image, a signal or a volume."
    reason = "no module is given its whole input."
    sizes = smaller_sizes(image.size, image.patch)
    # The roundest sizes are the likeliest to suit all the model's strides.
    likeliest = sorted(sizes, key=lambda size: -(max(size) & -max(size)))[:2]
    changes: dict[int, int] = {}  # that each place needs. Without any, other sizes work too.
    for number, place in enumerate(front_places(analysis.trace, image)):
        for size in likeliest:
            try:
                resize = working_resize(analysis, image, place, size)
            except UnsuitableSizeError as error:
                reason = str(error)
            else:
                changes[number] = len(resize.tables) + len(resize.integers)
                break
        if changes.get(number) == 0:
            break
    return min(changes, key=changes.__getitem__) if changes else reason


def _beats(choice: MeasuredReduction, others: list[MeasuredReduction]) -> bool:
    shares, losses = zip(*sorted((x.share, x.loss) for x in others), (1, 0), strict=True)
    return choice.loss < _CLEARLY_BETTER * float(np.interp(choice.share, shares, losses))


def _in_words(resize: Resize, image: Image) -> str:
    sizes = resize.after, resize.before
    is_square = all(len(set(size)) == 1 for size in sizes)
    new, old = (" x ".join(map(str, size[:1] if is_square else size)) for size in sizes)
    if resize.before != image.size:
        return f"From '{resize.module}' on, it works on {new} of {old} positions."
    unit = "samples" if len(resize.before) == 1 else "pixels" + " a side" * is_square
    return f"It works on {new} of {old} {unit}."
