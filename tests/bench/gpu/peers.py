"""Times PyTorch and ONNX Runtime on the cases that gpu_bench ran.

A step goes from a host buffer to a host buffer in fp32, with TF32 off. State
stays on the device in one block, so the peers are spared the slots and the check
for non-finite values. Each must first reproduce Reflexd's second step.

Exits with 3 if a peer is missing, and with 1 if one is wrong or fails.
"""

# The peers may be absent, so nothing of theirs has a type here.
# ruff: noqa: ANN401

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WARM_UP_SECONDS = 0.2
MEASURED_SECONDS = 0.5
TOLERANCE = 1e-4
TARGET_RATIO = 2
SKIPPED = 3

# Takes one step from `Case.observations`, and leaves the result in `Case.actions`.
Step = Callable[[], None]


class Missing(Exception):
    """This machine lacks something that a peer needs."""


@dataclass
class Case:
    weights: Path  # As `reflexctl convert --format json` writes them.
    device: str
    observations: Any
    actions: Any


def need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Missing(f"{module} cannot be imported: {error}") from error


def torch_forward(torch: Any, case: Case) -> tuple[Callable[[Any], Any], list[Any]]:
    """Returns the policy, and the state that it updates in place."""
    functional = torch.nn.functional
    steps: list[Callable[[Any], Any]] = []
    states: list[Any] = []

    def dense(weights: dict[str, Any]) -> Callable[[Any], Any]:
        matrix, bias = weights["weights"], weights["bias"]
        return lambda x: functional.linear(x, matrix, bias)

    def gru(weights: dict[str, Any], hidden: int) -> Callable[[Any], Any]:
        names = ["weights_input", "weights_hidden", "bias_input", "bias_hidden"]
        tensors = [weights[name] for name in names]
        state = torch.zeros(len(case.observations), hidden, device=case.device)
        states.append(state)
        return lambda x: state.copy_(torch.gru_cell(x, state, *tensors))

    for layer in json.loads(case.weights.read_text())["layers"]:
        weights = {
            name: torch.tensor(values, dtype=torch.float32, device=case.device)
            for name, values in layer.get("parameters", {}).items()
        }
        if layer["type"] == "combination":
            steps.append(dense(weights))
        elif layer["type"] == "gru":
            steps.append(gru(weights, layer["hidden"]))
        function = layer.get("function", layer.get("activation"))
        if function is not None:
            steps.append(getattr(functional, f"{function}_"))

    def forward(x: Any) -> Any:
        for step in steps:
            x = step(x)
        return x

    return forward, states


def pytorch(case: Case, graphed: bool) -> Step:
    torch = need("torch")
    on_gpu = case.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise Missing("this PyTorch has no CUDA device")
    if graphed and not on_gpu:
        raise Missing("CUDA graphs need a GPU")
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    forward, states = torch_forward(torch, case)
    staged_in = torch.zeros(case.observations.shape, pin_memory=on_gpu)
    staged_out = torch.zeros(case.actions.shape, pin_memory=on_gpu)
    view_in, view_out = staged_in.numpy(), staged_out.numpy()
    x = torch.zeros(case.observations.shape, device=case.device)

    def enqueue() -> None:
        x.copy_(staged_in, non_blocking=True)
        staged_out.copy_(forward(x), non_blocking=True)

    launch: Step = enqueue
    if graphed:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                enqueue()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            enqueue()
        for state in states:
            state.zero_()
        launch = graph.replay
    wait = torch.cuda.current_stream().synchronize if on_gpu else lambda: None

    def step() -> None:
        view_in[:] = case.observations
        launch()
        wait()
        case.actions[:] = view_out

    # A graph holds addresses only, so its tensors must live as long as the step.
    step.__dict__["tensors"] = enqueue
    return step


