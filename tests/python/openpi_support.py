"""openpi's own client, and a policy for it. Importing this skips without the client."""

import json
import sys

import numpy as np
import pytest
from websockets.sync.client import connect

from harness import PATIENCE, ROOT

# It has a folder of its own, because it asks for a NumPy that it does not need.
sys.path.append(str(ROOT / ".tools/openpi"))
packing = pytest.importorskip("openpi_client.msgpack_numpy")
Policy = pytest.importorskip(
    "openpi_client.websocket_client_policy"
).WebsocketClientPolicy
Broker = pytest.importorskip("openpi_client.action_chunk_broker").ActionChunkBroker

HORIZON = 4


def url(server, path="", scheme="ws"):
    return f"{scheme}://{server.ready['websocket_listen']}/{path}"


def raw(address, **options):
    """A connection that has read the server's first message."""
    socket = connect(
        address, max_size=None, open_timeout=PATIENCE, legacy=True, **options
    )
    packing.unpackb(socket.recv(PATIENCE))
    return socket


def ask(socket, message):
    """Returns the reply: a map, or a text."""
    socket.send(packing.packb(message) if isinstance(message, dict) else message)
    reply = socket.recv(PATIENCE)
    return reply if isinstance(reply, str) else packing.unpackb(reply)


def camera_policy(image=(4, 4, 3), **more):
    """Adds the state and the image's first pixel to a sum. Tick i gets i + 1 sums."""
    gains = np.concatenate([(tick + 1) * np.eye(3) for tick in range(HORIZON)])
    model = {
        "inputs": [
            {"name": "state", "shape": [3]},
            {"name": "top", "shape": image, "dtype": "uint8"},
        ],
        "states": [{"name": "sum", "shape": [3], "next": "total"}],
        "layers": [
            {"type": "reshape", "inputs": ["top"], "shape": [-1]},
            {"type": "slice", "name": "pixel", "count": 3},
            {"type": "add", "name": "total", "inputs": ["state", "pixel", "sum"]},
            {
                "type": "dense",
                "out": 3 * HORIZON,
                "parameters": {"weights": gains.tolist(), "bias": 0},
            },
            {"type": "reshape", "name": "chunk", "shape": [HORIZON, 3]},
        ],
        "outputs": [
            {"name": "so_far", "value": "total"},
            {"name": "actions", "value": "chunk"},
        ],
    }
    return json.dumps(model | more).encode()
