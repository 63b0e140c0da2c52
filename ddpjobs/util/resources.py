"""Locates the templates and example jobs that ship with ddpjobs, and tells library files from the user's."""

import functools
import sysconfig
from pathlib import Path
from typing import Literal


def shipped(kind: Literal["jobs", "templates"]) -> Path:
    """A wheel carries these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / kind if (package / kind).is_dir() else package.parent / kind


def is_library(filename: str) -> bool:
    """Whether a frame's file is part of Python, of an installed package or of ddpjobs, and so not the user's."""
    path = f"/{filename}/"  # A resume asks this of thousands of modules, so it builds no Path.
    return "/site-packages/" in path or "/dist-packages/" in path or filename.startswith(("<", *_homes()))


@functools.cache
def _homes() -> tuple[str, str]:
    return f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parents[1]}/"
