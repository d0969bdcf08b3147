"""Writes the policies in caches/, whose key-value caches grow with each step.

It needs torch, onnx and onnxscript: python tests/data/onnx/caches.py
"""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

OBS, WIDTH, HEADS, SIZE, POSITIONS, WINDOW = 3, 8, 2, 4, 12, 4


class Net(nn.Module):
    """`forward` gets the module, with layers to choose from, and the inputs."""

    def __init__(self, forward: Callable[..., object]) -> None:
        super().__init__()
        self.function = forward
        self.embed = nn.Linear(OBS, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.narrow = nn.Linear(WIDTH, WIDTH + 2 * SIZE)
        self.out = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.head = nn.Linear(WIDTH, 2)
        self.register_buffer("causal", torch.ones(POSITIONS, POSITIONS).tril())
        self.register_buffer("rates", torch.tensor([1.0, 0.1]))

    def forward(self, *inputs: Tensor) -> object:
        return self.function(self, *inputs)


def heads(x: Tensor) -> Tensor:
    return x.view(x.shape[0], x.shape[1], -1, SIZE).transpose(1, 2)


def merged(x: Tensor) -> Tensor:
    return x.transpose(1, 2).reshape(x.shape[0], -1, WIDTH)


def appended(qkv: Tensor, past_k: Tensor, past_v: Tensor) -> list[Tensor]:
    q, k, v = map(heads, qkv.chunk(3, -1))
    return [q, torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)]


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    angles = torch.cat([angles, angles], -1)
    a, b = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-b, a], -1) * angles.sin()


def gpt(m: Net, obs: Tensor, *past: Tensor) -> object:
    """As nanoGPT: positions by Range, and a slice of a stored mask."""
    start, end = past[0].shape[2], past[0].shape[2] + obs.shape[1]
    x = m.embed(obs) + m.positions(torch.arange(start, end))
    present = []
    for i, (qkv, out) in enumerate(zip(m.qkv, m.out, strict=True)):
        q, k, v = appended(qkv(m.norm(x)), *past[2 * i : 2 * i + 2])
        scores = q @ k.transpose(-1, -2) / SIZE**0.5
        scores = scores.masked_fill(m.causal[start:end, :end] == 0, -torch.inf)
        x = x + F.gelu(out(merged(scores.softmax(-1) @ v)))
        present += [k, v]
    return m.head(x), *present


def sdpa(m: Net, obs: Tensor, past_k: Tensor, past_v: Tensor) -> object:
    """Positions by Slice, and a mask from a triangle as large as the cache."""
    start, end = past_k.shape[2], past_k.shape[2] + obs.shape[1]
    x = m.embed(obs) + m.positions.weight[start:end]
    q, k, v = appended(m.qkv[0](x), past_k, past_v)
    mask = torch.ones(end, end, dtype=torch.bool).tril()[start:]
    return m.head(merged(F.scaled_dot_product_attention(q, k, v, mask))), k, v


def grouped(m: Net, obs: Tensor, past_k: Tensor, past_v: Tensor) -> object:
    """One head of keys for both queries. All keys are rotated in each step."""
    q, k, v = map(heads, m.narrow(m.embed(obs)).split([WIDTH, SIZE, SIZE], -1))
    k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    places = torch.arange(k.shape[2])
    new = places[past_k.shape[2] :]
    y = F.scaled_dot_product_attention(
        rotated(q, new[:, None] * m.rates),
        rotated(k, places[:, None] * m.rates).repeat_interleave(HEADS, 1),
        v.repeat_interleave(HEADS, 1),
        places <= new[:, None],
    )
    return m.head(merged(y)), k, v


def window(m: Net, obs: Tensor, past_k: Tensor, past_v: Tensor) -> object:
    """Keeps the newest entries, and prefers the near ones as ALiBi does."""
    q, k, v = appended(m.qkv[0](m.embed(obs)), past_k, past_v)
    k, v = k[:, :, -WINDOW:], v[:, :, -WINDOW:]
    distances = torch.arange(k.shape[2]) - k.shape[2] + 1
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) + m.rates.view(-1, 1, 1) * distances
    return m.head(merged(scores.softmax(-1) @ v)), k, v


def embeddings(m: Net, obs: Tensor, past: Tensor) -> object:
    """Caches its inputs, and projects them all again."""
    new = m.embed(obs)
    present = torch.cat([past, new], 1)
    x = m.norm(present + m.positions.weight[: present.shape[1]])
    if torch.jit.is_tracing():  # It would fix the lengths in MultiheadAttention.
        _, k, v = map(heads, m.qkv[0](x).chunk(3, -1))
        y = merged(F.scaled_dot_product_attention(heads(new), k, v))
    else:
        y, _ = m.attention(new, x, x)
    return m.head(y + x.mean(1, keepdim=True) + x[:, -1, None]), present


