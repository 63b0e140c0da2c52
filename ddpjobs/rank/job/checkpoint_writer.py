"""Turns the ranks' states into a checkpoint. In an asynchronous save, all of this runs on the writer threads."""

import pickle
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import torch

from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.loop_state import Position
from ddpjobs.store.checkpoints import SHARDED_SUFFIX, latest_checkpoint, next_number
from ddpjobs.training.checkpoint.backend import SaveGroup
from ddpjobs.training.checkpoint.digests import is_finite, memory_of, tensor_digest
from ddpjobs.training.checkpoint.rank_states import Copies, Digests, Part, differences, pack
from ddpjobs.training.checkpoint.run_checkpoints import RunCheckpoints
from ddpjobs.training.checkpoint.shard_table import OF_OTHER_RANKS, ShardTable
from ddpjobs.training.checkpoint.sharded import read_sharded
from ddpjobs.training.checkpoint.single_file import FORMAT, OWN_KEY, refusing_failed_save, write_checkpoint
from ddpjobs.training.checkpoint.state_dict import from_bytes, tensors_in, to_bytes
from ddpjobs.training.checkpoint.whole_tensors import with_whole_tensors
from ddpjobs.util.errors import UsageError

START_UP = "start-up "
"""The name of `StateToSave.start_up` in a checkpoint."""


class StateToSave(TypedDict):
    """All that one rank gives to a checkpoint. It is a dict, so that `StagingBuffer` can copy it whole."""

    position: Position
    states: dict[str, Any]
    """What may be equal on all ranks, by its name in the checkpoint."""
    start_up: bytes
    """One more such state, which has no tensor but many parts. It is pickled, which is the quickest copy."""
    shards: ShardTable | None
    """The sharded tensors, which were taken out of `states`. None if no rank has any."""
    more: dict[str, Any]
    """For `job.save`: further states for the top level of its file."""
    on_gpu: dict[str, list[int]]
    """For each of `states`, the numbers of the tensors that the script has on the GPU."""
    named: list[str]
    """Those of `states` that the script named in `job.track`."""
    since: dict[str, int]
    weights: dict[str, torch.Tensor]
    """The trained weights that are yet to be checked. Of a sharded one, this rank's part."""
    non_finite: str | None
    """A weight that has already been found to have NaN or infinite values."""
    own: dict[str, Any]
    """This rank's entry in the checkpoint's `ranks`."""


class NonFiniteWeights(UsageError):
    pass


