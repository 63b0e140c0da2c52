"""results.h5 as DataFrames."""

import json
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from ddpjobs.config.errors import UsageError
from ddpjobs.config.states import State
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.hdf5 import build_results, is_current, open_results
from ddpjobs.store.journal import Columns, missing
from ddpjobs.store.manifest import Manifest, check_format
from ddpjobs.store.schema import ATTEMPT, ATTEMPTS, EVENTS, METRICS, RANK, RANKS, SPANS, STEPS, Table

_JSON_ATTRIBUTES = ("arguments", "settings", "versions")


class Results:
    """What a run recorded, as long DataFrames whose columns are named as in results.h5.

    It is a copy in memory: load it again to see a running job's newer records.
    """

    def __init__(self, path: Path) -> None:
        self.path: Path | None = path
        """The file that was read. None if the run's folder could not be written, and a temporary one was."""
        try:
            with open_results(path) as file:
                check_format(int(file.attrs["format"]), path)
                self.attrs: dict[str, Any] = {name: _attribute(name, value) for name, value in file.attrs.items()}
                """The file's attributes: name, state, reason, script, arguments, settings, versions and so on."""
                self._groups = {table.name: _read_group(file[table.name]) for table in (ATTEMPTS, RANKS, STEPS)}
                self._groups |= {table.name: _read_rows(file, table) for table in (METRICS, SPANS, EVENTS)}
        except UsageError:
            raise
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{path} is cut short, or is not a results file of ddpjobs ({error})."
                " Load the run's folder instead, which builds the file again."
            ) from None

    @classmethod
    def of_run(cls, folder: RunFolder, manifest: Manifest) -> "Results":
        """Reads a run's results.h5, and first builds it if it is missing or stale."""
        journals_deleted = not manifest.state.active and not folder.list_journals() and folder.results.exists()
        with suppress(OSError, RuntimeError):
            if not (journals_deleted or is_current(folder, manifest)):
                build_results(folder, manifest, folder.results)
            return cls(folder.results)
        with tempfile.TemporaryDirectory() as scratch:
            build_results(folder, manifest, Path(scratch, folder.results.name))
            results = cls(Path(scratch, folder.results.name))
        results.path = None
        return results

    @property
    def name(self) -> str:
        return str(self.attrs["name"])

    @property
    def state(self) -> State:
        return State(self.attrs["state"])

    @property
    def reason(self) -> str:
        return str(self.attrs["reason"])

    @cached_property
    def steps(self) -> pd.DataFrame:
        """One row for each step and rank."""
        columns = self._groups[STEPS.name]
        step, rank = np.nonzero(columns["rank"] < columns["world_size"][:, None])
        by_rank = {name: v[rank, step] if v.ndim == 2 else v[step] for name, v in columns.items() if name != "rank"}
        return pd.DataFrame({"step": by_rank.pop("step"), "rank": columns["rank"][rank], **by_rank})

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row for each attempt and rank: where it ran."""
        columns = self._groups[RANKS.name]
        attempt, rank = np.nonzero(columns["rank"] < self._groups[ATTEMPTS.name]["world_size"][:, None])
        places = {name: values[attempt, rank] for name, values in columns.items() if values.ndim == 2}
        return pd.DataFrame({"attempt": attempt, "rank": rank, **places})

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each logged value."""
        return pd.DataFrame(self._groups[METRICS.name])

    @cached_property
    def spans(self) -> pd.DataFrame:
        """One row for each span, and for each rank's wait at each barrier."""
        return pd.DataFrame(self._groups[SPANS.name])

    @cached_property
    def events(self) -> pd.DataFrame:
        """One row for each resume, save, signal, halt and failure."""
        return pd.DataFrame(self._groups[EVENTS.name])

    @cached_property
    def attempts(self) -> pd.DataFrame:
        return pd.DataFrame(self._groups[ATTEMPTS.name])

    def __repr__(self) -> str:
        return f"<Results of {self.name!r}: {self.state}, {len(self._groups[STEPS.name]['step'])} steps>"


def _attribute(name: str, value: Any) -> Any:
    if name in _JSON_ATTRIBUTES:
        return json.loads(value)
    return value.item() if isinstance(value, np.generic) else value


def _read_rows(file: h5py.File, table: Table) -> Columns:
    """A table that the file's writer did not know has no rows."""
    if table.name in file:
        return _read_group(file[table.name])
    return {column.name: missing(column.kind, 0) for column in (*table.columns, RANK, ATTEMPT)}


def _read_group(group: h5py.Group) -> Columns:
    columns = {
        name: dataset.asstr()[...] if h5py.check_string_dtype(dataset.dtype) else dataset[...]
        for name, dataset in group.items()
        if name != "row"
    }
    if "names" in columns:
        columns["name"] = columns.pop("names")[columns["name"]]
    return columns
