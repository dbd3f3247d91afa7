"""Processes that work for a trainer under `multiprocessing`. Ray's are among the stacks."""

import json
from collections import Counter

import pytest

pytestmark = pytest.mark.frameworks

SOURCE = """
    import multiprocessing

    def generate(prompts, results):
        policy = nn.Linear(8, 8)
        while prompts.get():
            with torch.no_grad(): policy(torch.ones(8))
            results.put(1)

    def score(pipe):
        judge = nn.Linear(8, 1).eval()
        while pipe.recv():
            with torch.no_grad(): judge(torch.ones(8))
            pipe.send(1)

    def serve(rows):
        for _ in range(4): rows.put(1)

    if __name__ == "__main__":
        context = multiprocessing.get_context(METHOD)
        model, optimizer = make()
        prompts, results, rows = context.Queue(), context.Queue(), context.Queue()
        ours, theirs = context.Pipe()
        children = [
            context.Process(target=generate, args=(prompts, results), name="actor_7"),
            context.Process(target=score, args=(theirs,)),
            context.Process(target=serve, args=(rows,), name="feeder"),
        ]
        for child in children: child.start()
        with context.Pool(1) as pool: pool.map(abs, [1])
        for _ in range(4):
            prompts.put(1); results.get(); ours.send(1); ours.recv(); rows.get()
            train(model, optimizer, torch.ones(4, 8))
        prompts.put(0); ours.send(0)
        for child in children: child.join()
    """


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_child_has_its_role_and_its_tasks_and_none_is_an_evaluation(pytorch, method):
    pytorch.trace(SOURCE.replace("METHOD", repr(method)))
    rows = pytorch.deployment.query("SELECT args FROM events WHERE category = 'role'")
    tasks = [json.loads(row["args"]) for row in rows]
    # A process shows its role in its first task, which is therefore not timed.
    assert Counter((task["role"], task.get("index"), task["model"]) for task in tasks) == {
        ("actor", 7, True): 3,
        ("score", None, True): 3,
        ("feeder", None, False): 3,
    }
    count = pytorch.deployment.count
    assert [count(f"name = '{name}'") for name in ("inference", "evaluation")] == [8, 0]
    assert count("name = 'wait for worker'") == 1 + 4 * 3
    assert count("unfinished") == 0
    assert len({span["pid"] for span in pytorch.spans()}) == 4  # A pool's worker has no stream.
