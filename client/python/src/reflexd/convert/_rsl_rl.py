"""Rebuilds the policy of an rsl_rl checkpoint, from release 1 to release 6."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reflexd.convert import _networks as networks
from reflexd.convert._errors import ConversionError
from reflexd.convert._networks import Apply, Normalizer, Weights
from reflexd.convert._options import Options
from reflexd.convert._policy import Input, Policy
from reflexd.convert._run_config import (
    RunConfig,
    Settings,
    find_config,
    number,
    section,
)

_SOURCE = "rsl_rl"
_EPSILON = 0.01
_STD_NAMES = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
# What the one dictionary of releases 1 to 3 holds besides the policy.
_OTHER_NETWORKS = ("critic", "memory_c.", "teacher", "memory_t.")


@dataclasses.dataclass
class _Place:
    """Where a checkpoint keeps one network."""

    weights: Weights
    mlp: str = "mlp"
    rnn: str = "rnn.rnn"
    normalizer: str = "obs_normalizer"
    # Release 2 saves a normalizer apart from its network.
    normalizer_apart: Any = None

    def is_residual(self) -> bool:
        return self.weights.has_under(f"{self.mlp}.input_layer")

    def hidden_widths(self) -> list[int]:
        numbers = self.weights.numbers_under(f"{self.mlp}.")[:-1]
        return [len(self.weights.take(f"{self.mlp}.{n}.weight")) for n in numbers]


def recognizes(saved: dict[str, Any]) -> bool:
    if "actor_state_dict" in saved or "student_state_dict" in saved:
        return True
    names = saved.get("model_state_dict")
    return isinstance(names, dict) and any(
        Weights(names).has_under(role) for role in ("actor", "student")
    )


def _actor_place(saved: dict[str, Any]) -> tuple[str, _Place]:
    for role in ("actor", "student"):
        if f"{role}_state_dict" in saved:
            return role, _Place(Weights(saved[f"{role}_state_dict"]))
    weights = Weights(saved["model_state_dict"])
    role = "actor" if weights.has_under("actor") else "student"
    rnn, normalizer = f"memory_{role[0]}.rnn", f"{role}_obs_normalizer"
    return role, _Place(
        weights, role, rnn, normalizer, saved.get("obs_norm_state_dict")
    )


def _normalizer(place: _Place) -> Normalizer | None:
    weights, prefix = place.weights, f"{place.normalizer}."
    if place.normalizer_apart:
        weights, prefix = Weights(place.normalizer_apart), ""
    if f"{prefix}_mean" not in weights and not place.normalizer_apart:
        return None
    mean, _, std = (weights.take(prefix + x)[0] for x in ("_mean", "_var", "_std"))
    count = weights.count(f"{prefix}count")
    return Normalizer(mean, std, count, _EPSILON, of_variance=False)


def _residual_mlp(weights: Weights, prefix: str) -> nn.Sequential:
    def part(name: str, number: int) -> list[nn.Module]:
        dense = weights.linear(f"{name}.linear{number}")
        return [dense, weights.norm(f"{name}.norm{number}"), nn.ReLU()]

    layers = [
        weights.norm(f"{prefix}.input_norm"),
        weights.linear(f"{prefix}.input_layer"),
    ]
    for index in weights.numbers_under(f"{prefix}.blocks."):
        name = f"{prefix}.blocks.{index}"
        block = nn.Sequential(*part(name, 1), *part(name, 2))
        layers.append(Apply(lambda x, block: x + block(x), block=block))
    rms_norm = Apply(
        lambda x, gain: (
            x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain
        ),
        gain=weights.take(f"{prefix}.output_norm.weight"),
    )
    return nn.Sequential(*layers, rms_norm, weights.linear(f"{prefix}.output_layer"))


@dataclasses.dataclass
class _Network:
    port: Input
    encoder: nn.Sequential  # The normalizer and the memory.
    hidden: nn.Sequential
    head: nn.Linear


def _network(place: _Place, activation: type[nn.Module], actions: int = 0) -> _Network:
    """A Q-network's MLP also takes `actions` values."""
    if place.is_residual():
        mlp = _residual_mlp(place.weights, place.mlp)
    else:
        mlp = place.weights.mlp(place.mlp, activation)[:-1]
    if not networks.linears(mlp):
        raise networks.modified(f"it has no layers under {place.mlp!r}")
    memory = place.weights.recurrent(place.rnn)
    width = networks.linears(mlp)[0].in_features - actions
    port = Input("input", [memory.inputs if memory else width])
    encoder = nn.Sequential()
    if normalizer := _normalizer(place):
        normalizer.check_fits(port.shape)
        port.usual = normalizer.usual()
        encoder.add_module("normalizer", normalizer)
    if memory:
        encoder.add_module("memory", memory)
    return _Network(port, encoder, mlp[:-1], mlp[-1])


def _model_settings(settings: Settings, role: str) -> Settings:
    """One network's settings. Release 6 may have some under network_cfg."""
    own = section(settings, role)
    return {**own, **section(own, "network_cfg")}


