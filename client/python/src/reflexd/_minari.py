"""A recording as a Minari dataset, for offline reinforcement learning."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from numpy.typing import NDArray

from reflexd._recorded_rows import RecordedRows
from reflexd._recording import Recording

_INFOS = ("step", "time", "version", "revision", "clamped", "reported")


def _episodes(rows: RecordedRows) -> Iterator[NDArray[np.intp]]:
    """The rows of each run of steps that follow one another."""
    sessions = rows["session"]
    order = np.argsort(sessions, kind="stable")
    order = order[sessions[order] >= 0]
    ends = (rows["terminated"] | rows["truncated"])[order]
    starts = (rows["started"] | rows["gap"])[order]
    breaks = ends[:-1] | starts[1:] | (np.diff(sessions[order]) != 0)
    yield from np.split(order, np.flatnonzero(breaks) + 1)


def _by_port(values: Mapping[str, Any]) -> Any:
    """A lone input stands for itself. HDF5 would take a "/" in a name for a path."""
    if len(values) == 1:
        return next(iter(values.values()))
    return {quote(name, safe=""): value for name, value in values.items()}


def _buffer(
    recording: Recording, rows: RecordedRows, episode: NDArray[np.intp]
) -> EpisodeBuffer | None:
    """Minari needs the observation after each step. None if no step has one."""
    last = episode[-1]
    final, terminated = rows["final_index"][last], rows["terminated"][last]
    # Nothing is learned from what follows a termination, so a copy can stand in
    # for it. Any other last step can only lend its observation to the one before.
    steps = episode if final >= 0 or terminated else episode[:-1]
    if len(steps) == 0:
        return None
    observations = {}
    for port in recording.inputs:
        values = rows.port(port.name)
        after = rows.final(port.name, final) if final >= 0 else values[last]
        observations[port.name] = np.concatenate([values[steps], after[None]])
    truncations = rows["truncated"][steps]
    truncations[-1] |= not terminated
    # As in Gymnasium, a step's info comes with the observation that follows it.
    described = np.concatenate([steps[:1], steps])
    return EpisodeBuffer(
        observations=_by_port(observations),
        actions=rows["executed"][steps],  # type: ignore[arg-type]
        rewards=rows["reward"][steps],  # type: ignore[arg-type]
        terminations=rows["terminated"][steps],  # type: ignore[arg-type]
        truncations=truncations,  # type: ignore[arg-type]
        infos={name: rows[name][described] for name in _INFOS},
    )


def _box(shape: Any) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, tuple(shape), np.float32)


def create_dataset(
    recording: Recording, dataset_id: str, metadata: Mapping[str, Any]
) -> minari.MinariDataset:
    rows = RecordedRows(recording)
    buffers, origins = [], []
    for episode in _episodes(rows):
        if (buffer := _buffer(recording, rows, episode)) is None:
            continue
        buffers.append(buffer)
        session = recording.session_names[rows["session"][episode[0]]]
        origins.append(
            {
                "session": session.replace("\0", "\\0"),  # HDF5 cannot hold it.
                "started": bool(rows["started"][episode[0]]),
            }
        )
    if not buffers:
        raise ValueError(
            "no step of this recording is followed by an observation; record more "
            "steps, or report final_observation"
        )
    inputs = _by_port({port.name: _box(port.shape) for port in recording.inputs})
    settings: dict[str, Any] = {
        "observation_space": spaces.Dict(inputs)
        if len(recording.inputs) > 1
        else inputs,
        "action_space": _box(rows["executed"].shape[1:]),
    }
    with warnings.catch_warnings():
        # It warns of each optional fact that is missing, such as the environment.
        warnings.filterwarnings("ignore", r".* is (set to )?None", UserWarning)
        dataset = minari.create_dataset_from_buffers(
            dataset_id, buffers, **(settings | dict(metadata))
        )
    dataset.storage.update_episode_metadata(origins)
    return dataset
