"""What an NCCL log says of the transports."""

import re

_MESSAGE = re.compile(r"NCCL INFO (?:(?!NCCL INFO )[^\r\n]){0,400}")
"""Launchers may join the lines of two ranks into one."""
_VIA = re.compile(r" via (?:((?:COLL)?NET)/([^/]+)(.*GDRDMA)?|(P2P|SHM)\b|direct shared memory)")
"""The last is how older releases say SHM."""


def transports_in(log: str) -> list[str]:
    """Such as `P2P`, `SHM`, `NET/Socket` and `NET/IB/GDRDMA`, each once.

    Only the lines with `via` tell. A job on one node also prints which network it would use.
    """
    messages = (message for line in log.split("\n") if " via " in line for message in _MESSAGE.findall(line))
    return list(dict.fromkeys(_name(*via.groups("")) for via in map(_VIA.search, messages) if via))


def _name(kind: str, network: str, direct: str, local: str) -> str:
    return f"{kind}/{network.strip()}" + "/GDRDMA" * bool(direct) if kind else local or "SHM"
