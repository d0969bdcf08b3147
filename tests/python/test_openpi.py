"""openpi's protocol, through its own client and through plain WebSockets."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

import reflexd
from chunk_support import planner
from harness import PATIENCE, wait_for
from openpi_support import (
    HORIZON,
    Broker,
    Policy,
    ask,
    camera_policy,
    packing,
    raw,
    url,
)
from small_policies import policy

LISTEN = "--websocket-listen=127.0.0.1:0"
ONES = {"input": np.ones(3)}
ARENA = {
    "image_resolution": [224, 224],
    "needs_wrist_camera": True,
    "n_external_cameras": 1,
    "needs_stereo_camera": False,
    "needs_session_id": True,
    "action_space": "joint_position",
}


def joined(*names):
    """Returns its inputs, of one value each, side by side."""
    inputs = [{"name": name, "shape": [1]} for name in names]
    layers = [{"type": "concat", "inputs": names}]
    return json.dumps({"inputs": inputs, "layers": layers}).encode()


@pytest.fixture(scope="module")
def server(serve_module):
    server = serve_module(LISTEN, "--max-request-bytes=1MiB")
    models = {
        "arm": camera_policy(image=(224, 224, 3)),
        "echo": policy(),
        "sum": policy(recurrent=True),
        "arena": policy(recurrent=True, metadata={"reflexd.openpi_metadata": ARENA}),
        "names": joined("observation/a", "observation.images.b", "c", "d"),
        "twins": joined("a", "observation/a"),
    }
    with reflexd.Client(server.address) as client:
        for name, model in models.items():
            client.models.upload(name, model)
    return server


def refusal(server, model, message):
    """The protocol's error: a text, and then the close code 1011."""
    with raw(url(server, model)) as socket:
        text = ask(socket, message)
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv(PATIENCE)
    assert closed.value.rcvd.code == 1011 and closed.value.rcvd.reason[:9] == text[:9]
    return text


def test_eight_robots_play_chunks_from_their_own_states(server):
    chunks, together = 6, threading.Barrier(8, timeout=PATIENCE)

    def drive(robot):
        random = np.random.default_rng(robot)
        client = Policy(url(server, "arm"))
        broker, total = Broker(client, HORIZON), np.zeros(3)
        for tick in range(chunks * HORIZON):
            state = random.integers(-9, 9, 3).astype(np.float64)
            image = random.integers(0, 256, (224, 224, 3), np.uint8)
            if tick % HORIZON == 0:
                total += state + image[0, 0]
                together.wait()
            reply = broker.infer(
                {"state": state, "images": {"top": image}, "prompt": "fold the towel"}
            )
            expected = (tick % HORIZON + 1) * total
            np.testing.assert_array_equal(reply["actions"], expected)
            assert reply["actions"].dtype == np.float32
            assert reply["so_far"] == total.tolist() and reply["model_version"] == 1
            assert reply["server_timing"]["infer_ms"] > 0
        return client

    with ThreadPoolExecutor(8) as pool:
        clients = list(pool.map(drive, range(8)))
    assert clients[0].get_server_metadata() == {
        "model": "arm",
        "model_version": 1,
        "actions": [HORIZON, 3],
        "inputs": {"state": [3], "top": [224, 224, 3]},
    }
    door = 'service="openpi",method="infer"'
    assert server.metric(f'reflexd_requests_total{{{door},code="OK"}}') >= 8 * chunks
    assert server.metric(f"reflexd_streams_open{{{door}}}") >= 8
    sessions = 'reflexd_sessions_open{model="arm"}'
    assert server.metric(sessions) == 8
    for client in clients[:4]:
        client._ws.close()
    for client in clients[4:]:
        client._ws.close_socket()  # As a robot that crashes.
    wait_for("the sessions to close", lambda: server.metric(sessions) == 0)


def test_the_path_may_be_left_out_for_the_only_model(serve):
    server = serve(LISTEN)
    host, port = server.ready["websocket_listen"].split(":")
    with pytest.raises(RuntimeError, match="has no model"):
        Policy(host, int(port)).infer(ONES)
    with reflexd.Client(server.address) as client:
        client.models.upload("first", policy(gain=2))
        robot = Broker(Policy(host, int(port)), 1)
        client.models.upload("second", policy())
    assert robot.infer(ONES)["actions"].tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="ws://HOST:PORT/first"):
        Policy(host, int(port)).infer(ONES)
    lost = Policy(url(server, "third"))
    assert "third" in lost.get_server_metadata()["error"]
    with pytest.raises(RuntimeError, match="NOT_FOUND"):
        lost.infer(ONES)