def _find_config(path: Path, options: Options, role: str, place: _Place) -> RunConfig:
    def relevant(settings: Settings) -> Settings | None:
        # Isaac Lab writes both forms, and fills in the one that its rsl_rl reads.
        for key in (role, "policy") if place.mlp == "mlp" else ("policy",):
            actor = _model_settings(settings, key)
            if "activation" in actor or "network_cfg" in actor:
                switches = (  # Of releases 4 and later, 3 and 2.
                    actor.get("obs_normalization"),
                    actor.get(f"{role}_obs_normalization"),
                    settings.get("empirical_normalization"),
                )
                return {
                    "normalizes": next(
                        (x for x in switches if isinstance(x, bool)), False
                    ),
                    "actor": actor,
                    "critic": _model_settings(
                        settings, "critic" if key == role else key
                    ),
                    "clip_actions": settings.get("clip_actions"),
                }
        return None

    def misfit(settings: Settings) -> str | None:
        actor = settings["actor"]
        widths = actor.get("hidden_dims", actor.get(f"{role}_hidden_dims"))
        if place.is_residual() or not isinstance(widths, list | tuple):
            return None
        saved = place.hidden_widths()
        if len(widths) == len(saved) and all(
            str(a) in (str(b), "-1") for a, b in zip(widths, saved, strict=True)
        ):
            return None
        return f"its hidden layers are {list(widths)}, not {saved}"

    return find_config(path, options, relevant, misfit)


def _distribution(
    place: _Place, actor: Settings, options: Options, policy: Policy
) -> str:
    """What a last layer describes when the checkpoint has no fixed noise."""
    if options.distribution is not None:
        if options.distribution.lower() not in ("gaussian", "beta", "none"):
            raise ConversionError("give --distribution as gaussian, beta or none")
        return options.distribution.lower()
    name = str(section(actor, "distribution_cfg").get("class_name"))
    if name.endswith("BetaDistribution"):
        return "beta"
    if name.endswith("HeteroscedasticGaussianDistribution") or (
        name == "None" and actor.get("state_dependent_std") is True
    ):
        return "gaussian"
    if name == "None" and (
        "distribution_cfg" in actor or actor.get("stochastic") is False
    ):
        return "none"
    # Only release 3 has a normalizer here, and it has no other way to lack fixed noise.
    if place.weights.has_under("actor_obs_normalizer") and not actor:
        policy.notices.append("It has no fixed noise, so it has state_dependent_std.")
        return "gaussian"
    raise ConversionError(
        "it has no fixed noise, and does not say what its last layer describes; give "
        "the run's YAML with --config, or --distribution gaussian (a state-dependent "
        "stddev), beta or none"
    )


def _beta_head(
    head: nn.Linear, actor: Settings, options: Options, policy: Policy
) -> nn.Module:
    saved = section(actor, "distribution_cfg")
    low, high = map(float, saved.get("action_range", (-1, 1)))
    actions = networks.halves(head)[0].out_features
    ends = networks.action_bounds(options, actions, (low, high))
    if not saved and options.action_min is None:
        policy.assumptions.append(
            "The actions are taken to range from -1 to 1. For another action_range, "
            "give --action-min and --action-max."
        )

    def shapes(x: Tensor) -> Any:
        return (nn.functional.softplus(x) + 1).chunk(2, -1)

    def mean(x: Tensor, low: Tensor, span: Tensor) -> Tensor:
        alpha, beta = shapes(x)
        return alpha / (alpha + beta) * span + low

    policy.noise = {
        "distribution": "beta",
        "low": ends[0].tolist(),
        "high": ends[1].tolist(),
    }
    networks.attach_noise(policy, head, Apply(shapes), "alpha", "beta")
    return nn.Sequential(head, Apply(mean, low=ends[0], span=ends[1] - ends[0]))


def _squashed_head(
    head: nn.Linear, weights: Weights, actor: Settings, policy: Policy
) -> nn.Module:
    means, spreads = networks.halves(head)
    scale, middle = (
        weights.take(f"distribution.range_{x}").expand(means.out_features)
        for x in ("scale", "offset")
    )
    low, high = middle - scale, middle + scale
    policy.noise = {
        "distribution": "squashed_gaussian",
        "low": low.tolist(),
        "high": high.tolist(),
    }
    default = math.exp(-5), math.exp(2)
    least, most = map(
        float, section(actor, "distribution_cfg").get("std_range", default)
    )
    std = networks.squashed_std(math.log(max(least, 1e-6)), math.log(most))
    networks.attach_noise(policy, spreads, std, "std")
    return nn.Sequential(means, nn.Tanh(), networks.rescale(low, high))


