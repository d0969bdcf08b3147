"""deploy/haproxy/haproxy.cfg under real HAProxy, with a fixed list of replicas."""

import signal

import grpc
import numpy as np
import pytest

from harness import CARTPOLE, http_status, run, tool, wait_for
from proxy import FOLDER, running_proxy
from reflexd import v1
from triton_support import client_of, tensors

ROBOTS = [f"robot-{i}" for i in range(90)]


def step(proxy, number, robots=ROBOTS):
    """Returns the robots whose replica did not know their session."""
    lost = set()
    with grpc.insecure_channel(proxy.address) as channel:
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
    with running_proxy([serve(*flags) for _ in range(3)], tmp_path) as proxy:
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
    assert not step(proxy, 0)
    assert not step(proxy, 1)
    assert min(map(sessions, proxy.replicas)) >= len(ROBOTS) / 6

    draining = proxy.replicas[0]
    draining.process.send_signal(signal.SIGTERM)
    wait_for("the proxy to see the drain", lambda: proxy.replicas_up() == 2)
    assert len(step(proxy, 2)) == sessions(draining)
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
