"""Records PyTorch's results and gradients for every layer in torch_layers.json.

Run it after adding a case: python tests/data/record_torch.py
PyTorch computes in float64 here, on values that are exact in float32.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Json = dict[str, object]
Function = Callable[..., Tensor | Sequence[Tensor]]

ROWS, STEPS = 2, 5
BUFFERS = {"lower", "upper", "mean", "precision", "min", "max", "std"}


def draw(*shape: int, bound: float = 1.0) -> Tensor:
    """Multiples of 1/64, which are short in print and exact in float32."""
    return ((torch.rand(shape) * 2 - 1) * bound * 64).round() / 64


def rows(*shape: int, bound: float = 2.0) -> Tensor:
    return draw(ROWS, *shape, bound=bound)


def pack(tensor: Tensor) -> Json:
    values = [float(f"{x:.8g}") for x in tensor.flatten().tolist()]
    return {"shape": list(tensor.shape), "values": values}


def record(
    name: str,
    layers: Sequence[Json],
    inputs: Sequence[Tensor],
    function: Function,
    parameters: Mapping[str, Tensor],
    **extras: object,
) -> Json:
    """Inputs, named a, b and so on, are [steps, rows, ...].

    Parameters are named "<layer>.<parameter>", and `function` takes them after the
    inputs. The last layer is the output.
    """
    given = {key: pack(value)["values"] for key, value in parameters.items()}
    watched = {f"input {i}": x.clone() for i, x in enumerate(inputs)}
    watched |= {key: value.clone() for key, value in parameters.items()}
    for key, tensor in watched.items():
        fixed = key.split(".")[-1] in BUFFERS or ".running_" in key
        tensor.requires_grad_(tensor.is_floating_point() and not fixed)
    result = function(*watched.values())
    outputs = [result] if isinstance(result, Tensor) else list(result)
    seeds = [draw(*y.shape) for y in outputs]
    total = torch.stack([(y * dy).sum() for y, dy in zip(outputs, seeds, strict=True)])
    if total.requires_grad:
        total.sum().backward()

    expected = {f"output {i}": y for i, y in enumerate(outputs)}
    for key, tensor in watched.items():
        if tensor.requires_grad:
            gradient = tensor * 0 if tensor.grad is None else tensor.grad
            expected[key.replace(".initial_", ".")] = gradient
        elif ".running_" in key:
            expected[f"new {key}"] = tensor

    names = [chr(ord("a") + i) for i in range(len(inputs))]
    described = []
    for layer in layers:
        prefix = f"{layer.get('name', 'it')}."
        own = {k[len(prefix) :]: v for k, v in given.items() if k.startswith(prefix)}
        described.append({"name": "it", "inputs": names, **layer, "parameters": own})
    last = described[-1]["name"]
    model = {
        "inputs": [
            {"name": port, "shape": list(x.shape[2:])}
            for port, x in zip(names, inputs, strict=True)
        ],
        "layers": described,
        "outputs": [
            {"name": f"y{i}", "value": f"{last}:{i}" if i else last}
            for i in range(len(outputs))
        ],
    }
    return {
        "name": name,
        "model": model,
        "inputs": [pack(x) for x in inputs],
        "output_gradients": [pack(dy) for dy in seeds],
        "expected": {key: pack(value) for key, value in expected.items()},
        **extras,
    }


def one_step(function: Function, count: int) -> Function:
    """Hides the step axis of the first `count` arguments and of the results."""

    def wrapped(*arguments: Tensor) -> list[Tensor]:
        result = function(*(x[0] for x in arguments[:count]), *arguments[count:])
        return [y[None] for y in ([result] if isinstance(result, Tensor) else result)]

    return wrapped


def case(
    name: str, layer: Json, inputs: Sequence[Tensor], f: Function, **weights: Tensor
) -> Json:
    """One layer without state, whose type defaults to the name's first word."""
    layer = {"type": name.split()[0], **layer}
    named = {f"it.{key}": value for key, value in weights.items()}
    extras = {"training": True} if "training" in name else {}
    steps = [x[None] for x in inputs]
    return record(name, [layer], steps, one_step(f, len(inputs)), named, **extras)


def fast_tanh(x: Tensor) -> Tensor:
    c = x.clamp(-3, 3)
    return c * (27 + c * c) / (27 + 9 * c * c)


def gelu_rltools(x: Tensor) -> Tensor:
    scale = 1 / math.sqrt(2 * math.pi)
    return x / 2 * (1 + torch.tanh(scale * (x + 0.044715 * x * x * x)))


