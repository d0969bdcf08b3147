"""What a server costs when it starts, and with a million sessions."""

import json
import subprocess
import time

import grpc
import numpy as np

from compare import servers
from compare.manual import in_turns, middle, number, ratio, table, target, times
from harness import program, resident_mebibytes

ROWS = 250


def start_up():
    model = f"--model=m={servers.source_of('quadrotor')}"
    command = [program("reflexd"), model, "--listen=127.0.0.1:0"]
    command += ["--metrics-listen=127.0.0.1:0", "--data-dir=none"]
    began = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            events = map(json.loads, process.stderr)
            ready = next(event for event in events if event["event"] == "ready")
            server = servers.Running(ready["listen"], process.pid, "quadrotor")
            first = servers.request_for(["first"], np.zeros(22), steps=[0])
            (reply,) = server.stream([first])
            took = time.perf_counter() - began
            assert reply.outputs
            return {"ms": took * 1e3, "MiB": resident_mebibytes(process.pid)}
        finally:
            process.kill()


class Crowd:
    """Sessions that step in another order than they were opened in."""

    def __init__(self, server, count):
        self.server, self.count = server, count
        idle = resident_mebibytes(server.pid)
        self.send(self.messages_for(np.arange(count), resets=[True] * ROWS))
        self.messages = self.messages_for(np.random.default_rng(0).permutation(count))
        self.send(self.messages)
        self.memory = resident_mebibytes(server.pid) - idle

    @staticmethod
    def messages_for(robots, **fields):
        # On the wire, two messages joined are one with the fields of both.
        inputs = servers.request_for([], np.full((ROWS, 22), 0.5), **fields)
        inputs = inputs.SerializeToString()
        return [
            inputs
            + servers.v1.EvaluateStepRequest(
                sessions=[f"robot-{i:07}" for i in ids]
            ).SerializeToString()
            for ids in robots.reshape(-1, ROWS).tolist()
        ]

    def send(self, messages):
        with grpc.insecure_channel(self.server.address) as channel:
            call = channel.stream_stream("/reflex.v1.Inference/StreamSteps")
            assert all(len(reply) > ROWS * 16 for reply in call(iter(messages)))

    def million_steps(self):
        before = self.server.cpu_seconds()
        self.send(self.messages * (1_000_000 // self.count))
        return {"cost": self.server.cpu_seconds() - before}


def measure():
    starts = [start_up() for _ in range(11)]
    took, idle = middle(starts, "ms"), middle(starts, "MiB")
    with servers.reflexd("quadrotor") as a, servers.reflexd("quadrotor") as b:
        few, many = Crowd(a, 100_000), Crowd(b, 1_000_000)
        taken = in_turns(5, few=few.million_steps, many=many.million_steps)
    growth = ratio(taken["many"], taken["few"], "cost")
    rows = [
        [
            "From start to the first action",
            f"{took:.0f} ms",
            target("200 ms", took <= 200),
        ],
        ["Memory after that action", f"{idle:.0f} MiB", target("50 MiB", idle <= 50)],
        ["A million sessions add", f"{many.memory:.0f} MiB", ""],
        [
            "CPU a step, among 100,000 sessions",
            f"{number(middle(taken['few'], 'cost'))} µs",
            "",
        ],
        ["Among a million", times(growth), target("1.5×", growth <= 1.5)],
    ]
    return {"scale": table(["What", "Measured", "Target"], rows)}
