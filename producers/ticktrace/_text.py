"""Lets Python load collectives with `ranks` that users have pickled under this module name."""

from ticktrace._shared.text import Encoded

__all__ = ["Encoded"]
