"""Shorthands for Triton's Python client."""

import contextlib
import queue

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from harness import PATIENCE


def client_of(server, **options):
    return triton.InferenceServerClient(server.address, **options)


def tensors(arrays):
    """The inputs for arrays by name, or for the one array named `input`."""
    if isinstance(arrays, np.ndarray):
        arrays = {"input": arrays}
    return [
        triton.InferInput(
            name, array.shape, np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


class Stream:
    """A client's one stream. A reply is a result, or an exception."""

    def __init__(self, client, headers):
        self._client = client
        self._replies = queue.SimpleQueue()
        client.start_stream(
            lambda result, error: self._replies.put(error or result), headers=headers
        )

    def send(self, model, arrays, **options):
        self._client.async_stream_infer(model, tensors(arrays), **options)

    def receive(self):
        return self._replies.get(timeout=PATIENCE)

    def infer(self, model, arrays, **options):
        self.send(model, arrays, **options)
        reply = self.receive()
        if isinstance(reply, Exception):
            raise reply
        return reply


@contextlib.contextmanager
def stream_to(server, headers=None):
    with client_of(server) as client:
        yield Stream(client, headers)
