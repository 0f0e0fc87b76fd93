"""The method "resolution"."""

from secateurs._graph.analysis import Analysis
from secateurs._methods.protocol import Method


class Resolution(Method):
    name, subject, adapts = "resolution", "lowering the resolution", True

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        return "this version does not have the method yet."
