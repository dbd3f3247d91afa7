"""What a PyTorch rank does before its first step: it joins its peers, builds a model, loads it."""

from __future__ import annotations

import os
from typing import Any, Callable

from ticktrace._collectives import encode_ranks
from ticktrace._shared import process_identity
from ticktrace._stream import init, process
from ticktrace._text import Encoded
from ticktrace.integrations import _start_up
from ticktrace.integrations._hooks import AfterCall, Hook, undo_if_interrupted
from ticktrace.integrations._torch import phases, process_groups

_meetings: dict[str, int] = {}  # by group: how many this process has come to


def hook_joining(hook: Hook, c10d: Any) -> None:
    """Time `init_process_group`, from which on the process is a trainer."""

    def begin(
        backend: object = None,
        init_method: object = None,
        timeout: object = None,
        world_size: int = -1,
        rank: int = -1,
        *args: Any,
        **kwargs: Any,
    ) -> AfterCall | None:
        if c10d.is_initialized():  # The call fails.
            return None
        # `mp.spawn` gives the rank to nothing else, and the call may never return.
        is_given = type(rank) is int and type(world_size) is int and 0 <= rank < world_size
        if is_given and process_identity.adopt_group_rank(rank, world_size):
            init()
        if process_identity.identity()["world_size"] in (0, 1) or world_size == 1:
            return None
        stream = _start_up.start_stream()
        if not (stream and stream.is_starting):
            return None
        stream.become_trainer()
        return _begin_meeting("init_process_group", "init_process_group", None)

    hook.patch(c10d, "init_process_group", begin)
    c10d.torch.distributed.init_process_group = c10d.init_process_group


def hook_wrapping(hook: Hook, ddp: Any) -> None:
    """Time DDP's comparison of the ranks' models, in which they wait for each other."""

    def begin(process_group: Any, *args: Any, **kwargs: Any) -> AfterCall | None:
        known = process_groups.describe(process_group) if _start_up.is_traced() else None
        if known is None:
            return None
        _end_building()
        group = known.group
        ranks = None if group.name == "world" else encode_ranks(group.members)
        return _begin_meeting("DistributedDataParallel", f"DDP in {group.name}", ranks)

    hook.patch(ddp, "_verify_param_shape_across_processes", begin)


def hook_building(hook: Hook, torch: Any) -> None:
    """Time the building of a model, from its first weight until it is given to an optimizer."""
    has_begun = False

    def note_weight(*args: object) -> None:
        nonlocal has_begun
        stream = process.stream
        if stream and not has_begun and _start_up.is_traced():
            has_begun = True
            stage = process.make_span("build model", _start_up.CATEGORY, {})
            stream.end_start_up = _start_up.begin(stage, is_range=True)

    def begin_optimizer(*args: Any, **kwargs: Any) -> None:
        _end_building()
        registration.remove()

    register = torch.nn.modules.module.register_module_parameter_registration_hook
    registration = register(hook.guard(note_weight))
    hook.patch(torch.optim.Optimizer, "_patch_step_function", begin_optimizer)


def hook_load(hook: Hook, torch: Any) -> None:
    """Time `torch.load`."""
    hook.patch(torch.serialization, "load", _begin_load)
    torch.load = torch.serialization.load
    phases.keep_scriptable(torch, torch.load)


def hook_sharded_load(hook: Hook, checkpoint: Any) -> None:
    """Time `torch.distributed.checkpoint.load`."""
    hook.patch(checkpoint.state_dict_loader, "load", _begin_load)
    checkpoint.load = checkpoint.state_dict_loader.load


def hook_safetensors_load(hook: Hook, module: Any) -> None:
    """Time `safetensors.torch.load_file`."""
    hook.patch(module, "load_file", _begin_load)


def _begin_load(*args: Any, **kwargs: Any) -> AfterCall | None:
    if not _start_up.is_traced():
        return None
    sources = (*args[:1], *map(kwargs.get, ("f", "filename", "checkpoint_id")))
    paths = [os.fspath(value) for value in sources if isinstance(value, (str, os.PathLike))]
    if args and hasattr(args[0], "getbuffer"):  # PyTorch also unpickles a tensor with `load`.
        return None
    return _begin_stage("load checkpoint", {"path": paths[0] if paths else None})


def _begin_meeting(name: str, group: str, ranks: Encoded | None) -> AfterCall:
    """Begin a stage that needs every one of these ranks. It has a collective's arguments."""
    seq = _meetings.get(group, 0)
    _meetings[group] = seq + 1
    return _begin_stage(name, {"group": group, "seq": seq, "ranks": ranks})


def _begin_stage(name: str, args: dict[str, object]) -> Callable[..., None]:
    stage = process.make_span(name, _start_up.CATEGORY, args)
    undo_if_interrupted(stage.__exit__)
    return _start_up.begin(stage)


def _end_building() -> None:
    if process.stream:
        process.stream.end_start_up()