def test_every_kind_of_number_is_taken(server):
    codes = [order + kind + size for order in "<>" for kind in "fiu" for size in "248"]
    values = [np.array([1, 0, 100], code) for code in (*codes, "i1", "u1")]
    values += [np.array([True, False, True]), np.array([[0.5, -2, 3]]), [1, -2.5, True]]
    values += [[np.float32(1.5), np.int64(-3), 2], np.arange(6.0)[::2]]
    with raw(url(server, "echo")) as socket:
        for value in values:
            actions = ask(socket, {"input": value})["actions"]
            np.testing.assert_array_equal(actions, np.reshape(value, (1, 3)))


def test_keys_find_their_inputs(server):
    flat = {"observation/a": 1, "images/b": 2, "observation/c": 3, "deep/er/d": 4}
    nested = {
        "observation": {"a": np.float64(1), "c": np.array([3])},
        "images": {"b": np.array(2)},
        "d": 4,
        "goal": {"c": 9, "d": 9},
        "unused": [None, np.array(["text"]), {5: b""}],
    }
    with raw(url(server, "names")) as socket:
        for observation in flat, nested:
            assert ask(socket, observation)["actions"].tolist() == [[1, 2, 3, 4]]
    assert "both 'deep/er/d' and 'x/d'" in refusal(server, "names", flat | {"x/d": 5})
    assert "fits both input" in refusal(server, "twins", {"a": 1})


def array(**changes):
    fields = {"__ndarray__": True, "data": bytes(12), "dtype": "<f4", "shape": [3]}
    return {"input": {k.encode(): v for k, v in (fields | changes).items()}}


BAD_MESSAGES = {
    "empty": (b"", "not one whole msgpack"),
    "cut short": (packing.packb(ONES)[:-1], "not one whole msgpack"),
    "two values": (packing.packb(ONES) + b"\0", "not one whole msgpack"),
    "no such tag": (b"\xc1", "not one whole msgpack"),
    "text": ("hello", "the message is text"),
    "no map": (b"\x90", "must be a map"),
    "deep": (b"\x91" * 500_000, "nested over 16"),
    "a claim of items": (b"\xdd\xff\xff\xff\xff", "over 100000 values"),
    "a claim of keys": (b"\xdf\xff\xff\xff\xff", "over 4096 keys"),
    "a claim of bytes": (b"\xc6\xff\xff\xff\xff", "not one whole msgpack"),
    "oversized": ({"input": bytes(8 << 20)}, "--max-request-bytes"),
    "another key": ({"state": [1, 2, 3]}, "the keys are ['state']"),
    "two rows": ({"input": np.ones((2, 3))}, "its shape is [2, 3]; send [3]"),
    "ragged": ({"input": [[1, 2, 3], [1]]}, "differ in length"),
    "a string": ({"input": "go"}, "not a number"),
    "NaN": ({"input": np.array([0, np.nan, 0])}, "INVALID_ARGUMENT"),
    "beyond float32": ({"input": np.array([0, 1e300, 0])}, "INVALID_ARGUMENT"),
    "a large integer": ({"input": [0, 2**40, 0]}, "beyond the limit"),
    "a pickle": (array(dtype="|O"), "its dtype is '|O'"),
    "too few bytes": (array(data=bytes(11)), "it has 11 bytes"),
    "a negative size": (array(shape=[-3]), "not a size"),
    "an endpoint": ({"endpoint": "kill"}, "no endpoint 'kill'"),
}


@pytest.mark.parametrize("name", BAD_MESSAGES)
def test_a_bad_message_gets_the_protocols_error(server, name):
    message, words = BAD_MESSAGES[name]
    assert words in refusal(server, "echo", message)


def test_fragments_pings_and_requests_sent_ahead(server):
    message = packing.packb(ONES)
    with raw(url(server, "sum")) as socket:
        for _ in range(10):
            socket.send([message[:5], message[5:]])
        assert socket.ping().wait(PATIENCE)
        replies = [packing.unpackb(socket.recv(PATIENCE)) for _ in range(10)]
    assert [reply["actions"][0, 0] for reply in replies] == list(range(1, 11))


def test_roboarena_resets_its_session(server):
    def infer(session):
        return ask(socket, ONES | {"endpoint": "infer", "session_id": session})

    def reset(session):
        reply = ask(socket, {"endpoint": "reset", "session_id": session})
        assert reply == "reset successful"

    client = Policy(url(server, "arena"))
    assert client.get_server_metadata() == ARENA
    with client._ws as socket:
        reset("a")
        assert [infer("a")["actions"][0, 0] for _ in range(2)] == [1, 2]
        reset("earlier")
        assert infer("a")["actions"][0, 0] == 3
        reset("a")
        assert infer("b")["actions"][0, 0] == 1
        assert "another session_id" in infer("c")


