"""Records PyTorch's actions as the example of cartpole.json, a policy for CLI tests.

python tests/data/record_cartpole.py
"""

import json
from pathlib import Path

import torch
from torch import nn


def main() -> None:
    path = Path(__file__).with_name("cartpole.json")
    model = json.loads(path.read_text())
    scale, memory, head, limit = (
        [torch.tensor(values).float() for values in layer["parameters"].values()]
        for layer in model["layers"]
    )
    gru = nn.GRU(2, 16)
    gru.load_state_dict(dict(zip(gru.state_dict(), memory, strict=True)))
    observations = torch.tensor(model["example"]["inputs"]["observation"])
    features = gru((observations - scale[0]) * scale[1])[0]
    forces = nn.functional.linear(features, *head).clamp(*limit)
    model["example"]["outputs"]["force"] = forces.tolist()
    path.write_text(json.dumps(model, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
