"""Small text files, as editors really save them."""

import codecs
import os
from pathlib import Path

from ddpjobs.util.errors import UsageError

MAX_MEGABYTES = 1


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, without a byte order mark, and with plain line ends."""
    try:
        data = read_bytes(path, MAX_MEGABYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    try:
        text = decoded(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{path} holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, most_megabytes: int) -> bytes:
    most = most_megabytes << 20
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # A pipe or a device has none, and may never end.
        if size <= most and len(data := file.read(-1 if size else most + 1)) <= most:
            return data
    raise UsageError(
        f"{path} is larger than {most_megabytes} MB, the limit for such a file. Check that it is the right one."
    )


def decoded(data: bytes) -> str:
    return data.decode(encoding_of(data))


def encoding_of(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
