"""Makes a pure program of a policy's step: all its branches, and all its state."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch

from reflexd.convert._errors import ConversionError
from reflexd.convert._memory import Memory, held_by
from reflexd.convert._policy import Policy
from reflexd.convert._program import Program, State, Value, needed_for
from reflexd.convert._recorder import TOO_MANY_BRANCHES, OnCpu, Recorder, Values

_MAX_PATHS = 64


@contextlib.contextmanager
def running(mode: OnCpu | None = None) -> Iterator[None]:
    """The setting in which a source runs."""
    mode = mode or OnCpu()
    with (
        torch.inference_mode(),
        # Attention takes a fused path that cannot be exported unless this is on.
        torch.enable_grad(),
        torch.jit.optimized_execution(False),
        mode,
    ):
        try:
            yield
        except RuntimeError as error:
            if mode.last_error is None or mode.last_error is error:
                raise
            raise mode.last_error from error


@dataclasses.dataclass
class _Step:
    outputs: list[Value]
    shapes: list[torch.Size]
    attributes: dict[str, Value]  # What each of the module's tensors holds afterwards.


class _Capture:
    def __init__(
        self,
        policy: Policy,
        memory: Memory,
        inputs: Sequence[torch.Tensor],
        state_paths: set[str],
        decomposed: set[str],
    ) -> None:
        self._policy, self._memory, self._inputs = policy, memory, inputs
        self._decomposed = decomposed
        self._values = Values()
        self._paths_taken = 0
        self.inputs = [Value(each.name, varies=True) for each in policy.inputs]
        # What each of the module's tensors holds at the start. One may have two paths.
        self.starts: dict[str, Value] = {}
        by_id: dict[int, Value] = {}
        for path, leaf in memory.start.items():
            if not isinstance(leaf, torch.Tensor):
                continue
            if path in state_paths:
                value = Value(path, varies=True)
            else:
                value = Value(path, constant=memory.first_value(leaf))
            self.starts[path] = by_id.setdefault(id(leaf), value)

    def explore(self, choices: Sequence[bool] = ()) -> _Step | None:
        """Merges the runs that begin with `choices`. None if all of them raise."""
        self._paths_taken += 1
        if self._paths_taken > _MAX_PATHS:
            raise ConversionError(TOO_MANY_BRANCHES)
        step, branches = self._run(choices)
        taken = list(branches.values())
        for depth in reversed(range(len(choices), len(taken))):
            other = self.explore([*taken[:depth], not taken[depth]])
            both = (step, other) if taken[depth] else (other, step)
            step = self._merge(list(branches)[depth], *both)
        return step

    def _run(self, choices: Sequence[bool]) -> tuple[_Step | None, dict[Value, bool]]:
        inputs = [tensor.clone() for tensor in self._inputs]
        known = list(zip(inputs, self.inputs, strict=True))
        known += [(self._memory.start[p], value) for p, value in self.starts.items()]
        recorder = Recorder(self._values, known, choices, self._decomposed)
        with self._memory.restoring():
            try:
                with running(recorder):
                    outputs = self._policy.step(inputs)
            except Exception:
                if recorder.refusal is not None:
                    raise recorder.refusal from None
                if not choices:
                    raise
                return None, recorder.branches  # Such as a failed assertion.
            self._memory.check_numbers_are_unchanged()
            step = _Step(
                [recorder.value_of(output) for output in outputs],
                [output.shape for output in outputs],
                {p: recorder.value_of(t) for p, t in self._tensors_now().items()},
            )
        return step, recorder.branches

    def _tensors_now(self) -> dict[str, torch.Tensor]:
        tensors = {
            path: leaf
            for path, leaf in held_by(self._policy.module).items()
            if isinstance(leaf, torch.Tensor)
        }
        for path in [*tensors, *self.starts]:
            old = self._memory.first_value(self._memory.start.get(path))
            if old is None or path not in tensors or old.shape != tensors[path].shape:
                raise ConversionError(
                    f"forward changes the size of {path!r} from step to step; give "
                    "that state its full size from the start"
                )
        return tensors

    def _merge(
        self, condition: Value, yes: _Step | None, no: _Step | None
    ) -> _Step | None:
        if yes is None or no is None:
            note = (
                "The source raises an error for some inputs, which the model does not."
            )
            if note not in self._policy.notices:
                self._policy.notices.append(note)
            return yes or no
        if yes.shapes != no.shapes:
            raise ConversionError(
                "the shape of forward's result depends on the data; return one shape"
            )

        def either(a: Value, b: Value) -> Value:
            where = torch.ops.aten.where.self
            return a if a is b else self._values.call(where, condition, a, b)

        return _Step(
            list(map(either, yes.outputs, no.outputs)),
            yes.shapes,
            {p: either(v, no.attributes[p]) for p, v in yes.attributes.items()},
        )


def capture(
    policy: Policy, inputs: Sequence[torch.Tensor], decomposed: set[str]
) -> Program:
    """The operators named in `decomposed` are recorded as their parts."""
    original = Memory(policy.module)
    with original.restoring():
        with running():
            policy.step([tensor.clone() for tensor in inputs])
        original.restore_for_recording()
        memory = Memory(policy.module)
        # A tensor that turns out to be state may decide a branch, so look again.
        state_paths: set[str] = set()
        while True:
            run = _Capture(policy, memory, inputs, state_paths, decomposed)
            step = run.explore()
            assert step is not None
            changed = {p for p, v in step.attributes.items() if v is not run.starts[p]}
            if changed <= state_paths:
                break
            state_paths |= changed

    states: dict[Value, State] = {}
    for path, start in run.starts.items():
        if path in state_paths and start not in states:
            initial = memory.first_value(memory.start[path])
            assert initial is not None
            states[start] = State(start, step.attributes[path], initial)
    program = Program(run.inputs, step.outputs, _read_by(step.outputs, states))
    for value in program.values:
        if value.is_random:
            raise ConversionError(
                f"its result is sampled at random, by {value.name!r}; convert the "
                "deterministic policy"
            )
    return program


def _read_by(outputs: list[Value], states: dict[Value, State]) -> list[State]:
    """The states that reach an output, at this step or a later one."""
    read: list[State] = []
    while True:
        needed = set(needed_for([*outputs, *(state.next for state in read)]))
        found = [state for start, state in states.items() if start in needed]
        if len(found) == len(read):
            return read
        read = found
