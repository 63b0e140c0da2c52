"""Where the templates and example jobs that come with ddpjobs are."""

from pathlib import Path
from typing import Literal


def shipped(kind: Literal["jobs", "templates"]) -> Path:
    """A wheel carries these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / kind if (package / kind).is_dir() else package.parent / kind
