"""Reads the spaces and the normalizer that Stable-Baselines3 pickles."""

import base64
import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from reflexd.convert import _networks as networks
from reflexd.convert._errors import ConversionError
from reflexd.convert._kinds import check_is_no_stand_in
from reflexd.convert._networks import Normalizer
from reflexd.convert._options import Options
from reflexd.convert._pickles import Record, load_pickle, numbers


@dataclasses.dataclass
class Space:
    """One of Gym's or Gymnasium's."""

    kind: str
    shape: tuple[int, ...] = ()
    low: NDArray[Any] | None = None
    high: NDArray[Any] | None = None
    choices: list[int] = dataclasses.field(default_factory=list)
    parts: dict[str, "Space"] = dataclasses.field(default_factory=dict)

    def is_image(self) -> bool:
        return (
            self.low is not None
            and self.high is not None
            and len(self.shape) == 3
            and self.low.dtype == np.uint8
            and bool((self.low == 0).all() and (self.high == 255).all())
        )


def _space(kind: str, fields: dict[str, Any]) -> Space:
    shape = tuple(map(int, fields.get("_shape") or fields.get("shape") or ()))
    if kind == "Box":
        low, high = (numbers(fields[end]).reshape(shape) for end in ("low", "high"))
        return Space(kind, shape, low, high)
    if kind in ("Discrete", "MultiDiscrete"):
        choices = numbers(fields["n" if kind == "Discrete" else "nvec"])
        return Space(kind, shape, choices=[int(n) for n in choices.flat])
    if kind == "MultiBinary":
        return Space(kind, shape)
    if kind == "Dict":
        parts = {k: _space(x.class_name, x.fields) for k, x in fields["spaces"].items()}
        return Space(kind, parts=parts)
    raise networks.modified(f"it has a space of the kind {kind!r}")


def printed_numbers(value: object) -> list[float]:
    """Of a list, or of the text that NumPy prints for an array."""
    words = re.split(r"[\s,\[\]()]+", re.sub(r"np\.\w+", "", str(value)))
    return [float(word) for word in words if word]


def read_space(data: dict[str, Any], name: str, assumptions: list[str]) -> Space:
    """From its pickle, since the text beside that may be rounded or abridged."""
    entry = data[name]
    try:
        record = load_pickle(base64.b64decode(entry[":serialized:"]))
        return _space(record.class_name, record.fields)
    except (ConversionError, KeyError, AttributeError, ValueError) as error:
        refusal = error
    try:
        kind = entry[":type:"].rstrip("'>").rpartition(".")[2]
        keys = entry.keys() & {"low", "high", "n", "nvec", "shape", "_shape"}
        space = _space(kind, {key: printed_numbers(entry[key]) for key in keys})
    except (ConversionError, KeyError, AttributeError, ValueError):
        raise refusal from None
    if space.kind == "Box" and len(space.shape) == 3:  # It may be an image, or not.
        raise refusal
    cause = str(refusal).partition(", and only data")[0].partition(";")[0]
    assumptions.append(
        f"Its {name} is read from its printed form, whose bounds may be rounded, "
        f"because {cause}."
    )
    return space


def _is_normalizer(path: Path) -> bool:
    if not path.is_file() or path.name.startswith("."):
        return False
    if "vecnorm" in re.sub(r"[\W_]", "", path.stem.lower()) and path.suffix == ".pkl":
        return True
    if path.suffix not in (".pkl", ".pickle", ""):
        return False
    with path.open("rb") as file:
        head = file.read(128)
    return head.startswith(b"\x80") and b"VecNormalize" in head


def _check_none_is_needed(path: Path, data: dict[str, Any], is_on_policy: bool) -> None:
    # RL Baselines3 Zoo keeps it in a folder that is named for the environment.
    folder = path.parent
    nearby = [*folder.glob("*"), *folder.glob("*/vecnormalize.pkl")]
    named = folder / path.stem
    for beside in sorted(nearby):
        is_of_this_run = (
            beside.parent in (folder, named) or (beside.parent / "config.yml").exists()
        )
        if is_of_this_run and _is_normalizer(beside):
            raise ConversionError(
                f"the normalizer {str(beside)!r} lies beside it, and a policy acts "
                f"wrongly without its own; give --normalizer {beside}, or if it was "
                "trained without one, --normalizer none"
            )
    # An on-policy algorithm keeps an original observation only behind VecNormalize.
    if is_on_policy and data.get("_last_original_obs") is not None:
        raise ConversionError(
            "it was trained behind VecNormalize, whose statistics are saved apart; "
            "give that vecnormalize.pkl with --normalizer, or if only rewards were "
            "normalized, --normalizer none"
        )


def _vec_normalize(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        check_is_no_stand_in(data[:256])
        record = load_pickle(data)
        if not isinstance(record, Record) or "norm_obs" not in (record.fields or {}):
            raise ConversionError("it is no VecNormalize; give what its save() wrote")
    except OSError as error:
        raise ConversionError(
            f"the normalizer {str(path)!r} cannot be read: {error.strerror}"
        ) from None
    except ConversionError as error:
        raise ConversionError(f"the normalizer {str(path)!r}: {error}") from None
    fields: dict[str, Any] = record.fields
    return fields


def read_normalizers(
    path: Path, data: dict[str, Any], space: Space, options: Options, is_on_policy: bool
) -> dict[str, nn.Sequential]:
    """A normalizer and its clip for each key of the observation, or else for ""."""
    if options.normalizer is None:
        _check_none_is_needed(path, data, is_on_policy)
    if options.normalizer is None or options.normalizer == Path("none"):
        return {}
    saved = _vec_normalize(options.normalizer)
    if not saved["norm_obs"]:
        return {}
    whose = f"the normalizer {str(options.normalizer)!r}"
    running = saved["obs_rms"]
    if isinstance(running, dict):
        running = {key: running[key] for key in saved.get("norm_obs_keys") or running}
    else:
        running = {"": running}
    spaces = space.parts or {"": space}
    normalizers = {}
    for key, record in running.items():
        if key not in spaces:
            raise ConversionError(
                f"{whose} is for {repr(key) if key else 'one array'}, which the policy "
                "does not take; use the normalizer of the same run"
            )
        mean, variance = (
            torch.from_numpy(numbers(record.fields[x])) for x in ("mean", "var")
        )
        count, epsilon = float(record.fields["count"]), float(saved["epsilon"])
        normalizer = Normalizer(mean, variance, count, epsilon, of_variance=True)
        normalizer.check_fits(spaces[key].shape, whose)
        normalizers[key] = nn.Sequential(normalizer)
        if math.isfinite(limit := float(saved["clip_obs"])):
            normalizers[key].append(networks.clamp(-limit, limit))
    return normalizers
