"""The parts of clients and sessions that never wait."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from reflexd import v1
from reflexd._calls import Plan, Retries, Rpc, new_id
from reflexd._endpoint import Endpoint, FilePath, Metadata, tls_credentials
from reflexd._errors import Error
from reflexd._steps import Stepper, StepResult, StreamT

STREAM_STEPS = "/reflex.v1.Inference/StreamSteps"

# A session that cannot be closed this quickly is left to expire.
_CLOSE_SECONDS = 1.0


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
        """
        credentials = tls_credentials(tls, tls_ca, tls_cert, tls_key)
        self._endpoint = Endpoint(server, token, token_file, credentials)
        self._timeout = timeout
        self._retry_for = retry_for
        # Calls that belong to no session all go to one replica.
        self._routing_key = new_id()
        self._closed = False
        self._open_channel()

    def _open_channel(self) -> None:
        raise NotImplementedError

    def _metadata(self, routing_key: str | None) -> Metadata:
        if self._closed:
            raise ValueError("the client is closed")
        return self._endpoint.metadata(routing_key or self._routing_key)

    def _retries(self, rpc: Rpc[Any]) -> Retries:
        return Retries(rpc, self._timeout, self._retry_for)


@dataclass(frozen=True)
class Group:
    """The robots of a session object, and how they are stepped."""

    model: str
    ids: tuple[str, ...]
    tokens: tuple[bytes, ...]
    routing_key: str
    timeout: float
    version: int
    output: str | None
    partial: bool
    has_row_axis: bool

    @staticmethod
    def of_one(
        model: str,
        id: str | None,
        state: bytes,
        timeout: float,
        version: int,
        output: str | None,
    ) -> "Group":
        id = new_id(id)
        return Group(model, (id,), (state,), id, timeout, version, output, False, False)

    @staticmethod
    def of_many(
        model: str,
        ids: Sequence[str] | int,
        states: Sequence[bytes] | None,
        routing_key: str | None,
        timeout: float,
        version: int,
        output: str | None,
        partial: bool,
    ) -> "Group":
        if isinstance(ids, str):
            raise TypeError("ids must be a list of session ids, or their number")
        if isinstance(ids, int | np.integer):
            prefix = new_id()
            ids = [f"{prefix}-{row}" for row in range(ids)]
        names = tuple(ids)
        tokens = (b"",) * len(names) if states is None else tuple(states)
        if not names or len(set(names)) != len(names):
            raise ValueError("a vector session needs one or more ids, all different")
        if len(tokens) != len(names):
            raise ValueError(f"there are {len(tokens)} states for {len(names)} ids")
        key = routing_key or names[0]
        return Group(model, names, tokens, key, timeout, version, output, partial, True)


class BaseSession(Generic[StreamT]):
    def __init__(self, group: Group, open_stream: Callable[[str], StreamT]) -> None:
        template = v1.EvaluateStepRequest(
            model=group.model,
            version=group.version,
            sessions=group.ids,
            return_states=True,
            partial=group.partial,
        )
        self._group = group
        self._stepper = Stepper(
            lambda: open_stream(group.routing_key),
            template,
            group.tokens,
            group.output,
            group.has_row_axis,
        )
        self._stepping = threading.Lock()

    @property
    def last(self) -> StepResult | None:
        """The details of the latest step that returned an action."""
        return self._stepper.last

    def _turn(self) -> threading.Lock:
        """The lock to hold during a step."""
        if self._stepping.locked():
            raise RuntimeError(
                "the session is in the middle of a step; give each robot its own"
            )
        return self._stepping

    def _close_rpc(self, ids: Sequence[str], timeout: float) -> Rpc[Any]:
        return Rpc(
            "Inference/CloseSessions",
            v1.CloseSessionsResponse,
            v1.CloseSessionsRequest(model=self._group.model, sessions=ids),
            timeout=timeout,
            routing_key=self._group.routing_key,
        )

    def _wait_ready(self, timeout: float) -> Plan[None]:
        # Closing no session changes nothing, and a robot's role allows it.
        rpc = self._close_rpc((), timeout)
        rpc.retry_for = timeout
        yield rpc

    def _close(self) -> Plan[None]:
        if self._stepper.closed:
            return
        self._stepper.close()
        rpc = self._close_rpc(self._group.ids, _CLOSE_SECONDS)
        rpc.repeatable = False
        with contextlib.suppress(Error, ValueError):  # The client may be closed.
            yield rpc


class OneRobot(BaseSession[StreamT]):
    @property
    def id(self) -> str:
        return self._group.ids[0]

    @property
    def state(self) -> bytes:
        """The token from which a later session with this id can go on.

        It is empty at the start of an episode.
        """
        return self._stepper.tokens()[0]

    def reset(self) -> None:
        """Makes the next step start a new episode, on the active version."""
        self._stepper.reset((0,))


class ManyRobots(BaseSession[StreamT]):
    @property
    def ids(self) -> tuple[str, ...]:
        return self._group.ids

    @property
    def states(self) -> list[bytes]:
        """The tokens from which a later session with these ids can go on."""
        return self._stepper.tokens()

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
