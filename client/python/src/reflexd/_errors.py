"""Exceptions, one for each status that a program may want to tell apart."""

import grpc
from grpc import StatusCode

from reflexd import v1


class Error(Exception):
    """The server refused a call, or could not be reached."""

    code: StatusCode = StatusCode.UNKNOWN
    row: int | None = None
    """In a step, the row at fault, if one is."""


class InvalidArgumentError(Error):
    """A wrong shape or name, a value that is not finite, or an unusable file."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(Error):
    """An unknown model, version, dataset or job."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(Error):
    """The request id was used for another request."""

    code = StatusCode.ALREADY_EXISTS


class FailedPreconditionError(Error):
    """Not possible as things stand. A session on a revoked version must reset."""

    code = StatusCode.FAILED_PRECONDITION


class OutOfRangeError(Error):
    """A result was not finite, or an index or a whole number was out of range."""

    code = StatusCode.OUT_OF_RANGE


class ResourceExhaustedError(Error):
    """One of the server's limits was reached."""

    code = StatusCode.RESOURCE_EXHAUSTED


class DeadlineExceededError(Error):
    """No answer came in time. A step also raises this while the server is away."""

    code = StatusCode.DEADLINE_EXCEEDED


class UnavailableError(Error):
    """The server, or its store, could not be reached."""

    code = StatusCode.UNAVAILABLE


class UnauthenticatedError(Error):
    """The token is missing or unknown."""

    code = StatusCode.UNAUTHENTICATED


class PermissionDeniedError(Error):
    """The token's role does not allow the call."""

    code = StatusCode.PERMISSION_DENIED


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
_CODES = {code.value[0]: code for code in StatusCode}


class JobError(Error):
    """A training job failed, diverged or was cancelled."""

    code = StatusCode.ABORTED
    job: v1.Job


class ServerError(Error):
    """The server of `serve` could not start, or could not stop cleanly."""


def error_for(code: StatusCode, message: str) -> Error:
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    return error


def from_rpc(failure: grpc.RpcError) -> Error:
    return error_for(failure.code(), failure.details() or failure.code().name)


def from_refusal(refusal: v1.StepError) -> Error:
    error = error_for(_CODES.get(refusal.code, StatusCode.UNKNOWN), refusal.message)
    if refusal.HasField("row"):
        error.row = refusal.row
    return error


def is_transient(error: Error) -> bool:
    """Whether a server's restart, or a proxy before it, can end a call this way."""
    return error.code in (
        StatusCode.UNAVAILABLE,
        StatusCode.CANCELLED,
        StatusCode.INTERNAL,
        StatusCode.UNKNOWN,
    )
