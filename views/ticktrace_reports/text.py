"""Text for people. Names from jobs and files are shown as text, never as markup or controls."""

from collections.abc import Sequence
from typing import TextIO


def printable(text: str) -> str:
    """The text with each control character as its escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_table(header: list[str], rows: list[list[str]], numbers: range, file: TextIO) -> None:
    """The columns of `numbers` are aligned right, and the rest left. Lines are never wrapped."""
    from rich.cells import cell_len

    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        padded = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - cell_len(cell))
            padded.append(padding + cell if column in numbers else cell + padding)
        print("  ".join(padded).rstrip(), file=file)


def some_of(names: Sequence[str], limit: int) -> str:
    """Such as "a, b and 3 more"."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown
