"""Takes the examples out of the manual's pages."""

import re

from tests.support import ROOT, write

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language, swaps=None):
    """`swaps` has what a reader would change for their own cluster."""
    text = (ROOT / page).read_text()
    for old, new in (swaps or {}).items():
        assert old in text
        text = text.replace(old, new)
    return re.findall(rf"(?s)```(?:{language})\n(.*?)```", text)


def commands(page, swaps=None):
    lines = "".join(blocks(page, "sh", swaps)).replace("\\\n", "").splitlines()
    return [line.partition("  #")[0].strip() for line in lines if line]


def save_files(page, swaps=None):
    """Those that begin with their name."""
    for text in blocks(page, "python|toml", swaps):
        write(re.match(r"# (\S+)\n", text)[1], text)
