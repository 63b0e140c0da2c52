"""What several benchmarks need."""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

BIN = Path(sys.executable).parent
TORCHRUN: list[str | Path] = [BIN / "torchrun", "--standalone", "--nproc-per-node", "2"]


def spread(values: Sequence[float], form: str = ".2f", unit: str = " s") -> str:
    """The median and the range."""
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"
