"""Statistics of a number, or of a NumPy, PyTorch or MindSpore tensor, as msprobe defines them."""

from __future__ import annotations

import math
import struct
import sys
import zlib
from typing import Any

from ticktrace._compiler import skip_loaded_code

# Statistics need a wider copy of the values. It is made of a chunk, never of a whole tensor.
_CHUNK_ELEMENTS = 1 << 22

_ChunkStatistics = tuple[float, float, float, float]  # max, min, sum and norm
_Scan = tuple[list[_ChunkStatistics], int, int]  # with the count of elements, and the checksum


def describe(value: Any, checksum: bool) -> dict[str, object]:
    """Return the max, min, mean, norm, shape and dtype of a value, and on request its crc32.

    The checksum is CRC-32 of the bytes in row-major order, with bfloat16 widened to float32.
    """
    if hasattr(value, "shape"):
        shape = [int(length) for length in value.shape]
        dtype = str(value.dtype).removeprefix("torch.")
        torch = sys.modules.get("torch")
        scan = _scan_torch if torch and isinstance(value, torch.Tensor) else _scan_array
        chunks, size, crc = scan(value, checksum)
    else:
        shape = []
        dtype = type(value).__name__
        chunks, size, crc = _scan_number(float(value))
    if not chunks:
        chunks = [(0.0, 0.0, 0.0, 0.0)]
    maxima, minima, sums, norms = zip(*chunks)
    has_nan = any(map(math.isnan, maxima))
    description: dict[str, object] = {
        "max": math.nan if has_nan else max(maxima),
        "min": math.nan if has_nan else min(minima),
        "mean": sum(sums) / max(size, 1),
        "norm": math.nan if has_nan else math.hypot(*norms),
        "shape": shape,
        "dtype": dtype,
    }
    if checksum:
        description["crc32"] = f"{crc:08x}"
    return description


def _scan_number(number: float) -> _Scan:
    return [(number, number, number, abs(number))], 1, zlib.crc32(struct.pack("<d", number))


def _scan_torch(tensor: Any, checksum: bool) -> _Scan:
    torch = sys.modules["torch"]
    chunks = []
    crc = 0
    with torch.no_grad():
        tensor = tensor.detach()
        # A sharded tensor gives this rank's part: its own operators would be collectives.
        if hasattr(tensor, "to_local"):
            tensor = tensor.to_local()
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        if not tensor.numel():
            return [], 0, crc
        wide_dtype = torch.float64 if tensor.device.type in ("cpu", "cuda") else torch.float32
        for chunk in tensor.reshape(-1).split(_CHUNK_ELEMENTS):
            if checksum:
                exact = chunk.float() if chunk.dtype == torch.bfloat16 else chunk
                on_host = torch.empty(exact.shape, dtype=exact.dtype).copy_(exact)
                crc = zlib.crc32(on_host.view(torch.uint8).numpy(), crc)
            if chunk.is_complex():
                chunk = chunk.abs()
            chunk = chunk.to(wide_dtype)
            chunks.append(torch.stack([chunk.max(), chunk.min(), chunk.sum(), chunk.norm()]))
        return torch.stack(chunks).tolist(), tensor.numel(), crc


def _scan_array(value: Any, checksum: bool) -> _Scan:
    """Scan a MindSpore tensor, or anything that NumPy takes for an array."""
    numpy = sys.modules["numpy"]
    if hasattr(value, "asnumpy"):
        if str(value.dtype) == "BFloat16":
            value = value.float()
        value = value.asnumpy()
    array = numpy.asarray(value)
    if array.dtype.name == "bfloat16":
        array = array.astype("float32")
    if array.dtype.kind not in "biufc":
        raise TypeError(f"its dtype is {array.dtype}, expected numbers")
    flat = array.ravel() if array.flags.c_contiguous else array.flat  # Neither makes a copy.
    chunks = []
    crc = 0
    with numpy.errstate(all="ignore"):
        for start in range(0, array.size, _CHUNK_ELEMENTS):
            chunk = flat[start : start + _CHUNK_ELEMENTS]
            if checksum:
                crc = zlib.crc32(chunk.view("u1"), crc)
            if chunk.dtype.kind == "c":
                chunk = abs(chunk)
            chunk = chunk.astype("float64")
            norm = numpy.sqrt(numpy.square(chunk).sum())
            chunks.append((float(chunk.max()), float(chunk.min()), float(chunk.sum()), float(norm)))
    return chunks, array.size, crc


skip_loaded_code()
