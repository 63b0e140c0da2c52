"""The marks that the training thread leaves for the recorder's thread. They are cheap to make, and are read later.

A mark says that from a moment on the rank is in a phase. It may carry a note: a tuple of a name and some values.
What changes from step to step is kept apart, as the mark's value, and stands in brackets here.

| Note | Left when |
|---|---|
| ask, EPOCH | a batch is requested. EPOCH, an `EpochChecksum`, is None while the DataLoader starts |
| got, EPOCH, SAMPLES [INDICES] / ran_out | the batch has arrived, or the DataLoader is exhausted |
| call, KIND, SAMPLES | an outermost module is called |
| inferred | a module that was called without gradients has returned |
| backward, EXCHANGES, BYTES [LOSS] | a backward pass begins, in which so many DDP models exchange so many bytes |
| logged, IS_APART [VALUES] | the script has given these names and values to its logger |
| sharded, COUNTS | a backward pass of FSDP has ended. COUNTS is a `ShardedPass` |
| optimize / update, KEY | an optimizer's step begins, and ends |
| join / shadow | the rank begins to wait in `Join`, and has matched one of the others' exchanges |
| saved, FILE | the script has saved |
| set_up | a DDP model or an optimizer has been made |
| attach, ROWS | there are rows that need the number of this step |
| begin, LOOP / end, LOOP, EPOCH, SAMPLES [STEP] / leave, LOOP | `job.steps` begins a step, ends one, and is over |
| infer, STEP, EPOCH / stop_inferring | a `Job` script enters `Join`, and leaves it |
| number, STEP, EPOCH / settle | a framework begins a step, and has ended its training. EPOCH is None after its first |
| pause / resume | `Job` evaluates or saves, and records that itself |
| finish, ROWS | the script has ended |
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ddpjobs.store.schema import Row, Table

OTHER, OPTIMIZER, DATA, FORWARD, BACKWARD, SYNC, SAVE = range(7)
"""Only in the first two is a module's call a forward pass. Lightning makes it from inside the optimizer's step."""
PHASE_NAMES = "other", "optimizer", "data", "forward", "backward", "sync", "save"

TRAINING, INFERENCE, EVALUATION, NO_WEIGHTS = range(4)
"""The kinds of a module's call. TRAINING: in training mode, with gradients. EVALUATION: in eval mode, without
gradients, and an optimizer has its weights. INFERENCE: any other, such as a teacher's. NO_WEIGHTS: as of a loss."""

unmeasured: set[str] = set()
"""The phases and other figures of a step that are unknown, because a feature of `observe.torch.features` is off."""

Note = tuple[Any, ...]
Attachment = Callable[[int], Iterable[tuple[Table, Row]]]


@dataclass
class ShardedPass:
    """What FSDP sent in one forward and backward pass. Sizes are the bytes of whole tensors."""

    forward_gathers: int = 0
    forward_gathered: int = 0
    backward_gathered: int = 0
    scattered: int = 0
    gradient_width: int = 0
