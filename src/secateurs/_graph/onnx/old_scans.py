"""The Scan of opset 8, whose batch axis ONNX's own converter forgets."""

from onnx import ModelProto, NodeProto, helper, version_converter

from secateurs._graph.onnx.foreign import DOMAIN
from secateurs._graph.onnx.protos import all_nodes, replace_all


def without_old_scans(model: ModelProto) -> ModelProto:
    """Give such a model, which is used up, opset 9. From there it converts rightly."""
    is_old = any(x.version == 8 and x.domain in ("", "ai.onnx") for x in model.opset_import)
    if not (is_old and _scans(model)):
        return model
    for scan in _scans(model):  # The converter leaves other domains alone.
        scan.domain = DOMAIN
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    model = version_converter.convert_version(model, 9)
    replace_all(model.opset_import, [x for x in model.opset_import if x.domain != DOMAIN])
    for scan in reversed(_scans(model)):  # Inner ones come first, since bodies are copied.
        _repeat_for_each_example(scan)
    return model


def _scans(model: ModelProto) -> list[NodeProto]:
    return [node for node in all_nodes(model.graph) if node.op_type == "Scan"]


def _repeat_for_each_example(scan: NodeProto) -> None:
    if scan.input.pop(0):
        raise ValueError("later opsets have no Scan with sequence_lens")
    for each in scan.attribute:
        each.name = "scan_input_directions" if each.name == "directions" else each.name
    names = [f"{scan.output[0]}_example_{n}" for n in range(len(scan.input) + len(scan.output))]
    count, values = len(scan.input), [*map(helper.make_empty_tensor_value_info, names)]
    inner = helper.make_node("Scan", names[:count], names[count:])
    inner.attribute.extend(scan.attribute)
    body = helper.make_graph([inner], "example", values[:count], values[count:])
    outer = helper.make_node(
        "Scan", scan.input, scan.output, scan.name, num_scan_inputs=count, body=body
    )
    scan.CopyFrom(outer)
