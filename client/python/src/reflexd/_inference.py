"""Plans for the unary calls of the service Inference."""

from reflexd import v1
from reflexd._calls import Plan, Rpc, call
from reflexd._tensors import Floats, Inputs, choose_output, to_array, to_tensors


def _evaluate(model: str, inputs: Inputs, version: int) -> Plan[v1.EvaluateResponse]:
    request = v1.EvaluateRequest(
        model=model, version=version, inputs=to_tensors(inputs)
    )
    return call(Rpc("Inference/Evaluate", v1.EvaluateResponse, request))


def evaluate(
    model: str, inputs: Inputs, *, version: int = 0, output: str | None = None
) -> Plan[Floats]:
    """Runs [B, ...] rows or [T, B, ...] sequences from the initial state.

    `output` names the one to return, if the model has several.
    """
    reply = yield from _evaluate(model, inputs, version)
    return to_array(choose_output(reply.outputs, output))


def evaluate_all(
    model: str, inputs: Inputs, *, version: int = 0
) -> Plan[dict[str, Floats]]:
    """Like `evaluate`, but returns every output by name."""
    reply = yield from _evaluate(model, inputs, version)
    return {tensor.name: to_array(tensor) for tensor in reply.outputs}
