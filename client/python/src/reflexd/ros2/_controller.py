"""Decides, tick by tick, what the joints are told."""

import enum
import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from reflexd._errors import Error
from reflexd._tensors import Floats, Inputs
from reflexd.ros2._blend import Blend
from reflexd.ros2._interface import Interface
from reflexd.ros2._sensors import Sensors, StaleError
from reflexd.ros2._settings import Settings

# Keeps rounding from changing how many whole periods a duration has.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class JointCommand:
    """For a PD loop, in the order of `Interface.joints`."""

    position: Floats
    kp: Floats
    kd: Floats


class Policy(Protocol):
    def problem(self) -> str:
        """Why an episode cannot start now, or nothing."""

    def reset(self) -> None:
        """Makes the next step start an episode."""

    def step(self, inputs: Inputs) -> JointCommand:
        """Raises reflexd.Error for a step that is late or refused."""


class State(enum.Enum):
    DISABLED = "disabled"
    BLENDING = "blending"
    RUNNING = "running"


class Controller:
    """Starts disabled and silent. Once it has commanded the joints, every tick does.

    Not thread-safe. `now` is in seconds, on the clock that the sensors are given.
    """

    def __init__(
        self, interface: Interface, settings: Settings, sensors: Sensors, policy: Policy
    ) -> None:
        self._period = interface.period
        self._settings, self._sensors, self._policy = settings, sensors, policy
        self._blend_ticks = math.ceil(settings.blend_time / self._period - _ROUNDING)

        self.state = State.DISABLED
        self.fault = ""
        """Why it disabled itself, until it is enabled or reset."""
        self.last_miss = ""
        self.total_misses = 0
        self.recent_misses = 0
        """Each good tick forgives one, so a link that mostly fails cannot hide."""

        self._last_tick = -math.inf
        self._command: JointCommand | None = None  # The latest that was not a fallback.
        self._held_pose: Floats | None = None  # Set while the fallback is in force.
        self._blend: Blend | None = None

    @property
    def is_enabled(self) -> bool:
        return self.state is not State.DISABLED

    def obstacle(self, now: float) -> str:
        """Why it cannot be enabled now, or nothing."""
        self._notice_jump_back(now)
        return self._policy.problem() or self._sensors.problem(now)

    def enable(self, now: float) -> str:
        """Returns why it refuses, or nothing. If it is enabled, nothing changes."""
        obstacle = self.obstacle(now)
        if self.is_enabled:
            return ""
        if not obstacle:
            self.fault, self.recent_misses, self._last_tick = "", 0, now
            self._start_episode()
        return obstacle

    def disable(self, fault: str = "") -> None:
        if self.is_enabled:
            self.state, self.fault = State.DISABLED, fault
            # If it never left the fallback, the pose that it holds must not creep.
            if self._held_pose is None:
                self._held_pose = self._sensors.pose()

    def reset(self) -> None:
        """Starts a new episode if it is enabled, and otherwise clears the fault."""
        self.fault = ""
        if self.is_enabled:
            self._start_episode()

    def tick(self, now: float) -> JointCommand | None:
        """What to publish for this period."""
        self._notice_jump_back(now)
        elapsed, self._last_tick = now - self._last_tick, now
        if self.is_enabled:
            skipped = math.floor(elapsed / self._period + _ROUNDING) - 1
            if skipped > 0:
                why = f"the node stalled, or its clock jumped, for {elapsed:.3f} s"
                self._miss(why, skipped)
        if self.is_enabled:
            self._step(now)
        return self.command()

    def command(self) -> JointCommand | None:
        """What is in force: the latest target, the fallback, or as yet nothing."""
        command, settings = self._command, self._settings
        if command is None or self._held_pose is None:
            return command
        if settings.fallback_kd:
            command = replace(
                command, kd=np.full_like(command.kd, settings.fallback_kd)
            )
        if settings.fallback == "hold":
            return replace(command, position=self._held_pose)
        return JointCommand(self._sensors.pose(), np.zeros_like(command.kp), command.kd)

    def _start_episode(self) -> None:
        self._policy.reset()
        self.state, self._blend = State.BLENDING, None

    def _notice_jump_back(self, now: float) -> None:
        """Simulated time goes back when the simulator resets or a bag loops."""
        if now < self._last_tick:
            self.disable(f"the clock jumped back by {self._last_tick - now:.3f} s")
            self._sensors.expire()
            self._last_tick = now

    def _step(self, now: float) -> None:
        try:
            command = self._policy.step(self._sensors.inputs(now))
        except StaleError as error:
            self._miss(str(error))
        except Error as error:
            self._miss(f"the step failed: {error}")
        else:
            if self.state is State.BLENDING:
                command = replace(command, position=self._blended(command.position))
            self._command, self._held_pose = command, None
            self.recent_misses = max(0, self.recent_misses - 1)

    def _miss(self, why: str, ticks: int = 1) -> None:
        self.last_miss = why
        self.total_misses += ticks
        self.recent_misses += ticks
        if self.recent_misses >= self._settings.max_missed_ticks:
            unit = "tick" if self.recent_misses == 1 else "ticks"
            self.disable(f"missed {self.recent_misses} {unit}: {why}")

    def _blended(self, target: Floats) -> Floats:
        self._blend = self._blend or Blend(self._sensors.pose(), self._blend_ticks)
        position = self._blend.follow(target)
        if self._blend.is_over:
            self.state = State.RUNNING
        return position
