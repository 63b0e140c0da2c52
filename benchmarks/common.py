"""What several benchmarks need."""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from scipy import stats

BIN = Path(sys.executable).parent
TORCHRUN: list[str | Path] = [BIN / "torchrun", "--standalone", "--nproc-per-node", "2"]


def is_on_the_cluster() -> bool:
    if shutil.which("sinfo") and not subprocess.run(["sinfo"], capture_output=True, timeout=120).returncode:
        return True
    print("  it needs the test cluster. As root, run: scripts/benchmark NAME")
    return False


def spread(values: Sequence[float], form: str = ".2f", unit: str = " s") -> str:
    """The median and the range."""
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and Student's 95% interval for it."""
    mean = statistics.mean(values)
    low, high = stats.t.interval(0.95, len(values) - 1, mean, stats.sem(values))
    return mean, low, high
