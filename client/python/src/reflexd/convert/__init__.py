"""Turns a PyTorch policy or a trainer's checkpoint into ONNX that checks itself.

A reader makes a `Policy` of the source (`_modules`, `_torchscript`, `_pt2`, `_rsl_rl`,
`_rl_games`, `_sb3`). `_pipeline` then treats all policies alike: it runs one for an
example, records a step as a pure program, and exports that. Importing this package does
not import PyTorch.
"""

import importlib.util
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reflexd._endpoint import FilePath
from reflexd.convert._errors import ConversionError
from reflexd.convert._options import Bound, Options, Shapes

__all__ = ["ConversionError", "convert"]

_LOGGER = logging.getLogger("reflexd.convert")


def convert(
    source: Any,
    output: FilePath | None = None,
    *,
    example_inputs: Any = None,
    input_shape: Shapes | Sequence[int] | int | None = None,
    state: Mapping[str, str] | None = None,
    config: FilePath | None = None,
    activation: str | None = None,
    distribution: str | None = None,
    normalizer: FilePath | None = None,
    action_min: Bound | None = None,
    action_max: Bound | None = None,
) -> bytes:
    """Returns a policy as an ONNX file to upload. It needs `reflexd[convert]`.

    What was decided goes to the logger "reflexd.convert", and what had to be assumed
    goes there as a warning. The same source always gives the same bytes.

    Args:
        source: A `torch.nn.Module`, or the path of TorchScript, a `.pt2`, or a
            checkpoint of rsl_rl, rl_games or Stable-Baselines3.
        output: Where to write the file too. A failure leaves that path as it was.
        example_inputs: What a module takes: a tensor, a tuple or a mapping of them.
        input_shape: One robot's input, or each input's by name, if it cannot be
            inferred.
        state: For a module that returns its state, the output that feeds each input.
        config: The run's YAML or JSON file, if it is not beside the checkpoint.
        activation: The hidden layers' function, if no configuration gives it.
        distribution: What an rsl_rl actor's last layer describes, likewise.
        normalizer: Stable-Baselines3's saved `VecNormalize`, or "none".
        action_min: The environment's lower bound, for all actions or for each.
        action_max: Its upper bound.

    Raises:
        ConversionError: The source cannot be converted. The message says what to do.
    """
    if isinstance(input_shape, int):
        input_shape = [input_shape]
    if isinstance(input_shape, Sequence):
        input_shape = {"": input_shape}
    options = Options(
        example_inputs=example_inputs,
        input_shape=input_shape,
        state=state,
        config=None if config is None else Path(config),
        activation=activation,
        distribution=distribution,
        normalizer=None if normalizer is None else Path(normalizer),
        action_min=action_min,
        action_max=action_max,
    )
    is_path = isinstance(source, str | os.PathLike)
    try:
        if is_path and output is not None and _is_same_file(source, output):
            raise ConversionError("the output would replace it; name another file")
        _check_extra_is_installed()
        from reflexd.convert._pipeline import run

        data = run(Path(source) if is_path else source, options, _LOGGER)
    except ConversionError as error:
        if is_path:
            error.args = (f"{os.fspath(source)!r}: {error}",)
        raise
    if output is not None:
        _write(data, Path(output))
    return data


def _is_same_file(a: FilePath, b: FilePath) -> bool:
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def _check_extra_is_installed() -> None:
    for package in ("torch", "onnx", "yaml"):
        if importlib.util.find_spec(package) is None:
            raise ConversionError(
                f"converting needs the package {package!r}; run `pip install "
                "'reflexd[convert]'` here, or run reflexd-convert where that is "
                "installed and bring the ONNX file"
            )


def _write(data: bytes, path: Path) -> None:
    if path.exists() and not path.is_file():  # Such as a pipe.
        path.write_bytes(data)
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".reflexd-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        partial.write_bytes(data)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
