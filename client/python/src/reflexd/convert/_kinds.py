"""Tells PyTorch's files apart by their bytes, without importing PyTorch."""

import enum
import os
import zipfile
import zlib
from pathlib import Path

from reflexd.convert._errors import ConversionError, brief

# Part of the pickled number with which torch.save began a file before PyTorch 1.6.
LEGACY_NUMBER = b"\x8a\x0a\x6c\xfc"
_LEGACY_SIGNATURE = b"\x80\x02" + LEGACY_NUMBER
ZIP_SIGNATURE = b"PK\x03\x04"
_LEROBOT_FILES = ("config.json", "model.safetensors")


class Kind(enum.Enum):
    TORCHSCRIPT = "TorchScript"
    PT2 = "a .pt2 file"
    SB3 = "a Stable-Baselines3 model"
    CHECKPOINT = "a PyTorch checkpoint"


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def is_onnx(path: Path) -> bool:
    """An ONNX model starts with the tag of its ir_version."""
    try:
        return path.is_file() and _head(path).startswith(b"\x08")
    except OSError:
        return False


def is_lerobot(path: Path) -> bool:
    """A pretrained_model folder, whole or not, or the checkpoint that holds one."""
    marks = (*_LEROBOT_FILES, "pretrained_model")
    return any(os.path.exists(path / mark) for mark in marks)


def kind_of(path: Path) -> Kind | None:
    """None for what the converter does not read, or cannot open."""
    try:
        head = _head(path) if path.is_file() else b""
        if head.startswith(_LEGACY_SIGNATURE):
            return Kind.CHECKPOINT
        if not head.startswith(ZIP_SIGNATURE):
            return None
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    inner = {member.partition("/")[2] for member in members}
    if any(member.endswith(".onnx") and "/extra/" not in member for member in members):
        return None
    if {"data", "policy.pth"} <= set(members):
        return Kind.SB3
    if "archive_format" in inner or "serialized_exported_program.json" in members:
        return Kind.PT2
    if "constants.pkl" in inner:
        return Kind.TORCHSCRIPT
    return Kind.CHECKPOINT if "data.pkl" in inner else None


def check_is_no_stand_in(head: bytes) -> None:
    """Refuses what a failed download leaves in place of a file."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not text:
        raise ConversionError("it is empty; check the copy or download that made it")
    if text.startswith(b"version https://git-lfs"):
        raise ConversionError(
            "it is a Git LFS pointer; run `git lfs pull` to fetch the real file"
        )
    if text.startswith(b"<"):
        raise ConversionError(
            "it is an HTML page; download the raw file, not the page that shows it"
        )


def _check_checksums(path: Path) -> None:
    """PyTorch's loaders do not, and the example would agree with a damaged weight."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.CRC == 0:  # torch.save can be told to compute none.
                    continue
                with archive.open(member) as file:
                    while file.read(1 << 20):
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ConversionError(
            f"it is truncated or damaged ({brief(error)}); copy it again, after the "
            "trainer has finished writing it"
        ) from None


def checked_kind_of(path: Path) -> Kind:
    """The kind of a file that is whole. Otherwise it says what the file is."""
    if not path.is_file():
        cause = "it is not a file" if path.exists() else "there is no such file"
        raise ConversionError(f"{cause}; give the path of a checkpoint")
    try:
        head = _head(path)
    except OSError as error:
        raise ConversionError(f"it cannot be read: {error.strerror}") from None
    check_is_no_stand_in(head)
    if ZIP_SIGNATURE.startswith(head[:4]):
        _check_checksums(path)
    if kind := kind_of(path):
        return kind
    if path.name in _LEROBOT_FILES and is_lerobot(path.parent):
        raise ConversionError(
            "it is one file of a LeRobot policy; give the path of its folder"
        )
    if b"VecNormalize" in head:
        raise ConversionError(
            "it is a normalizer; convert the model's zip, and name this file with "
            "--normalizer"
        )
    if head.startswith(b"\x80"):
        return Kind.CHECKPOINT  # Its reader names what the pickle holds.
    if is_onnx(path):
        raise ConversionError(
            "it is ONNX already; upload it as it is, or wrap it with --robot"
        )
    raise ConversionError(
        "it is not TorchScript, a .pt2, or a checkpoint of rsl_rl, rl_games or "
        "Stable-Baselines3; `reflexctl inspect` tells whether Reflexd reads it as it is"
    )
