"""The parts of clients and sessions that never wait."""

import logging
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from reflexd import _shared, v1
from reflexd._calls import Plan, Retries, Rpc, call, new_id
from reflexd._endpoint import Endpoint, FilePath, Metadata, tls_credentials
from reflexd._errors import Error
from reflexd._inference import noise_key
from reflexd._paths import Openers, Paths, Stream, StreamT
from reflexd._reports import Outcomes
from reflexd._steps import Stepper, StepResult
from reflexd._tensors import Inputs

_log = logging.getLogger("reflexd")

STREAM_STEPS = "/reflex.v1.Inference/StreamSteps"

# A session that cannot be closed this quickly is left to expire.
_CLOSE_SECONDS = 1.0
# A last report is worth waiting for a server that restarts.
_REPORT_SECONDS = 10.0


class BaseClient:
    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls: bool = False,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
        timeout: float = 600.0,
        retry_for: float = 5.0,
        shared_memory: bool = True,
        spin: float = 0.0005,
        resend: bool = True,
    ) -> None:
        """Returns at once, and connects when it is first used.

        Args:
            server: HOST:PORT or unix:PATH. Default: $REFLEXD_SERVER, or else
                127.0.0.1:50051.
            token: A bearer token. Default: $REFLEXD_TOKEN.
            token_file: A file with the token, which may change. Default:
                $REFLEXD_TOKEN_FILE.
            tls: Uses TLS with the system's roots. The next three imply TLS.
            tls_ca: The roots to trust instead. Default: $REFLEXD_CLIENT_TLS_CA.
            tls_cert: For mutual TLS. Default: $REFLEXD_CLIENT_TLS_CERT.
            tls_key: Its private key. Default: $REFLEXD_CLIENT_TLS_KEY.
            timeout: The seconds that a call other than a step may take.
            retry_for: The seconds for which such a call tries an absent server.
            shared_memory: On unix:PATH, steps use it if the server offers it.
            spin: The seconds for which such a step polls before it sleeps.
            resend: Over TCP, a step whose reply is overdue goes again on a spare
                connection.
        """
        if not spin >= 0:
            raise ValueError(f"spin must be zero or more seconds, not {spin}")
        credentials = tls_credentials(tls, tls_ca, tls_cert, tls_key)
        self._endpoint = Endpoint(server, token, token_file, credentials)
        self._timeout = timeout
        self._retry_for = retry_for
        # Calls that belong to no session all go to one replica.
        self._routing_key = new_id()
        is_unix = self._endpoint.is_unix
        self._shares_memory = shared_memory and is_unix and _shared.IS_BUILT
        self._spin = spin
        self._resends = resend and not is_unix
        self._shared_streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._closed = False
        self._open_channels()

    def _open_channels(self) -> None:
        raise NotImplementedError

    def _connect(self, connection: int) -> None:
        """Starts to connect a spare channel."""
        raise NotImplementedError

    def _openers(
        self,
        group: "Group",
        grpc_stream: Callable[[int, Metadata], StreamT],
        shared_stream: Callable[[str, str, int, float], StreamT],
    ) -> Openers[StreamT]:
        def open_shared() -> StreamT:
            token = dict(self._metadata(None)).get("authorization", "")
            server, rows = self._endpoint.server, len(group.ids)
            stream = shared_stream(server, token, rows, self._spin)
            self._shared_streams.add(stream)
            return stream

        # A server may hold a simulator's step back on purpose.
        resends = self._resends and not group.options.simulated
        return Openers(
            lambda number: grpc_stream(number, self._metadata(group.routing_key)),
            open_shared if self._shares_memory else None,
            self._connect if resends else None,
        )

    def _begin_closing(self) -> None:
        self._closed = True
        for stream in list(self._shared_streams):
            stream.close()

    def _metadata(self, routing_key: str | None) -> Metadata:
        if self._closed:
            raise ValueError("the client is closed")
        return self._endpoint.metadata(routing_key or self._routing_key)

    def _retries(self, rpc: Rpc[Any]) -> Retries:
        return Retries(rpc, self._timeout, self._retry_for)


