"""Times PyTorch on the cases that `gpu_bench training` ran.

A step goes from a batch on the host to its loss on the host, in fp32 with TF32 off.
PyTorch runs eagerly, with cuDNN's GRU and the fused Adam. It is spared the
gradient's norm and the check for divergence.

Exits with 3 if PyTorch is missing or has no such device.
"""

import argparse
import json
import sys
from pathlib import Path

import peers


def training_step(policy: Path, window: int, batch: int, device: str) -> peers.Step:
    torch = peers.need("torch")
    if device == "cuda" and not torch.cuda.is_available():
        raise peers.Missing("this PyTorch has no CUDA device")
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    inputs, outputs, layers = peers.need("torch_training").layers_of(policy)
    layers.to(device)
    optimizer = torch.optim.Adam(layers.parameters(), fused=True)
    rows = (window, batch) if window > 1 else (batch,)
    x, target = torch.rand(*rows, inputs) * 2 - 1, torch.rand(*rows, outputs) * 2 - 1

    def step() -> None:
        y = x.to(device)
        for layer in layers:
            y = layer(y)[0] if isinstance(layer, torch.nn.GRU) else layer(y)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(y, target.to(device))
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what gpu_bench wrote")
    parser.add_argument("policies", type=Path, help="a folder of POLICY.json")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parent.parent))

    print(f"\nBeside eager PyTorch on the device '{arguments.device}'.\n")
    print("| policy | window | batch | Reflexd | PyTorch | PyTorch / Reflexd |")
    print("| --- " * 6 + "|")
    for line in arguments.results.read_text().splitlines():
        case = json.loads(line)
        policy = arguments.policies / f"{case['policy']}.json"
        try:
            step = training_step(
                policy, case["window"], case["batch"], arguments.device
            )
        except peers.Missing as reason:
            print(f"\nSKIPPED PyTorch: {reason}")
            return peers.SKIPPED
        ours, theirs = case["microseconds"], peers.median_microseconds(step)
        cells = [case["policy"], case["window"], case["batch"]]
        cells += [f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
