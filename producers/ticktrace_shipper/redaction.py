"""Leaves credentials out of a batch, before it goes to the log or the spool."""

from dataclasses import replace

from ticktrace._shared import credentials
from ticktrace_schemas.batch import Batch


def without_credentials(batch: Batch) -> Batch:
    """Returns the batch with its events' arguments and names redacted, but not jobs' or hosts'."""
    if not credentials.may_have_credentials("\n".join(batch.strings)):
        return batch
    strings = list(batch.strings)
    argument_numbers = {*batch.events["args"].tolist(), *batch.events["group"].tolist()}
    name_numbers = set(batch.events["name"].tolist())
    for number in argument_numbers:
        strings[number] = credentials.redact_arguments(strings[number])
    for number in name_numbers - argument_numbers:
        strings[number] = credentials.redact_name(strings[number])
    return replace(batch, strings=strings)
