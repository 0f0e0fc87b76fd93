"""Small models for the methods that work on less data, and the checks for their results."""

import copy
import pickle

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

import secateurs as sec
from secateurs._data import trees


def smooth_images(count, side=32):
    """Images without fine detail, which a resize hardly changes."""
    return F.interpolate(torch.randn(count, 3, 4, 4), size=side, mode="bicubic")


class OwnBlock(nn.Module):
    def __init__(self, width, heads=2):
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        n, t, _ = x.shape
        q, k, v = self.qkv(self.first(x)).reshape(n, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(n, t, -1))
        return x + self.mlp(self.second(x))


class OwnViT(nn.Module):
    """It cuts its patches with a reshape, spells out its attention, and has no class token."""

    def __init__(self, width=32, depth=3, dense=False):
        super().__init__()
        self.embed, self.dense = nn.Linear(48, width), dense
        self.positions = nn.Parameter(torch.randn(1, 64, width) * 0.02)
        self.blocks = nn.Sequential(*(OwnBlock(width) for _ in range(depth)))
        self.head = nn.Linear(width, 5)

    def forward(self, image):
        patches = image.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 1, 4, 5)
        x = self.blocks(self.embed(patches.flatten(3).flatten(1, 2)) + self.positions)
        return self.head(x if self.dense else x.mean(1))


def vision_transformer(kind):
    if kind == "own":
        return OwnViT().eval()
    if kind == "timm":
        from timm.models.vision_transformer import VisionTransformer

        return VisionTransformer(32, 4, num_classes=5, embed_dim=32, depth=3, num_heads=2).eval()
    if kind == "torchvision":
        from torchvision.models import VisionTransformer

        model = VisionTransformer(32, 4, 3, 2, 32, 64, num_classes=5)
        nn.init.normal_(model.heads.head.weight)
        return model.eval()
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"image_size": 32, "patch_size": 4, "num_labels": 5}
    if kind == "dinov2":
        return transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**sizes)).eval()
    config = transformers.ViTConfig(intermediate_size=64, **sizes)
    return transformers.ViTForImageClassification(config).eval()


def outputs(model, inputs):
    return trees.tensors(model(**inputs) if isinstance(inputs, dict) else model(inputs))


def figures(result):
    return result.report.to_dict()


def check_is_ordinary(result, original, inputs, folder):
    """It is the user's class, copies, trains, reloads, and is what its ONNX file computes."""
    model = result.model
    assert type(model) is type(original)
    with torch.no_grad():
        found, expected = outputs(model, inputs), outputs(original, inputs)
    assert [each.shape for each in found] == [each.shape for each in expected]
    result.save(folder, opset=20)
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), sec.load(folder, original)
    for other in others:
        torch.testing.assert_close(outputs(other, inputs), found, rtol=1e-4, atol=1e-5)

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names, arrays = [each.name for each in session.get_inputs()], trees.tensors(inputs)
    from_file = session.run(None, {n: x.numpy() for n, x in zip(names, arrays, strict=True)})
    np.testing.assert_allclose(from_file[0], found[0], rtol=1e-3, atol=1e-4)

    student = others[0].train()
    outputs(student, inputs)[0].square().mean().backward()
    assert next(student.parameters()).grad.abs().sum() > 0
    assert all(each.grad is None for each in model.parameters())
