"""Records two rounds of PPO in PyTorch, for four policies, in torch_ppo.json.

python tests/data/record_ppo.py

A round is three Adam steps of each network on the whole batch. In the second round,
some episodes still act with the first weights.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import torch
from record_torch import Json, draw, pack
from record_training import Weights, apply, linear
from torch import Tensor
from torch.distributions import Categorical, Normal

GAMMA, LAMBDA, CLIP, ENTROPY, RATE, EPOCHS = 0.9, 0.8, 0.2, 0.01, 0.02, 3
# A smaller one would magnify the rounding of gradients that are exactly 0.
EPSILON = 1e-3
INPUTS, HIDDEN, ACTIONS, CHOICES = 3, 4, 2, [2, 3]
# Each episode's length and end. The third step of the first is overridden.
EPISODES = [(7, "terminated"), (5, "final"), (6, "truncated"), (1, "final")]


def split_mix(state: int) -> Iterator[int]:
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def uniforms(key: int) -> Iterator[float]:
    """Those behind the noise of the layer named "sample", as in keyed_noise.cc."""
    stream = 0
    for byte in b"sample":
        stream = next(split_mix(stream)) ^ byte
    mixed = next(split_mix(next(split_mix(key)) ^ next(split_mix(stream))))
    return (((bits >> 41) + 0.5) / 2**23 for bits in split_mix(mixed))


class Policy:
    def __init__(self, name: str) -> None:
        self.name = name
        self.discrete = name == "discrete"
        self.state_size = {"recurrent": HIDDEN, "last_action": ACTIONS}.get(name, 0)
        outputs = sum(CHOICES) if self.discrete else ACTIONS
        inputs = INPUTS + (ACTIONS if name == "last_action" else 0)
        self.weights = linear("a", HIDDEN, inputs) | linear("b", outputs, HIDDEN)
        self.layers: list[Json] = [{"type": "dense", "name": "a", "out": HIDDEN}]
        self.layers += [{"type": "activation", "function": "tanh"}]
        if name == "last_action":
            self.layers.insert(0, {"type": "concat", "inputs": ["input", "last"]})
        if name == "recurrent":
            self.layers += [{"type": "gru", "name": "cell", "hidden": HIDDEN}]
            for kind, shape in [("weights", [HIDDEN]), ("bias", [])]:
                for side in ["input", "hidden"]:
                    self.weights[f"cell.{kind}_{side}"] = draw(3 * HIDDEN, *shape)
        self.layers += [{"type": "dense", "name": "b", "out": outputs}]
        sample: Json = {"type": "sample", "name": "sample"}
        if self.discrete:
            sample |= {"distribution": "categorical", "choices": CHOICES}
        else:
            squashed = "squashed_" if name == "last_action" else ""
            sample |= {"distribution": squashed + "gaussian"}
            self.weights["sample.log_stddev"] = draw(ACTIONS) - 0.5
        self.layers += [sample]

    def forward(self, w: Weights, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The means or logits, and the hidden values."""
        if self.name == "last_action":
            x = torch.cat([x, state])
        h = apply(w, "a", x).tanh()
        if self.name == "recurrent":
            cell = [w[name] for name in w if name.startswith("cell.")]
            h = torch.gru_cell(h[None], state[None], *cell)[0]
        return apply(w, "b", h), h

    def next_state(self, hidden: Tensor, choice: Tensor) -> Tensor:
        return choice.tanh() if self.name == "last_action" else hidden

    def choose(self, w: Weights, centers: Tensor, key: int) -> Tensor:
        unit = uniforms(key)
        if self.discrete:
            gumbel = torch.tensor([-math.log(-math.log(next(unit))) for _ in centers])
            return torch.stack([x.argmax() for x in (centers + gumbel).split(CHOICES)])
        radius, angle = math.sqrt(-2 * math.log(next(unit))), 2 * math.pi * next(unit)
        noise = radius * torch.tensor([math.cos(angle), math.sin(angle)])
        return centers + noise * w["sample.log_stddev"].exp()

    def judge(self, w: Weights, centers: Tensor, choice: Tensor) -> Tensor:
        """The choice's log-probability, and the entropy."""
        if self.discrete:
            groups = [Categorical(logits=x) for x in centers.split(CHOICES)]
        else:
            groups = list(map(Normal, centers, w["sample.log_stddev"].exp()))
        pairs = zip(groups, choice, strict=True)
        return sum(torch.stack([d.log_prob(x), d.entropy()]) for d, x in pairs)


@dataclass
class Step:
    observation: Tensor
    state: Tensor
    choice: Tensor
    acting: Tensor  # The choice's log-probability.
    reward: float
    overridden: bool
    advantage: float = 0


def value(w: Weights, x: Tensor) -> Tensor:
    return apply(w, "d", apply(w, "c", x).tanh())[..., 0]


