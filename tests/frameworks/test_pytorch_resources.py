"""What the hooks count for each step: the model's inputs, and the starts of a loader's workers."""

import pytest

from ticktrace_query import Traces

pytestmark = pytest.mark.frameworks


def steps_of(pytorch, source, **variables):
    pytorch.trace(source, **variables)
    return Traces(pytorch.deployment.settings).job("train").steps().to_pydict()


@pytest.mark.parametrize("writer", ["c", "python"])
def test_a_step_has_the_elements_that_its_model_was_given_to_train_on(pytorch, writer):
    source = """
        import collections
        class Touchy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *args, **kwargs):
                os._exit(1)
        class Model(nn.Linear):
            def forward(self, batch, *more, **named):
                return super().forward(batch)
        model = Model(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ten = torch.ones(2, 5)
        arguments = [
            (),
            ((ten, {"mask": ten}), [ten], list(range(10**5)), "text", None),
            ([[[ten]]], collections.UserDict(ids=ten), ten.as_subclass(Touchy)),
            (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),),
        ]
        for more in arguments:
            model(torch.ones(4, 8), *more).sum().backward()
            model(batch=torch.ones(1, 8)).sum().backward()
            optimizer.step()
            with torch.no_grad():
                for batch in batches(2):
                    model.eval()(batch)
            model.train()
        compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
        for rows in (2, 3):
            train(compiled, optimizer, torch.ones(rows, 8))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
        """
    steps = steps_of(pytorch, source, warnings=writer == "python", TICKTRACE_WRITER=writer)
    assert steps["input_elements"] == [40, 70, 60, 45, 16, 24]


@pytest.mark.parametrize("marks", ["", "ticktrace.steps"], ids=["inferred", "marked"])
def test_a_step_has_the_starts_of_the_workers_that_it_has_waited_for(pytorch, marks):
    source = f"""
        model, optimizer = make()
        slow = {{"num_workers": 1, "worker_init_fn": lambda worker: time.sleep(0.2)}}
        restarts, persists = batches(2, **slow), batches(2, persistent_workers=True, **slow)
        for loader in (restarts, restarts, persists, persists, batches(2)):
            for batch in {marks}(loader):
                train(model, optimizer, batch)
            with torch.no_grad():
                for batch in DataLoader(torch.ones(4, 8), 4, num_workers=1):
                    model.eval()(batch)
            model.train()
        """
    steps = steps_of(pytorch, source)
    assert steps["loader_starts"] == [1, 0, 1, 0, 1, 0, 0, 0, 0, 0]
    rows = zip(steps["loader_starts"], steps["loader_start_ns"], steps["data_ns"], strict=True)
    for starts, start_ns, data_ns in rows:
        assert 0.2e9 * starts <= start_ns <= data_ns * starts
