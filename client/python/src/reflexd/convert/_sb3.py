"""Rebuilds a Stable-Baselines3 or sb3-contrib policy, as its `predict` runs it."""

import dataclasses
import io
import json
import math
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reflexd.convert import _networks as networks
from reflexd.convert._errors import ConversionError
from reflexd.convert._networks import Apply, Normalizer, Weights
from reflexd.convert._options import Options
from reflexd.convert._pickles import load_checkpoint
from reflexd.convert._policy import Input, Policy
from reflexd.convert._sb3_files import (
    Space,
    printed_numbers,
    read_normalizers,
    read_space,
)

_SOURCE = "Stable-Baselines3"
_KNOWN_POLICIES = re.compile(
    r"stable_baselines3\.(common|a2c|ppo|sac|td3|dqn)\.policies"
    r"|sb3_contrib\.(common\.recurrent|tqc)\.policies"
)
_KNOWN_EXTRACTORS = re.compile(
    r"<class 'stable_baselines3\.common\.torch_layers\."
    r"(FlattenExtractor|NatureCNN|CombinedExtractor)'>"
)


@dataclasses.dataclass
class _Model:
    data: dict[str, Any]
    settings: dict[str, Any]  # policy_kwargs, with text for what JSON cannot hold.
    weights: Weights
    activation: type[nn.Module]
    observations: dict[str, Space]  # By key, which is "" unless they are a dictionary.
    normalizers: dict[str, nn.Sequential]
    actions: Space

    def mlp(self, prefix: str) -> nn.Sequential:
        return self.weights.mlp(prefix, self.activation)

    def uses_sde(self) -> bool:
        return bool(self.data.get("use_sde") or self.settings.get("use_sde"))

    def bounds(self) -> tuple[Tensor, Tensor]:
        low, high = (
            torch.tensor(end, dtype=torch.float32).flatten()
            for end in (self.actions.low, self.actions.high)
        )
        return low, high

    def noise(self, distribution: str) -> dict[str, Any]:
        # JSON has no infinity.
        low, high = (end.nan_to_num().tolist() for end in self.bounds())
        return {"distribution": distribution, "low": low, "high": high}


def _port(model: _Model, key: str) -> Input:
    space = model.observations[key]
    port = Input(key or "input", space.shape)
    if port.name in ("action", "logits", "value", "q"):
        port.name += "_in"
    if key in model.normalizers:
        normalizer = model.normalizers[key][0]
        assert isinstance(normalizer, Normalizer)
        port.usual = normalizer.usual()
    elif space.is_image():
        port.dtype = torch.uint8
    elif space.choices:
        port.dtype = torch.int64
        rows = torch.arange(max(space.choices))[:, None] + torch.arange(
            len(space.choices)
        )
        port.samples = (rows % torch.tensor(space.choices)).reshape(-1, *space.shape)
    return port


def _ports(model: _Model) -> list[Input]:
    return [_port(model, key) for key in model.observations]


def _nature_cnn(weights: Weights, prefix: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for number, stride in ((0, 4), (2, 2), (4, 1)):
        name = f"{prefix}.cnn.{number}"
        filters, channels, size, _ = weights.take(f"{name}.weight").shape
        layers += [
            weights.fill(name, nn.Conv2d(channels, filters, size, stride)),
            nn.ReLU(),
        ]
    dense = weights.linear(f"{prefix}.linear.0")
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())


def _encoder(model: _Model, key: str, prefix: str) -> nn.Module:
    space = model.observations[key]
    if space.choices:
        # The server refuses an index that is out of range.
        return Apply(
            lambda x, tables: torch.cat(
                [
                    nn.functional.embedding(x.reshape(1, -1)[:, i], t)
                    for i, t in enumerate(tables)
                ],
                1,
            ),
            tables=[torch.eye(n) for n in space.choices],
        )
    layers = nn.Sequential(model.normalizers.get(key, nn.Identity()))
    if space.is_image():
        scales = model.settings.get("normalize_images", True)
        layers.append(Apply(lambda x: x.float() / 255 if scales else x.float()))
    if model.weights.has_under(f"{prefix}.cnn"):
        return layers.append(_nature_cnn(model.weights, prefix))
    return layers.append(Apply(lambda x: x.reshape(1, -1)))


def _after_features(model: _Model, extractor: str, rest: nn.Module) -> nn.Module:
    """Takes the observations, and then any further inputs of `rest`."""
    keys = list(model.observations)
    encoders = nn.ModuleList(
        _encoder(model, key, f"{extractor}.extractors.{key}" if key else extractor)
        for key in keys
    )

    def run(*inputs: Tensor, encoders: nn.ModuleList, network: nn.Module) -> Any:
        parts = [encode(x) for encode, x in zip(encoders, inputs, strict=False)]
        parts += inputs[len(keys) :]
        return network(torch.cat(parts, 1) if len(parts) > 1 else parts[0])

    return Apply(run, encoders=encoders, network=rest)


