"""Jobs whose processes exit cleanly, though their training did not reach its end."""

import numpy as np

from ticktrace_analysis.model.job import JobModel
from ticktrace_analysis.model.rank_state import RankState, standings
from ticktrace_analysis.rules import hang


def stalled(job: JobModel) -> dict[int, int]:
    """By rank, for how many ns it had stood still when the job ended, if a hang takes no longer.

    A signal's handler that exits closes every span, so the stall may look like a long last step.
    """
    ranks = standings(job)
    if job.attempt.state == "running" or not ranks:
        return {}
    found = {rank: each.idle_ns for rank, each in ranks.items() if not each.excuse}
    if len(job.times):
        # Ranks wait in the next step for one that saves a checkpoint.
        paused_ns = np.nan_to_num(job.times["pause"][-2:]).max(axis=1).sum()
        last_ns = np.nan_to_num(job.times["step"][-1]) - paused_ns
        for rank, step_ns in zip(job.times.ranks.tolist(), last_ns.tolist(), strict=True):
            found[rank] = max(int(step_ns), found.get(rank, 0))
    limit_ns = hang.limit_ns(job.history.usual_step_ns)
    return {rank: ns for rank, ns in found.items() if ns > limit_ns}


def left_early(job: JobModel, victim: RankState, before_ns: int) -> list[RankState]:
    """The ranks that had exited by then, while this one went on to wait for them.

    `sys.exit` looks like the script's end, whatever its code.
    """

    def is_behind(other: RankState) -> bool:
        groups = (group.finished for group in job.history.groups.all)
        shared = [seqs for seqs in groups if victim.rank in seqs and other.rank in seqs]
        lead = [seqs[victim.rank] - seqs[other.rank] for seqs in shared]
        if not lead or min(lead) < 0:  # It may have left because its own collective failed.
            return False
        return max(lead) > 0 or bool(victim.collectives)

    finished = (each for each in standings(job).values() if each.stream.state == "finished")
    return [each for each in finished if each.stream.seen_ns <= before_ns and is_behind(each)]
