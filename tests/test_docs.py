import re
from pathlib import Path

import pytest

import ddpjobs
from ddpjobs.config.settings import KEYS
from ddpjobs.config.templates import load_template
from ddpjobs.store.schema import ATTEMPTS, RECORDED
from tests.manual import PAGES, blocks, save_files
from tests.support import ROOT, made_run, record_attempt, write


def test_a_script_learns_and_its_results_read_back_from_python(here):
    save_files("docs/first-job.md")
    state, loss = here.run("python", write("study.py", *blocks("docs/api.md", "python"))).stdout.split()
    assert state == "completed"
    assert float(loss) < 1e-3


def test_the_example_of_uneven_data_learns(here):
    run = ddpjobs.run(write("train.py", blocks("docs/uneven.md", "python")[0]), ranks=2)
    assert run.results().metrics["value"].iloc[-1] < 1e-3


def test_the_h5py_example_reads_a_results_file(monkeypatch):
    record_attempt(made_run("run"), range(3))
    monkeypatch.chdir("run")
    exec(blocks("docs/results.md", "python")[0], found := {})
    assert (found["slowest_rank"].tolist(), len(found["losses"])) == ([1, 1, 1], 6)


def test_the_template_page_has_every_key_and_a_valid_example():
    listed = re.findall(r"(?m)^\| `(\w+)` \| (?:`(-\w)` )?\|", (ROOT / "docs/templates.md").read_text())
    assert dict(listed) == {name: key.short_flag or "" for name, key in KEYS.items()}
    assert load_template(write("site.toml", blocks("docs/templates.md", "toml")[0])).gpu_count == 4


@pytest.mark.parametrize("table", [ATTEMPTS, *RECORDED], ids=lambda table: table.name)
def test_the_format_page_follows_the_schema(table):
    section = (ROOT / "docs/results.md").read_text().partition(f"### /{table.name}\n")[2].partition("\n#")[0]
    listed = re.findall(r"(?m)^\| `(\w+)` \| (\w+) \|[^|]*\| (.*) \|$", section)
    assert listed == [(column.name, column.kind, column.doc) for column in table.columns]


def test_every_link_leads_to_a_file():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert set(PAGES[1:]) <= {link.resolve() for link in links}
    assert all(map(Path.exists, links))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_to_a_section_finds_its_heading(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
