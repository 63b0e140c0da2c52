import codecs
from pathlib import Path

import pytest

from ddpjobs import UsageError
from ddpjobs.config.settings import Settings
from ddpjobs.config.templates import load_template
from tests.support import write

CLEAN = 'nodes = 2\ntime = "01:30:00"\nsetup = """\nmodule load a\nmodule load b\n"""\n[env]\nA = "1"\n'


def test_the_shipped_templates_say_what_their_names_say():
    laptop, cpu, one, several, preemptible = map(
        load_template, ["laptop", "cpu-nodes", "gpu-node", "gpu-nodes", "preemptible"]
    )
    assert (laptop.device, laptop.nodes, laptop.gpu_count) == ("cpu", 1, 0)
    assert (cpu.device, cpu.nodes) == ("cpu", 2)
    assert (one.nodes, several.nodes) == (1, 2)
    assert one.gpu_count == several.gpu_count == preemptible.gpu_count == 2
    assert (preemptible.partition, preemptible.checkpoint_every) == ("preemptible", "5m")


def test_extends_replaces_keys_and_merges_tables():
    write("site/base.toml", 'nodes = 2\naccount = "lab"\n[env]\nA = "1"\nB = "2"')
    write("site/big.toml", 'extends = "base"\nnodes = 8\n[env]\nB = "3"')
    assert load_template("site/big.toml") == Settings(nodes=8, account="lab", env={"A": "1", "B": "3"})


def test_a_users_copy_reaches_the_copies_that_extend_it_and_may_extend_the_original():
    write("templates/gpu-node.toml", 'extends = "gpu-node"\naccount = "lab"')
    write("templates/mine.toml", 'extends = "gpu-node"')
    assert (load_template("mine").account, load_template("mine").gpu_count) == ("lab", 2)


def test_a_name_is_found_in_the_users_configuration(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    write("config/ddpjobs/templates/site.toml", 'qos = "long"')
    assert load_template("site").qos == "long"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace('"01:30:00"', "01:30:00").encode(),
        CLEAN.replace("nodes = 2", 'Nodes = "2"').replace("[env]", "[ENV]").replace('"1"', "1").encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "unquoted time", "other case and quoting"],
)
def test_a_template_is_read_as_meant_however_it_was_saved(data):
    Path("saved.toml").write_bytes(data)
    expected = Settings(nodes=2, time="01:30:00", setup=("module load a", "module load b"), env={"A": "1"})
    assert load_template("saved.toml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partion = 'gpu'", r"t\.toml: unknown key 'partion'\. Did you mean partition\?"),
        ("nodes = 'two'", r"t\.toml: nodes: expected a whole number"),
        ("nodes = true", "nodes: expected a whole number"),
        ("nodes = 0", "from 1 up"),
        ("pin = 'gpu'", "node or rank"),
        ("mem = '1.5G'", "64G"),
        ("time = 48:00:00", 'time = "48:00:00"'),
        ("nodes = 1\nnodes = 2", "Set each key once"),
        ("nodes =\N{NO-BREAK SPACE}1", "special space"),
        ("\n", "is empty"),
        ("nodes = 1\nNodes = 2", "given twice"),
        ('name = "a\\nrm x"', "line break"),
        ("[env]\nA = '1'\nnodes = 2", r"nodes stands under \[env\]"),
        ("[env]\n'A;B' = '1'", "a variable's name"),
        ("[sbatch]\nntasks = 4", "ntasks_per_node"),
        ("[sbatch]\ntime = '1h'", r"above the \[sbatch\] table"),
        ("extends = 't.toml'", "circle"),
        ("extends = 'gpu-nod'", r"Did you mean gpu-node\?"),
        ("extends = ['a', 'b']", "one name or file"),
        pytest.param("#" * 2_000_000, "larger than 1 MB", id="huge"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        load_template(write("t.toml", text))


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({}, None),
        ({"gpus_per_node": 4}, 4),
        ({"gpus_per_node": "a100:4"}, 4),
        ({"sbatch": {"gpus": "a100:2"}}, 2),
        ({"sbatch": {"gres": "gpu"}}, 1),
        ({"sbatch": {"gres": "gpu:2"}}, 2),
        ({"sbatch": {"gres": "tmp:10G,gpu:a100:3"}}, 3),
    ],
)
def test_gpus_are_counted_in_each_spelling(keys, count):
    assert Settings().overridden(keys).gpu_count == count
