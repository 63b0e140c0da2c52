"""The benchmarks. Each is a function of a scratch folder and the rounds, and returns whether it met its target."""

import sys
from pathlib import Path

# The studies and gpu-check compute some of the same figures, and run as plain scripts from there.
sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))
