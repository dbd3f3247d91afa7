"""The streams of a simulated job: each rank's trainer and loader, and each host's samples."""

import zlib

import numpy as np

from ticktrace_loadgen import host_samples
from ticktrace_loadgen.shape import JobShape
from ticktrace_schemas import rows
from ticktrace_schemas.batch import StringTable
from ticktrace_schemas.rows import Array, StreamRole, StreamState

_LAUNCHER_PID = 999
_FIRST_PID = 1000
_FIRST_LOADER_PID = 2000


class JobStreams:
    """The rows of all streams and of their one thread each, host by host.

    A text is a number in the job's table.
    """

    def __init__(
        self, shape: JobShape, host_ranks: int, name: str, attempt: str, texts: StringTable
    ) -> None:
        ranks = np.arange(shape.ranks)
        ranks_by_role = {StreamRole.TRAINER: ranks}
        if shape.is_hooked:
            ranks_by_role |= {StreamRole.WORKER: ranks, StreamRole.HOST: ranks[::host_ranks]}
        table = rows.concat_rows(
            [_streams(role, its_ranks, host_ranks) for role, its_ranks in ranks_by_role.items()]
        )
        table = table[np.argsort(table["rank"] // host_ranks, kind="stable")]
        hosts = table["rank"] // host_ranks

        # Another attempt with the same seed has other streams, or its events would be repeats.
        random = np.random.default_rng([shape.seed, zlib.crc32(ascii((name, attempt)).encode())])
        table["id"] = random.integers(1 << 63, size=len(table))
        table["job"] = texts(name)
        table["attempt"] = texts(attempt)
        table["host"] = [texts(f"host-{host}") for host in hosts.tolist()]
        table["rendezvous"] = texts("host-0:29500")
        table["world_size"] = shape.ranks

        self.table = table
        # The first row of each host, and then the table's end.
        self.host_starts: list[int] = np.searchsorted(hosts, np.arange(hosts[-1] + 2)).tolist()
        # By rank, but for the hosts' own streams, which are by host.
        self.rows_by_role = {role: np.flatnonzero(table["role"] == role) for role in ranks_by_role}

        self.threads = np.zeros(len(table), rows.THREAD)
        self.threads["stream"] = np.arange(len(table)) - np.array(self.host_starts)[hosts]
        self.threads["pid"] = table["pid"]
        self.threads["tid"] = table["pid"]
        is_host = table["role"] == StreamRole.HOST
        self.threads["name"] = np.where(is_host, texts(host_samples.CATEGORY), texts("MainThread"))


def loader_pids(ranks: Array, host_ranks: int) -> Array:
    """The process id of each rank's loader."""
    return np.asarray(_FIRST_LOADER_PID + ranks % host_ranks)


def _streams(role: StreamRole, ranks: Array, host_ranks: int) -> Array:
    streams = np.zeros(len(ranks), rows.STREAM)
    streams["role"] = role
    streams["rank"] = ranks
    streams["state"] = StreamState.RUNNING
    trainer_pids = _FIRST_PID + ranks % host_ranks
    if role == StreamRole.TRAINER:
        streams["pid"] = trainer_pids
        streams["parent_pid"] = _LAUNCHER_PID
    else:
        streams["pid"] = loader_pids(ranks, host_ranks) if role == StreamRole.WORKER else 0
        streams["parent_pid"] = trainer_pids
    return streams
