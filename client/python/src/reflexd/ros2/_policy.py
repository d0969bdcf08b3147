"""The node's link to the server."""

import contextlib
import threading
import uuid

from grpc import StatusCode

from reflexd._blocking import Client, Session
from reflexd._errors import Error, FailedPreconditionError, NotFoundError
from reflexd._tensors import Inputs
from reflexd.ros2._controller import JointCommand
from reflexd.ros2._interface import (
    Interface,
    UnfitError,
    interface_of,
    require_unchanged,
)
from reflexd.ros2._settings import Settings

_WATCH_SECONDS = 0.5
_DESCRIBE_SECONDS = 5.0
# The rest of a period is for publishing, and for reading the sensors that waited.
_STEP_SHARE_OF_PERIOD = 0.75
# A simulator's period says nothing about real time, and it may be waiting for us.
_SIMULATED_STEP_SECONDS = 1.0

_REMEDIES = {
    StatusCode.UNAVAILABLE: "check the parameters server and tls_ca",
    StatusCode.UNAUTHENTICATED: "check the parameter token_file",
}


class ServedPolicy:
    """A model on a server, for one thread.

    A thread of its own keeps asking the server about the model, so that no tick or
    service waits for that. It only assigns whole values, and so there is no lock.
    """

    def __init__(self, settings: Settings, is_simulated: bool) -> None:
        self._settings, self._is_simulated = settings, is_simulated
        self._client = Client(
            settings.server or None,
            token_file=settings.token_file or None,
            tls=settings.tls,
            tls_ca=settings.tls_ca or None,
            tls_cert=settings.tls_cert or None,
            tls_key=settings.tls_key or None,
            timeout=_DESCRIBE_SECONDS,
            retry_for=0,
        )
        self.session_id = settings.session or uuid.uuid4().hex
        self._session: Session | None = None
        self._version = 0  # Of the latest step, or 0 before the first.
        self._clamped_steps = 0

        self.interface: Interface | None = None
        """Set once, when the server first describes a version that can be run."""
        self._problem = "waiting for the server"
        self._version_problems: dict[int, str] = {}
        self._closed = False
        self._look_now = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def problem(self) -> str:
        return self._problem

    def reset(self) -> None:
        if self._session is not None:
            self._session.reset()

    def step(self, inputs: Inputs) -> JointCommand:
        session = self._session = self._session or self._open_session()
        target = session.step(inputs)
        last = session.last
        assert last is not None
        if last.versions[0] != self._version:
            self._version = last.versions[0]
            self._look_now.set()
        if why := self._version_problems.get(self._version):
            raise FailedPreconditionError(why)
        self._clamped_steps += bool(last.clamped[0])
        outputs = last.outputs
        return JointCommand(target, outputs["kp"], outputs["kd"])

    def details(self) -> dict[str, object]:
        return {
            "model": self._settings.model,
            "version": self._version,
            "clamped_steps": self._clamped_steps,
        }

    def close(self) -> None:
        self._closed = True
        self._look_now.set()
        if self._session is not None:
            self._session.close()
        self._client.close()
        self._watcher.join()

    def _open_session(self) -> Session:
        assert self.interface is not None
        timeout = _STEP_SHARE_OF_PERIOD * self.interface.period
        if self._is_simulated:
            timeout = _SIMULATED_STEP_SECONDS
        return self._client.session(
            self._settings.model,
            self.session_id,
            joints=list(self.interface.joints),
            output="joint_target",
            timeout=self._settings.step_timeout or timeout,
        )

    def _watch(self) -> None:
        checked = 0
        while not self._closed:
            try:
                # A canary, or a version that was active for a moment, may be running.
                if (running := self._version) != checked:
                    with contextlib.suppress(NotFoundError):
                        self._examine(running)
                    checked = running
                self._problem = self._examine(0)
            except Error as error:
                remedy = _REMEDIES.get(error.code)
                self._problem = (
                    f"cannot look up the model {self._settings.model!r}: {error}"
                    + (f"; {remedy}" if remedy else "")
                )
            except ValueError:
                if not self._closed:  # A closed client raises it.
                    raise
            self._look_now.wait(_WATCH_SECONDS)
            self._look_now.clear()

    def _examine(self, version: int) -> str:
        """Why the node cannot run a version, or nothing. 0 is the active one."""
        ports = self._client.describe_ports(self._settings.model, version=version)
        problem = ""
        try:
            interface = interface_of(ports, self._settings.joints)
            self.interface = self.interface or interface
            require_unchanged(self.interface, interface)
        except UnfitError as error:
            problem = f"version {ports.version} of {self._settings.model!r} {error}"
        self._version_problems[ports.version] = problem
        return problem
