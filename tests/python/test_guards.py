"""Bounds on actions, on their change, and on inputs."""

import json

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import reflexd
from any_robot import KINDS, robot_on
from client_support import Relay, miss_a_step
from harness import emulated_gpu
from reflexd import v1
from small_policies import JOINTS, policy, standardize
from triton_support import client_of, stream_to, tensors

FAR = np.float32([8, -8, 0])
both_kinds_of_model = pytest.mark.parametrize("recurrent", [False, True])


@pytest.fixture
def server(serve, unix_socket):
    return serve("--drain=0s", f"--unix-socket={unix_socket}")


def guard(client, model, **settings):
    client.models.upload("m", model)
    client.models.update("m", **settings)


def violations(server, name, verdict):
    labels = f'model="m",guard="{name}",verdict="{verdict}"'
    return server.metric(f"reflexd_guard_violations_total{{{labels}}}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("door", ["tcp", "shared memory"])
def test_a_clamp_shows_in_the_reply_and_a_metric(
    server, client, unix_socket, kind, door
):
    client.models.upload("m", policy())
    server.ctl("set", "m", "action-min=-1/-2/-inf", "action-max=1.5")
    address = server.address if door == "tcp" else f"unix:{unix_socket}"
    with robot_on(kind, address) as robot:
        assert_array_equal(robot.step([1, -2, -9]), [1, -2, -9])
        assert robot.clamped == 0
        assert_array_equal(robot.step(FAR), [1.5, -2, 0])
        assert robot.clamped == v1.GUARD_ACTION_MIN | v1.GUARD_ACTION_MAX
        server.ctl("set", "m", "action-min=none", "action-max=")
        assert_array_equal(robot.step(FAR), FAR)
        assert robot.clamped == 0
    assert violations(server, "action-max", "clamped") == 1
    assert violations(server, "action-max", "refused") == 0
    server.ctl("set", "m", "action-max=1")
    assert (
        "clamped by a guard\noutput: 1 1 1" in server.ctl("step", "m", "1,2,3").stdout
    )


def test_a_refusal_names_the_joint_and_moves_nothing(server, client):
    model = policy(recurrent=True, names=JOINTS)
    guard(client, model, max_action_change=[9, 1, 9], on_violation="refuse")
    robots = client.vector_session("m", 2, partial=True)
    robots.step(np.ones((2, 3)))
    actions = robots.step([[1, 1, 1], FAR])
    assert_array_equal(actions[0], [2, 2, 2])
    assert np.isnan(actions[1]).all()
    assert isinstance(error := robots.last.errors[1], reflexd.OutOfRangeError)
    assert "'knee' of output 'output' would be -7" in str(error)
    assert "max-action-change 1 from 1" in str(error)
    assert_array_equal(robots.step(np.ones((2, 3))), [[3] * 3, [2] * 3])
    assert violations(server, "max-action-change", "refused") == 1


def test_a_policy_s_own_state_is_not_clamped(client):
    guard(client, policy(recurrent=True), action_max=1)
    robot = client.session("m")
    assert [robot.step([x] * 3)[0] for x in (3, -1, -1.5)] == [1, 1, 0.5]


@both_kinds_of_model
def test_only_the_robot_s_own_reset_forgets_its_last_action(client, recurrent):
    guard(client, policy(recurrent=recurrent), max_action_change=0.5, reset_every=2)
    robot = client.session("m")
    assert robot.step(FAR)[0] == 8
    assert [robot.step(-2 * FAR)[0] for _ in range(4)] == [7.5, 7, 6.5, 6]
    client.models.upload("m", policy(recurrent=recurrent, gain=2))
    assert robot.step(-FAR)[0] == 5.5
    assert robot.last.clamped == [["max-action-change"]]
    robot.reset()
    assert robot.step(-FAR)[0] == -16


def test_a_first_target_is_bounded_from_the_pose(client):
    model = json.loads(policy(port="joint_position", gain=3, names=JOINTS))
    model["metadata"]["reflexd.elements.output"] = JOINTS[::-1]
    guard(client, json.dumps(model).encode(), max_action_change=0.25)
    pose = np.float32([1, 2, 4])
    assert_array_equal(client.session("m").step(pose), [3.75, 2.25, 1.25])
    assert_array_equal(
        client.evaluate("m", [[pose], [pose]]),
        [[[3.75, 2.25, 1.25]], [[3.5, 2.5, 1.5]]],
    )
    client.models.update("m", action_max=2)
    assert_array_equal(client.session("m").step(pose), [2, 2, 1.25])


def test_a_retry_does_not_move_the_bound(server, client):
    guard(client, policy(), max_action_change=1)

    def step(number, values, **more):
        inputs = [v1.Tensor(values=values)]
        request = v1.EvaluateStepRequest(
            model="m", sessions=["s"], steps=number, inputs=inputs, **more
        )
        with server.inference() as stub:
            reply = stub.EvaluateStep(request)
        return reply.outputs[0].values[0], list(reply.clamped)

    with pytest.raises(grpc.RpcError, match="no state to go on from"):
        step(None, FAR)  # It could be a robot whose last action is lost.
    assert step([0], [0, 0, 0]) == (0, [])
    assert step([1], FAR) == step([1], FAR) == (1, [v1.GUARD_MAX_ACTION_CHANGE])
    server.restart()
    assert step([1], FAR) == (1, [v1.GUARD_MAX_ACTION_CHANGE])
    assert step([2], FAR)[0] == 2
    assert violations(server, "max-action-change", "clamped") == 1


@both_kinds_of_model
def test_a_robot_that_misses_the_first_guarded_steps_goes_on(server, client, recurrent):
    client.models.upload("m", policy(recurrent=recurrent))
    relay = Relay(server.address)
    with reflexd.Client(relay.address, resend=False) as behind:
        robot = behind.session("m")
        assert robot.step([1, 1, 1])[0] == 1
        client.models.update("m", max_action_change=0.5)
        for _ in range(2):
            miss_a_step(robot, relay, "late reply", -FAR)
            relay.release()
        assert robot.step(FAR)[0] == 1.5
    relay.close()


def test_a_last_action_that_nobody_knows_is_refused(server, client):
    client.models.upload("m", policy())
    robot = client.session("m", "r")
    robot.step([1, 1, 1])
    client.close_sessions("m", ["r"])
    client.models.update("m", max_action_change=0.5)
    with pytest.raises(reflexd.FailedPreconditionError, match="reset the session"):
        robot.step(FAR)
    robot.reset()
    assert_array_equal(robot.step(FAR), FAR)


def normalized(*before):
    return policy(layers=[*before, standardize([1, 2, 3], [1, 2, 4])], names=JOINTS)


def test_an_input_is_held_near_its_mean(server, client):
    guard(client, normalized(), max_input_deviation="2/3/inf")
    robot = client.session("m")
    assert_array_equal(robot.step([9, -14, 43]), [2, -3, 10])
    assert robot.last.clamped == [["max-input-deviation"]]
    assert_array_equal(
        client.evaluate("m", [[0, 0, 3], [9, 2, 3]]), [[-1, -1, 0], [2, 0, 0]]
    )
    moments = v1.Moments(count=100, mean=[9, 2, 3], variance=[1, 4, 16])
    client.models.update_normalization("m", moments=moments, prior_count=0)
    assert_allclose(robot.step([9, 2, 3]), [0, 0, 0], atol=1e-6)
    assert robot.last.clamped == [[]]
    client.models.update("m", on_violation="refuse")
    for call in robot.step, lambda x: client.evaluate("m", x):
        with pytest.raises(
            reflexd.OutOfRangeError, match="'knee' of input .* is -14, .* 8 st"
        ):
            call([9, -14, 3])
    assert violations(server, "max-input-deviation", "refused") == 2


def test_an_input_is_traced_through_the_layers_before_its_normalizer(client):
    weights = [[0, 0.5, 0], [-2, 0, 0], [1, 0, 1]]  # The last feature mixes two.
    dense = {"type": "dense", "out": 3, "parameters": {"weights": weights, "bias": 1}}
    guard(client, normalized(dense), max_input_deviation=2)
    assert_allclose(
        client.session("m").step([30, 50, 100]), [2, -2, 100 / 4 - 0.5 + 1.5 / 4], 1e-5
    )


def test_triton_s_clients_are_guarded(server, client):
    guard(client, policy(), action_max=1)
    with client_of(server) as triton:
        reply = triton.infer("m", tensors(FAR[None]))
        assert_array_equal(reply.as_numpy("output"), [[1, -8, 0]])
        assert reply.get_response().parameters["clamped"].string_param == "action-max"
        client.models.update("m", max_action_change=0.5)
        with pytest.raises(Exception, match="max-action-change.*sequence_id"):
            triton.infer("m", tensors(FAR[None]))
    with stream_to(server) as stream:
        for x, start, action in (FAR, True, 1), (-FAR, False, 0.5), (FAR * 0, True, 0):
            reply = stream.infer("m", x[None], sequence_id=7, sequence_start=start)
            assert reply.as_numpy("output")[0, 0] == action
            assert ("clamped" in reply.get_response().parameters) == x.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_min": [0, 0]}, "action-min has 2 numbers for an action of 3"),
        ({"action_min": [0, 2, 0], "action_max": 1}, "'knee', action-min 2 is above"),
        ({"action_max": "0,5"}, "'0,5' is not a number"),
        ({"action_max": "1//1"}, "'' is not a number"),
        ({"action_max": "nan"}, "not a number"),
        ({"action_max": "-inf"}, "no value can keep"),
        ({"max_action_change": -1}, "give 0 or more"),
        ({"max_input_deviation": 3}, "needs a standardize layer"),
        ({"on_violation": "warn"}, "clamp or refuse"),
        ({"action_max": 1, "action_output": "x"}, "set action-output"),
    ],
)
def test_a_bad_guard_is_refused(client, settings, message):
    client.models.upload("m", policy(names=JOINTS))
    with pytest.raises(reflexd.InvalidArgumentError, match=message):
        client.models.update("m", **settings)
    assert client.models.get("m").settings == v1.ModelSettings()


