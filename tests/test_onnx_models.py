"""An ONNX file as the model."""

import json

import language_models as lm
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnx import helper, numpy_helper
from torch import nn
from typer.testing import CliRunner

import secateurs as sec
from secateurs._cli import app
from secateurs._graph.onnx.graph import as_module

pytestmark = [pytest.mark.usefixtures("quick_timing"), pytest.mark.filterwarnings("ignore")]


def run(file, **feed):
    return onnxruntime.InferenceSession(file).run(None, {k: np.asarray(x) for k, x in feed.items()})


def interface(file):
    model = onnx.load(file, load_external_data=False)
    ends = [*model.graph.input, *model.graph.output]
    return {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in ends
    }


def saved(file, nodes, shape, weights=None, opset=17, **options):
    """Write a graph from the input "x" to the output "y"."""
    ends = helper.make_tensor_value_info("x", 1, shape), helper.make_tensor_value_info("y", 1, None)
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", ends[:1], ends[1:], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    onnx.save(model, file, **options)
    return file


def node(kind, inputs, output="y", **attributes):
    return helper.make_node(
        kind, inputs.split(","), output.split(","), f"/{kind}/{output}", **attributes
    )


def weights_of(**shapes):
    return {name: torch.randn(shape) / np.prod(shape[1:]) ** 0.5 for name, shape in shapes.items()}


FORMS = [
    (node("Conv", "x,w", auto_pad="SAME_UPPER", strides=[2, 2]), {"w": torch.randn(3, 4, 3, 3)}),
    (node("Conv", "x,w", pads=[0, 1, 2, 0], group=2), {"w": torch.randn(6, 2, 2, 3)}),
    (node("ConvTranspose", "x,w", strides=[2, 2], pads=[1] * 4), {"w": torch.randn(4, 3, 3, 3)}),
    (node("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER"), {}),
    (node("AveragePool", "x", kernel_shape=[3, 3], pads=[1] * 4), {}),
    (node("AveragePool", "x", kernel_shape=[2, 2], pads=[0, 0, 1, 1]), {}),
    (node("Resize", "x,,s", mode="linear"), {"s": np.float32([1, 1, 2, 1.5])}),
    (node("Resize", "x,,s"), {"s": np.float32([1, 1, 1.5, 1.5])}),
    (node("Slice", "x,a,b,c,d"), {"a": [-1], "b": [-9], "c": [2], "d": [-2]}),
    (node("Pad", "x,p,v"), {"p": [0, 0, 1, 2, 0, 1, 0, 3], "v": np.float32(2)}),
    (node("Gather", "x,i", axis=2), {"i": [[0, -1], [2, 2]]}),
    (node("Reshape", "x,s"), {"s": [0, -1, 0]}),
    (node("Expand", "x,s"), {"s": [3, 1, 1, 1, 1]}),
    (node("Clip", "x,,h"), {"h": np.float32(0.3)}),
    (node("HardSigmoid", "x"), {}),
    (node("Sub", "c,x"), {"c": np.float32(1)}),
    (node("ReduceL2", "x", axes=[1, -1], keepdims=0), {}),
    (node("LRN", "x", size=3), {}),
]


@pytest.mark.parametrize(("one", "weights"), FORMS, ids=[each.op_type for each, _ in FORMS])
def test_an_operator_gives_what_onnx_runtime_does(one, weights, tmp_path):
    file, x = saved(tmp_path / "a.onnx", [one], ["n", 4, 6, 6], weights), torch.randn(2, 4, 6, 6)
    np.testing.assert_allclose(as_module(file)(x).detach(), run(file, x=x)[0], atol=1e-5)


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_cnn_from_either_exporter_is_cut_as_its_module_is(dynamo, trained, tmp_path):
    model, images, _ = trained
    options = {"input_names": ["pixels.0"], "output_names": ["scores"], "verbose": False}
    options |= (
        {}
        if dynamo
        else {"dynamic_axes": {"pixels.0": {0: "rows"}, "scores": {0: "rows"}}, "opset_version": 11}
    )
    torch.onnx.export(model, (images[:1],), file := tmp_path / "net.onnx", dynamo=dynamo, **options)
    result = sec.shrink(file, images, macs=0.5, progress=False)
    own = sec.shrink(model, images, macs=0.5, progress=False, target=sec.Target(runtime="torch"))
    result.save(tmp_path / "small")
    assert result.report.to_dict()["output_error"] < 2 * own.report.to_dict()["output_error"]
    assert interface(tmp_path / "small/model.onnx") == interface(file)
    (found,) = run(tmp_path / "small/model.onnx", **{"pixels.0": images[:1]})
    np.testing.assert_allclose(
        found, sec.load(tmp_path / "small", file)(images[:1]).detach(), atol=1e-4
    )


