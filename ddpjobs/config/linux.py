"""Process plumbing that both the launcher and the ranks need."""

import ctypes
import signal

GRACE_SECONDS = 30.0
"""From SIGTERM to SIGKILL, for a script that saves in a handler of its own. It is Slurm's default too."""

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(by: signal.Signals) -> None:
    """Has the kernel send this process a signal when the thread that started it ends, even by SIGKILL."""
    _prctl(_PR_SET_PDEATHSIG, int(by), 0, 0, 0)


def describe_exit(code: int) -> str:
    """Words for a return code as `subprocess` gives it, where a negative one is a signal."""
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "a real-time signal"
    return f"was killed by {name} (signal {-code})"
