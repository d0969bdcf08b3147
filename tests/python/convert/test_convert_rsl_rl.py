"""Checkpoints that rsl_rl's own runners make, against their inference policies."""

import contextlib
import copy
import functools
import sys

import numpy as np
import pytest
import torch
import yaml
from convert_support import (
    ROBOTS,
    assert_refused,
    assert_samples_like,
    assert_serves,
    attachment,
    crowd,
    explored,
    noise,
    observations,
    shake,
)
from tensordict import TensorDict

import reflexd
from harness import ROOT

WIDTH, CRITIC_WIDTH, ACTIONS = 7, 9, 3
RELEASES = {2: "2.3.3", 3: "3.3.0", 4: "4.0.1", 5: "5.5.2"}


@contextlib.contextmanager
def release(major):
    """Imports that release's runners. The newest is the one that is installed."""

    def forget():
        names = [name for name in sys.modules if name.split(".")[0] == "rsl_rl"]
        return {name: sys.modules.pop(name) for name in names}

    others = forget()
    with pytest.MonkeyPatch.context() as patch:
        # Release 2 overwrites this method with False.
        patch.setattr(
            torch.distributions.Normal, "set_default_validate_args", lambda _: None
        )
        if major in RELEASES:
            patch.syspath_prepend(ROOT / f".tools/trainers/rsl_rl-{RELEASES[major]}")
        try:
            import rsl_rl.runners

            assert ("rsl_rl-" in rsl_rl.__file__) == (major in RELEASES)
            yield rsl_rl.runners
        finally:
            forget()
            sys.modules.update(others)


def grouped(policy, critic):
    return TensorDict({"policy": policy, "critic": critic}, [len(policy)])


class Task:
    num_envs, num_actions, max_episode_length, device, cfg = 8, ACTIONS, 20, "cpu", {}

    def __init__(self, major):
        self.major = major
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)

    def get_observations(self):
        state = torch.randn(self.num_envs, CRITIC_WIDTH) * 2 + 0.5
        state[:, 2] = -1  # Here the epsilon is all of the divisor.
        policy = state[:, :WIDTH]
        if self.major == 2:
            return policy, {"observations": {"critic": state, "teacher": state}}
        return grouped(policy, state)

    def step(self, actions):
        seen = self.get_observations()
        seen, extras = seen if self.major == 2 else (seen, {"final_obs": seen})
        dones = (torch.rand(self.num_envs) < 0.1).long()
        return seen, -actions.square().sum(1), dones, extras


def configuration(
    major,
    activation="elu",
    normalize=True,
    rnn=None,
    layers=1,
    algorithm="PPO",
    **actor,
):
    """As each release wants it. `actor` has further settings of the actor's."""
    distills = algorithm == "Distillation"
    roles = ("student", "teacher") if distills else ("actor", "critic")
    memory = (
        {"rnn_type": rnn, "rnn_hidden_dim": 10, "rnn_num_layers": layers} if rnn else {}
    )
    settings = {
        "num_steps_per_env": 8,
        "save_interval": 100,
        "obs_groups": {
            "policy" if major < 4 else roles[0]: ["policy"],
            roles[1]: ["critic"],
        },
        "algorithm": {"class_name": algorithm, "num_learning_epochs": 1},
    }
    if algorithm == "SAC":
        settings["algorithm"] = {
            "class_name": "SAC",
            "num_updates": 2,
            "batch_size": 16,
            "num_warmup_transitions": 16,
            "replay_buffer_capacity": 1000,
        }
    elif distills:
        settings["algorithm"]["gradient_length"] = 4
    if major < 4:
        kind = ("StudentTeacher" if distills else "ActorCritic") + "Recurrent" * bool(
            rnn
        )
        policy = {"class_name": kind, "activation": activation, **memory, **actor}
        for role in roles:
            policy[f"{role}_hidden_dims"] = [16, 12]
            if major == 3:
                policy[f"{role}_obs_normalization"] = normalize
        return settings | {
            "policy": policy,
            "empirical_normalization": normalize and major == 2 or None,
        }
    model = {
        "class_name": "RNNModel" if rnn else "MLPModel",
        "hidden_dims": (16, 12),
        "activation": activation,
        "obs_normalization": normalize,
        **memory,
    }
    noisy = (
        {"stochastic": True}
        if major == 4
        else {"distribution_cfg": {"class_name": "GaussianDistribution"}}
    )
    settings[roles[0]] = model | noisy | actor
    settings[roles[1]] = model | {"activation": "tanh"}
    if algorithm == "SAC":
        settings["critic"]["class_name"] = "QMLPModel"
    return settings


