"""What exploring robots meet when their job starts or ends."""

import grpc
import pytest

import reflexd
from any_robot import KINDS, robot_on
from harness import PATIENCE
from learning_support import BOUNDS, ROBOTS, Aiming, linear, right_side
from reflexd import v1

REFUSED = "FAILED_PRECONDITION"


@pytest.fixture
def client(client):
    """Its model "aim" gives two logits."""
    client.models.upload("aim", linear(0, 0))
    yield client
    for job in client.training.list():
        if job.state == v1.JOB_STATE_RUNNING:
            client.training.cancel(job)
        client.training.delete(job)
    client.models.delete("aim", force=True)


def learn_to_choose(client):
    return client.learn("aim", "ppo", 10**6, discrete=True)


def test_an_exploring_session_keeps_its_kind_of_action(server, client):
    def assert_refused(robots, cause):
        for _ in range(2):
            with pytest.raises(reflexd.FailedPreconditionError, match=cause):
                robots.policy.step(robots.targets)
            robots.policy.reset()

    early, abandoned = Aiming(client, "early"), Aiming(client, "sim", seed=1)
    for robots in (early, abandoned):
        assert robots.policy.step(robots.targets).shape == (ROBOTS, 2)
    job = learn_to_choose(client)
    assert_refused(early, "job has started")

    robots = Aiming(client, "sim", reward=right_side)
    robots.play(3 * ROBOTS)
    client.training.cancel(job)
    assert_refused(robots, "ended without activating")
    client.training.resume(job)
    robots.play(3 * ROBOTS)

    client.training.cancel(job)
    client.training.delete(job)
    server.kill()
    server.start()
    assert_refused(robots, "ended without activating")
    with Aiming(client, "new") as robots:
        assert robots.policy.step(robots.targets).shape == (ROBOTS, 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("resets", [False, True])
def test_so_does_a_lost_one_that_never_reports(server, client, kind, resets):
    def step_when_lost(robot, id):
        assert client.close_sessions("aim", [id]) == 1
        if resets:
            robot.reset()
        return robot.step([0.5])

    with (
        robot_on(kind, server.address, "aim", "early", explore=True) as early,
        robot_on(kind, server.address, "aim", "late", explore=True) as late,
    ):
        assert early.step([0.5]).size == 2
        job = learn_to_choose(client)
        assert step_when_lost(early, "early") == REFUSED
        assert late.step([0.5]).size == 1
        assert step_when_lost(late, "late").size == 1
        client.training.cancel(job)
        assert step_when_lost(late, "late") == REFUSED
        assert early.step([0.5]).size == 2


def raw_step(stub, number, **fields):
    request = v1.EvaluateStepRequest(
        model="aim",
        sessions=["raw"],
        steps=[number],
        inputs=[v1.Tensor(values=[0.5])],
        explore=True,
        return_states=True,
        **fields,
    )
    return stub.EvaluateStep(request, timeout=PATIENCE)


def report_on(reply):
    return v1.Report(steps=reply.steps, versions=reply.versions, rewards=[1])


WAYS_BACK = {
    "token": lambda last: {"states": last.states},
    "token and mark": lambda last: {"states": last.states, "marks": last.marks},
    "report": lambda last: {"resets": [True], "reports": [report_on(last)]},
    "last_version": lambda last: {"resets": [True], "last_version": last.versions[0]},
}


@pytest.mark.parametrize("way", WAYS_BACK.values(), ids=WAYS_BACK)
def test_so_does_a_raw_client_whose_session_is_lost(server, client, way):
    def go_on_from(last):
        client.close_sessions("aim", ["raw"])
        return raw_step(stub, 1, **way(last))

    with server.inference() as stub:
        logits = raw_step(stub, 0)
        job = learn_to_choose(client)
        with pytest.raises(grpc.RpcError, match="job has started"):
            go_on_from(logits)
        index = raw_step(stub, 0)
        assert len(go_on_from(index).outputs[0].values) == 1
        client.training.cancel(job)
        with pytest.raises(grpc.RpcError, match="ended without activating"):
            go_on_from(index)
        assert len(go_on_from(logits).outputs[0].values) == 2


def test_a_stale_session_does_not_vouch_for_a_robot_with_a_token(server, client):
    job = learn_to_choose(client)
    with server.inference() as stub:
        index = raw_step(stub, 0)
        client.training.cancel(job)
        client.close_sessions("aim", ["raw"])
        assert len(raw_step(stub, 0).outputs[0].values) == 2
        with pytest.raises(grpc.RpcError, match="ended without activating"):
            raw_step(stub, 1, states=index.states)


@pytest.mark.parametrize("carrier", ["step", "close"])
def test_a_report_after_the_jobs_end_is_recorded_whole(client, carrier):
    client.models.update("aim", record=True)
    job = client.learn("aim", "ppo", 10**6, **BOUNDS)
    with client.session("aim", explore=True, timeout=PATIENCE) as robot:
        robot.step([0.5])
        client.training.cancel(job)
        robot.report(3, truncated=True, final_observation=[0.25], executed=[1, -1])
        if carrier == "step":
            robot.step([0.75])
    arrays = client.training.download_recording("aim").arrays
    assert arrays["version"][0] == job.exploring_version
    assert (arrays["reward"][0], arrays["final_index"][0]) == (3, 0)
    assert arrays["final_target"].tolist() == [[0.25]]
    assert arrays["executed"][0].tolist() == [1, -1]
