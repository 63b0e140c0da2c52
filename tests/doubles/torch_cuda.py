"""A scripted double of torch.cuda: one stream, whose kernels take as long as a test says, on the test's clock."""

import os
import time
import warnings
from types import SimpleNamespace

import torch
import torch._dynamo  # Under torch 2.4, it would refuse to load beside the double of Event.


class OnGpu(torch.Tensor):
    is_cuda = True


class Cuda:
    def __init__(self, clock, monkeypatch):
        self._clock, self._busy_until = clock, 0.0
        self.mode, self.waits, self.events_made, self.is_capturing = 0, 0, 0, False
        self.sync_seconds = 0.0
        """The real time that each `item` takes, as when neighbours hold the driver."""
        cuda, pid = self, os.getpid()

        class Event:
            def __init__(self, enable_timing):
                cuda.events_made += 1

            def __del__(self):
                if os.getpid() != pid:  # CUDA aborts a forked child that calls it.
                    os._exit(134)

            def record(self, stream):
                assert not cuda.is_capturing
                self.time = max(cuda._busy_until, clock.now)

            def query(self):
                return self.time <= clock.now

            def elapsed_time(self, later):
                assert self.query()
                assert later.query()
                return (later.time - self.time) * 1000

            def synchronize(self):
                cuda.synchronize()

        doubles = {
            "Event": Event,
            "current_stream": lambda device: SimpleNamespace(),
            "is_current_stream_capturing": lambda: self.is_capturing,
            "set_device": lambda device: None,
            "synchronize": self.synchronize,
            "get_sync_debug_mode": lambda: self.mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "mode", mode),
        }
        for name, double in doubles.items():
            monkeypatch.setattr(torch.cuda, name, double)

    def launch(self, seconds):
        self._busy_until = max(self._busy_until, self._clock.now) + seconds

    def synchronize(self):
        self.waits += 1
        self._clock.now = max(self._clock.now, self._busy_until)


# Like torch's own, this leaves no frame of a user's file between the script and the warning.
exec(
    compile(
        "def item(cuda):\n"
        "    if cuda.mode:\n"
        "        warnings.warn('called a synchronizing CUDA operation', stacklevel=2)\n"
        "    if cuda.sync_seconds:\n"
        "        time.sleep(cuda.sync_seconds)\n"
        "    cuda.synchronize()",
        "<cuda>",
        "exec",
    ),
    _scope := {"time": time, "warnings": warnings},
)
item = _scope["item"]
