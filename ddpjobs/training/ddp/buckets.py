"""Makes DDP sum its gradients in the same order in every process, which an exact resume needs from three ranks up."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def rebuild_buckets(model: DistributedDataParallel) -> bool:
    """Rebuilds DDP's buckets now, at the cost of one all-reduce. Returns False if their order cannot be fixed.

    DDP would do so after a process's first step, so a resumed job would sum one step in another order. torch has no
    public call for this. Every rank must call it.
    """
    if model.process_group.size() < 3:  # a + b is b + a.
        return True
    if model.static_graph or model._delay_all_reduce_params or getattr(model, "_use_python_reducer", False):
        return False
    if model.find_unused_parameters or model._has_rebuilt_buckets:  # With the first, DDP never rebuilds.
        return True
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(module.weight) for module in embeddings if module.sparse}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [parameter.grad for parameter in parameters]
    model.zero_grad()
    model.reducer.prepare_for_backward([])
    with torch.enable_grad():  # The gradients come last to first, much as in a real backward pass.
        sums = [(_first_row(p) if id(p) in sparse else p).sum().real for p in parameters]
        torch.autograd.backward(sums, [torch.zeros_like(total) for total in sums])
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return True


def _first_row(weight: torch.Tensor) -> torch.Tensor:
    return nn.functional.embedding(torch.zeros(1, dtype=torch.long, device=weight.device), weight, sparse=True)