def optimize(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
    optimizer.step()
    return float(norm)


class Ppo:
    def __init__(self, policy: Policy, critic: Weights) -> None:
        self.policy = policy
        self.revisions = [policy.weights]
        self.actor, self.critic = (
            {name: x.clone().requires_grad_() for name, x in weights.items()}
            for weights in [policy.weights, critic]
        )
        self.actor_adam, self.critic_adam = (
            torch.optim.Adam(weights.values(), RATE, eps=EPSILON)
            for weights in [self.actor, self.critic]
        )
        self.all_returns: list[Tensor] = []
        self.first_outputs = torch.empty(0)

    def act(self, robot: int, revision: int, transitions: list[Json]) -> list[Step]:
        policy, w = self.policy, self.revisions[revision]
        length, end = EPISODES[robot]
        state, steps = torch.zeros(policy.state_size), []
        for t in range(length):
            x, key = draw(INPUTS, bound=2), int(torch.randint(2**40, ()))
            centers, hidden = policy.forward(w, x, state)
            choice = policy.choose(w, centers, key)
            acting = policy.judge(w, centers, choice)[0]
            reward, overridden = float(draw(1, bound=3)), (robot, t) == (0, 2)
            steps.append(Step(x, state, choice, acting, reward, overridden))
            state = policy.next_state(hidden, choice)
            transitions.append(
                {"robot": robot, "step": t, "revision": revision, "key": key}
                | {"observation": x.tolist(), "reward": reward}
                | {"overridden": overridden, "end": end if t == length - 1 else ""}
                | {"final": []}
            )
        return steps

    def rescaled(self, outputs: Tensor) -> Tensor:
        """The critic's outputs in the units of the returns so far."""
        if not self.all_returns:
            return outputs
        first, returns = self.first_outputs, torch.cat(self.all_returns)
        standard = (outputs - first.mean()) / first.std(correction=0)
        return returns.mean() + standard * returns.std(correction=0)

    def estimate(self, steps: list[Step], end: str, final: Tensor) -> None:
        values = self.rescaled(
            value(self.critic, torch.stack([s.observation for s in steps] + [final]))
        ).tolist()
        values[-1] = {"terminated": 0, "truncated": values[-2]}.get(end, values[-1])
        advantage = 0.0
        for t, step in reversed(list(enumerate(steps))):
            delta = step.reward + GAMMA * values[t + 1] - values[t]
            advantage = 0 if step.overridden else delta + GAMMA * LAMBDA * advantage
            step.advantage = advantage

    def judge_all(self, episodes: list[list[Step]], unrolls: bool) -> Tensor:
        results = []
        for steps in episodes:
            state = None
            for step in steps:
                if step.overridden:
                    state = None
                    continue
                start = state if unrolls and state is not None else step.state
                centers, h = self.policy.forward(self.actor, step.observation, start)
                results.append(self.policy.judge(self.actor, centers, step.choice))
                state = self.policy.next_state(h, step.choice)
        return torch.stack(results).T

    def round(self) -> Json:
        transitions: list[Json] = []
        episodes = []
        for robot, (_, end) in enumerate(EPISODES):
            revision = 0 if robot % 2 else len(self.revisions) - 1
            episodes.append(self.act(robot, revision, transitions))
            final = draw(INPUTS, bound=2)
            transitions[-1]["final"] = final.tolist() if end == "final" else []
            self.estimate(episodes[-1], end, final)
        rows = [step for steps in episodes for step in steps if not step.overridden]
        x = torch.stack([step.observation for step in rows])
        advantages = torch.tensor([step.advantage for step in rows])
        outputs = value(self.critic, x).detach()
        returns = self.rescaled(outputs) + advantages
        if not self.all_returns:
            self.first_outputs = outputs
        self.all_returns.append(returns)

        first = self.judge_all(episodes, unrolls=False)[0].detach()
        importance = (first - torch.stack([step.acting for step in rows])).exp()
        advantages = (advantages - advantages.mean()) / advantages.std()
        advantages *= importance.clamp(max=2)
        figures, clipped = [], 0
        for _ in range(EPOCHS):
            log_probability, entropy = self.judge_all(episodes, unrolls=True)
            ratio = (log_probability - first).exp()
            gains = advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP)
            clipped += int((gains[1] < gains[0]).sum())
            loss = -torch.minimum(*gains).mean()
            norm = optimize(self.actor_adam, loss - ENTROPY * entropy.mean())
            errors = self.rescaled(value(self.critic, x)) - returns
            critic_loss = (errors**2).mean() / torch.cat(self.all_returns).var(False)
            optimize(self.critic_adam, critic_loss)
            figures.append(
                [loss.item(), critic_loss.item(), norm, entropy.mean().item()]
            )
        self.revisions.append({k: x.detach().clone() for k, x in self.actor.items()})
        return {
            "transitions": sorted(transitions, key=itemgetter("step")),
            "clipped": clipped,
            "figures": pack(torch.tensor(figures).mean(0))["values"],
            "weights": {name: pack(x)["values"] for name, x in self.actor.items()},
        }


def describe(layers: list[Json], weights: Weights) -> Json:
    for layer in layers:
        prefix = f"{layer.get('name')}."
        layer["parameters"] = {
            name.removeprefix(prefix): pack(x)["values"]
            for name, x in weights.items()
            if name.startswith(prefix)
        }
    return {"inputs": [{"shape": [INPUTS]}], "layers": layers}


def record(name: str) -> Json:
    policy = Policy(name)
    described = describe(policy.layers, policy.weights)
    if name == "last_action":
        described["states"] = [{"name": "last", "shape": [ACTIONS], "next": "sample"}]
    critic = linear("c", HIDDEN, INPUTS) | linear("d", 1, HIDDEN)
    layers: list[Json] = [
        {"type": "dense", "name": "c", "out": HIDDEN},
        {"type": "activation", "function": "tanh"},
        {"type": "dense", "name": "d", "out": 1},
    ]
    ppo = Ppo(policy, critic)
    rounds = [ppo.round(), ppo.round()]
    assert any(each["clipped"] for each in rounds), "the clip must take part"
    return {
        "name": name,
        "policy": described,
        "critic": describe(layers, critic),
        "rounds": rounds,
    }


def main() -> None:
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    names = ["continuous", "discrete", "recurrent", "last_action"]
    lines = ",\n".join(json.dumps(record(n), separators=(",", ":")) for n in names)
    text = f'{{"torch": "{torch.__version__}", "cases": [\n{lines}\n]}}\n'
    Path(__file__).with_name("torch_ppo.json").write_text(text)


if __name__ == "__main__":
    main()
