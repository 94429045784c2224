"""Run as ``python -m timeflow.cli``."""

import sys

from timeflow.cli import main

sys.exit(main())
