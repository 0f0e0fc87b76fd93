"""A result's file takes what the data and the target need, or the job is refused."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from nets import Net, mlp, shrink
from torch import nn

import secateurs as sec

pytestmark = pytest.mark.usefixtures("quick_timing")

IN_INT8 = {"size_mb": 0.04, "methods": "int8", "target": sec.Target()}


def saved(result, folder):
    result.save(folder)
    return onnxruntime.InferenceSession(folder / "model.onnx")


def run(session, inputs):
    return session.run(None, {name: each.numpy() for name, each in inputs.items()})[0]


def texts(count, length):
    """The first row has no padding, the second is all padding, and the third has it on the left."""
    mask = (torch.arange(length) < torch.randint(2, length, (count, 1))).long()
    mask[0], mask[1], mask[2] = 1, 0, mask[2].flip(0)
    return {"input_ids": torch.randint(1, 50, (count, length)) * mask, "attention_mask": mask}


def test_rounding_errors_at_the_padding_fix_no_axis(tmp_path):
    def forward(net, input_ids, attention_mask):
        return net.layers(F.layer_norm(net.words(input_ids), [48]))

    model = Net(forward, words=nn.Embedding(50, 48), layers=mlp(48, 16, 8))
    model.words.weight.data[0] = 1e6 + 0.07 * torch.randn(48)  # Its norm has no correct digit.
    result, inputs = sec.prune(model, texts(4, 9)), texts(6, 20)
    is_read = inputs["attention_mask"].bool()
    errors = abs(run(saved(result, tmp_path), inputs) - result.model(**inputs).detach().numpy())
    assert errors[is_read].max() < 1e-5 and errors[~is_read].max() > 1e-3


@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_query_that_sees_no_key_gets_what_pytorch_gives(is_boolean, tmp_path):
    def forward(net, input_ids, attention_mask):
        x = net.words(input_ids).unflatten(2, (2, -1)).transpose(1, 2)
        mask = (attention_mask[:, None, None] * torch.ones_like(input_ids)[:, None, :, None]).tril()
        mask = mask.bool() if is_boolean else mask.float().log()
        mixed = F.scaled_dot_product_attention(x, x, x, mask)
        return net.layers(mixed.transpose(1, 2).flatten(2))

    model = Net(forward, words=nn.Embedding(50, 8), layers=mlp(8, 16, 2))
    example = {name: each[:1] for name, each in texts(3, 6).items()}
    result, inputs = sec.prune(model, example), texts(4, 11)
    wanted = result.model(**inputs).detach()
    np.testing.assert_allclose(run(saved(result, tmp_path), inputs), wanted, atol=1e-5)


@pytest.mark.slow
def test_a_quantized_encoder_takes_all_of_its_tokenizers_outputs(tmp_path):
    def batch(length):
        return texts(16, length) | {"token_type_ids": torch.zeros(16, length, dtype=torch.long)}

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=50, intermediate_size=128, max_position_embeddings=64, **sizes
    )
    model = transformers.BertModel(config).eval()
    model.embeddings.token_type_embeddings.weight.data *= 5
    result = shrink(model, [batch(8), batch(12)], **IN_INT8 | {"size_mb": 0.2})
    inputs = batch(30) | {"token_type_ids": torch.randint(2, (16, 30))}
    got, wanted = run(saved(result, tmp_path), inputs), model(**inputs)[0].detach().numpy()
    assert result.report.to_dict()["compression"]["methods"] == ["int8"]
    assert abs(got - wanted).max() < 0.05


def branching_on_its_length():
    def forward(net, x):
        return net.layers(-x if x.shape[1] > 10 else x).mean(1)

    return Net(forward, layers=mlp(32, 256, 32)).eval()


@pytest.mark.parametrize(
    "runtime", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.slow)]
)
def test_a_file_that_cannot_take_the_held_out_lengths_is_refused(runtime):
    options = IN_INT8 | {"target": sec.Target(runtime=runtime)}
    with pytest.raises(
        sec.SecateursError, match=r"not the data's.*12, 32.*fixed at length 8.*torch"
    ):
        data, longer = torch.randn(40, 8, 32), [torch.randn(9, 12, 32)]
        shrink(branching_on_its_length(), data, eval_data=longer, **options)


@pytest.mark.slow
def test_such_a_model_is_still_shrunk_for_pytorch_and_saved_without_a_file(tmp_path):
    data = [torch.randn(20, length, 32) for length in (8, 12)]
    result = shrink(branching_on_its_length(), data, params=0.7)
    result.save(tmp_path)
    with pytest.raises(sec.SecateursError, match=r"not the data's.*fixed at length 8"):
        result.save(tmp_path, opset=20)
    assert (tmp_path / "plan.json").exists()
    assert not (tmp_path / "model.onnx").exists()


def test_a_list_of_images_of_any_sizes_is_judged_on_the_file_one_at_a_time(tmp_path):
    def forward(net, images):
        return [{"scores": net.layers(net.stem(x[None]).mean((2, 3)))[0]} for x in images]

    def images(count):
        return [
            torch.randn(3, 1, 1) + torch.rand(3, *torch.randint(6, 12, [2])) for _ in range(count)
        ]

    model = Net(forward, stem=nn.Conv2d(3, 32, 3), layers=mlp(32, 256, 32)).eval()
    data, held_out = [(images(2 + n % 2),) for n in range(12)], [(images(5),), (images(3),)]
    result = shrink(model, data, eval_data=held_out, **IN_INT8)
    session = saved(result, tmp_path)
    (declared,) = session.get_inputs()
    image = 2 * torch.rand(3, 30, 17)
    wanted = model([image])[0]["scores"].detach()
    np.testing.assert_allclose(run(session, {declared.name: image}), wanted, atol=0.03)
    # In float PyTorch there would be no error at all.
    report = result.report.to_dict()
    assert 1e-3 < report["output_error"] < 0.1
    assert (report["examples"], report["target"]["batch_size"]) == (8, 1)


@pytest.mark.slow
def test_a_list_whose_items_depend_on_each_other_is_not_divided():
    def forward(net, frames):
        return [*net.layers(torch.stack(frames).cumsum(0))]

    data = [([torch.randn(32) for _ in range(2 + n % 2)],) for n in range(12)]
    with pytest.raises(sec.SecateursError, match="fixed list of inputs"):
        shrink(Net(forward, layers=mlp(32, 256, 32)), data, **IN_INT8)
