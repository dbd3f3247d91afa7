"""The process groups of a Flight Recorder dump: their names, members and progress."""

import re
from functools import cache
from pathlib import Path

import msgspec

from ticktrace_importers.flight_dump import Dump, Entry, Ranks, invalid_value
from ticktrace_importers.values import to_text

WORLD = "world"

_NUMBER = re.compile(r"[0-9]{1,18}")
_NO_DESCRIPTION = ("", "undefined")


def display_name(name: str, description: str) -> str:
    """Returns the name that a group has on every rank, such as "TENSOR_PARALLEL 35"."""
    if description in _NO_DESCRIPTION:
        return WORLD if name == "0" else to_text(name)
    return WORLD if description == "default_pg" else to_text(f"{description} {name}")


def read_members(path: Path, dump: Dump) -> dict[str, list[int]]:
    """Returns each group's global ranks in the group's own order, by its key in `pg_config`.

    Gloo files all its groups under the key "", each replacing the last. No entry has that name, so
    a group of Gloo never gets another's members.
    """

    @cache  # A pickle can share one long text among any number of groups.
    def decode(text: str) -> list[int]:
        return msgspec.json.decode(text.encode(errors="replace"), type=Ranks)

    members = {}
    for name, config in dump.pg_config.items():
        try:
            ranks = decode(config.ranks) if isinstance(config.ranks, str) else config.ranks
        except msgspec.DecodeError as error:
            raise invalid_value(path, error, f"pg_config[{name!r}].ranks") from None
        if ranks:
            members[name] = ranks
    return members


def has_messages(entry: Entry) -> bool:
    """Whether sends or receives have been counted in the status of the entry's group."""
    if entry.p2p_seq_id > 0:
        return True
    return entry.backend == "gloo" and entry.op_id not in (None, entry.collective_seq_id)


def last_completed(dump: Dump) -> dict[str, int]:
    """Returns the number of each group's last completed collective, where the dump tells it."""
    with_messages = {
        display_name(*entry.process_group)
        for entry in dump.entries
        if entry.is_p2p or has_messages(entry)
    }
    completed = {}
    for pg_id, name in sorted(_names_by_id(dump).items()):
        status = dump.pg_status.get(pg_id)
        if status and status.last_completed_collective >= 0 and name not in with_messages:
            completed[name] = status.last_completed_collective
    return completed


def _names_by_id(dump: Dump) -> dict[int, str]:
    """Ties each `pg_id` to a group: by the entries, and for the rest by the order of creation."""
    groups = {entry.pg_id: entry.process_group for entry in dump.entries}
    by_order = _keys_by_order(dump)
    if all(by_order.get(pg_id) == name for pg_id, (name, _) in groups.items()):
        configured = {pg_id: (name, dump.pg_config[name].desc) for pg_id, name in by_order.items()}
        groups = configured | groups
    return {pg_id: display_name(*group) for pg_id, group in groups.items()}


def _keys_by_order(dump: Dump) -> dict[int, str]:
    """Pairs ids with the keys of `pg_config`. Both rise as groups are made, by different steps."""
    if len(dump.pg_config) != len(dump.pg_status):
        return {}
    if not all(_NUMBER.fullmatch(name) for name in dump.pg_config):
        return {}
    return dict(zip(sorted(dump.pg_status), sorted(dump.pg_config, key=int), strict=True))
