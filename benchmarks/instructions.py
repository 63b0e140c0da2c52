"""The instructions of an empty step in the training process, counted by callgrind. It needs valgrind and a C compiler.

Unlike a time, the count hardly depends on the machine's load. The step is that of `empty-step`. Counting starts after
the checksums of the weights have become rare. Under valgrind a step takes some tens of milliseconds, so the other
threads, whose work mostly goes by the clock, count for more than they would without it.
"""

import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.interleaved import SETUP, under_ddpjobs, write_script

WARM_UP, STEPS = 1030, 256
SWITCH = """\
#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void stop(const char *name) { CALLGRIND_DUMP_STATS_AT(name); CALLGRIND_STOP_INSTRUMENTATION; }
"""
COUNT = f"""
import ctypes
callgrind = ctypes.PyDLL(address)

def count(name, warm_up=20):
    train(warm_up)
    callgrind.start()
    train(steps)
    callgrind.stop(name.encode())

if "DDPJOBS_RUN_DIR" in os.environ:
    count("Job" if variant == "job" else "ddpjobs", {WARM_UP})
else:
    count("bare")
    with torch.profiler.profile():
        count("torch.profiler")
    import least_hooks
    count("least hooks")
os._exit(0)
"""


def instructions(folder: Path, rounds: int) -> bool:
    print(f"Instructions of an empty step on one rank, over {STEPS} steps")
    (folder := folder / "instructions").mkdir()
    write_script(folder, SETUP + COUNT)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "switch.so"], input=SWITCH.encode(), check=True
    )
    valgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--separate-threads=yes"]
    valgrind += ["--fair-sched=yes", f"--callgrind-out-file={folder}/counts.%p"]
    alone = ["env", "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0", "OMP_NUM_THREADS=1"]
    ways = [([*alone, *valgrind, sys.executable, "turns.py"], "plain")]
    ways += [under_ddpjobs(1, variant, "--wrap", shlex.join(valgrind)) for variant in ("plain", "job")]
    for launcher, variant in ways:
        words = [*launcher, folder / "switch.so", variant, "1", "0", str(STEPS)]
        if (done := subprocess.run(words, cwd=folder, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{words} failed:\n{done.stdout}{done.stderr}")
    counts = read_counts(folder)
    bare = counts.pop("bare")
    print(f"  {'bare':<16} {bare[0]:,.0f} on the training thread, and {bare[1]:,.0f} on the others")
    for name, (own, others) in counts.items():
        print(f"  {name:<16} {own - bare[0]:+,.0f} ({own / bare[0] - 1:+.1%}), and {others - bare[1]:+,.0f}")
    return sum(counts["ddpjobs"]) < sum(counts["torch.profiler"])


def read_counts(folder: Path) -> dict[str, list[float]]:
    """For each way, the instructions of a step on the main thread, and on all others."""
    counts: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for file in sorted(folder.glob("counts.*-*")):
        text = file.read_text(errors="replace")
        if found := re.search(r"(?s)thread: (\d+).*?Client Request: ([^\n]+).*?summary: (\d+)", text):
            counts[found[2]][found[1] != "1"] += int(found[3]) / STEPS
    return counts
