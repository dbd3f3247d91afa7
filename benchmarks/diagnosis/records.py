"""What is kept of each run: a folder with the tracer's files, the job's output, and the truth."""

import json
import statistics
from dataclasses import asdict, dataclass
from itertools import pairwise

from benchmarks.diagnosis.faults import LEAK, Fault
from benchmarks.diagnosis.jobs import Job

HEALTHY = "healthy"
COSTLY = "over 15%"
MILD = "5 to 15%"
NEGLIGIBLE = "under 5%"
LEAKS = "leaks"
FAILED = "failed"
_FILE_NAME = "truth.json"


@dataclass(frozen=True)
class Measurement:
    """A job's figures, from its own clock and from the kernel. None comes from a tracer."""

    step_ends: list[float]  # by rank 0's clock, in seconds
    cpu_seconds: list[float]  # in a step, by container
    link_bytes: list[float]  # in a step, by host
    memory_bytes: list[int]  # at the last step, by container

    @property
    def step_seconds(self):
        return statistics.median(end - start for start, end in pairwise(self.step_ends))

    def seconds_of(self, first_step, last_step):
        """Returns the wall time of some steps, but for step 0, which has the start-up in it."""
        return self.step_ends[last_step] - self.step_ends[max(first_step - 1, 0)]


@dataclass(frozen=True)
class Record:
    """One run of a job, healthy or with a fault."""

    tracer: str
    job: Job
    fault: Fault | None = None
    measurement: Measurement | None = None
    twin: Measurement | None = None  # of the same job without the fault
    leak_bytes: int = 0  # in each step, on each of the fault's ranks
    failure: str | None = None

    @property
    def name(self):
        return self.fault.name if self.fault else HEALTHY

    @property
    def cost_seconds(self):
        """How much longer the steps from the onset on took than they did without the fault."""
        steps = (self.fault.onset, -1)
        return self.measurement.seconds_of(*steps) - self.twin.seconds_of(*steps)

    @property
    def cost_share(self):
        return self.cost_seconds / self.measurement.seconds_of(self.fault.onset, -1)

    @property
    def drift(self):
        """By what share the steps before the onset differ from the twin's, as they should not."""
        steps = (0, self.fault.onset - 1)
        return self.measurement.seconds_of(*steps) / self.twin.seconds_of(*steps) - 1

    @property
    def seconds_to_limit(self):
        """How long after the job's end its leak would have filled a container."""
        containers = [self.job.container_of(rank) for rank in self.fault.ranks]
        steps = self.job.steps - max(self.fault.onset, 1)
        rate = self.leak_bytes * steps / self.measurement.seconds_of(self.fault.onset, -1)
        return min(
            (self.job.memory_limit_bytes - self.measurement.memory_bytes[container])
            / (rate * containers.count(container))
            for container in containers
        )

    @property
    def band(self):
        """Says with which others the run is scored."""
        if self.failure:
            return FAILED
        if not self.fault:
            return HEALTHY
        if self.fault.name == LEAK:
            return LEAKS
        if self.cost_share > 0.15:
            return COSTLY
        return MILD if self.cost_share >= 0.05 else NEGLIGIBLE

    def save(self, folder):
        """Writes the record, whole or not at all."""
        fields = asdict(self)
        if self.fault and not self.failure:
            fields["cost"] = {"seconds": self.cost_seconds, "share": self.cost_share}
        draft = folder / f"{_FILE_NAME}.draft"
        draft.write_text(json.dumps(fields, indent=1))
        draft.replace(folder / _FILE_NAME)


def folder_of(root, tracer_name, seed, name):
    return root / tracer_name / f"{seed}-{name}"


def load(folder):
    """Returns the record of a run, or None if that has not ended."""
    if not (folder / _FILE_NAME).exists():
        return None
    fields = json.loads((folder / _FILE_NAME).read_text())
    fields.pop("cost", None)  # It is there for the reader, and follows from the rest.
    if fields["fault"]:
        fields["fault"]["ranks"] = tuple(fields["fault"]["ranks"])
    types = {"job": Job, "fault": Fault, "measurement": Measurement, "twin": Measurement}
    parts = {key: kind(**fields[key]) for key, kind in types.items() if fields[key]}
    return Record(**fields | parts)
