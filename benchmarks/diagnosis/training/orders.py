"""What the benchmark tells the ranks."""

import ctypes
import json
import os
from dataclasses import dataclass
from pathlib import Path

from benchmarks.diagnosis.jobs import Defect, Job


@dataclass(frozen=True)
class Orders:
    """The job, and where its ranks and files are."""

    job: Job
    defect: Defect
    places: list[dict]  # by rank
    samples: str
    progress: str  # a pipe for the time at which each step ends
    checkpoints: str

    @classmethod
    def read(cls):
        fields = json.loads(Path(os.environ["DIAGNOSIS_ORDERS"]).read_text())
        return cls(**fields | {"job": Job(**fields["job"]), "defect": Defect(**fields["defect"])})

    def defect_at(self, rank, step):
        """Returns what is wrong with a rank in a step, which may be nothing."""
        return self.defect if rank in self.defect.ranks and step >= self.defect.onset else Defect()

    def take_place(self, rank):
        """Moves this process to the rank's container, cores and host."""
        place = self.places[rank]
        for path in place["member_files"]:
            Path(path).write_text("0")
        os.sched_setaffinity(0, place["cores"])
        with open(place["network"]) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter the host's network namespace")
