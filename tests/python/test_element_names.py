"""Names of joints: in files, in messages, and in a robot's own order."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import reflexd
from any_robot import KINDS, robot_on
from client_support import observations
from harness import run
from small_policies import JOINTS, policy, standardize

MINE = ["ankle", "hip", "knee"]
TO_MINE = [JOINTS.index(name) for name in MINE]
GAINS = np.float32([1, 10, 100])


@pytest.fixture
def server(serve):
    return serve()


def with_gains(names=JOINTS, **more):
    """Each joint has a gain of its own, wherever the model keeps it."""
    gains = GAINS[[JOINTS.index(name) for name in names]]
    return policy(names=names, gain=gains, **more)


@pytest.mark.parametrize("kind", KINDS)
def test_joints_come_and_go_in_the_robot_s_order(server, client, kind):
    client.models.upload("m", with_gains(recurrent=True))
    client.models.update("m", action_max=[np.inf, np.inf, 150])
    rows = np.round(observations(12, 3) * 4) / 4
    expected = np.minimum(
        np.cumsum(rows, axis=0) * GAINS[TO_MINE], [150, np.inf, np.inf]
    )
    with robot_on(kind, server.address, joints=MINE) as robot:
        for number, row in enumerate(rows):
            assert_array_equal(robot.step(row), expected[number])
            if number % 4 == 3:
                client.close_sessions("m", ["r"])  # Its log is replayed.


def test_another_order_is_a_change_of_ports_which_such_robots_survive(client):
    client.models.upload("m", with_gains())
    robots = client.vector_session("m", 2, joints=MINE)
    assert_array_equal(robots.step(np.ones((2, 3))), [GAINS[TO_MINE]] * 2)
    reply = client.models.upload("m", with_gains(["hip", "ankle", "knee"]))
    assert not reply.active
    assert "element 1 of 'input' is 'ankle'" in reply.notices[-1]
    client.models.activate("m", 2, allow_port_change=True)
    assert_array_equal(robots.step(np.ones((2, 3))), [GAINS[TO_MINE]] * 2)
    assert robots.last.versions == [2, 2]


@pytest.mark.parametrize(
    ("joints", "message"),
    [
        (
            ["hip", "knee"],
            "'ankle' is missing: the port has 3 joints, and the request's 2",
        ),
        (
            [*JOINTS, "toe"],
            "no port has a joint 'toe', and it knows 3 of the request's 4",
        ),
        (["a", "b", "c"], "no port has a joint 'a'.*--joint-names"),
        (["hip", "knee", "hip"], "'hip' is listed twice, at 0 and at 2"),
    ],
)
def test_a_wrong_list_of_joints_is_refused(client, joints, message):
    client.models.upload("m", with_gains())
    with pytest.raises((ValueError, reflexd.InvalidArgumentError), match=message):
        client.session("m", joints=joints).step([1, 2, 3])


def test_a_log_is_not_replayed_in_another_order(client):
    client.models.upload("m", with_gains(recurrent=True))
    with client.session("m", "r", joints=MINE) as robot:
        for _ in range(2):
            robot.step([1, 2, 3])
    client.close_sessions("m", ["r"])  # A session's own close gives up after a second.
    with pytest.raises(reflexd.InvalidArgumentError, match="same order of joints"):
        client.session("m", "r", joints=JOINTS, state=robot.state).step([1, 2, 3])


def test_errors_drift_and_describe_name_the_joint(server, client):
    model = json.loads(policy(names=JOINTS, layers=[standardize([0] * 3, [1] * 3)]))
    model["metadata"]["reflexd.control_period"] = 0.02
    client.models.upload("m", json.dumps(model).encode())
    for joints, name in (None, "hip"), (MINE, "ankle"):
        with pytest.raises(
            reflexd.InvalidArgumentError, match=f"'{name}' of the input is nan"
        ):
            client.session("m", joints=joints).step([np.nan, 0, 0])
    ports = client.describe_ports("m")
    assert (ports.outputs[0].element_names, ports.control_period) == (JOINTS, 0.02)
    assert client.models.get("m").inputs == ports.inputs
    assert "input   hip, knee, ankle" in server.ctl("describe", "m").stdout
    assert client.models.get_normalization("m").feature_names == JOINTS
    assert "\nknee " in server.ctl("normalization", "show", "m").stdout


@pytest.mark.parametrize("format", ["native", "onnx", "rltools"])
def test_a_download_keeps_the_names(client, format):
    client.models.upload("m", policy(names=JOINTS, port="joint_position"))
    data = client.models.download("m", format=format).data
    client.models.upload("again", data)
    again = client.describe_ports("again")
    assert again.inputs[0].element_names == again.outputs[0].element_names == JOINTS
    if format == "onnx":
        entries = {e.key: e.value for e in onnx.load_from_string(data).metadata_props}
        assert json.loads(entries["reflexd.elements.output"]) == JOINTS


def test_a_header_has_the_names_as_text(client, tmp_path):
    names = ['"hip"', "kn\\ee */", "@STEP@ é"]
    client.models.upload("m", policy(names=names))
    (tmp_path / "m.h").write_bytes(client.models.download("m", format="cpp").data)
    (tmp_path / "main.cc").write_text(
        """#include <stdio.h>
        #include "m.h"
        int main() {
          for (auto n = reflexd_m::kOutputs[0].element_names; *n; ++n) puts(*n);
        }"""
    )
    run("g++", "-std=c++17", "main.cc", cwd=tmp_path)
    assert run(tmp_path / "a.out").stdout.splitlines() == names


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("elements.input", ["a", "b"], "2 names for a port of 3 values"),
        ("elements.input", ["a", "b", "a"], "'a' twice"),
        ("elements.input", ["a", "b", "\n"], "name 2 must be printable"),
        ("elements.input", "a,b,c", "must be a list"),
        ("elements.inputs", JOINTS, "no port 'inputs'"),
        ("control_period", 0, "seconds above 0"),
        ("quaternion", "input", "no input of 4 values"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(client, key, value, message):
    with pytest.raises(reflexd.InvalidArgumentError, match=message):
        client.models.upload("m", policy(metadata={f"reflexd.{key}": value}))


def test_a_quaternion_far_from_unit_length_is_refused(server, client):
    client.models.upload("m", policy(size=4, metadata={"reflexd.quaternion": "input"}))
    robots = client.vector_session("m", 3, partial=True)
    robots.step([[0.71, 0, 0.71, 0], [0, 0, 0, 0], [2, 0, 0, 0]])
    assert list(robots.last.errors) == [1, 2]
    with pytest.raises(
        reflexd.InvalidArgumentError, match="length 2, but a quaternion"
    ):
        client.evaluate("m", [[1, 0, 0, 0], [0, 2, 0, 0]])
    server.ctl("bench", "m", "--duration=0.1s", "--warmup=0s")
