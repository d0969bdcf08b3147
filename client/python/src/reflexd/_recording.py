"""A model's recorded steps, and the files that hold them."""

from __future__ import annotations

import importlib
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from reflexd import v1
from reflexd._endpoint import FilePath
from reflexd._files import replacing
from reflexd._tensors import free_name

# What would make an array's name a path, when its archive is unpacked.
_UNSAFE = re.compile(
    r"[/\\]|^\.|\.(?=\.)|(?<=\.)\.|(?<=^[A-Za-z]):|%(?=[0-9a-fA-F]{2})"
)


@dataclass(frozen=True)
class Recording:
    """The steps that a model has served."""

    arrays: dict[str, NDArray[Any]]
    """The ports, and what `v1.DownloadRecordingResponse` lists."""
    session_names: list[str]
    """What the array `session` numbers."""
    notices: list[str] = field(default_factory=list)
    """What it lacks, and why."""
    inputs: list[v1.PortInfo] = field(default_factory=list)
    """Which arrays are ports. An .npz does not keep this and `outputs`."""
    outputs: list[v1.PortInfo] = field(default_factory=list)
    """The one with `is_action` is what the array `executed` stands for."""

    @staticmethod
    def load(path: FilePath) -> Recording:
        """Reads an .npz from `save` or `reflexctl recording`. Nothing is unpickled."""
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError(f"{path} is no .npz, or is cut short; save it again")
            file.seek(0)
            with np.load(file, allow_pickle=False) as members:
                arrays = {unquote(name): members[name] for name in members}
        for name, array in arrays.items():
            # A file without this number has format 1.
            if name.startswith("reflexd_recording") and array.ndim == 0 and array > 1:
                raise ValueError(
                    f"{path} is a recording of format version {array}, and this client "
                    "reads up to 1; upgrade it"
                )
        for name, array in arrays.items():
            if name.rstrip("_") == "session_names" and array.dtype.kind == "U":
                return Recording(arrays, arrays.pop(name).reshape(-1).tolist())
        raise ValueError(f"{path} has no 'session_names', so it is no recording")

    def save(self, path: FilePath) -> None:
        """Writes an .npz or an .mcap. A failure leaves an existing file as it was.

        MCAP is for Foxglove and Rerun, and needs `pip install "reflexd[mcap]"`.
        """
        suffix = Path(path).suffix.lower()
        if suffix not in (".npz", ".mcap"):
            raise ValueError(f"the file's name must end in .npz or .mcap: {path}")
        write = Recording._write_npz if suffix == ".npz" else self._extra("mcap").write
        with replacing(path) as file:
            write(self, file)

    def to_minari(self, dataset_id: str, **metadata: Any) -> Any:
        """Stores the episodes as a local Minari dataset, and returns that.

        It needs `pip install "reflexd[minari]"`.

        Args:
            dataset_id: Such as "go2/walk-v0". It must be new.
            metadata: For `minari.create_dataset_from_buffers`, such as author=.
        """
        return self._extra("minari").create_dataset(self, dataset_id, metadata)

    def _extra(self, name: str) -> ModuleType:
        if not self.outputs:
            raise ValueError(
                "this recording does not say which arrays are ports; export what "
                "download_recording returns, not a recording that was loaded"
            )
        try:
            return importlib.import_module(f"reflexd._{name}")
        except ImportError as missing:
            remedy = f'run pip install "reflexd[{name}]"'
            raise ImportError(f"{missing}; {remedy}") from missing

    def _write_npz(self, file: BinaryIO) -> None:
        names = free_name("session_names", self.arrays)
        arrays = self.arrays | {names: np.array(self.session_names, dtype=str)}
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                member = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name)
                with archive.open(f"{member}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
