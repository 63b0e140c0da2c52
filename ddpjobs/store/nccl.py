"""What an NCCL log says of the transports."""

import re

_VIA = re.compile(r"NCCL INFO .* via (?:((?:COLL)?NET)/([^/\r\n]+?)\s*(?:/|$)|(P2P|SHM)\b)(.*GDRDMA)?", re.MULTILINE)


def transports_in(log: str) -> list[str]:
    """Such as `P2P`, `SHM`, `NET/Socket` and `NET/IB/GDRDMA`, each once.

    Only the lines with `via` tell. A job on one node also prints which network it would use.
    """
    found = (local or f"{kind}/{name}" + "/GDRDMA" * bool(direct) for kind, name, local, direct in _VIA.findall(log))
    return list(dict.fromkeys(found))
