"""Writes files whole or not at all."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from reflexd._endpoint import FilePath


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Gives a file that takes the path's place, unless an exception comes first."""
    if Path(path).exists() and not Path(path).is_file():  # Such as a pipe.
        whole = io.BytesIO()
        yield whole
        Path(path).write_bytes(whole.getbuffer())
        return
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(prefix=".reflexd-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        with partial.open("wb") as file:
            yield file
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
