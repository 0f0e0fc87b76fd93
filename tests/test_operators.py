"""Structures beyond the acceptance models, each under the same checks."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from battery import check_cut, check_everything, check_repair, check_trains
from nets import Net, conv, enlivened, mlp
from oracle import leaves
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import secateurs as sec
from secateurs._graph.surgery.attention import narrow


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[0] ** 0.5)


def recurrent(kind, **options):
    rnn = kind(5, 16, 2, bidirectional=True, **options)
    head = nn.Linear(2 * options.get("proj_size", 16), 3)
    return Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=rnn, head=head), (torch.randn(4, 3, 5),)


def packed():
    def forward(m, x, lengths):
        sequence = pack_padded_sequence(m.entry(x), lengths, True, enforce_sorted=False)
        output, (state, _) = m.rnn(sequence)
        return m.head(pad_packed_sequence(output, batch_first=True)[0] + state[-1][:, None])

    parts = {"entry": nn.Linear(5, 12), "rnn": nn.LSTM(12, 16), "head": nn.Linear(16, 3)}
    return Net(forward, **parts), (torch.randn(2, 4, 5), torch.tensor([3, 4]))


def einsum_attention():
    def forward(m, x):
        q, k, v = (torch.einsum("btd,dhk->bthk", x, w) for w in (m.q, m.k, m.v))
        scores = torch.einsum("bthk,bshk->bhts", q, k).softmax(-1)
        return torch.einsum("...hk,hkd", torch.einsum("bhts,bshk->bthk", scores, v), m.out)

    parts = {name: weight(6, 4, 8) for name in "qkv"}
    return Net(forward, **parts, out=weight(4, 8, 6)), (torch.randn(2, 5, 6),)


def functional():
    def forward(m, x):
        x = F.conv2d(F.conv2d(x, m.first).relu(), m.depthwise, groups=m.width)
        return torch.addmm(m.shift, F.linear(x.mean((2, 3)), m.second.T).tanh(), m.third)

    parts = {"first": weight(16, 3, 1, 1), "depthwise": weight(16, 1, 3, 3), "width": 16}
    parts |= {"second": weight(16, 12), "third": weight(12, 3), "shift": weight(3)}
    return Net(forward, **parts), (torch.randn(2, 3, 5, 5),)


def uneven_split():
    def forward(m, x):
        a, b, c = m.entry(x).split(m.sizes, 1)
        return m.head(torch.cat([m.left(a).relu(), m.right(b).relu(), c.tanh()], 1))

    parts = {"entry": nn.Linear(4, 36), "left": nn.Linear(8, 9), "right": nn.Linear(16, 7)}
    return Net(forward, **parts, sizes=(8, 16, 12), head=nn.Linear(28, 3)), (torch.randn(2, 4),)


def sliced(bound):
    def forward(m, x):
        x = m.entry(x).relu()
        return m.head(torch.cat([m.left(x[:, : bound(m, x)]).tanh(), x[:, bound(m, x) :]], 1))

    parts = {"entry": nn.Linear(4, 32), "left": nn.Linear(8, 12), "head": nn.Linear(36, 3)}
    return Net(forward, **parts, part=8), (torch.randn(2, 4),)


def padded_shortcut():
    def forward(m, x):
        x = m.entry(x).relu()
        return m.head((m.body(x) + F.pad(x, (0, 0, 0, 0, m.extra, m.extra))).relu())

    parts = {"entry": conv(3, 8), "body": conv(8, 20), "head": nn.Conv2d(20, 2, 1)}
    return Net(forward, **parts, extra=6), (torch.randn(2, 3, 4, 4),)


def written_into_a_buffer():
    def forward(m, x):
        out = x.new_zeros(len(x), 3, m.cell.hidden_size)
        for step in range(3):
            out[:, step] = m.cell(x, out[:, step - 1].clone())
        return m.head(out)

    return Net(forward, cell=nn.RNNCell(4, 16), head=nn.Linear(16, 2)), (torch.randn(2, 4),)


def cross_attention(**options):
    def forward(m, x, memory):
        padding = torch.tensor([[False, False, True]]).expand(len(x), 3)
        memory = m.memory(memory)
        return m.head(m.attention(m.entry(x), memory, memory, padding)[0])

    attention = nn.MultiheadAttention(16, 4, batch_first=True, **options)
    parts = {
        "entry": nn.Linear(4, 16),
        "memory": nn.Linear(5, attention.kdim),
        "head": nn.Linear(16, 2),
    }
    return Net(forward, **parts, attention=attention), (torch.randn(2, 6, 4), torch.randn(2, 3, 5))


def transformer():
    def forward(m, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(4, dtype=source.dtype)
        return m.head(m.body(m.source(source), m.target(target), tgt_mask=mask, tgt_is_causal=True))

    body = nn.Transformer(16, 4, 1, 1, 32, batch_first=True)
    parts = {"source": nn.Linear(3, 16), "target": nn.Linear(3, 16), "head": nn.Linear(16, 2)}
    return Net(forward, **parts, body=body), (torch.randn(2, 5, 3), torch.randn(2, 4, 3))


@dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def chain(shape, *layers):
    return nn.Sequential(*layers), (torch.randn(2, *shape),)


MODELS = {
    "rnn": lambda: recurrent(nn.RNN, nonlinearity="relu"),
    "gru": lambda: recurrent(nn.GRU),
    "projected_lstm": lambda: recurrent(nn.LSTM, proj_size=10),
    "packed": packed,
    "einsum_attention": einsum_attention,
    "functional": functional,
    "uneven_split": uneven_split,
    "slice_by_attribute": lambda: sliced(lambda m, x: m.part),
    "slice_by_share": lambda: sliced(lambda m, x: x.shape[1] // 4),
    "padded_shortcut": padded_shortcut,
    "written_into_a_buffer": written_into_a_buffer,
    "cross_attention": cross_attention,
    "attention_with_other_key_size": lambda: cross_attention(kdim=10, vdim=10),
    "transformer": transformer,
    "3d": lambda: chain(
        (2, 4, 4, 4),
        *(nn.Conv3d(2, 12, 3, 2, 1), nn.InstanceNorm3d(12, affine=True), nn.ReLU()),
        *(nn.ConvTranspose3d(12, 8, 3, 2), nn.AvgPool3d(2), nn.Conv3d(8, 2, 1)),
    ),
    "depth_multiplier": lambda: chain(
        (2, 9),
        nn.Conv1d(2, 16, 1),
        nn.GLU(1),
        nn.Conv1d(8, 24, 3, groups=8),
        nn.ELU(),
        nn.Conv1d(24, 2, 1),
    ),
    "many_small_groups": lambda: chain(
        (3, 4, 4), conv(3, 32), nn.ReLU(), conv(32, 32, groups=8), nn.ReLU(), conv(32, 2)
    ),
    "shuffles": lambda: chain(
        (3, 4, 4),
        *(conv(3, 12), nn.ChannelShuffle(2), nn.PixelUnshuffle(2), nn.ReLU()),
        *(nn.Conv2d(48, 16, 1), nn.ReLU(), nn.Conv2d(16, 2, 3, padding=1, padding_mode="reflect")),
    ),
    "dataclasses": lambda: (
        Net(lambda m, pair: Pair(m.net(pair.first), pair.second.sum(1)), net=mlp(4, 16, 2)),
        (Pair(torch.randn(2, 4), torch.randn(2, 3)),),
    ),
}


def build(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return enlivened(model), inputs


@pytest.mark.parametrize("name", MODELS)
def test_cut_trains_reloads_and_exports(name, tmp_path):
    # Neither of torch's exporters takes an LSTM with projections, cut or not.
    check_everything(lambda: build(name), tmp_path, 0.25, exports=name != "projected_lstm")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("remove", [0.05, 0.9])
def test_slight_and_deep_cuts(name, remove):
    check_cut(*build(name), remove)


@pytest.mark.parametrize("name", MODELS)
def test_repair(name, quick_timing):
    check_repair(*build(name), name=name)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_narrow_attention_is_a_drop_in(batch_first, batched, need_weights):
    builtin = enlivened(nn.MultiheadAttention(8, 2, batch_first=batch_first))
    narrow(narrowed := copy.deepcopy(builtin))
    q, k, v = torch.randn(3, 4, 4, 8) if batched else torch.randn(3, 4, 8)
    padding = torch.tensor([False, False, True, False]).expand(q.shape[:-1])
    mask = (torch.rand(8 if batched else 2, 4, 4) < 0.5) & (torch.arange(4) > 0)
    for inputs in ((q, q, q), (q, k, v)):
        results = (
            each(*inputs, padding, need_weights, mask, False) for each in (narrowed, builtin)
        )
        torch.testing.assert_close(*map(leaves, results))


def test_a_narrowed_encoder_runs_on_padded_input_without_gradients():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    result = sec.prune(encoder, x)
    assert result.model.layers[0].self_attn.num_heads == 2
    with torch.no_grad():
        fast = result.model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(fast, result.model(x, src_key_padding_mask=padding))
    check_trains(sec.prune(result.model, x), x)
