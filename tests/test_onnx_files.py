"""A result keeps all of a user's ONNX file that it need not change."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import secateurs as sec
from secateurs._cli import app

pytestmark = [pytest.mark.usefixtures("quick_timing"), pytest.mark.filterwarnings("ignore")]

LAYERS = "h = MatMul(x, a)\n r = Relu(h)\n o = MatMul(r, b)\n"


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def weights(dtype=np.float32, **shapes):
    shapes = shapes or {"a": (32, 256), "b": (256, 8)}
    return {name: normal(*shape, dtype=dtype) / 8 for name, shape in shapes.items()}


def written(folder, text, constants, opset=14):
    imports = f'"" : {opset}' + ', "ai.onnx.ml" : 1' * ("ai.onnx.ml" in text)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    for number, each in enumerate(model.graph.node):
        each.name = f"step{number}"
    model.producer_name, model.doc_string = "a converter", "What it is for."
    helper.set_model_props(model, {"classes": "cat, dog"})
    onnx.save(model, file := folder / "given.onnx")
    return file


def outline(file):
    model = onnx.load(file)
    ends = [*model.graph.input], [*model.graph.output]
    return ends, [*model.metadata_props], model.producer_name, model.doc_string


def run(file, feed):
    return onnxruntime.InferenceSession(file).run(None, feed)


def error(found, expected):
    return np.linalg.norm(np.float32(found) - expected) / np.linalg.norm(np.float32(expected))


def quantized(file, data, share=0.6):
    """Shrink the file without a cut, and check what every such result must keep."""
    size, small = file.stat().st_size / 1e6, file.with_name("small")
    result = sec.shrink(file, data, size_mb=share * size, methods="int8", progress=False)
    result.save(small)
    assert result.report.to_dict()["original"]["size_mb"] == pytest.approx(size)
    assert outline(small / "model.onnx") == outline(file)
    onnx.checker.check_model(small / "model.onnx")
    return small / "model.onnx", result


def cut(file, data):
    small = file.with_name("cut")
    sec.shrink(file, data, params=0.95, methods="prune", progress=False).save(small)
    assert outline(small / "model.onnx") == outline(file)
    return small / "model.onnx"


def test_int8_keeps_the_other_nodes_the_opset_and_the_order_and_types_of_inputs(tmp_path):
    text = f"""g (int32[N] ids, float[N,32] more) => (float[N,8] y) {{
        rows = Gather(table, ids)
        x = Add(rows, more)
        {LAYERS} y = Hardmax(o)
    }}"""
    file = written(tmp_path, text, weights() | weights(table=(10, 32)))
    data = {"more": normal(100, 32), "ids": np.arange(100) % 20 - 10}
    small, _ = quantized(file, data)
    model = onnx.load(small)
    assert [(x.domain, x.version) for x in model.opset_import] == [("", 14)]
    assert {("step1", "Add"), ("step5", "Hardmax")} <= {
        (x.name, x.op_type) for x in model.graph.node
    }
    feed = data | {"ids": np.int32(data["ids"])}
    assert (run(small, feed)[0] == run(file, feed)[0]).all(1).mean() > 0.9
    with pytest.raises(sec.SecateursError, match="whole numbers as 'ids'"):
        sec.shrink(file, data | {"ids": normal(100)})


def test_a_float16_file_is_measured_as_it_is_and_keeps_its_types(tmp_path):
    text = f"g (float16[N,32] x) => (float16[N,8] o) {{ {LAYERS} }}"
    file, x = written(tmp_path, text, weights(np.float16)), normal(100, 32, dtype=np.float16)
    small, _ = quantized(file, x, 0.8)
    assert error(run(small, {"x": x})[0], run(file, {"x": x})[0]) < 0.03


def test_an_old_file_that_lists_its_weights_as_inputs_is_quantized(tmp_path):
    text = """g (float[1,8,6,6] x, float[64,8,3,3] a, float[8,64,3,3] b) => (float[1,8,2,2] y) {
        h = Conv(x, a)
        r = Relu(h)
        y = Conv(r, b)
    }"""
    file, x = (
        written(tmp_path, text, weights(a=(64, 8, 3, 3), b=(8, 64, 3, 3)), 9),
        normal(60, 8, 6, 6),
    )
    sec.shrink(file, x, size_mb=0.02, methods="int8", progress=False).save(tmp_path / "small")
    (found,), (expected,) = (
        run(each, {"x": x[:1]}) for each in (tmp_path / "small/model.onnx", file)
    )
    assert error(found, expected) < 0.05


def test_the_weights_of_both_branches_and_of_a_loop_are_quantized(tmp_path):
    text = """g (float[N,32] x, int64 rate) => (float[N,32] y) {
        is_high = Equal(rate, high)
        first = If (is_high) <
            then_branch = one () => (float[N,32] u) { h = MatMul(x, a)\n u = MatMul(h, b) },
            else_branch = two () => (float[N,32] v) { g = Gemm<transB=1>(x, c)\n v = MatMul(g, d) }
        >
        y = Loop (twice, , first) <
            body = step (int64 n, bool on, float[N,32] old) => (bool still, float[N,32] new) {
                still = Identity(on)
                wide = MatMul(old, e)
                new = MatMul(wide, f)
            }
        >
    }"""
    narrow, wide = (128, 32), (32, 128)
    constants = weights(a=wide, b=narrow, c=narrow, d=narrow, e=wide, f=narrow)
    constants["d"], constants["e"] = constants["d"][::-1], constants["e"][::-1]
    file = written(tmp_path, text, constants | {"high": 16000, "twice": 2})
    # A converter stores a branch's weights inside it.
    model = onnx.load(file)
    model.graph.node[1].attribute[0].g.initializer.extend(model.graph.initializer[:2])
    del model.graph.initializer[:2]
    onnx.save(model, file)
    small, result = quantized(file, {"x": (x := normal(100, 32)), "rate": np.array(16000)}, 0.4)
    assert "only the branches that the examples take" in str(result.report.to_dict()["notes"])
    assert str(onnx.load(small).graph).count('op_type: "MatMulInteger"') == 6
    for feed in ({"x": x, "rate": np.array(rate)} for rate in (16000, 8000)):
        assert error(run(small, feed)[0], run(file, feed)[0]) < 0.05


@pytest.mark.parametrize("read", ["s", "squeezed"])
def test_a_branch_can_read_the_output_of_an_int8_convolution(read, tmp_path):
    text = f"""g (float[N,16,5] x, float[2,N,32] state) => (float[N] y, float[2,N,32] next) {{
        h = Conv(x, a)
        r = Relu(h)
        g = Conv(r, b)
        s = Relu(g)
        squeezed = Squeeze(s, last)
        next = Add(state, squeezed)
        top = ReduceMax<keepdims=0>(state)
        is_on = Cast<to=9>(top)
        y = If (is_on) <
            then_branch = one () => (float[N] u) {{
                flat = Flatten({read})
                u = ReduceMean<axes=[1], keepdims=0>(flat)
            }},
            else_branch = two () => (float[N] v) {{ v = ReduceMax<axes=[1,2], keepdims=0>(x) }}
        >
    }}"""
    file = written(tmp_path, text, weights(a=(128, 16, 3), b=(32, 128, 3)) | {"last": [2]})
    calls = [{"x": x, "state": normal(2, 1, 32)} for x in normal(40, 1, 16, 5)]
    small, _ = quantized(file, calls)
    for found, expected in zip(run(small, calls[0]), run(file, calls[0]), strict=True):
        assert error(found, expected) < 0.05


def test_a_detector_for_one_image_is_judged_one_image_at_a_time(tmp_path):
    text = """g (float[1,3,8,8] x) => (float[count,4] boxes) {
        h = Conv(x, a)
        r = Relu(h)
        cells = Conv(r, b)
        rows = Reshape(cells, flat)
        corners, scores = Split<axis=1>(rows, parts)
        all = Transpose<perm=[0,2,1]>(corners)
        kept = NonMaxSuppression(all, scores, most, overlap, least)
        index = Gather<axis=1>(kept, last)
        found = Gather<axis=1>(all, index)
        boxes = Squeeze(found, first)
    }"""
    constants = {"flat": [1, 5, -1], "parts": [4, 1], "most": [50], "last": 2, "first": [0]}
    constants |= {"overlap": np.float32([0.5]), "least": np.float32([0])}
    file = written(tmp_path, text, weights(a=(512, 3, 3, 3), b=(5, 512, 1, 1)) | constants)
    images = normal(40, 3, 8, 8)
    assert len({len(run(file, {"x": x[None]})[0]) for x in images}) > 1
    small, _ = quantized(file, images)
    assert sec.audit(file, small, images).to_dict()["examples"] == 40


def test_text_labels_and_a_map_of_probabilities_are_kept_and_judged_by_their_numbers(tmp_path):
    text = f"""g (float[N,32] x) => (string[N] label, seq(map(string, float)) shares) {{
        {LAYERS} p = Softmax(o)
        best = ArgMax<axis=1, keepdims=0>(p)
        label = ai.onnx.ml.LabelEncoder<classes_strings=["h","g","f","e","d","c","b","a"]>(best)
        shares = ai.onnx.ml.ZipMap<classlabels_strings=["h","g","f","e","d","c","b","a"]>(p)
    }}"""
    file, x = written(tmp_path, text, weights()), normal(300, 32)
    labels, shares = run(file, {"x": x})
    small, result = quantized(file, x)
    assert 0 < result.report.to_dict()["output_error"] < 0.2
    result.save(renamed := tmp_path / "renamed", output_names=["best", "all"])
    for each in (small, renamed / "model.onnx", cut(file, x)):
        found = run(each, {"x": x})
        assert (found[0] == labels).mean() > 0.85
        assert error([row["a"] for row in found[1]], [row["a"] for row in shares]) < 0.2


def test_a_cut_keeps_a_fixed_batch_a_late_operator_and_nodes_joined_by_a_sequence(tmp_path):
    text = """g (int32[4] ids) => (float[4,4] y) {
        x = Gather(table, ids)
        h = MatMul(x, a)
        r = Clip(h, low, high)
        o = MatMul(r, b)
        n = RMSNormalization(o, gain)
        halves = SplitToSequence<axis=1>(n, four)
        y = SequenceAt(halves, one)
    }"""
    constants = {"low": np.float32([0]), "high": np.float32([6]), "four": 4, "one": 1}
    file = written(tmp_path, text, weights() | weights(table=(10, 32), gain=(8,)) | constants, 23)
    small, feed = cut(file, np.arange(100) % 20 - 10), {"ids": np.int32([-10, -1, 0, 9])}
    assert error(run(small, feed)[0], run(file, feed)[0]) < 0.05


def test_a_cut_keeps_same_padding_right_at_every_size(tmp_path):
    text = """g (float[N,3,H,W] x) => (float[N,4,A,B] y) {
        h = Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, a)
        r = Relu(h)
        p = MaxPool<auto_pad="SAME_LOWER", strides=[2,2], kernel_shape=[3,3]>(r)
        y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(p, b)
    }"""
    constants = weights(a=(16, 3, 3, 2), b=(4, 16, 1, 1))
    constants["b"][:, 8:] = 0
    small = cut(file := written(tmp_path, text, constants), normal(32, 3, 16, 16))
    for feed in ({"x": normal(2, 3, n, n + 3)} for n in range(13, 25)):
        assert error(run(small, feed)[0], run(file, feed)[0]) < 0.02


def test_a_file_that_cannot_be_exported_again_is_still_quantized(tmp_path):
    text = f"g (float[N,32] x, float[N] unused) => (float[N,8] y) {{ {LAYERS} y = Selu(o) }}"
    file, data = written(tmp_path, text, weights()), {"x": normal(100, 32), "unused": normal(100)}
    with pytest.raises(sec.BudgetError) as caught:
        sec.shrink(file, data, size_mb=0.005, methods=("prune", "int8"), progress=False)
    report = caught.value.best.report.to_dict()
    assert report["compression"]["methods"] == ["int8"]
    assert "The file cannot be cut" in str(report["notes"])


@pytest.mark.parametrize("rate", [np.array(3), np.full(60, 3)], ids=["once", "for each row"])
def test_the_command_line_feeds_a_scalar_input(rate, tmp_path):
    text = f"""g (float[N,32] x, int64 rate) => (float[N,8] y) {{
        {LAYERS} gain = Cast<to=1>(rate)
        y = Mul(o, gain)
    }}"""
    file, small = written(tmp_path, text, weights()), tmp_path / "small"
    np.savez(data := tmp_path / "data.npz", x=normal(60, 32), rate=rate)
    shrink = ["shrink", file, "--size-mb", 0.02, "--methods", "int8", "-o", small]
    for command in (shrink, ["audit", file, small, "--max-drop", 0.5]):
        outcome = CliRunner().invoke(app, [*map(str, [*command, "--data", data, "-q"])])
        assert outcome.exit_code == 0, outcome.output
    assert outline(small / "model.onnx") == outline(file)


def test_a_scan_of_opset_8_keeps_its_batch_axis(tmp_path):
    text = """g (float[N,32] x, float[N,3,8] steps) => (float[N,8] y, float[N,3,8] sums) {
        h = MatMul(x, a)\n r = Relu(h)\n o = MatMul(r, b)
        y, sums = Scan (, o, steps) <
            num_scan_inputs = 1,
            body = step (float[8] old, float[8] next) => (float[8] new, float[8] kept) {
                new = Add(old, next)
                kept = Identity(new)
            }
        >
    }"""
    file = written(tmp_path, text, weights(), opset=8)
    small, _ = quantized(file, feed := {"x": normal(100, 32), "steps": normal(100, 3, 8)}, 0.4)
    assert outline(small) == outline(file)
    for got, expected in zip(run(small, feed), run(file, feed), strict=True):
        assert error(got, expected) < 0.05
