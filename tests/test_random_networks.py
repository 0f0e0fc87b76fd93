"""Networks composed at random from the supported operators, and a few that have no rule."""

import pytest
import torch
import torch.nn.functional as F
from battery import check_trains
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, conv, enlivened, size
from oracle import gap
from torch import nn

import secateurs as sec


def tokens(layer):
    """A layer for sequences, applied to the positions of an image."""

    def forward(m, x):
        output = m.layer(x.flatten(2).mT)
        return (output[0] if isinstance(output, tuple) else output).mT.unflatten(2, x.shape[2:])

    return Net(forward, layer=layer)


def attention(width):
    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(2, (m.heads, -1)).transpose(1, 2).chunk(3, 3)
        return m.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))

    return tokens(Net(forward, heads=4, qkv=nn.Linear(width, 48), out=nn.Linear(16, width)))


def plain(function):
    return lambda width: Net(lambda m, x: function(x))


# Each keeps the shape of an image whose width is a multiple of 4.
LEAVES = {
    "conv": lambda w: nn.Sequential(conv(w, 12), nn.SiLU(), conv(12, w, 1)),
    "grouped": lambda w: conv(w, w, groups=2),
    "depthwise": lambda w: conv(w, w, groups=w),
    "transposed": lambda w: nn.Sequential(
        nn.ConvTranspose2d(w, w, 2, 2, groups=2), nn.MaxPool2d(2)
    ),
    "group_norm": lambda w: nn.GroupNorm(2, w),
    "layer_norm": lambda w: tokens(nn.LayerNorm(w)),
    "prelu": lambda w: nn.PReLU(w),
    "glu": lambda w: nn.Sequential(conv(w, 2 * w, 1), nn.GLU(1)),
    "pixels": lambda w: nn.Sequential(conv(w, 4 * w, 1), nn.PixelShuffle(2), nn.AvgPool2d(2)),
    "flatten": lambda w: Net(
        lambda m, x: m.dense(x.flatten(1)).view_as(x), dense=nn.Linear(9 * w, 9 * w)
    ),
    "gru": lambda w: tokens(nn.GRU(w, w // 2, bidirectional=True, batch_first=True)),
    "encoder": lambda w: tokens(nn.TransformerEncoderLayer(w, 2, 12, batch_first=True)),
    "attention": attention,
    "shuffle": plain(lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)),
    "swap": plain(lambda x: torch.cat(x.chunk(2, 1)[::-1], 1)),
    "literal": lambda w: Net(lambda m, x: x.reshape(-1, w, 3, 3)),
    "offset": plain(lambda x: torch.cat([x[:, 3:], x[:, :3]], 1)),
    "cumsum": plain(lambda x: x.cumsum(1)),
    "unknown": plain(lambda x: x.renorm(2, 0, 5)),
}


def built(recipe, width):
    if isinstance(recipe, str):
        return LEAVES[recipe](width)
    kind, first, second = recipe
    if kind == "widen":
        wider = width + 4
        return nn.Sequential(
            conv(width, wider), built(first, wider), built(second, wider), conv(wider, width)
        )
    combine = {
        "chain": lambda m, x: m.b(m.a(x)),
        "twice": lambda m, x: m.a(m.b(m.a(x))),
        "sum": lambda m, x: F.relu(x + m.a(x) + m.b(x)),
        "gate": lambda m, x: m.a(x) * m.b(x).mean((2, 3), keepdim=True).sigmoid(),
        "concatenate": lambda m, x: m.fuse(torch.cat([m.a(x), x, m.b(x)], 1)),
    }[kind]
    fuse = conv(3 * width, width, 1) if kind == "concatenate" else None
    return Net(combine, a=built(first, width), b=built(second, width), fuse=fuse)


KINDS = st.sampled_from(["widen", "chain", "twice", "sum", "gate", "concatenate"])
RECIPES = st.recursive(
    st.sampled_from(list(LEAVES)), lambda inner: st.tuples(KINDS, inner, inner), max_leaves=6
)


@pytest.mark.parametrize("count", [20, pytest.param(120, marks=pytest.mark.slow)])
def test_no_cut_is_broken(count):
    cases = st.tuples(KINDS, RECIPES, RECIPES), st.sampled_from([8, 12, 16]), st.floats(0.05, 0.9)
    settings(max_examples=count)(given(*cases)(check_the_cut))()


def check_the_cut(recipe, width, remove):
    torch.manual_seed(0)
    stem = nn.Sequential(conv(2, 6), nn.ReLU(), conv(6, width))
    model = enlivened(nn.Sequential(stem, built(recipe, width), nn.Conv2d(width, 3, 1)))
    result = sec.prune(model, torch.randn(2, 2, 3, 3), remove=remove)
    other_batch = torch.randn(5, 2, 3, 3)
    assert size(result.model) < size(model)
    assert gap(model, result, other_batch) < 1e-9
    check_trains(result, other_batch)
