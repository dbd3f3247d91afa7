"""Why a fault arose. A finding has one of these, and docs/stops.md explains each."""

from enum import StrEnum


class Cause(StrEnum):
    """The values of a finding's `cause`."""

    UNKNOWN = "unknown"

    # Of a hang.
    STUCK_IN_CODE = "stuck_in_code"
    LOADER_STUCK = "loader_stuck"
    STOPPED = "stopped"
    NEVER_JOINED = "never_joined"
    DEADLOCK = "deadlock"
    NETWORK = "network"

    # Of a death.
    EXCEPTION = "exception"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    PREEMPTED = "preempted"
    LOADER_DIED = "loader_died"
    EXITED = "exited"
    HOST_LOST = "host_lost"

    # Of either.
    COLLECTIVE_MISMATCH = "collective_mismatch"
    UNEVEN_STEPS = "uneven_steps"
    DEVICE_ERRORS = "device_errors"
