"""A rank of a small job under Slurm or mpirun, whose ranks meet through sockets in each step.

Each appends a byte to `steps/NAME.RANK` after each step, so a test knows what has to be stored.
"""

import argparse
import os
import signal
import socket
import sys
import time
from pathlib import Path

import ticktrace

parser = argparse.ArgumentParser()
parser.add_argument("name")
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--slow", type=int, help="a rank")
parser.add_argument("--raises", type=int, help="a rank, in step 20")
parser.add_argument("--stuck", type=int, help="a rank, in step 20")
parser.add_argument("--on-sigterm", choices=["save", "ignore"])
options = parser.parse_args()

rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["SLURM_NTASKS"])
signals = []


def connect():
    address = f"\0{Path.cwd().name} {options.name}"
    own = socket.socket(socket.AF_UNIX)
    if rank == 0:
        with own:
            own.bind(address)
            own.listen(size)
            return [own.accept()[0] for _ in range(size - 1)]
    while own.connect_ex(address):
        time.sleep(0.05)
    return [own]


def any_of_all(peers, flag):
    """An all-reduce of one flag, through rank 0."""
    if rank:
        peers[0].send(bytes([flag]))
    for peer in peers:
        received = peer.recv(1)
        if not received:
            raise ConnectionResetError("Connection closed by peer")
        flag |= received[0]
    if rank == 0:
        for peer in peers:
            peer.send(bytes([flag]))
    return flag


if options.on_sigterm:
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
peers = connect()
Path("steps").mkdir(exist_ok=True)
with Path("steps", f"{options.name}.{rank}").open("ab", buffering=0) as finished:
    for step in range(options.steps):
        with ticktrace.step():
            with ticktrace.span("forward"):
                time.sleep(0.1 if rank == options.slow else 0.04)
                if (rank, step) == (options.raises, 20):
                    raise ValueError("a bad batch")
                if (rank, step) == (options.stuck, 20):
                    time.sleep(1000)
            with ticktrace.collective("all_reduce"):
                must_save = any_of_all(peers, bool(signals) and options.on_sigterm == "save")
        finished.write(b".")
        if must_save:
            with ticktrace.span("checkpoint"):
                time.sleep(3)
            sys.exit(0)
