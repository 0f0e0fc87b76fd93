"""Bringing a file from any tool into the form that the quantizer reads, as torch exports it."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveInitializersFromInputsPass
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxscript.version_converter import convert_version

from secateurs._data.isolation import quiet
from secateurs._data.scratch import Scratch
from secateurs._graph.onnx.interface import outline_of
from secateurs._graph.onnx.old_scans import without_old_scans
from secateurs._graph.onnx.protos import edited, to_ir
from secateurs._runtimes.onnxruntime.export import Export
from secateurs._runtimes.onnxruntime.given import GivenFile
from secateurs._runtimes.onnxruntime.quantize.editing import (
    MICROSOFT,
    GraphWriter,
    add_constant,
    array_of,
    replace_value,
    stored_shape,
    tidy,
)

Shapes = dict[str, list[int | str]]

_LEAST_OPSET, _ITS_IR_VERSION = 13, 7  # in which DequantizeLinear has a scale for each channel
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def prepared(exported: Export) -> tuple[ir.Model, Shapes, onnx.ModelProto]:
    """Return the folded model with float32 weights, its tensors' shapes and its outline."""
    file, is_foreign = exported.file, isinstance(exported, GivenFile) or exported.is_float16
    declared = onnx.load(file, load_external_data=is_foreign)
    outline, shapes = outline_of(declared), _shapes_in(declared)
    if is_foreign:
        file = (_scratch := Scratch()).path / file.name
        with quiet():
            declared = edited(without_old_scans(declared), _make_plain)
            onnx.save(declared, file, save_as_external_data=True, location=f"{file.name}.data")
            shapes = max(map(_shapes_in, (_with_inferred_shapes(file), declared)), key=_count_named)
    del declared
    model = _folded(file)
    _lift_weights(model.graph)
    _split_gemms(model.graph)
    _pool_means(model.graph, shapes)
    _name_nodes(tidy(model).graph, keeps_names=is_foreign)
    return model, shapes, outline


def _folded(file: Path) -> ir.Model:
    """Let the runtime fold constants, and norms into convolutions."""
    scratch, options = Scratch(), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch.path / file.name)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )
    written = onnx.load(options.optimized_model_filepath, load_external_data=False)
    del written.graph.value_info[:]
    model = to_ir(written)
    for graph in model.graphs():
        ir.external_data.set_base_dir(graph, scratch.path)
    used = {"", MICROSOFT, *(node.domain for node in model.graph.all_nodes())}
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]
    return ir.external_data.load_to_model(model)


def _lift_weights(graph: ir.Graph) -> None:
    """Move the subgraphs' weights to the main graph."""
    for number, inner in enumerate(graph.subgraphs()):
        for name, value in [*inner.initializers.items()]:
            is_declared = value.is_graph_input() or value.is_graph_output()
            if len(stored_shape(value)) > 1 and not is_declared:
                inner.initializers.pop(name).name = f"{name}_of_graph{number}"
                graph.register_initializer(value)


def _split_gemms(graph: ir.Graph) -> None:
    """Rewrite each Gemm as MatMul and Add, since the 4-bit and dynamic kernels take no Gemm."""
    write = GraphWriter(graph, "gemm_product")
    for node in [each for each in graph.all_nodes() if each.op_type == "Gemm"]:
        given, (x, weight, *bias) = node.attributes, filter(None, node.inputs)
        factors = {given.get_float(name, 1.0) for name in ("alpha", "beta")}
        if factors != {1} or given.get_int("transA") or not weight.is_initializer():
            continue
        if given.get_int("transB"):
            name = f"{weight.name}_T"
            known = graph.initializers.get(name)
            weight = known or add_constant(graph, name, array_of(weight).T.copy())
        y = write("MatMul", x, weight, graph=node.graph)
        replace_value(node.outputs[0], write("Add", y, *bias, graph=node.graph) if bias else y)


