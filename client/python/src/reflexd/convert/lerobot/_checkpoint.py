"""Loads a folder into LeRobot's policy and processors, on the CPU and offline."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import draccus
import safetensors.torch
import torch
from lerobot.configs import FeatureType, NormalizationMode, PreTrainedConfig
from lerobot.policies import get_policy_class, make_pre_post_processors
from lerobot.processor import (
    NormalizerProcessorStep,
    RenameObservationsProcessorStep,
    UnnormalizerProcessorStep,
)

from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._policy import Input
from reflexd.convert.lerobot._folder import WEIGHTS, Folder

Tensors = dict[str, torch.Tensor]

_OVERRIDES = {
    "device": "cpu",
    "dtype": None,
    "use_amp": False,
    "compile_model": False,
    "trust_remote_code": False,
    # The checkpoint has the backbone too, so ImageNet's need not be downloaded.
    "pretrained_backbone_weights": None,
}
_OLD_STATISTICS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")


@dataclasses.dataclass
class Checkpoint:
    policy: Any
    preprocessor: Any
    postprocessor: Any
    inputs: list[Input]  # Of one tick, under the keys that a robot gives LeRobot.
    assumptions: list[str]

    @property
    def cameras(self) -> list[str]:
        return [port.name for port in self.inputs if port.dtype == torch.uint8]

    def preprocess(self, values: Sequence[torch.Tensor]) -> Tensors:
        """The policy's batch, from a tensor [rows, ...] for each input."""
        observation = {
            port.name: x.float().permute(0, 3, 1, 2) / 255
            if port.name in self.cameras
            else x
            for port, x in zip(self.inputs, values, strict=True)
        }
        batch = self.preprocessor(observation)
        return {key: batch[key] for key in _features_read(self.policy.config)}


def _features_read(config: Any) -> dict[str, Any]:
    """Training lists all of a dataset's features, even those that are ignored."""
    return {
        key: feature
        for key, feature in config.input_features.items()
        if key == "observation.state"
        or feature.type in (FeatureType.VISUAL, FeatureType.ENV)
    }


def _config(folder: Folder) -> Any:
    known = dataclasses.fields(PreTrainedConfig.get_choice_class(folder.type))
    changes = {x.name: _OVERRIDES[x.name] for x in known if x.name in _OVERRIDES}
    try:
        return draccus.decode(PreTrainedConfig, folder.config | changes)
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise ConversionError(
            f"LeRobot refuses its 'config.json' ({brief(error)}); if a newer LeRobot "
            "saved it, install that one"
        ) from error


def _weights(folder: Folder) -> Tensors:
    try:
        saved = safetensors.torch.load_file(folder.path / WEIGHTS)
    except safetensors.SafetensorError as error:
        raise ConversionError(
            f"its {WEIGHTS!r} is truncated or damaged ({brief(error)}); copy it again, "
            "after the trainer has finished writing it"
        ) from None
    # torch.compile wraps a module, and so adds to the names of its weights.
    return {key.replace("._orig_mod", ""): x for key, x in saved.items()}


def _policy(config: Any, saved: Tensors) -> Any:
    policy = get_policy_class(config.type)(config)
    weights = {k: x for k, x in saved.items() if not k.startswith(_OLD_STATISTICS)}
    # LeRobot's own loader only warns, and leaves a missing weight random.
    wanted = policy.state_dict()
    for key in sorted({*wanted, *weights}):
        shapes = [
            list(x[key].shape) if key in x else "absent" for x in (weights, wanted)
        ]
        if shapes[0] != shapes[1]:
            raise ConversionError(
                f"the weight {key!r} is {shapes[0]} in {WEIGHTS!r}, and {shapes[1]} "
                "by 'config.json'; bring both files from the same checkpoint"
            )
    policy.load_state_dict(weights)
    return policy.eval().requires_grad_(False)


def _is_normalized(modes: Any, feature: Any) -> bool:
    identity = NormalizationMode.IDENTITY
    return bool(modes.get(feature.type, identity) != identity)


def _old_statistics(config: Any, saved: Tensors) -> dict[str, Tensors]:
    statistics = {}
    for module, features in (
        ("normalize_inputs", _features_read(config)),
        ("unnormalize_outputs", config.output_features),
    ):
        for key, feature in features.items():
            if not _is_normalized(config.normalization_mapping, feature):
                continue
            start = f"{module}.buffer_{key.replace('.', '_')}."
            found = {
                k[len(start) :]: x for k, x in saved.items() if k.startswith(start)
            }
            if not found or not all(x.isfinite().all() for x in found.values()):
                raise ConversionError(
                    f"it has no statistics of {key!r}, in 'policy_preprocessor.json' "
                    "or among its weights; copy the whole pretrained_model folder"
                )
            statistics[key] = found
    return statistics


def _processors(folder: Folder, config: Any, saved: Tensors) -> Any:
    if not folder.has_processors:
        statistics = _old_statistics(config, saved)
        return make_pre_post_processors(config, dataset_stats=statistics)
    on_cpu = {"device_processor": {"device": "cpu", "float_dtype": None}}
    return make_pre_post_processors(
        config,
        folder.path,
        preprocessor_overrides=on_cpu,
        postprocessor_overrides=on_cpu,
    )


def _steps_of(processor: Any, kind: type) -> list[Any]:
    return [step for step in processor.steps if isinstance(step, kind)]


def _input(key: str, feature: Any, preprocessor: Any) -> Input:
    name = key
    for step in reversed(_steps_of(preprocessor, RenameObservationsProcessorStep)):
        name = next((old for old, new in step.rename_map.items() if new == name), name)
    if feature.type is FeatureType.VISUAL:
        channels, height, width = feature.shape
        return Input(name, (height, width, channels), torch.uint8)
    port = Input(name, feature.shape)
    for step in _steps_of(preprocessor, NormalizerProcessorStep):
        known = {k: torch.as_tensor(x) for k, x in step.stats.get(key, {}).items()}
        if {"mean", "std"} <= set(known):
            port.usual = known["mean"], known["std"]
        elif {"min", "max"} <= set(known):
            low, high = known["min"], known["max"]
            port.usual = (low + high) / 2, (high - low) / 4
    return port


def _unscaled(processor: Any, kind: type, features: dict[str, Any]) -> list[str]:
    """LeRobot passes a feature without statistics through, and says nothing."""
    return [
        f"The checkpoint has no statistics of {key!r}, so it is not scaled, as in "
        "LeRobot."
        for step in _steps_of(processor, kind)
        for key, feature in features.items()
        if _is_normalized(step.norm_map, feature) and key not in step.stats
    ]


def load(folder: Folder) -> Checkpoint:
    config, saved = _config(folder), _weights(folder)
    policy = _policy(config, saved)
    before, after = _processors(folder, config, saved)
    features = _features_read(config)
    return Checkpoint(
        policy,
        before,
        after,
        [_input(key, feature, before) for key, feature in features.items()],
        _unscaled(before, NormalizerProcessorStep, features)
        + _unscaled(after, UnnormalizerProcessorStep, config.output_features),
    )
