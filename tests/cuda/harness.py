"""Runs hooked PyTorch scripts and reads their rings, with the standard library alone.

A GPU machine often has no network, so nothing here needs a package or the rest of the pipeline.
"""

import functools
import json
import os
import shlex
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

PRODUCER = Path(__file__).parents[2] / "producers" / "ticktrace"
_TIMEOUT_SECONDS = 280
_LAUNCHERS = ("TICKTRACE_", "_TICKTRACE", "SLURM_", "OMPI_", "TORCHELASTIC_", "RANK", "WORLD_SIZE")
_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

# The ring's format, as `_native.c` gives it.
_ANCHORS_AT = 4096
_NAMES_AT = _ANCHORS_AT + 2048 * 32 + 512 * 256
_EVENTS_AT = _NAMES_AT + (256 << 10)
_EVENT = struct.Struct("=QQqIIIIIBBH")
_SPAN = 1
_COLLECTIVE = struct.Struct("=BIqq")
_COLLECTIVE_MARK = b"\xfe"

_PRELUDE = """
import atexit, json, os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
import ticktrace
from ticktrace._shared import tick_source

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)

@atexit.register
def save_clock():
    with open(f"{os.getpid()}.clock", "w") as file:
        json.dump(tick_source.read_anchor(tick_source.best_clock()), file)

def join_nccl():
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", f"file://{os.getcwd()}/meet", rank=rank, world_size=world_size)

def train(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


class Span(NamedTuple):
    name: str
    step: int
    thread: str
    start_ms: float
    end_ms: float
    args: dict

    @property
    def duration_ms(self):
        return self.end_ms - self.start_ms


class Rank(NamedTuple):
    output: object  # the last line that it printed, as JSON
    spans: list

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def in_step(self, step):
        return {span.name: span for span in self.spans if span.step == step}


@functools.cache
def _library():
    """A folder with a copy of the library, whose extension is built for this Python."""
    folder = tempfile.TemporaryDirectory(prefix="ticktrace-library-")
    package = Path(folder.name, "ticktrace")
    shutil.copytree(PRODUCER, package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O2", "-shared", "-fPIC", "-I", sysconfig.get_path("include")]
    files = [package / "_native.c", "-o", package / "_native.abi3.so"]
    subprocess.run([*compiler, *flags, *files], check=True)
    return folder


def run(source, ranks=1, **variables):
    """Runs a script once for each rank. It has to succeed, with no warning from ticktrace."""
    hook = Path(_library().name, "ticktrace", "_hook")
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(_LAUNCHERS)}
    with tempfile.TemporaryDirectory(prefix="ticktrace-cuda-") as scratch:
        folder = Path(scratch)
        (folder / "train.py").write_text(_PRELUDE + textwrap.dedent(source))
        environment = inherited | _LOOPBACK | variables
        environment["PYTHONPATH"] = os.pathsep.join([str(hook), _library().name])
        environment |= {"TICKTRACE_SHIPPER": "external", "WORLD_SIZE": str(ranks)}
        processes = [_start(folder, rank, environment) for rank in range(ranks)]
        try:
            return [_finish(folder, rank, process) for rank, process in enumerate(processes)]
        finally:
            for process in processes:
                process.kill()


def _start(folder, rank, environment):
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    own = {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"}
    own["TICKTRACE_RING_DIR"] = str(folder / f"rings-{rank}")
    with open(folder / f"{rank}.out", "w") as output, open(folder / f"{rank}.err", "w") as errors:
        command = [sys.executable, "train.py"]
        return subprocess.Popen(
            command, env=environment | own, cwd=folder, stdout=output, stderr=errors
        )


def _finish(folder, rank, process):
    code = process.wait(_TIMEOUT_SECONDS)
    errors = (folder / f"{rank}.err").read_text()
    assert code == 0, errors
    assert "ticktrace: " not in errors, errors
    anchor = json.loads((folder / f"{process.pid}.clock").read_text())
    rings = (folder / f"rings-{rank}").glob("*.ring")
    spans = [span for ring in rings for span in _read_spans(ring.read_bytes(), anchor)]
    return Rank(json.loads((folder / f"{rank}.out").read_text().splitlines()[-1]), spans)


def _read_spans(ring, last_anchor):
    """The finished spans of a ring that has not wrapped. Times are on the monotonic clock."""
    header = struct.unpack_from("=16q", ring)
    capacity, head, names_size = header[4], header[8], header[14]
    assert head <= capacity
    names, threads = _read_names(ring[_NAMES_AT : _NAMES_AT + names_size])
    _, first_tick, first_ns, _ = struct.unpack_from("=QQqq", ring, _ANCHORS_AT)
    last_tick, last_ns, _ = last_anchor

    def to_ms(tick):
        return (
            first_ns + (tick - first_tick) * (last_ns - first_ns) / (last_tick - first_tick)
        ) / 1e6

    texts = ring[_EVENTS_AT + capacity * _EVENT.size :]
    for event in _EVENT.iter_unpack(ring[_EVENTS_AT : _EVENTS_AT + head * _EVENT.size]):
        start, end, step, name, _, tid, text_at, text_size, kind, _, _ = event
        if kind == _SPAN:
            args = _read_args(texts[text_at : text_at + text_size])
            yield Span(names[name], step, threads[tid], to_ms(start), to_ms(end), args)


def _read_args(text):
    """A span's arguments. Those of a collective come without its group."""
    if not text.startswith(_COLLECTIVE_MARK):
        return json.loads(text or "{}")
    _, _, seq, size_bytes = _COLLECTIVE.unpack_from(text)
    return json.loads(b'{"seq":%d,"bytes":%d%b}' % (seq, size_bytes, text[_COLLECTIVE.size :]))


def _read_names(table):
    """Events' names by their offset, and threads' names by their id."""
    names = {}
    threads = {}
    offset = 0
    while offset < len(table):
        size, tid = struct.unpack_from("=II", table, offset)
        text = table[offset + 8 : offset + 8 + size].decode()
        if tid:
            threads[tid] = text
        else:
            names[offset] = text
        offset += 8 + size
    return names, threads
