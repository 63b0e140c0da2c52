"""Fills in `{dir}` and a grid's `{NAME}` in a script's arguments. Other braces, and Hydra's `${NAME}`, stay."""

import re
from collections.abc import Mapping, Sequence

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")


def names_in(args: Sequence[str]) -> set[str]:
    return {name for arg in args for name in _PLACEHOLDER.findall(arg)}


def filled(args: Sequence[str], values: Mapping[str, str]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), arg) for arg in args]
