"""The method "tokens"."""

from secateurs._graph.analysis import Analysis
from secateurs._methods.protocol import Method


class Tokens(Method):
    name, subject, adapts = "tokens", "merging tokens", True

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        return "this version does not have the method yet."
