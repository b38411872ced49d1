"""Trains your own model with ZeRO-3 and 8-bit quantized communication.

torchrun --nproc-per-node 2 examples/python/train.py out/example
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import farspan

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3)]
model = farspan.shard(nn.Sequential(*blocks, nn.Linear(64, 1)), zero=3, wire="8bit")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
first_step = farspan.load(folder, model, optimizer)["step"] if folder.exists() else 0

torch.manual_seed(first_step + dist.get_rank())
for step in range(first_step, first_step + 150):
    inputs = torch.randn(32, 64)
    loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sum(1, keepdim=True))
    loss.backward()
    farspan.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 50 == 0:
        print(f"step {step}  loss {loss.item():.4f}")

farspan.save(folder, model, optimizer, extra={"step": step + 1})
dist.destroy_process_group()
