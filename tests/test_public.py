"""What has been released keeps its name. tests/data/public.txt lists it: a release may add lines, and drops none."""

import ast
import dis
import inspect
import re

import msgspec
import pytest
import typer

import ddpjobs
from ddpjobs.analysis.compare.types import Comparison
from ddpjobs.analysis.findings import CAUSES
from ddpjobs.analysis.model.types import Explanation
from ddpjobs.analysis.what_if.parse import Changes
from ddpjobs.cli.app import app
from ddpjobs.config.settings import KEYS
from ddpjobs.doctor.main import Report
from ddpjobs.launch.status import Status
from ddpjobs.util.resources import shipped
from tests.support import ROOT

OUTPUTS = {"status": list[Status], "explain": Explanation, "compare": Comparison, "doctor": Report}
SPECIAL = "__init__", "__fspath__"


def released(kind):
    lines = (ROOT / "tests/data/public.txt").read_text().splitlines()
    found = [line.removeprefix(f"{kind} ") for line in lines if line.startswith(f"{kind} ")]
    assert found
    return found


def names():
    """Each public name and member, with its value. That of an instance's attribute is None."""
    for name in ddpjobs.__all__:
        yield name, (value := getattr(ddpjobs, name))
        if inspect.isclass(value):
            members = {key: getattr(value, key, None) for key in [*dir(value), *attributes_of(value)]}
            yield from ((f"{name}.{key}", one) for key, one in members.items() if key[0] != "_" or key in SPECIAL)


def attributes_of(kind):
    code = dis.get_instructions(kind.__init__) if inspect.isfunction(kind.__init__) else ()
    return [step.argval for step in code if step.opname == "STORE_ATTR"]


def takes_every_call(new, old):
    """Whether each call that fitted the function `old` means the same to `new`."""
    now, before = (inspect.signature(function).parameters for function in (new, old))
    for place, (name, was) in enumerate(before.items()):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            kept = any(one.kind is was.kind for one in now.values())
        else:
            one = now.get(name)
            kept = one and was.default in (was.empty, one.default) and one.kind in (was.kind, was.POSITIONAL_OR_KEYWORD)
            kept = kept and (was.kind is was.KEYWORD_ONLY or list(now).index(name) == place)
        if not kept:
            return False
    added = (one for name, one in now.items() if name not in before)
    return all(one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in added)


def flags():
    main = typer.main.get_command(app)
    for name, command in {"ddpjobs": main, **main.commands}.items():
        for option in (one for one in command.params if one.param_type_name == "option"):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            yield from (f"{name} {flag}{value}" for flag in (option.opts[0], *option.secondary_opts))
            yield from (f"{name} {flag} is {option.opts[0]}" for flag in option.opts[1:])
        yield name


def keys_of(kind, path):
    match kind:
        case msgspec.inspect.StructType():
            for field in kind.fields:
                yield (inner := f"{path}.{field.encode_name}")
                yield from keys_of(field.type, inner)
        case msgspec.inspect.UnionType():
            yield from (key for one in kind.types for key in keys_of(one, path))
        case msgspec.inspect.ListType():
            yield from keys_of(kind.item_type, f"{path}[]")
        case msgspec.inspect.DictType():
            yield from keys_of(kind.value_type, f"{path}.*")


def json_keys():
    return [key for command, kind in OUTPUTS.items() for key in keys_of(msgspec.inspect.type_info(kind), command)]


def words():
    yield from (f"state {state}" for state in ddpjobs.State)
    yield from (f"key {key}" for key in KEYS)
    yield from (f"template {path.stem}" for path in shipped("templates").glob("*.toml"))
    yield from (f"job {path.stem}" for path in shipped("jobs").glob("*.py"))
    yield from (f"cause {cause}" for cause in CAUSES)
    yield from (f"what-if {name}" for name in vars(Changes()))


def keys_written_in(part):
    """The texts that its source gives to dicts as keys."""
    for file in (ROOT / "ddpjobs" / part).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            is_assigned = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            keys = node.keys if isinstance(node, ast.Dict) else [node.slice] if is_assigned else []
            yield from (key.value for key in keys if isinstance(key, ast.Constant))


def test_every_released_name_is_there_and_takes_the_same_calls():
    present, broken = dict(names()), []
    for line in released("name"):
        name, parameters = re.fullmatch(r"([\w.]+)(?:\((.*)\))?", line).groups()
        if parameters is None:
            kept = name in present and not inspect.isfunction(present[name])
        else:
            kept = callable(present.get(name)) and takes_every_call(present[name], eval(f"lambda {parameters}: 0"))
        broken += [line] * (not kept)
    assert broken == []


@pytest.mark.parametrize(("kind", "present"), [("command", flags), ("json", json_keys), ("word", words)])
def test_every_released_flag_key_and_word_is_there(kind, present):
    assert set(released(kind)) - set(present()) == set()


def test_the_figures_of_findings_and_checks_keep_their_keys():
    """They have no type, and only a planted fault brings each out. So this looks for them in the source."""
    present = {f"{part} {key}" for part in ("analysis", "launch/doctor") for key in keys_written_in(part)}
    assert set(released("figure")) - present == set()


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2, **keys: 0, True),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **more: 0, True),
        (lambda z, b=1, *, c=2, **keys: 0, False),
        (lambda a, d=0, b=1, *, c=2, **keys: 0, False),
        (lambda a, *, b=1, c=2, **keys: 0, False),
        (lambda a, b=5, *, c=2, **keys: 0, False),
        (lambda a, b=1, **keys: 0, False),
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d, **keys: 0, False),
    ],
)
def test_a_signature_may_only_grow(new, fits):
    assert takes_every_call(new, lambda a, b=1, *, c=2, **keys: 0) == fits
