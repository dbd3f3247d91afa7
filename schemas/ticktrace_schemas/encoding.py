"""Turns the bytes of a user's file into text: UTF-8, UTF-16 or UTF-32, with or without a BOM."""

import io
import json


def detect(head: bytes) -> str:
    """The codec of a file that begins with these bytes, for a reader that streams it."""
    return json.detect_encoding(head)


def decode(data: bytes, errors: str = "strict") -> str:
    """The text of a whole file, with every line ending as a newline."""
    return io.TextIOWrapper(io.BytesIO(data), detect(data), errors).read()