def test_guards_hold_or_the_model_is_refused(server, client):
    client.models.upload("guarded", policy())
    server.ctl("set", "guarded", "action-max=0.5")
    reply = Policy(url(server, "guarded")).infer(ONES)
    assert reply["actions"].tolist() == [[0.5] * 3] and reply["clamped"] == "action-max"
    server.ctl("set", "guarded", "on-violation=refuse")
    assert "action-max" in refusal(server, "guarded", ONES)

    client.models.upload("chunked", camera_policy())
    server.ctl("set", "chunked", "action-output=actions", "max-action-change=1")
    assert "chunk_session" in refusal(server, "chunked", {})
    client.models.upload("single", planner(5, chunk=1))
    server.ctl("set", "single", "max-action-change=1")
    assert "chunk_session" in refusal(server, "single", {})


def test_a_marked_chunk_is_cut_to_the_length_that_is_played(server, client):
    client.models.upload("marked", planner(5, chunk=2))
    with raw(url(server, "marked")) as socket:
        assert ask(socket, {"input": np.ones(1)})["actions"].tolist() == [[1], [2]]


def test_each_connection_and_step_has_noise_of_its_own(server, client):
    layers = [
        {
            "type": "noise",
            "name": "drawn",
            "inputs": [],
            "shape": [3],
            "always": True,
            "distribution": "normal",
        },
        {"type": "add", "inputs": ["input", "drawn"]},
    ]
    client.models.upload("noisy", policy(layers=layers))
    robots = [Policy(url(server, "noisy")) for _ in range(2)]
    assert len({r.infer(ONES)["actions"].tobytes() for r in robots * 2}) == 4


def test_an_episode_keeps_its_version_until_a_reset(server, client):
    client.models.upload("moving", policy(recurrent=True))
    with raw(url(server, "moving")) as socket:
        assert ask(socket, ONES)["actions"][0, 0] == 1
        client.models.upload("moving", policy(recurrent=True, gain=10))
        assert ask(socket, ONES)["actions"][0, 0] == 2
        ask(socket, {"endpoint": "reset"})
        reply = ask(socket, ONES)
        assert (reply["actions"][0, 0], reply["model_version"]) == (10, 2)


def test_the_client_must_send_a_history_whole(server, client):
    marks = {"reflexd.observation_history": "2"}
    inputs = [{"name": "input", "shape": [2, 3]}]
    client.models.upload("history", policy(inputs=inputs, metadata=marks))
    for tick in np.ones(3), np.ones((1, 3), np.uint8), [1, 2, 3]:
        said = refusal(server, "history", {"input": tick})
        assert "one observation, but the model reads a history of 2 consecutive" in said
        assert "send those ticks as [2, 3], oldest first, or use" in said
        assert "chunk_session" in said
    wrong = {"input": np.ones(4)}
    assert "its shape is [4]; send [2, 3]" in refusal(server, "history", wrong)
    ticks = [[1, 2, 3], [4, 5, 6]]
    reply = Policy(url(server, "history")).infer({"input": ticks})
    assert reply["actions"].tolist() == ticks


def test_a_lost_state_is_an_error_but_a_model_without_one_goes_on(serve):
    server = serve(LISTEN, "--session-ttl=1ms")
    with reflexd.Client(server.address) as client:
        client.models.upload("sum", policy(recurrent=True))
        client.models.upload("echo", policy())
    with raw(url(server, "sum")) as recurrent, raw(url(server, "echo")) as stateless:
        for name, socket in ("sum", recurrent), ("echo", stateless):
            ask(socket, ONES)
            series = f'reflexd_sessions_open{{model="{name}"}}'
            wait_for("it to expire", lambda series=series: server.metric(series) == 0)
        assert "--session-ttl" in ask(recurrent, ONES)
        assert ask(stateless, ONES)["actions"].tolist() == [[1, 1, 1]]


def test_a_replica_serves_it_also_while_the_database_is_down(serve, database):
    server = serve(LISTEN, f"--store={database.create()}")
    with reflexd.Client(server.address) as client:
        client.models.upload("sum", policy(recurrent=True))
    with raw(url(server)) as socket:
        assert ask(socket, ONES)["actions"][0, 0] == 1
        database.stop()
        try:
            wait_for("an outage", lambda: server.metric("reflexd_store_connected") == 0)
            assert ask(socket, ONES)["actions"][0, 0] == 2
        finally:
            database.start()
        wait_for("its end", lambda: server.metric("reflexd_store_connected") == 1)
        assert ask(socket, ONES)["actions"][0, 0] == 3
