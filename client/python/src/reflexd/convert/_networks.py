"""The parts from which a trainer's network is rebuilt around its saved weights."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._options import Bound, Options
from reflexd.convert._policy import Input, Policy

# By the trainers' names, and by those of PyTorch's classes in lower case.
_ACTIVATIONS: dict[str, type[nn.Module]] = {
    **{
        kind.__name__.lower(): kind
        for kind in (
            *(nn.CELU, nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh),
            *(nn.Identity, nn.LeakyReLU, nn.LogSigmoid, nn.Mish, nn.ReLU, nn.ReLU6),
            *(nn.SELU, nn.Sigmoid, nn.SiLU, nn.Softplus, nn.Softsign, nn.Tanh),
            nn.Tanhshrink,
        )
    },
    "crelu": nn.CELU,  # What rsl_rl means by it.
    "lrelu": nn.LeakyReLU,
    "none": nn.Identity,
    "swish": nn.SiLU,
}


def find_activation(name: object) -> type[nn.Module] | None:
    return _ACTIVATIONS.get(str(name).strip().lower().replace("_", ""))


def activation_named(name: object) -> type[nn.Module]:
    if kind := find_activation(name):
        return kind
    raise ConversionError(
        f"the activation {str(name)[:80]!r} is not known; give --activation as one of "
        f"{', '.join(sorted(_ACTIVATIONS))}"
    )


class Apply(nn.Module):
    """A function of its inputs, which also gets each of `parts` by name."""

    def __init__(self, function: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self._function = function
        self._names = tuple(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs: Tensor) -> Any:
        parts = {name: getattr(self, name) for name in self._names}
        return self._function(*inputs, **parts)


def clamp(low: Tensor | float, high: Tensor | float) -> nn.Module:
    ends = [torch.as_tensor(end, dtype=torch.float32) for end in (low, high)]
    if all(len(end.unique()) == 1 for end in ends):
        return Apply(lambda x: x.clamp(*(end.min().item() for end in ends)))
    return Apply(lambda x, low, high: x.clamp(low, high), low=ends[0], high=ends[1])


def rescale(low: Tensor, high: Tensor) -> nn.Module:
    """From [-1, 1] to the bounds."""
    if (low == -1).all() and (high == 1).all():
        return nn.Identity()
    return Apply(
        lambda x, scale, middle: x * scale + middle,
        scale=(high - low) / 2,
        middle=(high + low) / 2,
    )


class Normalizer(nn.Module):
    """Written as the trainers write it, so that the server finds the epsilon."""

    def __init__(
        self,
        mean: Tensor,
        spread: Tensor,
        count: float,
        epsilon: float,
        of_variance: bool,
    ) -> None:
        super().__init__()
        if not (
            mean.isfinite().all() and spread.isfinite().all() and spread.min() >= 0
        ):
            raise ConversionError(
                "its normalizer's statistics are NaN or infinite; convert an earlier "
                "checkpoint"
            )
        self.mean, self.count, self._epsilon = mean.float(), count, epsilon
        self.var = spread.float() if of_variance else None
        if not of_variance:
            self.std = spread.float()

    def forward(self, x: Tensor) -> Tensor:
        if self.var is None:
            return (x - self.mean) / (self.std + self._epsilon)
        return (x - self.mean) / torch.sqrt(self.var + self._epsilon)

    def check_fits(self, shape: Sequence[int], whose: str = "its normalizer") -> None:
        if self.mean.shape != tuple(shape):
            raise ConversionError(
                f"{whose} is for observations of shape {list(self.mean.shape)}, but "
                f"the policy takes {list(shape)}; use the same run's normalizer"
            )

    def usual(self) -> tuple[Tensor, Tensor]:
        return self.mean, self.std if self.var is None else self.var.sqrt()


class _Cell(nn.Module):
    """One step of one layer of a GRU or an LSTM, whose state starts at zero."""

    def __init__(self, cell: nn.GRU | nn.LSTM) -> None:
        super().__init__()
        self.cell = cell
        self.hidden_state = torch.zeros(1, 1, cell.hidden_size)
        if isinstance(cell, nn.LSTM):
            self.cell_state = torch.zeros_like(self.hidden_state)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.cell, nn.LSTM):
            state = self.hidden_state, self.cell_state
            y, (self.hidden_state, self.cell_state) = self.cell(x[None], state)
        else:
            y, self.hidden_state = self.cell(x[None], self.hidden_state)
        result: Tensor = y.squeeze(0)
        return result


class Recurrent(nn.Module):
    """Each layer has a state of its own, which spares a step slicing and joining."""

    def __init__(self, cells: Sequence[nn.GRU | nn.LSTM]) -> None:
        super().__init__()
        self.inputs, self.outputs = cells[0].input_size, cells[-1].hidden_size
        self.layers = nn.Sequential(*map(_Cell, cells))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None)
    layer.load_state_dict(
        {"weight": weight, **({} if bias is None else {"bias": bias})}
    )
    return layer


def halves(layer: nn.Linear) -> tuple[nn.Linear, nn.Linear]:
    """Splits a head of means and spreads, so that a step computes only the means."""
    if layer.out_features % 2:
        raise ConversionError(
            f"its last layer has {layer.out_features} outputs, which cannot be a mean "
            "and a spread for each action; if it has no noise, give --distribution none"
        )
    first, second = map(linear, layer.weight.chunk(2), layer.bias.chunk(2))
    return first, second


def linears(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


class Weights:
    """A state dictionary that knows which of its entries have been used."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        # torch.compile and DistributedDataParallel put these into the names.
        self._tensors = {
            name.replace("_orig_mod.", "").removeprefix("module."): tensor
            for name, tensor in saved.items()
        }
        self._unused = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_under(self, prefix: str) -> bool:
        return any(name.startswith(f"{prefix}.") for name in self._tensors)

    def numbers_under(self, prefix: str) -> list[int]:
        """Of the layers of a sequence that have weights."""
        pattern = re.compile(re.escape(prefix) + r"(\d+)\.")
        return sorted({int(m[1]) for x in self._tensors if (m := pattern.match(x))})

    def take(self, name: str) -> Tensor:
        self._unused.discard(name)
        tensor: Tensor = self._tensors[name].detach()
        if not tensor.isfinite().all():
            raise ConversionError(
                f"its {name!r} holds NaN or infinity, so training diverged; convert an "
                "earlier checkpoint"
            )
        return tensor.float()

    def count(self, name: str) -> float:
        self._unused.discard(name)
        return float(self._tensors.get(name, 0))

    def fill(self, prefix: str, layer: nn.Module) -> nn.Module:
        names = layer.state_dict()
        layer.load_state_dict({name: self.take(f"{prefix}.{name}") for name in names})
        return layer.eval()

    def linear(self, prefix: str) -> nn.Linear:
        bias = self.take(f"{prefix}.bias") if f"{prefix}.bias" in self else None
        return linear(self.take(f"{prefix}.weight"), bias)

    def norm(self, prefix: str) -> nn.Module:
        """A batch norm or a layer norm, or nothing if there are no weights for one."""
        if f"{prefix}.weight" not in self:
            return nn.Identity()
        is_batch = f"{prefix}.running_mean" in self
        kind = nn.BatchNorm1d if is_batch else nn.LayerNorm
        return self.fill(prefix, kind(len(self.take(f"{prefix}.weight"))))

    def mlp(self, prefix: str, activation: Callable[[], nn.Module]) -> nn.Sequential:
        """Layers 0, 2, 4 and so on, each followed by the activation."""
        numbers = self.numbers_under(f"{prefix}.")
        is_plain = numbers == list(range(0, 2 * len(numbers), 2))
        if not is_plain or any(
            self.take(f"{prefix}.{n}.weight").dim() != 2 for n in numbers
        ):
            raise modified(f"its {prefix!r} is not just linear layers and activations")
        pairs = [(self.linear(f"{prefix}.{n}"), activation()) for n in numbers]
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    def recurrent(self, prefix: str) -> Recurrent | None:
        if f"{prefix}.weight_hh_l0" not in self:
            return None
        gates, size = self.take(f"{prefix}.weight_hh_l0").shape
        if gates not in (3 * size, 4 * size):
            raise modified(f"its {prefix!r} is neither a GRU nor an LSTM")
        cells: list[nn.GRU | nn.LSTM] = []
        while f"{prefix}.weight_hh_l{len(cells)}" in self:
            layer = len(cells)
            cell = (nn.GRU if gates == 3 * size else nn.LSTM)(
                self.take(f"{prefix}.weight_ih_l{layer}").shape[1],
                size,
                bias=f"{prefix}.bias_ih_l0" in self,
            )
            cell.load_state_dict(
                {
                    name: self.take(f"{prefix}.{name.removesuffix('0')}{layer}")
                    for name in cell.state_dict()
                }
            )
            cells.append(cell)
        return Recurrent(cells)

    def check_all_used(self, *but: str) -> None:
        """A weight that is left over belongs to a part that was not rebuilt."""
        left = sorted(name for name in self._unused if not name.startswith(but))
        if left:
            raise modified(f"it has weights that are not known, such as {left[0]!r}")


