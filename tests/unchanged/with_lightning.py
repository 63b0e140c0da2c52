"""A torchrun script for Lightning. It takes 2 epochs of 6 steps, each of two batches of 4."""

import os

import lightning
import torch
from fingerprint import leave_fingerprint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("error", (self.layers(batch[0]) - batch[1]).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


lightning.seed_everything(0)
inputs = torch.randn(96, 8)
dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=2,
    accumulate_grad_batches=2,
    default_root_dir=os.environ["OUTPUT"],
    enable_progress_bar=False,
)
trainer.fit(model := Regression(), DataLoader(dataset, 4, shuffle=True), DataLoader(dataset, 16))
leave_fingerprint(model)
