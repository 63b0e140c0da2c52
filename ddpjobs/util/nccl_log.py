"""Splits an NCCL log into its INFO messages, and finds the transports that they name."""

import re
from collections.abc import Iterator

INFO = "NCCL INFO "

_MESSAGE = re.compile(rf"{INFO}(?=([^\r\n]{{0,400}}))")
_VIA = re.compile(r" via (?:((?:COLL)?NET)/([^/]+)(.*GDRDMA)?|(P2P|SHM)\b|direct shared memory)")
"""Older releases of NCCL call SHM "direct shared memory"."""


def messages_in(log: str) -> Iterator[tuple[int, str]]:
    """The offset and the text of each INFO message. A launcher may have joined two ranks' messages into one line."""
    for match in _MESSAGE.finditer(log):
        yield match.start(), INFO + match[1].partition(INFO)[0]


def transport_of(message: str) -> str | None:
    """Such as `P2P`, `SHM`, `NET/Socket` or `NET/IB/GDRDMA`.

    Only a message with `via` counts, since a job on one node also prints the network that it would have used.
    """
    if not (via := _VIA.search(message)):
        return None
    kind, network, gpu_direct, local = via.groups()
    if not kind:
        return local or "SHM"
    return f"{kind}/{network.strip()}/GDRDMA" if gpu_direct else f"{kind}/{network.strip()}"


def transports_in(log: str) -> list[str]:
    """Each transport once, in order of appearance."""
    return list(dict.fromkeys(filter(None, (transport_of(message) for _, message in messages_in(log)))))
