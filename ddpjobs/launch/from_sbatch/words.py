"""Splits bash into commands and words, and expands the variables that the script has set to plain text.

Any other expansion, such as `$HOME`, `$(hostname)` or `*`, stays in its word in a sealed form without space or quote.
"""

import math
import os
import re
import shlex
from collections.abc import Iterator

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
ASSIGNMENT = re.compile(rf"({NAME})(\+?)=(.*)", re.DOTALL)
_SEALED = re.compile("\0([0-9a-f]*)\0")
_SPACE = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_OPERATOR = re.compile(r"(?P<redirection>(?:\d*(?:<<<|<<-?|>>|[<>]&?)|&>>?)(?!\())|&&|\|\||\|&|[;&|\n()]")
_PLAIN_VARIABLE = re.compile(rf"\$(?:{NAME}|[\d@*#?$!])")
_PARAMETER = re.compile(rf"\$\{{?({NAME})(\[[@*]\])?(?::?([-=?])(.*))?\}}?", re.DOTALL)
_PATTERN = re.compile(r"\*|\{[\w./-]*(?:,|\.\.)[\w.,/-]*\}")
_CLOSERS = {"$'": "'", "$(": ")", "${": "}", "<(": ")", ">(": ")", '"': '"', "'": "'", "`": "`", "(": ")"}
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}", "!"}


def _end_of_piece(text: str, start: int, *, quoted: bool = False) -> int:
    """Where the quotation, expansion, escape or single character at `start` ends."""
    if text[start] == "\\":
        return start + 2
    if match := _PLAIN_VARIABLE.match(text, start) or _PATTERN.match(text, start):
        return match.end()
    openers = ("$(", "${", "`") if quoted else _CLOSERS
    if not (opener := next((one for one in openers if text.startswith(one, start)), None)):
        return start + 1
    at = start + len(opener)
    while at < len(text) and text[at] != _CLOSERS[opener]:
        if opener in ("'", "$'", "`"):
            at += 2 if text[at] == "\\" and opener != "'" else 1
        elif text[at] == "#" and text[at - 1].isspace() and opener in ("(", "$("):
            at += len(text[at:].partition("\n")[0])
        else:
            at = _end_of_piece(text, at, quoted=opener == '"')
    return at + 1


def _pieces(text: str, *, quoted: bool = False) -> Iterator[str]:
    at = 0
    while at < len(text):
        end = _end_of_piece(text, at, quoted=quoted)
        yield text[at:end]
        at = end


def commands(text: str) -> list[list[str]]:
    """The simple commands, as words that are not yet expanded, without redirections and keywords."""
    found: list[list[str]] = [[]]
    at, is_target = 0, False
    while at < len(text):
        if match := _SPACE.match(text, at):
            at = match.end()
        elif match := _OPERATOR.match(text, at):
            at, is_target = match.end(), bool(match["redirection"])
            if not is_target:
                found.append([])
        else:
            start, at = at, _end_of_piece(text, at)
            while at < len(text) and (text[at] not in " \t\n;&|<>()" or text[at - 1 : at + 1] == "=("):
                at = _end_of_piece(text, at)
            if not is_target and (found[-1] or text[start:at] not in _KEYWORDS):
                found[-1].append(text[start:at])
            is_target = False
    return [command for command in found if command]


def assignments(command: list[str]) -> list[re.Match[str]]:
    """Those of a command that does nothing but assign."""
    if command[0] in ("export", "declare", "readonly", "typeset", "local"):
        return [match for word in command[1:] if (match := ASSIGNMENT.fullmatch(word))]
    matches = [match for word in command if (match := ASSIGNMENT.fullmatch(word))]
    return matches if len(matches) == len(command) else []


def names_used(text: str) -> set[str]:
    """It may find too many, as within single quotes."""
    sums = " ".join(re.findall(r"\(\((.*)\)\)", text))
    exported = " ".join(re.findall(rf"(?m)\bexport((?: +{NAME}\b(?!=))+)", text))
    return {*re.findall(rf"\$\{{?[#!]?({NAME})", text), *re.findall(NAME, f"{sums} {exported}")}


def _seal(expansion: str) -> str:
    """A space before the expansion says that it had no quotes, and so may give any number of words."""
    return f"\0{expansion.encode().hex()}\0"


def unknowns(word: str) -> list[str]:
    """The expansions that are left in a word."""
    return [bytes.fromhex(digits).decode().strip() for digits in _SEALED.findall(word)]


def unsealed(word: str) -> str:
    return _SEALED.sub(lambda match: unknowns(match[0])[0], word)


def shell_word(word: str) -> str:
    """For a shell to read. Only the expansions that are left in the word mean anything to it."""
    quoted = ""
    # In an ASCII locale, Python leaves the UTF-8 in a path undecoded.
    parts = _SEALED.split(word.encode(errors="surrogateescape").decode(errors="surrogateescape"))
    for place, part in enumerate(parts):
        if place % 2:
            expansion = re.sub(r"\\\n\s*", "", bytes.fromhex(part).decode())
            is_bare = expansion.lstrip().startswith("$'") or (expansion[0] == " " and not parts[place + 1])
            quoted += expansion.strip() if is_bare or _PATTERN.fullmatch(expansion) else f'"{expansion.strip()}"'
        elif not part.isprintable():
            escaped = (c if c.isprintable() and c not in "\\'" else f"\\U{ord(c):08x}" for c in part)
            quoted += f"$'{''.join(escaped)}'"
        elif part:
            quoted += shlex.quote(part)
    return quoted or "''"


