"""Plans for the service Training. Jobs and datasets are given as such or by id."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from reflexd import v1
from reflexd._calls import CHUNK_BYTES, Plan, Rpc, build, call, new_id
from reflexd._endpoint import FilePath
from reflexd._errors import Error, JobError
from reflexd._recording import Recording
from reflexd._tensors import Arrays, elements, fill, numbers, to_tensors

_OUTCOMES = {
    v1.JOB_STATE_CANCELLED: "was cancelled",
    v1.JOB_STATE_FAILED: "failed",
    v1.JOB_STATE_DIVERGED: "diverged",
}


def _id(thing: v1.Job | v1.Dataset | str | None) -> str | None:
    return thing if thing is None or isinstance(thing, str) else thing.id


def _settings(fields: Mapping[str, Any]) -> v1.TrainingSettings:
    if isinstance(publish := fields.get("publish"), bool):
        fields = {**fields, "publish": v1.PublishPolicy() if publish else None}
    return build(v1.TrainingSettings, fields)


def upload_dataset(
    arrays: Arrays, *, request_id: str | None = None
) -> Plan[v1.Dataset]:
    """Stores an array for each port, and perhaps `resets`, `mask` and `weights`."""
    checked = {name: numbers(name, value) for name, value in arrays.items()}
    first = v1.UploadDatasetRequest(request_id=new_id(request_id))

    def requests() -> Iterator[v1.UploadDatasetRequest]:
        yield first
        count = CHUNK_BYTES // 4
        for name, array in checked.items():
            flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
            for start in range(0, max(array.size, 1), count):
                piece = v1.Tensor(name=name, shape=() if start else array.shape)
                fill(piece, flat[start : start + count])
                yield v1.UploadDatasetRequest(arrays=[piece])

    return call(Rpc("Training/UploadDataset", v1.Dataset, requests))


def list_datasets() -> Plan[list[v1.Dataset]]:
    """Describes the stored datasets."""
    request = v1.ListDatasetsRequest()
    rpc = Rpc("Training/ListDatasets", v1.ListDatasetsResponse, request)
    return list((yield from call(rpc)).datasets)


def delete_dataset(
    dataset: v1.Dataset | str, *, request_id: str | None = None
) -> Plan[None]:
    """Removes a dataset that no running job uses."""
    request = v1.DeleteDatasetRequest(
        dataset=_id(dataset), request_id=new_id(request_id)
    )
    yield Rpc("Training/DeleteDataset", v1.DeleteDatasetResponse, request)


def _timestamp(
    name: str, moment: float | datetime | timedelta | None
) -> Timestamp | None:
    if moment is None:
        return None
    if isinstance(moment, timedelta):
        moment = time.time() - abs(moment.total_seconds())
    seconds = moment.timestamp() if isinstance(moment, datetime) else float(moment)
    if not 0 <= seconds < 1e11:
        raise ValueError(f"{name} must be a time in Unix seconds, not {moment}")
    whole, microseconds = divmod(round(seconds * 1e6), 10**6)
    return Timestamp(seconds=whole, nanos=1000 * microseconds)


def download_recording(
    model: str,
    *,
    sessions: str | Iterable[str] | None = None,
    since: float | datetime | timedelta | None = None,
    until: float | datetime | timedelta | None = None,
) -> Plan[Recording]:
    """Returns what a model with the setting `record` or `record_rows` has served.

    Args:
        model: The model's name.
        sessions: Only the steps of this id, or of these.
        since: Only steps from this time on. A number is Unix seconds, and a
            timedelta is that long ago.
        until: Only steps before this time.
    """
    request = v1.DownloadRecordingRequest(
        model=model,
        sessions=[sessions] if isinstance(sessions, str) else sessions,
        since=_timestamp("since", since),
        until=_timestamp("until", until),
    )
    if sessions is not None and not request.sessions:
        raise ValueError("sessions is empty; name some, or pass None for all")
    replies: list[v1.DownloadRecordingResponse] = []

    def requests() -> list[v1.DownloadRecordingRequest]:
        replies.clear()  # Of an earlier attempt.
        return [request]

    yield Rpc(
        "Training/DownloadRecording",
        v1.DownloadRecordingResponse,
        requests,
        replies.append,
    )
    pieces: dict[str, list[v1.Tensor]] = {}
    for reply in replies:
        for piece in reply.arrays:
            pieces.setdefault(piece.name, []).append(piece)
    return Recording(
        {
            name: np.concatenate([elements(p) for p in own]).reshape(own[0].shape[:])
            for name, own in pieces.items()
        },
        [name for reply in replies for name in reply.session_names],
        [notice for reply in replies for notice in reply.notices],
        [port for reply in replies for port in reply.inputs],
        [port for reply in replies for port in reply.outputs],
    )


def start(
    model: str,
    dataset: v1.Dataset | str | None = None,
    *,
    validation: v1.Dataset | str | None = None,
    version: int = 0,
    description: str = "",
    owns_datasets: bool = False,
    request_id: str | None = None,
    **settings: Any,
) -> Plan[v1.Job]:
    """Starts a job from a version or a JSON description. With no dataset it is live.

    `settings` are fields of `v1.TrainingSettings`, such as loss="mse", epochs=10 and
    publish=True. For more choices, give publish=v1.PublishPolicy(...).
    """
    request = v1.StartJobRequest(
        model=model,
        version=version,
        description=description,
        dataset=_id(dataset),
        validation_dataset=_id(validation),
        settings=_settings(settings),
        owns_datasets=owns_datasets,
        request_id=new_id(request_id),
    )
    return call(Rpc("Training/StartJob", v1.Job, request))


def wait(
    job: v1.Job | str,
    *,
    on_progress: Callable[[v1.Job], object] | None = None,
    timeout: float = math.inf,
) -> Plan[v1.Job]:
    """Follows a job until it stops. Raises JobError unless it succeeded."""
    request = v1.WatchJobRequest(job=_id(job))
    rpc = Rpc("Training/WatchJob", v1.Job, lambda: [request], on_progress)
    rpc.timeout, rpc.follows = timeout, True
    last = yield from call(rpc)
    if last.state == v1.JOB_STATE_SUCCEEDED:
        return last
    outcome = _OUTCOMES.get(last.state, "stopped")
    error = JobError(f"job {last.id} {outcome}: {last.error}".rstrip(": "))
    error.job = last
    raise error


def _start_with(
    data: Sequence[Arrays],
    model: str,
    version: int,
    description: str,
    settings: Mapping[str, Any],
) -> Plan[v1.Job]:
    """Uploads any training and validation data for one job, and starts that."""
    _settings(settings)  # A mistake shows before the upload.
    datasets: list[v1.Dataset] = []
    try:
        for arrays in data:
            datasets.append((yield from upload_dataset(arrays)))
        return (
            yield from start(
                model,
                datasets[0] if datasets else None,
                validation=datasets[1] if len(datasets) > 1 else None,
                version=version,
                description=description,
                owns_datasets=bool(datasets),
                **settings,
            )
        )
    except Exception:
        for dataset in datasets:
            with contextlib.suppress(Error):
                yield from delete_dataset(dataset)
        raise


def train(
    model: str,
    arrays: Arrays,
    *,
    validation: Arrays | None = None,
    version: int = 0,
    description: str = "",
    on_progress: Callable[[v1.Job], object] | None = None,
    **settings: Any,
) -> Plan[v1.Job]:
    """Uploads the arrays for one job, starts it and waits. See `start` and `wait`."""
    data = [arrays] if validation is None else [arrays, validation]
    job = yield from _start_with(data, model, version, description, settings)
    return (yield from wait(job, on_progress=on_progress))


def _learning_settings(algorithm: str, given: Mapping[str, Any]) -> v1.LearningSettings:
    fields = dict(given)
    for name in fields.keys() & {"action_min", "action_max", "residual"}:
        if fields[name] is not None:
            fields[name] = numbers(name, fields[name]).reshape(-1).tolist()
    return build(v1.LearningSettings, fields | {"algorithm": algorithm})


def learn(
    model: str,
    algorithm: str,
    steps: int,
    *,
    version: int = 0,
    description: str = "",
    demonstrations: Recording | FilePath | None = None,
    **settings: Any,
) -> Plan[v1.Job]:
    """Starts a job that learns from what exploring sessions report.

    It returns once the job takes experience. `training.wait` follows it to its end.

    Args:
        model: The model that it starts from and publishes to.
        algorithm: "ppo" or "sac".
        steps: It ends after so many reported steps.
        version: The version to start from, instead of the active one.
        description: A JSON description to start from. The model need not exist.
        demonstrations: For SAC, a recording with rewards, or the path of its .npz.
        settings: Fields of `v1.LearningSettings`, such as action_min=-2, action_max=2
            or discrete=True, and those of `v1.TrainingSettings` that it names.
    """
    if steps < 1:
        raise ValueError(f"steps must be 1 or more, not {steps}")
    own = settings.keys() & v1.LearningSettings.DESCRIPTOR.fields_by_name.keys()
    learning = _learning_settings(algorithm, {name: settings.pop(name) for name in own})
    settings |= {"learning": learning, "max_steps": int(steps)}
    if demonstrations is not None and not isinstance(demonstrations, Recording):
        demonstrations = Recording.load(demonstrations)
    data = [] if demonstrations is None else [demonstrations.arrays]
    return (yield from _start_with(data, model, version, description, settings))


def get(job: v1.Job | str) -> Plan[v1.Job]:
    """Returns a job as it is now."""
    return call(Rpc("Training/GetJob", v1.Job, v1.GetJobRequest(job=_id(job))))


def list_jobs(model: str = "") -> Plan[list[v1.Job]]:
    """Returns all jobs, or one model's, oldest first."""
    rpc = Rpc("Training/ListJobs", v1.ListJobsResponse, v1.ListJobsRequest(model=model))
    return list((yield from call(rpc)).jobs)


