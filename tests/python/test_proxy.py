"""deploy/haproxy/haproxy.cfg under real HAProxy, with a fixed list of replicas."""

import re
import signal

import grpc
import numpy as np
import pytest

from chart_support import background, http_status
from harness import CARTPOLE, ROOT, free_port, run, tool, wait_for
from reflexd import v1
from triton_support import client_of, tensors

FOLDER = ROOT / "deploy/haproxy"
ROBOTS = [f"robot-{i}" for i in range(90)]


class Proxy:
    def __init__(self, replicas):
        self.replicas = replicas
        self.address, self.status = (f"127.0.0.1:{free_port()}" for _ in range(2))

    def replicas_up(self):
        metrics = http_status(f"http://{self.status}/metrics")[1]
        return sum(
            map(int, re.findall(r"haproxy_backend_active_servers\S* (\d+)", metrics))
        )

    def step(self, number, robots=ROBOTS):
        """Returns the robots whose replica did not know their session."""
        lost = set()
        with grpc.insecure_channel(self.address) as channel:
            for robot in robots:
                request = v1.EvaluateStepRequest(
                    model="pole",
                    sessions=[robot],
                    steps=[number],
                    inputs=[{"values": [0, 1]}],
                )
                try:
                    v1.InferenceStub(channel).EvaluateStep(
                        request, metadata=[("reflex-session", robot)]
                    )
                except grpc.RpcError as error:
                    assert error.code() == grpc.StatusCode.NOT_FOUND
                    lost.add(robot)
        return lost


def sessions(server):
    return server.metric('reflexd_sessions_open{model="pole"}')


@pytest.fixture
def proxy(serve, tmp_path):
    flags = [f"--model=pole={CARTPOLE}", "--health-listen=127.0.0.1:0", "--drain=10m"]
    proxy = Proxy([serve(*flags) for _ in range(3)])
    lines = ["backend replicas from reflexd"]
    for i, server in enumerate(proxy.replicas):
        health = server.ready["health_listen"].split(":")[1]
        lines.append(f"  server replica{i} {server.address} port {health}")
    (tmp_path / "replicas.cfg").write_text("\n".join(lines) + "\n")
    command = [
        tool("haproxy"),
        "-db",
        "-f",
        FOLDER / "haproxy.cfg",
        "-f",
        tmp_path / "replicas.cfg",
    ]
    env = {
        "PROXY_LISTEN": proxy.address,
        "PROXY_STATUS_LISTEN": proxy.status,
        "PROXY_MAX_CONNECTIONS": "100",
    }
    with background(command, tmp_path / "log", env):
        wait_for("three replicas", lambda: proxy.replicas_up() == 3)
        yield proxy


def test_the_example_is_valid():
    run(
        tool("haproxy"),
        "-c",
        "-dW",
        "-f",
        FOLDER / "haproxy.cfg",
        "-f",
        FOLDER / "replicas.cfg",
    )


def test_a_drain_moves_that_replicas_sessions_and_no_others(proxy):
    assert not proxy.step(0)
    assert not proxy.step(1)
    assert min(map(sessions, proxy.replicas)) >= len(ROBOTS) / 6

    draining = proxy.replicas[0]
    draining.process.send_signal(signal.SIGTERM)
    wait_for("the proxy to see the drain", lambda: proxy.replicas_up() == 2)
    assert len(proxy.step(2)) == sessions(draining)
    assert draining.process.poll() is None


def test_ready_needs_a_replica(proxy):
    assert http_status(f"http://{proxy.status}/ready")[0] == 200
    for server in proxy.replicas:
        server.kill()
    wait_for(
        "readiness to end",
        lambda: http_status(f"http://{proxy.status}/ready")[0] == 503,
    )


def test_calls_without_the_header_stay_with_their_connection(proxy):
    inputs = tensors({"": np.zeros((1, 2), np.float32)})
    with client_of(proxy) as client:
        for step in range(10):
            client.infer("pole", inputs, sequence_id=1, sequence_start=step == 0)
    assert sorted(map(sessions, proxy.replicas)) == [0, 0, 1]
