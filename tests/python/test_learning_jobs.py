"""Jobs that learn from rewards, on one server."""

import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from harness import PATIENCE, emulated_gpu, wait_for
from learning_support import (
    BOUNDS,
    EPISODE_STEPS,
    LEARNED,
    ROBOTS,
    Aiming,
    assert_learned,
    closeness,
    ended,
    feed,
    is_over,
    linear,
    network,
    plain_return,
    right_side,
)
from reflexd import v1

HELD = 'reflexd_held_steps_total{model="aim"}'
PPO = {"steps_per_round": 512, "gamma": 0.5}
SAC = {"batch_size": 32, "updates_per_step": 0.25, "gamma": 0.5}
# A job that keeps its parent's weights, all but their last bits.
STILL = BOUNDS | PPO | {"learning_rate": 1e-9, "noise": 0.1}


@pytest.fixture
def client(server):
    with reflexd.Client(server.address) as client:
        yield client
        for job in client.training.list():
            if job.state == v1.JOB_STATE_RUNNING:
                client.training.cancel(job)
            client.training.delete(job)
        for model in client.models.list():
            client.models.delete(model.name, force=True)


def from_scratch(client, algorithm, steps, **settings):
    usual = BOUNDS | (PPO if algorithm == "ppo" else SAC) | {"description": network()}
    return client.learn("aim", algorithm, steps, **(usual | settings))


def has_notice(client, job, text):
    return any(text in notice for notice in client.training.get(job).notices)


def assert_held(client, job, reason):
    assert job.state == v1.JOB_STATE_SUCCEEDED, job.error
    (published,) = job.published
    assert not published.active
    assert reason in published.held_because
    assert client.models.get("aim").active_version != published.version


