"""HolisticTraceAnalysis and CodeCarbon, in an environment of their own, with the versions in peers.txt.

A benchmark sets it up when it first needs it. To do that ahead: .venv/bin/python benchmarks/peers.py
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PINS = Path(__file__).resolve().with_name("peers.txt")
HOME = PINS.parents[1] / ".peers"


def python() -> Path:
    """The environment's interpreter."""
    interpreter, stamp = HOME / "bin" / "python", HOME / "installed"
    wanted = f"{HOME}\n{sys.version}\n{PINS.read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"  Setting up the peers in {HOME}", flush=True)
        venv.create(HOME, clear=True, symlinks=True, with_pip=True)
        pip = subprocess.run([interpreter, "-m", "pip", "install", "--no-deps", "-r", PINS], capture_output=True)
        if pip.returncode:
            sys.exit(f"{pip.stderr.decode()[-2000:]}\npip failed. Run {__file__} on a host that reaches its index.")
        stamp.write_text(wanted)
    return interpreter


def packages() -> Path:
    """For a peer that runs inside a training process, where torch is."""
    return Path(sysconfig.get_path("purelib", "venv", {"base": python().parents[1]}))


if __name__ == "__main__":
    python()
