"""Rebuilds the policy of an rl_games checkpoint, as that trainer's player runs it."""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reflexd.convert import _networks as networks
from reflexd.convert._errors import ConversionError
from reflexd.convert._networks import Apply, Normalizer, Recurrent, Weights
from reflexd.convert._options import Options
from reflexd.convert._policy import Input, Policy
from reflexd.convert._run_config import (
    RunConfig,
    Settings,
    find_config,
    number,
    section,
)

_SOURCE = "rl_games"
_EPSILON = 1e-5
_CLAMP = 5.0  # Of normalized inputs and values.
_NETWORK = "a2c_network"
# What a checkpoint holds besides the policy. The last two are AMP's discriminator.
_OTHER_NETWORKS = (
    "value_mean_std.",
    *(f"{_NETWORK}.{x}" for x in ("value", "critic_", "c_rnn", "c_layer_norm")),
    *(f"{_NETWORK}._disc_{x}" for x in ("mlp", "logits")),
)


def recognizes(saved: dict[str, Any]) -> bool:
    if isinstance(saved.get("actor"), dict):
        return Weights(saved["actor"]).has_under("trunk")
    return isinstance(saved.get("model"), dict) and Weights(saved["model"]).has_under(
        _NETWORK
    )


def _mlp(weights: Weights, prefix: str, activation: type[nn.Module]) -> nn.Module:
    """A norm follows its activation, except after the first layer of a D2RL network."""
    if not weights.has_under(f"{prefix}.linears"):
        layers: list[nn.Module] = []
        for n in weights.numbers_under(f"{prefix}."):
            if n != len(layers):
                raise networks.modified(f"its {prefix!r} has a layer that is not known")
            if weights.take(f"{prefix}.{n}.weight").dim() == 2:
                layers += [weights.linear(f"{prefix}.{n}"), activation()]
            else:
                layers.append(weights.norm(f"{prefix}.{n}"))
        return nn.Sequential(*layers)

    def dense_in_dense(x: Tensor, blocks: nn.ModuleList) -> Tensor:
        y: Tensor = blocks[0](x)
        for block in blocks[1:]:
            y = block(torch.cat([y, x], 1))
        return y

    blocks = nn.ModuleList()
    for n in weights.numbers_under(f"{prefix}.linears."):
        after = [weights.norm(f"{prefix}.norm_layers.{n}"), activation()]
        dense = weights.linear(f"{prefix}.linears.{n}")
        blocks.append(nn.Sequential(dense, *(after if n > 0 else after[::-1])))
    return Apply(dense_in_dense, blocks=blocks)


def _widths(mlp: nn.Module) -> list[int]:
    return [layer.out_features for layer in networks.linears(mlp)]


@dataclasses.dataclass(frozen=True)
class _Wiring:
    """Where the memory is, under the names that the configuration has."""

    before_mlp: bool = False
    concat_input: bool = False
    concat_output: bool = False

    def observation_width(
        self, mlp: nn.Module, memory: Recurrent, features: int
    ) -> int | None:
        """None if the layers' widths rule this wiring out."""
        dense = networks.linears(mlp)
        if self.before_mlp:
            joined = memory.outputs + self.concat_output * memory.inputs
            wanted = (
                (dense[0].in_features, dense[-1].out_features)
                if dense
                else (features,) * 2
            )
            return memory.inputs if wanted == (joined, features) else None
        width = (
            dense[0].in_features if dense else memory.inputs // (1 + self.concat_input)
        )
        encoded = (
            dense[-1].out_features if dense else width
        ) + self.concat_input * width
        joined = memory.outputs + self.concat_output * width
        return width if (encoded, joined) == (memory.inputs, features) else None

    def __call__(self, x: Tensor, mlp: Any, memory: Any, norm: Any) -> Any:
        y = x if self.before_mlp else mlp(x)
        if self.concat_input and not self.before_mlp:
            y = torch.cat([y, x], 1)
        y = norm(memory(y))
        if self.concat_output:
            y = torch.cat([y, x], 1)
        return mlp(y) if self.before_mlp else y


def _wired(
    mlp: nn.Module,
    memory: Recurrent,
    features: int,
    network: Settings,
    width: int | None,
) -> tuple[_Wiring, int]:
    """The wiring that is configured, or else the only one that the widths allow."""
    if network:
        rnn = section(network, "rnn")
        wirings = [
            _Wiring(*(bool(rnn.get(x.name)) for x in dataclasses.fields(_Wiring)))
        ]
    else:
        flags = itertools.product((False, True), repeat=3)
        wirings = [_Wiring(*x) for x in flags if not (x[0] and x[1])]
        if not _widths(mlp):  # Then before and after are the same.
            wirings = [each for each in wirings if not each.before_mlp]
    widths = {each: each.observation_width(mlp, memory, features) for each in wirings}
    fitting = [(each, n) for each, n in widths.items() if n and width in (None, n)]
    if len(fitting) == 1:
        return fitting[0]
    raise ConversionError(
        "its widths do not tell whether its memory comes before or after its MLP, and "
        "no configuration that fits it does; give the run's YAML with --config"
    )