@dataclass(frozen=True)
class StepOptions:
    """What `session` and `vector_session` both take."""

    timeout: float
    version: int
    output: str | None
    joints: Sequence[str] | None
    explore: bool
    simulated: bool
    seed: int | None
    chunk_output: str | None = None

    @staticmethod
    def for_chunks(
        timeout: float,
        version: int,
        output: str | None,
        joints: Sequence[str] | None,
        seed: int | None,
    ) -> "StepOptions":
        """A chunk session never explores. An empty output names the action."""
        return StepOptions(
            timeout,
            version,
            output,
            joints,
            explore=False,
            simulated=False,
            seed=seed,
            chunk_output=output or "",
        )

    def noise_key(self) -> int:
        return secrets.randbits(64) if self.seed is None else noise_key(self.seed)

    def joint_names(self) -> list[str]:
        if isinstance(self.joints, str):
            raise TypeError("joints must be a list of names")
        names = [] if self.joints is None else list(self.joints)
        if self.joints is not None and not names:
            raise ValueError("joints is empty; list every joint, or leave it out")
        for index, name in enumerate(names):
            if (first := names.index(name)) != index:
                raise ValueError(
                    f"joint {name!r} is listed twice, at {first} and at {index}"
                )
        return names


@dataclass(frozen=True)
class Group:
    """The robots of a session object, and how they are stepped."""

    model: str
    ids: tuple[str, ...]
    tokens: tuple[bytes, ...]
    routing_key: str
    options: StepOptions
    partial: bool
    has_row_axis: bool

    @staticmethod
    def of_one(
        model: str, id: str | None, state: bytes, options: StepOptions
    ) -> "Group":
        id = new_id(id)
        return Group(model, (id,), (state,), id, options, False, False)

    @staticmethod
    def of_many(
        model: str,
        ids: Sequence[str] | int,
        states: Sequence[bytes] | None,
        routing_key: str | None,
        options: StepOptions,
        partial: bool,
    ) -> "Group":
        if isinstance(ids, str):
            raise TypeError("ids must be a list of session ids, or their number")
        if isinstance(ids, int | np.integer):
            # Short, since each step sends them all.
            prefix = secrets.token_hex(5)
            ids = [f"{prefix}-{row}" for row in range(ids)]
        names = tuple(ids)
        tokens = (b"",) * len(names) if states is None else tuple(states)
        if not names or len(set(names)) != len(names):
            raise ValueError("a vector session needs one or more ids, all different")
        if len(tokens) != len(names):
            raise ValueError(f"there are {len(tokens)} states for {len(names)} ids")
        key = routing_key or names[0]
        return Group(model, names, tokens, key, options, partial, True)


def unless_stepping(lock: threading.Lock) -> threading.Lock:
    """Gives the lock that a session holds during a step, if no step holds it now."""
    if lock.locked():
        raise RuntimeError(
            "the session is in the middle of a step; give each robot its own"
        )
    return lock


