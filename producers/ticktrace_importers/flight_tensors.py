"""Describes the tensors of a Flight Recorder dump's operation: their bytes, type and sizes."""

import math
from typing import Any

from ticktrace_importers.flight_operations import Operation

_MAX_SHAPES = 16
_MAX_BYTES = 1 << 62
# By the name in a dump: the name in Python, and the bytes of one element.
_DTYPES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "UInt16": ("uint16", 2),
    "UInt32": ("uint32", 4),
    "UInt64": ("uint64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexHalf": ("complex32", 4),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "Float8_e4m3fn": ("float8_e4m3fn", 1),
    "Float8_e4m3fnuz": ("float8_e4m3fnuz", 1),
    "Float8_e5m2": ("float8_e5m2", 1),
    "Float8_e5m2fnuz": ("float8_e5m2fnuz", 1),
    "Float8_e8m0fnu": ("float8_e8m0fnu", 1),
    "Float4_e2m1fn_x2": ("float4_e2m1fn_x2", 1),
}


def describe(operation: Operation) -> dict[str, Any]:
    """Returns the arguments `bytes`, `dtype` and `sizes`, as far as they are known."""
    entries = operation.entries
    input_shapes = [shape for entry in entries for shape in entry.input_sizes]
    if operation.name == "scatter":  # Only its root has an input.
        shapes = [shape for entry in entries for shape in entry.output_sizes]
        dtypes = [dtype for entry in entries for dtype in entry.output_dtypes]
    else:
        shapes = input_shapes
        dtypes = [dtype for entry in entries for dtype in entry.input_dtypes]

    args: dict[str, Any] = {}
    size_bytes = _count_bytes(shapes, dtypes)
    if size_bytes is not None:
        args["bytes"] = size_bytes
    if dtypes:
        args["dtype"] = _DTYPES[dtypes[0]][0] if dtypes[0] in _DTYPES else dtypes[0].lower()
    args["sizes"] = input_shapes[:_MAX_SHAPES]
    return args


def _count_bytes(shapes: list[list[int]], dtypes: list[str]) -> int | None:
    if not dtypes or len(dtypes) != len(shapes) or not _DTYPES.keys() >= set(dtypes):
        return None
    tensors = zip(shapes, dtypes, strict=True)
    total = sum(math.prod(shape) * _DTYPES[dtype][1] for shape, dtype in tensors)
    return total if total <= _MAX_BYTES else None
