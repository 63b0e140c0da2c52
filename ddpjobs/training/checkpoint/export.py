"""`ddpjobs export --to weights`: one file of whole weights from any checkpoint of a run. It needs no other rank."""

import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from ddpjobs.store import checkpoints
from ddpjobs.store.checkpoints import FRAMEWORK_FILES, SHARDED, Checkpoint
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.training.checkpoint.run_checkpoints import RunCheckpoints
from ddpjobs.training.checkpoint.sharded import read_sharded
from ddpjobs.training.checkpoint.single_file import OWN_KEY, read_checkpoint, torch_save
from ddpjobs.training.checkpoint.whole_tensors import with_whole_tensors
from ddpjobs.training.sharding.tensors import Chunk, StoredTensor, box_in
from ddpjobs.util import units
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import cannot_write, mode_of, replacing
from ddpjobs.util.log import log

_TRAINER_FILES = "weights.pt", "trained-weights.pt", "model*.safetensors", "pytorch_model*.bin"
_WHY_LEFT_OUT = "Checkpoints leave out frozen weights, unless their module is named, as in job.track(model=model)."

_T = TypeVar("_T")


class _OneProcess:
    """A `SaveGroup` of one."""

    rank, size = 0, 1

    def all_gather(self, value: _T) -> list[_T]:
        return [value]

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def broadcast(self, compute: Callable[[], _T], root: int = 0) -> _T:
        return compute()

    def agree(self, compute: Callable[[], _T]) -> _T:
        return compute()


