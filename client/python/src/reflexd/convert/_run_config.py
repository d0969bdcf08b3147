"""Finds the configuration that a training run saved, and reads it as data."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from reflexd.convert._data_files import MAX_BYTES, read_data_file, yaml_documents
from reflexd.convert._errors import ConversionError
from reflexd.convert._networks import activation_named, find_activation, modified
from reflexd.convert._options import Options
from reflexd.convert._pickles import load_pickle

Settings = dict[str, Any]

_TEXT_SUFFIXES = (".yaml", ".yml", ".json")
# Genesis' examples pickle their dictionaries.
_PICKLED = "cfgs.pkl"
_PARSERS: dict[str, Callable[[bytes], Any]] = {".pkl": load_pickle, ".json": json.loads}
# A checkpoint's keys for statistics, and for those that the actor does not read.
_NORMALIZER = re.compile(r"norm|(\b|_)rms(\b|_)|mean_std|obs_mean", re.IGNORECASE)
_OTHERS = re.compile(
    r"critic|privileged|teacher|value|reward|return|amp|disc|rnd|grad", re.IGNORECASE
)


def section(settings: Any, *keys: str) -> Settings:
    """The mapping at a path of keys, or an empty one."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def number(settings: Settings, key: str) -> float | None:
    """YAML reads 1e2 as text."""
    value = settings.get(key)
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError):
        raise ConversionError(
            f"its configuration has {value!r} as {key}; make that a number"
        ) from None


def _load(path: Path) -> Any:
    try:
        return read_data_file(path, _PARSERS.get(path.suffix.lower(), yaml_documents))
    except ConversionError as error:
        raise ConversionError(
            f"the configuration {str(path)!r} cannot be read ({error}); mend it, or "
            "name another with --config"
        ) from None


def _mappings(document: Any) -> Iterator[Settings]:
    """Outermost first. Tools such as Hydra nest a trainer's settings in their own."""
    waiting, seen = [document], set()
    for value in waiting:
        if id(value) in seen or not isinstance(value, dict | list | tuple):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            yield value
        waiting.extend(value.values() if isinstance(value, dict) else value)


def _candidates(checkpoint: Path) -> Iterator[Path]:
    """Isaac Lab and mjlab have params/, and rl_games keeps its checkpoints in nn/."""
    for folder in dict.fromkeys(
        (checkpoint.absolute().parent, checkpoint.resolve().parent)
    ):
        for run in (folder, *([folder.parent] if folder.name == "nn" else [])):
            for path in sorted((*run.glob("*"), *run.glob("params/*"))):
                wanted = path.suffix.lower() in _TEXT_SUFFIXES or path.name == _PICKLED
                if wanted and path.is_file() and not path.name.startswith("."):
                    yield path


def _may_hold_settings(path: Path) -> bool:
    """Whether a file that cannot be read is one that would have mattered."""
    try:
        with path.open("rb") as file:
            return b"activation" in file.read(MAX_BYTES).replace(b"\0", b"")
    except OSError:
        return False


@dataclasses.dataclass
class RunConfig:
    path: Path | None = None
    settings: Settings = dataclasses.field(default_factory=dict)
    # Why files that might have been it were passed over.
    passed_over: list[str] = dataclasses.field(default_factory=list)
    document: Any = None  # All of the file.

    def outer(self, *keys: str) -> Settings:
        """A mapping of the file that is not the trainer's, such as the task's."""
        found = (section(each, *keys) for each in _mappings(self.document))
        return next(filter(None, found), {})

    def check_needs_no_normalizer(self, saved: Settings) -> None:
        """Refuses a checkpoint whose normalizer was stripped, or is a fork's own."""
        for key, value in saved.items():
            is_held = isinstance(value, Tensor) or isinstance(value, dict) and value
            if is_held and _NORMALIZER.search(str(key)) and not _OTHERS.search(key):
                raise modified(f"its {key!r} seems to be a normalizer of its own kind")
        if self.settings.get("normalizes") is True:
            raise ConversionError(
                f"it has no normalizer, but {str(self.path)!r} says that it was "
                "trained with one; convert the checkpoint as the trainer wrote it, or "
                "if that file is another run's, give --config none"
            )

    def activation(
        self, saved: object, options: Options, notices: list[str]
    ) -> type[nn.Module]:
        """`saved` is the configuration's word for it, if it has one."""
        name = self.path.name if self.path else ""
        if options.activation is not None:
            kind = activation_named(options.activation)
            if find_activation(saved) not in (None, kind) and saved is not None:
                raise ConversionError(
                    f"--activation is {options.activation!r}, but {str(self.path)!r} "
                    f"says {saved!r}; leave the option out, or if that file is another "
                    "run's, give --config none"
                )
            return kind
        if saved is None:
            raise ConversionError(
                "its activation is not saved in it, and no configuration beside it "
                f"gives one{''.join(f' ({x})' for x in self.passed_over[:3])}; give "
                "the one that it was trained with, as in --activation elu, or the "
                "run's YAML with --config"
            )
        notices.append(f"The activation is {saved}, as {name} says.")
        return activation_named(saved)


def find_config(
    checkpoint: Path,
    options: Options,
    relevant: Callable[[Settings], Settings | None],
    misfit: Callable[[Settings], str | None],
) -> RunConfig:
    """The one configuration that belongs to a checkpoint, which may be none.

    Args:
        relevant: Of a mapping that is the trainer's, all that bears on the policy.
        misfit: Why those settings cannot have made the checkpoint.
    """
    if options.config == Path("none"):
        return RunConfig()
    found: list[RunConfig] = []
    passed_over = []
    for path in [options.config] if options.config else _candidates(checkpoint):
        try:
            document = _load(path)
        except ConversionError as error:
            if options.config or (path.name != _PICKLED and _may_hold_settings(path)):
                raise
            passed_over.append(str(error).rpartition("; mend it")[0])
            continue
        for settings in filter(None, map(relevant, _mappings(document))):
            if why := misfit(settings):
                passed_over.append(f"{str(path)!r} is another run's: {why}")
            else:
                found.append(RunConfig(path, settings, document=document))
    if options.config and not found:
        none = f"{str(options.config)!r} has none of the trainer's network settings"
        raise ConversionError(f"{[*passed_over, none][0]}; name the run's own file")
    for other in found[1:]:
        if other.settings != found[0].settings:
            raise ConversionError(
                f"{str(found[0].path)!r} and {str(other.path)!r} both fit it, but "
                "differ; name the run's own with --config"
            )
    return found[0] if found else RunConfig(passed_over=passed_over)