def activations() -> Iterator[Json]:
    special: dict[str, Function] = {
        "identity": torch.clone,
        "softmax": lambda x: F.softmax(x, dim=-1),
        "log_softmax": lambda x: F.log_softmax(x, dim=-1),
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "gelu_rltools": gelu_rltools,
        "fast_tanh": fast_tanh,
        "hard_sigmoid": F.hardsigmoid,
        "hard_swish": F.hardswish,
        "negate": torch.neg,
    }
    plain = "sigmoid tanh relu leaky_relu elu gelu silu mish selu softplus softsign"
    plain += " abs sign erf sin cos atan floor ceil trunc round"
    edges = torch.tensor([-20, -3.5, -2.5, -(2**-12), 0, 0.5, 3.5, 20])
    wide = torch.stack([edges, draw(8, bound=2.9)])
    unit = rows(5, bound=0.9)
    domains = {"exp": rows(5), "tan": unit, "asin": unit, "acos": unit}
    domains |= dict.fromkeys(["log", "sqrt"], rows(5).abs() + 0.125)
    for name in [*special, *plain.split(), *domains]:
        f = special.get(name) or getattr(F, name, None) or getattr(torch, name)
        layer: Json = {"type": "activation", "function": name}
        yield case(name, layer, [domains.get(name, wide)], f)
    options: Json = {"function": "elu", "alpha": 0.5}
    yield case("activation alpha", options, [wide], lambda x: F.elu(x, 0.5))
    huge = torch.tensor([[1000.0, 999.5, -1000]])
    yield case("activation huge", {"function": "softmax"}, [huge], special["softmax"])


def elementwise() -> Iterator[Json]:
    a, b = rows(2, 3), rows(1, 3)
    a[:, 0, 0] = b[:, 0, 0]  # A tie.
    away = b + b.sign() / 2 + 1 / 128
    operations: dict[str, tuple[Function, Tensor, Tensor]] = {
        "add": (torch.add, a, b),
        "subtract": (torch.sub, a, b),
        "multiply": (torch.mul, a, b),
        "divide": (torch.div, a, away),
        "power": (torch.pow, a.abs() + 0.25, b),
        "minimum": (torch.minimum, a, b),
        "maximum": (torch.maximum, a, b),
        "fmod": (torch.fmod, a, away),
        "remainder": (torch.remainder, a, away),
        "less": (torch.lt, a, b),
        "less_equal": (torch.le, a, b),
        "equal": (torch.eq, a, b),
    }
    for name, (f, x, y) in operations.items():
        yield case(f"arithmetic {name}", {"operation": name}, [x, y], f)
    yield case("add", {}, [a, rows(2, 3), a], lambda x, y, z: x + y + z)
    yield case("select", {}, [rows(2, 1) > 0, a, b], torch.where)
    yield case("dropout", {"rate": 0.5}, [a], lambda x: F.dropout(x, 0.5, False))
    yield case("sample_and_squash", {}, [rows(2, 4)], lambda x: x[..., :2].tanh())
    lower, upper = -draw(3).abs(), draw(3).abs()
    yield case("bound", {}, [a], torch.clamp, lower=lower, upper=upper)
    layers: list[Json] = [
        {"type": "constant", "name": "k", "inputs": [], "shape": [3], "trained": True},
        {"type": "arithmetic", "operation": "multiply", "inputs": ["a", "k"]},
    ]
    yield record("constant", layers, [a[None]], torch.mul, {"k.value": draw(3)})


def on_images(function: Function) -> Function:
    """From PyTorch's channels-first to channels-last, for weights too."""

    def wrapped(*arguments: Tensor) -> list[Tensor]:
        y = function(*(x.movedim(-1, 1) if x.dim() > 2 else x for x in arguments))
        return [each.movedim(1, -1) for each in ([y] if isinstance(y, Tensor) else y)]

    return wrapped


