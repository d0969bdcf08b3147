"""Reflexd and its peers, each serving one policy under the name "m"."""

import contextlib
import json
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import tritonclient.grpc as triton

from harness import (
    BIN,
    CORPUS,
    ROOT,
    Server,
    background,
    free_port,
    program,
    reflexctl,
    run,
    wait_for,
)
from reflexd import Client, v1

EXPORTS = BIN.parent / "bench"
RAPTOR = CORPUS / "rltools/raptor/model.h5"
TRITON = ROOT / ".tools/triton/pytriton/tritonserver/bin/tritonserver"
TITLES = {
    "quadrotor": "RAPTOR" if RAPTOR.exists() else "Quadrotor",
    "legged": "Legged",
    "recurrent_legged": "Recurrent legged",
    "large_legged": "Large legged",
}


class MissingPeerError(Exception):
    pass


class PeerDiedError(Exception):
    pass


def source_of(policy):
    if policy == "quadrotor" and RAPTOR.exists():
        return RAPTOR
    return ROOT / f"tests/bench/policies/{policy}.json"


def sizes_of(policy):
    """Of a row of input, and of output."""
    return (22, 4) if policy == "quadrotor" else (48, 12)


def prepare_policies():
    EXPORTS.mkdir(exist_ok=True)
    for policy in TITLES:
        described, onnx = EXPORTS / f"{policy}.json", EXPORTS / f"{policy}.onnx"
        reflexctl("convert", source_of(policy), "--format=json", "-o", described)
        run(sys.executable, ROOT / "tests/bench/export_onnx.py", described, onnx)


@dataclass
class Running:
    address: str
    pid: int
    policy: str
    has_sessions: bool = False  # Then each load closes its own.

    def cpu_seconds(self):
        return time.clock_gettime(~self.pid << 3 | 2)  # As clock_getcpuclockid does.

    def load(self, errors=(), **options):
        """The report of load.cc. Only the errors that are named may occur."""
        options = {"close_sessions": self.has_sessions} | options
        report = self._report([program("load")], options)
        assert set(report["errors"]) <= set(errors), report
        return report

    def robot(self, client, place=(), **options):
        """The report of one robot on the "C++" or "Python" client."""
        python = [sys.executable, "-m", "compare.robot"]
        command = [program("robot_bench")] if client == "C++" else python
        return self._report([*place, *command], options)

    def _report(self, command, options):
        asked = {"server": self.address, "inputs": sizes_of(self.policy)[0]} | options
        return json.loads(run(*command, json.dumps(asked)).stdout)

    def stream(self, requests):
        with grpc.insecure_channel(self.address) as channel:
            return list(v1.InferenceStub(channel).StreamSteps(iter(requests)))


def request_for(ids, rows, **fields):
    tensor = v1.Tensor(values=np.ravel(rows))
    return v1.EvaluateStepRequest(model="m", sessions=ids, inputs=[tensor], **fields)


@contextlib.contextmanager
def reflexd(policy, *flags):
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--model=m={source_of(policy)}", "--device=cpu", *flags]
        server = Server(Path(folder), ["--threads=0", *flags]).start()
        try:
            yield Running(server.address, server.process.pid, policy, True)
        finally:
            server.stop(signal.SIGINT)


@contextlib.contextmanager
def local_reflexd(policy):
    with (
        tempfile.TemporaryDirectory() as folder,
        reflexd(policy, "--listen=off", f"--unix-socket={folder}/socket") as server,
    ):
        yield server


@contextlib.contextmanager
def _printing_its_port(policy, *command):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with background(command, log, quiet=True) as process:
            port = wait_for("a port", lambda: log.read_text().partition("\n")[0])
            yield Running(f"127.0.0.1:{int(port)}", process.pid, policy)


@contextlib.contextmanager
def echo(policy, kind, reply):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(reply)
        with _printing_its_port(policy, program("echo_server"), file.name, *kind) as it:
            yield it


def _check_actions(policy, actions_for):
    """A peer that computed something else would prove nothing."""
    episode = np.random.default_rng(0).normal(size=(5, 1, sizes_of(policy)[0]))
    with reflexd(policy) as ours, Client(ours.address) as client:
        expected = client.evaluate("m", episode).ravel()
    actions = np.ravel(actions_for(episode.astype(np.float32)))
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@contextlib.contextmanager
def onnx_server(policy):
    command = program("onnx_server"), EXPORTS / f"{policy}.onnx"
    with _printing_its_port(policy, *command) as server:

        def actions_for(episode):
            replies = server.stream(
                [request_for(["check"], x, steps=[n]) for n, x in enumerate(episode)]
            )
            return [reply.outputs[0].values for reply in replies]

        _check_actions(policy, actions_for)
        yield server


_TRITON_CONFIG = """
backend: "policy"
max_batch_size: 64
input {{ name: "input" data_type: TYPE_FP32 dims: {sizes[0]} }}
output {{ name: "output" data_type: TYPE_FP32 dims: {sizes[1]} }}
instance_group {{ kind: KIND_CPU count: {instances} }}
{scheduler}
"""
_SEQUENCES = """sequence_batching {{
  max_sequence_idle_microseconds: 5000000
  oldest {{ max_candidate_sequences: {slots} max_queue_delay_microseconds: {delay} }}
}}"""
_BATCHES = "dynamic_batching {{ max_queue_delay_microseconds: {delay} }}"


@contextlib.contextmanager
def triton_server(policy, instances, delay):
    """With that many copies of the model, which wait `delay` µs for a batch."""
    if not TRITON.exists():
        raise MissingPeerError("Triton is not installed")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "models/m")
        (model / "1").mkdir(parents=True)
        shutil.copy(EXPORTS / f"{policy}.onnx", model / "1/model.onnx")
        backend = BIN.parent / "lib/libtriton_backend.so"
        shutil.copy(backend, model / "libtriton_policy.so")
        scheduler = _BATCHES if policy == "legged" else _SEQUENCES
        (model / "config.pbtxt").write_text(
            _TRITON_CONFIG.format(
                sizes=sizes_of(policy),
                instances=instances,
                scheduler=scheduler.format(slots=1024 // instances, delay=delay),
            )
        )
        port, log = free_port(), Path(folder, "log")
        command = [TRITON, f"--model-repository={model.parent}", "--allow-http=false"]
        command += ["--allow-metrics=false", "--disable-auto-complete-config"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}"]
        # ONNX Runtime needs a newer C++ library than the system's.
        env = {"LD_PRELOAD": str(ROOT / ".tools/onnxruntime/lib/libstdc++.so.6")}
        with background(command, log, env, quiet=True) as process:
            wait_for(
                "Triton", lambda: process.poll() or "Started GRPC" in log.read_text()
            )
            if process.poll():
                raise MissingPeerError(f"Triton ended: {log.read_text()[-1000:]}")
            server = Running(f"127.0.0.1:{port}", process.pid, policy)
            _check_actions(policy, lambda episode: _triton_actions(server, episode))
            try:
                yield server
            finally:
                if process.poll() is not None:
                    last_words = log.read_text(errors="replace")[-1000:]
                    raise PeerDiedError(f"Triton died ({process.poll()}): {last_words}")


def _triton_actions(server, episode):
    actions = []
    with triton.InferenceServerClient(server.address) as client:
        for step, row in enumerate(episode):
            tensor = triton.InferInput("input", row.shape, "FP32")
            result = client.infer(
                "m",
                [tensor.set_data_from_numpy(row)],
                sequence_id=2**40,
                sequence_start=step == 0,
                sequence_end=step == len(episode) - 1,
            )
            actions.append(result.as_numpy("output"))
    return actions
