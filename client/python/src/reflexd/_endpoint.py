"""Where a server is, and how to prove who is calling."""

import contextlib
import ipaddress
import os
import re
import ssl
from pathlib import Path
from typing import TypeAlias
from urllib.parse import quote

import grpc

FilePath: TypeAlias = str | os.PathLike[str]
Metadata: TypeAlias = tuple[tuple[str, str], ...]

_UNIX = ("unix:", "unix-abstract:")

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # Otherwise clients of one address share a connection and its back-off.
    "grpc.use_local_subchannel_pool": 1,
    # gRPC's own retries cost time on every message.
    "grpc.enable_retries": 0,
    # By default gRPC waits up to two minutes between attempts to connect.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # Despite its name, how long one attempt may take.
    "grpc.min_reconnect_backoff_ms": 5000,
    # Finds out that a server has vanished without closing the connection.
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 5000,
    "grpc.http2.ping_timeout_ms": 5000,
    "grpc.http2.max_pings_without_data": 0,
}


def _environment(name: str) -> str | None:
    return os.environ.get(name) or None


def _is_loopback(server: str) -> bool:
    host = re.sub(r"^(dns|ipv4|ipv6):/*", "", server).rpartition(":")[0].strip("[]")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified


def _checked_server(server: str) -> str:
    has_port = re.search(r":\d+$", server) and not re.match("(http|grpc)s?://", server)
    if has_port or server.startswith(_UNIX):
        return server
    # Without a port, gRPC would quietly try 443.
    raise ValueError(
        f"the server address {server!r} must be HOST:PORT, such as "
        "127.0.0.1:50051, or unix:PATH"
    )


def _checked_token(text: str, origin: str) -> str:
    token = text.strip()
    if not re.fullmatch("[!-~]+", token):
        raise ValueError(
            f"{origin} must hold just the token: printable ASCII, without spaces"
        )
    return token


def _read_pem(path: FilePath | None, label: bytes) -> bytes | None:
    if path is None:
        return None
    data = Path(path).read_bytes()
    if label + b"-----" not in data:
        raise ValueError(f"{path} holds no {label.decode().lower()} in PEM form")
    return data


def tls_credentials(
    wanted: bool, ca: FilePath | None, cert: FilePath | None, key: FilePath | None
) -> grpc.ChannelCredentials | None:
    ca = ca or _environment("REFLEXD_CLIENT_TLS_CA")
    cert = cert or _environment("REFLEXD_CLIENT_TLS_CERT")
    key = key or _environment("REFLEXD_CLIENT_TLS_KEY")
    if (cert is None) != (key is None):
        raise ValueError("a client certificate needs both tls_cert and tls_key")
    if not (wanted or ca or cert):
        return None
    return grpc.ssl_channel_credentials(
        # Left to itself, grpcio trusts its bundled roots and not the system's.
        _read_pem(ca or ssl.get_default_verify_paths().cafile, b"CERTIFICATE"),
        _read_pem(key, b"PRIVATE KEY"),
        _read_pem(cert, b"CERTIFICATE"),
    )


class Endpoint:
    def __init__(
        self,
        server: str | None,
        token: str | None,
        token_file: FilePath | None,
        credentials: grpc.ChannelCredentials | None,
    ) -> None:
        self.server = _checked_server(
            server or _environment("REFLEXD_SERVER") or "127.0.0.1:50051"
        )
        self.is_unix = self.server.startswith(_UNIX)
        # The server's Unix socket is always plaintext.
        self.credentials = None if self.is_unix else credentials
        self.options = list(_CHANNEL_OPTIONS.items())
        if _is_loopback(self.server):
            self.options.append(("grpc.enable_http_proxy", 0))

        if token is not None and token_file is not None:
            raise ValueError("give token or token_file, not both")
        origin = "token"
        if token is None and token_file is None:
            token_file = _environment("REFLEXD_TOKEN_FILE")
            token, origin = _environment("REFLEXD_TOKEN"), "REFLEXD_TOKEN"
        self._token_file = None if token_file is None else Path(token_file).absolute()
        if self._token_file is not None:
            token = _read_token(self._token_file)
        self._token = None if token is None else _checked_token(token, origin)

    def metadata(self, routing_key: str) -> Metadata:
        """The headers of a call."""
        if self._token_file is not None:
            # It may have been rotated. While it is being rewritten, the last holds.
            with contextlib.suppress(OSError, ValueError):
                self._token = _read_token(self._token_file)
        routing = ("reflex-session", quote(routing_key, safe=""))
        if self._token is None:
            return (routing,)
        return (routing, ("authorization", f"Bearer {self._token}"))


def _read_token(path: Path) -> str:
    return _checked_token(path.read_text("utf-8-sig", "replace"), str(path))
