"""Builds dumps of PyTorch's Flight Recorder, as pickles and as JSON.

dump = Dump(world_size=4)
pair = dump.group("35", "TENSOR", ranks=[0, 1])
dump.add("all_reduce")
dump.add("_all_gather_base", pair, completed=False, frames=[("forward", "model.py", 7)])
dump.save(folder / "trace_0")
"""

import json
import pickle
from dataclasses import dataclass

START_NS = 1_760_000_000 * 10**9


@dataclass
class Group:
    pg_id: int
    name: str
    desc: str
    ranks: list[int]
    seq: int = 0
    p2p_seq: int = 0
    op_id: int = 0
    last_enqueued: int = -1
    last_completed: int = -1


class Dump:
    """One rank's dump. Entries are 1 ms apart, and each group numbers its own from 1."""

    def __init__(self, world_size=2, backend="nccl", version="2.10"):
        self.backend = backend
        self.version = version
        self.entries = []
        self.groups = []
        self.world = self.group("0", "default_pg", range(world_size))

    def group(self, name, desc="undefined", ranks=()):
        """Adds a group of which this rank is a member."""
        group = Group(len(self.groups), name, desc, list(ranks))
        self.groups.append(group)
        return group

    def skip(self, count, group=None):
        """Completes collectives that leave no entry, as if the ring had lost them."""
        group = group or self.world
        group.seq += count
        group.op_id += count
        group.last_enqueued = group.last_completed = group.seq

    def add(
        self,
        name,
        group=None,
        *,
        completed=True,
        sizes=((4,),),
        dtype="Float",
        frames=(),
        same_batch=False,
        **fields,
    ):
        """Adds an entry such as "all_reduce" or "send 0->1", and returns it.

        With `same_batch` it has the numbers of the entry before. `fields` replace the entry's own.
        """
        group = group or self.world
        is_p2p = fields.get("is_p2p", name.startswith(("send", "recv")))
        group.op_id += 1
        if is_p2p and self.backend == "gloo":  # It counts messages, but records none.
            return None
        if is_p2p and not same_batch:
            group.p2p_seq += 1
        elif not same_batch:
            group.seq += 1
        if self.backend == "gloo":
            group.last_enqueued = group.op_id
        else:
            group.last_enqueued = group.p2p_seq if is_p2p else group.seq
        if completed:
            group.last_completed = group.last_enqueued
        entry = {
            "frames": [{"name": n, "filename": file, "line": line} for n, file, line in frames],
            "record_id": len(self.entries),
            "pg_id": group.pg_id,
            "process_group": (group.name, group.desc),
            "collective_seq_id": group.seq,
            "p2p_seq_id": group.p2p_seq,
            "op_id": group.op_id,
            "profiling_name": f"{self.backend}:{name}",
            "time_created_ns": START_NS + len(self.entries) * 10**6,
            "input_sizes": [list(shape) for shape in sizes],
            "input_dtypes": [dtype] * len(sizes),
            "output_sizes": [list(shape) for shape in sizes],
            "output_dtypes": [dtype] * len(sizes),
            "state": "completed" if completed and self.backend != "gloo" else "scheduled",
            "retired": completed,
            "timeout_ms": 600_000,
            "is_p2p": is_p2p,
        } | fields
        self.entries.append(entry)
        return entry

    def content(self):
        """What the pickle holds."""
        config = {
            group.name: {"name": group.name, "desc": group.desc, "ranks": str(group.ranks)}
            for group in self.groups
        }
        if self.backend == "gloo":  # Each new group replaces the one nameless item.
            ranks = self.world.ranks if len(self.groups) == 1 else []
            config = {"": {"name": "", "desc": "", "ranks": str(ranks)}}
        status = {
            str(group.pg_id): {
                "last_enqueued_collective": group.last_enqueued,
                "last_started_collective": -1,
                "last_completed_collective": group.last_completed,
            }
            for group in self.groups
        }
        return {
            "version": self.version,
            "pg_config": config,
            "pg_status": status,
            "entries": self.entries,
        }

    def pickle(self):
        return pickle.dumps(self.content(), protocol=2)

    def json(self):
        content = self.content()
        for status in content["pg_status"].values():
            status.update({key: str(number) for key, number in status.items()})
        entries = content.pop("entries")
        if entries:
            content["entries"] = [
                {key: value for key, value in entry.items() if key != "frames"} for entry in entries
            ]
        return json.dumps(content, sort_keys=True).encode()

    def save(self, path):
        """Writes JSON if the name ends in .json, and otherwise a pickle."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.json() if path.suffix == ".json" else self.pickle())
        return path