def test_a_channels_last_graph_with_an_unknown_operator_keeps_it_and_is_cut_around_it(tmp_path):
    nodes = [
        node("Transpose", "x", "a", perm=[0, 3, 1, 2]),
        node("Conv", "a,w1", "b", auto_pad="SAME_UPPER"),
        node("LRN", "b", "c", size=3),
        node("Conv", "c,w2", "d"),
        node("Relu", "d", "e"),
        node("Transpose", "e", "f", perm=[0, 2, 3, 1]),
        node("Reshape", "f,shape", "g"),
        node("Gemm", "g,w3", "h", transB=1),
        node("Relu", "h", "i"),
        node("Gemm", "i,w4", transB=1),
    ]
    weights = weights_of(w1=(16, 3, 3, 3), w2=(32, 16, 3, 3), w3=(64, 512), w4=(5, 64))
    external = {"save_as_external_data": True, "location": "weights.bin"}
    file = saved(
        tmp_path / "a.onnx", nodes, ["n", 6, 6, 3], weights | {"shape": [-1, 512]}, **external
    )
    x = torch.randn(300, 6, 6, 3)
    result = sec.shrink(
        file, x, params=0.5, size_mb=0.04, methods=("prune", "int8"), protect="w4", progress=False
    )
    result.save(tmp_path / "small")
    small = onnx.load(tmp_path / "small/model.onnx")
    assert "LRN" in {each.op_type for each in small.graph.node}
    assert "int8" in result.report.to_dict()["compression"]["methods"]
    assert {each.key: each.value for each in small.metadata_props}["names"] == "{0: 'cat'}"
    assert [*result.plan.kept] == ["nodes.Conv_d.weight", "nodes.Gemm_h.weight"]
    assert run(tmp_path / "small/model.onnx", x=x[:3])[0].shape == (3, 5)


def test_a_file_that_indexes_its_only_example_runs_a_batch_at_once_and_can_lose_branches(tmp_path):
    nodes = [
        node("Gather", "x,first", "row", axis=0),
        node("ReduceMax", "row", "top", axes=[1]),
        node("MatMul", "x,w1", "a"),
        node("MatMul", "a,w2", "b"),
        node("Relu", "b", "c"),
        node("MatMul", "c,w3", "d"),
        node("Add", "a,d", "e"),
        node("Mul", "e,top"),
    ]
    weights = weights_of(w1=(4, 8), w2=(8, 16), w3=(16, 8)) | {"first": [0]}
    file, x = saved(tmp_path / "a.onnx", nodes, [1, 4], weights), torch.randn(5, 4)
    expected = np.concatenate([run(file, x=each)[0] for each in x.split(1)])
    np.testing.assert_allclose(as_module(file)(x).detach(), expected, atol=1e-5)
    assert "nodes.MatMul_b, nodes.MatMul_d" in str(sec.inspect(file, x))


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "intermediate_size": 64,
        }
        config = transformers.BertConfig(vocab_size=lm.ROWS, attn_implementation="eager", **sizes)
        self.bert = transformers.BertForSequenceClassification(config)

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask).logits


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_last_block_of_a_file_computes_only_the_token_that_is_read(dynamo, tmp_path):
    names, ids = ["input_ids", "attention_mask"], torch.randint(3, 50, (40, 9))
    mask, axes = (torch.arange(9) < torch.randint(4, 10, (40, 1))).long(), {0: "rows", 1: "tokens"}
    options = {"input_names": names, "dynamic_axes": dict.fromkeys(names, axes), "verbose": False}
    file, data = tmp_path / "bert.onnx", [{"input_ids": ids, "attention_mask": mask}]
    torch.onnx.export(Logits().eval(), (ids[:2], mask[:2]), file, dynamo=dynamo, **options)
    sec.shrink(file, data, macs=0.8, methods=["tokens"], progress=False).save(tmp_path / "small")
    feed = {"input_ids": ids[:3, :7], "attention_mask": mask[:3, :7]}
    (expected,) = run(file, **feed)
    np.testing.assert_allclose(run(tmp_path / "small/model.onnx", **feed)[0], expected, atol=1e-5)
    reloaded = sec.load(tmp_path / "small", file)
    np.testing.assert_allclose(reloaded(**feed).detach(), expected, atol=1e-5)


