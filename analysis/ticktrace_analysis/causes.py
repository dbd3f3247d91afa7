"""Why a fault arose. A finding has one of these, which docs/causes.md and docs/stops.md explain."""

from enum import StrEnum


class Cause(StrEnum):
    """The values of a finding's `cause`."""

    UNKNOWN = "unknown"

    # Of lost time.
    CPU_CONTENTION = "cpu_contention"
    CPU_THROTTLED = "cpu_throttled"
    MEMORY_PRESSURE = "memory_pressure"
    DISK_IO = "disk_io"
    DEVICE_THROTTLED = "device_throttled"
    SLOW_LINK = "slow_link"
    RECOMPILATION = "recompilation"
    MORE_WORK = "more_work"
    LOADER_RESTART = "loader_restart"
    LOADER_TOO_SLOW = "loader_too_slow"
    GC = "gc"
    REDUNDANT_SYNC = "redundant_sync"

    # Of replicas that drift apart.
    NO_GRADIENT_EXCHANGE = "no_gradient_exchange"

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
    DEVICE_ERRORS = "device_errors"  # It makes ranks late too.
