"""Prints the rows a second at which PyTorch trains a policy of policies/.

torch_training.py POLICY.json STEPS BATCH THREADS SECONDS

It gets its faster form: a batch that is already gathered, and the fused Adam.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

ACTIVATIONS = {"relu": nn.ReLU, "elu": nn.ELU}


def layers_of(path: Path) -> tuple[int, int, nn.ModuleList]:
    lines = path.read_text().splitlines()
    policy = json.loads("".join(x for x in lines if not x.lstrip().startswith("//")))
    inputs = width = policy["inputs"][0]["shape"][0]
    layers = nn.ModuleList()
    for layer in policy["layers"]:
        recurrent = layer["type"] == "gru"
        out = layer["hidden" if recurrent else "out"]
        layers.append((nn.GRU if recurrent else nn.Linear)(width, out))
        if "activation" in layer:
            layers.append(ACTIVATIONS[layer["activation"]]())
        width = out
    return inputs, width, layers


def main() -> None:
    steps, batch, threads = map(int, sys.argv[2:5])
    torch.set_num_threads(threads)
    inputs, outputs, layers = layers_of(Path(sys.argv[1]))
    optimizer = torch.optim.Adam(layers.parameters(), fused=True)
    rows = (steps, batch) if steps > 1 else (batch,)
    x, target = torch.rand(*rows, inputs) * 2 - 1, torch.rand(*rows, outputs) * 2 - 1

    def step() -> None:
        y = x
        for layer in layers:
            y = layer(y)[0] if isinstance(layer, nn.GRU) else layer(y)
        optimizer.zero_grad()
        nn.functional.mse_loss(y, target).backward()
        optimizer.step()

    for _ in range(10):
        step()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < float(sys.argv[5]):
        step()
        count += 1
    print(count * steps * batch / elapsed)


if __name__ == "__main__":
    main()