def stacked(m: Net, obs: Tensor, past: Tensor) -> object:
    """Keys and values in one port, whose batch is its second axis, as GPT-2 had."""
    q, k, v = appended(m.qkv[0](m.embed(obs)), past[0], past[1])
    y = F.scaled_dot_product_attention(q, k, v)
    return m.head(merged(y)), torch.stack([k, v])


def llama(m: Net, ids: Tensor, mask: Tensor, places: Tensor, *past: Tensor) -> object:
    """With the ports and the mask of a decoder from Hugging Face."""
    x = m.positions(ids)
    start = past[0].shape[2]
    hidden = torch.finfo(x.dtype).min
    causal = torch.full((ids.shape[1], mask.shape[1]), hidden)
    later = torch.arange(mask.shape[1]) > torch.arange(start, mask.shape[1])[:, None]
    bias = (causal * later)[None, None].expand(ids.shape[0], 1, -1, -1)
    bias = bias.masked_fill(bias + mask[:, None, None, :] == 0, hidden)
    angles = places[:, None, :, None] * m.rates
    normed = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
    q, k, v = map(heads, m.narrow(normed).split([WIDTH, SIZE, SIZE], -1))
    present = torch.cat([past[0], rotated(k, angles)], 2), torch.cat([past[1], v], 2)
    k, v = (t[:, :, None].expand(-1, -1, HEADS, -1, -1).flatten(1, 2) for t in present)
    y = F.scaled_dot_product_attention(rotated(q, angles), k, v, bias)
    return m.head(x + F.silu(merged(y))), *present


# A shape whose dynamic axes are named, and the lengths that they are exported with.
Axes = tuple[int | str, ...]
LENGTHS = {"batch": 2, "tokens": 3, "past": 5, "total": 8}


def policies() -> Iterator[tuple[Net, dict[str, Axes]]]:
    obs: dict[str, Axes] = {"obs": ("batch", "tokens", OBS)}

    def cache(count: int, *names: str) -> dict[str, Axes]:
        return dict.fromkeys(names, ("batch", count, "past", SIZE))

    two_layers = [f"past_{part}{layer}" for layer in "01" for part in "kv"]
    yield Net(gpt), obs | cache(HEADS, *two_layers)
    yield Net(sdpa), obs | cache(HEADS, "past_k", "past_v")
    yield Net(grouped), obs | cache(1, "past_k", "past_v")
    yield Net(window), obs | cache(HEADS, "past_k", "past_v")
    yield Net(embeddings), obs | {"past": ("batch", "past", WIDTH)}
    yield Net(stacked), obs | {"past": (2, "batch", HEADS, "past", SIZE)}
    tokens: dict[str, Axes] = {
        "input_ids": ("batch", "tokens"),
        "attention_mask": ("batch", "total"),
        "position_ids": ("batch", "tokens"),
    }
    names = "past_key_values.0.key", "past_key_values.0.value"
    yield Net(llama), tokens | cache(1, *names)


def export(net: Net, ports: dict[str, Axes], dynamo: bool) -> bytes:
    inputs = tuple(
        torch.ones(
            [LENGTHS.get(str(n), n) for n in shape],
            dtype=torch.long if len(shape) == 2 else torch.float,
        )
        for shape in ports.values()
    )
    axes = {
        name: {i: n for i, n in enumerate(shape) if isinstance(n, str)}
        for name, shape in ports.items()
    }
    presents = [
        name.replace("past_key_values", "past").replace("past", "present")
        for name in ports
        if name.startswith("past")
    ]
    names = {"input_names": list(ports), "output_names": ["action", *presents]}
    if dynamo:
        model = torch.onnx.export(
            net.eval(),
            inputs,
            dynamic_shapes=(tuple(axes.values()),),
            verbose=False,
            **names,
        ).model_proto
    else:
        file = io.BytesIO()
        torch.onnx.export(
            net.eval(), inputs, file, dynamo=False, dynamic_axes=axes, **names
        )
        model = onnx.load_from_string(file.getvalue())
    # They hold stack traces, with paths.
    graph = model.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        del part.metadata_props[:]
    del graph.value_info[:]
    for node in graph.node:
        node.ClearField("name")
    return bytes(model.SerializeToString())


if __name__ == "__main__":
    folder = Path(__file__).parent / "caches"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(1)
    for net, ports in policies():
        for exporter in "traced", "dynamo":
            path = folder / f"{exporter}_{net.function.__name__}.onnx"
            path.write_bytes(export(net, ports, exporter == "dynamo"))
