"""The instructions of an empty step in the training process, counted by callgrind. It needs valgrind and a C compiler.

Unlike a time, the count hardly depends on the machine's load. The step is that of `empty-step`. Counting starts after
the checksums of the weights have become rare. valgrind slows the steps and not the clock, so the recorder is woken by
hand: never for "hooks only", and otherwise every 50 steps, as with steps of 10 ms. All threads are counted.
The node's sampler is another process, and is left out with the rows that it sends.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.interleaved import SETUP, Way, under_ddpjobs, write_script

WARM_UP, STEPS = 1030, 250
SWITCH = """\
#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void stop(const char *name) { CALLGRIND_DUMP_STATS_AT(name); CALLGRIND_STOP_INSTRUMENTATION; }
"""
COUNT = f"""
import ctypes
callgrind = ctypes.PyDLL(address)

def count(name, wake=lambda: None):
    train(20)
    callgrind.start()
    for _ in range(steps // 50):
        wake()
        train(50)
    callgrind.stop(name.encode())

if "DDPJOBS_RUN_DIR" in os.environ:
    from ddpjobs.observe import recorder
    from ddpjobs.rank.process import RankProcess
    own, name = RankProcess.services.context.recorder, "Job" if variant == "job" else "ddpjobs"
    recorder.FLUSH_SECONDS = 1e6
    train({WARM_UP})
    own.catch_up()
    count(name + ", hooks only")
    own.catch_up()
    count(name, own._wake.set)
else:
    count("bare")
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
    valgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no"]
    valgrind += ["--trace-children=yes", "--trace-children-skip=*/sh"]  # sh starts the sampler.
    valgrind += ["--fair-sched=yes", f"--callgrind-out-file={folder}/counts.%p"]
    alone = ["env", "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0", "OMP_NUM_THREADS=1"]
    ways: list[Way] = [([*alone, *valgrind, sys.executable, "turns.py"], "plain")]
    flags = "--wrap", shlex.join(valgrind), "--sample-every", "1h"
    ways += [under_ddpjobs(1, variant, *flags) for variant in ("plain", "job")]
    for launcher, variant in ways:
        words: list[str | Path] = [*launcher, folder / "switch.so", variant, "1", "0", str(STEPS)]
        if (done := subprocess.run(words, cwd=folder, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{words} failed:\n{done.stdout}{done.stderr}")
    counts = read_counts(folder)
    bare = counts.pop("bare")
    print(f"  {'bare':<20} {bare:,.0f}")
    for name, count in sorted(counts.items(), key=lambda pair: pair[1]):
        print(f"  {name:<20} {count - bare:+,.0f} ({count / bare - 1:+.1%})")
    return {"ddpjobs", "Job"} <= counts.keys()


def read_counts(folder: Path) -> dict[str, float]:
    texts = (file.read_text(errors="replace") for file in folder.glob("counts.*"))
    found = (re.search(r"(?s)Client Request: ([^\n]+).*?summary: (\d+)", text) for text in texts)
    return {one[1]: int(one[2]) / STEPS for one in found if one}
