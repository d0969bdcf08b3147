"""Learns and scores served policies on Gymnasium's environments.

    envs = gymnasium.make_vec("CartPole-v1", 8)
    reflexd.gym.learn(client, "balance", envs, "ppo", 100_000)
    print(reflexd.gym.evaluate(client, "balance", envs).mean())

Each function takes a vector environment, in any autoreset mode, or a single one.
"""

try:
    from reflexd.gym._loops import evaluate, explore, learn
    from reflexd.gym._network import describe
except ImportError as missing:
    raise ImportError(f'{missing}; run pip install "reflexd[gym]"') from missing

__all__ = ["describe", "evaluate", "explore", "learn"]
