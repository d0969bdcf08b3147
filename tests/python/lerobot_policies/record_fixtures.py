"""Makes the small policies of tests/data/lerobot, whose examples are LeRobot's results.

Run it with .tools/lerobot/env/bin/python and PYTHONPATH=client/python/src.
"""

import tempfile
from pathlib import Path

from lerobot_support import STATE, TOP, Trained

import reflexd

FIXTURES = Path(__file__).resolve().parents[2] / "data/lerobot"

# The emulated GPU is slow, so the sampler takes only two steps.
for kind, options in {"act": {}, "diffusion": {"denoising_steps": 2}}.items():
    with tempfile.TemporaryDirectory() as folder:
        Trained.small(kind, {STATE: (5,), TOP: (16, 24, 3)}).save(folder)
        reflexd.convert(folder, FIXTURES / f"{kind}.onnx", **options)