def train(major, settings, folder):
    """Returns the runner, with its policy saved as `folder`/model_1.pt."""
    (folder / "params").mkdir()
    (folder / "params/agent.yaml").write_text(yaml.dump(settings))
    algorithm = settings["algorithm"]["class_name"]
    kind = {
        "PPO": "OnPolicy",
        "SAC": "OffPolicy",
        "Distillation": "Distillation" if major > 2 else "OnPolicy",
    }
    with release(major) as runners:
        runner = getattr(runners, f"{kind[algorithm]}Runner")(
            Task(major), copy.deepcopy(settings), str(folder)
        )
        runner.git_status_repos = getattr(
            runner, "logger", runner
        ).git_status_repos = []
        networks = runner.alg.policy if major < 4 else runner.alg.get_policy()
        networks.loaded_teacher = runner.alg.teacher_loaded = True
        runner.learn(2)
        with torch.inference_mode():
            shake(networks)
        runner.save(str(folder / "model_1.pt"))
    return runner


def infer(major, runner, inputs, samples=False):
    policy = runner.get_inference_policy()
    with torch.inference_mode():
        for part in (runner.alg.policy if major < 4 else policy).modules():
            for name in ("hidden_state", "hidden_states"):
                if hasattr(part, name):
                    setattr(part, name, None)
        steps = torch.tensor(inputs)
        if samples and major == 2:
            policy, steps = runner.alg.policy.act, runner.obs_normalizer(steps)
        elif samples and major == 3:
            policy = runner.alg.policy.act
        elif samples:
            policy = functools.partial(policy, stochastic_output=True)
        return np.array([policy(x if major == 2 else grouped(x, x)) for x in steps])


def seen():
    inputs = observations(WIDTH)
    inputs[..., 2] = -1 + inputs[..., 2] / 1000
    return inputs


def distribution(name, **settings):
    return {"distribution_cfg": {"class_name": f"{name}Distribution", **settings}}


RESIDUAL = {
    "network_cfg": {"class_name": "ResidualMLP", "hidden_dim": 8, "num_blocks": 2}
}
ACTIVATIONS = "selu relu crelu lrelu tanh sigmoid softplus gelu swish mish identity"
CASES = [
    (2, {}),
    (2, {"normalize": False, "activation": "relu"}),  # The layout of release 1.
    (2, {"rnn": "lstm", "noise_std_type": "log"}),
    (2, {"rnn": "gru", "algorithm": "Distillation"}),
    (3, {}),
    (3, {"rnn": "gru", "layers": 2, "noise_std_type": "log"}),
    (3, {"state_dependent_std": True}),
    (3, {"rnn": "lstm", "algorithm": "Distillation"}),
    (4, {"rnn": "lstm"}),
    (4, {"state_dependent_std": True, "noise_std_type": "log"}),
    (5, {"rnn": "gru"}),
    (5, distribution("Beta", action_range=(-2.0, 3.0))),
    *((6, {"activation": name}) for name in ACTIVATIONS.split()),
    (6, {"rnn": "lstm", "layers": 2, "normalize": False}),
    (6, distribution("Gaussian", std_type="log")),
    (6, distribution("HeteroscedasticGaussian")),
    (6, {"algorithm": "Distillation"}),
    (
        6,
        {
            "network_cfg": {
                "class_name": "MLP",
                "hidden_dims": [5, -1],
                "activation": "relu",
                "last_activation": "tanh",
            }
        },
    ),
    (6, {"algorithm": "SAC", **distribution("SquashedGaussian")}),
    (
        6,
        {
            "algorithm": "SAC",
            **RESIDUAL,
            **distribution("SquashedGaussian", action_range=([-1, 0, 2], [1, 4, 3])),
        },
    ),
]


@pytest.mark.parametrize("major, choices", CASES, ids=str)
def test_a_run_matches_its_inference_policy(major, choices, client, upload, tmp_path):
    runner = train(major, configuration(major, **choices), tmp_path)
    name = upload(tmp_path / "model_1.pt")
    assert_serves(client, name, seen(), infer(major, runner, seen()), atol=2e-4)
    many = crowd(seen())
    if "Beta" in str(choices):
        assert "beta" in client.models.get(name).noise.notice
    else:
        expected = infer(major, runner, many[None], samples=True)[0]
        assert_samples_like(client, name, many, expected)
    info = client.models.get(name)
    if choices.get("normalize", True):
        assert float(info.layers[0].options["running_rows"]) > 0
    has_critic = "reflexd.attachment.critic" in info.metadata
    assert has_critic == (choices.get("algorithm") != "Distillation"), info.notices


