"""Chooses one of several replicas: whichever a group gives the one partition of `control`."""

from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import Consumer, Log


class Lease:
    def __init__(self, log: Log) -> None:
        self._log, self._held = log, False
        self._member: Consumer | None = None

    def held(self, name: str) -> bool:
        """Has to be called often, like a poll. May raise RetryLater."""
        self._member = self._member or self._log.join(name, Topic.CONTROL)
        polled = self._member.poll(0)
        self._held = 0 in polled.assigned or (self._held and 0 not in polled.revoked)
        return self._held

    def close(self) -> None:
        if self._member:
            self._member.close()
