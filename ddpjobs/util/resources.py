"""Locates the templates and example jobs that ship with ddpjobs, and tells library files from the user's."""

import sysconfig
from pathlib import Path
from typing import Literal


def shipped(kind: Literal["jobs", "templates"]) -> Path:
    """A wheel carries these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / kind if (package / kind).is_dir() else package.parent / kind


def is_library(filename: str) -> bool:
    """Whether a frame's file is part of Python, of an installed package or of ddpjobs, and so not the user's."""
    path = Path(filename)
    homes = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
    installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return installed or filename.startswith("<") or any(map(path.is_relative_to, homes))
