"""A TCP relay that falls silent in the middle of a message, as a lost node does."""

import contextlib
import socket
import threading

# Past the statement's text, and short of the end of its arguments.
_BYTES_AFTER_MARK = 200


def in_background(task, *arguments):
    """Runs it on a thread, until it ends or one of its sockets is closed."""

    def run():
        with contextlib.suppress(OSError):
            task(*arguments)

    threading.Thread(target=run, daemon=True).start()


class SilentLink:
    """Passes connections on to a local port, and never tells it that one has ended.

    Once a client has sent one of `marks`, little more of that connection arrives.
    """

    def __init__(self, port):
        self.marks = []
        self.silenced = set()  # The marks that have been met.
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.port = self._listener.getsockname()[1]
        in_background(self._accept)

    def close(self):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(self._target)
            self._sockets += [client, server]
            in_background(self._relay, client, server)
            in_background(self._relay, server, client)

    def _relay(self, source, sink):
        while data := source.recv(1 << 16):
            if mark := next((mark for mark in self.marks if mark in data), None):
                sink.sendall(data[: data.index(mark) + _BYTES_AFTER_MARK])
                self.silenced.add(mark)
                return
            sink.sendall(data)