def _in_shape(space: Space) -> nn.Module:
    return (
        nn.Identity()
        if len(space.shape) == 1
        else Apply(lambda x: x.reshape(1, *space.shape))
    )


def _attach_sde(model: _Model, log_std: Tensor, actions: int, policy: Policy) -> None:
    """State-dependent exploration: each feature adds noise of its own."""
    if model.weights.has_under("sde_features_extractor"):
        policy.notices.append("The noise is left out: it has a network of its own.")
        return
    std = log_std.exp()
    if model.settings.get("use_expln"):
        std = torch.where(log_std > 0, log_std.clamp(min=0).log1p() + 1, std)
    variance = networks.linear(std.expand(-1, actions).square().T, None)
    network = nn.Sequential(
        Apply(torch.square), variance, Apply(lambda x: (x + 1e-6).sqrt())
    )
    features = Input("features", [variance.in_features])
    policy.attachments["noise"] = Policy(_SOURCE, network, [features], ["std"])


def _choice_head(space: Space, policy: Policy) -> nn.Module:
    policy.outputs = ["action", "logits"]
    if space.kind == "MultiBinary":
        policy.noise = {"distribution": "bernoulli"}
        return Apply(lambda x: ((x > 0).float(), x))
    policy.noise = {"distribution": "categorical", "choices": space.choices}
    groups = space.choices if space.kind == "MultiDiscrete" else None
    return Apply(lambda x: networks.likeliest(x, groups))


def _on_policy_head(model: _Model, policy: Policy) -> nn.Module:
    head = model.weights.linear("action_net")
    if model.actions.kind != "Box":
        return nn.Sequential(head, _choice_head(model.actions, policy))
    log_std = model.weights.take("log_std")
    rescales = bool(model.settings.get("squash_output"))
    squashes = rescales and model.uses_sde()
    policy.noise = model.noise("squashed_gaussian" if squashes else "gaussian")
    if model.uses_sde():
        _attach_sde(model, log_std, head.out_features, policy)
    else:
        policy.noise["std"] = log_std.exp().tolist()
    bound = (networks.rescale if rescales else networks.clamp)(*model.bounds())
    squash = nn.Tanh() if squashes else nn.Identity()
    return nn.Sequential(head, squash, bound, _in_shape(model.actions))


def _read_on_policy(model: _Model, policy: Policy) -> None:
    weights = model.weights

    def network(
        role: str, short: str, memory: nn.Module | None, head: nn.Module
    ) -> nn.Module:
        # Releases before 1.8 could share their first layers.
        layers = [model.mlp(f"mlp_extractor.{x}_net") for x in ("shared", role)]
        own = f"{short}_features_extractor"
        extractor = own if weights.has_under(own) else "features_extractor"
        return _after_features(
            model, extractor, nn.Sequential(memory or nn.Identity(), *layers, head)
        )

    def critic() -> Policy:
        memory: nn.Module | None = weights.recurrent("lstm_critic")
        if memory is None:
            has_own = weights.has_under("critic")
            memory = (
                weights.linear("critic") if has_own else weights.recurrent("lstm_actor")
            )
        module = network("value", "vf", memory, weights.linear("value_net"))
        return Policy(_SOURCE, module, _ports(model), ["value"])

    memory = weights.recurrent("lstm_actor")
    policy.module = network("policy", "pi", memory, _on_policy_head(model, policy))
    copies = (
        ["features_extractor."] if weights.has_under("pi_features_extractor") else []
    )
    weights.check_all_used(
        *("value_net.", "mlp_extractor.value_net.", "lstm_critic.", "critic."),
        *("vf_features_extractor.", "sde_features_extractor.", *copies),
    )
    networks.attach(policy, "critic", critic)


def _sac_actor(model: _Model, policy: Policy) -> nn.Sequential:
    weights = model.weights
    layers = model.mlp("actor.latent_pi")
    if weights.has_under("actor.mu.0"):
        limit = float(model.settings.get("clip_mean", 2))
        layers.extend([weights.linear("actor.mu.0"), networks.clamp(-limit, limit)])
    else:
        layers.append(weights.linear("actor.mu"))
    policy.noise = model.noise("squashed_gaussian")
    if "actor.log_std" in weights:
        _attach_sde(
            model, weights.take("actor.log_std"), math.prod(model.actions.shape), policy
        )
    else:
        std_of = Apply(lambda x: x.clamp(-20, 2).exp())
        networks.attach_noise(policy, weights.linear("actor.log_std"), std_of, "std")
    return layers


