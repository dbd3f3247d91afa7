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


def test_a_child_that_reports_to_a_queue_before_it_trains_has_no_task(pytorch):
    source = """
        import multiprocessing
        def main(messages):
            messages.put("ready")
            model, optimizer = make()
            for batch in batches(2): train(model, optimizer, batch)
            os._exit(0)
        child = multiprocessing.get_context("fork").Process(
            target=main, args=(multiprocessing.Queue(),)
        )
        child.start(); child.join()
        """
    pytorch.trace(source)
    assert pytorch.deployment.count("name = 'backward'") == 2
    assert pytorch.spans(where="category = 'role'") == []


@pytest.mark.parametrize(
    "wait", ["[each.result() for each in jobs]", "list(futures.as_completed(jobs))"]
)
def test_a_trainer_waits_for_an_executors_processes_but_not_for_its_own_threads(pytorch, wait):
    source = f"""
        from concurrent import futures
        model, optimizer = make()
        for executor in (futures.ProcessPoolExecutor(2), futures.ThreadPoolExecutor(2)):
            with executor:
                train(model, optimizer, torch.ones(4, 8))
                jobs = [executor.submit(time.sleep, 0.5) for _ in range(2)]
                {wait}
        """
    pytorch.trace(source)
    waits = pytorch.spans(where="name = 'wait for worker'")
    assert {span["step"] for span in waits} == {0}
    assert sum(span["duration_ns"] for span in waits) > 0.3e9


def test_an_actor_that_trains_on_one_thread_runs_on_when_another_thread_answers(pytorch):
    source = """
        import threading
        from ticktrace._shared import layout
        from ticktrace._stream import process
        from ticktrace.integrations._hooks import Hook
        from ticktrace.integrations._roles import _begin_actor_method
        method = Hook("Ray", "roles").wrap(lambda actor, work: work(), _begin_actor_method)
        state = lambda: print(process.stream.ring.header[layout.STATE] == layout.RUNNING)
        def work():
            train(*make(), torch.ones(4, 8))
            ping = threading.Thread(target=method, args=(object(), int)); ping.start(); ping.join()
            state()
        method(object(), work); state()
        """
    assert pytorch.trace(source).stdout == "True\nFalse\n"
