"""Records 100 of PyTorch's optimizer steps for five models in torch_training.json.

python tests/data/record_training.py
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from record_torch import Json, draw, pack
from torch import Tensor
from torch.nn import functional as F

STEPS = 100
Weights = dict[str, Tensor]


@dataclass
class Model:
    """`row_losses` takes the weights and a batch, with sequences on axis 1."""

    name: str
    layers: list[Json]
    weights: Weights
    data: dict[str, Tensor]
    loss: str
    row_losses: Callable[[Weights, dict[str, Tensor]], Tensor]
    settings: dict[str, float] = field(default_factory=dict)
    frozen: str = ""


def linear(name: str, out: int, features: int, bias: bool = True) -> Weights:
    weights = {f"{name}.weights": draw(out, features, bound=features**-0.5)}
    return weights | ({f"{name}.bias": draw(out, bound=0.25)} if bias else {})


def apply(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, w[f"{name}.weights"], w.get(f"{name}.bias"))


def norm(name: str, features: int) -> Weights:
    gamma = 1 + draw(features, bound=0.25)
    return {f"{name}.gamma": gamma, f"{name}.beta": draw(features, bound=0.25)}


def mlp() -> Model:
    def losses(w: Weights, batch: dict[str, Tensor]) -> Tensor:
        hidden = torch.tanh(apply(w, "b", F.elu(apply(w, "a", batch["input"]))))
        y = apply(w, "c", hidden)
        return F.mse_loss(y, batch["output"], reduction="none").mean(-1)

    layers: list[Json] = [
        {"type": "dense", "name": "a", "out": 9, "activation": "elu"},
        {"type": "dense", "name": "b", "out": 7, "activation": "tanh"},
        {"type": "dense", "name": "c", "out": 3},
    ]
    weights = linear("a", 9, 5) | linear("b", 7, 9) | linear("c", 3, 7)
    data = {"input": draw(1, 22, 5, bound=2), "output": draw(1, 22, 3)}
    data["weights"] = draw(1, 22).abs() + 0.25
    settings = {"batch_size": 5, "accumulate": 2, "warmup_steps": 10, "cosine": 1.0}
    return Model("mlp", layers, weights, data, "mse", losses, settings, frozen="b")


def recurrent(kind: str) -> Model:
    names = ["weights_input", "weights_hidden", "bias_input", "bias_hidden"]
    gates, window = (3, 3) if kind == "gru" else (4, 6)
    carried: list[Tensor] = []

    def losses(w: Weights, batch: dict[str, Tensor]) -> Tensor:
        cell = [w[f"cell.{name}"] for name in names]
        if batch["first"].all():
            carried[:] = [torch.zeros(batch["input"].shape[1], 6)] * 2
        h, c = carried
        seen = []
        for x, reset in zip(batch["input"], batch["resets"], strict=True):
            h, c = h * (1 - reset[:, None]), c * (1 - reset[:, None])
            if kind == "gru":
                h = torch.gru_cell(x, h, *cell)
            else:
                h, c = torch.lstm_cell(x, (h, c), *cell)
            seen.append(h)
        carried[:] = [h.detach(), c.detach()]
        y, target = apply(w, "head", torch.stack(seen)), batch["output"]
        if kind == "gru":
            return F.huber_loss(y, target, reduction="none").mean(-1)
        mean, log_deviation = y.chunk(2, -1)
        variance = (2 * log_deviation).exp()
        return F.gaussian_nll_loss(mean, target, variance, reduction="none").mean(-1)

    out = 2 if kind == "gru" else 4
    layers: list[Json] = [
        {"type": kind, "name": "cell", "hidden": 6},
        {"type": "dense", "name": "head", "out": out},
    ]
    sizes = [(gates * 6, 3), (gates * 6, 6), (gates * 6,), (gates * 6,)]
    weights = linear("head", out, 6)
    for name, size in zip(names, sizes, strict=True):
        weights[f"cell.{name}"] = draw(*size, bound=0.4)
    data = {"input": draw(6, 8, 3, bound=2), "output": draw(6, 8, 2, bound=2)}
    data["resets"] = (torch.rand(6, 8) < 0.15).double()
    data["mask"] = (torch.rand(6, 8) < 0.8).double()
    settings = {"batch_size": 4, "window": window, "clip_norm": 0.2}
    loss = "huber" if kind == "gru" else "gaussian_nll"
    return Model(kind, layers, weights, data, loss, losses, settings)


def cnn() -> Model:
    def losses(w: Weights, batch: dict[str, Tensor]) -> Tensor:
        x = batch["input"][0].movedim(-1, 1)
        x = F.conv2d(x, w["conv.weights"].movedim(-1, 1), padding=1)
        statistics = w["norm.running_mean"], w["norm.running_var"]
        x = F.batch_norm(x, *statistics, w["norm.gamma"], w["norm.beta"], True)
        x = F.avg_pool2d(F.max_pool2d(F.relu(x), 2), 2, 1)
        y = apply(w, "head", x.movedim(1, -1).flatten(1))
        return F.cross_entropy(y, batch["output"][0].long(), reduction="none")[None]

    window: Json = {"filters": 4, "kernel": 3, "padding": 1, "bias": False}
    layers: list[Json] = [
        {"type": "convolution", "name": "conv", **window},
        {"type": "batch_norm", "name": "norm", "activation": "relu"},
        {"type": "pool", "name": "largest", "kernel": 2},
        {"type": "pool", "name": "mean", "kernel": 2, "stride": 1, "method": "average"},
        {"type": "flat", "name": "flat"},
        {"type": "dense", "name": "head", "out": 3},
    ]
    weights = {"conv.weights": draw(4, 3, 3, 2, bound=0.4)} | norm("norm", 4)
    weights |= {"norm.running_mean": torch.zeros(4), "norm.running_var": torch.ones(4)}
    weights |= linear("head", 3, 16)
    data = {"input": draw(1, 12, 6, 6, 2), "output": torch.randint(3, (1, 12))}
    return Model(
        "cnn", layers, weights, data, "cross_entropy", losses, {"batch_size": 6}
    )


def transformer() -> Model:
    def losses(w: Weights, batch: dict[str, Tensor]) -> Tensor:
        def normed(name: str, x: Tensor) -> Tensor:
            return F.layer_norm(x, [8], w[f"{name}.gamma"], w[f"{name}.beta"])

        angles = torch.arange(4)[:, None] / 10000 ** (torch.arange(4) / 4)
        x = F.embedding(batch["input"][0].long(), w["x.weights"])
        x = x + torch.cat([angles.sin(), angles.cos()], 1)
        heads = [
            apply(w, name, normed("n", x)).unflatten(-1, (2, 4)).transpose(1, 2)
            for name in "qkv"
        ]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + apply(w, "o", mixed.transpose(1, 2).flatten(2))
        x = x + apply(w, "down", F.gelu(apply(w, "up", normed("m", x))))
        y = apply(w, "head", x).transpose(1, 2)
        each = F.cross_entropy(y, batch["output"][0].long(), reduction="none")
        return each.mean(-1)[None]

    table: Json = {"vocabulary": 5, "dim": 8, "positional": "halves"}
    heads: Json = {"type": "multi_head_projection", "heads": 2, "inputs": ["n"]}
    layers: list[Json] = [
        {"type": "embedding_lookup", "name": "x", **table},
        {"type": "layer_norm", "name": "n"},
        {**heads, "name": "q"},
        # A key's bias has no gradient but rounding, which Adam would amplify.
        {**heads, "name": "k", "bias": False},
        {**heads, "name": "v"},
        {"type": "attention", "name": "mix", "inputs": list("qkv"), "causal": True},
        {"type": "merge", "name": "merged"},
        {"type": "dense", "name": "o", "out": 8},
        {"type": "add", "name": "first", "inputs": ["x", "o"]},
        {"type": "layer_norm", "name": "m"},
        {"type": "dense", "name": "up", "out": 12, "activation": "gelu"},
        {"type": "dense", "name": "down", "out": 8},
        {"type": "add", "name": "second", "inputs": ["first", "down"]},
        {"type": "dense", "name": "head", "out": 5},
    ]
    weights = {"x.weights": draw(5, 8)} | norm("n", 8) | norm("m", 8)
    for name in "qkvo":
        weights |= linear(name, 8, 8, bias=name != "k")
    weights |= linear("up", 12, 8) | linear("down", 8, 12) | linear("head", 5, 8)
    data = {name: torch.randint(5, (1, 12, 4)) for name in ["input", "output"]}
    size = {"batch_size": 4.0}
    return Model("transformer", layers, weights, data, "cross_entropy", losses, size)


def groups_of_batches(model: Model) -> Iterator[list[dict[str, Tensor]]]:
    """Each step's batches, epoch after epoch, in the data's own order."""
    steps, count = model.data["input"].shape[:2]
    size = int(model.settings["batch_size"])
    window = int(model.settings.get("window", 1))
    group = int(model.settings.get("accumulate", 1))
    batches = [
        {k: v[t : t + window, n : n + size] for k, v in model.data.items()}
        | {"first": torch.tensor(t == 0)}
        for n in range(0, count, size)
        for t in range(0, steps, window)
    ]
    while True:
        yield from (batches[i : i + group] for i in range(0, len(batches), group))


def train(model: Model, optimizer_name: str) -> Json:
    w = {name: value.clone() for name, value in model.weights.items()}
    trained = [
        value.requires_grad_()
        for name, value in w.items()
        if "running" not in name and name.split(".")[0] != model.frozen
    ]
    options = {
        "SGD": {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01},
        "Adam": {"lr": 0.003, "weight_decay": 0.001},
        "AdamW": {"lr": 0.003, "weight_decay": 0.1},
    }[optimizer_name]
    optimizer = getattr(torch.optim, optimizer_name)(trained, **options)
    warmup = model.settings.get("warmup_steps", 0)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        turn = math.pi * (step - warmup) / (STEPS - warmup)
        return (1 + math.cos(turn)) / 2 if "cosine" in model.settings else 1

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    losses, norms = [], []
    for _, group in zip(range(STEPS), groups_of_batches(model), strict=False):
        optimizer.zero_grad()
        total = 0.0
        for batch in group:
            each = model.row_losses(w, batch)
            share = (
                torch.ones_like(each) * batch.get("weights", 1) * batch.get("mask", 1)
            )
            loss = (each * share).sum() / share.sum() / len(group)
            loss.backward()
            total += loss.item()
        limit = model.settings.get("clip_norm", math.inf)
        norms.append(torch.nn.utils.clip_grad_norm_(trained, limit).item())
        losses.append(total)
        optimizer.step()
        schedule.step()
    return {
        "optimizer": optimizer_name,
        **options,
        "losses": pack(torch.tensor(losses)),
        "norms": pack(torch.tensor(norms)),
        "weights": {name: pack(value) for name, value in w.items()},
    }


def describe(model: Model) -> Json:
    layers = []
    for layer in model.layers:
        own = {
            name.split(".")[1]: pack(value)["values"]
            for name, value in model.weights.items()
            if name.split(".")[0] == layer["name"]
        }
        layers.append({**layer, "parameters": own})
    shape = list(model.data["input"].shape[2:])
    return {
        "name": model.name,
        "model": {"inputs": [{"shape": shape}], "layers": layers},
        "data": {name: pack(value) for name, value in model.data.items()},
        "loss": model.loss,
        "frozen": model.frozen,
        "settings": model.settings,
        "runs": [train(model, name) for name in ["SGD", "Adam", "AdamW"]],
    }


def main() -> None:
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    models = [mlp(), recurrent("gru"), recurrent("lstm"), cnn(), transformer()]
    lines = ",\n".join(json.dumps(describe(m), separators=(",", ":")) for m in models)
    text = f'{{"torch": "{torch.__version__}", "cases": [\n{lines}\n]}}\n'
    Path(__file__).with_name("torch_training.json").write_text(text)


if __name__ == "__main__":
    main()
