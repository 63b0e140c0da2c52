"""Prints what was found. `doctor/records.py` has the fields of each kind of record."""

import json
import os
import socket
import sys

_MAX_TEXT = 400
"""srun may break a line of over 1,024 bytes, and put another task's output in between."""


def node_name() -> str:
    """Slurm's name for this node, which its options take. It need not be the host's own."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def tell(kind: str, **fields: object) -> None:
    record = json.dumps({"type": kind, "node": node_name(), **fields})
    os.write(sys.stdout.fileno(), f"\nddpjobs-doctor {record}\n".encode())


def gist(error: BaseException) -> str:
    return " ".join((str(error) or type(error).__name__).split())[:_MAX_TEXT]
