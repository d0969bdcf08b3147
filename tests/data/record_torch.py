"""Records PyTorch's output for every layer and activation in torch_layers.json.

Run it after adding a case: python tests/data/record_torch.py
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Case = dict[str, object]

STEPS, ROWS, FEATURES, HIDDEN = 5, 2, 3, 4


def draw(*shape: int, bound: float = 1.0) -> Tensor:
    """Multiples of 1/64, which are short in print and exact in float32."""
    return ((torch.rand(shape) * 2 - 1) * bound * 64).round() / 64


def pack(tensor: Tensor) -> dict[str, object]:
    values = [float(f"{x:.9g}") for x in tensor.flatten().tolist()]
    return {"shape": list(tensor.shape), "values": values}


def case(
    name: str,
    layer: Mapping[str, object],
    x: Tensor,
    y: Tensor,
    **parameters: Tensor,
) -> Case:
    """`x` and `y` are [steps, rows, ...]."""
    return {
        "name": name,
        "layer": layer,
        "parameters": {key: pack(value) for key, value in parameters.items()},
        "input": pack(x),
        "output": pack(y),
    }


def fast_tanh(x: Tensor) -> Tensor:
    c = x.clamp(-3, 3)
    return c * (27 + c * c) / (27 + 9 * c * c)


def gelu_rltools(x: Tensor) -> Tensor:
    scale = 1 / math.sqrt(2 * math.pi)
    return x / 2 * (1 + torch.tanh(scale * (x + 0.044715 * x * x * x)))


def activations() -> Iterator[Case]:
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "identity": torch.clone,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "relu": F.relu,
        "softmax": lambda x: F.softmax(x, dim=-1),
        "elu": F.elu,
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "gelu_rltools": gelu_rltools,
        "fast_tanh": fast_tanh,
    }
    edges = torch.tensor([-1000, -20, -3, -(2**-12), 0, 3, 20, 1000])
    x = torch.stack([edges, draw(8, bound=4), draw(8)]).reshape(1, 1, 3, 8)
    for name, function in functions.items():
        yield case(name, {"type": "activation", "function": name}, x, function(x))
    layer = {"type": "activation", "function": "elu", "alpha": 0.5}
    yield case("elu_alpha", layer, x, F.elu(x, alpha=0.5))


def stateless() -> Iterator[Case]:
    x = draw(1, ROWS, 2, 4, bound=2)
    w, b = draw(3, 4), draw(3)
    dense = {"type": "combination", "out": 3}
    yield case("combination", dense, x, F.linear(x, w, b), weights=w, bias=b)
    yield case("no_bias", {**dense, "bias": False}, x, F.linear(x, w), weights=w)

    lower, upper = -draw(4).abs(), draw(4).abs()
    y = torch.clamp(x, lower, upper)
    yield case("bound", {"type": "bound"}, x, y, lower=lower, upper=upper)

    mean, precision = draw(4), torch.tensor([0.5, 0, 3, 1.25])
    y = (x - mean) * torch.where(precision == 0, 1, precision)
    layer = {"type": "standardize"}
    yield case("standardize", layer, x, y, mean=mean, precision=precision)

    y = torch.tanh(x.chunk(2, dim=-1)[0])
    yield case("sample_and_squash", {"type": "sample_and_squash"}, x, y)


def randomize(module: nn.Module) -> dict[str, Tensor]:
    names = ["weights_input", "weights_hidden", "bias_input", "bias_hidden"]
    for parameter in module.parameters():
        parameter.copy_(draw(*parameter.shape))
    return dict(zip(names, module.parameters(), strict=True))


def fast_gru(x: Tensor, h: Tensor, p: Mapping[str, Tensor]) -> Tensor:
    outputs = []
    for step in x:
        a = F.linear(step, p["weights_input"], p["bias_input"]).chunk(3, dim=-1)
        u = F.linear(h, p["weights_hidden"], p["bias_hidden"]).chunk(3, dim=-1)
        r = fast_tanh((a[0] + u[0]) / 2) / 2 + 0.5
        z = fast_tanh((a[1] + u[1]) / 2) / 2 + 0.5
        h = (1 - z) * fast_tanh(a[2] + r * u[2]) + z * h
        outputs.append(h)
    return torch.stack(outputs)


def recurrent() -> Iterator[Case]:
    x = draw(STEPS, ROWS, FEATURES, bound=3)
    h, c = draw(HIDDEN), draw(HIDDEN)
    h0, c0 = h.repeat(1, ROWS, 1), c.repeat(1, ROWS, 1)

    gru = nn.GRU(FEATURES, HIDDEN)
    p = randomize(gru)
    layer = {"type": "gru", "hidden": HIDDEN}
    yield case("gru", layer, x, gru(x, h0)[0], initial_h=h, **p)
    y = fast_gru(x, h0[0], p)
    yield case("gru_fast_tanh", {**layer, "fast_tanh": True}, x, y, initial_h=h, **p)

    lstm = nn.LSTM(FEATURES, HIDDEN)
    p = randomize(lstm)
    layer = {"type": "lstm", "hidden": HIDDEN}
    yield case("lstm", layer, x, lstm(x, (h0, c0))[0], initial_h=h, initial_c=c, **p)


def main() -> None:
    torch.manual_seed(1)
    with torch.no_grad():
        cases = [*activations(), *stateless(), *recurrent()]
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in cases)
    text = f'{{"torch": "{torch.__version__}", "cases": [\n{lines}\n]}}\n'
    Path(__file__).with_name("torch_layers.json").write_text(text)


if __name__ == "__main__":
    main()