def linear_maps() -> Iterator[Json]:
    x, w, b = rows(2, 4), draw(3, 4), draw(3)
    yield case("combination", {"out": 3}, [x], F.linear, weights=w, bias=b)
    yield case("combination bare", {"out": 3, "bias": False}, [x], F.linear, weights=w)
    fused: Json = {"out": 3, "activation": "relu"}
    yield case(
        "combination relu",
        fused,
        [x],
        lambda *p: F.relu(F.linear(*p)),
        weights=w,
        bias=b,
    )
    yield case("matmul", {}, [rows(2, 1, 2, 3), rows(1, 2, 3, 2)], torch.matmul)

    def convolution(name: str, size: list[int], options: Json, f: Function) -> Json:
        """`size` is that of the weights."""
        image = rows(*[5, 4][: len(size) - 2], 4)
        options = {"filters": size[0], "kernel": size[1:-1], **options}
        weights = {"weights": draw(*size), "bias": draw(size[0])}
        return case(f"convolution {name}", options, [image], on_images(f), **weights)

    yield convolution("plain", [2, 3, 2, 4], {}, F.conv2d)
    yield convolution("1d", [2, 3, 4], {"stride": 2}, lambda *p: F.conv1d(*p, 2))
    yield convolution(
        "relu",
        [2, 3, 3, 4],
        {"padding": 1, "stride": 2, "activation": "relu"},
        lambda *p: F.relu(F.conv2d(*p, 2, 1)),
    )
    yield convolution(
        "uneven",
        [4, 2, 2, 2],
        {"groups": 2, "stride": [2, 1], "dilation": [1, 2], "padding": [0, 1, 2, 0]},
        lambda x, *p: F.conv2d(F.pad(x, (2, 0, 0, 1)), *p, (2, 1), 0, (1, 2), 2),
    )
    yield convolution(
        "depthwise",
        [4, 3, 3, 1],
        {"groups": 4, "stride": 2, "padding": "same"},
        lambda x, *p: F.conv2d(F.pad(x, (0, 1, 1, 1)), *p, 2, 0, 1, 4),
    )


def norms() -> Iterator[Json]:
    x = rows(3, 4)
    affine = {"gamma": draw(4), "beta": draw(4)}
    running = {"running_mean": draw(4), "running_var": draw(4).abs() + 0.5}

    def batch_norm(training: bool) -> Function:
        return on_images(lambda x, g, b, m, v: F.batch_norm(x, m, v, g, b, training))

    yield case("batch_norm", {}, [x], batch_norm(False), **affine, **running)
    yield case("batch_norm training", {}, [x], batch_norm(True), **affine, **running)
    yield case("layer_norm", {}, [x], lambda x, *p: F.layer_norm(x, [4], *p), **affine)
    far = torch.tensor([[10000.0, 10001, 10002]])
    yield case(
        "layer_norm far", {"affine": False}, [far], lambda x: F.layer_norm(x, [3])
    )
    yield case(
        "standardize",
        {},
        [x],
        lambda x, mean, p: (x - mean) * torch.where(p == 0, 1, p),
        mean=draw(4),
        precision=torch.tensor([0.5, 0, 3, 1.25]),
    )


def scalings() -> Iterator[Json]:
    x = rows(3).abs() + 0.25
    least, mean = draw(3), draw(3)
    # The last feature was constant.
    span = std = torch.tensor([0.5, 2, 0])
    safe = torch.tensor([0.5, 2, 1])
    formulas: dict[str, tuple[Function, Function]] = {
        "none": (torch.clone, torch.clone),
        "min_max": (
            lambda x: -2 + (x - least) * 5 / safe,
            lambda x: least + (x + 2) * span / 5,
        ),
        "mean_std": (lambda x: (x - mean) / safe, lambda x: mean + x * std),
        "std": (lambda x: x / safe, lambda x: x * std),
        "log": (torch.log, torch.exp),
        "image": (lambda x: x / 255, lambda x: x * 255),
    }
    buffers = {"min": least, "max": least + span, "mean": mean, "std": std}

    def of_the_input(f: Function) -> Function:
        return lambda x, *_: f(x)

    for method, pair in formulas.items():
        options: Json = {"method": method, "low": -2, "high": 3}
        for kind, f in zip(["scale", "unscale"], pair, strict=True):
            yield case(f"{kind} {method}", options, [x], of_the_input(f), **buffers)


