"""Writes results.h5, so that h5py, h5dump and xarray read it with no help."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np
import numpy.typing as npt

from ddpjobs.config.errors import UsageError
from ddpjobs.store.chunks import write_numbers
from ddpjobs.store.files import remove_drafts, replacing
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.manifest import FORMAT, Attempt, Manifest, read_manifest
from ddpjobs.store.merge import Array, Merger
from ddpjobs.store.records import Records, records_of

_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
# The name by which netCDF readers know a dimension that has no coordinate.
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."


@contextmanager
def open_results(path: Path) -> Iterator[h5py.File]:
    """Opens it through a Python file, which needs no lock and does not clash with a user's own h5py.File."""
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def is_current(folder: RunFolder, manifest: Manifest) -> bool:
    """Whether results.h5 was built from this manifest and these journals."""
    try:
        with open_results(folder.results) as file:
            return bool(file.attrs["built_from"] == _fingerprint(folder, manifest))
    except (OSError, KeyError):
        return False


def build_results(folder: RunFolder, manifest: Manifest, target: Path) -> int:
    """Builds the file beside `target` and renames it into place. Returns the number of finished steps."""
    with suppress(UsageError):
        if target == folder.results and not read_manifest(folder).state.active:  # No finaliser needs its draft now.
            remove_drafts(folder.path, target.name)
    fingerprint = _fingerprint(folder, manifest)  # Taken first: records that come in meanwhile leave the file stale.
    attributes = _attributes(manifest) | {"built_from": fingerprint}
    return write_results(target, attributes, records_of(folder, manifest.attempts), manifest.attempts)


def write_results(
    target: Path, attributes: Mapping[str, str | int | None], journals: Iterable[Records], attempts: list[Attempt]
) -> int:
    """Writes the whole file or nothing, and returns the finished steps. An attribute that is None is left out."""
    with _plain_errors(), closing(Merger(attempts, target.parent)) as merger:
        merger.add(journals)
        # NFS may refuse HDF5's locks, and with a chunk cache a full disk crashes the process instead of raising.
        with replacing(target) as draft, h5py.File(_with_room(draft), "w", locking=False, rdcc_nbytes=0) as file:
            for name, value in attributes.items():
                if value is not None:
                    file.attrs[name] = _storable(value) if isinstance(value, str) else value
            for name, arrays in merger.groups():
                _write_group(file.create_group(name, track_order=True), arrays)
        return merger.finished_steps


def _with_room(draft: Path) -> Path:
    """HDF5 crashes if the disk is full within a file's first few pages, so they are tried beforehand."""
    draft.write_bytes(bytes(1 << 16))
    return draft


@contextmanager
def _plain_errors() -> Iterator[None]:
    """HDF5 buries the system's error, such as a full disk, among addresses and offsets."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if found := re.search(r"\berrno = ([1-9]\d*)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise


def _fingerprint(folder: RunFolder, manifest: Manifest) -> str:
    """Journals only grow, so their sizes tell what modification times on several hosts cannot."""
    sizes = [(path.name, path.stat().st_size) for _, _, path in folder.list_journals()]
    return hashlib.sha256(msgspec.json.encode([_attributes(manifest), manifest.attempts, sizes])).hexdigest()[:16]


def _attributes(manifest: Manifest) -> dict[str, str | int | None]:
    settings = msgspec.to_builtins(manifest.settings)
    # People pass this file around. run.json keeps the values.
    settings["env"] = {name: "(hidden)" if _SECRET.search(name) else value for name, value in settings["env"].items()}
    return {
        "format": FORMAT,
        "name": manifest.name,
        "state": str(manifest.state),
        "reason": manifest.reason,
        "script": manifest.script.given,
        "arguments": json.dumps(manifest.args),
        "grid": json.dumps(manifest.grid) if manifest.grid else None,
        "template": manifest.template,
        "settings": json.dumps(settings),
        "git_commit": manifest.git_commit,
        "versions": json.dumps(manifest.versions),
    }


def _write_group(group: h5py.Group, arrays: Iterable[Array]) -> None:
    written: dict[str, tuple[h5py.Dataset, tuple[str, ...]]] = {}
    for array in arrays:
        column = array.column
        if array.labels is not None:
            _write_dataset(group, f"{column.name}s", array.labels).make_scale(f"{column.name}s")
        dataset = _write_dataset(group, column.name, array.values)
        dataset.attrs["long_name"] = column.doc
        if column.units:
            dataset.attrs["units"] = column.units
        if array.dimensions == (column.name,):
            dataset.make_scale(column.name)
        written[column.name] = dataset, array.dimensions
    scales = {name: dataset for name, (dataset, names) in written.items() if names == (name,)}
    for name, (dataset, names) in written.items():
        for axis, dimension, length in zip(dataset.dims, names, dataset.shape, strict=True):
            axis.label = dimension
            if dimension not in scales:
                scales[dimension] = group.create_dataset(dimension, (length,), "int8")
                scales[dimension].make_scale(_BARE_DIMENSION)
            if name not in scales:
                axis.attach_scale(scales[dimension])


def _write_dataset(group: h5py.Group, name: str, values: npt.NDArray[Any]) -> h5py.Dataset:
    if values.dtype == object:
        texts = np.array([_storable(text) for text in values.flat], object).reshape(values.shape)
        return group.create_dataset(name, data=texts, dtype=h5py.string_dtype())
    return write_numbers(group, name, values)


def _storable(text: str) -> str:
    """HDF5 strings are UTF-8 without NUL."""
    return text.encode(errors="replace").decode().replace("\0", "\N{REPLACEMENT CHARACTER}")
