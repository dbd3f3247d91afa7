"""Chooses one of several replicas: whichever a group gives the one partition of `control`."""

from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Consumer, Log

_PARTITION = 0


class Lease:
    """One replica's bid for a lease. It joins the lease's group when it is first polled."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._consumer: Consumer | None = None
        self._is_held = False

    def poll(self, name: str) -> bool:
        """Returns whether this replica holds the lease of this name.

        It has to be called as often as any consumer's poll. May raise RetryLater.
        """
        if self._consumer is None:
            self._consumer = self._log.join(name, Topic.CONTROL)
        polled = self._consumer.poll(timeout=0)
        if _PARTITION in polled.revoked:
            self._is_held = False
        if _PARTITION in polled.assigned:
            self._is_held = True
        return self._is_held

    def close(self) -> None:
        """Leaves the group, so that another replica gets the lease."""
        if self._consumer:
            self._consumer.close()