def shapes() -> Iterator[Json]:
    x = rows(2, 3, 2)
    yield case("flat", {}, [x], lambda x: x.flatten(1))
    yield case("reshape", {"shape": [-1, 4]}, [x], lambda x: x.reshape(ROWS, 3, 4))
    yield case("transpose", {"axes": [1, 2, 0]}, [x], lambda x: x.permute(0, 2, 3, 1))
    back: Json = {"axis": 1, "start": -1, "count": 2, "step": -2}
    yield case("slice", back, [x], lambda x: x.flip(2)[:, :, ::2])
    yield case("concat", {"axis": 1}, [x, rows(2, 1, 2)], lambda *p: torch.cat(p, 2))
    grown: Json = {"shape": [2, 3]}
    yield case("expand", grown, [rows(2, 1)], lambda x: x.expand(-1, 2, 3))
    border: Json = {"before": [1, 0], "after": [0, 2], "value": 3}
    yield case("pad", border, [rows(2, 2)], lambda x: F.pad(x, (0, 2, 1, 0), value=3))
    yield case(
        "gather",
        {"axis": 1},
        [x, torch.tensor([[2, -1], [1, 0]])],
        lambda x, ids: torch.stack([x[row][:, ids[row]] for row in range(ROWS)]),
    )
    tied = rows(3, 4).round()
    reductions: dict[str, Function] = {
        "sum": lambda x: x.sum(1),
        "mean": lambda x: x.mean(1),
        "max": lambda x: x.max(1).values,
        "min": lambda x: x.min(1).values,
        "argmax": lambda x: x.argmax(1),
        "argmin": lambda x: x.argmin(1),
    }
    for method, f in reductions.items():
        yield case(f"reduce {method}", {"method": method, "axes": 0}, [tied], f)
    both: Json = {"method": "mean", "axes": [0, -1], "keep_axes": True}
    yield case("reduce two", both, [x], lambda x: x.mean((1, 3), keepdim=True))


def embeddings() -> Iterator[Json]:
    ids = torch.tensor([[3, 0, 3], [1, 2, 0]])
    angles = torch.arange(3)[:, None] / 10000 ** (torch.arange(2) / 2)
    halves = torch.cat([angles.sin(), angles.cos()], 1)
    interleaved = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
    kinds: dict[str, tuple[Json, Function]] = {
        "plain": ({}, F.embedding),
        "halves": (
            {"positional": "halves", "scale": True, "padding_id": 0},
            lambda i, w: F.embedding(i, w, 0) * 2 + halves,
        ),
        "interleaved": (
            {"positional": "interleaved", "padding_id": 0, "zero_padding_output": True},
            lambda i, w: (F.embedding(i, w, 0) + interleaved) * (i != 0)[..., None],
        ),
    }
    for name, (options, f) in kinds.items():
        options |= {"vocabulary": 4, "dim": 4}
        yield case(f"embedding_lookup {name}", options, [ids], f, weights=draw(4, 4))


def attention() -> Iterator[Json]:
    sdpa = F.scaled_dot_product_attention
    qkv = [rows(2, 2, 3), rows(2, 3, 3), rows(2, 3, 2)]
    yield case("attention", {"scale": 0.25}, qkv, lambda *p: sdpa(*p, scale=0.25))
    causal: Json = {"causal": True}
    yield case("attention causal", causal, qkv, lambda *p: sdpa(*p, is_causal=True))
    mask = torch.tensor([[True, False, True], [False, False, False]])
    yield case(
        "attention masked",
        {},
        [*qkv, mask],
        lambda q, k, v, mask: sdpa(q, k, v, mask[:, None, None]),
    )

    module = nn.MultiheadAttention(4, 2, batch_first=True)

    def whole(x: Tensor, memory: Tensor, *p: Tensor) -> Tensor:
        weights = {
            "in_proj_weight": torch.cat(p[0:6:2]),
            "in_proj_bias": torch.cat(p[1:6:2]),
            "out_proj.weight": p[6],
            "out_proj.bias": p[7],
        }
        return torch.func.functional_call(module, weights, (x, memory, memory))[0]

    layers: list[Json] = [
        {"type": "multi_head_projection", "heads": 2, "name": name, "inputs": [source]}
        for name, source in zip("qkv", "abb", strict=True)
    ]
    layers += [
        {"type": "attention", "name": "mixed", "inputs": ["q", "k", "v"]},
        {"type": "merge", "name": "merged", "inputs": ["mixed"]},
        {"type": "combination", "name": "o", "out": 4, "inputs": ["merged"]},
    ]
    parameters: dict[str, Tensor] = {}
    for name in "qkvo":
        parameters |= {f"{name}.weights": draw(4, 4), f"{name}.bias": draw(4)}
    inputs = [rows(2, 4)[None], rows(3, 4)[None]]
    yield record("MultiheadAttention", layers, inputs, one_step(whole, 2), parameters)


