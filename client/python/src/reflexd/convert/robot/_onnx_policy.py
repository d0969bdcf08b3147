"""An ONNX policy with one observation and one action, which runs in NumPy."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from reflexd.convert._annotations import decode_floats, entries_under, weights_digest
from reflexd.convert._errors import ConversionError, brief
from reflexd.convert.robot._data_flow import Values, computed, reached_from
from reflexd.convert.robot._lost_memory import check_memory_is_not_lost
from reflexd.convert.robot._onnx_state import find_states, names_action

Array: TypeAlias = NDArray[Any]

_OLDEST_OPSET = 9  # The first with every operator that the wrapping uses.
_MAX_STATE_VALUES = 1 << 24
_RANDOM = ("Random", "Multinomial", "Bernoulli")


def load_onnx(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf")
    except Exception as error:
        raise ConversionError(
            f"it cannot be read as ONNX ({brief(error)}); copy it again, with any "
            "file of external data beside it"
        ) from None


@dataclasses.dataclass
class Port:
    name: str
    shape: list[int]  # For one robot, with the batch's axis if there is one.
    dtype: np.dtype[Any]

    @classmethod
    def declared(cls, port: onnx.ValueInfoProto) -> "Port":
        tensor = port.type.tensor_type
        shape = [max(axis.dim_value, 1) for axis in tensor.shape.dim]
        if not tensor.HasField("shape") or math.prod(shape) > _MAX_STATE_VALUES:
            raise ConversionError(
                f"its input {port.name!r} is not a tensor of a stated shape with at "
                f"most {_MAX_STATE_VALUES} values; export it with one"
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return cls(port.name, shape, dtype)

    def zeros(self) -> Array:
        return np.zeros(self.shape, self.dtype)


@dataclasses.dataclass
class State:
    port: Port
    output: str
    initial: Array


class OnnxPolicy:
    def __init__(self, model: onnx.ModelProto, given_states: Mapping[str, str]) -> None:
        self.model = model
        self.opset = max(
            (x.version for x in model.opset_import if x.domain in ("", "ai.onnx")),
            default=0,
        )
        if self.opset < _OLDEST_OPSET:
            raise ConversionError(
                f"it has opset {self.opset}, and wrapping needs {_OLDEST_OPSET} or "
                "later; export it with opset 17"
            )
        try:
            self._find_ports(given_states)
            self._check_stored_example()
        except ConversionError:
            raise
        except Exception as error:
            raise ConversionError(
                f"ONNX's reference runtime cannot run it ({brief(error)}); export it "
                "for one robot and with standard operators only"
            ) from error

    def _find_ports(self, given_states: Mapping[str, str]) -> None:
        graph, entries = self.model.graph, entries_under(self.model)
        weights = {tensor.name for tensor in graph.initializer}
        inputs = {
            x.name: Port.declared(x) for x in graph.input if x.name not in weights
        }
        self._runtime = ReferenceEvaluator(self.model)
        trial = self._run({name: port.zeros() for name, port in inputs.items()})
        given = entries_under(self.model, "state.") | dict(given_states)
        if not any(key.startswith(("state.", "example.")) for key in entries):
            check_memory_is_not_lost(graph, list(inputs), trial)
        pairs = find_states(graph, list(inputs), trial, given)
        self.states = []
        for name, output in pairs.items():
            port = inputs.pop(name)
            initial = port.zeros()
            if text := entries.get(f"initial.{name}"):
                initial = decode_floats(text).reshape(port.shape).astype(port.dtype)
            self.states.append(State(port, output, initial))
        if len(inputs) != 1:
            raise ConversionError(
                f"it has {len(inputs)} inputs that are not state "
                f"({', '.join(map(repr, inputs))}), and a description fills 1; pair "
                "each state with its output, as in --state h_in=h_out"
            )
        (self.observation,) = inputs.values()
        self._find_action(trial, entries.get("action"))
        for port in (self.observation, self.action):
            if port.dtype.kind != "f":
                raise ConversionError(
                    f"its port {port.name!r} holds {port.dtype}, but joints need "
                    "continuous values; wrap a policy whose ports hold floats"
                )

    def _find_action(self, trial: Values, marked: str | None) -> None:
        graph = self.model.graph
        outputs = [port.name for port in graph.output]
        results = [
            x for x in outputs if all(x != state.output for state in self.states)
        ]
        likeliest_first = [x for x in (marked, "actions", "action") if x in outputs]
        likeliest_first += [*filter(names_action, outputs), *results]
        if not likeliest_first:
            raise ConversionError(
                "each of its outputs is state; export it with an output named actions"
            )
        name = str(likeliest_first[0])
        drawn = (x.output[0] for x in graph.node if x.op_type.startswith(_RANDOM))
        if name in reached_from(graph, drawn, computed):
            raise ConversionError(
                f"its output {name!r} is sampled at random; export the deterministic "
                "policy"
            )
        self.action = Port(name, list(trial[name].shape), trial[name].dtype)
        self.unused_outputs = [x for x in results if x != name]

    def _run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Every value in the graph, by name."""
        with np.errstate(all="ignore"):
            values: Any = self._runtime.run(None, inputs, intermediate=True)
        return dict(values)

    def initial_state(self) -> list[Array]:
        return [state.initial for state in self.states]

    def step(self, observation: Array, state: list[Array]) -> tuple[Array, list[Array]]:
        """Takes and gives flat values, and the state before and after."""
        port = self.observation
        inputs = {port.name: observation.astype(port.dtype).reshape(port.shape)}
        inputs |= {x.port.name: y for x, y in zip(self.states, state, strict=True)}
        values = self._run(inputs)
        after = [values[x.output].reshape(x.port.shape) for x in self.states]
        return values[self.action.name].ravel(), after

    def _check_stored_example(self) -> None:
        """The wrapped model's example must not vouch for a policy that was changed."""
        example = entries_under(self.model, "example.")
        if not example:
            return
        shape = int(example["steps"]), int(example["rows"]), -1
        observations, expected = (
            decode_floats(example[key]).reshape(shape)
            for key in (f"input.{self.observation.name}", f"output.{self.action.name}")
        )
        digest = weights_digest(self.model.graph)
        matches = example.get("weights", digest) == digest
        tolerance = 1e-5 + 1e-3 * np.abs(expected).max()
        for robot in range(shape[1]):
            state = self.initial_state()
            for step in range(shape[0]):
                action, state = self.step(observations[step, robot], state)
                matches &= np.abs(action - expected[step, robot]).max() <= tolerance
        if not matches:
            raise ConversionError(
                "the policy does not match its own example; it is damaged or was "
                "changed, so convert it again"
            )
