"""Queued jobs run `python -m ddpjobs.launch.supervisor`, so this path must stay."""

import sys

from ddpjobs.launch.supervisor.main import main

sys.exit(main())
