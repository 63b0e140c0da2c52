"""Runs planted_job.py: here or on two nodes, with the link and the GPU doubles that a case asks for."""

import json
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ddpjobs
from benchmarks.remedies import throttled

DOUBLES = Path(__file__).resolve().parents[1] / "tests" / "doubles"
MODELS = "cnn", "transformer", "gru", "offloaded"


@dataclass
class Case:
    plan: dict[str, Any]
    ranks: int = 2
    nodes: int = 1
    megabits: int = 0
    gpus: int = 0
    """Of the double of NVML."""
    traits: dict[str, str] = field(default_factory=dict)
    interference: dict[str, Any] = field(default_factory=dict)
    """More of the plan, which the job's arguments do not show."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Of the template."""


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        (code := self.folder / "code").mkdir()
        self.script = Path(shutil.copy(Path(__file__).with_name("planted_job.py"), code))
        library = self.folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, DOUBLES / "nvml.c", "-lm"], check=True)
        self._paces: dict[str, float] = {}

    def pace(self, model: str) -> float:
        """The seconds of a healthy step, by which faults are dosed."""
        if model not in self._paces:
            steps = self.run(Case({"model": model, "epochs": 1})).results().steps
            self._paces[model] = float(steps["seconds"].median())
        return self._paces[model]

    def run(self, case: Case) -> ddpjobs.Run:
        """The double's files are in the folder `driver`, beside the run's."""
        (driver := Path(tempfile.mkdtemp(prefix=f"{time.time():.0f}-", dir=self.folder), "driver")).mkdir()
        keys: dict[str, Any] = {"dir": driver.with_name("run"), "wait": True, "device": "cpu", **case.keys}
        keys["env"] = {"INTERFERENCE": json.dumps(case.interference)} if case.interference else {}
        if case.gpus:
            for name, text in case.traits.items():
                (driver / name).write_text(text)
            keys["share_gpus"] = case.gpus < case.ranks
            keys["env"] |= {"LD_LIBRARY_PATH": str(self.folder), "NVML_DOUBLE": str(driver), "DOUBLES": str(DOUBLES)}
            keys["env"]["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(case.gpus)))
        with ExitStack() as stack:
            if case.megabits:
                stack.enter_context(throttled(case.megabits))
            if case.nodes > 1 or case.megabits:
                keys |= {"nodes": case.nodes, "ntasks_per_node": case.ranks // case.nodes, "cpus_per_task": 1}
                run = ddpjobs.submit(self.script, [json.dumps(case.plan)], **keys)
            else:
                run = ddpjobs.run(self.script, [json.dumps(case.plan)], ranks=case.ranks, **keys)
        if run.state != "completed":
            raise RuntimeError(f"{case}: {run.state}, {run.reason}")
        return run
