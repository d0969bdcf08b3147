"""Checkpoints that rl_games' own agents make, against its players."""

import copy

import numpy as np
import pytest
import torch
import yaml
from convert_support import (
    assert_refused,
    assert_samples_like,
    assert_serves,
    attachment,
    crowd,
    noise,
    observations,
    shake,
)
from gymnasium import spaces
from rl_games.common import env_configurations, vecenv
from rl_games.torch_runner import Runner

import reflexd

WIDTH, STATE_WIDTH, ENVS = 7, 9, 4
UNIT = spaces.Box(-1, 1, (3,))


class Task(vecenv.IVecEnv):
    def __init__(self, actions, is_asymmetric):
        self.actions, self.is_asymmetric = actions, is_asymmetric

    def get_env_info(self):
        seen, state = (spaces.Box(-np.inf, np.inf, (n,)) for n in (WIDTH, STATE_WIDTH))
        return {
            "observation_space": seen,
            "state_space": state,
            "action_space": self.actions,
        }

    def reset(self):
        state = torch.randn(ENVS, STATE_WIDTH) * 2 + 0.5
        seen = state[:, :WIDTH].clone()
        return {"obs": seen, "states": state} if self.is_asymmetric else seen

    def step(self, actions):
        return self.reset(), torch.randn(ENVS), torch.rand(ENVS) < 0.2, {}


def configuration(
    space="continuous", model=None, mlp=None, head=None, config=None, **network
):
    default = {"name": "default"}
    sigma = {"name": "const_initializer", "val": -0.5}
    outputs = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True}
    outputs |= {"mu_init": default, "sigma_init": sigma, **(head or {})}
    is_sac = model == "soft_actor_critic"
    return {
        "seed": 1,
        "torch_threads": 1,
        "algo": {
            "name": "sac"
            if is_sac
            else "a2c_continuous"
            if space == "continuous"
            else "a2c_discrete"
        },
        "model": {
            "name": model
            or ("continuous_a2c_logstd" if space == "continuous" else f"{space}_a2c")
        },
        "network": {
            "name": model if is_sac else "actor_critic",
            "space": {space: outputs},
            "mlp": {
                "units": [16, 12],
                "activation": "elu",
                "initializer": default,
                **(mlp or {}),
            },
            **network,
        },
        "config": {
            **{
                "name": "task",
                "env_name": "task",
                "device": "cpu",
                "device_name": "cpu",
            },
            **{"reward_shaper": {}, "normalize_input": True, "normalize_value": True},
            **{
                "num_actors": ENVS,
                "horizon_length": 8,
                "minibatch_size": 16,
                "seq_length": 4,
            },
            **{
                "mini_epochs": 1,
                "max_epochs": 2,
                "learning_rate": 1e-3,
                "lr_schedule": None,
            },
            **{
                "gamma": 0.9,
                "tau": 0.9,
                "e_clip": 0.2,
                "clip_value": True,
                "critic_coef": 1,
            },
            **{"grad_norm": 1, "entropy_coef": 0, "normalize_advantage": True},
            **{"bounds_loss_coef": 0, "mixed_precision": False, "print_stats": False},
            **(config or {}),
        },
    }


def train(params, folder, actions=UNIT):
    """Returns the agent, and the checkpoint in the folders that Isaac Lab would use."""
    (folder / "params").mkdir()
    (folder / "params/agent.yaml").write_text(yaml.dump({"params": params}))
    task = Task(actions, "central_value_config" in params["config"])
    vecenv.register("task", lambda *names, **settings: task)
    env_configurations.register("task", {"vecenv_type": "task"})
    runner = Runner()
    runner.load({"params": copy.deepcopy(params)})
    runner.params["config"] |= {
        "train_dir": str(folder.parent),
        "full_experiment_name": folder.name,
    }
    agent = runner.algo_factory.create(
        runner.algo_name, base_name="run", params=runner.params
    )
    agent.train()
    shake(agent.model)
    agent.save(str(folder / "nn/task"))
    return agent, folder / "nn/task.pth"


