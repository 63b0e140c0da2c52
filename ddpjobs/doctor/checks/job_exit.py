"""Judges the checking job itself: why Slurm would not start it, or how it ended."""

import re
from pathlib import Path

from ddpjobs.doctor.checks.result import ASK, Check, CheckStatus, named, toml
from ddpjobs.launch.commands import shell
from ddpjobs.store.doctor_records import Done, Records

NEVER_STARTS = re.compile(r"Partition(Node|Time)Limit|PartitionConfig|BadConstraints|Invalid|(QOS|Assoc)Max\w+PerJob")
"""Slurm's reasons for a wait that no other job's end will cure."""
_REMEDIES = {
    "account|qos$|invalid ?qos": "Set account and qos to ones that `sacctmgr show associations user=$USER` lists.",
    "time ?limit|WallDuration": "Give the doctor a shorter limit, with -t. `sinfo -s` lists each partition's longest.",
    "nodelimit|node count": "Lower nodes, or choose a larger partition. `sinfo -s` lists their sizes.",
}


def judge_refusal(detail: str, partitions: list[str]) -> Check:
    """`partitions` are as sinfo lists them, with a star on the default."""
    if re.search("invalid partition|no partition", detail, re.IGNORECASE) and partitions:
        names = [name.rstrip("*") for name in sorted(partitions, key=lambda name: not name.endswith("*"))]
        return Check(
            "job", CheckStatus.FAILED, detail, f"This cluster has {named(names)}:", toml({"partition": names[0]})
        )
    other = f"Ask for no more than the partition's nodes have, which `sinfo -o '%P %c %m %G %f'` lists, or {ASK}."
    fix = next((fix for pattern, fix in _REMEDIES.items() if re.search(pattern, detail, re.IGNORECASE)), other)
    return Check("job", CheckStatus.FAILED, detail, fix)


def judge_end(name: str, records: Records, ended: str, folder: Path) -> Check:
    if records.first(Done):
        return Check("job", CheckStatus.OK, f"{name} ran to the end")
    if failed := [line for line in records.other_lines if line.startswith(shell.SETUP_FAILED)]:
        return Check(
            "job", CheckStatus.FAILED, failed[0].removeprefix("ddpjobs: "), "Mend or remove that line of setup."
        )
    if "CANCELLED" in ended:
        return Check("job", CheckStatus.FAILED, f"{name} was cancelled", "Run the doctor again.")
    if not records.other_lines:
        detail = f"{name} left no log ({ended}): its first node can write neither in {folder} nor in your home"
        return Check("job", CheckStatus.FAILED, detail, "Choose a folder that the nodes share, with --dir.")
    fix = "The first node must see this Python environment, under the same path. The log may say more."
    if re.search("TIMEOUT|time limit|nothing happened", ended):
        fix = "If the setup lines take so long, give the doctor more time, with -t."
    elif "OUT_OF_MEMORY" in ended:
        return Check("job", CheckStatus.FAILED, f"{name} ran out of memory", "Ask for more:", toml({"mem": "16G"}))
    return Check("job", CheckStatus.FAILED, f"{name} ended early ({ended}), after: {records.last_words()}", fix)