@pytest.mark.parametrize("major", [2, 3, 6])
def test_the_critic_and_the_noise_are_kept(major, client, upload, tmp_path):
    runner = train(major, configuration(major, rnn="gru"), tmp_path)
    name, states = upload(tmp_path / "model_1.pt"), observations(CRITIC_WIDTH)
    infer(major, runner, seen())  # It also clears the memories.
    with torch.inference_mode():
        steps = torch.tensor(states)
        if major == 2:
            values = [
                runner.alg.policy.evaluate(runner.privileged_obs_normalizer(x))
                for x in steps
            ]
        else:
            critic = runner.alg.policy.evaluate if major == 3 else runner.alg.critic
            if major == 6:
                critic.reset()
            values = [critic(grouped(x, x)) for x in steps]
    expected = np.array(values).reshape(-1, ROBOTS, 1)
    assert_serves(client, upload(attachment(client, name, "critic")), states, expected)
    std = (
        runner.alg.policy.std if major < 4 else runner.alg.actor.distribution.std_param
    )
    assert noise(client, name) == {"distribution": "gaussian", "std": std.tolist()}
    actions = explored(client, name, crowd(seen()))
    np.testing.assert_allclose(actions.std(0), std.tolist(), rtol=0.08)
    assert [port.name for port in client.models.get(name).inputs] == ["input"]


def test_the_activation_is_never_guessed(client, upload, tmp_path):
    settings = configuration(6, activation="relu")
    runner = train(6, settings, tmp_path)
    path, own = tmp_path / "model_1.pt", tmp_path / "params/agent.yaml"
    assert_refused(path, "agent.yaml' says 'relu'", tmp_path, activation="elu")
    (tmp_path / "old.yaml").write_text(yaml.dump(configuration(6, activation="tanh")))
    assert_refused(path, "both fit it, but differ", tmp_path)
    expected = infer(6, runner, seen())
    assert_serves(client, upload(reflexd.convert(path, config=own)), seen(), expected)

    (tmp_path / "old.yaml").unlink()
    own.write_text(yaml.dump(configuration(6, hidden_dims=[64])))
    assert_refused(path, r"another run's.*\[64\].*--activation", tmp_path)
    own.write_text("actor:\n  activation: [relu\n")
    assert_refused(path, "agent.yaml' cannot be read .line", tmp_path)
    own.unlink()
    assert_refused(path, "--activation", tmp_path)
    assert_refused(path, "'rellu' is not known", tmp_path, activation="rellu")
    assert_serves(
        client, upload(reflexd.convert(path, activation="ReLU")), seen(), expected
    )


def test_release_3_needs_no_configuration_for_its_noise(client, upload, tmp_path):
    runner = train(3, configuration(3, state_dependent_std=True), tmp_path)
    file = reflexd.convert(tmp_path / "model_1.pt", config="none", activation="elu")
    assert_serves(client, upload(file), seen(), infer(3, runner, seen()))


@pytest.mark.parametrize("major", [2, 3, 6])
def test_a_normalizer_is_never_lost(major, tmp_path):
    train(major, configuration(major), tmp_path)
    path, role = tmp_path / "model_1.pt", "model" if major < 4 else "actor"
    weights = torch.load(path)[f"{role}_state_dict"]
    bare = {f"{role}_state_dict": {k: x for k, x in weights.items() if "norm" not in k}}
    torch.save(bare, path)
    assert_refused(path, "agent.yaml' says that it was trained with one", tmp_path)
    alone, statistics = {"config": "none", "activation": "elu"}, {"mean": torch.ones(7)}
    torch.save(bare | {"obs_normalizer": statistics}, path)
    assert_refused(path, "'obs_normalizer' seems to be a normalizer", tmp_path, **alone)
    torch.save(bare | {"amp_normalizer": statistics}, path)
    assert reflexd.convert(path, **alone)


def test_isaac_labs_clip_is_kept(client, upload, tmp_path):
    runner = train(3, configuration(3) | {"clip_actions": 0.5}, tmp_path)
    expected = infer(3, runner, seen()).clip(-0.5, 0.5)
    assert_serves(client, upload(tmp_path / "model_1.pt"), seen(), expected)


def test_a_head_that_the_file_leaves_open_is_asked_for(client, upload, tmp_path):
    runner = train(6, configuration(6, **distribution("Beta")), tmp_path)
    path, alone = tmp_path / "model_1.pt", {"config": "none", "activation": "elu"}
    assert_refused(path, "--distribution", tmp_path, **alone)
    file = reflexd.convert(path, distribution="beta", **alone)
    assert_serves(client, upload(file), seen(), infer(6, runner, seen()))


@pytest.mark.parametrize("choices", [{"rnn": "lstm"}, RESIDUAL], ids=str)
def test_the_runners_own_torchscript(choices, client, upload, tmp_path):
    runner = train(6, configuration(6, **choices), tmp_path)
    expected = infer(6, runner, seen())
    runner.alg.get_policy().reset()
    runner.export_policy_to_jit(str(tmp_path), "policy.pt")
    assert_serves(client, upload(tmp_path / "policy.pt"), seen(), expected, atol=2e-4)
