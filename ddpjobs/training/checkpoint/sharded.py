"""The checkpoint back end in which each rank writes its own part. The directory gets its name once it is checked.

resume-000007-step-120.dcp/
  __0_0.distcp     a rank's shards, and
  .metadata        where each lies, as torch.distributed.checkpoint has them
  rank-0.pt        a rank's other state, where it differs from rank 0's
  state.pt         all the rest, as in a single file
  checksums.json   of each of these files
"""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from ddpjobs.store import checkpoints
from ddpjobs.store.checkpoints import SHARDED, SHARDED_SUFFIX, Checkpoint
from ddpjobs.store.manifest import write_record
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.training.checkpoint.backend import SaveGroup
from ddpjobs.training.checkpoint.shard_table import merged, put_back
from ddpjobs.training.checkpoint.single_file import (
    FORMAT,
    OWN_KEY,
    drop_from_cache,
    read_checkpoint,
    refusing_failed_save,
    torch_save,
    unreadable_error,
)
from ddpjobs.util.log import suppress_and_log

_STATE, _CHECKSUMS = "state.pt", "checksums.json"


class _Checksums(msgspec.Struct, kw_only=True):
    format: int = 1
    files: dict[str, str]
    """The XXH3-128 of each file, by its name."""
    of_files: str
    """The same of `files`, in case this list loses a name."""


