"""One way to step an environment, whichever way it resets."""

from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from reflexd._reports import Flags
from reflexd._tensors import Floats, Inputs
from reflexd.gym._spaces import Actions, ports_of

Environment: TypeAlias = VectorEnv[Any, Any, Any] | gymnasium.Env[Any, Any]


def spaces_of(envs: Environment) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    """Of one robot's observations and actions."""
    if isinstance(envs, VectorEnv):
        return envs.single_observation_space, envs.single_action_space
    if isinstance(envs, gymnasium.Env):
        return envs.observation_space, envs.action_space
    raise TypeError(
        f"{envs!r} is no Gymnasium environment; make one with gymnasium.make_vec"
    )


def _autoreset_mode(envs: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # In some releases, all vector environments of one task share their metadata.
    if isinstance(envs.unwrapped, SyncVectorEnv | gymnasium.vector.AsyncVectorEnv):
        return AutoresetMode(envs.unwrapped.autoreset_mode)
    if "autoreset_mode" not in envs.metadata:
        raise ValueError(
            f"{envs} does not say how it resets; set its "
            'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode'
        )
    return AutoresetMode(envs.metadata["autoreset_mode"])


class Simulator:
    """After `step`, its attributes say what came of the actions."""

    observations: Inputs  # For the next step.
    rewards: NDArray[Any]
    terminated: Flags
    truncated: Flags
    ended: Flags | None  # None if no row did, like the next two.
    final_observations: Inputs | None
    # The rows that ignored their actions, and only began an episode. NEXT_STEP has
    # each row do so after its episode's end, while the others go on.
    restarted: Flags | None

    def __init__(self, envs: Environment) -> None:
        observation_space, action_space = spaces_of(envs)
        self._ports = ports_of(observation_space)
        self._is_one_array = [port.keys for port in self._ports] == [()]
        self.actions = Actions(action_space)
        self._envs: VectorEnv[Any, Any, Any] = (
            envs
            if isinstance(envs, VectorEnv)
            else SyncVectorEnv([lambda: envs], autoreset_mode=AutoresetMode.DISABLED)
        )
        self._mode = _autoreset_mode(self._envs)
        self.rows = self._envs.num_envs

    def reset(self, seed: int | None) -> None:
        self.observations = self._inputs(self._envs.reset(seed=seed)[0])
        self.ended = None

    def step(self, actions: Floats) -> None:
        outcome = self._envs.step(self.actions.of(actions))
        seen, self.rewards, terminated, truncated, info = outcome
        self.terminated = np.asarray(terminated, bool)
        self.truncated = np.asarray(truncated, bool)
        self.observations = seen if self._is_one_array else self._inputs(seen)
        self.restarted = self.ended if self._mode is AutoresetMode.NEXT_STEP else None
        ended = self.terminated | self.truncated
        if self.restarted is not None:
            ended &= ~self.restarted
        self.ended = self.final_observations = None
        if np.count_nonzero(ended):
            self.ended = ended
            self._end_episodes(seen, ended, info)

    def _inputs(self, seen: Any) -> dict[str, Any] | Any:
        if self._is_one_array:
            return seen
        return {port.name: port.pick(seen) for port in self._ports}

    def _end_episodes(self, seen: Any, ended: Flags, info: dict[str, Any]) -> None:
        if self._mode is AutoresetMode.NEXT_STEP:
            self.final_observations = self.observations
        elif self._mode is AutoresetMode.DISABLED:
            self.final_observations = self._copy(seen)  # A reset may overwrite them.
            fresh, _ = self._envs.reset(options={"reset_mask": ended.copy()})
            self.observations = self._inputs(fresh)
        elif "final_obs" not in info:
            raise ValueError(
                f'{self._envs} resets in the same step, but has no info["final_obs"]'
            )
        elif getattr(finals := info["final_obs"], "dtype", None) == np.dtype(object):
            self.final_observations = arrays = self._copy(seen)
            for port in self._ports:
                arrays[port.name][ended] = [port.pick(one) for one in finals[ended]]
        else:
            self.final_observations = self._inputs(finals)

    def _copy(self, seen: Any) -> dict[str, NDArray[Any]]:
        return {port.name: np.array(port.pick(seen)) for port in self._ports}
