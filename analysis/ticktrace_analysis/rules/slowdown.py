"""All ranks are slower than they were."""

from collections.abc import Iterator

from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.rules._slower import SlowerSteps
from ticktrace_analysis.wording import CHECK_THE_NETWORK, NO_CULPRIT

# By the part of the step that has grown the most.
_ADVICE = {
    "data": "Check the storage that the loaders read, and whether a new part of the data began.",
    "transfer": CHECK_THE_NETWORK,
    "wait": "Ranks wait longer for each other: look at the heat map of `ticktrace report --html`.",
}
_LOOK_FOR_A_CHANGE = (
    "Look at what changed then: the batch or sequence length, a leak that fills memory, or devices"
    " that throttle. `ticktrace capture` shows the operators."
)


class Slowdown(SlowerSteps):
    """The job has slowed, and no cause is known."""

    kind = "slowdown"
    summary_without_blame = "the steps have become slower"

    def summary(self, job: JobModel) -> str:
        return f"{NO_CULPRIT}: {self.effect()}"

    def advice(self, job: JobModel) -> str:
        return _ADVICE.get(self.change.part, _LOOK_FOR_A_CHANGE)


def detect(job: JobModel) -> Iterator[Slowdown]:
    """Yields each of the job's changes of pace."""
    for change in job.pace_changes:
        yield Slowdown.of(job, change)
