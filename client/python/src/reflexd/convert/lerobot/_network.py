"""What the exportable forms of both policies have in common."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from reflexd.convert._example import Example
from reflexd.convert._onnx_file import export_graph
from reflexd.convert.lerobot._checkpoint import Checkpoint


class _Part(torch.nn.Module):
    """A function of a policy. Holding the policy makes its weights initializers."""

    def __init__(self, policy: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.policy, self.function = policy, function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


class Network(abc.ABC):
    """A checkpoint's step from its ports to its action, for one robot."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.policy.config
        self.input_names = [port.name for port in checkpoint.inputs]
        self.history: tuple[int, ...] = ()  # The axis of ticks before each input.
        self.noise_shape: tuple[int, ...] | None = None  # Of all that a step draws.
        self.has_state = False
        self.entries: dict[str, str] = {}
        self.notices: list[str] = []

    @abc.abstractmethod
    def run(
        self, steps: Sequence[Sequence[torch.Tensor]], noises: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The action at each step of an episode, from the parts that are exported."""

    @abc.abstractmethod
    def to_onnx(self, example: Example) -> onnx.ModelProto:
        """The whole step, with that example."""

    def _export(
        self,
        function: Callable[..., Any],
        arguments: Sequence[torch.Tensor],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> onnx.ModelProto:
        part = _Part(self.checkpoint.policy, function).eval()
        return export_graph(part, arguments, inputs, outputs)
