"""No client takes all the threads or sessions."""

import json
import signal

import grpc
import numpy as np
import pytest

import reflexd
from harness import CARTPOLE, cpu_seconds, wait_for
from reflexd import v1

SECRETS = {name: f"{name}-0123456789abcdef" for name in ("arm", "leg", "ops")}


def wide_policy(width, depth):
    layers = [{"type": "dense", "out": width}] * depth + [{"type": "dense", "out": 1}]
    inputs = [{"name": "x", "shape": [1]}]
    return json.dumps({"seed": 1, "inputs": inputs, "layers": layers}).encode()


@pytest.mark.parametrize("method", ["EvaluateStep", "Evaluate"])
def test_a_robot_overtakes_bulk_requests(serve, method):
    rows = 65_536  # Some tens of seconds of work, which the test does not wait for.
    server = serve()
    with reflexd.Client(server.address) as client, server.inference() as stub:
        client.models.upload("bulk", wide_policy(2048, 5))
        client.models.upload("other", wide_policy(1024, 4))
        calls = []
        for call in range(2):
            fields = {"model": "bulk", "inputs": [v1.Tensor(values=np.ones(rows))]}
            if method == "Evaluate":
                request = v1.EvaluateRequest(**fields)
            else:
                ids = [f"{call}-{row}" for row in range(rows)]
                request = v1.EvaluateStepRequest(sessions=ids, **fields)
            calls.append(getattr(stub, method).future(request))
        idle = cpu_seconds(server.process.pid)
        wait_for("the work", lambda: cpu_seconds(server.process.pid) > idle + 0.5)

        for model in ("other", "bulk"):
            if method == "Evaluate":
                client.evaluate(model, [[1]])
            else:
                client.session(model, timeout=60).step([1])
        assert not any(call.done() for call in calls)

        # Nor does their work hold up a stop.
        server.stop(signal.SIGINT)
        assert {call.code() for call in calls} <= {
            grpc.StatusCode.UNAVAILABLE,
            grpc.StatusCode.CANCELLED,
        }


@pytest.fixture
def fleet(serve, tmp_path):
    """fleet(*flags) gives a server, and a client for each token's name."""
    roles = {"arm": "robot", "leg": "robot", "ops": "operator"}
    lines = [f"{name} {roles[name]} {secret}\n" for name, secret in SECRETS.items()]
    (tmp_path / "tokens").write_text("".join(lines))
    clients = {}

    def start(*flags):
        models = [f"--model={name}={CARTPOLE}" for name in ("cart", "spare")]
        server = serve(*models, "--tokens", tmp_path / "tokens", *flags)
        for name, secret in SECRETS.items():
            clients[name] = reflexd.Client(server.address, token=secret)
        return server, clients

    yield start
    for client in clients.values():
        client.close()


def open_sessions(client, count, model="cart"):
    """Tries to open that many. Returns how many it did, and the first refusal."""
    robots = client.vector_session(model, count, partial=True)
    robots.step(np.zeros((count, 2)))
    errors = list(robots.last.errors.values())
    return count - len(errors), errors[0] if errors else None


@pytest.mark.parametrize("limit", ["--max-sessions=1000", "--max-session-bytes=400KiB"])
def test_a_lone_name_gets_nearly_all_sessions_and_leaves_some(fleet, serve, limit):
    with reflexd.Client(serve(f"--model=cart={CARTPOLE}", limit).address) as anonymous:
        all_of_them, _ = open_sessions(anonymous, 2000)
    _, clients = fleet(limit)
    greedy, refusal = open_sessions(clients["arm"], 2000)
    assert 0.9 * all_of_them < greedy < all_of_them
    assert refusal.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert f"share of {limit.partition('=')[0]}" in str(refusal)
    assert open_sessions(clients["arm"], 1, "spare")[0] == 0
    assert open_sessions(clients["leg"], 30) == (30, None)


def test_an_operator_closes_the_sessions_of_a_name(fleet):
    server, clients = fleet()
    for name, model in (("arm", "cart"), ("arm", "spare"), ("leg", "cart")):
        open_sessions(clients[name], 600, model)
    clients["arm"].session("cart", "one").step([0, 0])
    with pytest.raises(reflexd.PermissionDeniedError, match="operator's token"):
        clients["leg"].close_sessions("cart", owner="arm")
    assert clients["ops"].close_sessions("cart", ["one"]) == 0
    assert clients["ops"].close_sessions("cart", ["one"], owner="arm") == 1
    assert clients["ops"].close_sessions(owner="arm") == 1200
    assert len(clients["ops"].models.list_sessions("cart")) == 600
    environment = {"REFLEXD_TOKEN": SECRETS["ops"]}
    closed = server.ctl("close", "cart", "--owner", "leg", env=environment)
    assert closed.stdout == "closed 600\n"
