"""Checks the files of a pretrained_model folder, without LeRobot."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from reflexd.convert._data_files import read_data_file
from reflexd.convert._errors import ConversionError
from reflexd.convert._kinds import check_is_no_stand_in
from reflexd.convert._options import Options

WEIGHTS = "model.safetensors"
_PROCESSORS = ("policy_preprocessor.json", "policy_postprocessor.json")
_SOURCES = {"act": "LeRobot ACT", "diffusion": "LeRobot Diffusion Policy"}
# Other steps keep state, work outside PyTorch or import code that the file names.
_STEPS = (
    "rename_observations_processor",
    "to_batch_processor",
    "device_processor",
    "normalizer_processor",
    "unnormalizer_processor",
)
_MAX_DENOISING_STEPS = 4096  # A U-Net then stays within the operations of a step.
_COPY_AGAIN = "copy the whole pretrained_model folder again"


@dataclasses.dataclass
class Folder:
    path: Path
    config: dict[str, Any]  # As it was saved, but for the user's options.
    # Before LeRobot 0.4 there were none, and the statistics lay among the weights.
    has_processors: bool

    @property
    def type(self) -> str:
        return str(self.config["type"])

    @property
    def source(self) -> str:
        return _SOURCES[self.type]


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ConversionError(f"it lacks {path.name!r}; {_COPY_AGAIN}")
    return path


def _json_object(path: Path) -> dict[str, Any]:
    _existing(path)
    try:
        saved = read_data_file(path, json.loads)
        if not isinstance(saved, dict):
            raise ConversionError("it is no JSON object")
    except ConversionError as error:
        raise ConversionError(
            f"its {path.name!r} cannot be read ({error}); {_COPY_AGAIN}"
        ) from None
    return saved


def _check_tensor_file(path: Path) -> None:
    _existing(path)
    try:
        with path.open("rb") as file:
            head = file.read(256)
        # A real one starts with the length of its header, which may look like text.
        if head[4:9] != b"\0\0\0\0{":
            check_is_no_stand_in(head)
    except OSError as error:
        raise ConversionError(f"{path.name!r}: {error.strerror}") from None
    except ConversionError as error:
        raise ConversionError(f"{path.name!r}: {error}") from None


def _check_processor(path: Path) -> None:
    steps = _json_object(path).get("steps")
    if not isinstance(steps, list) or not all(isinstance(x, dict) for x in steps):
        raise ConversionError(f"its {path.name!r} lists no steps; {_COPY_AGAIN}")
    for step in steps:
        if step.get("registry_name") not in _STEPS:
            name = step.get("registry_name", step.get("class"))
            raise ConversionError(
                f"its {path.name!r} has the step {name!r}, and only renaming and "
                "normalizing are converted; do that step on the robot, and remove it "
                "from the file"
            )
        if "state_file" in step:
            _check_tensor_file(path.parent / str(step["state_file"]))


def _choose_sampler(config: dict[str, Any], options: Options) -> None:
    if options.scheduler is not None:
        if options.scheduler.upper() not in ("DDPM", "DDIM"):
            raise ConversionError(
                f"there is no scheduler {options.scheduler!r}; choose ddpm or ddim"
            )
        config["noise_scheduler_type"] = options.scheduler.upper()
    trained = config.get("num_train_timesteps", 100)
    choices = (options.denoising_steps, config.get("num_inference_steps"), trained)
    steps = next((x for x in choices if x is not None), None)
    most = _MAX_DENOISING_STEPS
    most = min(trained, most) if isinstance(trained, int) else most
    if not isinstance(steps, int) or not 1 <= steps <= most:
        raise ConversionError(
            f"it cannot take {steps!r} denoising steps; give --denoising-steps from 1 "
            f"to {most}"
        )
    config["num_inference_steps"] = steps


def read_folder(path: Path, options: Options) -> Folder:
    if (path / "pretrained_model").is_dir():
        path /= "pretrained_model"
    config = _json_object(path / "config.json")
    if "type" not in config:
        raise ConversionError(
            "its 'config.json' names no type of policy, so it is not LeRobot's, or is "
            "older than LeRobot can read; bring a folder that LeRobot loads"
        )
    if config["type"] not in list(_SOURCES):
        raise ConversionError(
            f"it is a LeRobot policy of type {config['type']!r}, and only 'act' and "
            "'diffusion' are converted; export it to ONNX yourself, or pass a module "
            "to reflexd.convert"
        )
    has_processors = any((path / name).exists() for name in _PROCESSORS)
    folder = Folder(path, config, has_processors)
    if folder.type == "diffusion":
        options.allow(folder.source, "control_period", "denoising_steps", "scheduler")
        _choose_sampler(config, options)
    else:
        options.allow(folder.source, "control_period")
    if (path / "adapter_config.json").exists():
        raise ConversionError(
            "it is a PEFT adapter; merge it into its base policy, and save that"
        )
    _check_tensor_file(path / WEIGHTS)
    if has_processors:
        for name in _PROCESSORS:
            _check_processor(path / name)
    return folder
