"""The loss, from the tensor that `backward` is given. Nothing waits for the device."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any

from ticktrace._shared import layout
from ticktrace._writer import backend, span
from ticktrace.integrations._hooks import Hook
from ticktrace.integrations._loop import loop
from ticktrace.integrations._torch import cuda

_counter = span("training loss", "loss")


def hook_loss(hook: Hook, torch: Any) -> None:
    """Record each backward pass's loss as a counter."""
    plain_type = torch.Tensor

    def record(loss: Any) -> None:
        if type(loss) is not plain_type:
            # A DTensor's own operators would be collectives, and other subclasses may have no data.
            loss = getattr(loss, "_local_tensor", None)
        if type(loss) is not plain_type or loss.numel() != 1:
            return
        if loss.is_cpu:
            _counter._instant(layout.COUNTER, 0, _read(loss))
        elif loss.is_cuda:
            _record_when_copied(loss)

    loop.record_loss = hook.guard(record)


def given_to_backward(tensors: Any = None, grad_tensors: Any = None, *args: Any, **_: Any) -> Any:
    """Return the loss among the arguments of `torch.autograd.backward`, or None.

    A tensor that comes with a gradient is none: it is the output of a pipeline's stage.
    """
    if isinstance(tensors, (list, tuple)):
        tensors = tensors[0] if len(tensors) == 1 else None
    if isinstance(grad_tensors, (list, tuple)) and grad_tensors:
        grad_tensors = grad_tensors[0]
    return tensors if grad_tensors is None else None


def _read(on_host: Any) -> Any:
    value = on_host.tolist()  # `item` goes through the dispatcher, which takes longer.
    while type(value) is list:
        (value,) = value
    return value.real


def _record_when_copied(loss: Any) -> None:
    timer = cuda.timer_for(loss.device)
    if timer:
        on_host = loss.detach().to("cpu", non_blocking=True)
        timer.when_passed(partial(_record_copy, on_host, timer.step, backend.now()))


def _record_copy(on_host: Any, step: int, tick: int) -> None:
    (bits,) = struct.unpack("=Q", struct.pack("=d", _read(on_host)))
    _counter._record(tick, bits, step, 0, layout.COUNTER)
