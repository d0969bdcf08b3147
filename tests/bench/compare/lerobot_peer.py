"""Converts a policy of LeRobot's default size, and records what select_action does.

lerobot_sizes.py runs this where LeRobot is installed: KIND FOLDER [DENOISING_STEPS]
"""

import sys
from pathlib import Path

import numpy as np
from lerobot_support import SEED, SESSION, STATE, TOP, WRIST, Trained

import reflexd

CHUNKS, JOINTS = 3, 14
CAMERAS = {
    "act": {TOP: (480, 640, 3), WRIST: (480, 640, 3)},
    "diffusion": {TOP: (96, 96, 3)},
}

kind, folder = sys.argv[1], Path(sys.argv[2])
settings = {"num_inference_steps": int(sys.argv[3])} if sys.argv[3:] else {}
trained = Trained(kind, {STATE: (JOINTS,)} | CAMERAS[kind], JOINTS, **settings)
reflexd.convert(trained.save(folder / "pretrained_model"), folder / "policy.onnx")
# A prime number of frames repeats, so that each chunk still starts from another.
frames = trained.observations(7)
ticks = CHUNKS * trained.config.n_action_steps
np.savez(
    folder / "episode.npz",
    seed=SEED,
    session=SESSION,
    actions=trained.select_actions([frames[t % len(frames)] for t in range(ticks)]),
    **{key: np.stack([frame[key] for frame in frames]) for key in trained.ports},
)
