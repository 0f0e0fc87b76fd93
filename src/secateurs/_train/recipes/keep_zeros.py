"""Holding a masked model's zeros at zero."""

from secateurs._train.lesson import Lesson, Recipe


class KeepZeros(Recipe):
    def __init__(self, lesson: Lesson) -> None:
        super().__init__(lesson)
        self._zeros = [(each, each == 0) for each in lesson.student.parameters() if each.ndim > 1]

    def after_update(self, done: float) -> None:
        for weight, zeros in self._zeros:
            weight.masked_fill_(zeros, 0)
