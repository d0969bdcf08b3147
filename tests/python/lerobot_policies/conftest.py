"""These tests need LeRobot, so test_lerobot.py runs them in an environment with it."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("lerobot") else ["test_*.py"]
