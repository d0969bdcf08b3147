"""Takes the joints from their pose to a policy's targets without a jolt."""

import numpy as np

from reflexd._tensors import Floats


class Blend:
    """Follows the first steps of one episode, until `is_over`."""

    def __init__(self, pose: Floats, steps: int) -> None:
        self._pose = self._last_target = self._last_result = pose
        self._steps, self._taken = steps, 0
        self._largest_change = np.zeros_like(pose)
        self.is_over = False

    def follow(self, target: Floats) -> Floats:
        """What to publish in place of the policy's next target."""
        wanted, is_ramping = target, self._taken < self._steps
        if is_ramping:
            share = np.float32(self._taken / self._steps)
            wanted = self._pose + share * (target - self._pose)

        # Catching up with a moving target could outrun the guard max-action-change,
        # which a robot cannot look up. The policy's own changes do keep to it.
        bound = np.maximum(self._largest_change, np.abs(target - self._last_target))
        change = wanted - self._last_result
        slowed = self._last_result + np.copysign(bound, change)
        result: Floats = np.where(np.abs(change) <= bound, wanted, slowed)

        self._taken += 1
        self._largest_change = bound
        self._last_target, self._last_result = target, result
        self.is_over = not is_ramping and np.array_equal(result, target)
        return result
