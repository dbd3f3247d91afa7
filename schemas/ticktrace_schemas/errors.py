"""Errors, named for what the caller does next."""


class BadRecord(Exception):
    """The record can never be handled: set it aside with this reason and go on."""


class RetryLater(Exception):
    """The log or the store is away. Nothing is lost; make the same call again."""


class BadInput(Exception):
    """A file or a setting is wrong. The message names it and the cause; tell the user."""
