"""Leaves credentials out of a batch, before it goes to the log or the spool."""

from dataclasses import replace

import numpy as np

from ticktrace._shared import credentials
from ticktrace_schemas.batch import Batch


def without_credentials(batch: Batch) -> Batch:
    """Events' arguments and names are redacted. Those of jobs and hosts stay as they are."""
    if not credentials.may_have_credentials("\n".join(batch.strings)):
        return batch
    strings = list(batch.strings)
    arguments = set(np.unique(batch.events["args"]).tolist())
    for number in arguments:
        strings[number] = credentials.redact_arguments(strings[number])
    for number in set(np.unique(batch.events["name"]).tolist()) - arguments:
        strings[number] = credentials.redact_name(strings[number])
    return replace(batch, strings=strings)
