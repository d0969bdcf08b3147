"""Saves policies as LeRobot's trainer does, and plays them as its robots do.

The benchmark and record_fixtures.py use this too.
"""

import numpy as np
import torch
import torchvision
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import (
    get_policy_class,
    make_policy_config,
    make_pre_post_processors,
    prepare_observation_for_inference,
)
from torchvision.models.resnet import BasicBlock

from reflexd.convert._keyed_noise import keyed_normal
from reflexd.convert.lerobot._reference import GivenNoise

STATE, ENVIRONMENT = "observation.state", "observation.environment_state"
TOP, WRIST = "observation.images.top", "observation.images.wrist"
SEED, SESSION = 19, "arm-1"
SMALL = {
    "act": {
        "vision_backbone": "resnet_narrow",
        "chunk_size": 6,
        "n_action_steps": 4,
        "dim_model": 16,
        "n_heads": 2,
        "dim_feedforward": 24,
        "n_encoder_layers": 2,
        "n_vae_encoder_layers": 1,
        "latent_dim": 4,
    },
    "diffusion": {
        "vision_backbone": "resnet_narrow",
        "horizon": 8,
        "n_action_steps": 4,
        "down_dims": (8, 16),
        "kernel_size": 3,
        "n_groups": 2,
        "diffusion_step_embed_dim": 8,
        "spatial_softmax_num_keypoints": 4,
        "num_inference_steps": 4,
    },
}


class NarrowResNet(torch.nn.Module):
    """torchvision's smallest has 11 million weights. This has its parts, and 7,000."""

    def __init__(self, norm_layer=torch.nn.BatchNorm2d, **_):
        super().__init__()
        self.conv1 = torch.nn.Conv2d(3, 16, 7, 2, 3, bias=False)
        self.bn1, self.relu = norm_layer(16), torch.nn.ReLU()
        self.maxpool = torch.nn.MaxPool2d(3, 2, 1)
        shortcut = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 1, 2), norm_layer(16))
        self.layer4 = BasicBlock(16, 16, 2, shortcut, norm_layer=norm_layer)
        self.avgpool, self.fc = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Linear(16, 1)


torchvision.models.resnet_narrow = NarrowResNet


def _feature(key, shape):
    if len(shape) == 3:
        return PolicyFeature(FeatureType.VISUAL, (shape[2], *shape[:2]))
    kinds = {"action": FeatureType.ACTION, ENVIRONMENT: FeatureType.ENV}
    return PolicyFeature(kinds.get(key, FeatureType.STATE), shape)


def _statistics(shape):
    if len(shape) == 3:
        mean, std = torch.rand(3, 1, 1) * 0.2 + 0.4, torch.rand(3, 1, 1) * 0.1 + 0.2
    else:
        mean, std = torch.randn(shape), torch.rand(shape) * 0.5 + 0.5
    return {"mean": mean, "std": std, "min": mean - 2 * std, "max": mean + 3 * std}


class Trained:
    """A policy with random weights. `ports` are the shapes that its robot sends."""

    def __init__(self, kind, ports, actions=3, **settings):
        torch.manual_seed(0)
        self.ports, shapes = ports, ports | {"action": (actions,)}
        self.config = make_policy_config(
            kind,
            input_features={key: _feature(key, x) for key, x in ports.items()},
            output_features={"action": _feature("action", (actions,))},
            device="cpu",
            pretrained_backbone_weights=None,
            **settings,
        )
        self.policy = get_policy_class(kind)(self.config).eval()
        # Norms and biases start at 0 or 1, where mistakes would not show.
        for weights in self.policy.state_dict().values():
            if weights.dim() == 1:
                weights += torch.rand_like(weights) * 0.2 - 0.1
        self.statistics = {key: _statistics(x) for key, x in shapes.items()}
        self.make_processors()

    @classmethod
    def small(cls, kind, ports=None, **settings):
        ports = ports or {STATE: (5,), TOP: (24, 32, 3), WRIST: (24, 32, 3)}
        return cls(kind, ports, **SMALL[kind] | settings)

    def make_processors(self):
        self.before, self.after = make_pre_post_processors(
            self.config, dataset_stats=self.statistics
        )

    def save(self, folder):
        for part in (self.policy, self.before, self.after):
            part.save_pretrained(folder)
        return folder

    def observations(self, ticks):
        random = np.random.default_rng(7)

        def draw(shape):
            if len(shape) < 3:
                return random.normal(size=shape).astype(np.float32)
            # Noise alone would look the same to the network in every frame.
            tint = random.uniform(0.2, 1, (shape[0], 1, 3))
            return (random.integers(256, size=shape) * tint).astype(np.uint8)

        return [{k: draw(x) for k, x in self.ports.items()} for _ in range(ticks)]

    def _noise(self, chunk):
        if self.config.type != "diffusion":
            return torch.empty(0)
        draws = 1 + self.policy.diffusion.num_inference_steps
        shape = (draws, 1, self.config.horizon, *self.config.action_feature.shape)
        return torch.from_numpy(keyed_normal(SEED, SESSION, chunk, shape))

    def select_actions(self, observations):
        """One episode, with the noise that the server draws for `play`."""
        self.policy.reset()
        actions = []
        for tick, observation in enumerate(observations):
            frame = prepare_observation_for_inference(dict(observation), "cpu")
            with GivenNoise(self._noise(tick // self.config.n_action_steps)):
                action = self.policy.select_action(self.before(frame))
            actions.append(self.after(action)[0].numpy())
        return np.array(actions)


def play(client, name, observations, timeout):
    with client.chunk_session(
        name, SESSION, rate=None, blend=False, seed=SEED, timeout=timeout
    ) as arm:
        return np.array([arm.step(observation) for observation in observations])