class CheckpointWriter:
    """Every rank makes every call, and all get the same result or the same UsageError."""

    def __init__(self, context: RankContext, checkpoints: RunCheckpoints) -> None:
        self._context, self._checkpoints = context, checkpoints

    def write(self, group: SaveGroup, state: StateToSave, is_given_up: Callable[[], bool] = lambda: False) -> Path:
        """Writes a checkpoint to resume from, and deletes old ones."""

        def take_number() -> int:
            number = next_number(self._context.folder)
            if is_given_up():  # A later save may have a lower number, and this one would pass for the newer.
                raise UsageError("the save was given up.")
            return number

        contents = self._gather(group, state, must_be_finite=True)
        backend = self._checkpoints.sharded if state["shards"] else self._checkpoints.single_file
        checkpoint = backend.save(group, group.broadcast(take_number), state["position"].step, contents)
        self._checkpoints.prune(group, self._context.settings.keep_checkpoints)
        return checkpoint.path

    def write_file(self, state: StateToSave, path: Path) -> None:
        """Writes one file, on the training thread. Rank 0 joins the shards from disk, one tensor at a time."""
        folder, group = self._context.folder, self._context.group
        if not state["shards"]:
            contents = self._gather(group, state, must_be_finite=False)
            group.broadcast(lambda: write_checkpoint(folder, path, contents()))
            return
        directory = path.with_name(f".{path.name}{SHARDED_SUFFIX}.parts")
        self.write_directory(state, directory)

        @refusing_failed_save(folder, path)
        def join() -> None:
            try:
                write_checkpoint(folder, path, with_whole_tensors(read_sharded(directory, range), path.parent))
            finally:
                shutil.rmtree(directory, ignore_errors=True)

        group.broadcast(join)

    def write_directory(self, state: StateToSave, path: Path) -> None:
        """Writes a sharded state that is no checkpoint to resume from, on the training thread."""
        group = self._context.group
        self._checkpoints.sharded.write(group, path, self._gather(group, state, must_be_finite=False)())

    def _gather(self, group: SaveGroup, state: StateToSave, *, must_be_finite: bool) -> Callable[[], dict[str, Any]]:
        """Returns the function that gives the back end its contents. For one file, rank 0 gets all that differs."""
        states = state["states"] | {START_UP: pickle.loads(state["start_up"])}
        state = state | {"states": states, "on_gpu": state["on_gpu"] | {START_UP: []}}
        digests = Digests(states if group.size > 1 else {})
        of_main = group.broadcast(lambda: digests)
        differing = differences(states, digests, of_main) if group.rank else {}
        own_weights = self._check_weights(group, state, differing, must_be_finite)
        differing = {name: part | {"on_gpu": state["on_gpu"][name]} for name, part in differing.items()}
        mine = state["own"] | {
            "differing": {} if state["shards"] else differing,
            "lacks": [name for name in of_main.structures if name not in states],
            "position": msgspec.to_builtins(state["position"]),
        }
        self._context.recorder.catch_up()  # A step that a checkpoint holds is never done, or recorded, again.
        main = partial(self._contents, state, group.gather(to_bytes(mine)), own_weights)
        if not state["shards"]:
            return main
        return lambda: {"shards": state["shards"], "differing": differing, "main": None if group.rank else main()}

    def _check_weights(
        self, group: SaveGroup, state: StateToSave, differing: dict[str, Part], must_be_finite: bool
    ) -> str | None:
        """Returns the name of a weight that differs between ranks, if any. The ranks share the check for NaN."""
        unshared = {
            memory_of(tensor)
            for name, part in differing.items()
            for number, tensor in enumerate(tensors_in(state["states"][name]))
            if number not in part["same"]
        }
        if shards := state["shards"]:
            unshared |= {memory_of(chunk) for key in _own_keys(group, shards) for _, chunk in shards["chunks"][key]}
        own = next((name for name, weight in state["weights"].items() if memory_of(weight) in unshared), None)
        own_weights = next(filter(None, group.all_gather(own)), None)
        # By size, or one rank would get all the matrices and the other their biases.
        by_size = sorted(state["weights"].items(), key=lambda pair: -pair[1].numel())
        mine = by_size if own_weights or shards else by_size[group.rank :: group.size]
        bad = (state["non_finite"] or first_non_finite(dict(mine))) if must_be_finite else None
        for name in filter(None, group.all_gather(bad)):
            latest = latest_checkpoint(self._context.folder)
            fallback = f" The last good checkpoint is from step {latest.step}." if latest else ""
            raise NonFiniteWeights(
                f"no checkpoint was saved at step {state['position'].step}, because {_display_name(name)} has NaN or"
                f" infinite values.{fallback}"
            )
        return own_weights and _display_name(own_weights)

    def _contents(self, state: StateToSave, ranks: list[bytes], own_weights: str | None) -> dict[str, Any]:
        copies = Copies()
        parts = {name: pack(one, copies) | {"on_gpu": state["on_gpu"][name]} for name, one in state["states"].items()}
        top_level = {name: parts.pop(name) for name in state["named"]}
        own = {
            "format": FORMAT,
            "attempt": self._context.attempt,
            "position": msgspec.to_builtins(state["position"]),
            "since": state["since"],
            "on_gpu": {name: part["on_gpu"] for name, part in top_level.items()},
            "unnamed": parts,
            "own_weights": own_weights,
            "ranks": list(map(from_bytes, ranks)),
        }
        top_level = {name: pack(one, copies) for name, one in state["more"].items()} | top_level
        return {name: part["value"] for name, part in top_level.items()} | {OWN_KEY: own}


def _own_keys(group: SaveGroup, shards: ShardTable) -> set[str]:
    """Where several groups of ranks each share a tensor, this rank's keys at which its group differs from rank 0's."""
    if not any(group.all_gather(any(OF_OTHER_RANKS in key for key in shards["chunks"]))):
        return set()
    chunks = shards["chunks"].items()
    ranks = group.gather({(key, at): tensor_digest(chunk) for key, some in chunks for at, chunk in some})
    marks = {place: mark for rank in ranks for place, mark in rank.items()}
    keys = {key for (key, at), mark in marks.items() if marks.get((key.partition(OF_OTHER_RANKS)[0], at)) != mark}
    return group.broadcast(lambda: keys) & shards["chunks"].keys()


def first_non_finite(weights: dict[str, torch.Tensor]) -> str | None:
    return next((name for name, weight in weights.items() if not is_finite(weight)), None)


def _display_name(weight: str) -> str:
    return re.sub(r"^job\.track\((.*?)\)", r"\1", weight).replace("/", ".")