def test_attention_is_fused_in_a_file_that_declares_no_inner_shapes(tmp_path):
    names, ids = ["input_ids", "attention_mask"], torch.randint(3, 50, (40, 9))
    mask, axes = (torch.arange(9) < torch.randint(4, 10, (40, 1))).long(), {0: "rows", 1: "tokens"}
    options = {"input_names": names, "dynamic_axes": dict.fromkeys(names, axes), "dynamo": False}
    file, data = tmp_path / "bert.onnx", [{"attention_mask": mask, "input_ids": ids}]
    torch.onnx.export(Logits().eval(), (ids[:2], mask[:2]), file, opset_version=14, **options)
    size = 0.9 * file.stat().st_size / 1e6
    sec.shrink(file, data, size_mb=size, methods="int8", progress=False).save(tmp_path / "small")
    small, feed = (
        tmp_path / "small/model.onnx",
        {"input_ids": ids[:, :7], "attention_mask": mask[:, :7]},
    )
    assert any("Attention" in each.op_type for each in onnx.load(small).graph.node)
    np.testing.assert_allclose(run(small, **feed)[0], run(file, **feed)[0], atol=2e-3)


@pytest.mark.slow
def test_the_command_line_cuts_the_heads_of_a_file_that_reads_text(tmp_path):
    ids, axes = torch.ones(2, 9, dtype=torch.long), {0: "batch", 1: "tokens"}
    options = {"dynamic_shapes": (axes, axes), "output_names": ["logits"], "verbose": False}
    torch.onnx.export(
        Logits().eval(), (ids, ids.clone()), file := tmp_path / "bert.onnx", **options
    )
    assert "Groups that can be cut: 4" in str(sec.inspect(file, (ids, ids)))
    lm.byte_level_tokenizer().save_pretrained(tmp_path / "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "tokenizer", pad_token="<unk>"
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "texts.txt").write_text("\n".join(lm.texts(80, 8)))
    flags = [
        "--tokenizer",
        tmp_path / "tokenizer",
        "--data",
        tmp_path / "texts.txt",
        "--json",
        "-q",
    ]
    outcome = CliRunner().invoke(
        app, [*map(str, ["shrink", file, *flags, "--macs", 0.4, "-o", tmp_path / "small"])]
    )
    assert json.loads(outcome.stdout)["budget_met"], outcome.stderr
    assert interface(tmp_path / "small/model.onnx") == interface(file)
    assert run(tmp_path / "small/model.onnx", input_ids=ids[:1, :5], attention_mask=ids[:1, :5])[
        0
    ].shape == (1, 2)


def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path):
    def refuses(file, cause):
        with pytest.raises(sec.SecateursError, match=cause):
            sec.shrink(file, torch.randn(8, 64), macs=0.5)

    (folder := tmp_path / "model").mkdir()
    external = {"save_as_external_data": True, "location": "w.bin"}
    file = saved(
        folder / "a.onnx", [node("MatMul", "x,w")], ["n", 64], weights_of(w=(64, 64)), **external
    )
    (folder / "w.bin").rename(tmp_path / "w.bin")
    refuses(file, "keeps its weights in 'w.bin', which is not beside it")
    model = onnx.load(file, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    file.write_bytes(model.SerializeToString())
    refuses(file, "outside its folder")
    file.write_bytes(file.read_bytes()[:40])
    refuses(file, "not a whole ONNX file")
    refuses(
        saved(file, [node("DynamicQuantizeLinear", "x", "y,s,z")], ["n", 64]), "already quantized"
    )
    refuses(tmp_path / "none.onnx", "no ONNX file")
