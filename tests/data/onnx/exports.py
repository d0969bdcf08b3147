"""Small policies, exported by PyTorch in the ways that the corpus lacks."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from cases import Case, below
from torch import Tensor, nn
from torch.nn import functional as F

Forward = Callable[..., Any]


class Net(nn.Module):
    """`forward` gets the module, whose attributes are `parts`, and the inputs."""

    def __init__(self, forward: Forward, **parts: object) -> None:
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            if isinstance(part, Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        # Fresh norms and biases are ones and zeros, which would hide mistakes.
        for tensor in [*self.parameters(), *self.buffers()]:
            if tensor.is_floating_point() and tensor.unique().numel() == 1:
                tensor.data += torch.rand_like(tensor) / 2

    def forward(self, *inputs: Tensor) -> object:
        return self.function(self, *inputs)


def export(
    net: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: list[str],
    opset: int,
    dynamo: bool = False,
    batch: Mapping[str, int] | None = None,
) -> bytes:
    """`batch` has the axis of each input's batch, if that is to be dynamic."""
    names = {"input_names": list(inputs), "output_names": outputs}
    arguments = (net.eval(), tuple(inputs.values()))
    axes = {name: {axis: "batch"} for name, axis in (batch or {}).items()}
    if not dynamo:
        file = io.BytesIO()
        torch.onnx.export(
            *arguments,
            file,
            opset_version=opset,
            dynamo=False,
            dynamic_axes=axes,
            **names,
        )
        return file.getvalue()
    model = torch.onnx.export(
        *arguments,
        opset_version=opset,
        dynamic_shapes=(tuple(axes[name] for name in inputs),) if batch else None,
        verbose=False,
        **names,
    ).model_proto
    # They hold stack traces, with paths.
    graph = model.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        del part.metadata_props[:]
    del graph.value_info[:]
    return bytes(model.SerializeToString())


def zeros(**shapes: tuple[int, ...]) -> dict[str, Tensor]:
    return {name: torch.zeros(shape) for name, shape in shapes.items()}


def rl_games_lstm() -> Case:
    """A float64 normalizer with a clamp, and state that only structure can pair."""

    def forward(m: Net, obs: Tensor, h: Tensor, c: Tensor) -> object:
        x = (obs - m.mean.float()) / torch.sqrt(m.var.float() + 1e-5)
        x, (h, c) = m.lstm(F.elu(m.first(x.clamp(-1.5, 1.5)))[None], (h, c))
        mu = m.mu(m.norm(x[0]))
        return mu, mu * 0 + m.log_std, h, c

    net = Net(
        forward,
        mean=torch.randn(5).double(),
        var=torch.rand(5).double() + 0.5,
        log_std=torch.randn(2),
        first=nn.Linear(5, 4),
        lstm=nn.LSTM(4, 4, 2),
        norm=nn.LayerNorm(4),
        mu=nn.Linear(4, 2),
    )
    inputs = zeros(obs=(1, 5), p=(2, 1, 4), q=(2, 1, 4))
    model = export(net, inputs, ["mu", "log_std", "x.53", "onnx::Add_0"], 11)
    return Case("rl_games_lstm", model, {"p": "x.53", "q": "onnx::Add_0"})


def mlagents_memory() -> Case:
    """One port for h and c."""

    def forward(m: Net, obs: Tensor, memory: Tensor) -> object:
        h, c = memory.transpose(0, 1).split(3, dim=-1)
        x, state = m.lstm(obs.reshape(-1, 1, 4), (h.contiguous(), c.contiguous()))
        return x.reshape(-1, 3), torch.cat(state, -1).transpose(0, 1)

    net = Net(forward, lstm=nn.LSTM(4, 3, batch_first=True))
    inputs = zeros(obs_0=(1, 4), recurrent_in=(1, 1, 6))
    batch = dict.fromkeys(inputs, 0)
    model = export(net, inputs, ["action", "recurrent_out"], 9, batch=batch)
    return Case("mlagents_memory", model, {"recurrent_in": "recurrent_out"})


def lstm_cell_dynamo() -> Case:
    def forward(m: Net, obs: Tensor, h: Tensor, c: Tensor) -> object:
        h, c = m.cell(F.normalize(obs), (h, c))
        return m.head(F.gelu(h, approximate="tanh")), h, c

    net = Net(forward, cell=nn.LSTMCell(5, 3), head=nn.Linear(3, 2))
    inputs = zeros(obs=(2, 5), a=(2, 3), b=(2, 3))
    batch = dict.fromkeys(inputs, 0)
    model = export(net, inputs, ["action", "u", "v"], 18, True, batch)
    return Case("lstm_cell_dynamo", model, {"a": "u", "b": "v"})


