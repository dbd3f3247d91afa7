"""What each span means to diagnosis, whether ticktrace recorded it or a profiler."""

import re
from functools import lru_cache
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ticktrace_analysis.model.arrays import coded, mapped, numbers
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_schemas.rows import STEP_NS, Array, Flag

PHASES = ("data", "forward", "backward", "optimizer")


class Part:
    """Not an enum: NumPy widens a whole column to compare it with one."""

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
    COLLECTIVE: Final = 10
    MESSAGE: Final = 11  # between two ranks, or in no known group


class Trait:
    ON_DEVICE: Final = 1
    REDUCES: Final = 2
    SYNCHRONISES: Final = 4  # No member ends before every member has begun.
    RANGE: Final = 8
    INFERRED: Final = 16  # a step that no span marks; its last `update_ns` are the optimizer's


SPAN = np.dtype(
    [(name, "i8") for name in ("step", "start", "end", "tid", "seq", "bytes", "update_ns")]
    + [("rank", "i4"), ("group", "i4"), ("part", "u1"), ("traits", "u1")]
)
COLUMNS = ["rank", "tid", "category", "name", "start_ns", "duration_ns", "step", "args", "flags"]

_BY_NAME = {
    **dict(zip(PHASES, (Part.DATA, Part.FORWARD, Part.BACKWARD, Part.OPTIMIZER), strict=True)),
    **{"step": Part.STEP, "graph": Part.GRAPH, "gc": Part.GC},
    **{"other data": Part.PAUSE, "save capture": Part.PAUSE},
    **{"DistributedDataParallel.forward": Part.FORWARD},
}
_BY_PREFIX = {
    "ProfilerStep#": Part.STEP,
    "enumerate(DataLoader)": Part.DATA,
    "autograd::engine::evaluate_function": Part.BACKWARD,
    "Optimizer.": Part.OPTIMIZER,
    "gloo:": Part.COLLECTIVE,
}
# Ascend's profiler gives the device's spans no category, and its kernels any name. These two are
# from its overlap analysis, which draws when any kernel runs, and when any communication does.
_ASCEND_OVERLAP = {"Computing": Part.KERNEL, "Communication": Part.MESSAGE}
_HCCL = "hcom_"
_HCCL_GROUP = r"^hcom_[A-Za-z]+_+(\d+)_\d+_\d+$"  # as in hcom_allReduce__GROUP_INDEX_ITERATION
_PAUSE = re.compile(
    r"(sav(e|ing)|checkpoint(ing)?|ckpt|eval(uate|uation)?|validat(e|ion)|compil(e|ation))"
    r"([ _/-].*)?",
    re.IGNORECASE,
)
_MESSAGE = re.compile("send|recv|receive", re.IGNORECASE)
_SYNCHRONISES = re.compile("all.?(reduce|gather)|reduce.?scatter|barrier", re.IGNORECASE)
_STEP_LENGTH = rf'"{STEP_NS}":(?P<ns>\d{{1,18}})[,}}]'


@lru_cache(maxsize=16_384)
def classify(category: str, name: str) -> tuple[int, int]:
    """A part, and its traits."""
    traits = 0
    if category.lower() == "kernel":
        part = Part.COLLECTIVE if name.startswith(("nccl", "rccl")) else Part.KERNEL
        traits = Trait.ON_DEVICE
    elif not category and name.startswith(_HCCL):
        part = Part.COLLECTIVE
        traits = Trait.ON_DEVICE
    elif not category and name in _ASCEND_OVERLAP:
        part = _ASCEND_OVERLAP[name]
        traits = Trait.ON_DEVICE
    elif category == "device":
        part, traits = _BY_NAME.get(name.removeprefix("device "), Part.NONE), Trait.ON_DEVICE
    elif category in ("collective", "communication"):
        part = Part.COLLECTIVE if category == "collective" else Part.MESSAGE
    elif category.startswith("gpu_"):  # The profiler repeats the host's spans there.
        part = Part.NONE
    else:
        name = name.strip("# ") if name.startswith("## ") else name
        by_prefix = (part for prefix, part in _BY_PREFIX.items() if name.startswith(prefix))
        part = _BY_NAME.get(name) or next(by_prefix, Part.PAUSE * bool(_PAUSE.fullmatch(name)))
    if part == Part.COLLECTIVE:
        part = Part.MESSAGE if _MESSAGE.search(name) else part
        traits |= Trait.REDUCES * ("reduce" in name.lower())
        traits |= Trait.SYNCHRONISES * bool(_SYNCHRONISES.search(name))
    return part, traits