@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 6144), ("sac", 4096)])
def test_it_learns_from_each_report_once(client, algorithm, steps):
    job = from_scratch(client, algorithm, steps)
    assert has_notice(client, job, "It created the model")
    with Aiming(client) as robots:
        robots.play(steps)
    job = ended(client, job)

    assert_learned(client, job)
    progress = job.progress
    assert progress.episodes == steps // EPISODE_STEPS
    assert progress.masked_steps == 0
    assert progress.mean_episode_steps == EPISODE_STEPS
    returns = np.reshape(robots.rewards, (-1, EPISODE_STEPS, ROBOTS)).sum(axis=1)
    assert progress.mean_return == pytest.approx(returns.ravel()[-20:].mean(), rel=1e-4)
    assert progress.updates > 0
    assert job.history[-1].mean_return > job.history[len(job.history) // 8].mean_return


@pytest.mark.parametrize(
    ("algorithm", "memory"), [("ppo", False), ("ppo", True), ("sac", False)]
)
def test_one_simulator_and_one_seed_give_the_same_bits(client, algorithm, memory):
    files = []
    for _ in range(2):
        job = from_scratch(client, algorithm, 2048, description=network(memory=memory))
        job = feed(client, job)
        assert job.progress.masked_steps == 0
        files.append(
            client.models.download("aim", version=job.published[0].version).data
        )
        client.models.delete("aim", force=True)
    assert files[0] == files[1]


def test_it_learns_on_the_emulated_gpu(serve):
    server = serve("--device=cuda", env=emulated_gpu())
    with reflexd.Client(server.address) as client:
        small = {"steps_per_round": 64, "batch_size": 64, "epochs": 1}
        job = feed(client, from_scratch(client, "ppo", 128, **small))
        assert job.state == v1.JOB_STATE_SUCCEEDED, job.error
        assert "cpu" not in job.device_description
        assert job.progress.updates >= 2


def test_a_plain_robot_keeps_its_bits_until_the_job_publishes(client):
    client.models.upload("aim", network(memory=True).encode())
    targets = np.linspace(-1, 1, 256)[:, None]
    with client.session("aim", timeout=PATIENCE) as robot:
        alone = [robot.step(target) for target in targets]

    job = client.learn("aim", "ppo", 4096, **BOUNDS, **PPO)
    with client.session("aim", timeout=PATIENCE) as robot, Aiming(client) as robots:
        beside = []
        for target in targets:
            robots.tick()
            beside.append(robot.step(target))
    assert_array_equal(beside, alone)
    wait_for("a round", lambda: client.training.get(job).progress.updates > 0)


def test_only_simulated_exploring_steps_wait_for_a_round(server, client):
    job = from_scratch(client, "sac", 10**6, updates_per_step=1000)
    with Aiming(client, "real", simulated=False) as real:
        real.play_until("a round", lambda: client.training.get(job).progress.updates)
        real.play(256)
    with Aiming(client, "plain", explore=False) as plain:
        plain.play(256)
    active = client.models.get("aim").active_version
    with Aiming(client, "pinned", version=active) as pinned:
        pinned.play(256)
    assert server.metric(HELD) == 0

    def steps_in_time():
        try:
            with Aiming(client, timeout=1.0) as simulator:
                return simulator.tick() is not None
        except reflexd.DeadlineExceededError:  # The machine has stalled.
            return False

    wait_for("a held step", steps_in_time)
    assert server.metric(HELD) > 0
    assert not is_over(client, job)


def test_a_job_that_is_told_to_finish_counts_every_report(client):
    job = from_scratch(client, "ppo", 10**6)
    with Aiming(client) as robots:
        robots.play(5 * ROBOTS)
    assert client.training.finish(job).progress.step == 5 * ROBOTS


def test_a_job_says_why_it_gets_no_reports(client):
    job = from_scratch(client, "ppo", 4096)
    wait_for("a notice", lambda: has_notice(client, job, "no session explores"))
    with Aiming(client) as robots:
        robots.policy.step(robots.targets)
        wait_for("another", lambda: has_notice(client, job, "report no rewards"))
        robots.play(2 * ROBOTS)
        wait_for("none", lambda: not has_notice(client, job, "no reports"))


def test_robots_that_leave_midway_are_cut_off(client):
    job = from_scratch(client, "ppo", 3 * ROBOTS * 32)
    visits = itertools.count()

    def visit():
        robots = Aiming(client, f"visit-{next(visits)}")
        with robots.policy:
            robots.play(3 * ROBOTS)
        return is_over(client, job)

    wait_for("the job's end", visit, 10 * PATIENCE)
    job = client.training.get(job)
    assert job.progress.episodes == 0
    assert job.progress.masked_steps <= job.total_steps // 3
    assert_held(client, job, "too few episodes")


@pytest.mark.parametrize(
    ("algorithm", "settings", "error"),
    [
        ("sac", {}, "action-min"),
        ("sac", BOUNDS | {"discrete": True}, "(?i)discrete|PPO"),
        ("ppo", {"action_min": [-1, -1], "action_max": [1, 1]}, "2"),
        ("ppo", {"residual": 0.1}, "'residual' means nothing to PPO"),
        ("sac", BOUNDS | {"epochs": 3}, "'epochs' means nothing to SAC"),
        ("ppo", {"gamma": 2}, "gamma"),
    ],
)
def test_a_refusal_changes_nothing(client, algorithm, settings, error):
    with pytest.raises(reflexd.InvalidArgumentError, match=error):
        client.learn("aim", algorithm, 1000, description=network(), **settings)
    assert not client.training.list()
    assert not client.models.list()


def test_a_sample_in_a_loop_refuses_the_job(client):
    layers = [
        {"name": "turn", "type": "loop", "turns": 3},
        {"type": "dense", "out": 1, "inputs": ["turn:1"]},
        {"name": "drawn", "type": "sample", "distribution": "gaussian"},
        {"type": "loop_end", "inputs": ["turn", "drawn"]},
    ]
    file = json.dumps({"seed": 1, "inputs": [{"shape": [1]}], "layers": layers})
    client.models.upload("aim", file.encode())
    with pytest.raises(reflexd.InvalidArgumentError, match="'drawn'.* after the loop"):
        client.learn("aim", "ppo", 1000)


def test_guards_that_do_not_fit_the_learned_action_refuse_the_job(client):
    client.models.upload("aim", linear(-1, 1))
    client.models.update("aim", action_max="5/6")
    with pytest.raises(reflexd.Error, match="action-max"):
        client.learn("aim", "ppo", 1000, discrete=True)
    assert not client.training.list()
    with Aiming(client) as robots:
        assert robots.policy.step(robots.targets).shape == (ROBOTS, 2)


def test_buffers_count_against_the_training_memory(serve):
    with reflexd.Client(serve("--max-training-bytes=30000000").address) as client:
        with pytest.raises(reflexd.ResourceExhaustedError, match="max-training-bytes"):
            from_scratch(client, "sac", 10**8, buffer_steps=10**8)
        assert not client.models.list()
        job = from_scratch(client, "sac", 10**8)
        assert has_notice(client, job, "max-training-bytes")


def test_a_model_has_one_such_job_and_sessions_outlast_it(client):
    first = from_scratch(client, "ppo", 6144)
    with pytest.raises(reflexd.FailedPreconditionError, match=first.id):
        client.learn("aim", "ppo", 1000)
    with Aiming(client) as robots:
        robots.play(2048)
        assert client.training.cancel(first).checkpoint_step > 0
        robots.play(256)
        second = client.learn("aim", "ppo", 10**6)
        robots.play(256)
        with pytest.raises(reflexd.FailedPreconditionError, match=second.id):
            client.training.resume(first)
        client.training.cancel(second)
        client.training.resume(first)
        robots.play_until("the end", lambda: is_over(client, first))
        robots.play(256)
    assert_learned(client, client.training.get(first))


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_huge_reward_stops_the_job_and_no_robot(client, algorithm):
    job = from_scratch(client, algorithm, 10**6)
    with Aiming(client, reward=lambda *both: 1e30 * closeness(*both)) as robots:
        robots.play_until("the end", lambda: is_over(client, job))
        robots.play(256)
    job = client.training.get(job)
    assert job.state == v1.JOB_STATE_DIVERGED
    assert "reward" in job.error
    assert len(client.models.get("aim").versions) == 1


def test_a_deleted_model_fails_its_job(client):
    job = from_scratch(client, "ppo", 10**6)
    client.models.delete("aim", force=True)
    assert "deleted" in ended(client, job).error
    with pytest.raises(reflexd.NotFoundError, match="deleted"):
        client.training.resume(job)
    assert not client.models.list()


def test_an_unchanged_good_policy_becomes_active(client):
    client.models.upload("aim", linear(1))

    def paid(targets, actions):
        """Any noise costs half, so no exploring episode matches a plain one."""
        return np.where(closeness(targets, actions) > -1e-13, 1, 0.5)

    with Aiming(client, explore=False, reward=paid) as served:
        served.play(1024)
    assert np.all(np.equal(served.rewards, 1))
    job = feed(client, client.learn("aim", "ppo", 2048, **STILL), reward=paid)
    assert_learned(client, job)


@pytest.mark.parametrize("allow_worse", [False, True])
def test_worse_returns_hold_the_version(client, allow_worse):
    client.models.upload("aim", linear(1))
    publish = v1.PublishPolicy(allow_worse=allow_worse)
    job = client.learn("aim", "ppo", 2048, publish=publish, **STILL)
    with Aiming(client) as robots:
        robots.play(1024)
        robots.reward = lambda *both: closeness(*both) - 1
        robots.play(1024)
    if allow_worse:
        assert ended(client, job).published[0].active
    else:
        assert_held(client, ended(client, job), "it did worse")


def test_a_new_network_must_match_the_served_version(client):
    client.models.upload("aim", linear(1))
    same_ports = {"description": linear(0).decode()}
    job = feed(client, from_scratch(client, "ppo", 1024, **same_ports))
    assert_held(client, job, "did not start from version")
    with Aiming(client, explore=False) as served:
        served.play(1024)
    job = feed(client, from_scratch(client, "ppo", 1024, **same_ports))
    assert_held(client, job, "it did worse")


def test_the_served_versions_own_description_starts_from_that_version(client):
    with pytest.raises(reflexd.NotFoundError, match="--from"):
        client.learn("aim", "ppo", 6144, **BOUNDS)
    client.models.upload("aim", network().encode())
    job = from_scratch(client, "sac", 4096)
    assert job.parent_version == client.models.get("aim").active_version
    assert_learned(client, feed(client, job))


def test_the_operator_has_the_last_word(client):
    job = from_scratch(client, "ppo", 4096)
    client.models.activate("aim", client.models.get("aim").active_version)
    assert_held(client, feed(client, job), "an operator has activated")


@pytest.mark.parametrize("is_used", [False, True])
def test_logits_become_an_index_only_if_no_robot_reads_them(client, is_used):
    client.models.upload("aim", linear(0, 0))
    with client.session("aim", timeout=PATIENCE) as robot:
        if is_used:
            robot.step([0.5])
        job = client.learn("aim", "ppo", 4096, discrete=True, **PPO)
        job = feed(client, job, reward=right_side)
        if is_used:
            assert_held(client, job, "its ports differ")
            assert robot.step([0.5]).size == 2
        else:
            assert job.published[0].active, job.published[0].held_because
            assert [robot.step([x]).item() for x in (-1, 1)] == [0, 1]


def test_ppo_masks_a_takeover_and_sac_learns_from_it(client):
    def person(targets):
        return np.float32(2 * np.sin(1000 * targets))

    job = from_scratch(client, "ppo", 1024)
    with Aiming(client) as robots:
        robots.play(256, takeover=person)
        robots.play(768)
    assert ended(client, job).progress.masked_steps == 256
    client.models.delete("aim", force=True)

    job = from_scratch(client, "sac", 4096)
    with Aiming(client) as robots:
        robots.play(4096, takeover=person)
    job = ended(client, job)
    assert job.progress.masked_steps == 0
    assert plain_return(client, job.published[0].version) > LEARNED
    assert_held(client, job, "other actions than its own")


def test_sac_learns_from_a_recording(client):
    client.models.upload("aim", linear(0))
    client.models.update("aim", record=True)
    with Aiming(client, explore=False) as robots:
        robots.play(2048, takeover=lambda t: np.float32(2 * np.sin(1000 * t)))
    shown = client.training.download_recording("aim")
    with pytest.raises(reflexd.InvalidArgumentError, match="own steps"):
        client.learn("aim", "ppo", 1000, demonstrations=shown)
    client.models.delete("aim", force=True)

    job = from_scratch(client, "sac", 4096, demonstrations=shown)
    assert has_notice(client, job, "2048 demonstrated steps")
    # The robots themselves only ever try one bad action.
    with Aiming(client) as robots:
        robots.play(4096, takeover=lambda t: np.full(t.shape, 2, np.float32))
    job = ended(client, job)
    assert plain_return(client, job.published[0].version) > 2 * LEARNED


def test_sac_keeps_its_latest_steps_through_a_cancel_and_a_restart(serve):
    server = serve()
    with reflexd.Client(server.address) as client:
        job = from_scratch(client, "sac", 10**6)
        with Aiming(client, "first") as robots:
            robots.play(128)
        client.training.resume(client.training.cancel(job))
        assert has_notice(client, job, "with 128 steps in its buffer")
        with Aiming(client, "second") as robots:
            robots.play(128)
    with reflexd.Client(server.restart().address) as client:
        assert has_notice(client, job, "with 256 steps in its buffer")


@pytest.mark.parametrize(
    ("algorithm", "steps", "memory"), [("ppo", 8192, True), ("sac", 4096, False)]
)
def test_a_job_survives_a_kill(serve, algorithm, steps, memory):
    server = serve()
    with reflexd.Client(server.address) as client:
        start = {"description": network(memory=memory), "checkpoint_every": 1024}
        job = from_scratch(client, algorithm, steps, **start)
        client.models.update("aim", record=True)
        with Aiming(client) as robots:
            robots.play(2048 + 3 * ROBOTS)
            wait_for("a save", lambda: client.training.get(job).checkpoint_step >= 2048)
            client.training.download_recording("aim")  # It waits for the log.
            server.kill()
            server.start()
            assert client.training.get(job).progress.step >= 2048
            assert (algorithm == "sac") == has_notice(client, job, "in its buffer")
            assert not has_notice(client, job, "with 0 steps")
            robots.play_until("the end", lambda: is_over(client, job))
        assert_learned(client, client.training.get(job))

    def has_steps():
        return any(server.data_dir.rglob("*exploration*/*"))

    wait_for("the steps to be discarded", lambda: not has_steps())
