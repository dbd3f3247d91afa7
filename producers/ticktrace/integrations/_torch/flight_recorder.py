"""How far NCCL has come, from Flight Recorder's status. It is read only while a rank stalls.

The hooks learn of a collective's end at a later phase, so a stalled host's own news is old.
"""

from __future__ import annotations

import json
from typing import Any

from ticktrace._watch import watch
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._torch import nccl, process_groups


def hook_status(hook: Hook, c10d: Any) -> None:
    """Add the status to each stack sample, where PyTorch has NCCL."""
    torch = c10d.torch
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    if dump is None:
        return

    def completed_collectives() -> dict[str, int]:
        if not nccl.last_enqueued:
            return {}
        # Without its entries, the dump touches no device.
        statuses = json.loads(dump(False, False)).get("pg_status", {})
        completed: dict[str, int] = {}
        for process_group, name in process_groups.with_nccl():
            status = statuses.get(str(process_group._get_backend(torch.device("cuda")).uid))
            if status:
                completed.update(_completed_in(name, status))
        return completed

    guarded = hook.guard(completed_collectives)
    watch.completed_collectives = lambda: guarded() or {}


def _completed_in(group: str, status: dict[str, Any]) -> dict[str, int]:
    """Return, in our numbers, what a process group and its pairs of ranks have completed."""
    enqueued = int(status["last_enqueued_collective"])
    pending = enqueued - int(status["last_completed_collective"])
    if enqueued < 0:  # A blocking wait leaves the status unset.
        return {}
    ours = {
        name: seq
        for name, seq in list(nccl.last_enqueued.items())
        if name == group or (">" in name and name.rpartition(" ")[0] == group)
    }
    if not pending:
        return ours
    # Messages write numbers of their own into the same fields.
    return {group: ours[group] - pending} if set(ours) == {group} and pending > 0 else {}