def _normalizer(weights: Weights, prefix: str) -> Normalizer | None:
    if f"{prefix}running_mean" not in weights:
        return None
    mean, variance = (weights.take(f"{prefix}running_{x}") for x in ("mean", "var"))
    return Normalizer(mean, variance, weights.count(f"{prefix}count"), _EPSILON, True)


def _normalized(normalizer: Normalizer | None, width: int) -> tuple[Input, nn.Module]:
    if normalizer is None:
        return Input("input", [width]), nn.Identity()
    normalizer.check_fits([width])
    port = Input("input", [width], usual=normalizer.usual())
    return port, nn.Sequential(normalizer, networks.clamp(-_CLAMP, _CLAMP))


def _trunk(
    weights: Weights,
    role: str,
    features: int,
    network: Settings,
    activation: type[nn.Module],
    normalizer: Normalizer | None,
) -> tuple[Input, nn.Sequential]:
    """From the observation to the `features` values that the heads read."""
    if weights.has_under(f"{_NETWORK}.actor_cnn") or weights.has_under(
        f"{_NETWORK}.cnn"
    ):
        raise networks.modified("it has convolutions, but not the size of its images")
    is_separate = any(
        weights.has_under(f"{_NETWORK}.{x}") for x in ("critic_mlp", "c_rnn")
    )
    mlp = _mlp(
        weights, f"{_NETWORK}.{role if is_separate else 'actor'}_mlp", activation
    )
    own = f"{_NETWORK}.{role[0]}_" if is_separate else f"{_NETWORK}."
    # Releases before 1.2 do not wrap the cell.
    memory = weights.recurrent(f"{own}rnn.rnn") or weights.recurrent(f"{own}rnn")
    if memory is None:
        if section(network, "rnn"):
            raise networks.modified("its memory is neither a GRU nor an LSTM")
        dense = networks.linears(mlp)
        body, width = mlp, dense[0].in_features if dense else features
    else:
        known = None if normalizer is None or network else normalizer.mean.numel()
        wiring, width = _wired(mlp, memory, features, network, known)
        body = Apply(
            wiring, mlp=mlp, memory=memory, norm=weights.norm(f"{own}layer_norm")
        )
    port, normalize = _normalized(normalizer, width)
    return port, nn.Sequential(normalize, body)


def _find_config(
    path: Path, options: Options, widths: list[int], has_memory: bool
) -> RunConfig:
    def relevant(params: Settings) -> Settings | None:
        if not section(params, "network", "mlp") or "config" not in params:
            return None
        config = section(params, "config")
        return {
            "network": section(params, "network"),
            "model": section(params, "model").get("name"),
            "normalizes": config.get("normalize_input", False),
            "clips": config.get("clip_actions", True),
            "central": section(config, "central_value_config", "network"),
            # Isaac Lab's wrapper, which stands between the player and the robot.
            **{
                x: section(params, "env").get(x)
                for x in ("clip_actions", "clip_observations")
            },
        }

    def misfit(settings: Settings) -> str | None:
        units = section(settings, "network", "mlp").get("units")
        if isinstance(units, list | tuple) and [*map(str, units)] != [
            *map(str, widths)
        ]:
            return f"its MLP has the units {list(units)}, not {widths}"
        if has_memory and not section(settings, "network", "rnn"):
            return "its network has no memory"
        return None

    return find_config(path, options, relevant, misfit)


def _bounds(
    config: RunConfig, options: Options, actions: int, policy: Policy
) -> tuple[Tensor, Tensor]:
    limit = number(config.settings, "clip_actions")
    is_known = limit is not None and math.isfinite(limit)
    low, high = networks.action_bounds(
        options, actions, (-limit, limit) if limit and is_known else (-1, 1)
    )
    text = networks.bounds_text(low, high)
    if options.action_min is not None:
        policy.notices.append(f"The action bounds are {text}.")
    elif is_known:
        policy.notices.append(
            f"The action bounds are {text}, as env.clip_actions says."
        )
    else:
        policy.assumptions.append(
            "The file lacks the action bounds, so they are taken to be ±1 (-1 to 1). "
            "For others, give --action-min and --action-max."
        )
    return low, high


