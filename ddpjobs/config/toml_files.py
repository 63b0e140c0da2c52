"""TOML as people type it: a value of one word needs no quotes, and each mistake has its remedy."""

import re
import tomllib
from pathlib import Path

from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log
from ddpjobs.util.text_files import read_text

# Strings and comments are matched only so that nothing inside them is taken for a value.
_PIECE = re.compile(
    r"""
      "{3} (?: \\. | [^\\] )*? (?: "{3,5} | \\?\Z ) | '{3} .*? (?: '{3,5} | \Z )
    | " (?: \\. | [^"\\\n] )* "? | ' [^'\n]* '? | \# [^\n]*
    | = [ \t]* (?P<word> [\w./~:,+@&|*%-]* [\w/] ) (?= [ \t]+ \# | [ \t]* $ )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_NO_TEXT = re.compile(r"true|false|[+-]?(0|[1-9](_?[0-9])*)|0[xob][0-9a-fA-F_]+")
_DIRECTIVE = re.compile(r"^#SBATCH\s", re.MULTILINE)
_FROM_SBATCH = 'Write each #SBATCH line as a key, as in time = "48:00:00", and put the shell lines in setup.'


def read_toml(path: Path) -> dict[str, object]:
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. Save it again, or leave the template out.")
    try:
        keys = tomllib.loads(_PIECE.sub(_quoted, text))
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        remedy = _FROM_SBATCH if _DIRECTIVE.search(text) else _remedy(str(error), line)
        raise UsageError(f"{path} is not valid TOML: {error}, in {line.strip()[:80]!r}. {remedy}") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} holds an endless number or nesting. Check that it is the right file.") from None
    if not keys and _DIRECTIVE.search(text):
        log.warning(f"{path} sets nothing, since TOML takes #SBATCH lines for comments. {_FROM_SBATCH}")
    return keys


def _quoted(piece: re.Match[str]) -> str:
    """TOML itself would refuse 48:00:00, read 12.10 as 12.1, and from its version 1.1 read 10:30 as hours."""
    word = piece["word"]
    return piece[0] if not word or _NO_TEXT.fullmatch(word) else f'= "{word}"'


def _remedy(error: str, line: str) -> str:
    if re.search("overwrite|twice", error):
        return "Set each key once, and begin each [table] once."
    if not line.replace("\t", " ").isprintable():
        return "It holds a special space or a hidden character, as text pasted from a web page can. Type it again."
    if line.lstrip().startswith("```"):
        return "Remove the ``` lines that were copied with the text."
    if "\\" in line:
        return "Put text with a backslash in single quotes."
    return 'Write key = value, with text in straight quotes, as in time = "2 hours".'
