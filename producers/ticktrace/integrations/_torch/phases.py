"""Forward, backward and optimizer. Nothing is put on a model, so it pickles and copies as ever."""

from __future__ import annotations

import functools
from typing import Any

from ticktrace._compiler import compiling
from ticktrace.integrations._hooks import End, Hook, if_cut_short
from ticktrace.integrations._loop import loop
from ticktrace.integrations._torch import cuda

_STOCK_CALL = ("_compiled_call_impl", "_call_impl")


def hook_forward(hook: Hook, torch: Any) -> None:
    """PyTorch's own global hooks slow every module down, and break `torch.compile`."""
    original, has_gradients = torch.nn.Module.__call__, torch.is_grad_enabled
    tracing_context = torch._guards.TracingContext.try_get

    def begin(module: Any, /, *args: Any, **kwargs: Any) -> End | None:
        if tracing_context():  # The compiler is trying the module on tensors that are not real.
            return None
        name, weight = type(module).__name__, _first_weight(module)
        if weight is None:
            return loop.loss(name)
        if weight.is_cuda:
            cuda.use(weight.device)
        return loop.forward(name, has_gradients(), module.training)

    outermost = hook.wrap(original, begin)
    # A model makes thousands of inner calls, so those skip a frame where that changes nothing.
    is_stock = original.__code__.co_names == _STOCK_CALL

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not compiling() and not loop.inside:
            return outermost(self, *args, **kwargs)
        if is_stock and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return original(self, *args, **kwargs)

    torch.nn.Module.__call__ = call


def _first_weight(module: Any) -> Any:
    """`parameters()` takes ten times as long."""
    modules, seen = [module], set()
    while modules:
        module = modules.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            for weight in module._parameters.values() if hasattr(module, "_parameters") else ():
                if weight is not None:
                    return weight
            modules += module._modules.values() if hasattr(module, "_modules") else ()
    return None


def hook_backward(hook: Hook, torch: Any) -> None:
    tracing_context = torch._guards.TracingContext.try_get
    hook.patch(
        torch.autograd, "backward", lambda *a, **k: None if tracing_context() else loop.backward()
    )
    keep_scriptable(torch, torch.autograd.backward)


def keep_scriptable(torch: Any, wrapper: Any) -> None:
    """TorchScript knows its built-in functions by identity."""
    if operator := torch.jit._builtins._find_builtin(wrapper.__wrapped__):
        torch.jit._builtins._register_builtin(wrapper, operator)


def hook_optimizers(hook: Hook, torch: Any) -> None:
    """Not the global step hooks: they miss an exception, and are compiled with the step."""
    base, in_closure = torch.optim.Optimizer, set[int]()
    add_own_hooks = base.profile_hook_step

    def begin(optimizer: Any, /, *args: Any, **kwargs: Any) -> End | None:
        if in_closure:
            return lambda result: loop.note_update(optimizer)
        if not callable(args[0] if args else kwargs.get("closure")):
            return loop.optimizer(optimizer)

        def after_closure(result: object) -> None:
            """The closure has run forward and backward, and the update is what came after."""
            in_closure.clear()
            if end := loop.optimizer(optimizer, since_last_phase=True):
                end(result)

        if_cut_short(in_closure.clear)
        in_closure.add(id(optimizer))
        return after_closure

    def begin_scaled(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> End | None:
        """An update that the scaler skips still ends a step."""
        # Libraries wrap the optimizer, and it is the inner one that they step without a scaler.
        return begin(getattr(optimizer, "optimizer", optimizer), *args, **kwargs)

    hook.patch(base, "_patch_step_function", loop.add_optimizer)
    hook.patch(torch.amp.GradScaler, "step", begin_scaled)
    base.profile_hook_step = staticmethod(lambda step: hook.wrap(add_own_hooks(step), begin))
