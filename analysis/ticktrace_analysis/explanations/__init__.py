"""Why time is lost. Each family of causes is one module here, and each cause one line below.

A cause is a function that takes a `Suspicion`, and returns an `Explanation` if the evidence
accounts for a good part of the lost time. The first that does is the finding's cause, so one that
brings about another's signs comes before it: a throttled rank also waits for a CPU.
"""

from ticktrace_analysis.explanations import cpu, device, link, loader, storage, work

CAUSES = (
    loader.restarts,
    work.more_work,
    device.errors,
    device.throttling,
    cpu.quota,
    storage.memory_pressure,
    storage.slow_disk,
    cpu.contention,
    link.slow_link,
)
# An evaluation is unlike the steps that it would be compared with. Its wait for storage is plain.
CAUSES_OF_PAUSES = (storage.slow_disk,)