def _continuous_head(
    weights: Weights, config: RunConfig, options: Options, policy: Policy
) -> nn.Module:
    mu = weights.linear(f"{_NETWORK}.mu")
    space = section(config.settings, "network", "space", "continuous")
    head = nn.Sequential(mu, networks.activation_named(space.get("mu_activation"))())
    model = config.settings.get("model") or ""
    policy.noise = {
        "distribution": "squashed_gaussian" if "tanh" in model else "gaussian"
    }
    if config.path is None:
        policy.assumptions.append(
            "With no configuration, mu_activation is taken to be None and clip_actions "
            "to be on, as usual. Otherwise give the run's YAML with --config."
        )
    clips = config.settings.get("clips", True)
    if not isinstance(clips, int):
        raise ConversionError(
            f"{str(config.path)!r} has {clips!r} as clip_actions; make it a boolean"
        )
    if clips:
        low, high = _bounds(config, options, mu.out_features, policy)
        head.extend([networks.clamp(-1, 1), networks.rescale(low, high)])
        policy.noise |= {"low": low.tolist(), "high": high.tolist(), "rescaled": True}
    else:
        options.allow("a run whose clip_actions is off", "config", "activation")
        if (limit := number(config.settings, "clip_actions")) and math.isfinite(limit):
            head.append(networks.clamp(-limit, limit))
            policy.notices.append(
                f"Actions are clipped to ±{limit:g}, as env.clip_actions says."
            )

    std_of = nn.Sequential(networks.activation_named(space.get("sigma_activation"))())
    if "tanh" in model:
        std_of.append(Apply(lambda x: nn.functional.softplus(x) + 0.001))
    elif model != "continuous_a2c":
        std_of.append(Apply(torch.exp))
    if f"{_NETWORK}.sigma" in weights:
        policy.noise["std"] = std_of(weights.take(f"{_NETWORK}.sigma")).tolist()
    else:
        networks.attach_noise(
            policy, weights.linear(f"{_NETWORK}.sigma"), std_of, "std"
        )
    return head


def _discrete_head(weights: Weights, options: Options, policy: Policy) -> nn.Module:
    options.allow("discrete actions", "config", "activation")
    prefix = f"{_NETWORK}.logits"
    groups = [
        weights.linear(f"{prefix}.{n}") for n in weights.numbers_under(f"{prefix}.")
    ]
    choices = [each.out_features for each in groups] or None
    if groups:
        joined = (
            torch.cat([getattr(x, p) for x in groups]) for p in ("weight", "bias")
        )
        logits = networks.linear(*joined)
    else:
        logits = weights.linear(prefix)
    policy.outputs = ["action", "logits"]
    policy.noise = {
        "distribution": "categorical",
        "choices": choices or [logits.out_features],
    }
    return nn.Sequential(logits, Apply(lambda x: networks.likeliest(x, choices)))


def _value_network(
    saved: dict[str, Any], settings: Settings, activation: type[nn.Module]
) -> Policy:
    network, tensors = section(settings, "network"), saved["model"]
    apart = saved.get("running_mean_std"), saved.get("reward_mean_std")
    if central := saved.get("assymetric_vf_nets"):  # It reads the simulator's state.
        if not (network := section(settings, "central")):
            raise ConversionError("only the run's YAML has its activation")
        activation = networks.activation_named(section(network, "mlp")["activation"])
        tensors = {name.removeprefix("model."): x for name, x in central.items()}
        apart = None, None
    weights = Weights(tensors)
    normalizer, of_values = (
        _normalizer(Weights(old), "")
        if old
        else _normalizer(weights, f"{name}_mean_std.")
        for old, name in zip(apart, ("running", "value"), strict=True)
    )
    value = weights.linear(f"{_NETWORK}.value")
    port, module = _trunk(
        weights, "critic", value.in_features, network, activation, normalizer
    )
    module.extend([value, networks.activation_named(network.get("value_activation"))()])
    if of_values is not None:
        mean, stddev = of_values.usual()
        scale = (stddev.square() + _EPSILON).sqrt()
        module.extend(
            [networks.clamp(-_CLAMP, _CLAMP), Apply(lambda x: x * scale + mean)]
        )
    return Policy(_SOURCE, module, [port], ["value"])