def onnx_runtime(case: Case) -> Step:
    numpy, runtime = need("numpy"), need("onnxruntime")
    need("onnx")
    on_gpu = case.device == "cuda"
    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    if provider not in runtime.get_available_providers():
        raise Missing(f"this ONNX Runtime has no {provider}")
    model = case.weights.with_suffix(".onnx")
    exporter = Path(__file__).resolve().parent.parent / "export_onnx.py"
    subprocess.run([sys.executable, exporter, case.weights, model], check=True)
    session = runtime.InferenceSession(
        str(model), providers=[(provider, {"use_tf32": 0} if on_gpu else {})]
    )
    if session.get_providers()[0] != provider:
        raise Missing(f"{provider} did not load")

    def resident(array: Any) -> Any:
        return runtime.OrtValue.ortvalue_from_numpy(array, case.device, 0)

    x = resident(case.observations.copy())
    y = runtime.OrtValue.ortvalue_from_numpy(case.actions)
    bindings = [session.io_binding(), session.io_binding()]
    for binding in bindings:
        binding.bind_ortvalue_input("input", x)
        binding.bind_ortvalue_output("output", y)
    states = []
    for port in session.get_inputs()[1:]:
        shape = (1, len(case.observations), port.shape[2])
        states = [resident(numpy.zeros(shape, numpy.float32)) for _ in bindings]
        for turn, binding in enumerate(bindings):
            binding.bind_ortvalue_input("h_in", states[turn])
            binding.bind_ortvalue_output("h_out", states[1 - turn])

    def step() -> None:
        x.update_inplace(case.observations)
        session.run_with_iobinding(bindings[0])
        bindings.reverse()

    # On the CPU these are views of arrays, which nothing else keeps.
    step.__dict__["tensors"] = (y, states)
    return step


PEERS: dict[str, Callable[[Case], Step]] = {
    "PyTorch eager": lambda case: pytorch(case, graphed=False),
    "PyTorch, CUDA graph": lambda case: pytorch(case, graphed=True),
    "ONNX Runtime": onnx_runtime,
}


def microseconds(step: Step, seconds: float) -> list[float]:
    """The time of each call, for about `seconds`."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def median_microseconds(step: Step) -> float:
    microseconds(step, WARM_UP_SECONDS)
    return statistics.median(microseconds(step, MEASURED_SECONDS))


def measure(name: str, ours: dict[str, Any], weights: Path, device: str) -> float:
    numpy = need("numpy")
    shape = (ours["rows"], len(ours["first_row"]))
    observations = numpy.random.default_rng(1).uniform(-1, 1, shape).astype("float32")
    observations[0] = ours["first_row"]
    actions = numpy.full((ours["rows"], len(ours["second_output"])), "nan", "float32")
    step = PEERS[name](Case(weights, device, observations, actions))
    step()
    step()
    error = numpy.abs(actions[0] - ours["second_output"]).max()
    if not error <= TOLERANCE:
        sys.exit(f"{name} is {error} off on {ours['policy']}; it was not timed")
    return median_microseconds(step)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what gpu_bench wrote")
    parser.add_argument("weights", type=Path, help="a folder of POLICY.json")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()

    missing: dict[str, str] = {}
    print("| policy | rows | Reflexd |", " | ".join(PEERS), "| best peer / Reflexd |")
    print("| --- " * (len(PEERS) + 4) + "|")
    for line in arguments.results.read_text().splitlines():
        ours = json.loads(line)
        weights = arguments.weights / f"{ours['policy']}.json"
        times: dict[str, float] = {}
        for name in PEERS:
            try:
                if name not in missing:
                    times[name] = measure(name, ours, weights, arguments.device)
            except Missing as reason:
                missing[name] = str(reason)
        cells = [ours["policy"], str(ours["rows"]), f"{ours['microseconds']:.1f}"]
        cells += [f"{times[n]:.1f}" if n in times else "skipped" for n in PEERS]
        if times:
            ratio = min(times.values()) / ours["microseconds"]
            short = "" if ratio >= TARGET_RATIO else f" (under {TARGET_RATIO})"
            cells.append(f"{ratio:.2f}{short}")
        else:
            cells.append("no peer")
        print("|", " | ".join(cells), "|", flush=True)
    print(f"\nMedians in µs, with the peers on the device '{arguments.device}'.")
    for name, why in missing.items():
        print(f"\nSKIPPED {name}: {why}")
    return SKIPPED if missing else 0


if __name__ == "__main__":
    sys.exit(main())
