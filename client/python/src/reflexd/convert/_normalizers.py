"""Finds running statistics among a module's attributes, by the trainers' names."""

import dataclasses
from typing import Any

import torch

from reflexd.convert._memory import held_by


@dataclasses.dataclass
class Statistics:
    mean: torch.Tensor
    stddev: torch.Tensor
    count: float  # 0 if it is not known.


def find_statistics(module: torch.nn.Module) -> list[Statistics]:
    owners: dict[str, dict[str, Any]] = {}
    for path, leaf in held_by(module).items():
        owner, _, name = path.rpartition(".")
        owners.setdefault(owner, {})[name.removeprefix("running").strip("_")] = leaf
    found = []
    for fields in owners.values():
        mean, spread = fields.get("mean"), fields.get("std", fields.get("var"))
        if not isinstance(mean, torch.Tensor) or not isinstance(spread, torch.Tensor):
            continue
        if mean.numel() != spread.numel() or "num_batches_tracked" in fields:
            continue
        count = fields.get("count")
        if isinstance(count, torch.Tensor) and count.numel() == 1:
            count = count.item()
        found.append(
            Statistics(
                mean.detach().float(),
                spread.detach().float() ** (1 if "std" in fields else 0.5),
                float(count) if isinstance(count, int | float) and count >= 1 else 0,
            )
        )
    return found
