"""The loops that step an environment with a served policy."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reflexd import v1
from reflexd._blocking import Client, VectorSession
from reflexd._errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    is_transient,
)
from reflexd.gym._network import describe
from reflexd.gym._simulator import Environment, Simulator
from reflexd.gym._spaces import ActionShapeError

Progress = Callable[[v1.Job], object]

# A learner may hold a step back for half of this, and a server may restart in it.
_STEP_SECONDS = 120.0
_LOOK_SECONDS = 0.25
# The networks of Stable-Baselines3.
_SAC_NETWORK: dict[str, Any] = {"hidden": (256, 256), "activation": "relu"}


def _step(policy: VectorSession, simulator: Simulator) -> int:
    """Steps and reports once, and returns the number of transitions."""
    simulator.step(policy.step(simulator.observations))
    restarted = simulator.restarted
    policy.report(
        simulator.rewards,
        terminated=simulator.ended is not None and simulator.terminated,
        truncated=simulator.ended is not None and simulator.truncated,
        final_observation=simulator.final_observations,
        where=None if restarted is None else ~restarted,
    )
    if restarted is None:
        return simulator.rows
    policy.reset(restarted)
    return simulator.rows - int(np.count_nonzero(restarted))


class _Watch:
    """Tells whether a job wants more steps, and asks the server only now and then."""

    def __init__(
        self, client: Client, job: v1.Job, on_progress: Progress | None
    ) -> None:
        self._client = client
        self._job = job
        self._on_progress = on_progress
        self._next_look = time.monotonic() + _LOOK_SECONDS
        self._owed = job.total_steps - job.progress.step

    def wants_more_after(self, steps: int) -> bool:
        self._owed -= steps
        # Once this simulator has given enough, the end may come at any step.
        if self._owed >= 0 and time.monotonic() < self._next_look:
            return True
        return self.look()

    def look(self) -> bool:
        try:
            self._job = self._client.training.get(self._job)
        except Error as error:
            if not is_transient(error):
                raise
        job = self._job
        if self._on_progress is not None:
            self._on_progress(job)
        self._next_look = time.monotonic() + _LOOK_SECONDS
        # The job's count lags, and after a crash it goes back to a checkpoint.
        lacking = job.total_steps - job.progress.step
        self._owed = min(self._owed, lacking) if self._owed >= 0 else lacking // 16
        return job.state == v1.JOB_STATE_RUNNING


def explore(
    client: Client,
    job: v1.Job | str,
    envs: Environment,
    *,
    seed: int | None = None,
    name: str | None = None,
    simulated: bool = True,
    on_progress: Progress | None = None,
) -> v1.Job:
    """Feeds a running job with an environment's steps, and returns it at its end.

    Several programs may feed one job. Raises JobError unless it succeeds.

    Args:
        client: A connection to the server.
        job: The job or its id, as from `Client.learn` or `reflexctl learn --detach`.
        envs: The environment, which is reset first and left open.
        seed: Of that reset, and of the exploring noise.
        name: Row i steps as the session NAME-i. Default: a random name. A run repeats
            itself only with the same seed and name.
        simulated: Lets the learner slow the steps. Pass False for a real robot.
        on_progress: Gets the job about four times a second.
    """
    simulator = Simulator(envs)
    job = client.training.get(job)
    if not job.settings.HasField("learning"):
        raise ValueError(f"{job.id} does not learn from rewards")
    watch = _Watch(client, job, on_progress)
    rows = simulator.rows
    wanted = job.state == v1.JOB_STATE_RUNNING
    with client.vector_session(
        job.model,
        rows if name is None else [f"{name}-{row}" for row in range(rows)],
        timeout=_STEP_SECONDS,
        explore=True,
        simulated=simulated,
        seed=seed,
    ) as policy:
        simulator.reset(seed)
        last_step: float | None = None  # When one last succeeded.
        while wanted:
            try:
                steps = _step(policy, simulator)
            except (
                ActionShapeError,
                FailedPreconditionError,
                InvalidArgumentError,
                NotFoundError,
            ):
                # The job's weights are gone once it has stopped, and for a moment
                # while it moves to another server.
                if not watch.look():
                    break
                if last_step is None or time.monotonic() > last_step + _STEP_SECONDS:
                    raise
                time.sleep(_LOOK_SECONDS)
                policy.reset()
                simulator.reset(None)
            else:
                last_step = time.monotonic()
                wanted = watch.wants_more_after(steps)
    return client.training.wait(job, on_progress=on_progress)


def _is_served(client: Client, model: str) -> bool:
    try:
        client.models.get(model)
    except NotFoundError:
        return False
    return True


def learn(
    client: Client,
    model: str,
    envs: Environment,
    algorithm: str,
    steps: int,
    *,
    seed: int | None = None,
    simulated: bool = True,
    on_progress: Progress | None = None,
    **settings: Any,
) -> v1.Job:
    """Starts a job, feeds it until it has published, and returns it.

    The job starts from the model's active version. If there is no such model and no
    `description`, it starts from a network that `describe` makes. An exception, such
    as Ctrl-C, cancels the job at a checkpoint.

    `settings` are those of `Client.learn`. The action's bounds, or that it is
    discrete, come from its space. The other arguments are those of `explore`. With
    a `seed`, a simulated run repeats itself.
    """
    settings = Simulator(envs).actions.settings() | settings
    has_start = settings.get("description") or settings.get("version")
    if not has_start and not _is_served(client, model):
        network = _SAC_NETWORK if algorithm.lower() == "sac" else {}
        settings["description"] = describe(envs, seed=seed or 0, **network)
    job = client.learn(model, algorithm, steps, seed=seed or 0, **settings)
    try:
        return explore(
            client,
            job,
            envs,
            seed=seed,
            name=None if seed is None else f"seed{seed}",
            simulated=simulated,
            on_progress=on_progress,
        )
    except BaseException:
        with contextlib.suppress(Error):
            client.training.cancel(job)
        raise


def evaluate(
    client: Client,
    model: str,
    envs: Environment,
    episodes: int = 20,
    *,
    version: int = 0,
    output: str | None = None,
    seed: int | None = None,
) -> NDArray[np.float64]:
    """Returns the return of each of so many episodes, played without exploring.

    Each row plays an equal share of them, since the first to end would be the
    shortest. Nothing is reported to the server.
    """
    if episodes < 1:
        raise ValueError(f"episodes must be 1 or more, not {episodes}")
    simulator = Simulator(envs)
    rows = simulator.rows
    returns = np.zeros(episodes)
    playing = np.arange(rows)  # The index of each row's episode.
    totals = np.zeros(rows)
    with client.vector_session(
        model, rows, timeout=_STEP_SECONDS, version=version, output=output
    ) as policy:
        simulator.reset(seed)
        while playing.min() < episodes:
            simulator.step(policy.step(simulator.observations))
            totals += simulator.rewards
            if (ended := simulator.ended) is not None:
                counts = ended & (playing < episodes)
                returns[playing[counts]] = totals[counts]
                playing[ended] += rows
            for fresh in ended, simulator.restarted:
                if fresh is not None:
                    totals[fresh] = 0
                    policy.reset(fresh)
    return returns
