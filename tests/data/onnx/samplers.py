"""Writes the policies in samplers/, as both of PyTorch's exporters spell them.

Each takes x [3], which its one layer passes on as the means or the logits. It needs
what record.py needs: python tests/data/onnx/samplers.py
"""

from pathlib import Path

import torch
from exports import Forward, Net, export
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Normal
from torch.nn import functional as F


def with_log_prob(net: Net, y: Tensor) -> tuple[Tensor, Tensor]:
    normal = Normal(y, net.stddev)
    action = normal.sample()
    return action, normal.log_prob(action).sum(-1)


def epsilon_greedy(_: Net, y: Tensor) -> Tensor:
    anything = torch.rand_like(y).argmax(-1)
    return torch.where(torch.rand_like(y[:, 0]) < 0.3, anything, y.argmax(-1))


def flow(net: Net, y: Tensor) -> Tensor:
    """Two of Euler's steps from noise towards y, each of half the way."""
    action = torch.randn_like(y)
    for _ in range(2):
        action = action + net.same(y - action) / 2
    return action


POLICIES: dict[str, Forward] = {
    "normal": lambda net, y: Normal(y, net.stddev).sample(),
    "squashed": lambda _, y: Normal(y, y.clamp(-20, 2).exp()).rsample().tanh() * 2,
    "log_prob": with_log_prob,
    "logits": lambda _, y: Categorical(logits=y).sample(),
    "probs": lambda _, y: Categorical(probs=y.softmax(-1)).sample(),
    "branches": lambda _, y: torch.cat(
        [torch.multinomial(part.softmax(-1), 1) for part in (y, y[:, :2])], 1
    ),
    "gumbel_max": lambda _, y: (y - (-torch.rand_like(y).log()).log()).argmax(-1),
    "bernoulli": lambda _, y: Bernoulli(logits=y).sample(),
    "epsilon_greedy": epsilon_greedy,
    "flow": flow,
}
# The older exporter has no exponential noise.
DYNAMO_ONLY: dict[str, Forward] = {
    "gumbel_softmax": lambda _, y: F.gumbel_softmax(y, tau=0.5, hard=True),
    "race": lambda _, y: (y.softmax(-1) / torch.empty_like(y).exponential_()).argmax(1),
}


def write(name: str, policy: Forward, dynamo: bool) -> None:
    same = nn.Linear(3, 3, bias=False)
    nn.init.eye_(same.weight)
    stddev = torch.tensor([0.1, 0.5, 20])
    net = Net(lambda net, x: policy(net, net.same(x)), same=same, stddev=stddev)
    outputs = ["action", "log_prob"] if name == "log_prob" else ["action"]
    # The older exporter's files have a fixed batch, which the import has to undo.
    batch = {"x": 0} if dynamo else None
    file = export(net, {"x": torch.zeros(4, 3)}, outputs, 18, dynamo, batch)
    folder = Path(__file__).with_name("samplers")
    folder.mkdir(exist_ok=True)
    (folder / f"{name}{'_dynamo' if dynamo else ''}.onnx").write_bytes(file)


def main() -> None:
    Distribution.set_default_validate_args(False)
    for name, policy in (POLICIES | DYNAMO_ONLY).items():
        write(name, policy, dynamo=True)
        if name in POLICIES:
            write(name, policy, dynamo=False)


if __name__ == "__main__":
    main()
