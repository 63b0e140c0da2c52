"""Counts the GPUs in Slurm's lists of generic resources (gres)."""

import re


def count_gpus(gres: str) -> int | None:
    """Reads `gres:gpu:2` (Slurm 22.05), `gres/gpu:a100:2,gres/nic` and `gpu:2(IDX:0,3)`. None if no entry is a GPU."""
    plain = re.sub(r"\(CNT:(\d+)\)", r":\1", re.sub(r"\(IDX:[^)]*\)", "", gres))
    entries = (re.split("[:=]", re.sub("^gres[:/]", "", entry)) for entry in plain.split(","))
    counts = [int(fields[-1]) if fields[-1].isdecimal() else 1 for fields in entries if fields[0] == "gpu"]
    return sum(counts) if counts else None
