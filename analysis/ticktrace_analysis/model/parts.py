"""Which part of a step a span is, by its name, whether ticktrace recorded it or a profiler."""

import re
from functools import lru_cache
from typing import Any, Final

PHASES = ("data", "forward", "backward", "optimizer")
HCCL_PREFIX = "hcom_"
WAIT_PREFIX = "wait "  # before the name of the collective that is waited for
START_UP = "start-up"  # the category of the spans before a first step
JOINING = "init_process_group"  # the stage of start-up in which all ranks meet


class Part:
    """What a span is to diagnosis. Not an enum: NumPy widens a column to compare it with one."""

    NONE: Final = 0
    STEP: Final = 1
    # These four are pauses.
    CHECKPOINT: Final = 2
    EVALUATION: Final = 3
    COMPILE: Final = 4
    CAPTURE: Final = 5  # The trainer waits while ticktrace saves a capture.
    GC: Final = 6
    DATA: Final = 7
    ROLLOUT: Final = 8
    # These four compute.
    FORWARD: Final = 9
    BACKWARD: Final = 10
    OPTIMIZER: Final = 11
    GRAPH: Final = 12
    KERNEL: Final = 13
    TASK: Final = 14  # one unit of work of a process that does not train
    WORKER_WAIT: Final = 15  # The trainer waits for such a process.
    # From here on they are communication.
    COLLECTIVE: Final = 16
    MESSAGE: Final = 17  # between two ranks, or in no known group


class Trait:
    """Bits that say more of a span than its part does."""

    ON_DEVICE: Final = 1 << 0
    RANGE: Final = 1 << 1  # It need not nest with the other spans of its thread.
    INFERRED: Final = 1 << 2  # a step that no span marks; its last `update_ns` are the optimizer's
    FILLER: Final = 1 << 3  # It stands for the time between the recorded spans of its part.
    # Of communication.
    REDUCES: Final = 1 << 4
    SYNCHRONISES: Final = 1 << 5  # No member ends before every member has begun.
    ALL_TO_ALL: Final = 1 << 6
    SENDS: Final = 1 << 7
    RECEIVES: Final = 1 << 8
    ASYNC: Final = 1 << 9  # It runs beside the job's work, and only its waits block.
    WAIT: Final = 1 << 10  # The job is blocked on the asynchronous one of the same group and seq.
    IN_FORWARD: Final = 1 << 11
    MESSAGE: Final = 1 << 12  # It is a `Part.MESSAGE`.
    SCATTERS: Final = 1 << 13  # Each member gets only a part of the reduction.
    BEFORE_BACKWARD: Final = 1 << 14  # A backward pass of its step begins after it has begun.


def is_pause(part: Any) -> Any:
    """Whether training pauses for a span of this `Part`. It takes one, or an array of them."""
    return (part >= Part.CHECKPOINT) & (part <= Part.CAPTURE)


_TIMED_ON_DEVICE = {
    "data": Part.DATA,
    "forward": Part.FORWARD,
    "backward": Part.BACKWARD,
    "optimizer": Part.OPTIMIZER,
    "graph": Part.GRAPH,
}
_BY_NAME = _TIMED_ON_DEVICE | {
    "step": Part.STEP,
    "rollout": Part.ROLLOUT,
    "gc": Part.GC,
    "other data": Part.EVALUATION,
    "start capture": Part.CAPTURE,
    "save capture": Part.CAPTURE,
    "DistributedDataParallel.forward": Part.FORWARD,
}
_BY_PREFIX = {
    "ProfilerStep#": Part.STEP,
    "enumerate(DataLoader)": Part.DATA,
    "autograd::engine::evaluate_function": Part.BACKWARD,
    "Optimizer.": Part.OPTIMIZER,
    "gloo:": Part.COLLECTIVE,
}
_BY_CATEGORY = {
    "collective": Part.COLLECTIVE,
    "communication": Part.MESSAGE,
    "checkpoint": Part.CHECKPOINT,
    "compile": Part.COMPILE,
}
_BY_CATEGORY_AND_NAME = {
    ("role", "task"): Part.TASK,
    ("wait", "wait for worker"): Part.WORKER_WAIT,
}
# Ascend's profiler gives the device's spans no category, and its kernels any name. These two are
# from its overlap analysis, which draws when any kernel runs, and when any communication does.
_ASCEND_OVERLAP = {"Computing": Part.KERNEL, "Communication": Part.MESSAGE}

