"""Trains the cart-pole demo's policy and writes it as a JSON model description.

    python3 examples/cartpole/train.py    # needs PyTorch

The policy sees the cart's position and the pole's angle, but no velocities. It
learns by DAgger to imitate a linear-quadratic regulator that sees everything,
so its GRU has to work the velocities out from what it remembers.
"""

import argparse
import json
import re
from pathlib import Path

import torch
from torch import Tensor, nn

# These match cartpole.h. Units are SI.
PERIOD = 0.02
GRAVITY = 9.81
CART_MASS = 1.0
POLE_MASS = 0.1
POLE_HALF_LENGTH = 0.5
MAX_FORCE = 20.0
TRACK_LIMIT = 2.4
ANGLE_LIMIT = 0.8

HIDDEN = 16
OBSERVATION_SCALE = torch.tensor([1.0, 4.0])
FORCE_SCALE = 10.0


def advance(state: Tensor, force: Tensor) -> Tensor:
    """One period for rows of (position, angle, velocity, angular velocity)."""
    position, angle, velocity, spin = state.unbind(-1)
    sin, cos = angle.sin(), angle.cos()
    mass = CART_MASS + POLE_MASS
    moment = POLE_MASS * POLE_HALF_LENGTH
    drive = (force + moment * spin**2 * sin) / mass
    spin_rate = (GRAVITY * sin - cos * drive) / (
        POLE_HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass)
    )
    velocity = velocity + PERIOD * (drive - moment * spin_rate * cos / mass)
    spin = spin + PERIOD * spin_rate
    return torch.stack(
        [position + PERIOD * velocity, angle + PERIOD * spin, velocity, spin], -1
    )


def expert_gain() -> Tensor:
    """The regulator's gain: force = state @ gain."""
    nudge = 1e-6
    basis = nudge * torch.eye(5, dtype=torch.float64)
    jacobian = advance(basis[:, :4], basis[:, 4]).T / nudge
    a, b = jacobian[:, :4], jacobian[:, 4:]
    state_cost = torch.diag(torch.tensor([2.0, 4.0, 0.5, 0.1], dtype=torch.float64))
    force_cost = 0.2
    cost = state_cost
    for _ in range(2000):
        gain = -(b.T @ cost @ a) / (force_cost + b.T @ cost @ b)
        cost = state_cost + a.T @ cost @ (a + b @ gain)
    return gain[0].float()


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.GRU(2, HIDDEN)
        self.head = nn.Linear(HIDDEN, 1)

    def forward(
        self, observations: Tensor, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Forces [T, B] for observations [T, B, 2], and the last hidden state."""
        features, last = self.memory(observations * OBSERVATION_SCALE, hidden)
        return self.head(features)[..., 0] * FORCE_SCALE, last


def is_up(states: Tensor) -> Tensor:
    return (states[..., 0].abs() < TRACK_LIMIT) & (states[..., 1].abs() < ANGLE_LIMIT)


@torch.no_grad()
def roll_out(
    policy: Policy, gain: Tensor, expert_share: float, episodes: int, steps: int
) -> Tensor:
    """States [steps, episodes, 4] under random shoves. A fallen pole stays put."""
    state = (2 * torch.rand(episodes, 4) - 1) * torch.tensor([1.0, 0.2, 0.2, 0.2])
    hidden = None
    states = []
    for step in range(steps):
        states.append(state)
        if step % 10 == 0:
            shove = (2 * torch.rand(episodes) - 1) * 10 * (torch.rand(episodes) < 0.15)
        own, hidden = policy(state[None, :, :2], hidden)
        force = torch.lerp(own[0], state @ gain, expert_share)
        moved = advance(state, force.clamp(-MAX_FORCE, MAX_FORCE) + shove)
        state = torch.where(is_up(state)[:, None], moved, state)
    return torch.stack(states)


def train() -> Policy:
    policy, gain = Policy(), expert_gain()
    rounds, updates, episodes, steps, batch = 10, 200, 512, 80, 64
    optimizer = torch.optim.Adam(policy.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=0.03, total_steps=rounds * updates, cycle_momentum=False
    )
    seen = torch.empty(steps, 0, 4)
    for index in range(rounds):
        expert_share = max(0.0, 1 - 2 * index / rounds)
        fresh = roll_out(policy, gain, expert_share, episodes, steps)
        seen = torch.cat([seen, fresh], 1)
        for _ in range(updates):
            states = seen[:, torch.randint(seen.shape[1], (batch,))]
            forces, _ = policy(states[..., :2])
            target = (states @ gain).clamp(-MAX_FORCE, MAX_FORCE)
            loss = (forces - target)[is_up(states)].square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 10.0)
            optimizer.step()
            schedule.step()
        upright = is_up(roll_out(policy, gain, 0.0, 256, 500)[-1]).float().mean()
        print(f"round {index + 1}: loss {loss.item():.3f}, {upright:.0%} up after 10 s")
    return policy


def listed(tensor: Tensor) -> object:
    """Nested lists, with the nine digits that pin down a 32-bit float."""
    if tensor.dim() == 0:
        return float(f"{tensor.item():.9g}")
    return [listed(item) for item in tensor]


@torch.no_grad()
def describe(policy: Policy) -> dict[str, object]:
    """The policy, with an example that Reflexd replays whenever it loads it."""
    observations = roll_out(policy, expert_gain(), 0.0, 1, 8)[..., :2]
    forces = policy(observations)[0].clamp(-MAX_FORCE, MAX_FORCE)
    weights = policy.state_dict()
    return {
        "format_version": 1,
        "metadata": {
            "input": "cart position in m, pole angle in rad, at 50 Hz",
            "output": "force on the cart in N",
            "source": "examples/cartpole/train.py",
        },
        "inputs": [{"name": "observation", "shape": [2]}],
        "layers": [
            {
                "name": "scale",
                "type": "standardize",
                "parameters": {"mean": [0, 0], "precision": listed(OBSERVATION_SCALE)},
            },
            {
                "name": "memory",
                "type": "gru",
                "hidden": HIDDEN,
                "parameters": {
                    "weights_input": listed(weights["memory.weight_ih_l0"]),
                    "weights_hidden": listed(weights["memory.weight_hh_l0"]),
                    "bias_input": listed(weights["memory.bias_ih_l0"]),
                    "bias_hidden": listed(weights["memory.bias_hh_l0"]),
                },
            },
            {
                "name": "head",
                "type": "combination",
                "out": 1,
                "parameters": {
                    "weights": listed(weights["head.weight"] * FORCE_SCALE),
                    "bias": listed(weights["head.bias"] * FORCE_SCALE),
                },
            },
            {
                "name": "limit",
                "type": "bound",
                "parameters": {"lower": [-MAX_FORCE], "upper": [MAX_FORCE]},
            },
        ],
        "outputs": [{"name": "force", "value": "limit"}],
        "example": {
            "steps": len(observations),
            "rows": 1,
            "inputs": {"observation": listed(observations)},
            "outputs": {"force": listed(forces[..., None])},
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the cart-pole policy.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default=Path(__file__).with_name("policy.json"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    text = json.dumps(describe(train()), indent=1)
    # Each row of numbers goes on one line.
    text = re.sub(r"\[[^][{}]*\]", lambda row: json.dumps(json.loads(row[0])), text)
    Path(arguments.out).write_text(text + "\n")


if __name__ == "__main__":
    main()
