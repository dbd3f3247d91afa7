import runpy
import textwrap
from types import SimpleNamespace

import pytest

from ticktrace.integrations._dataflow import current_stack, hands_on

HANDED_ON = {
    "by name": """
        batch = generate()
        train(batch)
        """,
    "through a list and a loop": """
        seen = []
        for _ in range(2):
            seen.append(generate() + 1)
        for batch in sorted(seen):
            train(batch=batch)
        """,
    "through a buffer that is an attribute": """
        self.buffer = {}
        action, *rest = generate(), 0
        self.buffer[0] = action
        train(self.buffer.get(0))
        """,
    "in a function, over several lines": """
        def main():
            total: int = 0
            total += (
                generate()
            )
            train(
                total,
            )
        main()
        """,
    "down through a method and a decorator": """
        def decorate(function):
            def wrapper(*args):
                return function(*args)
            return wrapper
        @decorate
        def update(rate, batch):
            train(batch)
        class Learner:
            def learn(self, rate, batches):
                for batch in batches: update(rate, batch)
        samples = [generate()]
        Learner().learn(0.1, samples)
        """,
}
KEPT_APART = {
    "a history that the training only adds to": """
        def epoch(batch, history):
            loss = train(batch)
            history.append(loss)
        history = []
        history.append(generate())
        epoch(1, history)
        """,
    "a loss that is only logged": """
        batch = 1
        loss = generate()
        loss = train(batch)
        """,
    "another attribute": """
        self.batch = 1
        self.best = generate()
        train(self.batch, self)
        """,
    "the same name in another function": """
        def unused(result):
            batch = result
        batch = 1
        result = generate()
        train(batch)
        """,
    "a result that is thrown away": """
        _, loss = generate(), 0
        for _ in range(1): train(_)
        """,
    "one line that calls both": """
        for call in (generate, train):
            result = call(globals().get("result"))
        """,
}


def stacks(path, source):
    """Where the script calls `generate` and `train`."""
    found = {}

    def note(name):
        found[name] = current_stack()[:-2]
        return 1

    path.write_text(textwrap.dedent(source))
    calls = {
        "generate": lambda *args: note("generate"),
        "train": lambda *args, **kwargs: note("train"),
    }
    runpy.run_path(str(path), calls | {"self": SimpleNamespace()})
    return found["generate"], found["train"]


@pytest.mark.parametrize("case", HANDED_ON | KEPT_APART)
def test_a_result_is_followed_to_the_arguments_of_a_later_call(tmp_path, case):
    source = (HANDED_ON | KEPT_APART)[case]
    assert hands_on(*stacks(tmp_path / "job.py", source)) == (case in HANDED_ON)


@pytest.mark.parametrize(
    "content",
    [None, b"def (", b"\0", b"\xff\xfe", b"x = f(1" + b"+1" * 9999 + b").y"],
    ids=range(5),
)
def test_a_script_that_is_gone_or_spoilt_hands_nothing_on(tmp_path, content):
    path = tmp_path / "job.py"
    found = stacks(path, HANDED_ON["by name"])
    if content:
        path.write_bytes(content)
    else:
        path.unlink()
    assert not hands_on(*found)