def pools() -> Iterator[Json]:
    x = (rows(5, 4, 2) * 2).round()  # Many ties.

    def pool(name: str, options: Json, f: Function) -> Json:
        return case(name, options, [x], on_images(f))

    def uneven_max(x: Tensor) -> Tensor:
        return F.max_pool2d(F.pad(x, (0, 2, 1, 0), value=-math.inf), (2, 3), 1)

    window: Json = {"kernel": 3, "stride": 2, "padding": 1, "ceil_mode": True}
    yield pool("pool", {"kernel": 2}, lambda x: F.max_pool2d(x, 2))
    yield pool(
        "pool indices",
        {**window, "dilation": [2, 1], "indices": True},
        lambda x: F.max_pool2d(x, 3, 2, 1, (2, 1), True, True),
    )
    sides: Json = {"kernel": [2, 3], "stride": 1, "padding": [1, 0, 0, 2]}
    yield pool("pool uneven", sides, uneven_max)
    window["method"] = "average"
    yield pool("pool average", window, lambda x: F.avg_pool2d(x, 3, 2, 1, True))
    yield pool(
        "pool real cells",
        {**window, "count_include_pad": False},
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    )
    yield pool(
        "pool dilated average",
        {"method": "average", "kernel": 2, "stride": 1, "dilation": 2},
        lambda x: F.conv2d(x, torch.ones(2, 1, 2, 2), dilation=2, groups=2) / 4,
    )
    yield pool(
        "adaptive_pool",
        {"output_size": [3, 5], "indices": True},
        lambda x: F.adaptive_max_pool2d(x, (3, 5), True),
    )
    yield pool(
        "adaptive_pool average",
        {"output_size": 3, "method": "average"},
        lambda x: F.adaptive_avg_pool2d(x, 3),
    )

    def over_time(x: Tensor) -> Tensor:
        return F.adaptive_max_pool1d(x.transpose(1, 2), 1)[..., 0]

    def masked_max(x: Tensor, mask: Tensor) -> Tensor:
        y = over_time(x.masked_fill(~mask[..., None], -math.inf))
        return torch.where(mask.any(1, keepdim=True), y, 0)

    def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    steps = rows(3, 4).round()
    mask = torch.tensor([[False, True, True], [False, False, False]])
    average: Json = {"method": "average"}
    yield case("pool3d", {}, [steps], over_time)
    yield case("pool3d average", average, [steps], lambda x: x.mean(1))
    yield case("pool3d masked", {}, [steps, mask], masked_max)
    yield case("pool3d masked average", average, [steps, mask], masked_mean)


def fast_gru(x: Tensor, h: Tensor, *p: Tensor) -> Tensor:
    a = F.linear(x, p[0], p[2]).chunk(3, dim=-1)
    u = F.linear(h, p[1], p[3]).chunk(3, dim=-1)
    r = fast_tanh((a[0] + u[0]) / 2) / 2 + 0.5
    z = fast_tanh((a[1] + u[1]) / 2) / 2 + 0.5
    return (1 - z) * fast_tanh(a[2] + r * u[2]) + z * h


def unrolled(cell: Function, states: int, resets: Tensor) -> Function:
    """Of the inputs, the initial states and then the cell's parameters."""

    def run(x: Tensor, *p: Tensor) -> list[Tensor]:
        initial = [each.expand(ROWS, *each.shape) for each in p[:states]]
        carried, seen = initial, []
        for step, reset in zip(x, resets, strict=True):
            where = reset.reshape(ROWS, *[1] * p[0].dim())
            pairs = zip(initial, carried, strict=True)
            y = cell(step, *(torch.where(where, *each) for each in pairs), *p[states:])
            carried = [y] if isinstance(y, Tensor) else list(y)
            seen.append(carried)
        return [torch.stack(series) for series in zip(*seen, strict=True)]

    return run


