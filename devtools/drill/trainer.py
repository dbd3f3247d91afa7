"""One rank of the drill's job. It steps until its input closes, then prints how many steps it made.

What it records follows from its rank and the step alone, so the oracle can recompute all of it.
"""

import select
import sys
import time

import ticktrace

RANKS = 4
SPANS = 96  # in each step
EVENTS_PER_STEP = SPANS + 5  # with the step, a mark, a counter and two halves


def main(job: str, rank: int, steps_per_second: float) -> None:
    """Records steps at this rate, until standard input closes."""
    ticktrace.init(job=job, rank=rank, world_size=RANKS, attempt="1")
    step = 0
    began_at = time.monotonic()
    names = [f"op{n}" for n in range(SPANS)]
    while True:
        with ticktrace.step():
            ticktrace.flow_start(f"{rank}/{step}")
            for name in names:
                with ticktrace.span(name):
                    pass
            ticktrace.mark("mark", at=step)
            ticktrace.counter("counter", rank + step / 2)
            ticktrace.flow_end(f"{(rank - 1) % RANKS}/{step}")
        step += 1
        pause_seconds = max(began_at + step / steps_per_second - time.monotonic(), 0)
        readable, _, _ = select.select([sys.stdin], [], [], pause_seconds)
        if readable:
            print(step, flush=True)
            return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