def _td3_actor(model: _Model, policy: Policy) -> nn.Sequential:
    noise = model.data.get("action_noise")
    if (
        isinstance(noise, dict)
        and "_sigma" in noise
        and "..." not in str(noise["_sigma"])
    ):
        kind = "ornstein_uhlenbeck" if "_theta" in noise else "gaussian"
        policy.noise = model.noise(kind) | {
            "std": printed_numbers(noise["_sigma"]),
            "rescaled": True,
        }
    return model.mlp("actor.mu")[:-1]


def _read_off_policy(model: _Model, policy: Policy) -> None:
    weights = model.weights
    low, high = model.bounds()

    def critic() -> Policy:
        qs = nn.ModuleList(
            model.mlp(f"critic.qf{n}")[:-1] for n in weights.numbers_under("critic.qf")
        )
        stacked = Apply(lambda x, qs: torch.stack([q(x) for q in qs], 1), qs=qs)
        module = _after_features(model, "critic.features_extractor", stacked)
        return Policy(
            _SOURCE, module, [*_ports(model), Input("action", [len(low)])], ["q"]
        )

    is_sac = "actor.log_std" in weights or weights.has_under("actor.log_std")
    actor = (_sac_actor if is_sac else _td3_actor)(model, policy)
    rest = nn.Sequential(
        actor, nn.Tanh(), networks.rescale(low, high), _in_shape(model.actions)
    )
    policy.module = _after_features(model, "actor.features_extractor", rest)
    weights.check_all_used("critic", "actor_target.", "actor.sde_features_extractor.")
    networks.attach(policy, "critic", critic)


def _read_dqn(model: _Model, policy: Policy) -> None:
    choose = Apply(lambda x: networks.likeliest(x, None))
    rest = nn.Sequential(model.mlp("q_net.q_net")[:-1], choose)
    policy.module = _after_features(model, "q_net.features_extractor", rest)
    policy.outputs = ["action", "q"]
    model.weights.check_all_used("q_net_target.")


def _activation(
    settings: dict[str, Any], default: type[nn.Module], options: Options
) -> type[nn.Module]:
    printed = settings.get("activation_fn")
    named = re.fullmatch(r"<class 'torch\.nn\.modules\.\w+\.(\w+)'>", str(printed))
    saved = default if printed is None else named and networks.find_activation(named[1])
    if options.activation is None:
        if saved:
            return saved
        raise ConversionError(
            f"its activation is {str(printed)[:120]!r}, which is not known; if that is "
            "one of PyTorch's with its default settings, name it with --activation, "
            "and otherwise pass the loaded policy to reflexd.convert"
        )
    given = networks.activation_named(options.activation)
    if saved and saved is not given:
        raise ConversionError(
            f"--activation is {options.activation!r}, but the model records "
            f"{saved.__name__}; leave the option out"
        )
    return given


def _check_is_standard(data: dict[str, Any], settings: dict[str, Any]) -> None:
    module = str(data["policy_class"].get("__module__"))
    if not _KNOWN_POLICIES.fullmatch(module):
        raise networks.modified(f"its policy is a class of the module {module[:120]!r}")
    extractor = settings.get("features_extractor_class")
    if extractor is not None and not _KNOWN_EXTRACTORS.fullmatch(str(extractor)):
        raise networks.modified(f"its features come from {str(extractor)[:120]}")


def read(path: Path, options: Options) -> Policy:
    options.allow("a Stable-Baselines3 model", "normalizer", "activation")
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        weights = Weights(load_checkpoint(io.BytesIO(archive.read("policy.pth"))))
    settings = data.get("policy_kwargs") or {}
    _check_is_standard(data, settings)
    policy = Policy(_SOURCE, nn.Identity(), [])
    observed, actions = (
        read_space(data, f"{x}_space", policy.assumptions)
        for x in ("observation", "action")
    )
    is_on_policy = weights.has_under("action_net")
    model = _Model(
        data,
        settings,
        weights,
        _activation(settings, nn.Tanh if is_on_policy else nn.ReLU, options),
        observed.parts or {"": observed},
        read_normalizers(path, data, observed, options, is_on_policy),
        actions,
    )
    if not is_on_policy and options.normalizer is None:
        policy.assumptions.append(
            "An off-policy model does not show whether it was trained behind "
            "VecNormalize, so it is taken to need none. Otherwise give --normalizer."
        )
    policy.inputs = _ports(model)
    if is_on_policy:
        _read_on_policy(model, policy)
    else:
        (_read_dqn if weights.has_under("q_net") else _read_off_policy)(model, policy)
    if any(space.is_image() for space in model.observations.values()):
        policy.notices.append(
            "Images are in the policy's own layout, which has the channels first if "
            "Stable-Baselines3 transposed them for training."
        )
    return policy
