"""Plans for the unary calls of the service Inference."""

import operator
from collections.abc import Sequence

from reflexd import v1
from reflexd._calls import Plan, Rpc, call
from reflexd._frames import Observed, numbers_or_frames, to_message
from reflexd._tensors import Floats, by_name, choose_output, to_array, to_tensor


def noise_key(seed: int) -> int:
    if not 0 <= (key := operator.index(seed)) < 2**64:
        raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {seed}")
    return key


def _evaluate(
    model: str, inputs: Observed, version: int, seed: int
) -> Plan[v1.EvaluateResponse]:
    request = v1.EvaluateRequest(
        model=model, version=version, noise_key=noise_key(seed)
    )
    for name, value in by_name(inputs).items():
        array = numbers_or_frames(name, value)
        if array.dtype.kind == "O":
            request.frames.append(to_message(name, array))
        else:
            request.inputs.append(to_tensor(name, array))
    return call(Rpc("Inference/Evaluate", v1.EvaluateResponse, request))


def evaluate(
    model: str,
    inputs: Observed,
    *,
    version: int = 0,
    output: str | None = None,
    seed: int = 0,
) -> Plan[Floats]:
    """Runs [B, ...] rows or [T, B, ...] sequences from the initial state.

    `output` names the one to return, if the model has several. `seed` decides the
    noise of a model that starts from noise.
    """
    reply = yield from _evaluate(model, inputs, version, seed)
    return to_array(reply.outputs[choose_output(reply, output)])


def evaluate_all(
    model: str, inputs: Observed, *, version: int = 0, seed: int = 0
) -> Plan[dict[str, Floats]]:
    """Like `evaluate`, but returns every output by name."""
    reply = yield from _evaluate(model, inputs, version, seed)
    return {tensor.name: to_array(tensor) for tensor in reply.outputs}


def describe_ports(model: str, *, version: int = 0) -> Plan[v1.DescribePortsResponse]:
    """The model's inputs, outputs and control period. A robot's token may ask."""
    request = v1.DescribePortsRequest(model=model, version=version)
    return call(Rpc("Inference/DescribePorts", v1.DescribePortsResponse, request))


def close_sessions(
    model: str = "", ids: Sequence[str] = (), *, owner: str | None = None
) -> Plan[int]:
    """Closes sessions by id, and returns how many were open.

    An operator can name the token whose sessions are meant as `owner`. Without `ids`
    that closes all of that name's, and without `model` in every model.
    """
    if isinstance(ids, str):
        raise TypeError("ids must be a list of session ids")
    request = v1.CloseSessionsRequest(model=model, sessions=ids, owner=owner)
    rpc = Rpc("Inference/CloseSessions", v1.CloseSessionsResponse, request)
    rpc.routing_key = ids[0] if ids else None
    reply = yield from call(rpc)
    return reply.closed
