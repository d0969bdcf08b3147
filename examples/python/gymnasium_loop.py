"""Plays episodes of a Gymnasium environment with a policy on a server.

    pip install ./client/python gymnasium
    build/bin/reflexd --model balance=examples/python/cartpole_v1.json &
    python examples/python/gymnasium_loop.py CartPole-v1 balance

For a discrete action, the policy gives the choice, or a score for each choice.
"""

import argparse
import sys
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

import reflexd


def as_action(space: gymnasium.Space[Any], output: NDArray[np.float32]) -> object:
    if isinstance(space, gymnasium.spaces.Box):
        return np.clip(output.reshape(space.shape), space.low, space.high)
    if isinstance(space, gymnasium.spaces.Discrete):
        if output.size == space.n:
            return int(space.start + output.argmax())
        if output.size == 1:
            return round(output.item())
    raise ValueError(f"an output of shape {output.shape} is no action in {space}")


def play(env: gymnasium.Env[Any, Any], policy: reflexd.Session, seed: int) -> float:
    """Returns the episode's reward."""
    observation, _ = env.reset(seed=seed)
    policy.reset()
    total = 0.0
    while True:
        action = as_action(env.action_space, policy.step(observation))
        observation, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        if terminated or truncated:
            return total


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("environment", help="such as CartPole-v1")
    parser.add_argument("model", help="the name of a model that the server has")
    parser.add_argument("--server", help="default: $REFLEXD_SERVER, or this machine")
    parser.add_argument("--output", help="the action, if the model has several")
    parser.add_argument("--episodes", type=int, default=3)
    options = parser.parse_args()

    with (
        gymnasium.make(options.environment) as env,
        reflexd.Client(options.server) as client,
        client.session(options.model, output=options.output, timeout=30) as policy,
    ):
        for episode in range(options.episodes):
            print(f"episode {episode}: reward {play(env, policy, seed=episode):g}")


if __name__ == "__main__":
    try:
        main()
    except (reflexd.Error, gymnasium.error.Error, ValueError) as error:
        sys.exit(f"gymnasium_loop: {error}")
