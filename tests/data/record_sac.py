"""Records three of PyTorch's SAC updates on one batch in torch_sac.json.

The losses are those of Stable-Baselines3's SAC.

python tests/data/record_sac.py
"""

import json
from pathlib import Path

import torch
from record_torch import Json, draw, pack
from record_training import Weights, apply, linear
from torch import Tensor
from torch.distributions import Normal, TanhTransform
from torch.nn import functional as F

ROWS, FEATURES, ACTIONS, WIDTH = 9, 4, 2, 18
RATE, TAU, TARGET_ENTROPY, LOG_ALPHA = 0.01, 0.25, -2.0, -1.0


def critic_weights() -> Weights:
    weights: Weights = {}
    for name in ("first", "second"):
        weights |= linear(f"{name}_0", WIDTH, FEATURES + ACTIONS)
        weights |= linear(f"{name}_1", WIDTH, WIDTH)
        weights |= linear(f"{name}_out", 1, WIDTH)
    return weights


def judge(w: Weights, observations: Tensor, actions: Tensor) -> Tensor:
    values = []
    for name in ("first", "second"):
        x = torch.cat([observations, actions], 1)
        for layer in range(2):
            x = F.relu(F.layer_norm(apply(w, f"{name}_{layer}", x), [WIDTH]))
        values.append(apply(w, f"{name}_out", x))
    return torch.cat(values, 1)


def act(w: Weights, observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    hidden = torch.tanh(apply(w, "hidden_out", observations))
    stddev = apply(w, "log_stddev_out", hidden).clamp(-20, 2).exp()
    normal = Normal(apply(w, "mean_out", hidden), stddev)
    sample = normal.loc + stddev * noise
    actions = torch.tanh(sample)
    slope = TanhTransform().log_abs_det_jacobian(sample, actions)
    return actions, (normal.log_prob(sample) - slope).sum(1)


def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    return float(loss.item())


def pack_all(tensors: Weights) -> Json:
    return {name: pack(tensor) for name, tensor in tensors.items()}


def main() -> None:
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    actor = linear("hidden_out", WIDTH, FEATURES)
    actor |= linear("mean_out", ACTIONS, WIDTH)
    actor |= linear("log_stddev_out", ACTIONS, WIDTH)
    critics, targets = critic_weights(), critic_weights()
    batch = {
        "observations": draw(ROWS, FEATURES, bound=2),
        "successors": draw(ROWS, FEATURES, bound=2),
        "actions": draw(ROWS, ACTIONS),
        "rewards": draw(ROWS, bound=2),
        "discounts": (torch.arange(ROWS) % 4 > 0) * (63 / 64),
        "noise": draw(ROWS, ACTIONS, bound=2),
        "next_noise": draw(ROWS, ACTIONS, bound=2),
    }
    networks = {"actor": actor, "critics": critics, "targets": targets}
    updates: list[dict[str, float]] = []
    record: Json = {
        "torch": torch.__version__,
        "rate": RATE,
        "tau": TAU,
        "target_entropy": TARGET_ENTROPY,
        "log_alpha": LOG_ALPHA,
        "batch": pack_all(batch),
        "before": {name: pack_all(weights) for name, weights in networks.items()},
        "updates": updates,
    }

    log_alpha = torch.tensor(LOG_ALPHA)
    actor_adam, critic_adam, alpha_adam = (
        torch.optim.Adam([x.requires_grad_() for x in tensors], RATE)
        for tensors in (actor.values(), critics.values(), [log_alpha])
    )
    seen = batch["observations"]
    for _ in range(3):
        alpha = log_alpha.exp().item()
        with torch.no_grad():
            later, log_p = act(actor, batch["successors"], batch["next_noise"])
            value = judge(targets, batch["successors"], later).amin(1) - alpha * log_p
            y = batch["rewards"] + batch["discounts"] * value
        errors = judge(critics, seen, batch["actions"]) - y[:, None]
        update = {"critic_loss": step(critic_adam, errors.square().mean(0).sum() / 2)}
        actions, log_p = act(actor, seen, batch["noise"])
        loss = (alpha * log_p - judge(critics, seen, actions).amin(1)).mean()
        update["policy_loss"] = step(actor_adam, loss)
        step(alpha_adam, -(log_alpha * (log_p.detach() + TARGET_ENTROPY)).mean())
        update["log_alpha"] = log_alpha.item()
        for name, target in targets.items():
            target.lerp_(critics[name].detach(), TAU)
        updates.append(update)

    record["after"] = {"actor": pack_all(actor), "critics": pack_all(critics)}
    record["target_values"] = pack(judge(targets, seen, batch["actions"]))
    text = json.dumps(record, separators=(",", ":"))
    Path(__file__).with_name("torch_sac.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
