"""Changes to how much data a model works on, such as fewer pixels, which follow any other cut."""

import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, Self

from torch import nn

from secateurs._errors import SecateursError

Kept = dict[str, dict[int, list[int]]]  # by tensor and axis, the indices that stay

_KINDS = {
    "resolution": "secateurs._graph.surgery.resize:Resize",
    "tokens": "secateurs._graph.surgery.token_reduction:TokenReduction",
    "vocabulary": "secateurs._graph.surgery.token_tables:KeptVocabulary",
}


class UnsupportedInputError(SecateursError):
    """The original may take this call, but the reduced model cannot answer it rightly."""


class InputReduction(Protocol):
    """A frozen dataclass that describes the change completely, so that a plan can hold it."""

    method: ClassVar[str]  # as in `methods=`

    @property
    def fits_config(self) -> bool:
        """Whether a Hugging Face config still describes the model afterwards."""

    def apply(self, model: nn.Module) -> Kept:
        """Change the model in place. Return what each sliced entry of its state dict has kept.

        The model may share its parameters' memory with the original, so replace their `data`.
        """

    def to_json(self) -> dict[str, Any]: ...

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Raise `ValueError`, `TypeError` or `LookupError` if the content is damaged."""


def reduction_from_json(content: Mapping[str, Any]) -> InputReduction:
    return pkgutil.resolve_name(_KINDS[content["method"]]).from_json(content)


def reduction_to_json(reduction: InputReduction) -> dict[str, Any]:
    return {"method": reduction.method, **reduction.to_json()}


def submodule(model: nn.Module, path: str) -> nn.Module:
    """Return the module at a path. Unlike `get_submodule`, this follows no other attribute."""
    return dict(model.named_modules(remove_duplicate=False))[path]


def whole_number(number: Any, least: int = 0) -> int:
    if type(number) is not int or not least <= number < 2**31:
        raise ValueError(f"expected a whole number of at least {least}")
    return number


def whole_numbers(numbers: Any, least: int = 0) -> tuple[int, ...]:
    return tuple(whole_number(each, least) for each in numbers)
