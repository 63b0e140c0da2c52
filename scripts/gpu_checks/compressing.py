"""Two ranks over NCCL move their uneven parts, accumulate, and exchange in 16 bits."""

import copy

import torch
from kit import let_nccl_share_a_gpu, own_gpu, tell
from torch import nn

import ddpjobs

let_nccl_share_a_gpu()
own_gpu()
torch.distributed.init_process_group("nccl")  # `init` would choose gloo for a shared GPU.
job, errors = ddpjobs.init(), {}
torch.manual_seed(0)
rows = torch.randn(100, 512, device=job.device)
loader = job.loader(job.rebalance(rows[:10] if job.is_main else rows[10:]), global_batch_size=100, sharded=True)
for compress in ("fp16", "bf16"):
    alone = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).to(job.device)
    model, found = job.ddp(copy.deepcopy(alone), compress=compress, bucket_cap_mb=1), []
    for magnitude in (1.0, 1e12, 1e-12):
        for batch in job.steps(loader, accumulate=3):
            job.backward(magnitude * model(batch).square().mean(), count=len(batch))
        (magnitude * alone(rows).square().mean()).backward()
        ours, true = (
            torch.cat([torch.as_tensor(w.grad).flatten() for w in one.parameters()]) for one in (model, alone)
        )
        found.append((ours - true).abs().max() / true.abs().max())
        model.zero_grad()
        alone.zero_grad()
    errors[compress] = torch.stack(found).max().item()
tell(errors=errors)
