"""The tests' side of nvml.c."""

import math
import shutil
import subprocess
from pathlib import Path

import pytest


def build(folder):
    if not shutil.which("cc"):
        pytest.skip("a C compiler is missing. Run: apt-get install gcc")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source, "-lm"], check=True)
    return folder


class Driver:
    def __init__(self, library, folder):
        folder.mkdir()
        self.library, self.folder = library, folder
        self.env = {"LD_LIBRARY_PATH": f"{folder}:{library}", "NVML_DOUBLE": str(folder)}

    def give(self, *traits):
        for trait in traits:
            (self.folder / trait).touch()

    def readers(self):
        """The number of each GPU, once for each process that has read it."""
        return sorted(int(path.name.split("-")[1]) for path in self.folder.glob("read-*"))


def number_of(uuid):
    return int(uuid[4])


def scripted_joules(uuid, start, end):
    swing = math.cos(2 * math.pi * (start % 3) / 3) - math.cos(2 * math.pi * (end % 3) / 3)
    return (200 + 10 * number_of(uuid)) * (end - start) + 100 * 3 / (2 * math.pi) * swing
