"""Tells from a folder's names which of its data files count.

Compaction and expiry create a file before they remove those that it stands for. So a file counts
unless another one includes its commits.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from ticktrace_store import layout
from ticktrace_store.files import StoreFiles
from ticktrace_store.layout import DataFile, Table


def list_chains(files: StoreFiles, job: str, table: Table) -> dict[int, list[DataFile]]:
    """Lists the files that count, in order, by partition.

    A listing is not atomic: it can miss both a new file and those that this replaces. So one with
    a hole is repeated, until the hole is closed or stays as it is.
    """
    earlier_holes = None
    while True:
        chains = live_files(
            layout.parse_data_files(files.list_names(layout.data_folder(job, table)))
        )
        holes = {file for chain in chains.values() for file in after_holes(chain)}
        if not holes or holes == earlier_holes:
            return chains
        earlier_holes = holes


def live_files(listed: Iterable[DataFile]) -> dict[int, list[DataFile]]:
    """Leaves out the files that another includes, and sorts the rest by partition."""
    chains: dict[int, list[DataFile]] = defaultdict(list)
    for file in sorted(listed, key=lambda file: (file.partition, file.first, -file.last)):
        chain = chains[file.partition]
        if not chain or file.last > chain[-1].last:
            chain.append(file)
    return dict(chains)


def after_holes(chain: list[DataFile]) -> list[DataFile]:
    """Returns the files of a chain before which some commits have no file."""
    start = DataFile(partition=0, first=0, last=0)
    return [file for before, file in pairwise([start, *chain]) if file.first > before.last + 1]
