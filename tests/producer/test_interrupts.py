"""A signal handler's exception may come anywhere in the library."""

import json

import pytest

# Python runs a handler as a function is entered and after a call. This runs `step` with an alarm at
# each such place in turn. Then come two steps in peace, of which the second is between marks.
EVERYWHERE = """
    import json, signal, sys
    from ticktrace.integrations import _checkpoints
    from ticktrace.integrations._hooks import Hook
    from ticktrace.integrations._loop import loop

    def ring(number, frame):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        raise {exception}

    def hooked(name, begin):
        return Hook("PyTorch", name).wrap(lambda *args: None, begin)

    def count_down(frame, event, argument):
        global places_left
        if event != "c_call" and frame.f_globals["__name__"].startswith("ticktrace"):
            places_left -= 1
            if places_left == 0:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGALRM)

    class Optimizer: pass
    optimizer = Optimizer()
    phases = [
        hooked("data", lambda: loop.data(1)),
        hooked("forward", lambda: loop.forward("Model", True, True)),
        hooked("backward", loop.backward),
        hooked("optimizer", lambda: loop.optimizer(optimizer)),
        hooked("checkpoint", _checkpoints.begin_save),
    ]
    def by_hooks():
        for phase in phases: phase()
        with ticktrace.collective("all_reduce", shapes={{"a": [1]}}): pass
    def by_hand():
        with ticktrace.step(): by_hooks()
    def by_kept_blocks(step=ticktrace.step(), all_reduce=ticktrace.collective("all_reduce")):
        with step:
            for phase in phases: phase()
            with all_reduce: pass

    step, swallowed = {step}, []
    step()
    for place in range(1, 100_000):
        signal.signal(signal.SIGALRM, ring)
        places_left = place
        try:
            sys.setprofile(count_down)
            step()
            sys.setprofile(None)
        except {exception}:
            pass
        else:
            if places_left > 0: break
            swallowed.append(place)
        step()
        ticktrace.mark("calm"); step(); ticktrace.mark("end")
    print(json.dumps([place - 1, swallowed]))
    """
WHOLE_STEP = ["all_reduce", "backward", "checkpoint", "data", "forward", "optimizer", "step"]


@pytest.mark.parametrize("exception", ["TimeoutError", "KeyboardInterrupt"])
@pytest.mark.parametrize("step", ["by_hooks", "by_hand", "by_kept_blocks"])
def test_the_exception_reaches_the_script_and_tracing_is_whole_again_by_the_next_step(
    trainer, step, exception
):
    done = trainer.run(trainer.script(EVERYWHERE.format(step=step, exception=exception)))
    alarms, swallowed = json.loads(done.stdout)
    assert (alarms > 150, swallowed, "hook" in done.stderr) == (True, [], False), done.stderr
    trainer.command("serve", "--drain", "--files=none")
    calm_steps = trainer.query("""
        WITH marked AS (
            SELECT *, sum((name IN ('calm', 'end'))::INT) OVER (ORDER BY index) AS marks FROM events
        )
        SELECT list(name ORDER BY name) AS names FROM marked
        WHERE kind = 'span' AND marks % 2 = 1 GROUP BY marks ORDER BY marks""")
    assert [row["names"] for row in calm_steps] == [WHOLE_STEP] * alarms
    assert trainer.count("unfinished") == 0


def test_a_collective_is_kept_though_a_handler_raises_just_as_it_returns(trainer):
    source = """
        import ctypes, signal, sys
        from ticktrace.integrations._groups import Group
        from ticktrace.integrations._hooks import Hook
        from ticktrace.integrations._torch import operations

        def begin(number):
            operation = operations.launch("barrier", Group("world", [0, 1], 2), False, [], False)
            return lambda result: operation.end()

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        blocks_until_signalled = getattr(ctypes.CDLL(None), "raise")
        Hook("PyTorch", "collectives").wrap(blocks_until_signalled, begin)(signal.SIGTERM)
        sys.exit(1)
        """
    trainer.run(trainer.script(source))
    trainer.command("serve", "--drain", "--files=none")
    assert trainer.count("name = 'barrier'") == 1
