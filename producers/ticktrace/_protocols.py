"""What a stream asks of the objects that higher layers attach to it.

Import this only under TYPE_CHECKING: `typing` takes longer to import than the whole library.
"""

from __future__ import annotations

from types import FrameType
from typing import Any, Protocol


class OpenBlock(Protocol):
    """One entry into a step or a collective that the script records itself."""

    @property
    def is_abandoned(self) -> bool:
        """Whether the script has let go of the block without leaving it."""

    def is_replaced_by(self, later: Any, frame: FrameType) -> bool:
        """Whether a later entry, made in `frame`, shows that the script has left this one."""

    def end(self, keep: bool) -> None:
        """Record the block's span, or cancel it. This may be called again."""


class StepFinder(Protocol):
    """Opens and closes the steps of a script that does not record its own."""

    @property
    def has_updated(self) -> bool:
        """Whether the open step has done its work, and waits only for the next one to begin."""

    def finish(self, failed: bool) -> None:
        """End the open step, since no other follows. This may be called again."""


class StepFollower(Protocol):
    """A capture, as the stream and the hooks see it. No method raises for a fault of its own."""

    def before_step(self, number: int) -> None:
        """Prepare for an outermost step, which is about to begin."""

    def after_step(self, number: int, happened: bool) -> None:
        """Note that an outermost step has ended, or has turned out not to be one."""

    def before_forward(self) -> None:
        """Prepare for a forward pass, which counts as one token."""

    def after_phase(self) -> None:
        """Note that a phase, such as a forward pass, has ended."""

    def pause(self) -> None:
        """Note that the job is evaluating, between steps."""

    def give_way(self) -> None:
        """Release the profiler, since the script is starting its own."""

    def stop(self) -> None:
        """Save what is recorded, and leave the stream."""
