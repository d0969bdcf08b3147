"""Jobs that learn from rewards, on replicas that share a real PostgreSQL."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import reflexd
from harness import wait_for
from learning_support import (
    BOUNDS,
    EPISODE_STEPS,
    ROBOTS,
    Aiming,
    assert_learned,
    ended,
    feed,
    is_over,
    network,
)

SETTINGS = {
    "ppo": {"steps": 6144, "steps_per_round": 512},
    "sac": {"steps": 4096, "batch_size": 32, "updates_per_step": 0.25},
}


@pytest.fixture
def pair(serve, database):
    """Two replicas, each with a client."""
    store = database.create()
    with contextlib.ExitStack() as stack:
        servers = [serve("--store", store, "--drain=0s") for _ in range(2)]
        for server in servers:
            server.client = stack.enter_context(reflexd.Client(server.address))
        yield servers


def start(leader, follower, algorithm, **settings):
    """Returns once the follower has the job's weights too."""
    settings |= SETTINGS[algorithm] | BOUNDS
    job = leader.client.learn(
        "aim", algorithm, description=network(), gamma=0.5, **settings
    )
    wait_for("the weights", lambda: follower.events("weights_followed"))
    return job


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_a_simulator_on_another_replica_teaches_the_job(pair, algorithm):
    leader, follower = pair
    job = feed(follower.client, start(leader, follower, algorithm))
    assert_learned(follower.client, job)
    assert job.progress.episodes == job.total_steps // EPISODE_STEPS
    assert job.progress.masked_steps < job.total_steps // 4
    assert not follower.events("job_started")


def test_the_steps_of_both_replicas_count(pair):
    job = start(*pair, "ppo")

    def play(index):
        with Aiming(pair[index].client, f"sim{index}", seed=index) as robots:
            robots.play(job.total_steps // 2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(play, range(2)))
    job = ended(pair[0].client, job)
    assert_learned(pair[1].client, job)
    assert job.progress.episodes == job.total_steps // EPISODE_STEPS


@pytest.mark.parametrize(("algorithm", "how"), [("sac", "kill"), ("ppo", "stop")])
def test_a_job_survives_the_loss_of_its_replica(pair, algorithm, how):
    leader, follower = pair
    job = start(leader, follower, algorithm, checkpoint_every=1024)
    training = follower.client.training
    with Aiming(follower.client) as robots:
        robots.play(2048 + 3 * ROBOTS)
        wait_for("a checkpoint", lambda: training.get(job).checkpoint_step >= 2048)
        getattr(leader, how)()
        robots.play_until("the end", lambda: is_over(follower.client, job))
    job = training.get(job)
    assert_learned(follower.client, job)
    (resumed,) = follower.events("job_started")
    assert resumed["step"] >= 2048
    if algorithm == "sac":
        (notice,) = [text for text in job.notices if "in its buffer" in text]
        assert int(notice.split()[-5]) >= 2048
