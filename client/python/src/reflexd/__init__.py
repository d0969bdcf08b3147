"""The client for Reflexd, a gRPC server for robot policies.

Start from `Client` or `AsyncClient`, or from `serve` for a server of your own. The
protocol's messages are in `reflexd.v1`.
"""

from reflexd import v1
from reflexd._asyncio import (
    AsyncClient,
    AsyncModels,
    AsyncSession,
    AsyncTraining,
    AsyncVectorSession,
)
from reflexd._blocking import Client, Models, Session, Training, VectorSession
from reflexd._chunk_sessions import AsyncChunkSession, ChunkSession
from reflexd._errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    JobError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    ServerError,
    UnauthenticatedError,
    UnavailableError,
)
from reflexd._recording import Recording
from reflexd._replay import Replay
from reflexd._serve import serve
from reflexd._steps import StepResult
from reflexd.convert import ConversionError, convert

__all__ = [
    "AlreadyExistsError",
    "AsyncChunkSession",
    "AsyncClient",
    "AsyncModels",
    "AsyncSession",
    "AsyncTraining",
    "AsyncVectorSession",
    "ChunkSession",
    "Client",
    "ConversionError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "JobError",
    "Models",
    "NotFoundError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "Recording",
    "Replay",
    "ResourceExhaustedError",
    "ServerError",
    "Session",
    "StepResult",
    "Training",
    "UnauthenticatedError",
    "UnavailableError",
    "VectorSession",
    "convert",
    "serve",
    "v1",
]
