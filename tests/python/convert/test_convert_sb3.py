"""Models that Stable-Baselines3 and sb3-contrib save, against their `predict`."""

import functools
import io
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from convert_support import (
    EXPLORERS,
    ROBOTS,
    STEPS,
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
from sb3_contrib import TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import reflexd

pytestmark = pytest.mark.filterwarnings("ignore")  # SB3's, of the tiny settings.

VECTOR = spaces.Box(-np.inf, np.inf, (5,))
IMAGE = spaces.Box(0, 255, (3, 36, 36), np.uint8)
MIXED = spaces.Dict(
    {"joints": VECTOR, "goal": spaces.Box(-9, 9, (2, 2)), "gait": spaces.Discrete(3)}
)
BOUNDED = spaces.Box(np.float32([-2, 0, -0.123456]), np.float32([2, 10, 0.75]))


class Task(gymnasium.Env):
    def __init__(self, observed, actions):
        self.observation_space, self.action_space = observed, actions
        observed.seed(0)

    def reset(self, **settings):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


def train(
    folder,
    algorithm=PPO,
    observed=VECTOR,
    actions=BOUNDED,
    normalize=None,
    run=None,
    **policy,
):
    """Returns the model and the VecNormalize, which are saved in `folder`."""
    env = DummyVecEnv([lambda: Task(observed, actions)])
    normalizer = None if normalize is None else VecNormalize(env, **normalize)
    kind = (
        "Cnn"
        if observed is IMAGE
        else "MultiInput"
        if isinstance(observed, spaces.Dict)
        else "Mlp"
    )
    if algorithm in (SAC, TD3, DDPG, DQN, TQC, CrossQ):
        settings = {"buffer_size": 50, "learning_starts": 12, "batch_size": 4}
    else:
        settings = {"n_steps": 16}
    model = algorithm(
        kind + ("LstmPolicy" if algorithm is RecurrentPPO else "Policy"),
        normalizer or env,
        policy_kwargs={"net_arch": [12, 8], **policy},
        seed=0,
        device="cpu",
        **settings | (run or {}),
    ).learn(16)
    if observed is not IMAGE:
        shake(model.policy)
    model.save(folder / "model.zip")
    if normalizer:
        normalizer.save(folder / "vecnormalize.pkl")
    return model, normalizer


def inputs_for(space):
    if isinstance(space, spaces.Dict):
        return {key: inputs_for(part) for key, part in space.items()}
    if space.dtype == np.float32:
        return observations(*space.shape)
    return np.array([[space.sample() for _ in range(ROBOTS)] for _ in range(STEPS)])


def predict(model, normalizer, inputs):
    actions, state = [], None
    for t in range(STEPS):
        seen = (
            {k: x[t] for k, x in inputs.items()}
            if isinstance(inputs, dict)
            else inputs[t]
        )
        seen = normalizer.normalize_obs(seen) if normalizer else seen
        action, state = model.predict(seen, state, deterministic=True)
        actions.append(action)
    return np.array(actions)


def sample(model, normalizer, inputs):
    """The actions with which the trainer would explore."""
    seen = normalizer.normalize_obs(inputs) if normalizer else inputs
    if model.use_sde:
        getattr(model.policy, "actor", model.policy).reset_noise(EXPLORERS)
    actions, _ = model.predict(seen, deterministic=False)
    if model.action_noise is None:
        return actions
    added = [model.action_noise() for _ in actions]
    scaled = model.policy.scale_action(actions) + added
    return model.policy.unscale_action(scaled.clip(-1, 1))


SDE = {"run": {"use_sde": True}}
LSTM = {"algorithm": RecurrentPPO, "lstm_hidden_size": 6}
CASES = {
    "ppo": {},
    "normalized": {"normalize": {"clip_obs": 3, "epsilon": 1e-2}},
    "only rewards normalized": {"normalize": {"norm_obs": False}},
    "no hidden layer": {"net_arch": []},
    "two architectures": {
        "net_arch": {"pi": [7], "vf": [5, 4]},
        "activation_fn": nn.LeakyReLU,
    },
    "own extractors": {"share_features_extractor": False, "activation_fn": nn.SiLU},
    "sde": SDE,
    "squashed sde": {
        **SDE,
        "squash_output": True,
        "full_std": False,
        "use_expln": True,
    },
    "discrete": {"actions": spaces.Discrete(4), "normalize": {}},
    "multi-discrete": {"algorithm": A2C, "actions": spaces.MultiDiscrete([3, 4])},
    "multi-binary": {
        "actions": spaces.MultiBinary(3),
        "observed": spaces.MultiBinary(6),
    },
    "matrices": {
        "observed": spaces.Box(-5, 5, (2, 3)),
        "actions": spaces.Box(-1, 1, (2, 2)),
        "normalize": {},
    },
    "one of each": {
        "observed": spaces.Box(-5, 5, (1,)),
        "actions": spaces.Box(-2, 2, (1,)),
        "normalize": {},
    },
    "discrete observation": {"observed": spaces.Discrete(5)},
    "multi-discrete observation": {
        "algorithm": A2C,
        "observed": spaces.MultiDiscrete([2, 5]),
    },
    "dictionary": {
        "observed": MIXED,
        "normalize": {"norm_obs_keys": ["joints", "goal"]},
    },
    "image": {"observed": IMAGE, "features_extractor_kwargs": {"features_dim": 8}},
    "trpo": {"algorithm": TRPO},
    "sac": {"algorithm": SAC, "normalize": {}},
    "sac sde": {"algorithm": SAC, **SDE, "clip_mean": 0.5},
    "sac sde unclipped": {
        "algorithm": SAC,
        **SDE,
        "clip_mean": 0.0,
        "activation_fn": nn.GELU,
    },
    "sac dictionary": {"algorithm": SAC, "observed": MIXED, "net_arch": []},
    "tqc": {"algorithm": TQC},
    "td3": {"algorithm": TD3, "net_arch": {"pi": [6, 6, 6], "qf": [5]}},
    "ddpg": {
        "algorithm": DDPG,
        "run": {"action_noise": NormalActionNoise(np.zeros(3), np.full(3, 0.1))},
    },
    "dqn": {"algorithm": DQN, "actions": spaces.Discrete(4)},
    "lstm": {**LSTM, "n_lstm_layers": 2, "normalize": {}},
    "shared lstm": {
        **LSTM,
        "shared_lstm": True,
        "enable_critic_lstm": False,
        "actions": spaces.Discrete(4),
    },
    "no critic lstm": {
        **LSTM,
        "enable_critic_lstm": False,
        "lstm_kwargs": {"bias": False},
    },
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_matches_predict(case, client, upload, tmp_path):
    model, normalizer = train(tmp_path, **CASES[case])
    statistics = normalizer and tmp_path / "vecnormalize.pkl"
    name = upload(reflexd.convert(tmp_path / "model.zip", normalizer=statistics))
    inputs = inputs_for(model.observation_space)
    assert_serves(client, name, inputs, predict(model, normalizer, inputs))
    if case == "multi-binary":
        assert "bernoulli" in client.models.get(name).noise.notice
    elif case not in ("dqn", "image"):  # One keeps no noise, and the other is large.
        many = crowd(inputs)
        assert_samples_like(client, name, many, sample(model, normalizer, many))
    info = client.models.get(name)
    assert ("reflexd.attachment.critic" in info.metadata) == (case != "dqn"), (
        info.notices
    )
    if normalizer and normalizer.norm_obs:
        counted = [x for x in info.layers if "running_rows" in x.options]
        assert len(counted) == len(normalizer.norm_obs_keys or [""])


def test_ppos_critic_and_noise_are_kept(client, upload, tmp_path):
    model, _ = train(tmp_path)
    name, inputs = upload(tmp_path / "model.zip"), inputs_for(VECTOR)
    values = [model.policy.predict_values(x).detach() for x in torch.tensor(inputs)]
    assert_serves(client, upload(attachment(client, name, "critic")), inputs, values)
    assert noise(client, name)["std"] == model.policy.log_std.exp().tolist()


@pytest.mark.parametrize("settings", [{}, SDE], ids=str)
def test_sacs_critics_and_noise_are_kept(settings, client, upload, tmp_path):
    model, _ = train(tmp_path, SAC, **settings)
    name = upload(tmp_path / "model.zip")
    inputs = {"input": inputs_for(VECTOR), "action": np.tanh(observations(3))}
    values, features, stds = [], [], []
    with torch.no_grad():
        for x, action in zip(*map(torch.tensor, inputs.values()), strict=True):
            values.append(torch.stack(model.critic(x, action), 1))
            features.append(model.actor.latent_pi(x))
            model.actor(x)
            stds.append(model.actor.action_dist.distribution.stddev)
    assert_serves(client, upload(attachment(client, name, "critic")), inputs, values)
    assert_serves(
        client,
        upload(attachment(client, name, "noise")),
        {"features": np.array(features)},
        stds,
    )


def test_bounds_are_exact_however_they_were_printed(client, upload, tmp_path):
    with np.printoptions(precision=1):
        model, _ = train(tmp_path, SAC)
    inputs = inputs_for(VECTOR)
    assert_serves(
        client, upload(tmp_path / "model.zip"), inputs, predict(model, None, inputs)
    )


def test_the_layout_of_release_1(client, upload, tmp_path):
    """Its first layers could be shared, and its weights were not in a zip."""
    model, _ = train(tmp_path)
    weights = {
        name.replace("policy_net.0", "shared_net.0").replace(
            "policy_net.2", "policy_net.0"
        ): x
        for name, x in model.policy.state_dict().items()
    }
    legacy = io.BytesIO()
    torch.save(weights, legacy, _use_new_zipfile_serialization=False)
    with (
        zipfile.ZipFile(tmp_path / "model.zip") as new,
        zipfile.ZipFile(tmp_path / "old.zip", "w") as old,
    ):
        old.writestr("data", new.read("data"))
        old.writestr("policy.pth", legacy.getvalue())
    inputs = inputs_for(VECTOR)
    assert_serves(
        client, upload(tmp_path / "old.zip"), inputs, predict(model, None, inputs)
    )


def test_a_normalizer_is_never_left_out_by_oversight(tmp_path, caplog):
    for run in ("own", "other"):
        (tmp_path / run).mkdir()
    train(tmp_path / "own", normalize={})
    train(tmp_path / "other", SAC, spaces.Box(-1, 1, (4,)), normalize={})
    path, other = tmp_path / "own/model.zip", tmp_path / "other/vecnormalize.pkl"
    assert_refused(path, "--normalizer .*own/vecnormalize.pkl", tmp_path)
    assert_refused(
        path, r"shape \[4\], but the policy takes \[5\]", tmp_path, normalizer=other
    )
    assert_refused(path, "cannot be read", tmp_path, normalizer=tmp_path / "absent.pkl")
    assert_refused(other, "it is a normalizer", tmp_path)
    other.rename(tmp_path / "other/statistics.pkl")
    assert_refused(tmp_path / "other/model.zip", "statistics.pkl", tmp_path)
    (tmp_path / "other/statistics.pkl").unlink()
    reflexd.convert(tmp_path / "other/model.zip")
    assert "taken to need none" in caplog.text
    (tmp_path / "own/vecnormalize.pkl").unlink()
    assert_refused(path, "trained behind VecNormalize", tmp_path)
    assert reflexd.convert(path, normalizer="none")


class Doubles(FlattenExtractor):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    "choices, cause",
    [
        ({"features_extractor_class": Doubles}, "features come from.*Doubles"),
        (
            {"activation_fn": functools.partial(nn.LeakyReLU, 0.3)},
            "activation is.*partial",
        ),
        ({"algorithm": CrossQ}, "crossq"),
    ],
)
def test_a_network_that_the_file_does_not_tell_is_refused(choices, cause, tmp_path):
    train(tmp_path, **choices)
    assert_refused(tmp_path / "model.zip", cause, tmp_path)


def test_a_policy_that_needs_its_masks_is_refused(tmp_path):
    MaskablePPO("MlpPolicy", Task(VECTOR, spaces.Discrete(3))).save(
        tmp_path / "model.zip"
    )
    assert_refused(tmp_path / "model.zip", "maskable", tmp_path)
