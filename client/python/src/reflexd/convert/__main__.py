"""Lets `python -m reflexd.convert` stand for reflexd-convert."""

import sys

from reflexd.convert._cli import main

sys.exit(main())
