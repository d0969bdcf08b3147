"""What every reader makes of its source."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch


@dataclasses.dataclass
class Input:
    name: str
    shape: Sequence[int]  # Of one robot's row.
    dtype: torch.dtype = torch.float32
    # Rows that the policy is known to take, for an input that is not any number.
    samples: torch.Tensor | None = None
    # The mean and the stddev that the policy was trained on, if they are known.
    usual: tuple[torch.Tensor, torch.Tensor] | None = None


@dataclasses.dataclass
class Policy:
    """One robot's step as a module, which keeps any state in its attributes.

    The module takes a tensor [1, ...] for each input. It returns such a tensor for
    each output, or just the tensor if there is one output.
    """

    source: str  # For people, such as "rsl_rl".
    module: torch.nn.Module
    inputs: list[Input]
    outputs: Sequence[str] = ("action",)
    # Whether the module is our rebuilding of a network whose file has only weights.
    rebuilt: bool = True
    # Sentences for the user: what was decided, and what the files left open.
    notices: list[str] = dataclasses.field(default_factory=list)
    assumptions: list[str] = dataclasses.field(default_factory=list)
    # How the trainer explored, as docs/convert.md describes it.
    noise: dict[str, Any] | None = None
    # Networks that only learning needs: "critic" and "noise".
    attachments: dict[str, "Policy"] = dataclasses.field(default_factory=dict)

    def step(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        result = self.module(*inputs)
        return [result] if isinstance(result, torch.Tensor) else list(result)
