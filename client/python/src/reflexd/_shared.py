"""StreamSteps through shared memory, if the package was built with its extension."""

import enum
import os

from reflexd._errors import UnavailableError
from reflexd._paths import Declined, Event
from reflexd._wire import Request

try:
    from reflexd import _mailbox
except ImportError:  # It was built without a compiler, or for another C library.
    IS_BUILT = False
else:
    IS_BUILT = True


class _State(enum.IntEnum):
    """As in client_end.h."""

    CONNECTING = 0
    OPEN = 1
    DECLINED = 2
    ENDED = 3
    TOO_SMALL = 4


class SharedStream:
    is_shared = True

    def __init__(self, server: str, authorization: str, rows: int, spin: float) -> None:
        self.tag = object()
        self._server = server
        self._greeting = os.fsencode(server), authorization.encode()
        self._spin = spin
        self._end = _mailbox.End(*self._greeting, _mailbox.usual_capacity(rows))
        self._request: Request = ()
        self._is_sent = True
        self._closed = False

    def send(self, request: Request) -> None:
        self._request = request
        self._is_sent = self._end.send(request)

    def close(self) -> None:
        self._closed = True
        self._end.interrupt()

    def _news(self) -> Event:
        """For when there is no reply."""
        state = self._end.state()
        if state == _State.ENDED or self._closed:
            return self.tag, UnavailableError(f"nothing answers on {self._server}")
        if state == _State.DECLINED:
            return self.tag, Declined()
        if state == _State.TOO_SMALL:
            self._end = _mailbox.End(*self._greeting, self._end.needed_capacity())
            self._is_sent = False
        elif not self._is_sent:
            self.send(self._request)
        return None