class BaseSession(Generic[StreamT]):
    def __init__(self, group: Group, openers: Openers[StreamT]) -> None:
        template = v1.EvaluateStepRequest(
            model=group.model,
            version=group.options.version,
            joints=group.options.joint_names(),
            sessions=group.ids,
            return_states=True,
            partial=group.partial,
            chunk_output=group.options.chunk_output,
            explore=group.options.explore,
            simulated=group.options.simulated,
            noise_key=group.options.noise_key(),
        )
        self._group = group
        self._joints = list(template.joints)
        self._timeout = group.options.timeout
        self._paths = Paths(openers)
        self._stepper = Stepper(
            self._paths,
            template,
            group.tokens,
            group.options.output,
            group.has_row_axis,
        )
        self._stepping = threading.Lock()

    @property
    def last(self) -> StepResult | None:
        """The details of the latest step that returned an action."""
        return self._stepper.last

    @property
    def uses_shared_memory(self) -> bool:
        """Whether the latest step went through shared memory."""
        return self._paths.uses_shared_memory

    def _report(self, outcomes: Outcomes) -> None:
        if self._paths.closed:
            raise ValueError("the session is closed; report before closing it")
        with unless_stepping(self._stepping):
            self._stepper.report(outcomes)

    def _close_rpc(
        self, timeout: float, **fields: Any
    ) -> Rpc[v1.CloseSessionsResponse]:
        return Rpc(
            "Inference/CloseSessions",
            v1.CloseSessionsResponse,
            v1.CloseSessionsRequest(model=self._group.model, **fields),
            timeout=timeout,
            routing_key=self._group.routing_key,
        )

    def _wait_ready(self, timeout: float) -> Plan[None]:
        # Closing no session changes nothing, and a robot's role allows it.
        rpc = self._close_rpc(timeout)
        rpc.retry_for = timeout
        yield rpc

    def _close(self) -> Plan[None]:
        if self._paths.closed:
            return
        self._paths.close()
        if self._stepping.acquire(blocking=False):
            self._paths.drop()  # Gives shared memory back now, not with this object.
            self._stepping.release()
        reports = self._stepper.ledger.reports()
        rpc = self._close_rpc(
            _REPORT_SECONDS if reports else _CLOSE_SECONDS,
            sessions=self._group.ids,
            marks=np.frombuffer(self._stepper.memory.marks, "<u4").tolist(),
            reports=reports,
            joints=self._joints,
            explore=self._group.options.explore,
        )
        rpc.repeatable = bool(reports)
        try:
            reply = yield from call(rpc)
        except (Error, ValueError) as error:  # The client may be closed.
            if reports:
                _log.warning("the last report may not have been counted: %s", error)
        else:
            if reply.HasField("report_error"):
                _log.warning("%s", reply.report_error.message)


class OneRobot(BaseSession[StreamT]):
    @property
    def id(self) -> str:
        return self._group.ids[0]

    @property
    def state(self) -> bytes:
        """The token from which a later session with this id can go on.

        It is empty at the start of an episode.
        """
        return self._stepper.states()[0]

    def reset(self) -> None:
        """Makes the next step start a new episode, on the active version."""
        self._stepper.reset((0,))

    def report(
        self,
        reward: ArrayLike,
        *,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
        final_observation: Inputs | None = None,
        executed: ArrayLike | None = None,
    ) -> None:
        """Describes the last step that returned an action, once.

        It does not wait: the report goes with the next step, or with `close`.

        Args:
            reward: A finite number.
            terminated: The task has ended, so the next step starts an episode.
            truncated: The same, but a limit of time ended it.
            final_observation: What the robot saw at the episode's end.
            executed: The action that was really carried out, if it was another.
        """
        self._report(
            Outcomes(reward, terminated, truncated, final_observation, executed)
        )


class ManyRobots(BaseSession[StreamT]):
    @property
    def ids(self) -> tuple[str, ...]:
        return self._group.ids

    @property
    def states(self) -> list[bytes]:
        """The tokens from which a later session with these ids can go on."""
        return self._stepper.states()

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Makes the next step start a new episode where `mask` is true, or for all."""
        count = len(self.ids)
        flags = np.ones(count, bool) if mask is None else np.asarray(mask)
        # Integers could be flags or row numbers, and a guess resets the wrong robot.
        if flags.dtype != bool or flags.shape != (count,):
            raise ValueError(
                f"the mask must be {count} bools, not {flags.dtype} of {flags.shape}"
            )
        self._stepper.reset(np.flatnonzero(flags).tolist())

    def report(
        self,
        rewards: ArrayLike,
        *,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
        final_observation: Inputs | None = None,
        executed: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        """Like `Session.report`, with a row for each robot in each array.

        Of `final_observation`, only the rows that end are read. With `partial`, a
        row that the step refused is not reported on, but its flags still reset it.
        `where` leaves out the rows in which it is false, as if they had not reported.
        """
        self._report(
            Outcomes(rewards, terminated, truncated, final_observation, executed, where)
        )
