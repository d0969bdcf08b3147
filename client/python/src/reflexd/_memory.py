"""What a session knows of its robots' states: tokens, and the steps logged since.

A step only links its bytes to those before it. They are sorted into a state for each
robot when somebody needs that. docs/api.md gives the format.
"""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reflexd import v1
from reflexd._tensors import FLOAT32, Floats
from reflexd._wire import Observation

MAX_LOGGED_STEPS = 64
_LOG_START = b"RXL\x01"


@dataclass(slots=True)
class Memory:
    """The robots after one step. It never changes, so any thread may read it."""

    marks: bytes  # Packed.
    # Either each robot's state, where an empty one starts an episode,
    known: Sequence[bytes] | None = None
    # or the DueStates of the step's reply, and for the other rows its inputs.
    due: bytes = b""
    observation: Observation = ()
    earlier: "Memory | None" = None
    logged_steps: int = 0

    def states(self) -> list[bytes]:
        steps = [self]
        while (earlier := steps[-1].earlier) is not None:
            steps.append(earlier)
        steps.reverse()
        rows = len(self.marks) // 4
        states = list(steps[0].known or [b""] * rows)
        token_steps = [0] * rows
        for index, step in enumerate(steps):
            due = v1.DueStates.FromString(step.due)
            for row, token in zip(due.rows, due.states, strict=True):
                states[row], token_steps[row] = token, index
        if len(steps) == 1:
            return states

        # The steps differ in width if the model's ports have changed.
        inputs = [step._floats(rows) for step in steps[1:]]
        logs = np.concatenate(inputs, axis=1)
        starts = [0, *itertools.accumulate(step.shape[1] for step in inputs)]
        for row, first in enumerate(token_steps):
            if count := len(steps) - 1 - first:
                token, mark = states[row], slice(4 * row, 4 * row + 4)
                sizes = struct.pack("<II", count, len(token))
                marks = steps[first].marks[mark] + self.marks[mark]
                log = logs[row, starts[first] :].tobytes()
                states[row] = b"".join((_LOG_START, sizes, marks, token, log))
        return states

    def _floats(self, rows: int) -> Floats:
        inputs = sorted(self.observation, key=lambda named: named[0])
        ports = [
            np.frombuffer(data, kind).reshape(rows, -1) for _, kind, data in inputs
        ]
        return np.concatenate(ports, axis=1, dtype=FLOAT32, casting="unsafe")
