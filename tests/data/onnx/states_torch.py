"""Writes the policies in states/ that keep their memory in PyTorch buffers.

The export turns a buffer into a constant. memory.json has what the modules
themselves give. It needs torch, onnx and onnxscript:
python tests/data/onnx/states_torch.py
"""

import copy
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from exports import export
from torch import Tensor, nn

Step = Callable[..., list[Tensor]]


class Remembering(nn.Module):
    """`step` gets the cell, the observation and the state, and gives the next state."""

    def __init__(self, cell: nn.Module, step: Step, *start: Tensor) -> None:
        super().__init__()
        self.cell, self.step, self.head = cell, step, nn.Linear(4, 2)
        for i, value in enumerate(start):
            self.register_buffer(f"state{i}", value)

    def forward(self, obs: Tensor) -> Tensor:
        state = self.step(self.cell, obs, *self.buffers())
        for buffer, value in zip(self.buffers(), state, strict=True):
            buffer[:] = value
        return self.head(state[0].reshape(-1, 4)[-1:])


def zeros(count: int, *shape: int) -> list[Tensor]:
    return [torch.zeros(shape) for _ in range(count)]


def written_lstm(gates: nn.Module, obs: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, f, g, o = gates(torch.cat([obs, h], 1)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


class WrittenGru(nn.Module):
    """As first published, with the reset gate before the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.gates, self.candidate = nn.Linear(7, 8), nn.Linear(7, 4)

    def forward(self, obs: Tensor, h: Tensor) -> Tensor:
        r, z = self.gates(torch.cat([obs, h], 1)).sigmoid().chunk(2, 1)
        return h + z * (self.candidate(torch.cat([obs, r * h], 1)).tanh() - h)


def history(layer: nn.Module, obs: Tensor, _: Tensor, frames: Tensor) -> list[Tensor]:
    frames = torch.cat([frames[:, 1:], obs[:, None]], 1)
    return [layer(frames.flatten(1)), frames]


def policies() -> Iterator[tuple[str, nn.Module]]:
    def node(cell: nn.Module, obs: Tensor, *state: Tensor) -> list[Tensor]:
        if len(state) == 1:
            return [cell(obs[None], state[0])[1]]
        return list(cell(obs[None], state)[1])

    def one(cell: nn.Module, obs: Tensor, h: Tensor) -> list[Tensor]:
        return [cell(obs, h)]

    def two(cell: nn.Module, obs: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        return list(cell(obs, (h, c)))

    yield "stacked_lstm", Remembering(nn.LSTM(3, 4, 2), node, *zeros(2, 2, 1, 4))
    yield "gru", Remembering(nn.GRU(3, 4), node, torch.randn(1, 1, 4))
    yield "rnn", Remembering(nn.RNN(3, 4), node, *zeros(1, 1, 1, 4))
    yield "gru_cell", Remembering(nn.GRUCell(3, 4), one, *zeros(1, 1, 4))
    yield "lstm_cell", Remembering(nn.LSTMCell(3, 4), two, *zeros(2, 1, 4))
    yield "rnn_cell", Remembering(nn.RNNCell(3, 4), one, *zeros(1, 1, 4))
    yield "written_gru", Remembering(WrittenGru(), one, *zeros(1, 1, 4))
    yield (
        "history",
        Remembering(nn.Linear(12, 4), history, *zeros(1, 1, 4), *zeros(1, 1, 4, 3)),
    )
    yield "written_lstm", Remembering(nn.Linear(7, 16), written_lstm, *zeros(2, 1, 4))


@torch.no_grad()
def run(module: nn.Module, observations: Tensor) -> object:
    actions = torch.stack([module(obs) for obs in observations])
    return actions.double().round(decimals=6).tolist()


if __name__ == "__main__":
    folder = Path(__file__).parent / "states"
    torch.manual_seed(1)
    observations = torch.randint(-128, 129, (4, 1, 3)) / 64
    recorded = {"obs": observations.tolist()}
    for name, policy in policies():
        inputs = {"obs": observations[0]}
        for exporter in "traced", "dynamo":
            module = copy.deepcopy(policy)
            model = export(module, inputs, ["action"], 18, exporter == "dynamo")
            (folder / f"{exporter}_{name}.onnx").write_bytes(model)
            # Tracing takes a step, which stays in the buffers and in the file.
            recorded[f"{exporter}_{name}"] = run(module, observations)
    # With zeros as the example, the import can take that step back.
    _, policy = next(policies())
    model = export(copy.deepcopy(policy), {"obs": torch.zeros(1, 3)}, ["action"], 18)
    (folder / "traced_on_zeros.onnx").write_bytes(model)
    recorded["traced_on_zeros"] = run(policy, observations)
    (folder / "memory.json").write_text(json.dumps(recorded) + "\n")