def test_among_several_outputs_the_action_is_not_guessed(client):
    outputs = [{"name": n, "value": "dense"} for n in ("value", "act")]
    client.models.upload("m", policy(outputs=outputs))
    with pytest.raises(reflexd.InvalidArgumentError, match="set action-output"):
        client.models.update("m", max_action_change=1)
    client.models.update("m", max_action_change=1, action_output="act")
    robot = client.session("m", output="act")
    assert [robot.step(x)[0] for x in (FAR, -FAR)] == [8, 7]
    assert_array_equal(robot.last.outputs["value"], -FAR)


def test_an_upload_that_the_guards_do_not_fit_is_held(client):
    guard(client, policy(), action_max=[1, 1, 1])
    reply = client.models.upload("m", policy(size=2), allow_port_change=True)
    assert not reply.active
    assert "3 numbers for an action of 2" in reply.notices[-1]
    for use in (
        lambda: client.models.activate("m", 2, allow_port_change=True),
        lambda: client.session("m", version=2).step([5, 5]),
        lambda: client.evaluate("m", [5, 5], version=2),
    ):
        with pytest.raises(
            reflexd.FailedPreconditionError, match="do not fit version 2"
        ):
            use()
    new = v1.ModelSettings(action_max="2/3")
    assert client.models.upload(
        "m", policy(size=2), allow_port_change=True, settings=new
    ).active
    assert_array_equal(client.session("m").step([5, 5]), [2, 3])
    assert "the file has none of them" in client.models.download("m").notices[0]