def feed(job: v1.Job | str, batch: Arrays) -> Plan[v1.FeedJobResponse]:
    """Trains a live job on one batch."""
    request = v1.FeedJobRequest(job=_id(job), arrays=to_tensors(batch))
    # On the wire, a stream of one request and one reply is a unary call.
    return call(Rpc("Training/FeedJob", v1.FeedJobResponse, request, repeatable=False))


def _steer(method: str, request: Message) -> Plan[v1.Job]:
    return call(Rpc(f"Training/{method}", v1.Job, request))


def finish(job: v1.Job | str, *, request_id: str | None = None) -> Plan[v1.Job]:
    """Ends a job early, as a success. This is how a live job ends."""
    request = v1.FinishJobRequest(job=_id(job), request_id=new_id(request_id))
    return _steer("FinishJob", request)


def cancel(job: v1.Job | str, *, request_id: str | None = None) -> Plan[v1.Job]:
    """Stops a job at a checkpoint."""
    request = v1.CancelJobRequest(job=_id(job), request_id=new_id(request_id))
    return _steer("CancelJob", request)


def resume(job: v1.Job | str, *, request_id: str | None = None) -> Plan[v1.Job]:
    """Goes on with a job that was cancelled or failed."""
    request = v1.ResumeJobRequest(job=_id(job), request_id=new_id(request_id))
    return _steer("ResumeJob", request)


