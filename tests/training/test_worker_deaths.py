import signal

import pytest
import torch

from ddpjobs.rank.job.registry import StateRegistry


class KillsAWorkerWhenItIsSaved:
    is_armed = was_saved = False

    def state_dict(self):
        if self.is_armed:
            signal.raise_signal(signal.SIGCHLD)
            self.was_saved = True
        return {}

    def load_state_dict(self, state):
        pass


def test_a_worker_that_dies_while_the_state_is_read_raises_afterwards():
    """Inside, the error could make a variable seem unpicklable, and so drop it from the checkpoint."""

    def as_torch_does(_number, _frame):
        raise RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed.")

    registry, thing = StateRegistry(torch.device("cpu"), 0, "", print), KillsAWorkerWhenItIsSaved()
    registry.found.take_baseline()
    registry.named["thing"], thing.is_armed = thing, True
    before = signal.signal(signal.SIGCHLD, as_torch_does)
    try:
        with pytest.raises(RuntimeError, match="DataLoader worker"):
            registry.capture()
        assert thing.was_saved
        assert signal.getsignal(signal.SIGCHLD) is as_torch_does
    finally:
        signal.signal(signal.SIGCHLD, before)