def play(params, path, inputs, actions=UNIT, deterministic=True):
    runner = Runner()
    runner.load({"params": copy.deepcopy(params)})
    runner.params["config"]["env_info"] = Task(actions, False).get_env_info()
    player = runner.create_player()
    player.restore(str(path))
    player.has_batch_dimension, player.batch_size = True, inputs.shape[1]
    player.reset()
    with torch.no_grad():
        return np.array(
            [player.get_action(x, deterministic) for x in torch.tensor(inputs)]
        )


def assert_explores(client, name, params, path, actions=UNIT):
    many = crowd(observations(WIDTH))
    expected = play(params, path, many[None], actions, deterministic=False)[0]
    assert_samples_like(client, name, many, expected)


def rnn(name="lstm", units=10, layers=1, **settings):
    return {"rnn": {"name": name, "units": units, "layers": layers, **settings}}


SAC = {
    "model": "soft_actor_critic",
    "separate": True,
    "log_std_bounds": [-5, 2],
    "config": {
        **{
            "batch_size": 8,
            "init_alpha": 1,
            "learnable_temperature": True,
            "critic_tau": 0.1,
        },
        **{
            "replay_buffer_size": 100,
            "num_warmup_steps": 1,
            "num_steps_per_episode": 4,
        },
        **{"actor_lr": 1e-3, "critic_lr": 1e-3, "alpha_lr": 1e-3, "max_epochs": 3},
    },
}
CASES = [
    {},
    {"config": {"normalize_input": False, "normalize_value": False}},
    {"config": {"clip_actions": False}},
    *(
        {"mlp": {"activation": x}}
        for x in ("relu", "selu", "swish", "gelu", "softplus", "None")
    ),
    {"separate": True, "head": {"mu_activation": "tanh", "fixed_sigma": False}},
    {"model": "continuous_a2c_tanh"},
    {"mlp": {"d2rl": True, "units": [8, 9, 10]}, "normalization": "layer_norm"},
    {"mlp": {"d2rl": True}, "normalization": "batch_norm"},
    {"normalization": "layer_norm"},
    rnn(),
    rnn("gru", layers=2, before_mlp=True, layer_norm=True),
    rnn(before_mlp=True, concat_output=True) | {"separate": True},
    rnn("gru", concat_input=True, concat_output=True, layer_norm=True)
    | {"separate": True},
    rnn() | {"mlp": {"units": []}},
    SAC,
]


@pytest.mark.parametrize("choices", CASES, ids=lambda x: str(x)[:90])
def test_a_run_matches_its_player(choices, client, upload, tmp_path):
    params, inputs = configuration(**choices), observations(WIDTH)
    _, path = train(params, tmp_path)
    name, expected = upload(path), play(params, path, inputs)
    assert_serves(client, name, inputs, expected)
    info = client.models.get(name)
    if choices.get("model") == "continuous_a2c_tanh":
        assert "squashed the samples but not the served action" in info.noise.notice
    else:
        assert_explores(client, name, params, path)
    assert "reflexd.attachment.critic" in info.metadata, info.notices
    if params["config"]["normalize_input"]:
        assert float(info.layers[0].options["running_rows"]) > 0
        assert float(info.layers[0].options["variance_epsilon"]) == pytest.approx(1e-5)
    if "rnn" in choices:  # Its widths tell the wiring too.
        file = reflexd.convert(path, config="none", activation="elu")
        assert_serves(client, upload(file), inputs, expected)


@pytest.mark.parametrize(
    "space, actions",
    [
        ("discrete", spaces.Discrete(4)),
        ("multi_discrete", spaces.Tuple([spaces.Discrete(4), spaces.Discrete(3)])),
    ],
)
def test_discrete_actions(space, actions, client, upload, tmp_path):
    params, inputs = configuration(space), observations(WIDTH)
    _, path = train(params, tmp_path, actions)
    name = upload(path)
    assert_serves(client, name, inputs, play(params, path, inputs, actions))
    assert_explores(client, name, params, path, actions)


