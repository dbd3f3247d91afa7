"""The keys of the batches on `timeline`, by which a reader passes over those that it does not need.

A key is a digest of the job and, for a batch in one record, a digest of the streams that it has
heartbeats of. Earlier releases wrote no keys.
"""

import hashlib

from ticktrace_schemas.batch import Batch
from ticktrace_schemas.rows import StreamState

_DIGEST_BYTES = 8


def key_of(batch: Batch, is_split: bool) -> bytes:
    """Returns the key of each record of a batch."""
    if is_split:
        return job_prefix(batch.job)
    streams = batch.streams
    reported = streams["id"][streams["state"] != StreamState.UNREPORTED]
    return job_prefix(batch.job) + _digest(reported.astype("<u8").tobytes())


def job_prefix(job: str) -> bytes:
    """Returns how the keys of a job's records begin."""
    return _digest(job.encode(errors="surrogatepass"))


def names_heartbeats(key: bytes) -> bool:
    """Whether a later record with this key has a later heartbeat of each of the same streams."""
    return len(key) == 2 * _DIGEST_BYTES


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()