def history_encoder() -> Case:
    """A shifted buffer under 1-D convolutions, as in rapid motor adaptation."""

    def forward(m: Net, obs: Tensor, frames: Tensor) -> object:
        frames = torch.cat([frames[:, 1:], obs[:, None]], 1)
        latent = m.encoder(frames.transpose(1, 2))
        return m.head(torch.cat([obs, latent], -1)), frames

    encoder = nn.Sequential(
        nn.Conv1d(3, 4, 3, stride=2, padding=1),
        nn.SELU(),
        nn.ConstantPad1d((2, 0), 0),
        nn.Conv1d(4, 4, 2, dilation=2, groups=2),
        nn.MaxPool1d(2),
        nn.Flatten(),
    )
    net = Net(forward, encoder=encoder, head=nn.Linear(11, 2))
    model = export(net, zeros(obs=(1, 3), past=(1, 8, 3)), ["action", "out2"], 13)
    return Case("history_encoder", model, {"past": "out2"})


def depth_camera() -> Case:
    """A channels-last image, a residual block with a gate, and keypoints."""

    def forward(m: Net, image: Tensor) -> object:
        x = F.hardswish(m.stem(image.permute(0, 3, 1, 2)))
        gate = F.hardsigmoid(m.squeeze(F.adaptive_avg_pool2d(x, 1)))
        x = F.relu(x + m.block(x) * gate)
        x = F.avg_pool2d(x, 2, padding=1, ceil_mode=True, count_include_pad=False)
        return x, x.flatten(2).softmax(-1) @ m.grid, m.head(x.flatten(1))

    net = Net(
        forward,
        stem=nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 0)),
        squeeze=nn.Conv2d(4, 4, 1),
        block=nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"),
            nn.GroupNorm(2, 4),
            nn.PReLU(4),
            nn.BatchNorm2d(4),
        ),
        grid=torch.randn(9, 2),
        head=nn.Linear(36, 2),
    )
    outputs = ["features", "keypoints", "action"]
    return Case("depth_camera", export(net, zeros(image=(1, 7, 5, 2)), outputs, 14))


def masked_attention_dynamo() -> Case:
    def forward(m: Net, goal: Tensor, things: Tensor, absent: Tensor) -> object:
        keys = m.rms(things)
        mask = F.pad(absent, (1, 0))
        x, _ = m.attention(m.embed(goal), keys, keys, mask, need_weights=False)
        return x.amax(1)

    net = Net(
        forward,
        embed=nn.Embedding(5, 4),
        rms=nn.RMSNorm(4),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
    )
    inputs = {
        "goal": torch.zeros(1, 2, dtype=torch.int64),
        "things": torch.zeros(1, 4, 4),
        "absent": torch.zeros(1, 3, dtype=torch.bool),
    }
    model = export(net, inputs, ["action"], 21, dynamo=True)
    draws = {"goal": below(5), "absent": below(2)}
    return Case("masked_attention_dynamo", model, draws=draws)


def experts() -> Case:
    """Writes in place, a choice of the best two, and a window through a GRU."""

    def forward(m: Net, window: Tensor) -> object:
        x = m.gru(window)[0][:, -1].clone()
        x[:, 1:3] = torch.atan2(x[:, 0:2], x[:, 2:4])
        scores, chosen = m.router(x).topk(2)
        weights = torch.zeros(1, 3).scatter(1, chosen, scores.softmax(-1))
        return torch.einsum("be,eoi,bi->bo", weights, m.experts, x), chosen

    net = Net(
        forward,
        gru=nn.GRU(3, 2, batch_first=True, bidirectional=True),
        router=nn.Linear(4, 3),
        experts=torch.randn(3, 2, 4),
    )
    model = export(net, zeros(window=(1, 4, 3)), ["action", "chosen"], 16)
    return Case("experts", model)


def policies() -> Iterator[Case]:
    for make in (
        rl_games_lstm,
        mlagents_memory,
        lstm_cell_dynamo,
        history_encoder,
        depth_camera,
        masked_attention_dynamo,
        experts,
    ):
        torch.manual_seed(1)
        yield make()
