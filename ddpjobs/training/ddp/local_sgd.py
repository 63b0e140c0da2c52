"""`job.ddp(sync_every=H)`: local SGD between nodes, with the outer Nesterov step of DiLoCo (Douillard et al., 2023).

In a round, each node trains its own weights, starting from the shared ones. The nodes then average their changes,
and train on meanwhile. A fixed number of steps later, each node moves its weights by the gap between what it sent and
the new shared weights. So the result does not depend on when the average arrives.

Evaluations and checkpoints get the shared weights: these are swapped into the model, and the node's own wait here.
"""

import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.training.checkpoint.digests import is_finite
from ddpjobs.training.ddp.comm_hook import Unpack, packed
from ddpjobs.training.ddp.models import rebuild_buckets, suspend_buffer_broadcast
from ddpjobs.training.sharding.optimizers import is_sharded_optimizer
from ddpjobs.training.sharding.tensors import is_dtensor
from ddpjobs.util.comm_hooks import overlapped_steps
from ddpjobs.util.errors import UsageError

OUTER_RATE, OUTER_MOMENTUM = 0.7, 0.6
"""DiLoCo's momentum is 0.9. In runs of a few dozen rounds, that ended at a higher loss than plain averaging."""
_VALUES_PER_EXCHANGE = 2**24
"""Bounds the memory for computing a message, unless one weight is larger."""
_OTHER_PARALLELISM = "process_group", "device_mesh", "mixed_precision", "delay_all_reduce_named_params"


def check_combination(module: torch.nn.Module, ddp_kwargs: Mapping[str, Any]) -> None:
    for name in _OTHER_PARALLELISM:
        if ddp_kwargs.get(name) is not None:
            raise UsageError(f"job.ddp cannot combine sync_every with {name}. Remove one of the two.")
    if any(is_dtensor(weight) or hasattr(weight, "_fsdp_flattened") for weight in module.parameters()):
        raise UsageError("job.ddp's sync_every needs the whole model on every rank. Remove sync_every or the sharding.")


class _Exchange(NamedTuple):
    """Of some of the weights, while it is under way."""

    part: slice
    message: torch.Tensor
    unpack: Unpack | None
    work: dist.Work


