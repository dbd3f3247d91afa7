import pytest

from ticktrace_settings.settings import HOOK_PATH

pytestmark = pytest.mark.frameworks

WITH_CALLS_INSIDE = """
    @ticktrace.span("decorated")
    def double(x):
        return x * 2

    class Model(nn.Linear):
        def forward(self, x):
            with ticktrace.span("inner", category="own", rows=len(x)):
                x = double(super().forward(x))
            with ticktrace.collective("none"):
                handle = ticktrace.range_start("range")
                ticktrace.mark("mark"); ticktrace.counter("sum", x.sum()); ticktrace.flow_start(1)
                ticktrace.mstx.range_end(ticktrace.mstx.range_start("mstx"))
                ticktrace.range_end(handle)
            return x

    model = Model(8, 1)
    optimizer = torch.optim.SGD(model.parameters())
    compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
    for _ in range(3): train(compiled, optimizer, torch.ones(4, 8))
    assert torch.allclose(compiled.eval()(torch.ones(4, 8)), model(torch.ones(4, 8)))
    print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_whole_graph_compiles_with_the_hooks_on_and_our_calls_inside(pytorch, backend):
    source = WITH_CALLS_INSIDE.replace("BACKEND", repr(backend))
    cache = str(pytorch.deployment.folder / "inductor")
    assert pytorch.trace(source, TORCHINDUCTOR_CACHE_DIR=cache).stdout == "1\n"
    assert pytorch.deployment.count("name = 'inner'") == 1  # the one eager call
    assert [phases for n, phases in pytorch.steps().items() if n is not None] == ["fbo"] * 3


def test_a_whole_graph_compiles_with_our_calls_inside_and_no_hooks(pytorch):
    command = pytorch.command(WITH_CALLS_INSIDE.replace("BACKEND", "'aot_eager'"))
    variables = {"PYTHONPATH": f"{HOOK_PATH}/../..", "TICKTRACE_SHIPPER": "external"}
    done = pytorch.deployment.run(command, **variables)
    assert (done.stdout, "ticktrace: " in done.stderr) == ("1\n", False)


def test_a_distribution_that_is_made_and_sampled_in_a_graph_breaks_none(pytorch):
    source = """
        from torch.distributions import Categorical, Normal
        act = lambda x: Normal(x, 1, validate_args=False).sample() + Categorical(x, validate_args=False).sample()
        print(torch.compile(act, fullgraph=True, backend="eager")(torch.ones(3)).shape)
        """  # noqa: E501
    assert pytorch.trace(source + "ticktrace.mark('done')").stdout == "torch.Size([3])\n"


WAYS_TO_COMPILE = """
    from torch._dynamo.utils import counters
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{os.getpid()}", rank=0, world_size=1)
    compile = lambda target, **options: torch.compile(target, backend="aot_eager", **options)

    def run(name, step):
        ticktrace.init(name); torch._dynamo.reset(); counters.clear()
        for batch in batches(3): step(batch)
        print(name, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))

    def in_place(model):
        model.compile(backend="aot_eager", fullgraph=True)
        return model

    wrappers = {
        "outside DDP": lambda model: compile(DDP(model)),
        "inside DDP": lambda model: DDP(compile(model, fullgraph=True)),
        "in place": lambda model: in_place(type("Own", (nn.Sequential,), {"forward": lambda s, x: s[0](x)})(model)),
    }
    for name, wrap in wrappers.items():
        model, optimizer = make(); model = wrap(model)
        run(name, lambda batch: train(model, optimizer, batch))
    model, optimizer = make()
    loss = compile(lambda batch: model(batch).sum(), fullgraph=True)
    run("function", lambda batch: (loss(batch).backward(), optimizer.step()))
    run("whole step", compile(lambda batch: train(model, optimizer, batch)))
    update = compile(lambda: optimizer.step())
    run("optimizer", lambda batch: (model(batch).sum().backward(), update()))
    """  # noqa: E501


def test_the_hooks_add_no_graph_and_no_break_and_still_find_the_steps(pytorch):
    command = pytorch.command(WAYS_TO_COMPILE)
    plain = pytorch.deployment.run(command, PYTHONPATH=f"{HOOK_PATH}/../..", TICKTRACE_DISABLE="1")
    assert pytorch.trace(WAYS_TO_COMPILE).stdout == plain.stdout
    for job in (line.rsplit(" ", 2)[0] for line in plain.stdout.splitlines()):
        assert pytorch.steps(job) == {0: "ddfbo", 1: "dfbo", 2: "dfbo", None: "O"}, job


def test_each_compilation_is_a_span_also_after_a_reset(pytorch):
    pytorch.trace("""
        double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
        for size in (1, 2, 2): double(torch.ones(size))
        torch._dynamo.reset()
        double(torch.ones(1))
        """)
    spans = pytorch.spans(where="category = 'compile'")
    assert [span["compile_id"] for span in spans] == ["0/0", "0/1", "0/0"]