def _read_ppo(
    saved: dict[str, Any], path: Path, options: Options
) -> tuple[Policy, RunConfig]:
    weights = Weights(saved["model"])
    widths = _widths(_mlp(weights, f"{_NETWORK}.actor_mlp", nn.Identity))
    has_memory = any(weights.has_under(f"{_NETWORK}.{x}") for x in ("rnn", "a_rnn"))
    config = _find_config(path, options, widths, has_memory)
    network = section(config.settings, "network")
    if network.get("name", "actor_critic") not in ("actor_critic", "amp"):
        raise networks.modified(f"its network is of the kind {network['name']!r}")
    policy = Policy(_SOURCE, nn.Identity(), [])
    activation: type[nn.Module] = nn.Identity
    if widths:
        saved_name = section(network, "mlp").get("activation")
        activation = config.activation(saved_name, options, policy.notices)
    if weights.has_under(f"{_NETWORK}.mu"):
        head = _continuous_head(weights, config, options, policy)
    else:
        head = _discrete_head(weights, options, policy)
    # Where a checkpoint has both, the player too takes the one that is saved apart.
    normalizer = _normalizer(weights, "running_mean_std.")
    if apart := saved.get("running_mean_std"):
        normalizer = _normalizer(Weights(apart), "")
        if normalizer is None:
            raise networks.modified("its observation is a dictionary")
    features = networks.linears(head)[0].in_features
    port, trunk = _trunk(weights, "actor", features, network, activation, normalizer)
    weights.check_all_used(*_OTHER_NETWORKS)
    policy.module, policy.inputs = nn.Sequential(trunk, head), [port]
    networks.attach(
        policy, "critic", lambda: _value_network(saved, config.settings, activation)
    )
    return policy, config


def _read_sac(
    saved: dict[str, Any], path: Path, options: Options
) -> tuple[Policy, RunConfig]:
    weights = Weights(saved["actor"])
    config = _find_config(
        path, options, _widths(_mlp(weights, "trunk", nn.Identity))[:-1], False
    )
    network = section(config.settings, "network")
    policy = Policy(_SOURCE, nn.Identity(), [])
    activation = config.activation(
        section(network, "mlp").get("activation"), options, policy.notices
    )

    def mlp(weights: Weights, prefix: str) -> list[nn.Module]:
        return list(_mlp(weights, prefix, activation).children())[:-1]

    *hidden, last = mlp(weights, "trunk")
    assert isinstance(last, nn.Linear)
    weights.check_all_used()
    means, spreads = networks.halves(last)
    normalizer = _normalizer(Weights(saved.get("running_mean_std", {})), "")
    width = networks.linears(nn.Sequential(*hidden, last))[0].in_features
    port, normalize = _normalized(normalizer, width)
    # The player clamps to the widest of the bounds, and does not rescale.
    low, high = _bounds(config, options, means.out_features, policy)
    bound = networks.clamp(low.min(), high.max())
    policy.module = nn.Sequential(normalize, *hidden, means, nn.Tanh(), bound)
    policy.inputs = [port]
    ones = [1.0] * means.out_features
    policy.noise = {
        "distribution": "squashed_gaussian",
        "low": [-x for x in ones],
        "high": ones,
    }
    if log_bounds := network.get("log_std_bounds"):
        networks.attach_noise(
            policy, spreads, networks.squashed_std(*map(float, log_bounds)), "std"
        )
    else:
        policy.notices.append(
            "The noise is left out: only the run's YAML has its bounds."
        )

    def critic() -> Policy:
        both = Weights(saved["critic"])
        module = Apply(
            lambda x, action, normalize, qs: torch.stack(
                [q(torch.cat([normalize(x), action], 1)) for q in qs], 1
            ),
            normalize=normalize,
            qs=nn.ModuleList(nn.Sequential(*mlp(both, name)) for name in ("Q1", "Q2")),
        )
        return Policy(_SOURCE, module, [port, Input("action", [len(ones)])], ["q"])

    networks.attach(policy, "critic", critic)
    return policy, config


def read(saved: dict[str, Any], path: Path, options: Options) -> Policy:
    options.allow(
        "an rl_games checkpoint", "config", "activation", "action_min", "action_max"
    )
    policy, config = (_read_ppo if "model" in saved else _read_sac)(
        saved, path, options
    )
    if policy.inputs[0].usual is None:
        config.check_needs_no_normalizer(saved)
    # Isaac Lab's wrapper and IsaacGymEnvs' task stand between the player and the robot.
    task = config.outer("task", "env")
    for settings, key in (
        (config.settings, "clip_observations"),
        (task, "clipObservations"),
    ):
        if (limit := number(settings, key)) and math.isfinite(limit):
            policy.module = nn.Sequential(networks.clamp(-limit, limit), policy.module)
            policy.notices.append(
                f"Observations are clipped to ±{limit:g}, as env.{key} says."
            )
    limit = number(task, "clipActions")
    has_bounds = options.action_min is not None
    if limit and math.isfinite(limit) and len(policy.outputs) == 1 and not has_bounds:
        policy.module = nn.Sequential(policy.module, networks.clamp(-limit, limit))
        policy.notices.append(
            f"Actions are clipped to ±{limit:g}, as env.clipActions says."
        )
    return policy