# Whole names, in lower case and with spaces between their words. A number may follow.
_CHECKPOINT = "(checkpoint|ckpt)"
_PAUSE_NAMES = {
    Part.CHECKPOINT: rf"sav(e|ing)( (model|state|weights|pretrained|(model )?{_CHECKPOINT}))?"
    rf"|checkpointing|{_CHECKPOINT}( (save|saving|write|model))?",
    Part.EVALUATION: r"(eval|evaluate|evaluation|validate|validation)( (loop|model|run|step))?",
    Part.COMPILE: r"(compile|compilation)( (model|graph))?",
}
_NUMBER = r"( (epoch|step|iter|iteration))?( \d+)?"
_WORD = re.compile(r"[^\W\d_]+|\d+")

_COLLECTIVE_TRAITS = {
    Trait.REDUCES: "reduce",
    Trait.SYNCHRONISES: "all.?(reduce|gather)|reduce.?scatter|barrier",
    Trait.ALL_TO_ALL: "all.?to.?all",
    Trait.SCATTERS: "reduce.?scatter",
}
_MESSAGE_TRAITS = {Trait.SENDS: "send", Trait.RECEIVES: "recv|receive"}


@lru_cache(maxsize=16_384)
def classify(category: str, name: str) -> tuple[int, int]:
    """The `Part` of a span with this category and name, and its `Trait` bits."""
    part = _part_on_device(category, name)
    traits = Trait.ON_DEVICE
    if part is None:
        part = _part_on_host(category, name)
        traits = 0
    if part < Part.COLLECTIVE:
        return part, traits
    if category == "wait":
        traits |= Trait.WAIT
    directions = _traits_in(name, _MESSAGE_TRAITS)
    if directions or part == Part.MESSAGE:
        return Part.MESSAGE, traits | directions | Trait.MESSAGE
    return part, traits | _traits_in(name, _COLLECTIVE_TRAITS)


def _traits_in(name: str, patterns: dict[int, str]) -> int:
    return sum(trait for trait, pattern in patterns.items() if re.search(pattern, name.lower()))


def _part_on_device(category: str, name: str) -> int | None:
    """None for a span that is not a device's."""
    if category.lower() == "kernel":
        return Part.COLLECTIVE if name.startswith(("nccl", "rccl")) else Part.KERNEL
    if category == "device":
        return _TIMED_ON_DEVICE.get(name.removeprefix("device "), Part.NONE)
    if category:
        return None
    return Part.COLLECTIVE if name.startswith(HCCL_PREFIX) else _ASCEND_OVERLAP.get(name)


def _part_on_host(category: str, name: str) -> int:
    if category in _BY_CATEGORY:
        return _BY_CATEGORY[category]
    if (category, name) in _BY_CATEGORY_AND_NAME:
        return _BY_CATEGORY_AND_NAME[category, name]
    if category == "wait" and name.startswith(WAIT_PREFIX):
        return Part.COLLECTIVE
    if category.startswith("gpu_"):  # The profiler repeats the host's spans there.
        return Part.NONE
    if name.startswith("## "):  # as in "## forward ##"
        name = name.strip("# ")
    if name in _BY_NAME:
        return _BY_NAME[name]
    for prefix, part in _BY_PREFIX.items():
        if name.startswith(prefix):
            return part
    return _pause_named(name)


def _pause_named(name: str) -> int:
    words = " ".join(_WORD.findall(name.lower()))
    for part, pattern in _PAUSE_NAMES.items():
        if re.fullmatch(f"({pattern}){_NUMBER}", words):
            return part
    return Part.NONE