class Variables:
    def __init__(self, known: dict[str, str]) -> None:
        self._values = {name: [value] for name, value in known.items()}
        self.assigned: set[str] = set()
        """All that the script sets. The shell in which the user submits has none of these."""

    def learn(self, command: list[str], *, is_certain: bool) -> None:
        """After an assignment that may not happen, as in an `if`, the variable's value is unknown."""
        if command[0] == ":":
            self.expand(command)
        if command[0] in ("read", "mapfile", "readarray", "for", "unset"):
            for name in command[1:]:
                self._set(name, None)
        for match in assignments(command):
            name, appends, text = match.groups()
            before = self._values.get(name, None if name in self.assigned else []) if appends else []
            if not is_certain or before is None:
                self._set(name, None)
            elif text.startswith("("):
                self._set(name, before + self.expand([word for line in commands(text[1:-1]) for word in line]))
            else:
                self._set(name, ["".join(before) + self.value(text)])

    def _set(self, name: str, value: list[str] | None) -> None:
        self.assigned.add(name)
        self._values.pop(name, None)
        if value is not None:
            self._values[name] = value

    def expand(self, words: list[str]) -> list[str]:
        fields: list[str] = []
        for word in words:
            fields += [self.value(word)] if ASSIGNMENT.match(word) and not fields else self._fields(word, splits=True)
        return fields

    def from_environment(self, word: str) -> str:
        """Fills in the variables that the job would have inherited from the user's shell."""

        def inherited(match: re.Match[str]) -> str:
            name = unsealed(match[0]).strip("${}")
            return match[0] if name in self.assigned or name.startswith("SLURM") else os.environ.get(name, match[0])

        return _SEALED.sub(inherited, word)

    def value(self, word: str) -> str:
        return " ".join(self._fields(word, splits=False))

    def _fields(self, word: str, *, splits: bool) -> list[str]:
        fields: list[str | None] = [None]  # None is a field that nothing has started, not even "".

        def add(first: str | None = None, *others: str | None) -> None:
            if first is not None:
                fields[-1] = (fields[-1] or "") + first
            fields.extend(others)

        for piece in _pieces(re.sub(r"^~(?=/|$)", "${HOME}", word)):
            if piece.startswith("'"):
                add(piece[1:-1])
            elif piece.startswith('"'):
                if piece == '""':
                    add("")
                for inner in _pieces(piece[1:-1], quoted=True):
                    add(*self._piece(inner, quoted=True))
            elif piece.startswith("$'"):
                add(_seal(piece))
            elif piece.startswith("$") and splits:
                text = _SEALED.sub(lambda match: _seal(f" {unsealed(match[0])}"), " ".join(self._piece(piece)))
                add(*(part or None for part in re.split(r"[ \t\n]+", text.replace("*", _seal("*")))))
            elif splits and _PATTERN.fullmatch(piece):
                add(_seal(piece))
            else:
                add(*self._piece(piece))
        return [field for field in fields if field is not None]

    def _piece(self, piece: str, *, quoted: bool = False) -> list[str]:
        if piece.startswith("\\"):
            return [] if piece == "\\\n" else [piece if quoted and piece[1:] not in '$`"\\' else piece[1:]]
        if len(piece) == 1 or piece.startswith(("(", "{")):
            return [piece]
        if not (match := _PARAMETER.fullmatch(piece.removesuffix("}") if piece[1] == "{" else piece)):
            return [self._computed(piece) if piece.startswith("$((") else _seal(piece)]
        name, is_array, operator, default = match.groups()
        has_default = operator in ("-", "=")
        if name in self._values and not (has_default and self._values[name] == [""]):
            return self._values[name] if is_array else self._values[name][:1] or [""]
        is_unset = name not in self.assigned and name not in os.environ and not name.startswith("SLURM")
        if not (has_default and (is_unset or name in self._values)):
            return [_seal(piece)]
        value = [self.value(default)]
        if operator == "=":
            self._set(name, value)
        return value

    def _computed(self, arithmetic: str) -> str:
        """Only a product is worked out, as for the number of ranks. The user's shell can do the rest."""

        def number(match: re.Match[str]) -> str:
            value = "".join(self._values.get(match[1] or match[2], ()))
            return value if value.isdecimal() else match[0]

        filled = re.sub(rf"\$\{{({NAME})\}}|\$?({NAME})", number, arithmetic)
        factors = [factor.strip() for factor in filled[3:-2].split("*")]
        is_product = all(re.fullmatch("[1-9][0-9]{0,8}", factor) for factor in factors)
        return str(math.prod(map(int, factors))) if is_product else _seal(filled)
