"""Lets `python -m reflexd.ros2` stand for reflexd-ros2."""

import sys

from reflexd.ros2._cli import main

sys.exit(main())
