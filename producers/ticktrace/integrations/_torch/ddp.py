"""The collectives that DistributedDataParallel issues from C++, where no wrapper sees them.

Its reducer gets a stand-in for its process group. A comm hook would see them too, but it takes
over the averaging: that costs a pass over the gradients, rounds differently with
`gradient_as_bucket_view`, divides wrongly under `join`, and takes the place of the user's hook.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ticktrace.integrations._hooks import RAISED, AfterCall, Hook


def hook_reducers(hook: Hook, module: Any) -> None:
    """Route each reducer's collectives through the wrapped methods of its process group."""
    group_type = getattr(sys.modules["torch.distributed"], "ProcessGroup", object)
    # The reducer holds only the C++ half of a stand-in, so this keeps the other half alive.
    stand_ins: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    class ForwardingGroup(group_type):  # type: ignore[misc, valid-type]
        """A group that passes the reducer's calls to the real one, by way of Python."""

        def __init__(self, group: Any) -> None:
            super().__init__(group.rank(), group.size())
            self._group = group
            self.allreduce = group.allreduce
            self.broadcast = group.broadcast

        def getBackendName(self) -> Any:  # noqa: N802
            return self._group.name()

    def begin_setting_group(ddp: Any, *args: Any, **kwargs: Any) -> AfterCall:
        def replace_group(result: object) -> None:
            # A group that is written in Python has its own idea of these calls.
            if result is not RAISED and type(ddp.process_group) is group_type:
                stand_in = ForwardingGroup(ddp.process_group)
                ddp.reducer._update_process_group(stand_in)
                stand_ins[ddp.reducer] = stand_in

        return replace_group

    hook.patch(module.DistributedDataParallel, "_ddp_init_helper", begin_setting_group)
    hook.patch(module.DistributedDataParallel, "_update_process_group", begin_setting_group)
