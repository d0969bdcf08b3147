"""Learns a Gymnasium task from its rewards, on a server.

    pip install "./client/python[gym]"
    build/bin/reflexd &
    python examples/python/gymnasium_learn.py CartPole-v1 balance
    python examples/python/gymnasium_learn.py Pendulum-v1 swing --sac --steps 20000

A model that the server has is improved. Any other name gets a new network.
"""

import argparse
import sys

import gymnasium

import reflexd
import reflexd.gym


def show(job: reflexd.v1.Job) -> None:
    if job.progress.HasField("mean_return"):
        print(f"step {job.progress.step}: return {job.progress.mean_return:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("environment", help="such as CartPole-v1")
    parser.add_argument("model", help="the name to serve the policy under")
    parser.add_argument("--server", help="default: $REFLEXD_SERVER, or this machine")
    parser.add_argument("--sac", action="store_true", help="instead of PPO")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()

    algorithm, rows = ("sac", 1) if options.sac else ("ppo", 8)
    model, steps, seed = options.model, options.steps, options.seed
    envs = gymnasium.make_vec(options.environment, rows)
    with reflexd.Client(options.server) as client:
        job = reflexd.gym.learn(
            client, model, envs, algorithm, steps, seed=seed, on_progress=show
        )
        made = job.published[-1]
        state = "is active" if made.active else f"is held: {made.held_because}"
        print(f"version {made.version} {state}")
        returns = reflexd.gym.evaluate(client, model, envs, version=made.version)
        print(f"mean return of {len(returns)} episodes: {returns.mean():.1f}")


if __name__ == "__main__":
    try:
        main()
    except (reflexd.Error, gymnasium.error.Error, TypeError, ValueError) as error:
        sys.exit(f"gymnasium_learn: {error}")
