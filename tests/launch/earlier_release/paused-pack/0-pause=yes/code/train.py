"""With `--pause yes`, it takes 100 steps, and its first attempt pauses on the way."""

import os
import signal
import sys
import time

if "yes" in sys.argv:
    import torch

    import ddpjobs

    job = ddpjobs.init()
    job.track(model=torch.nn.Linear(1, 1))
    taken = job.state.setdefault("taken", [])
    for number in job.steps(range(100)):
        taken.append(number)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            signal.raise_signal(signal.SIGUSR1)
            time.sleep(0.1)
    assert taken == list(range(100))