def test_a_list_of_bounds_stays_with_its_joints(client):
    guard(client, policy(recurrent=True, names=JOINTS), action_max="0.1/1/2")
    old, new = (client.session("m", joints=JOINTS) for _ in range(2))
    bounds = np.float32([0.1, 1, 2])
    old.step([9, 9, 9])
    reordered = policy(recurrent=True, names=["ankle", "hip", "knee"])
    assert client.models.upload("m", reordered, allow_port_change=True).active
    assert client.models.get("m").settings.action_max == "2/0.1/1"
    for robot, version in (old, 1), (new, 2):
        assert_array_equal(robot.step([9, 9, 9]), bounds)
        assert robot.last.versions == [version]
    client.models.activate("m", 1, allow_port_change=True)
    assert_array_equal(client.session("m").step([9, 9, 9]), bounds)
    other = policy(names=["toe", "hip", "knee"])
    reply = client.models.upload("m", other, allow_port_change=True)
    assert not reply.active
    assert "action-max has no number for 'toe'" in reply.notices[-1]


def test_guards_hold_across_a_move_to_another_replica(serve, database):
    first, second = (
        serve("--store", store, "--drain=0s") for store in [database.create()] * 2
    )
    with reflexd.Client(first.address) as client:
        guard(client, policy(), max_action_change=1)
        robot = client.session("m", "r")
        assert [robot.step(x)[0] for x in (FAR, -FAR)] == [8, 7]
    with reflexd.Client(second.address) as client:
        client.models.update("m", keep_versions=9)  # It catches up first.
        assert client.session("m", "r", state=robot.state).step(-FAR)[0] == 6