def _pool_means(graph: ir.Graph, shapes: Shapes) -> None:
    """Rewrite the spatial means of images as GlobalAveragePool, which runs in 8 bits."""
    for node in graph:
        if node.op_type == "ReduceMean" and len(shapes.get(node.inputs[0].name, ())) == 4:
            last, axes = node.inputs[-1], node.attributes.get_ints("axes", ())
            axes = array_of(last).flat if last and last.is_initializer() else axes
            if sorted(x % 4 for x in axes) == [2, 3] and node.attributes.get_int("keepdims", 1):
                node.op_type = "GlobalAveragePool"
                node.attributes.clear()
                node.resize_inputs(1)


def _name_nodes(graph: ir.Graph, keeps_names: bool) -> None:
    """Give each node a name of its own: with `keeps_names`, the one that it had if that can be."""
    counts = Counter(node.name for node in graph.all_nodes())
    for number, node in enumerate(graph.all_nodes()):
        if not (keeps_names and node.name and counts[node.name] == 1):
            node.name = f"{node.op_type}{'_renamed' * keeps_names}{number}"


def _shapes_in(model: onnx.ModelProto) -> Shapes:
    """Return the float tensors' shapes where all lengths are known. A dynamic one is a name."""
    shapes = {
        each.name: [dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in model.graph.value_info
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    return {name: shape for name, shape in shapes.items() if all(shape)}


def _count_named(shapes: Shapes) -> int:
    """ONNX's inference gives each dynamic length that it cannot trace a name of its own."""
    return sum("unk__" not in str(each) for each in shapes.values())


def _make_plain(model: ir.Model) -> None:
    RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _ITS_IR_VERSION)
    if model.opset_imports.get("", _LEAST_OPSET) < _LEAST_OPSET:
        convert_version(model, _LEAST_OPSET, fallback=True)
    _compute_in_float32(model)


def _with_inferred_shapes(file: Path) -> onnx.ModelProto:
    """Find out which dynamic lengths are equal, as the fusion of attention needs."""
    inference = SymbolicShapeInference(
        2**31 - 1, auto_merge=True, guess_output_rank=False, verbose=0
    )
    # Its `infer_shapes` would keep nothing of a partial result, and write a file where we run.
    inference._preprocess(onnx.load(file, load_external_data=False))
    with suppress(Exception):  # It stops at an operator that it does not know.
        while inference.run_:
            inference._infer_impl()
    return inference.out_mp_


def _compute_in_float32(model: ir.Model) -> None:
    """Widen all that is in float16. The inputs and outputs keep their type, by casts."""
    graph = model.graph
    inputs, outputs = (
        [(place, x) for place, x in enumerate(side) if x.dtype == _HALF]
        for side in (graph.inputs, graph.outputs)
    )
    for each in model.graphs():
        made = (value for node in each for value in node.outputs)
        for value in (*each.inputs, *each.initializers.values(), *made):
            if value.dtype == _HALF:
                value.type = ir.TensorType(_FLOAT)
                value.const_value = value.const_value and _widened(value.const_value)
        for node in each:
            for name, attribute in [*node.attributes.items()]:
                if name in ("to", "dtype") and attribute.value == _HALF:
                    node.attributes[name] = ir.AttrInt64(name, _FLOAT.value)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
    for _, value in inputs:
        wide = ir.val(f"{value.name}_float32", _FLOAT, value.shape)
        ir.convenience.replace_all_uses_with(value, wide)
        value.type = ir.TensorType(_HALF)
        graph.insert_before(
            graph[0], ir.node("Cast", [value], {"to": _FLOAT.value}, outputs=[wide])
        )
    for place, value in outputs:
        graph.outputs[place] = narrow = ir.val(value.name, _HALF, value.shape)
        value.name = f"{value.name}_float32"
        graph.append(ir.node("Cast", [value], {"to": _HALF.value}, outputs=[narrow]))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
