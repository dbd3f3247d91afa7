"""The job spends much of its time in transfers that nothing overlaps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.candidates import LostTime
from ticktrace_analysis.model import episodes
from ticktrace_analysis.model.arrays import median
from ticktrace_analysis.model.bandwidth import FlowBandwidth
from ticktrace_analysis.model.group_roles import GroupRole
from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.wording import NO_CULPRIT, name_ranks, size

_MIN_SHARE = 0.4  # Up to a third is usual under tensor parallelism.
_MIN_BYTES = 1 << 20  # in a step. Less takes the scheduler's time, and not the network's.

_ADVICE = {
    GroupRole.TENSOR: "Keep each tensor-parallel group within a host, or make it smaller.",
    GroupRole.EXPERT: "Keep each expert group on fewer hosts, or overlap it with shared experts.",
    GroupRole.PIPELINE: "Cut the model where its activations are small, or use fewer stages.",
}
_COMPUTE_MORE = (
    "Compute more for each exchange: larger batches, or accumulation under `no_sync`. Reduce in"
    " bfloat16, and check with `NCCL_DEBUG=INFO` that the fast network is used."
)


@dataclass(kw_only=True, eq=False)
class BlockingCommunication(LostTime):
    """The cost is what the job would gain if all its transfers ran beside its work."""

    kind = "communication"

    flow: FlowBandwidth  # that blocks the most

    @property
    def seeks_cause(self) -> bool:
        return False

    def summary(self, job: JobModel) -> str:
        return (
            f"{NO_CULPRIT}: communication that nothing overlaps takes {self.episode.share:.0%} of"
            f" the time {self.when()}"
        )

    def advice(self, job: JobModel) -> str:
        role = job.layout.role(self.flow.group)
        return _ADVICE.get(role, _COMPUTE_MORE) if role else _COMPUTE_MORE

    def details(self, job: JobModel) -> list[str]:
        flow = self.flow
        return [
            f"The largest part is `{flow.operation.name.lower()}` of {size(flow.size_bytes)} among"
            f" {name_ranks(flow.group.finished)}, at a bus bandwidth of {size(flow.bandwidth)}/s."
        ]

    def evidence(self, job: JobModel) -> dict[str, Any]:
        flow = self.flow
        return {
            "group": flow.group.name,
            "collective": flow.operation.name.lower(),
            "bytes": flow.size_bytes,
            "bus_bytes_per_second": round(flow.bandwidth),
        }


def detect(job: JobModel) -> Iterator[BlockingCommunication]:
    """Yields the typical rank's transfer, in the steps in which it is a large share."""
    times = job.times
    if not len(times):
        return
    transfer_ns = np.nan_to_num(median(times["transfer"]))
    lost_ns = np.where(transfer_ns >= _MIN_SHARE * times.step_ns, transfer_ns, 0)
    episode = episodes.find_lasting(lost_ns, times.step_ns, job.is_short_run)
    bandwidth = job.bandwidth
    if not episode or bandwidth.samples["bus_bytes"].sum() < _MIN_BYTES * len(times):
        return
    shares = np.where(np.isnan(bandwidth.pace), -1, bandwidth.blocking_share)
    yield BlockingCommunication(
        episode=episode,
        times=times,
        phase="transfer",
        witnesses=times.ranks[:2].tolist(),
        flow=bandwidth.describe(int(shares.argmax())),
    )
