import re

from tests.support import ROOT


def test_every_field_case_names_a_test_that_exists():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    rows = re.findall(r"(?m)^\| (?!Situation).*", (ROOT / "docs/field-cases.md").read_text())
    named = [re.findall(r"`(test_\w+)`", row) for row in rows]
    assert named
    assert all(named)
    assert [name for names in named for name in names if f"def {name}(" not in sources] == []
