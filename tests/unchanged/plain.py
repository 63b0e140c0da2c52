"""A torchrun script with a hand-written loop. It takes 2 epochs of 6 steps, with 8 samples for each of two ranks."""

import os

import torch
import torch.distributed as dist
from fingerprint import leave_fingerprint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(96, 8)
dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=1)

for epoch in range(2):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        nn.MSELoss()(model(x), y).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        error = sum((model(x) - y).abs().sum() for x, y in DataLoader(dataset, batch_size=32))
    dist.all_reduce(error)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), f"{os.environ['OUTPUT']}-{epoch}.pt")

leave_fingerprint(model)
dist.destroy_process_group()