def export_weights(folder: RunFolder, candidates: Sequence[Checkpoint], output: Path) -> tuple[int, list[str]]:
    """Exports the last intact one of `candidates`, and returns its step and the file's keys."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            checkpoint = _last_intact(folder, candidates, Path(scratch))
            is_a_frameworks = checkpoint.is_a_frameworks
            weights = {"model": _uncompiled(_of_framework(checkpoint))} if is_a_frameworks else _of_job(checkpoint)
            if not any(weights.values()):
                raise UsageError(f"the checkpoint {checkpoint.path.name} has no weights that ddpjobs can export.")
            with replacing(output, mode=mode_of(checkpoint.path)) as temporary, temporary.open("wb") as file:
                torch_save(with_whole_tensors(weights, output.parent), file)
    except OSError as error:
        raise cannot_write(output.parent, error) from None
    return checkpoint.step, list(weights)


def _last_intact(folder: RunFolder, candidates: Sequence[Checkpoint], scratch: Path) -> Checkpoint:
    damaged: list[str] = []
    for checkpoint in reversed(candidates):
        kept = _kept(checkpoint, scratch)
        if not (damage := _damage(folder, kept)):
            for problem in damaged:
                log.warning(f"{problem}. Using {checkpoint.path.name} instead.")
            return kept
        damaged.append(f"the checkpoint {checkpoint.path} is damaged ({damage})")
    raise UsageError(f"{damaged[0]}. Restore it from a backup, or export another checkpoint.")


def _kept(checkpoint: Checkpoint, scratch: Path) -> Checkpoint:
    """A running job may delete a checkpoint sooner than one process can read it. Hard links outlast that."""
    link = scratch / checkpoint.path.name
    try:
        if checkpoint.path.is_dir():
            shutil.copytree(checkpoint.path, link, symlinks=True, copy_function=os.link)
        else:
            os.link(checkpoint.path, link)
    except OSError:  # The output is on another file system, or the files are another user's.
        return checkpoint
    return dataclasses.replace(checkpoint, path=link)


def _damage(folder: RunFolder, checkpoint: Checkpoint) -> str | None:
    if checkpoint.is_a_frameworks:
        try:
            checkpoints.verified_contents(checkpoint.path)
        except UsageError as error:
            return str(error)
        return None
    backends = RunCheckpoints(folder, group := _OneProcess())
    return (backends.sharded if checkpoint.backend == SHARDED else backends.single_file).damage(group, checkpoint.path)


def _of_job(checkpoint: Checkpoint) -> dict[str, Any]:
    """Each module by its name in job.track, or else by that of its variable. Optimizers are left out."""
    path = checkpoint.path
    contents = read_sharded(path, lambda _: []) if checkpoint.backend == SHARDED else read_checkpoint(path)
    own = contents.pop(OWN_KEY)
    if name := own.get("own_weights"):
        log.warning(f"each rank trained its own values of {name}. The exported file has rank 0's.")
    weights = {name: state for name, state in contents.items() if _has_weights(state)}
    for key, part in own.get("unnamed", {}).items():
        entry = part["value"]
        if not key.startswith("found "):
            continue
        if entry["kind"] == "module":
            name = str(entry.get("name"))
            name = name if name.isidentifier() and name not in weights else key.removeprefix("found ")
            weights[name] = entry["state"] | entry.get("frozen", {})
            if lacks := entry.get("lacks"):
                log.warning(
                    f"the weights of {name} cannot be whole: they lack {units.listed(lacks)}. {_WHY_LEFT_OUT} Load the"
                    " file onto the initial model, with strict=False."
                )
        elif entry["kind"] == "weights" and (unchanged := entry.get("unchanged")):
            log.warning(f"the file lacks {units.listed(unchanged)}, which training did not change. {_WHY_LEFT_OUT}")
    return weights


def _has_weights(state: object) -> bool:
    if not isinstance(state, dict) or "param_groups" in state:
        return False
    parts = (one for part in state.values() for one in (part if isinstance(part, list) else [part]))
    return any(isinstance(one, torch.Tensor | StoredTensor) or _has_weights(one) for one in parts)


def _of_framework(checkpoint: Checkpoint) -> dict[str, Any]:
    files = checkpoint.path / FRAMEWORK_FILES
    if (lightning := files / "lightning.ckpt").is_file():
        return dict(_trusted(lightning)["state_dict"])
    if (lightning / ".metadata").exists():
        return _in_dcp(lightning, "state_dict.") or _in_dcp(lightning, "model.")
    for trainer in files.glob("checkpoint-*"):
        if shards := sorted(trainer.glob("weights-*.pt")):
            return _joined(list(map(_trusted, shards)))
        if (trainer / "pytorch_model_fsdp_0" / ".metadata").exists():
            return _in_dcp(trainer / "pytorch_model_fsdp_0", "model.")
        for pattern in _TRAINER_FILES:
            if paths := sorted(trainer.glob(pattern)):
                if pattern == "trained-weights.pt":
                    log.warning("the checkpoint has the adapters and other trained weights, but not the base model.")
                return {name: tensor for path in paths for name, tensor in _trusted(path).items()}
    return {}


def _uncompiled(weights: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}


def _trusted(path: Path) -> Any:
    """A framework's files may hold any object, and are loaded as a resume would load them."""
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=False, mmap=True)
    except Exception as error:
        raise UsageError(
            f"cannot load {path} ({error!r:.200}). Run the export with the Python packages and in the working"
            " directory of the training script."
        ) from None


def _in_dcp(directory: Path, prefix: str) -> dict[str, Any]:
    from ddpjobs.training.checkpoint.dcp_files import ChunkReader

    reader = ChunkReader(directory)
    return {
        key.removeprefix(prefix): StoredTensor(one.size, one.properties.dtype, functools.partial(reader.read, key))
        for key, one in reader.tensors.items()
        if key.startswith(prefix)
    }


def _joined(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Of a model that the script sharded before Trainer got it."""

    def read(name: str, chunks: Sequence[Chunk]) -> None:
        for shard in (rank[name] for rank in ranks if rank[name].local.numel()):
            if shard.offsets is None:
                raise UsageError(f"cannot export {name}: the checkpoint does not say where its shards lie.")
            box_in(chunks[0].values, Chunk(shard.offsets, shard.local)).copy_(shard.local)

    return {
        name: StoredTensor(one.shape, one.local.dtype, functools.partial(read, name)) if hasattr(one, "local") else one
        for name, one in ranks[0].items()
    }
