"""The method "vocabulary"."""

from secateurs._graph.analysis import Analysis
from secateurs._methods.protocol import Method


class Vocabulary(Method):
    name, subject, adapts = "vocabulary", "cutting the vocabulary", True
    is_automatic = False

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        return "this version does not have the method yet."
