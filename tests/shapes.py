"""Twelve network shapes from the application chapters of the ICANN 2021 proceedings, Part IV.

They are untrained and narrower than in the papers. Each builder returns a model and its inputs.
"""

import torch
import torch.nn.functional as F
from nets import Net, conv, enlivened, mlp
from torch import nn

SHAPES = {}


def shape(build):
    def seeded():
        torch.manual_seed(0)
        model, inputs = build()
        return enlivened(model), inputs

    SHAPES[build.__name__] = seeded
    return build


def relu_conv(*args, **options):
    return nn.Sequential(*conv(*args, **options), nn.ReLU())


def residual(width):
    return Net(lambda m, x: F.relu(x + m.body(x)), body=conv(width, width))


def dense_block(inputs, width):
    def forward(m, x):
        a = m.first(x)
        return m.fuse(torch.cat([x, a, m.second(torch.cat([x, a], 1))], 1))

    first, second = relu_conv(inputs, width), relu_conv(inputs + width, width)
    return Net(forward, first=first, second=second, fuse=relu_conv(inputs + 2 * width, width, 1))


class ChannelMeanAndMax(nn.Module):
    """After a cut it sees the kept channels only. Its weight tells the oracle which."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        x = x * self.weight[:, None, None]
        return torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True).values], 1)


def attention_gate(width):
    def forward(m, x):
        x = x * (m.mlp(x.mean((2, 3))) + m.mlp(x.amax((2, 3)))).sigmoid()[:, :, None, None]
        return x * m.spatial(m.pool(x)).sigmoid()

    spatial = nn.Conv2d(2, 1, 3, padding=1)
    return Net(forward, mlp=mlp(width, 8, width), pool=ChannelMeanAndMax(width), spatial=spatial)


def grow(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear")


@shape
def attention_unet():
    def forward(m, x):
        levels = []
        for block, skip in zip(m.down, m.skips, strict=True):
            x = block(F.max_pool2d(x, 2) if levels else x)
            levels.append(x + skip(x))
        fused = torch.cat([m.side[i](grow(each, levels[0])) for i, each in enumerate(levels)], 1)
        for up, level in zip(m.up, levels[-2::-1], strict=True):
            x = up(torch.cat([grow(x, level), level], 1))
        return m.mask(torch.cat([x, fused], 1)), m.edge(fused)

    widths = (8, 12, 16)
    model = Net(
        forward,
        down=nn.ModuleList(map(dense_block, (1, *widths), widths)),
        skips=nn.ModuleList(
            nn.Sequential(residual(w), attention_gate(w), residual(w)) for w in widths
        ),
        side=nn.ModuleList(nn.Sequential(relu_conv(w, 8, 1), relu_conv(8, 8)) for w in widths),
        up=nn.ModuleList([relu_conv(28, 12), relu_conv(20, 8)]),
        mask=nn.Conv2d(32, 1, 3, padding=1),
        edge=nn.Conv2d(24, 1, 1),
    )
    return model, (torch.randn(2, 1, 16, 16),)


@shape
def part_based_reidentification():
    def forward(m, image, pose):
        x = m.trunk(image)
        affinity = m.query(x).flatten(2).mT @ m.key(x).flatten(2)
        relations = torch.cat([affinity, affinity.mT], 1).unflatten(2, x.shape[2:])
        x = x * m.gate(relations).sigmoid()
        parts = [
            head(each.mean((2, 3))) for head, each in zip(m.stripes, x.chunk(3, 2), strict=True)
        ]
        posed = m.posed(x * F.adaptive_avg_pool2d(pose, x.shape[2:]).amax(1, keepdim=True))
        embedding = torch.cat([*parts, m.whole(x.amax((2, 3))), posed.mean((2, 3))], 1)
        return {"embedding": embedding, "identity": m.classifier(embedding)}

    model = Net(
        forward,
        trunk=nn.Sequential(relu_conv(3, 16, 3, 2), relu_conv(16, 64, 3, 2), residual(64)),
        query=nn.Conv2d(64, 8, 1),
        key=nn.Conv2d(64, 8, 1),
        gate=nn.Sequential(relu_conv(24, 8, 1), nn.Conv2d(8, 1, 1)),
        stripes=nn.ModuleList(nn.Linear(64, 8) for _ in range(3)),
        whole=nn.Linear(64, 8),
        posed=nn.Sequential(relu_conv(64, 64, groups=64), nn.Conv2d(64, 8, 1)),
        classifier=nn.Linear(40, 7),
    )
    return model, (torch.randn(2, 3, 24, 8), torch.rand(2, 14, 24, 8))


@shape
def recurrent_feature_pyramid():
    def conv_gru(m, x, state):
        update, reset = m.gates(torch.cat([x, state], 1)).sigmoid().chunk(2, 1)
        return torch.lerp(state, m.candidate(torch.cat([x, reset * state], 1)).tanh(), update)

    def forward(m, frames):
        states = [None, None]
        for x in frames.unbind(1):
            for i, (stage, cell) in enumerate(zip(m.stages, m.cells, strict=True)):
                x = stage(x)
                x = states[i] = cell(x, torch.zeros_like(x) if states[i] is None else states[i])
        top = m.lateral[1](states[1])
        levels = [m.lateral[0](states[0]) + F.interpolate(top, scale_factor=2), top]
        return [
            torch.cat([head(x).permute(0, 2, 3, 1).reshape(len(x), -1, n) for x in levels], 1)
            for head, n in ((m.scores, 1), (m.boxes, 4))
        ]

    model = Net(
        forward,
        stages=nn.ModuleList([relu_conv(2, 12, 3, 2), relu_conv(12, 16, 3, 2)]),
        cells=nn.ModuleList(
            Net(conv_gru, gates=conv(2 * w, 2 * w), candidate=conv(2 * w, w)) for w in (12, 16)
        ),
        lateral=nn.ModuleList([nn.Conv2d(12, 16, 1), nn.Conv2d(16, 16, 1)]),
        scores=nn.Sequential(relu_conv(16, 16), nn.Conv2d(16, 8, 1)),
        boxes=nn.Sequential(relu_conv(16, 16), nn.Conv2d(16, 32, 1)),
    )
    return model, (torch.randn(2, 2, 2, 16, 16),)


class ReluLstm(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.width, self.gates = width, nn.Linear(inputs + width, 4 * width)

    def forward(self, sequence):
        h = c = sequence.new_zeros(len(sequence), self.width)
        outputs = []
        for x in sequence.unbind(1):
            i, f, g, o = self.gates(torch.cat([x, h], 1)).split(self.width, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.relu()
            outputs.append(h := o.sigmoid() * c.relu())
        return torch.stack(outputs, 1)


@shape
def cnn_then_lstm():
    def forward(m, video):
        frames = m.cnn(video.flatten(0, 1)).reshape(*video.shape[:2], -1)
        return m.head(m.lstm(frames)[:, -1])

    cnn = nn.Sequential(relu_conv(4, 8), nn.MaxPool2d(2), relu_conv(8, 16), nn.MaxPool2d(2))
    lstm = nn.Sequential(ReluLstm(16 * 4, 24), ReluLstm(24, 16))
    model = Net(forward, cnn=cnn, lstm=lstm, head=nn.Linear(16, 2))
    for layer in (*lstm, model.head):
        # With torch's own initial weights, the video would hardly reach the output.
        nn.init.kaiming_normal_(next(layer.parameters()))
    return model, (torch.randn(2, 3, 4, 9, 9),)


@shape
def stacked_and_bidirectional_rnns():
    def forward(m, x):
        features = m.project(x)
        x = m.second(m.first(features)[0] + features)[0]
        return m.head(m.stacked(x)[0]).unbind(-1)

    model = Net(
        forward,
        project=nn.Linear(6, 24),
        first=nn.LSTM(24, 12, bidirectional=True, batch_first=True),
        second=nn.LSTM(24, 12, bidirectional=True, batch_first=True),
        stacked=nn.LSTM(24, 16, num_layers=2, batch_first=True),
        head=nn.Linear(16, 2),
    )
    return model, (torch.randn(2, 5, 6),)


@shape
def dual_rnn():
    def forward(m, sequence):
        h, outputs = sequence.new_zeros(len(sequence), m.B.shape[0]), []
        for x in sequence.unbind(1):
            h = torch.tanh(x @ m.A + h @ m.B + m.b)
            outputs.append(m.E(torch.tanh(m.C(x) + m.D(h))))
        return torch.stack(outputs, 1)

    bare = {"A": (22, 20), "B": (20, 20), "b": (20,)}
    parts = {name: nn.Parameter(0.3 * torch.randn(size)) for name, size in bare.items()}
    layers = {"C": nn.Linear(22, 10), "D": nn.Linear(20, 10, bias=False), "E": nn.Linear(10, 10)}
    return Net(forward, **parts, **layers), (torch.randn(2, 5, 22),)


@shape
def embeddings_then_temporal_cnn():
    def causal(m, x):
        return F.relu(x + m.conv(F.pad(x, (m.conv.dilation[0], 0))))

    def forward(m, ids, flag):
        streams = [table(ids[:, :, i]) for i, table in enumerate(m.tables)]
        x = m.stacks(m.entry(torch.cat([*streams, flag], 2).transpose(1, 2)))
        return m.score(x.amax(2))

    model = Net(
        forward,
        tables=nn.ModuleList(nn.Embedding(rows, 10) for rows in (43, 34, 35)),
        entry=nn.Conv1d(31, 20, 2, padding="same"),
        stacks=nn.Sequential(*(Net(causal, conv=nn.Conv1d(20, 20, 2, dilation=d)) for d in (1, 5))),
        score=mlp(20, 12, 1),
    )
    return model, (torch.randint(34, (2, 9, 3)), torch.rand(2, 9, 1))


@shape
def graph_rnn_on_a_lattice():
    def forward(m, values):
        steps, state = [], None
        messages = values.new_zeros(len(values), 4, 4, m.message.out_features)
        for value in values.unbind(1):
            heard = [messages.roll(shift, axis) for axis in (1, 2) for shift in (1, -1)]
            x = m.pre(torch.cat([value[..., None], *heard], -1)).tanh()
            x = torch.cat([x, m.static(m.codes).expand(len(x), -1, -1, -1)], -1)
            state = m.cell(x.flatten(0, 2), state)
            hidden = state[0].unflatten(0, (-1, 4, 4))
            messages = m.message(hidden).tanh()
            steps.append(m.value(hidden)[..., 0])
        return torch.stack(steps, 1)

    model = Net(
        forward,
        codes=nn.Parameter(torch.randn(4, 4, 1)),
        pre=nn.Linear(21, 8),
        static=nn.Linear(1, 5),
        cell=nn.LSTMCell(13, 12),
        message=nn.Linear(12, 5),
        value=nn.Linear(12, 1),
    )
    return model, (torch.randn(2, 3, 4, 4),)


@shape
def actor_critic_with_a_shared_trunk():
    def trunk(m, x):
        for layer in m.trunk:
            x = torch.cat([x, F.hardswish(layer(x))], 1)
        return x

    def forward(m, state, action):
        x = m.state(state)
        return m.actor(trunk(m, x)).tanh(), m.critic(trunk(m, x + m.action(action)))

    model = Net(
        forward,
        state=mlp(3, 16, 8),
        action=mlp(1, 16, 8),
        trunk=nn.ModuleList([nn.Linear(8, 8), nn.Linear(16, 16)]),
        actor=mlp(32, 16, 1),
        critic=mlp(32, 16, 1),
    )
    nn.utils.parametrizations.spectral_norm(model.critic[2])
    return model, (torch.randn(2, 3), torch.randn(2, 1))


@shape
def transformer_q_network():
    def forward(m, view):
        tokens = m.embed(view.flatten(2).mT)
        tokens = torch.cat([m.summary.expand(len(view), -1, -1), tokens], 1) + m.positions
        return m.head(m.encoder(tokens)[:, 0])

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Net(
        forward,
        embed=nn.Linear(3, 32),
        summary=nn.Parameter(torch.randn(1, 1, 32)),
        positions=nn.Parameter(torch.randn(1, 10, 32)),
        encoder=nn.TransformerEncoder(layer, 2),
        head=mlp(32, 16, 4),
    )
    return model, (torch.randn(2, 3, 3, 3),)


@shape
def set_network_and_mixer():
    def forward(m, pairs, state):
        agents = m.post(m.pair(pairs).sum(2))
        values = m.values(m.memory(agents.flatten(0, 1))).unflatten(0, agents.shape[:2])
        weights = m.first(state).abs().view(len(state), 3, -1)
        hidden = F.elu(values.amax(2)[:, None] @ weights + m.shift(state)[:, None])
        return values, torch.bmm(hidden, m.second(state).abs()[:, :, None])

    model = Net(
        forward,
        pair=mlp(5, 24, 24, 24),
        post=mlp(24, 16, 16),
        memory=nn.GRUCell(16, 16),
        values=nn.Linear(16, 4),
        first=nn.Linear(7, 3 * 12),
        shift=nn.Linear(7, 12),
        second=nn.Linear(7, 12),
    )
    return model, (torch.randn(2, 3, 4, 5), torch.randn(2, 7))


@shape
def autoencoder_with_a_latent_model():
    def forward(m, image):
        code = m.encoder(image)
        mean, spread = m.latent(m.cell(code.flatten(1))).chunk(2, 1)
        mask = m.mask(mean + 0.1 * F.softplus(spread)).sigmoid()
        return m.decoder(code * mask.view_as(code))

    model = Net(
        forward,
        encoder=nn.Sequential(
            relu_conv(3, 8, 7), nn.MaxPool2d(2), relu_conv(8, 16, 5), nn.MaxPool2d(2)
        ),
        cell=nn.GRUCell(16 * 4, 16),
        latent=nn.Linear(16, 2 * 8),
        mask=nn.Linear(8, 16 * 4),
        decoder=nn.Sequential(
            nn.ConvTranspose2d(16, 12, 4, 2, 1),
            nn.ReLU(),
            nn.ConvTranspose2d(12, 8, 4, 2, 1),
            nn.Conv2d(8, 3, 1),
        ),
    )
    return model, (torch.randn(2, 3, 8, 8),)
