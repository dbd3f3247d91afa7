"""Errors, named for what the caller does next."""


class BadRecord(Exception):
    """The record can never be handled: set it aside with this reason and go on."""


class RetryLater(Exception):
    """The log or the store is away. Nothing is lost; make the same call again.

    Example:
        >>> try:
        ...     traces.jobs()
        ... except ticktrace_query.RetryLater as error:
        ...     print(f"try again later: {error}")
    """


class BadInput(Exception):
    """A file or a setting is wrong. The message names it and the cause; tell the user.

    Example:
        >>> try:
        ...     job.steps(ranks="3-1")
        ... except ticktrace_query.BadInput as error:
        ...     print(error)
    """