class ShardedBackend:
    """A `CheckpointBackend`. Every rank's `contents` has its "shards" and what is "differing", and rank 0's "main"."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def save(self, group: SaveGroup, number: int, step: int, contents: Callable[[], Mapping[str, Any]]) -> Checkpoint:
        path = self._folder.checkpoint(number, step).with_suffix(SHARDED_SUFFIX)
        self.write(group, path, contents())
        checkpoint = Checkpoint(number, step, path, SHARDED)
        if group.rank == 0:
            with suppress_and_log(OSError):  # The directory counts without its record.
                checkpoints.commit(self._folder, checkpoint)
        return checkpoint

    def write(self, group: SaveGroup, path: Path, contents: Mapping[str, Any]) -> None:
        """Only the directory, with no commit."""
        from ddpjobs.training.checkpoint.dcp_files import ChunkWriter

        directory = group.broadcast(lambda: _temporary_name(path))
        writer, table = ChunkWriter(directory), contents["shards"]
        # A fused optimizer counts its steps on the GPU. Rank 0 would unpickle such a tensor onto its sender's GPU.
        without_chunks = table | {"chunks": {}, "values": {key: one.cpu() for key, one in table["values"].items()}}
        checksums = writer.files.checksums

        def save(value: Mapping[str, Any], name: str) -> None:
            with writer.files.create_stream(directory / name, "wb") as file:
                torch_save(value, file)

        def write_own() -> Any:
            chunks = writer.write(table, group.rank)
            own = {"format": FORMAT, "differing": contents["differing"], "shards": without_chunks}
            save({OWN_KEY: own}, _rank_file(group.rank))
            return chunks, without_chunks, checksums

        def write_main() -> None:
            (chunks, tables, of_ranks), main = zip(*ranks, strict=True), contents["main"]
            writer.finish(chunks)
            save(main | {OWN_KEY: main[OWN_KEY] | {"shards": merged(tables)}}, _STATE)
            files = {name: checksum for some in (*of_ranks, checksums) for name, checksum in some.items()}
            write_record(directory / _CHECKSUMS, _Checksums(files=files, of_files=_checksum_of_list(files)))
            checkpoints.sync_directory(directory)

        def read_back() -> None:
            """It comes after all writes, so that a kill meanwhile leaves a directory that a resume can recover."""
            for name, checksum in checksums.items():
                if _checksum(directory / name, from_disk=True) != checksum:
                    raise OSError(f"{name} was damaged when it was read back")
            if group.rank == 0 and _listed_files(directory) is None:
                raise OSError(f"{_CHECKSUMS} was damaged when it was read back")

        def rename() -> None:
            """A write that was left behind may find the same checkpoint there, and the rank may exit at any moment."""
            replaced = path.rename(_temporary_name(path)) if path.exists() else None
            directory.rename(path)
            checkpoints.sync_directory(path.parent)
            if replaced:
                shutil.rmtree(replaced, ignore_errors=True)

        refusing = refusing_failed_save
        try:
            group.broadcast(refusing(self._folder, path)(lambda: directory.mkdir(parents=True)))
            ranks = group.gather(group.agree(refusing(self._folder, path)(write_own)))
            group.broadcast(refusing(self._folder, path)(write_main))
            group.agree(refusing(self._folder, path)(read_back))
            group.broadcast(refusing(self._folder, path)(rename))
        finally:
            if group.rank == 0:
                shutil.rmtree(directory, ignore_errors=True)

    def damage(self, group: SaveGroup, path: Path) -> str | None:
        """The ranks share the reading."""
        files = group.broadcast(lambda: _listed_files(path))
        if files is None:
            return f"{_CHECKSUMS} is missing or was overwritten"

        def first_damage() -> str | None:
            for name in sorted(files)[group.rank :: group.size]:
                try:
                    if _checksum(path / name) != files[name]:
                        return f"wrong checksum of {name}"
                except FileNotFoundError:
                    return f"{name} is missing"
                except OSError as error:
                    raise unreadable_error(path / name, error) from None
            return None

        return next(filter(None, group.all_gather(group.agree(first_damage))), None)

    def load(self, group: SaveGroup, path: Path) -> dict[str, Any]:
        return group.agree(lambda: read_sharded(path, lambda saved: [group.rank] if saved == group.size else []))

    def delete(self, path: Path) -> None:
        """It loses its name first, so that a kill leaves no half of a checkpoint."""
        shutil.rmtree(path.rename(_temporary_name(path)))

    def remove_temporaries(self) -> None:
        for directory in self._folder.checkpoints.glob(f".*{SHARDED_SUFFIX}.*"):
            shutil.rmtree(directory, ignore_errors=True)


def read_sharded(path: Path, choose_ranks: Callable[[int], Any]) -> dict[str, Any]:
    """The contents as a single file has them, with a `StoredTensor` for each sharded tensor.

    `choose_ranks` gets the number of ranks that saved it, and returns those whose own state is needed.
    """
    from ddpjobs.training.checkpoint.dcp_files import ChunkReader

    contents, read = read_checkpoint(path / _STATE), ChunkReader(path).read
    own = contents[OWN_KEY]
    table, ranks = own.pop("shards"), choose_ranks(len(own["ranks"]))
    for rank in ranks:
        part = read_checkpoint(path / _rank_file(rank))[OWN_KEY]
        own["ranks"][rank]["differing"] = part["differing"]
        if len(ranks) == 1:
            table = {name: items | part["shards"][name] for name, items in table.items()}
    return dict(put_back(contents, table, read))


def _rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}")


def _listed_files(directory: Path) -> dict[str, str] | None:
    try:
        listed = msgspec.json.decode((directory / _CHECKSUMS).read_bytes(), type=_Checksums)
    except (FileNotFoundError, NotADirectoryError, UnicodeDecodeError, msgspec.DecodeError):
        return None
    except OSError as error:
        raise unreadable_error(directory / _CHECKSUMS, error) from None
    return listed.files if _checksum_of_list(listed.files) == listed.of_files else None


def _checksum_of_list(files: dict[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(sorted(files.items())))


def _checksum(path: Path, *, from_disk: bool = False) -> str:
    checksum = xxhash.xxh3_128()
    with path.open("rb") as file:
        if from_disk:
            drop_from_cache(file)
        while block := file.read(1 << 22):
            checksum.update(block)
    return checksum.hexdigest()
