"""PPO goes on from what the trainers made, with their noise and their critics."""

import json

import numpy as np
import pytest

from harness import PATIENCE, corpus
from learning_support import ended
from reflexd import v1
from reflexd.convert._cli import main

ROBOTS, STEPS = 4, 48
NO_NOISE = {"action_min": -9, "action_max": 9, "noise": 0.05}


@pytest.mark.parametrize(
    ("name", "settings", "notice"),
    [
        ("torch/made_sb3_ppo", {}, None),
        ("torch/made_rsl_mlp", {}, None),
        ("torch/made_rsl_gru", {}, "has a memory of its own"),
        ("torch/made_sb3_sac", {}, "is no function of the observation alone"),
        ("robots/unitree_gym_g1", NO_NOISE, None),
        ("robots/mjlab_anymal_embedded", NO_NOISE, None),
    ],
)
def test_ppo_starts_from_it(client, upload, tmp_path, name, settings, notice):
    folder = corpus(f"convert/{name}")
    case = json.loads((folder / "case.json").read_text())
    words = [str(folder / x) if (folder / x).is_file() else x for x in case["convert"]]
    assert main([*words, "-o", str(tmp_path / "policy.onnx")]) == 0
    model = upload(tmp_path / "policy.onnx")
    recorded = (np.reshape(x["data"], x["shape"]) for x in case["inputs"].values())
    ports = [port.name for port in client.models.get(model).inputs]
    inputs = dict(zip(ports, recorded, strict=True))

    job = client.learn(model, "ppo", ROBOTS * STEPS, steps_per_round=32, **settings)
    options = {"explore": True, "simulated": True, "timeout": PATIENCE}
    with client.vector_session(model, ROBOTS, **options) as robots:
        for step in range(STEPS + 1):
            actions = robots.step(
                {
                    port: x[step % len(x), np.arange(ROBOTS) % x.shape[1]]
                    for port, x in inputs.items()
                }
            )
            robots.report(actions.reshape(ROBOTS, -1)[:, 0])
    job = ended(client, job)
    assert job.state == v1.JOB_STATE_SUCCEEDED, job.error
    assert job.progress.masked_steps == 0
    about_critics = [text for text in job.notices if "critic" in text]
    assert [notice in text for text in about_critics] == ([True] if notice else [])

    version = job.published[0].version
    before, after = (client.evaluate(model, inputs, version=v) for v in (1, version))
    assert np.isfinite(after).all() and not np.array_equal(before, after)
