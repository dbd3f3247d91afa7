"""The words of a ring's header in which others post what the sampling thread does not read itself.

`_native_posts.h` has the same words. Amounts are running totals, which begin at 0 with the ring.
"""

# The values of a pulse. From FIRST_READING on, it rises with each reading.
UNREADABLE = -1
ABSENT = 0
STARTING = 1
FIRST_READING = 2

# The GPU's reader writes these.
DEVICE_PULSE = 32
DEVICE_ECC_CORRECTED = 33
DEVICE_ECC_UNCORRECTED = 34
DEVICE_XIDS = 35
DEVICE_LAST_XID = 36
DEVICE_MEMORY_BYTES = 37
DEVICE_MEMORY_LIMIT_BYTES = 38
DEVICE_CLOCK_MHZ = 39
DEVICE_MAX_CLOCK_MHZ = 40
DEVICE_TEMPERATURE_CELSIUS = 41
DEVICE_THROTTLE_REASONS = 42

# The thread that trains writes this.
DEVICE_ALLOCATED_BYTES = 43

# The shipper writes these.
LINK_PULSE = 44
LINK_ERRORS = 45
LINK_CONGESTION = 46
LINK_SENT_BYTES = 47
LINK_RECEIVED_BYTES = 48


def beat(header: memoryview, pulse: int) -> None:
    """Say that a new reading has been posted."""
    header[pulse] = max(header[pulse] + 1, FIRST_READING)
