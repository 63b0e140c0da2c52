import os
from pathlib import Path

import pytest

from ddpjobs import UsageError
from ddpjobs.launch.entrypoint import find_script
from ddpjobs.launch.snapshot import source_tree
from tests.support import made_run, write


def copied(root="."):
    return sorted(map(str, source_tree.list_code(Path(root).resolve(), None)))


def test_code_and_configuration_are_copied_and_nothing_else():
    code = ["conf/model/small.yaml", "lib/ops.cu", "lib/util.py", "train.py"]
    others = ["data/x.npy", "last.pt", ".git/hook.py", "env/pyvenv.cfg", "env/lib/a.py", "wandb/run/train.py"]
    for name in code + others:
        write(name)
    write("data/big.json", "0" * 2_000_000)
    write(made_run("runs/old").code / "train.py")
    assert copied() == code


def test_a_data_set_of_many_small_texts_is_no_configuration():
    for number in range(600):
        write(f"corpus/{number}.txt")
    assert copied() == []


def test_the_ignore_file_takes_names_and_paths():
    for name in ("train.py", "old/a.py", "lib/old/b.py", "lib/scratch_1.py", "lib/keep.py", "notes/a.py"):
        write(name)
    Path(".ddpjobsignore").write_bytes(b"\xef\xbb\xbf# not these\r\nold/\r\nlib/scratch_*\r\n\r\n/notes\r\n")
    assert copied() == ["lib/keep.py", "train.py"]
    write(".ddpjobsignore", "old\n" * 300_000)
    with pytest.raises(UsageError, match="1 MB"):
        copied()


def test_linked_code_is_copied_and_linked_data_and_circles_are_not():
    write("elsewhere/shared/util.py")
    write("elsewhere/outputs/config.json")
    write("project/train.py")
    for name, target in (("shared", "../elsewhere/shared"), ("out", "../elsewhere/outputs"), ("self", ".")):
        os.symlink(target, f"project/{name}")
    os.symlink("nowhere", "project/broken.py")
    assert copied("project") == ["shared/util.py", "train.py"]


def test_past_the_cap_the_message_names_it_and_the_largest_part():
    os.truncate(write("vendor/huge.so"), source_tree.MAX_BYTES + 1)
    with pytest.raises(UsageError, match=r"100 MB.*largest part is vendor.*\.ddpjobsignore"):
        copied()


def test_the_tree_is_the_scripts_project_from_wherever_it_is_started(tmp_path):
    write("project/pyproject.toml")
    script = find_script(str(write("project/tools/train.py")), path_may_change=False)
    assert (script.source, script.path) == (str(tmp_path / "project"), "tools/train.py")


def test_a_script_in_the_home_directory_does_not_take_all_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("train.py", "package/__init__.py", "other-project/big.py"):
        write(name)
    assert copied() == ["package/__init__.py", "train.py"]


def test_a_module_is_found_without_importing_it_and_an_installed_one_is_not_copied(tmp_path):
    write("package/__init__.py", "raise SystemExit")
    write("package/train.py")
    assert find_script("-m package.train", path_may_change=False).source == str(tmp_path)
    assert find_script("-m json.tool", path_may_change=False).source is None


def test_a_package_named_like_a_logger_and_many_configurations_are_still_code():
    names = [f"src/conf/{number}.yaml" for number in range(600)] + ["src/loggers/wandb/__init__.py"]
    for name in (*names, *(f"src/data/{number % 2}/{number}.json" for number in range(600))):
        write(name)
    assert copied() == sorted(names)
