"""A recording as plain rows, for its exports."""

from typing import Any

from numpy.typing import NDArray

from reflexd._recording import Recording
from reflexd._tensors import free_name


class RecordedRows:
    """Its arrays have one leading axis, also for a model with state.

    Each session's rows are in the order of its steps. Padding has the session -1.
    """

    def __init__(self, recording: Recording) -> None:
        self._arrays = recording.arrays
        self._ports = {port.name for port in (*recording.inputs, *recording.outputs)}
        self._axes = self._arrays[free_name("session", self._ports)].ndim

    def port(self, name: str) -> NDArray[Any]:
        array = self._arrays[name]
        return array.reshape(-1, *array.shape[self._axes :])

    def __getitem__(self, name: str) -> NDArray[Any]:
        """An array that is no port's, such as "reward"."""
        return self.port(free_name(name, self._ports))

    def final(self, port: str, index: int) -> NDArray[Any]:
        """One input of the final observation with that `final_index`."""
        values: NDArray[Any] = self._arrays[free_name(f"final_{port}", self._ports)][
            index
        ]
        return values
