"""One row for each run, from results.h5 alone. Copy it: it needs h5py and pandas, and neither ddpjobs nor torch.

    python scripts/example_analysis.py runs/my-sweep runs/train copied.h5 --csv table.csv

docs/results.md describes the file. What was not measured is shown as a dash.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import h5py
import pandas as pd

PHASES = ["data", "forward", "backward", "sync", "optimizer", "other"]


def read(file: h5py.File, group: str, columns: list[str]) -> pd.DataFrame:
    """A dataset of rank x step is laid out rank after rank. A column that the file lacks is NaN."""
    found = {}
    for column in columns:
        if (path := f"{group}/{column}") in file:
            values = file[path][:].ravel()
            found[column] = file[f"{path}s"].asstr()[:][values] if f"{path}s" in file else values  # Labels are indices.
    return pd.DataFrame(found).reindex(columns=columns)


def speed(file: h5py.File) -> dict[str, float]:
    """A step's mean length, and the share of each phase. A rank that has no record of a step has NaN there."""
    steps = read(file, "steps", ["seconds", *PHASES]).dropna(subset="seconds")
    shares = steps[PHASES].sum(min_count=1) / steps["seconds"].sum()
    row = {"steps": len(read(file, "steps", ["step"])), "ms a step": 1000 * steps["seconds"].mean()}
    return row | {f"{phase} %": 100 * shares[phase] for phase in ("data", "sync")}


def last_metrics(file: h5py.File) -> dict[str, float]:
    """Each metric at its last step, as the mean over the ranks' samples. A loss that ended as NaN stays NaN."""
    row = {}
    for name, rows in read(file, "metrics", ["name", "step", "value", "count"]).groupby("name"):
        last = rows[rows["step"] == rows["step"].max()]
        weights = last["count"].where(last["count"] >= 0, 1)  # Between steps, there is no count.
        row[str(name)] = (last["value"] * weights / weights.sum()).sum(skipna=False)
    return row


def gpu_joules(file: h5py.File) -> float:
    """Each GPU's counter starts anew in each attempt."""
    gpus = read(file, "gpus", ["attempt", "uuid", "energy"])
    return float(gpus.groupby(["attempt", "uuid"])["energy"].max().sum(min_count=1))


def summary(path: Path) -> dict[str, Any]:
    try:
        with h5py.File(path, "r", locking=False) as file:  # NFS may refuse HDF5's locks.
            if file.attrs.get("format") != 1:
                return {"state": "unread", "reason": "not a results file of format 1"}
            grid = {f"--{name}": value for name, value in json.loads(file.attrs.get("grid", "{}")).items()}
            figures = speed(file) | {"GPU joules": gpu_joules(file)}
            facts = {"state": file.attrs["state"], "reason": file.attrs["reason"]}
            return grid | last_metrics(file) | figures | facts
    except OSError:
        return {"state": "unread", "reason": "no readable results.h5 yet; ddpjobs.load(RUN) builds it"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, metavar="RUN", help="a sweep, a run, or a results file")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the table there too")
    options = parser.parse_args()

    rows: dict[str, dict[str, Any]] = {}
    for path in options.paths:
        folders = [path] if (path / "run.json").exists() else sorted(run.parent for run in path.glob("*/run.json"))
        if not folders and not path.is_file():
            parser.error(f"{path} is not a sweep, a run or a results file")
        rows |= {str(folder): summary(folder / "results.h5") for folder in folders} or {str(path): summary(path)}

    table = pd.DataFrame(list(rows.values()), index=pd.Index(rows, name="run"))
    reasons = table.pop("reason")
    table.insert(0, "state", table.pop("state"))
    print(table.dropna(axis="columns", how="all").to_string(float_format="{:.5g}".format, na_rep="-"))
    for run, reason in reasons[reasons != ""].items():
        print(f"{run}: {reason}")
    if options.csv:
        table.assign(reason=reasons).to_csv(options.csv)


if __name__ == "__main__":
    main()
