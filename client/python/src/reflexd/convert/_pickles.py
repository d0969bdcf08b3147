"""Reads pickles as data. Nothing that a file names is imported or called.

PyTorch's own `weights_only` reader refuses rl_games' NumPy scalars and the newer
protocols in which Stable-Baselines3 saves its spaces and normalizers. So this one
allow-list serves them all, and `torch.load` reads its archives through it.
"""

import collections
import io
import pickle
import re
import types
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._kinds import ZIP_SIGNATURE


class Record:
    """Stands in for an object of another library: its class's name and its fields."""

    class_name = ""
    fields: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.fields = state


class _Dtype:
    """Stands in for NumPy's, which could be made to read bytes as pointers."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def read(self, data: Any) -> NDArray[Any] | None:
        """None unless the elements are numbers."""
        if not re.fullmatch(r"[<>|=][biuf]\d+", self.order + self.code):
            return None
        return np.frombuffer(bytes(data), self.order + self.code)


class Array:
    """Stands in for a NumPy array. `values` is None unless it holds numbers."""

    values: NDArray[Any] | None = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        flat = _Dtype.read(dtype, data)
        if flat is not None:
            self.values = flat.reshape(shape, order="F" if is_fortran else "C")

    def __str__(self) -> str:
        return str(self.values)


def numbers(value: object) -> NDArray[Any]:
    """A pickled array, number or list as an array."""
    array = np.array(value.values if isinstance(value, Array) else value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it has a {type(value).__name__} where numbers belong")
    return array


def _array_from_buffer(data: Any, dtype: _Dtype, shape: Any, order: str) -> Array:
    array = Array()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _scalar(dtype: _Dtype, data: Any) -> object:
    values = _Dtype.read(dtype, data)
    return None if values is None else values.item()


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: object) -> Any:
    hooks: Any = collections.OrderedDict()
    return torch._utils._rebuild_tensor_v2(
        storage, offset, shape, strides, False, hooks
    )


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"", *encoding: data,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "builtins.slice": slice,
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": collections.deque,
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.core.multiarray._reconstruct": Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy.dtype": _Dtype,
    "torch.Size": tuple,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
}
# What trainers store beside their numbers. Each becomes a Record.
_INERT = re.compile(
    r"builtins\.(dict|list|int|float)|numpy\.ndarray|numpy\.random\..+"
    r"|torch\.(device|b?float\d+|u?int\d+|bool)|argparse\.Namespace|pathlib\..*Path"
    r"|gym(nasium)?\.(spaces|utils\.seeding)\..+"
    r"|stable_baselines3\.common\.(vec_env\.vec_normalize|running_mean_std)\.\w+"
)


def would_run(name: str) -> ConversionError:
    return ConversionError(
        f"its pickle would run {name[:200]!r}, and only data is read from a file; save "
        "plain weights, or, if you trust the file, load it in Python and pass the "
        "module to reflexd.convert"
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy._core", "numpy.core")
        path = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if function := _FUNCTIONS.get(path):
            # A pickle can set attributes on what it gets, so it gets its own.
            return lambda *arguments: function(*arguments)
        if _INERT.fullmatch(path):
            return type("Record", (Record,), {"class_name": name})
        raise would_run(path)


def _damaged(error: Exception) -> ConversionError:
    return ConversionError(
        f"it is truncated or damaged ({brief(error)}); copy it again"
    )


def load_pickle(data: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except ConversionError:
        raise
    except Exception as error:
        raise _damaged(error) from error


def load_checkpoint(file: IO[bytes]) -> Any:
    """What `torch.save` wrote, with its tensors on the CPU."""
    reader: Any = types.ModuleType("allow_list")
    reader.Unpickler = _Unpickler
    reader.load = lambda file, **options: _Unpickler(file, **options).load()
    try:
        _check_is_no_program(file)
        return torch.load(file, "cpu", pickle_module=reader, weights_only=False)
    except ConversionError:
        raise
    except Exception as error:
        raise _damaged(error) from error


def _check_is_no_program(file: IO[bytes]) -> None:
    """`torch.load` would pass TorchScript on to its own loader, and unpack a tar."""
    head = file.read(512)
    file.seek(0)
    if head.startswith(ZIP_SIGNATURE):
        with zipfile.ZipFile(file) as archive:
            names = [name.lower() for name in archive.namelist()]
        file.seek(0)
        if not any(name.endswith("/constants.pkl") for name in names):
            return
    elif head.startswith(b"\x80") and head[257:262] != b"ustar":
        return
    raise ConversionError("it holds something else where weights belong; save it again")