def recurrent() -> Iterator[Json]:
    def cell_parameters(gates: int, states: str) -> dict[str, Tensor]:
        return {f"it.initial_{name}": draw(4) for name in states} | {
            "it.weights_input": draw(gates * 4, 3),
            "it.weights_hidden": draw(gates * 4, 4),
            "it.bias_input": draw(gates * 4),
            "it.bias_hidden": draw(gates * 4),
        }

    gru: Json = {"type": "gru", "hidden": 4}
    kinds: dict[str, tuple[Json, Function, dict[str, Tensor]]] = {
        "gru": (gru, torch.gru_cell, cell_parameters(3, "h")),
        "fast gru": ({**gru, "fast_tanh": True}, fast_gru, cell_parameters(3, "h")),
        "lstm": (
            {"type": "lstm", "hidden": 4},
            lambda x, h, c, *p: torch.lstm_cell(x, (h, c), *p),
            cell_parameters(4, "hc"),
        ),
        "history": (
            {"type": "history", "length": 2},
            lambda x, frames: torch.cat([frames[:, 1:], x[:, None]], 1),
            {"it.initial_frames": draw(2, 3)},
        ),
    }
    x = [draw(STEPS, ROWS, 3, bound=3)]
    never = torch.zeros(STEPS, ROWS, dtype=torch.bool)
    some = never.clone()
    some[2, 0] = some[4, 1] = True
    for name, (layer, cell, p) in kinds.items():
        states = sum("initial" in key for key in p)
        yield record(name, [layer], x, unrolled(cell, states, never), p)
        f = unrolled(cell, states, some)
        yield record(f"{name} with resets", [layer], x, f, p, resets=pack(some))


def checks() -> Iterator[Json]:
    yield case("range_check", {"lowest": -2, "highest": 2}, [rows(3)], torch.clone)


def samples() -> Iterator[Json]:
    """Plain steps, which take no sample."""
    normal, a, b = torch.distributions.Normal, rows(2, 5), rows(2, 5)
    yield case(
        "sample gaussian",
        {"distribution": "gaussian"},
        [a],
        lambda x, log_stddev: normal(x, log_stddev.exp()).mean,
        log_stddev=draw(5),
    )
    yield case(
        "sample squashed",
        {"distribution": "squashed_gaussian"},
        [a, b],
        lambda x, y: normal(x, y.exp()).mean.tanh(),
    )
    categorical = torch.distributions.Categorical
    layer: Json = {"distribution": "categorical"}
    yield case("sample categorical", layer, [a], lambda x: categorical(logits=x).mode)
    yield case(
        "sample choices",
        {**layer, "choices": [2, 3]},
        [a],
        lambda x: torch.stack(
            [categorical(logits=part).mode for part in x.split([2, 3], -1)], -1
        ),
    )
    layers: list[Json] = [
        {"type": "noise", "name": "u", "inputs": [], "distribution": "uniform"}
        | {"shape": [5]},
        {"type": "arithmetic", "operation": "multiply", "inputs": ["a", "u"]},
    ]
    median = torch.distributions.Uniform(0, 1).icdf(torch.tensor(0.5))
    yield record("noise", layers, [a[None]], lambda x: x * median, {})


def loops() -> Iterator[Json]:
    def turns(*arguments: Tensor) -> list[Tensor]:
        x, y, weights, bias, table = arguments
        seen, collected = y.tanh(), []
        for turn in range(3):
            x, y = F.linear(y, weights, bias).tanh() + seen * table[turn], x
            collected.append(x * y)
        return [x, y, torch.stack(collected, -2)]

    tanh: Json = {"type": "activation", "function": "tanh"}
    multiply: Json = {"type": "arithmetic", "operation": "multiply"}
    layers: list[Json] = [
        {"type": "loop", "name": "turn", "turns": 3},
        {"type": "constant", "name": "table", "inputs": [], "shape": [3, 4]}
        | {"trained": True},
        {"type": "gather", "name": "entry", "inputs": ["table", "turn"]},
        {**tanh, "name": "seen", "inputs": ["b"]},
        {**multiply, "name": "push", "inputs": ["seen", "entry"]},
        {"type": "dense", "name": "mix", "inputs": ["turn:2"], "out": 4},
        {**tanh, "name": "bent", "inputs": ["mix"]},
        {"type": "add", "name": "next", "inputs": ["bent", "push"]},
        {**multiply, "name": "both", "inputs": ["next", "turn:1"]},
        {"type": "loop_end", "name": "end"}
        | {"inputs": ["turn", "next", "turn:1", "both"]},
    ]
    parameters = {"mix.weights": draw(4, 4), "mix.bias": draw(4)}
    parameters["table.value"] = draw(3, 4)
    yield record("loop", layers, [rows(4)[None], rows(4)[None]], turns, parameters)


def main() -> None:
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    groups = [activations, elementwise, linear_maps, norms, scalings, shapes]
    groups += [embeddings, attention, pools, recurrent, checks, samples, loops]
    cases = [each for group in groups for each in group()]
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in cases)
    text = f'{{"torch": "{torch.__version__}", "cases": [\n{lines}\n]}}\n'
    Path(__file__).with_name("torch_layers.json").write_text(text)


if __name__ == "__main__":
    main()