def test_other_bounds(client, upload, tmp_path):
    low, high = np.float32([-3, 0, 1]), np.float32([3, 2, 1.5])
    params, inputs, actions = (
        configuration(),
        observations(WIDTH),
        spaces.Box(low, high),
    )
    _, path = train(params, tmp_path, actions)
    file = reflexd.convert(path, action_min=low.tolist(), action_max=high.tolist())
    name = upload(file)
    assert_serves(client, name, inputs, play(params, path, inputs, actions))
    assert_explores(client, name, params, path, actions)
    assert_refused(path, "together", tmp_path, action_min=-2)
    assert_refused(
        path, "2 values for 3 actions", tmp_path, action_min=[0, 0], action_max=1
    )
    assert_refused(path, "above", tmp_path, action_min=2, action_max=1)


def test_isaac_labs_wrapper_is_kept(client, upload, tmp_path):
    params = configuration() | {
        "env": {"clip_actions": 100.0, "clip_observations": 3.0}
    }
    inputs, actions = observations(WIDTH), spaces.Box(-100, 100, (3,))
    _, path = train(params, tmp_path, actions)
    expected = play(params, path, inputs.clip(-3, 3), actions)
    assert_serves(client, upload(path), inputs, expected, atol=1e-3)


def test_the_clips_of_an_isaac_gym_task_are_kept(client, upload, tmp_path):
    params = configuration(config={"clip_actions": False})
    inputs, (_, path) = observations(WIDTH), train(params, tmp_path)
    (tmp_path / "params/agent.yaml").unlink()
    task = {"env": {"clipObservations": 3.0, "clipActions": 0.5}}
    settings = {"task": task, "train": {"params": params}}
    (tmp_path / "config.yaml").write_text(yaml.dump(settings))
    expected = play(params, path, inputs.clip(-3, 3)).clip(-0.5, 0.5)
    assert_serves(client, upload(path), inputs, expected)


def test_a_normalizer_is_never_lost(tmp_path):
    agent, path = train(configuration(), tmp_path)
    weights = agent.model.state_dict()
    torch.save({"model": {k: x for k, x in weights.items() if "a2c" in k}}, path)
    assert_refused(path, "says that it was trained with one", tmp_path)


def test_a_wiring_that_the_widths_leave_open_is_asked_for(tmp_path):
    _, path = train(configuration(mlp={"units": [WIDTH]}, **rnn(units=WIDTH)), tmp_path)
    assert_refused(
        path, "before or after.*--config", tmp_path, config="none", activation="elu"
    )


@pytest.mark.parametrize("is_central", [False, True])
def test_the_critic_and_the_noise_are_kept(is_central, client, upload, tmp_path):
    mlp = {"units": [11], "activation": "tanh", "initializer": {"name": "default"}}
    central = {
        **{
            "minibatch_size": 16,
            "mini_epochs": 1,
            "learning_rate": 1e-3,
            "clip_value": True,
        },
        "normalize_input": True,
        "network": {"name": "actor_critic", "central_value": True, "mlp": mlp},
    }
    config = {"central_value_config": central} if is_central else {}
    agent, path = train(configuration(separate=True, config=config), tmp_path)
    name, inputs = upload(path), observations(STATE_WIDTH if is_central else WIDTH)
    model = (agent.central_value_net if is_central else agent).model.eval()
    with torch.no_grad():
        values = [
            model({"obs": x, "is_train": False})["values"] for x in torch.tensor(inputs)
        ]
    assert_serves(client, upload(attachment(client, name, "critic")), inputs, values)
    assert noise(client, name)["std"] == agent.model.a2c_network.sigma.exp().tolist()
