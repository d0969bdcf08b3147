"""A bare HTTP/2 client that opens no call, and only pings."""

import socket
import struct

from harness import PATIENCE

_SETTINGS, _PING, _GOAWAY, _ACK = 4, 6, 7, 1


class Pinger:
    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host, int(port)), PATIENCE)
        self._frames = self._socket.makefile("rb")
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(_SETTINGS, 0, b"")

    def _send(self, kind, flags, payload):
        header = struct.pack(">I", len(payload))[1:] + bytes([kind, flags, 0, 0, 0, 0])
        self._socket.sendall(header + payload)

    def ping(self):
        """Returns whether the server answered, and still wants the connection."""
        self._send(_PING, 0, b"are you?")
        while len(header := self._frames.read(9)) == 9:
            payload = self._frames.read(int.from_bytes(header[:3], "big"))
            kind, is_answer = header[3], header[4] & _ACK
            if kind == _GOAWAY:
                break
            if kind == _PING and is_answer:
                return True
            if kind in (_SETTINGS, _PING) and not is_answer:
                self._send(kind, _ACK, payload if kind == _PING else b"")
        return False

    def close(self):
        self._frames.close()
        self._socket.close()
