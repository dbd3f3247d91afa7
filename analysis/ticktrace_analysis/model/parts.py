"""Which part of a step a span is, by its name, whether ticktrace recorded it or a profiler."""

import re
from functools import lru_cache
from typing import Final

PHASES = ("data", "forward", "backward", "optimizer")
HCCL_PREFIX = "hcom_"


class Part:
    """What a span is to diagnosis. Not an enum: NumPy widens a column to compare it with one."""

    NONE: Final = 0
    STEP: Final = 1
    PAUSE: Final = 2  # a checkpoint, an evaluation: no part of a step's time
    GC: Final = 3
    DATA: Final = 4
    FORWARD: Final = 5
    BACKWARD: Final = 6
    OPTIMIZER: Final = 7
    GRAPH: Final = 8
    KERNEL: Final = 9
    # From here on they are communication.
    COLLECTIVE: Final = 10
    MESSAGE: Final = 11  # between two ranks, or in no known group


class Trait:
    """Bits that say more of a span than its part does."""

    ON_DEVICE: Final = 1
    REDUCES: Final = 2
    SYNCHRONISES: Final = 4  # No member ends before every member has begun.
    RANGE: Final = 8  # It runs beside its thread.
    INFERRED: Final = 16  # a step that no span marks; its last `update_ns` are the optimizer's


_BY_NAME = {
    "step": Part.STEP,
    "data": Part.DATA,
    "forward": Part.FORWARD,
    "backward": Part.BACKWARD,
    "optimizer": Part.OPTIMIZER,
    "graph": Part.GRAPH,
    "gc": Part.GC,
    "other data": Part.PAUSE,
    "save capture": Part.PAUSE,
    "DistributedDataParallel.forward": Part.FORWARD,
}
_BY_PREFIX = {
    "ProfilerStep#": Part.STEP,
    "enumerate(DataLoader)": Part.DATA,
    "autograd::engine::evaluate_function": Part.BACKWARD,
    "Optimizer.": Part.OPTIMIZER,
    "gloo:": Part.COLLECTIVE,
}
_BY_CATEGORY = {"collective": Part.COLLECTIVE, "communication": Part.MESSAGE}
# Ascend's profiler gives the device's spans no category, and its kernels any name. These two are
# from its overlap analysis, which draws when any kernel runs, and when any communication does.
_ASCEND_OVERLAP = {"Computing": Part.KERNEL, "Communication": Part.MESSAGE}
_PAUSE = re.compile(
    r"(sav(e|ing)|checkpoint(ing)?|ckpt|eval(uate|uation)?|validat(e|ion)|compil(e|ation))"
    r"([ _/-].*)?",
    re.IGNORECASE,
)
_MESSAGE = re.compile("send|recv|receive", re.IGNORECASE)
_SYNCHRONISES = re.compile("all.?(reduce|gather)|reduce.?scatter|barrier", re.IGNORECASE)


@lru_cache(maxsize=16_384)
def classify(category: str, name: str) -> tuple[int, int]:
    """The `Part` of a span with this category and name, and its `Trait` bits."""
    part = _part_on_device(category, name)
    traits = Trait.ON_DEVICE
    if part is None:
        part = _part_on_host(category, name)
        traits = 0
    if part == Part.COLLECTIVE:
        if "reduce" in name.lower():
            traits |= Trait.REDUCES
        if _SYNCHRONISES.search(name):
            traits |= Trait.SYNCHRONISES
        if _MESSAGE.search(name):
            part = Part.MESSAGE
    return part, traits


def _part_on_device(category: str, name: str) -> int | None:
    """None for a span that is not a device's."""
    if category.lower() == "kernel":
        return Part.COLLECTIVE if name.startswith(("nccl", "rccl")) else Part.KERNEL
    if category == "device":
        return _BY_NAME.get(name.removeprefix("device "), Part.NONE)
    if category:
        return None
    return Part.COLLECTIVE if name.startswith(HCCL_PREFIX) else _ASCEND_OVERLAP.get(name)


def _part_on_host(category: str, name: str) -> int:
    if category in _BY_CATEGORY:
        return _BY_CATEGORY[category]
    if category.startswith("gpu_"):  # The profiler repeats the host's spans there.
        return Part.NONE
    if name.startswith("## "):  # as in "## forward ##"
        name = name.strip("# ")
    if name in _BY_NAME:
        return _BY_NAME[name]
    for prefix, part in _BY_PREFIX.items():
        if name.startswith(prefix):
            return part
    return Part.PAUSE if _PAUSE.fullmatch(name) else Part.NONE