def modified(cause: str) -> ConversionError:
    return ConversionError(
        f"{cause}, so its network cannot be rebuilt; load it with the code that "
        "trained it, and pass the module to reflexd.convert or export it as TorchScript"
    )


def _bound(given: Bound, actions: int, flag: str) -> Tensor:
    values = torch.tensor(given, dtype=torch.float32).flatten()
    if len(values) not in (1, actions) or not values.isfinite().all():
        raise ConversionError(
            f"{flag} has {len(values)} values for {actions} actions; give one finite "
            "number, or one for each action"
        )
    return values.expand(actions).clone()


def action_bounds(
    options: Options, actions: int, default: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    if (options.action_min is None) != (options.action_max is None):
        raise ConversionError("give --action-min and --action-max together")
    low, high = default
    ends = (
        _bound(
            low if options.action_min is None else options.action_min,
            actions,
            "--action-min",
        ),
        _bound(
            high if options.action_max is None else options.action_max,
            actions,
            "--action-max",
        ),
    )
    if (ends[0] > ends[1]).any():
        raise ConversionError("--action-min is above --action-max; swap them")
    return ends


def bounds_text(low: Tensor, high: Tensor) -> str:
    def text(end: Tensor) -> str:
        shown = end.flatten().tolist() if len(end.unique()) > 1 else [end.min().item()]
        return "/".join(f"{value:g}" for value in shown)

    return f"{text(low)} to {text(high)}"


def likeliest(logits: Tensor, choices: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """The index of the largest logit, or of each group's, and the logits."""
    if choices is None:
        return logits.argmax(1), logits
    indices = [part.argmax(1) for part in logits.split(list(choices), 1)]
    return torch.stack(indices, 1), logits


def attach(policy: Policy, name: str, rebuild: Callable[[], Policy | None]) -> None:
    """Keeps a network that only learning needs, unless it cannot be rebuilt."""
    try:
        if attached := rebuild():
            policy.attachments[name] = attached
    except Exception as error:
        cause = brief(error).partition(", so its network")[0]
        policy.notices.append(f"The {name} is left out: {cause}.")


def attach_noise(
    policy: Policy, head: nn.Linear, spread: nn.Module, *outputs: str
) -> None:
    """For noise that is computed from the input of the actor's last layer."""
    features = Input("features", [head.in_features])
    network = nn.Sequential(head, spread)
    policy.attachments["noise"] = Policy(policy.source, network, [features], outputs)


def squashed_std(log_min: float, log_max: float) -> nn.Module:
    """A stddev whose logarithm a tanh keeps within bounds."""
    if not math.isfinite(log_max - log_min):
        raise ConversionError("the bounds of its noise are not finite; correct them")
    return Apply(lambda x: (log_min + (log_max - log_min) / 2 * (x.tanh() + 1)).exp())
