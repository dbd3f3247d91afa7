"""Plain DistributedDataParallel, with no word of ticktrace in it.

ticktrace run --job ddp -- torchrun --nproc-per-node 3 examples/pytorch_ddp.py
"""

import argparse
import hashlib
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    epochs = parser.parse_args().epochs

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs = torch.randn(480, 32)
    data = TensorDataset(inputs, (inputs.sum(1) > 0).long())
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler, num_workers=2)
    layers = nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 2)
    model = DistributedDataParallel(nn.Sequential(*layers))
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.AdamW(model.parameters())

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch, labels in loader:
            optimizer.zero_grad()
            loss = criterion(model(batch), labels)
            loss.backward()
            optimizer.step()
        dist.all_reduce(loss.detach())

    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.module.state_dict(), os.path.join(folder, "model.pt"))
        weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
        print("weights", hashlib.sha256(weights).hexdigest()[:16])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
