"""The converter's refusals."""

import re

from reflexd._errors import InvalidArgumentError


class ConversionError(InvalidArgumentError):
    """A policy cannot be converted. The message names the cause and the remedy."""


def brief(error: BaseException) -> str:
    """One line of another library's error. TorchScript's ends in its cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    if isinstance(error, KeyError):
        line = f"it lacks {line}"
    return re.sub(r"^(builtins\.)?RuntimeError: ", "", line).rstrip(".:")[:300]
