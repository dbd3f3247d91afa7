"""Statistics of a number, or of a NumPy, PyTorch or MindSpore tensor, as msprobe defines them."""

from __future__ import annotations

import math
import struct
import sys
import zlib
from typing import Any

from ticktrace._compiler import skip_loaded_code

_AT_ONCE = 1 << 22  # elements: wider copies are made of this many, never of a whole tensor

_Part = tuple[float, float, float, float]  # max, min, sum and norm


def describe(value: Any, checksum: bool) -> dict[str, object]:
    """The checksum is CRC-32 of the bytes in row-major order, with bfloat16 widened to float32."""
    torch, crc = sys.modules.get("torch"), 0
    if not hasattr(value, "shape"):
        number = float(value)
        about: dict[str, object] = {"shape": [], "dtype": type(value).__name__}
        parts, size = [(number, number, number, abs(number))], 1
        crc = zlib.crc32(struct.pack("<d", number))
    else:
        about = {
            "shape": [*map(int, value.shape)],
            "dtype": str(value.dtype).removeprefix("torch."),
        }
        of_kind = _of_torch if torch and isinstance(value, torch.Tensor) else _of_array
        parts, size, crc = of_kind(value, checksum)
    highs, lows, sums, norms = zip(*parts or [(0.0, 0.0, 0.0, 0.0)])
    has_nan = any(map(math.isnan, highs))
    statistics = {
        "max": math.nan if has_nan else max(highs),
        "min": math.nan if has_nan else min(lows),
        "mean": sum(sums) / max(size, 1),
        "norm": math.nan if has_nan else math.hypot(*norms),
    }
    return statistics | about | ({"crc32": f"{crc:08x}"} if checksum else {})


def _of_torch(tensor: Any, checksum: bool) -> tuple[list[_Part], int, int]:
    torch, parts, crc = sys.modules["torch"], [], 0
    with torch.no_grad():
        tensor = tensor.detach()
        # A sharded tensor gives this rank's part: its own operators would be collectives.
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
        wide = torch.float64 if tensor.device.type in ("cpu", "cuda") else torch.float32
        for piece in tensor.reshape(-1).split(_AT_ONCE) if tensor.numel() else ():
            if checksum:
                exact = piece.float() if piece.dtype == torch.bfloat16 else piece
                exact = torch.empty(exact.shape, dtype=exact.dtype).copy_(exact)
                crc = zlib.crc32(exact.view(torch.uint8).numpy(), crc)
            piece = (piece.abs() if piece.is_complex() else piece).to(wide)
            parts.append(torch.stack([piece.max(), piece.min(), piece.sum(), piece.norm()]))
        return torch.stack(parts).tolist() if parts else [], tensor.numel(), crc


def _of_array(value: Any, checksum: bool) -> tuple[list[_Part], int, int]:
    numpy, parts, crc = sys.modules["numpy"], [], 0
    if hasattr(value, "asnumpy"):
        value = (value.float() if str(value.dtype) == "BFloat16" else value).asnumpy()
    array = numpy.asarray(value)
    array = array.astype("float32") if array.dtype.name == "bfloat16" else array
    if array.dtype.kind not in "biufc":
        raise TypeError(f"its dtype is {array.dtype}, expected numbers")
    flat = array.ravel() if array.flags.c_contiguous else array.flat
    with numpy.errstate(all="ignore"):
        for at in range(0, array.size, _AT_ONCE):
            piece = flat[at : at + _AT_ONCE]
            crc = zlib.crc32(piece.view("u1"), crc) if checksum else 0
            piece = (abs(piece) if piece.dtype.kind == "c" else piece).astype("float64")
            found = piece.max(), piece.min(), piece.sum(), numpy.sqrt(numpy.square(piece).sum())
            parts.append((float(found[0]), float(found[1]), float(found[2]), float(found[3])))
    return parts, array.size, crc


skip_loaded_code()