class LocalSgd:
    """Of one model. All ranks make the calls that end a step or a round."""

    def __init__(
        self,
        model: DistributedDataParallel,
        period: int,
        node: dist.ProcessGroup,
        between_nodes: dist.ProcessGroup,
        wire: torch.dtype | None,
    ) -> None:
        """`between_nodes` has all ranks. In the model's own group, other collectives would queue behind an exchange."""
        self._period, self._lag, self._wire = period, overlapped_steps(period), wire
        self._node, self._between_nodes, self._everyone = node, between_nodes, model.process_group
        self.weights = [weight for weight in model._module_parameters if weight.requires_grad]
        self._momentum: list[torch.Tensor] = []
        self._others: list[torch.Tensor] = []
        """The weights that are not in the model. Empty between two loops, when there are only the shared ones."""
        self._exchanges: list[_Exchange] = []
        self._shifts: list[torch.Tensor] = []
        """What the node's weights have yet to move by. Until the exchange is read, the weights that were sent."""
        self._holds_shared = False
        """Whether, in the middle of a loop, the model has the shared weights."""
        self._steps = 0
        """Of this round, that trained the model."""
        self._has_gradients = False
        self._is_replayed = False
        """Whether the backward pass is in a CUDA graph, which does not call the hook again."""
        self._model = weakref.ref(model)
        self._is_on = False
        model.register_comm_hook(self, LocalSgd.average_within_node)
        rebuild_buckets(model)  # Its backward pass is no training.
        self._is_on = True

    def __getstate__(self) -> dict[str, object]:
        """A copy of a DDP model copies its hook's state too, but never calls the hook."""
        return {}

    def average_within_node(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:  # type: ignore[name-defined]
        if self._is_on and not self._others:
            raise UsageError(
                "a model with sync_every was trained outside job.steps, where the nodes would never share its weights."
                " Create the model before the loop, and write the loop as: for batch in job.steps(loader)"
            )
        gradients, self._has_gradients = bucket.buffer(), self._is_on
        self._is_replayed |= gradients.is_cuda and torch.cuda.is_current_stream_capturing()
        if (ranks := self._node.size()) > 1:
            work = dist.all_reduce(gradients.div_(ranks), group=self._node, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]
        alone = torch.futures.Future[torch.Tensor](devices=[gradients.device] if gradients.is_cuda else None)
        alone.set_result(gradients)
        return alone

    @property
    def has_unshared_steps(self) -> bool:
        return bool(self._steps or self._has_gradients or self._shifts) and not self._holds_shared

    def resume(self) -> None:
        """A checkpoint has left the shared weights in the model."""
        self._hold(shared=False)

    def begin_step(self) -> None:
        self._has_gradients |= self._is_replayed
        if not self._others:
            self._others = [weight.detach().clone() for weight in self.weights]
        # DDP would send rank 0's buffers to all nodes in every step. Once in a round, no exchange is in their way.
        self._hold_back_buffers(bool(self._shifts) or self._steps not in (0, self._lag))

    def end_step(self) -> None:
        self._steps += self._has_gradients
        self._has_gradients = False
        if self._steps >= self._lag:
            self._catch_up()
        if self._steps >= self._period and self._lag:
            self._send()
        elif self._steps >= self._period:
            self.end_round()

    def end_round(self) -> None:
        """Leaves the shared weights in the model, with all steps so far."""
        self._hold(shared=False)
        has_trained = self.has_unshared_steps
        self._catch_up()
        if self._steps or self._has_gradients:
            self._send()
        self._hold(shared=has_trained)
        self._others, self._shifts, self._holds_shared = [], [], False
        self._hold_back_buffers(False)

    @contextmanager
    def shared_weights(self, *, only_if_finite: bool) -> Iterator[None]:
        """It sends nothing, so one rank can use it alone. A save must find a node's own NaN, in order to refuse it."""
        before = self._holds_shared
        if self._others and (not only_if_finite or all(map(is_finite, self.weights))):
            self._hold(shared=True)
        try:
            yield
        finally:
            self._hold(shared=before)

    def state_dict(self) -> dict[str, Any]:
        """The tensors are in tuples, which `export --to weights` does not take for a model's."""
        self._receive()
        tensors = {"momentum": tuple(self._momentum), "others": tuple(self._others), "shifts": tuple(self._shifts)}
        return {"steps": self._steps, "holds_shared": self._holds_shared, **tensors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def beside_weights(saved: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            if saved and [one.shape for one in saved] != [weight.shape for weight in self.weights]:
                raise ValueError("the model's trainable weights have changed")
            return [one.to(weight.device, copy=True) for one, weight in zip(saved, self.weights, strict=False)]

        self._momentum, self._others = beside_weights(state["momentum"]), beside_weights(state["others"])
        self._shifts, self._exchanges = beside_weights(state["shifts"]), []
        self._steps, self._holds_shared = state["steps"], state["holds_shared"]

    def _hold_back_buffers(self, is_held: bool) -> None:
        if (model := self._model()) is not None:
            suspend_buffer_broadcast(model, is_held)

    def _hold(self, *, shared: bool) -> None:
        """Swaps values, since CUDA graphs keep addresses. Through `data`, a pending backward pass stays valid."""
        if self._others and shared != self._holds_shared:
            self._receive()
            self._holds_shared = shared
            for weight, other in zip(self.weights, self._others, strict=True):
                held = weight.data.clone()
                weight.data.copy_(other)
                other.data.copy_(held)

    @torch.no_grad()
    def _send(self) -> None:
        """Every rank sends its node's change, so a node counts in proportion to its ranks."""
        self._hold(shared=False)
        self._momentum = self._momentum or [
            torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32)) for weight in self.weights
        ]
        self._shifts, self._steps, self._has_gradients = [weight.clone() for weight in self.weights], 0, False
        for part in _parts(self.weights):
            triples = zip(self.weights[part], self._others[part], self._momentum[part], strict=True)
            changes = torch.cat([(own.to(like.dtype) - shared).reshape(-1) for own, shared, like in triples])
            message, unpack = packed(changes, self._wire, self._everyone) if self._wire else (changes, None)
            work = dist.all_reduce(message, group=self._between_nodes, async_op=True)
            self._exchanges.append(_Exchange(part, message, unpack, work))

    @torch.no_grad()
    def _receive(self) -> None:
        """Takes the outer step. The node's own weights stay as they are, so any rank may call it at any time."""
        while self._exchanges:
            part, total, unpack, work = self._exchanges.pop(0)
            work.wait()
            momenta = self._momentum[part]
            mean = unpack(total, None) if unpack else total.div_(self._everyone.size())
            changes = mean.split([momentum.numel() for momentum in momenta])
            tensors = self._others[part], self._shifts[part], momenta, changes
            for shared, sent, momentum, values in zip(*tensors, strict=True):
                change = values.view(shared.shape)
                momentum.mul_(OUTER_MOMENTUM).add_(change)
                shared.copy_(change.add_(momentum, alpha=OUTER_MOMENTUM).mul_(OUTER_RATE).add_(shared))
                sent.neg_().add_(shared)

    @torch.no_grad()
    def _catch_up(self) -> None:
        if self._shifts:
            self._hold(shared=False)
            self._receive()
            torch._foreach_add_(self.weights, self._shifts)
            self._shifts = []


def _parts(weights: Sequence[torch.Tensor]) -> Iterator[slice]:
    first = size = 0
    for end, weight in enumerate(weights, 1):
        size += weight.numel()
        if size >= _VALUES_PER_EXCHANGE or end == len(weights):
            yield slice(first, end)
            first, size = end, 0


class LocalRounds:
    """The `LocalSgd` of each of a rank's models. The references are weak, so that the script can free a model."""

    def __init__(self) -> None:
        self.by_name: weakref.WeakValueDictionary[str, LocalSgd] = weakref.WeakValueDictionary()
        """By their names in a checkpoint."""
        self.count = 0
        self._groups: tuple[dist.ProcessGroup, dist.ProcessGroup] | None = None
        self._checked: set[int] = set()

    def add(self, model: DistributedDataParallel, period: int, hosts: Sequence[str], wire: torch.dtype | None) -> None:
        """`hosts` has each rank's."""
        if self._groups is None:
            nodes = [[rank for rank, host in enumerate(hosts) if host == node] for node in dict.fromkeys(hosts)]
            self._groups = dist.new_subgroups_by_enumeration(nodes)[0], dist.new_group()
        self.count += 1
        self._checked.clear()
        name = "sync_every" if self.count == 1 else f"sync_every {self.count}"
        self.by_name[name] = LocalSgd(model, period, *self._groups, wire)

    @property
    def have_unshared_steps(self) -> bool:
        return any(one.has_unshared_steps for one in self.by_name.values())

    def live(self) -> dict[str, LocalSgd]:
        if self.count:
            gc.collect()  # Or only some ranks, or some attempts, would have a model that the script has let go.
        return dict(self.by_name)

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) in self._checked:
            return
        self._checked.add(id(optimizer))
        local = {id(weight) for one in self.by_name.values() for weight in one.weights}
        trained = (id(weight) for group in optimizer.param_groups for weight in group["params"])
        if is_sharded_optimizer(optimizer) and not local.isdisjoint(trained):
            raise UsageError(
                "job.ddp cannot combine sync_every with ZeroRedundancyOptimizer, which sends the weights between nodes"
                " in every step. Use a plain optimizer, or remove sync_every."
            )

    def resume(self) -> None:
        for one in self.by_name.values():
            one.resume()

    def begin_step(self) -> None:
        for one in self.by_name.values():
            one.begin_step()

    def end_step(self) -> None:
        for one in self.by_name.values():
            one.end_step()

    def end_round(self) -> None:
        for one in self.by_name.values():
            one.end_round()

    @contextmanager
    def shared_weights(self, *, only_if_finite: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for one in self.by_name.values():
                stack.enter_context(one.shared_weights(only_if_finite=only_if_finite))
            yield