def _action_head(
    head: nn.Linear, place: _Place, actor: Settings, options: Options, policy: Policy
) -> nn.Module:
    """From the last hidden layer to the deterministic action. It notes the noise."""
    weights = place.weights
    is_squashed = "distribution.range_scale" in weights
    std_name = next((name for name in _STD_NAMES if name in weights), None)
    last = networks.activation_named(actor.get("last_activation"))()
    if std_name is not None or is_squashed:
        options.allow("this rsl_rl checkpoint", "config", "activation")
    if std_name is not None:
        std = weights.take(std_name).flatten()
        if len(std) != head.out_features:
            raise networks.modified(
                f"it has noise for {len(std)} actions but {head.out_features} outputs"
            )
        std = std.exp() if "log" in std_name else std
        policy.noise = {"distribution": "gaussian", "std": std.tolist()}
        return nn.Sequential(head, last)
    if not isinstance(last, nn.Identity):
        raise networks.modified("it has a last_activation on its noise")
    if is_squashed:
        return _squashed_head(head, weights, actor, policy)
    distribution = _distribution(place, actor, options, policy)
    if distribution == "beta":
        return _beta_head(head, actor, options, policy)
    options.allow("this rsl_rl checkpoint", "config", "activation", "distribution")
    if distribution == "none":
        return head
    means, spreads = networks.halves(head)
    policy.noise = {"distribution": "gaussian"}
    kind = section(actor, "distribution_cfg").get(
        "std_type", actor.get("noise_std_type")
    )
    if kind is None and not actor:
        policy.notices.append(
            "The noise is left out: only the run's configuration tells whether the "
            "last layer gives a stddev or its logarithm."
        )
    else:
        std_of = Apply(torch.exp) if kind == "log" else networks.clamp(1e-6, 1e6)
        networks.attach_noise(policy, spreads, std_of, "std")
    return means


def _critic(
    saved: dict[str, Any], activation: type[nn.Module], actions: int
) -> Policy | None:
    if "critic_state_dict" in saved:
        place = _Place(Weights(saved["critic_state_dict"]))
    elif (weights := Weights(saved.get("model_state_dict", {}))).has_under("critic"):
        apart = saved.get("critic_obs_norm_state_dict") or saved.get(
            "privileged_obs_norm_state_dict"
        )
        place = _Place(
            weights, "critic", "memory_c.rnn", "critic_obs_normalizer", apart
        )
    else:
        return None
    if numbers := place.weights.numbers_under(""):  # SAC has several Q-networks.
        places = [
            _Place(place.weights, f"{n}.mlp", normalizer=f"{n}.obs_normalizer")
            for n in numbers
        ]
        built = [_network(each, activation, actions) for each in places]
        module: nn.Module = Apply(
            lambda x, action, encoders, mlps: torch.stack(
                [
                    q(torch.cat([e(x), action], 1))
                    for e, q in zip(encoders, mlps, strict=True)
                ],
                1,
            ),
            encoders=nn.ModuleList(each.encoder for each in built),
            mlps=nn.ModuleList(nn.Sequential(each.hidden, each.head) for each in built),
        )
        critic = Policy(
            _SOURCE, module, [built[0].port, Input("action", [actions])], ["q"]
        )
    else:
        value = _network(place, activation)
        module = nn.Sequential(value.encoder, value.hidden, value.head)
        critic = Policy(_SOURCE, module, [value.port], ["value"])
    if place.mlp == "mlp":
        place.weights.check_all_used()
    return critic


def read(saved: dict[str, Any], path: Path, options: Options) -> Policy:
    options.allow(
        "an rsl_rl checkpoint",
        "config",
        "activation",
        "distribution",
        "action_min",
        "action_max",
    )
    role, place = _actor_place(saved)
    if place.weights.has_under("cnns") or place.weights.has_under("actor_cnns"):
        raise ConversionError(
            "it has convolutions, and does not record their strides or the size of its "
            "images; upload the ONNX file that the run exports instead"
        )
    config = _find_config(path, options, role, place)
    actor = section(config.settings, "actor")
    notices: list[str] = []
    if place.is_residual():  # Its activation is fixed.
        activation: type[nn.Module] = nn.ReLU
    else:
        activation = config.activation(actor.get("activation"), options, notices)
    network = _network(place, activation)
    if network.port.usual is None:
        config.check_needs_no_normalizer(saved)
    module = nn.Sequential()
    policy = Policy(_SOURCE, module, [network.port], notices=notices)
    head = _action_head(network.head, place, actor, options, policy)
    place.weights.check_all_used(*(_OTHER_NETWORKS if place.mlp == role else ()))
    for name, part in (
        ("encoder", network.encoder),
        ("mlp", network.hidden),
        ("head", head),
    ):
        module.add_module(name, part)
    if (limit := number(config.settings, "clip_actions")) is not None:
        if isinstance(config.settings["clip_actions"], bool) or not limit > 0:
            raise ConversionError(
                f"{str(config.path)!r} has {config.settings['clip_actions']!r} as "
                "clip_actions; make that the limit, or null"
            )
        module.add_module("clip", networks.clamp(-limit, limit))
        notices.append(f"Actions are clipped to ±{limit:g}, as clip_actions says.")

    def critic() -> Policy | None:
        name = section(config.settings, "critic").get("activation")
        own = activation if name is None else networks.activation_named(name)
        built = _critic(saved, own, network.head.out_features // 2)
        if built and name is None and place.mlp == "mlp":
            built.assumptions.append("Its activation is taken to be the actor's.")
        return built

    networks.attach(policy, "critic", critic)
    return policy
