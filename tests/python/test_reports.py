"""What robots report of their steps, from the clients to the server's checks."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from any_robot import KINDS, robot_on
from client_support import Relay
from reflexd import v1
from small_policies import policy

ONES = np.ones(3, np.float32)


@pytest.fixture
def server(serve):
    server = serve("--drain=0s")
    with reflexd.Client(server.address) as client:
        client.models.upload("m", policy(recurrent=True))
    return server


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as relay:
        yield relay


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_rides_on_the_next_step_and_may_end_the_episode(relay, kind):
    with robot_on(kind, relay.address) as robot:
        assert not robot.report(1), "before any step"
        robot.step(ONES)
        assert not robot.report(float("nan"))
        assert not robot.report(1, executed=[1, 2])
        assert robot.report(0.5, executed=[1, 2, 3])
        assert not robot.report(0.5, terminated=True), "twice"
        assert_array_equal(robot.step(ONES), 2 * ONES)
        assert_array_equal(robot.step(ONES), 3 * ONES)
        assert robot.report(2, truncated=True)
        assert_array_equal(robot.step(ONES), ONES)
    sent = {request.steps[0]: request.reports for request in relay.requests}
    assert [len(sent[number]) for number in range(4)] == [0, 1, 0, 1]
    assert (sent[1][0].steps, sent[1][0].rewards) == ([0], [0.5])
    assert sent[3][0].episodes == [v1.Report.Episode(total_reward=2.5, steps=3)]


def test_a_refused_row_keeps_its_report(relay):
    with reflexd.Client(relay.address, resend=False) as client:
        robots = client.vector_session("m", 2, partial=True)
        robots.step([ONES, ONES])
        robots.report([1, 10])
        actions = robots.step([ONES, ONES * np.nan])
        robots.report([2, 20], executed=actions)
        robots.step([ONES, ONES])
        robots.report([4, 40], terminated=[True, True])
        robots.step([ONES, ONES])
    kept, new = relay.requests[2].reports
    assert (kept.versions, kept.rewards) == ([0, 1], [1, 10])
    assert (new.versions, new.rewards) == ([1, 0], [2, 20])
    (last,) = relay.requests[3].reports
    assert [(e.total_reward, e.steps) for e in last.episodes] == [(7, 3), (50, 2)]


def test_an_episode_counts_for_a_version_only_if_all_of_it_is_known(relay):
    with reflexd.Client(relay.address, resend=False) as client:
        client.models.upload("plain", policy())
        first = client.session("plain", "r")
        first.step(ONES)
        robot = client.session("plain", "r", state=first.state)
        episodes = []
        for changes in False, True, False:
            robot.step(ONES)
            episodes += [e for r in relay.requests[-1].reports for e in r.episodes]
            if changes:
                client.models.upload("plain", policy(gain=2))
            robot.step(ONES)
            robot.report(1, terminated=True)
        robot.step(ONES)
    episodes += relay.requests[-1].reports[0].episodes
    assert [(e.steps, e.mixed) for e in episodes] == [(2, True), (2, False)]


@pytest.mark.parametrize(
    "bad",
    [
        {"rewards": 1},
        {"rewards": [1, 2, 3]},
        {"rewards": [1, 1e39]},
        {"terminated": [1, 2]},
        {"truncated": True},
        {"executed": np.ones((3, 2))},
        {"executed": np.full((2, 3), np.inf)},
        {"final_observation": np.ones((3, 2))},
        {"final_observation": {"a": np.ones((2, 3)), "b": 1}},
        {"final_observation": np.full((2, 3), np.nan), "terminated": [True, False]},
    ],
)
def test_the_client_refuses_a_bad_report_and_nothing_changes(server, bad):
    with reflexd.Client(server.address) as client:
        robots = client.vector_session("m", 2)
        robots.step([ONES, ONES])
        with pytest.raises(ValueError, match="must"):
            robots.report(**{"rewards": [1, 2], "terminated": [True, True]} | bad)
        finals = np.array([None, ONES], object)  # As Gymnasium gives them.
        robots.report([1, 2], truncated=[False, True], final_observation=finals)
        assert_array_equal(robots.step([ONES, ONES]), [2 * ONES, ONES])


def tensor(*values):
    return v1.Tensor(values=values)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"rewards": [np.nan]}, "reward of row 0 is nan"),
        ({"rewards": [1, 2]}, "'rewards' has 2 entries for 1 sessions"),
        ({"steps": [0]}, "step 0 is not the last"),
        ({"steps": [2]}, "step 2 is not the last"),
        ({"versions": [999]}, "no version 999"),
        ({"executed": tensor(1, 2)}, "2 values for 1 actions of 3"),
        ({"executed": v1.Tensor(raw=b"abc")}, "no report was counted"),
        ({"executed": tensor(1, 2, np.inf)}, "'executed' is not finite"),
        ({"final_observations": [tensor(1, 2, 3)]}, "1 final observations for 0 rows"),
        ({"episodes": [{"steps": 1}]}, "end with this step"),
        ({"episodes": [{"steps": 1, "row": 5}], "terminated": [True]}, "row 5"),
    ],
)
def test_the_server_refuses_a_bad_report_and_still_steps(server, bad, message):
    def step(number, *reports):
        request = v1.EvaluateStepRequest(
            model="m",
            sessions=["s"],
            steps=[number],
            inputs=[tensor(*ONES)],
            reports=reports,
        )
        reply = stub.EvaluateStep(request)
        assert reply.outputs[0].values == [number + 1] * 3
        return reply.report_error.message

    good = {"steps": [1], "versions": [1], "rewards": [1]}
    with server.inference() as stub:
        assert "is not the last" in step(0, good | {"steps": [0]})
        assert step(1) == ""
        assert message in step(2, good | bad)
        assert step(2, good) == step(2, good) == ""
        assert "reported already" in step(2, good | {"rewards": [2]})
        close = v1.CloseSessionsRequest(
            model="m", sessions=["s"], reports=[good | {"rewards": [2]}]
        )
        reply = stub.CloseSessions(close)
    assert (reply.closed, "reported already" in reply.report_error.message) == (1, True)