def read(rows: pa.Table, groups: CommunicationGroups) -> Array:
    """A SPAN for each of these rows, which are all spans."""
    (category, categories), (name, names) = coded(rows["category"]), coded(rows["name"])
    pairs, places = np.unique(category.astype(np.int64) * len(names) + name, return_inverse=True)
    texts = categories.take(pairs // max(len(names), 1)), names.take(pairs % max(len(names), 1))
    meanings = np.array([*map(classify, *(t.to_pylist() for t in texts))], np.uint8).reshape(-1, 2)
    spans = np.zeros(len(rows), SPAN)
    spans["part"], spans["traits"] = meanings[places].T
    spans["traits"][numbers(rows["flags"]) & Flag.RANGE > 0] |= Trait.RANGE
    for column in ("rank", "tid", "step"):
        spans[column] = numbers(rows[column])
    spans["start"] = numbers(rows["start_ns"])
    spans["end"] = spans["start"] + numbers(rows["duration_ns"])
    _widen_updates_to_steps(spans, rows["args"])
    spans["group"] = -1
    if len(at := np.flatnonzero(spans["part"] >= Part.COLLECTIVE)):
        spans["group"][at], spans["seq"][at], spans["bytes"][at] = groups.read(
            _with_hccl_groups(rows["name"].take(at), rows["args"].take(at))
        )
    return spans


def _with_hccl_groups(names: pa.ChunkedArray, args: pa.ChunkedArray) -> pa.ChunkedArray:
    """The arguments of collectives. Those of HCCL get the group that is a part of their name."""
    if not (is_hccl := mapped(names, lambda name: name.startswith(_HCCL))).any():
        return args
    named = pc.replace_substring_regex(names.cast(pa.string()), _HCCL_GROUP, r'{"group":"\1"}')
    return pc.if_else(is_hccl, named, args.cast(pa.string()))


def _widen_updates_to_steps(spans: Array, args: pa.ChunkedArray) -> None:
    """In a trace that marks no steps, the update that ends a step has its length as an argument."""
    at = np.flatnonzero(spans["part"] == Part.OPTIMIZER)
    if not len(at):
        return
    found = pc.extract_regex(args.take(at).cast(pa.string()), _STEP_LENGTH)
    step_ns = numbers(pc.struct_field(found, "ns").cast(pa.int64()))
    at = at[step_ns >= 0]
    spans["update_ns"][at] = spans["end"][at] - spans["start"][at]
    spans["start"][at] = spans["end"][at] - step_ns[step_ns >= 0]
    spans["part"][at] = Part.STEP
    spans["traits"][at] |= Trait.INFERRED


def matches(spans: Array) -> Array:
    """A number for each collective, which is the same on all its ranks.

    One without a sequence number is known by its place in its step.
    """
    order = np.lexsort((spans["start"], spans["group"], spans["step"], spans["rank"]))
    is_first = _changes(*(spans[column][order] for column in ("rank", "step", "group")))
    positions, place = np.arange(len(spans)), np.zeros(len(spans), np.int64)
    place[order] = positions - np.maximum.accumulate(positions * is_first)
    has_seq = spans["seq"] >= 0
    keys = np.where(has_seq, spans["seq"], place), np.where(has_seq, -2, spans["step"])
    order, found = np.lexsort((*keys, spans["group"])), np.zeros(len(spans), np.int64)
    found[order] = np.cumsum(_changes(*(key[order] for key in (*keys, spans["group"])))) - 1
    return found


def _changes(*columns: Array) -> Array:
    """Where a row differs from the one before it."""
    differs = np.ones(len(columns[0]), bool)
    differs[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return differs