class Expected:
    """What the policy below should do, given only the steps that counted."""

    LOW, HIGH = np.float32([-1, -0.25, -9]), np.float32([1, 2, 0.75])
    CHANGE = np.float32([0.1, 0.3, 1e-3])

    def __init__(self, recurrent):
        self.recurrent = recurrent
        self.reset()

    def reset(self):
        self.total, self.last = np.zeros(3, np.float32), None

    def check(self, x, action):
        self.total = self.total + x if self.recurrent else x
        wanted = self.total
        assert (action >= self.LOW).all()
        assert (action <= self.HIGH).all()
        if self.last is not None:
            assert (abs(np.float64(action) - self.last) <= self.CHANGE).all()
            wanted = np.clip(wanted, self.last - self.CHANGE, self.last + self.CHANGE)
        assert_allclose(action, np.clip(wanted, self.LOW, self.HIGH), atol=1e-6)
        self.last = action


@both_kinds_of_model
@pytest.mark.parametrize(
    ("kind", "device"), [*((kind, "cpu") for kind in KINDS), ("blocking", "cuda")]
)
def test_no_action_breaks_a_guard_whatever_happens(serve, kind, device, recurrent):
    gpu = emulated_gpu() if device == "cuda" else None
    server = serve("--drain=0s", f"--device={device}", env=gpu)
    relay, expected = Relay(server.address), Expected(recurrent)
    random = np.random.default_rng([KINDS.index(kind), recurrent, device == "cuda"])
    with (
        reflexd.Client(server.address) as admin,
        robot_on(kind, relay.address) as robot,
    ):
        bounds = {"action_min": expected.LOW, "action_max": expected.HIGH}
        guard(
            admin,
            policy(recurrent=recurrent),
            max_action_change=expected.CHANGE,
            **bounds,
        )
        events = ["step"] * 150 + ["reset", "lost", "lose request", "lose reply"] * 8
        events += ["late request", "late reply"] * 4 + ["crash", "restart", "upload"]
        for event in random.permutation(events):
            # Small steps are not clamped, and so get into the client's log.
            x = np.float32(
                random.normal(size=3) * random.choice([1e-4, 1e-4, 1e-4, 1, 1e3])
            )
            if recurrent and abs(x).max() < 1e-3 and expected.last is not None:
                x += expected.last - expected.total
            if event == "reset":
                robot.reset()
                expected.reset()
            elif event == "lost":
                admin.close_sessions("m", ["r"])
            elif event == "crash":
                server.kill()
                server.start()
            elif event == "restart":
                server.restart()
            elif event == "upload":
                admin.models.upload("m", policy(recurrent=recurrent, seed=1))
            elif event != "step":
                relay.faults.append(event)
            action = robot.step(x, 0.05) if event.startswith("late") else robot.step(x)
            relay.faults.clear()
            relay.release()
            if isinstance(action, str):
                assert (action, event[:4]) == ("DEADLINE_EXCEEDED", "late")
            else:
                expected.check(x, action)
    relay.close()
