"""`reflexctl learn` and `Client.learn`, and how jobs that learn are shown."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest

import reflexd
from harness import BIN, PATIENCE, background, program, run, wait_for
from manual_pages import blocks, commands, shows
from reflexd import v1

POLICY = {
    "inputs": [{"name": "x", "shape": [1]}],
    "seed": 1,
    "layers": [
        {"type": "dense", "out": 8, "activation": "tanh"},
        {"type": "dense", "out": 2},
    ],
}
BOUNDS = "--action-min", "-1", "--action-max", "1"
ROWS = 8


@pytest.fixture
def model(client, request):
    name = "".join(filter(str.isalnum, request.node.name))[-50:]
    client.models.upload(name, json.dumps(POLICY).encode())
    return name


def play(client, model, steps, explore=True):
    """Episodes of four steps, which reward actions near 0.5."""
    seen = np.ones((ROWS, 1))
    with client.vector_session(
        model, ROWS, timeout=PATIENCE, explore=explore, simulated=True
    ) as robots:
        for step in range(steps // ROWS):
            rewards = -np.square(robots.step(seen) - 0.5).sum(axis=1)
            robots.report(rewards, terminated=np.full(ROWS, step % 4 == 3))


def learning(server, model, *options):
    words = "--server", server.address, "learn", model, "--algorithm=ppo", *BOUNDS
    return [program("reflexctl"), *words, *options]


def started_job(client, model):
    return wait_for("the job", lambda: client.training.list(model))[-1]


def test_the_options_reach_the_job(server, client, model):
    printed = server.ctl(
        *("learn", model, "--algorithm", "sac", "--steps", "500", "--json", "--detach"),
        *("--action-min", "-1/-.5", "--action-max=2,1e0", "--residual", ".25"),
        *("--gamma", "0.9", "--seed", "3", "--noise", "0.1", "--batch-size", "16"),
        *("--learning-rate", "1e-4", "--buffer-steps", "400", "--device", "cpu"),
        "--hold",
    ).stdout
    job = client.training.get(json.loads(printed)["id"])
    assert job.state == v1.JOB_STATE_RUNNING and job.total_steps == 500
    assert job.settings.learning == v1.LearningSettings(
        algorithm=v1.ALGORITHM_SAC,
        action_min=[-1, -0.5],
        action_max=[2, 1],
        residual=[0.25],
        gamma=0.9,
        noise=0.1,
        buffer_steps=400,
    )
    settings = job.settings
    assert (settings.seed, settings.batch_size, settings.learning_rate) == (3, 16, 1e-4)
    assert settings.publish.hold
    client.training.cancel(job)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--steps 9", 2, "--algorithm"),
        ("--algorithm ppo", 2, "--steps"),
        ("--algorithm dqn --steps 9", 2, "dqn"),
        ("--algorithm ppo --steps 0", 2, "1 or more"),
        ("--algorithm ppo --steps 9 --action-min -1//1", 2, "not a finite number"),
        ("--algorithm ppo --steps 9 --action-max nan", 2, "not a finite number"),
        ("--algorithm ppo --steps 9 --from absent.json", 1, "absent.json"),
        ("--algorithm sac --steps 9", 1, "--action-min"),
        ("--algorithm sac --steps 9 --action-min 0/0/0 --action-max 1", 1, "3"),
    ],
)
def test_a_mistake_starts_no_job(server, client, model, options, status, cause):
    result = server.ctl("learn", model, *options.split(), check=False)
    assert result.returncode == status and cause in result.stderr
    assert client.training.list(model) == []


def test_it_draws_the_return_and_says_what_became_active(
    server, client, model, tmp_path
):
    log = tmp_path / "log"
    command = learning(server, model, "--steps=8192", "--steps-per-round=256")
    with background(command, log) as process:
        job = started_job(client, model)
        play(client, model, 4096)
        wait_for("a return", lambda: client.training.get(job).progress.episodes)
        top = json.loads(server.ctl("top", model, "--json", "--interval=100ms").stdout)
        assert job.id in server.ctl("top", "--interval=100ms").stdout
        play(client, model, 4096)
        assert process.wait(PATIENCE) == 0
    (shown,) = top["learning"]
    assert (shown["job"], shown["total_steps"]) == (job.id, 8192)
    assert shown["mean_return"] < 0 < shown["episodes"]

    printed = log.read_text()
    assert re.search(r"\|.*\*.*\n +return \+-+\n", printed)
    assert re.search(r"succeeded at step 8192 of 8192, return -\S+ after \d+ ", printed)
    assert "as version 2 (active)" in printed
    header, row = server.ctl("job", "list", model).stdout.splitlines()
    mean_return = client.training.get(job).progress.mean_return
    assert header.split()[-1] == "RETURN"
    assert float(row.split()[-1]) == pytest.approx(mean_return, 1e-3)


def test_it_says_why_a_version_is_held(server, client, model, tmp_path):
    log = tmp_path / "log"
    with background(learning(server, model, "--steps=256"), log) as process:
        job = started_job(client, model)
        client.models.upload(model, json.dumps(POLICY | {"seed": 2}).encode())
        play(client, model, 256)
        assert process.wait(PATIENCE) == 1
    because = client.training.get(job).published[-1].held_because
    assert because and because in log.read_text()
    assert f"reflexctl activate {model} 3" in log.read_text()


def test_on_a_terminal_it_tells_of_silence_draws_and_cancels(server, client, model):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = learning(server, model, "--steps=1000000", "--steps-per-round=64")
    shown = bytearray()

    def has_shown(text):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        try:
            wait_for("the notice", lambda: has_shown(b"getting no reports"))
            wait_for("the curve", lambda: play(client, model, 64) or has_shown(b"+---"))
            process.send_signal(signal.SIGINT)
            wait_for("its end", lambda: has_shown(b"reflexctl job resume"))
        finally:
            process.kill()
    os.close(ours)
    os.close(theirs)
    assert b"learning [" in shown
    assert client.training.list(model)[0].state == v1.JOB_STATE_CANCELLED


def test_demonstrations_go_with_the_job(server, connect, client, model, tmp_path):
    client.models.update(model, record=True)
    play(client, model, 64, explore=False)
    path = tmp_path / "shown.npz"
    server.ctl("recording", model, "-o", path)
    sac = "learn", model, "--algorithm=sac", "--steps=32", f"--demonstrations={path}"
    python = connect(server.address)

    server.ctl(*sac, "--gamma=7", check=False)
    with pytest.raises(reflexd.InvalidArgumentError):
        python.learn(model, "sac", 32, demonstrations=path, gamma=7)
    assert client.training.list_datasets() == []

    for start in (
        lambda: server.ctl(*sac, *BOUNDS, "--detach").stdout.strip(),
        lambda: python.learn(
            model, "sac", 32, demonstrations=path, action_min=-1, action_max=[1, 1]
        ),
    ):
        job = client.training.get(start())
        (dataset,) = client.training.list_datasets()
        assert job.dataset == dataset.id
        assert {"x", "reward", "executed"} <= {array.name for array in dataset.arrays}
        play(client, model, 32)
        python.training.wait(job)
        wait_for("the dataset to go", lambda: not client.training.list_datasets())


def test_python_names_a_wrong_setting(client, model):
    with pytest.raises(ValueError, match="one of ppo, sac"):
        client.learn(model, "dqn", 9)
    with pytest.raises(TypeError, match="no setting 'gama'"):
        client.learn(model, "ppo", 9, gama=0.9)
    with pytest.raises(ValueError, match="1 or more"):
        client.learn(model, "ppo", 0)


def test_the_guide(serve, tmp_path, monkeypatch):
    """Follows docs/learning.md, but with at most 2,000 steps for a job."""
    server = serve()
    monkeypatch.setenv("REFLEXD_SERVER", server.address)
    monkeypatch.setenv("PATH", f"{BIN}:/usr/bin:/bin")
    monkeypatch.chdir(tmp_path)
    names, ran = {}, 0
    for language, text in blocks("docs/learning.md"):
        if language == "json":
            (tmp_path / "policy.json").write_text(text)
        elif language == "python":
            exec(re.sub(r"\b\d+_000\b", "2_000", text), names)
        elif language == "console":
            for command, promised in commands(text):
                brief = re.sub(r"--steps \d+", "--steps 2000", command)
                printed = run("bash", "-c", f"exec 2>&1\n{brief}").stdout
                assert shows(promised, printed, None), f"$ {command}\n{printed}"
                ran += 1
    jobs = names["client"].training.list()
    assert ran and {job.model for job in jobs} == {"balance", "swing"}
    names["client"].close()


def test_a_model_file_is_no_description(server, tmp_path):
    path = tmp_path / "policy.onnx"
    path.write_bytes(b"\x08\x08\x12\x00")
    options = ["--algorithm=ppo", "--steps=100", f"--from={path}"]
    result = server.ctl("learn", "walk", *options, check=False)
    assert result.returncode == 1
    assert "upload it and leave out --from" in result.stderr
