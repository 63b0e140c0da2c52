"""Reads an input within its size limit, gzipped or not, and tells a trace from text."""

import codecs
import gzip
import io
import os
import re
import zlib
from pathlib import Path

from ddpjobs.config.errors import UsageError

MOST_TRACE_BYTES = 1000 * 10**6
MOST_TEXT_BYTES = 200 * 10**6
"""Both are of the unpacked file."""
MOST_PACKING = 200
"""Traces with stacks pack 35-fold, and a gzip bomb 1,000-fold."""

_HARMLESS_BYTES = 50 * 10**6
_HEAD_BYTES = 1 << 16
_PIECE_BYTES = 1 << 22
_GZIP = b"\x1f\x8b"
_TRACE = re.compile(r'\s*\{.*"(traceEvents|schemaVersion|deviceProperties|distributedInfo)"', re.DOTALL)
_CONTROLS = re.compile(r"[\x00-\x07\x0e-\x19]")
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class ForeignFileError(UsageError):
    """A file of no kind that can be imported, as opposed to a damaged one."""


def read_source(path: Path) -> bytearray | str:
    """A trace's JSON in UTF-8, or else the file's text with plain line ends."""
    try:
        with path.open("rb") as file:
            if file.peek(len(_GZIP)).startswith(_GZIP):
                return _content(path, gzip.GzipFile(fileobj=file), file)
            return _content(path, file, file)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UsageError(f"{path} is a gzip file that is cut short or damaged. Copy it again.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _content(path: Path, stream: io.BufferedIOBase, file: io.BufferedIOBase) -> bytearray | str:
    data = bytearray(stream.read(_HEAD_BYTES))
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    head = data.decode(encoding, "replace")
    if not head.strip() and len(data) < _HEAD_BYTES:
        raise ForeignFileError(f"{path} is empty. Check that the job wrote it, and that it was copied whole.")
    if len(_CONTROLS.findall(head)) > len(head) / 50:
        raise ForeignFileError(f"{path} is a binary file. Name a trace or a log as text or gzip, and unpack any other.")
    is_trace = bool(_TRACE.match(head))
    most = MOST_TRACE_BYTES if is_trace else MOST_TEXT_BYTES
    size = os.fstat(file.fileno()).st_size
    while max(size, len(data)) <= most and (piece := stream.read(_PIECE_BYTES)):
        data += piece
        if len(data) > _HARMLESS_BYTES and file.seekable() and len(data) > MOST_PACKING * file.tell():
            raise UsageError(
                f"{path} unpacks to over {MOST_PACKING} times its size, the limit for gzip."
                " If it really is a trace or a log, unpack it first."
            )
    if max(size, len(data)) > most:
        kind, remedy = ("a trace", "Profile fewer steps") if is_trace else ("a CSV or a log", "Import a part of it")
        raise UsageError(f"{path} holds more than {most / 10**6:,g} MB, the limit for {kind}. {remedy}.")
    if is_trace:
        is_plain = encoding != "utf-16" and not data.startswith(codecs.BOM_UTF8)
        return data if is_plain else bytearray(data.decode(encoding, "replace"), "utf-8")
    text = data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
    return _COLOURS.sub("", text).replace("\0", "").replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
