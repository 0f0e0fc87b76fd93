"""Reading and editing the fields of ONNX's protocol buffers."""

import copy
from typing import Any

from onnx import NodeProto, helper


def replace_all(field: Any, items: list[Any]) -> None:
    items = [copy.deepcopy(each) for each in items]
    del field[:]
    field.extend(items)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
