"""Small text files, as editors really save them."""

import codecs
from pathlib import Path

from ddpjobs.config.errors import UsageError

MAX_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, without a byte order mark, and with plain line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than 1 MB, the limit for such a file. Check that it is the right one.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
