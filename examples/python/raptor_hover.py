"""RAPTOR flies simulated quadrotors from random poses to a hover, through a server.

    pip install ./client/python l2f matplotlib
    build/bin/reflexd &
    python examples/python/raptor_hover.py checkpoint.h5

The checkpoint is in data/raptor-policy-checkpoint.tar.gz of
github.com/rl-tools/raptor. The exit status is 1 unless every drone hovers.
"""

import argparse
import sys
from pathlib import Path

import l2f
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import reflexd

RATE_HZ = 100  # The simulator's, and the one that RAPTOR was trained for.
# Position, rotation matrix, linear and angular velocity, and the last action.
POLICY_INPUTS = 3 + 9 + 3 + 3 + 4
# A drone hovers if it stays this close to the origin for the last two seconds.
HOVER_METRES = 0.1
HOVER_STEPS = 2 * RATE_HZ


class Drone:
    """A simulated Crazyflie, released at a random place, tilt and speed."""

    def __init__(self, seed: int) -> None:
        device, environment = l2f.Device(), l2f.Environment()
        self._world = (device, environment, l2f.Parameters())
        self._rng, self._state = l2f.Rng(), l2f.State()
        l2f.initialize_rng(device, self._rng, seed)
        l2f.initialize_environment(device, environment)
        l2f.sample_initial_parameters(*self._world, self._rng)
        l2f.sample_initial_state(*self._world, self._state, self._rng)

    def observe(self) -> list[float]:
        seen = l2f.Observation()
        l2f.observe(*self._world, self._state, seen, self._rng)
        return list(seen.observation[:POLICY_INPUTS])

    def act(self, motors: NDArray[np.float32]) -> None:
        following = l2f.State()
        l2f.step(*self._world, self._state, motors.tolist(), following, self._rng)
        self._state = following


def fly(
    policy: reflexd.VectorSession, drones: list[Drone], steps: int
) -> NDArray[np.float32]:
    """Returns the observations, as [steps, drones, POLICY_INPUTS]."""
    flights = np.empty((steps, len(drones), POLICY_INPUTS), np.float32)
    for observations in flights:
        observations[:] = [drone.observe() for drone in drones]
        for drone, motors in zip(drones, policy.step(observations), strict=True):
            drone.act(motors)
    return flights


def plot(flights: NDArray[np.float32], path: Path) -> None:
    seconds = np.arange(len(flights)) / RATE_HZ
    x, y, z = flights[..., :3].transpose(2, 0, 1)
    # The rotation matrix ends with the cosine between the drone's axis and up.
    tilts = np.degrees(np.arccos(flights[..., 11].clip(-1, 1)))

    figure = Figure(figsize=(11, 5), layout="constrained")
    figure.suptitle(f"{flights.shape[1]} simulated quadrotors, flown through Reflexd")
    axes = figure.subplot_mosaic("pd;pt")
    paths, distance, tilt = axes["p"], axes["d"], axes["t"]
    for drone in range(flights.shape[1]):
        paths.plot(x[:, drone], y[:, drone], marker="o", markevery=[0])
    paths.plot(0, 0, "k+", markersize=14)
    paths.set(title="From above: ● release, + target", xlabel="x (m)", ylabel="y (m)")
    paths.set_aspect("equal", "datalim")
    distance.plot(seconds, np.sqrt(x**2 + y**2 + z**2))
    distance.axhline(HOVER_METRES, color="black", linestyle=":", label="hover limit")
    distance.set(ylabel="distance to target (m)", ylim=(0, None))
    distance.legend(loc="upper right")
    tilt.plot(seconds, tilts)
    tilt.set(xlabel="time (s)", ylabel="tilt (°)", ylim=(0, None))
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--server", help="default: $REFLEXD_SERVER, or this machine")
    parser.add_argument("--model", default="raptor", help="the name to upload it as")
    parser.add_argument("--drones", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("flights.png"))
    options = parser.parse_args()
    steps = round(options.seconds * RATE_HZ)
    if steps < HOVER_STEPS:
        parser.error(f"--seconds must be at least {HOVER_STEPS / RATE_HZ:g}")

    drones = [Drone(options.seed + i) for i in range(options.drones)]
    with reflexd.Client(options.server) as client:
        version = client.models.upload(options.model, options.checkpoint).version
        with client.vector_session(
            options.model, len(drones), version=version, timeout=30
        ) as policy:
            flights = fly(policy, drones, steps)
    plot(flights, options.plot)

    distances = np.linalg.norm(flights[..., :3], axis=-1)
    at_the_end = distances[-HOVER_STEPS:].max(axis=0)
    for drone, (first, last) in enumerate(zip(distances[0], at_the_end, strict=True)):
        print(f"drone {drone}: released {first:.3f} m away, ends within {last:.3f} m")
    hovering = int((at_the_end < HOVER_METRES).sum())
    print(f"{hovering} of {len(drones)} hover; the flights are in {options.plot}")
    return 0 if hovering == len(drones) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (reflexd.Error, OSError, ValueError) as error:
        sys.exit(f"raptor_hover: {error}")
