"""What is known of PyTorch's process groups: their members, their names, and this rank."""

from __future__ import annotations

import sys
import weakref
import zlib
from functools import partial
from typing import Any, NamedTuple

from ticktrace._shared import process_identity, selectors
from ticktrace._stream import init, process
from ticktrace._writer import backend
from ticktrace.integrations._groups import Group
from ticktrace.integrations._hooks import RAISED, AfterCall, Hook, undo_if_interrupted

_MAX_MEMBERS_CHARACTERS = 48


class KnownGroup(NamedTuple):
    """A process group as it is recorded."""

    group: Group
    rank: int  # this process's, among the members
    has_nccl: bool  # It may have another back end too, for tensors on the CPU.

    def allow_fast_path(self, key: object) -> None:
        """Let the writer record its collectives by itself, where a call has this id or name."""
        stream = None if self.has_nccl else process.current()
        offset = self.group.encoded.offset
        if stream and offset is not None:
            counter = self.group.counter(stream)
            backend.plain_groups[key] = (offset, counter, stream.open_collectives)


_c10d: Any = None  # `torch.distributed.distributed_c10d`
_known: dict[int, KnownGroup | None] = {}  # by the process group's id
_references: dict[int, object] = {}  # weak ones, which forget an id before it is used again
_mesh_dims: dict[str, str] = {}  # by the process group's name


def hook_destruction(hook: Hook, c10d: Any) -> None:
    """Note an exception that is on its way out. The launcher may cut the clean-up short."""

    def note_error(*args: Any, **kwargs: Any) -> None:
        error = sys.exc_info()[1]
        if error is not None and process.stream:
            process.stream.notes.note_error(error)

    hook.patch(c10d, "destroy_process_group", note_error)
    c10d.torch.distributed.destroy_process_group = c10d.destroy_process_group


def hook_creation(hook: Hook, c10d: Any) -> None:
    """Learn this process's rank, and record the making of each group, which waits for ranks."""
    global _c10d
    _c10d = c10d
    hook.patch(c10d, "_update_default_pg", _adopt_rank)
    hook.patch(c10d, "_new_group_with_tag", _begin_new_group)


def hook_meshes(hook: Hook, device_mesh: Any) -> None:
    """Learn what each device mesh calls its groups."""

    def begin(mesh: Any, /, *args: Any, **kwargs: Any) -> AfterCall:
        return partial(_note_dims, mesh)

    hook.patch(device_mesh.DeviceMesh, "__init__", begin)


def describe(process_group: Any) -> KnownGroup | None:
    """Describe a group, unless its members are unknown because `new_group` did not make it."""
    key = id(process_group)
    if key not in _known:
        tables: list[dict[Any, Any]] = [_known, backend.plain_groups, _references]
        _references[key] = [weakref.ref(process_group, partial(each.pop, key)) for each in tables]
        _known[key] = _read(process_group)
    return _known[key]


def describe_by_name(name_or_group: Any) -> KnownGroup | None:
    """Describe the group that a functional collective names."""
    if isinstance(name_or_group, str):
        return describe(_c10d._resolve_process_group(name_or_group))
    return describe(name_or_group)


def with_nccl() -> list[tuple[Any, str]]:
    """Return each NCCL group that has been used, with the name that it is recorded under."""
    groups = ((group, _known.get(id(group))) for group in list(_c10d._world.pg_group_ranks))
    return [(group, known.group.name) for group, known in groups if known and known.has_nccl]


def _read(process_group: Any) -> KnownGroup | None:
    if process_group not in _c10d._world.pg_group_ranks:
        return None
    own_name = str(getattr(process_group, "group_name", ""))
    name = "world" if process_group is _c10d._world.default_pg else own_name
    description = getattr(process_group, "group_desc", "")  # Older versions have none.
    if description not in ("undefined", "default_pg", ""):
        name = f"{description} {name}"
    members = _c10d.get_process_group_ranks(process_group)
    mesh_dim = _mesh_dims.get(own_name, "")
    group = Group(name, members, _c10d.get_world_size(), mesh_dim)
    # `get_backend` says "undefined" where `init_process_group` was given no back end.
    has_nccl = "nccl" in _c10d.get_backend_config(process_group)
    return KnownGroup(group, process_group.rank(), has_nccl)


def _note_dims(mesh: Any, result: object) -> None:
    if result is RAISED:
        return
    group_names = getattr(mesh, "_dim_group_names", ())  # A slice of a mesh has none yet.
    _mesh_dims.update(zip(group_names, mesh.mesh_dim_names or ()))
    # A mesh of one dimension takes the default group, which may be described already.
    _known.clear()
    backend.plain_groups.clear()


def _adopt_rank(world: Any) -> None:
    """Take the rank from the default group: `mp.spawn` gives it to nothing else."""
    _mesh_dims.clear()  # Groups' names begin again.
    backend.plain_groups.clear()
    if not isinstance(world, _c10d.ProcessGroup):
        return
    if process_identity.adopt_group_rank(world.rank(), world.size()):
        init()


def _begin_new_group(ranks: Any = None, *args: Any, **kwargs: Any) -> AfterCall | None:
    if not _c10d.is_initialized():
        return None
    world_size = _c10d.get_world_size()
    callers = list(range(world_size))
    if ranks is not None and kwargs.get("use_local_synchronization"):
        callers = list(ranks)
    if _c10d.get_rank() not in callers:
        return None
    group = Group("new_group", callers, world_size)
    seq = group.next_seq()
    if seq is None:
        return None
    making = group.numbered_span("new_group", seq, 0, False, _members_argument(ranks, world_size))
    undo_if_interrupted(making.__exit__)
    making.__enter__()
    return making.__exit__


def _members_argument(ranks: Any, world_size: int) -> bytes:
    """Return the new group's members as a JSON member that fits in an open span."""
    members = range(world_size) if ranks is None else ranks
    if not isinstance(members, (list, tuple, range)):  # To read an iterator would use it up.
        return b""
    text = selectors.format_ranges([(int(rank), int(rank)) for rank in members])
    if len(text) > _MAX_MEMBERS_CHARACTERS:
        text = f"{text[:_MAX_MEMBERS_CHARACTERS]}... #{zlib.crc32(text.encode()):08x}"
    return f',"members":"{text}"'.encode()
