"""Makes the two small policies beside it, whose examples are LeRobot's own results.

PYTHONPATH=client/python/src:tests/python/lerobot_policies \\
    .tools/lerobot/env/bin/python tests/data/lerobot/record.py
"""

import tempfile
from pathlib import Path

from lerobot_support import STATE, TOP, Trained

import reflexd

for kind in ("act", "diffusion"):
    with tempfile.TemporaryDirectory() as folder:
        Trained.small(kind, {STATE: (5,), TOP: (16, 24, 3)}).save(folder)
        reflexd.convert(folder, Path(__file__).with_name(f"{kind}.onnx"))
