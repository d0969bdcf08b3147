"""A model that marks its first output as the action needs no `output=`."""

import json

import pytest


def model(mark):
    return json.dumps(
        {
            "metadata": {"reflexd.action": mark},
            "inputs": [{"shape": [1]}],
            "layers": [{"type": "activation", "function": "relu", "name": "positive"}],
            "outputs": [
                {"name": "target", "value": "positive"},
                {"name": "echo", "value": "input"},
            ],
        }
    ).encode()


def test_a_session_takes_the_marked_output(serve, connect):
    client = connect(serve().address)
    client.models.upload("marked", model("target"))
    assert client.session("marked", timeout=60).step([-2]) == [0]
    assert client.session("marked", timeout=60, output="echo").step([-2]) == [-2]
    assert client.evaluate("marked", [[-2]]).tolist() == [[0]]
    robots = client.vector_session("marked", 2, timeout=60)
    assert robots.step([[-2], [3]]).tolist() == [[0], [3]]

    client.models.upload("unmarked", model("echo"))  # Only the first can be marked.
    with pytest.raises(ValueError, match="output="):
        client.session("unmarked", timeout=60).step([-2])
