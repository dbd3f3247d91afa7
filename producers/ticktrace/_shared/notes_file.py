"""What a process notes about itself for the shipper: where it stands, and how it ends.

The notes are the content of STREAM.lock, version 1. The first line is a JSON object:

    version
    thread     the id of the thread that trains, as `threading.get_ident` gives it
    sample     its `tick` and `stack` when the step last stood still, and `completed`, which has
               by group the number of the last collective that Flight Recorder calls complete
    exception  that ends the process: `tick`, `type`, `message`, `stack`, `kind`, `details`, and
               `left_span`, which says that it came out of a call that the hooks time
    exit       the last call of `sys.exit` or `os._exit`: `tick`, `code` and `stack`

What follows that line is faulthandler's dump of all threads: of a crash, or while one of them
holds the GIL. The ring's header has what a signal handler must be able to write.
"""

FORMAT_VERSION = 1

# An exception's `kind`. The first two come from a peer's fault.
TIMEOUT = "timeout"
CONNECTION = "connection"
LOADER = "loader"  # A data loader's worker has died.
OUT_OF_MEMORY = "out_of_memory"
DEVICE = "device"  # The hardware has failed.
