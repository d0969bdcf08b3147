"""Writes the policies in states/ that jax2onnx exports, with its generated names.

It needs jax2onnx 0.17: python tests/data/onnx/states_jax.py
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import onnx
from flax import linen, nnx
from jax import Array
from jax2onnx import to_onnx

Shapes = Sequence[tuple[int | str, ...]]
Policy = tuple[str, Callable[..., Any], Shapes]

KEY = jax.random.key(1)
HEAD = jax.random.normal(KEY, (4, 2))
WINDOW_HEAD = jax.random.normal(KEY, (12, 2))


def flax_policy(name: str, cell: Callable[..., Any], states: int) -> Policy:
    def step(obs: Array, *carry: Array) -> object:
        carry, y = cell(carry if states > 1 else carry[0], obs)
        return y @ HEAD, carry

    return name, step, [(1, 3)] + [(1, 4)] * states


def bound(cell: linen.RNNCellBase, features: int = 3) -> Callable[..., Any]:
    x = jnp.zeros((1, features))
    weights = cell.init(KEY, cell.initialize_carry(KEY, x.shape), x)
    return lambda carry, x: cell.apply(weights, carry, x)


def flax() -> Iterator[Policy]:
    gru = bound(linen.GRUCell(4))
    lstm = bound(linen.LSTMCell(4))
    yield flax_policy("linen_gru", gru, 1)
    yield flax_policy("linen_lstm", lstm, 2)
    yield flax_policy("linen_optimized_lstm", bound(linen.OptimizedLSTMCell(4)), 2)
    yield flax_policy("linen_simple", bound(linen.SimpleCell(4)), 1)
    yield flax_policy("linen_mgu", bound(linen.MGUCell(4)), 1)
    rngs = nnx.Rngs(1)
    yield flax_policy("nnx_gru", nnx.GRUCell(3, 4, rngs=rngs), 1)
    yield flax_policy("nnx_lstm", nnx.LSTMCell(3, 4, rngs=rngs), 2)
    yield flax_policy("nnx_optimized_lstm", nnx.OptimizedLSTMCell(3, 4, rngs=rngs), 2)
    yield flax_policy("nnx_simple", nnx.SimpleCell(3, 4, rngs=rngs), 1)

    # The cell's own signature, with the carry first.
    yield "linen_bare_gru", gru, [("B", 4), ("B", 3)]
    yield "linen_bare_lstm", lambda c, h, x: lstm((c, h), x), [(1, 4), (1, 4), (1, 3)]

    def pure_jax_rl(h: Array, obs: Array, done: Array) -> object:
        h, y = gru(jnp.where(done[:, None] > 0, jnp.zeros_like(h), h), obs)
        return h, y @ HEAD

    yield "linen_masked_gru", pure_jax_rl, [("B", 4), ("B", 3), ("B",)]

    def forgetful(obs: Array) -> object:
        return gru(jnp.zeros((1, 4)), obs)[1] @ HEAD

    yield "linen_forgetful_gru", forgetful, [(1, 3)]


def equinox() -> Iterator[Policy]:
    gru = eqx.nn.GRUCell(3, 4, key=KEY)
    lstm = eqx.nn.LSTMCell(3, 4, key=KEY)

    def gru_step(obs: Array, h: Array) -> object:
        h = gru(obs, h)
        return h @ HEAD, h

    def lstm_step(obs: Array, h: Array, c: Array) -> object:
        h, c = lstm(obs, (h, c))
        return h @ HEAD, h, c

    yield "equinox_gru", gru_step, [(3,), (4,)]
    yield "equinox_lstm", lstm_step, [(3,), (4,), (4,)]
    yield "equinox_batched_gru", jax.vmap(gru_step), [("B", 3), ("B", 4)]
    yield "equinox_batched_lstm", jax.vmap(lstm_step), [("B", 3), ("B", 4), ("B", 4)]


def histories() -> Iterator[Policy]:
    def policy(push: Callable[[Array, Array], Array]) -> Callable[..., Any]:
        def step(obs: Array, frames: Array) -> object:
            frames = push(frames, obs)
            return frames.reshape(*obs.shape[:-1], 12) @ WINDOW_HEAD, frames

        return step

    last = policy(lambda old, x: jnp.roll(old, -1, axis=0).at[-1].set(x))
    yield "roll_last", last, [(3,), (4, 3)]
    batched = policy(lambda old, x: jnp.roll(old, -1, axis=1).at[:, -1].set(x))
    yield "roll_batched", batched, [(1, 3), (1, 4, 3)]
    yield "roll_dynamic", batched, [("B", 3), ("B", 4, 3)]
    # As MuJoCo Playground keeps its histories.
    flat = policy(lambda old, x: jnp.roll(old, 3).at[:3].set(x))
    yield "roll_flat", flat, [(3,), (12,)]
    flat_last = policy(lambda old, x: jnp.roll(old, -3).at[-3:].set(x))
    yield "roll_flat_last", flat_last, [(3,), (12,)]


def write(folder: Path, name: str, step: Callable[..., Any], shapes: Shapes) -> None:
    model = to_onnx(step, shapes)
    del model.graph.value_info[:]
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, folder / f"{name}.onnx")


if __name__ == "__main__":
    for made in (*flax(), *equinox(), *histories()):
        write(Path(__file__).parent / "states", *made)
