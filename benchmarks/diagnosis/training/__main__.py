"""Imports PyTorch once, and forks the ranks, which saves each of them two seconds."""

import gc
import os

import torch.multiprocessing

from benchmarks.diagnosis.network import INTERFACE, address_of
from benchmarks.diagnosis.training.loop import train
from benchmarks.diagnosis.training.orders import Orders


def _run_rank(rank, orders):
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(len(orders.job.ranks)),
        MASTER_ADDR=address_of(0),
        MASTER_PORT="29500",
        GLOO_SOCKET_IFNAME=INTERFACE,
        TICKTRACE_HOST=orders.job.host_name_of(rank),
    )
    train(rank, orders)


def main():
    """Runs the job that DIAGNOSIS_ORDERS describes."""
    orders = Orders.read()
    gc.freeze()  # Otherwise each rank's first full collection copies the launcher's whole heap.
    ranks = len(orders.job.ranks)
    torch.multiprocessing.start_processes(_run_rank, (orders,), ranks, start_method="fork")


if __name__ == "__main__":
    main()