def publish(
    job: v1.Job | str,
    *,
    hold: bool = False,
    only_if_improved: bool = False,
    request_id: str | None = None,
) -> Plan[v1.PublishJobResponse]:
    """Makes a version of a job's latest weights."""
    request = v1.PublishJobRequest(
        job=_id(job),
        hold=hold,
        only_if_improved=only_if_improved,
        request_id=new_id(request_id),
    )
    return call(Rpc("Training/PublishJob", v1.PublishJobResponse, request))


def delete(job: v1.Job | str, *, request_id: str | None = None) -> Plan[None]:
    """Forgets a job that is not running. Its versions stay."""
    request = v1.DeleteJobRequest(job=_id(job), request_id=new_id(request_id))
    yield Rpc("Training/DeleteJob", v1.DeleteJobResponse, request)


def compute_gradients(
    model: str, batch: Arrays, *, version: int = 0, **settings: Any
) -> Plan[v1.ComputeGradientsResponse]:
    """Returns the loss and the gradients' norms for one batch. It changes nothing."""
    request = v1.ComputeGradientsRequest(
        model=model,
        version=version,
        arrays=to_tensors(batch),
        settings=_settings(settings),
    )
    return call(Rpc("Training/ComputeGradients", v1.ComputeGradientsResponse, request))
