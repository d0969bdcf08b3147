"""The plan for Models.ReplayRecording."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reflexd import v1
from reflexd._calls import CHUNK_BYTES, Plan, Rpc, call
from reflexd._endpoint import FilePath
from reflexd._recording import Recording
from reflexd._tensors import SENT_AS, Floats, numbers, to_array

_NAMES_IN_A_MESSAGE = 2048


@dataclass(frozen=True)
class Replay:
    """How a version's outputs differ from a recording's.

    The arrays have the recording's rows. Their numbers are NaN for padding, and for
    a step that was refused or skipped.
    """

    summary: v1.ReplaySummary
    sessions: Sequence[v1.ReplaySummary]
    """Those with the largest difference come first."""
    elements: Sequence[v1.ReplayedElement]
    """The elements of the outputs that differ, in the same order."""
    outputs: dict[str, Floats]
    """What the replay put out, by port."""
    differences: Floats
    """The largest difference of any value of each row."""
    approximate: NDArray[np.bool_]
    """The rows that lacked a state, statistics or a last action."""
    notices: list[str]
    """Where the replay cannot be exact, and why."""

    @property
    def identical(self) -> bool:
        """Whether steps were compared, none of them differs, and none was refused."""
        all = self.summary
        return all.steps > 0 and all.different_steps == all.refused_steps == 0


def _pieces(name: str, array: NDArray[Any]) -> Iterator[v1.Tensor]:
    # A float32 would round times and step numbers.
    sent = array.dtype if array.dtype in SENT_AS else np.dtype("<f8")
    dtype = SENT_AS.get(sent, v1.DATA_TYPE_FLOAT64)
    flat, count = array.reshape(-1), CHUNK_BYTES // sent.itemsize
    for start in range(0, flat.size, count):
        raw = flat[start : start + count].astype(sent, copy=False).tobytes()
        shape = () if start else array.shape
        yield v1.Tensor(name=name, shape=shape, dtype=dtype, raw=raw)


def replay(
    model: str,
    recording: Recording | FilePath,
    *,
    version: int = 0,
    output: str = "",
    tolerance: float = 0.0,
    unguarded: bool = False,
    return_outputs: bool = True,
    timeout: float = math.inf,
) -> Plan[Replay]:
    """Runs a recording's inputs through a version, and compares the outputs.

    Args:
        model: The model's name.
        recording: What `download_recording` returned, or the path of an .npz.
        version: The version to run. Default: the one that ran each step.
        output: The one output to compare. Default: all.
        tolerance: Values this close count as equal. Default: only equal bits.
        unguarded: Leaves the model's guards out.
        return_outputs: With False, `Replay.outputs` is empty, and a recording
            may have more than 256 MiB of them.
        timeout: The seconds that it may take.
    """
    steps = recording if isinstance(recording, Recording) else Recording.load(recording)
    # As in reflexctl, text that a user has added to the file is left alone.
    arrays = {
        name: numbers(name, array)
        for name, array in steps.arrays.items()
        if np.asarray(array).dtype.kind != "U"
    }
    first = v1.ReplayRecordingRequest(
        model=model,
        version=version,
        output=output,
        tolerance=tolerance,
        unguarded=unguarded,
        return_outputs=return_outputs,
    )

    def requests() -> Iterator[v1.ReplayRecordingRequest]:
        yield first
        for start in range(0, len(steps.session_names), _NAMES_IN_A_MESSAGE):
            names = steps.session_names[start : start + _NAMES_IN_A_MESSAGE]
            yield v1.ReplayRecordingRequest(session_names=names)
        for name, array in arrays.items():
            if array.ndim > 0:
                for piece in _pieces(name, array):
                    yield v1.ReplayRecordingRequest(arrays=[piece])

    rpc = Rpc("Models/ReplayRecording", v1.ReplayRecordingResponse, requests)
    rpc.timeout = timeout
    reply = yield from call(rpc)
    return Replay(
        reply.summary,
        list(reply.sessions),
        list(reply.elements),
        {tensor.name: to_array(tensor) for tensor in reply.outputs},
        to_array(reply.differences),
        to_array(reply.approximate),
        list(reply.notices),
    )
