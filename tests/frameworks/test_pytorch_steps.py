"""Steps are spelt by their phases: data, forward, backward, optimizer, rollout, evaluation and
Other data."""

import json
import textwrap
from contextlib import closing

import pytest

from tests.frameworks.conftest import EXAMPLES, TORCH, Framework
from tests.support.deployment import Deployment

pytestmark = pytest.mark.frameworks

# Making a loader's iterator is a wait for data too, so an epoch begins with two.
LOOPS = {
    "plain": (
        "for batch in batches(3): train(model, optimizer, batch)",
        {0: "ddfbo", 1: "dfbo", 2: "dfbo", None: "O"},
    ),
    "without a loader": (
        "for _ in range(3): train(model, optimizer, x)",
        {0: "fbo", 1: "fbo", 2: "fbo"},
    ),
    "left by break": (
        """
        for n, batch in enumerate(batches(9)):
            if n == 2: break
            train(model, optimizer, batch)
        """,
        {0: "ddfbo", 1: "dfbo", None: "O"},
    ),
    "accumulation": (
        """
        for n, batch in enumerate(batches(4)):
            model(batch).sum().backward()
            if n % 2: optimizer.step()
        """,
        {0: "ddfbdfbo", 1: "dfbdfbo", None: "O"},
    ),
    "evaluation between epochs": (
        """
        loader, held_out = batches(1), batches(2)
        for epoch in range(2):
            for batch in loader: train(model.train(), optimizer, batch)
            for batch in held_out:
                with torch.no_grad(): model.eval()(batch)
        """,
        {0: "ddfbo", 1: "ddfbo", None: "OOOeOeO" * 2},
    ),
    "evaluation first, and with gradients left on": (
        """
        for batch in batches(2): model.eval()(batch)
        for batch in batches(1): train(model.train(), optimizer, batch)
        """,
        {0: "ddfbo", None: "OOeOeOO"},
    ),
    "evaluation without a loader": (
        """
        for _ in range(2):
            with torch.no_grad(): model.eval()(x); model(x)
            train(model.train(), optimizer, x)
        """,
        {0: "fbo", 1: "fbo", None: "eeee"},
    ),
    "training in eval mode": (
        "for _ in range(2): train(model.eval(), optimizer, x)",
        {0: "fbo", 1: "fbo"},
    ),
    "a teacher": (
        """
        teacher = copy.deepcopy(model).eval()
        for batch in batches(2):
            with torch.no_grad(): teacher(batch)
            train(model, optimizer, batch)
        """,
        {0: "ddffbo", 1: "dffbo", None: "O"},
    ),
    "a teacher without a loader": (
        """
        teacher = copy.deepcopy(model).eval()
        for _ in range(3):
            with torch.no_grad(): teacher(x)
            train(model, optimizer, x)
        """,
        {0: "fbo", 1: "ffbo", 2: "ffbo", None: "e"},
    ),
    "a target network after the forward pass": (
        """
        target = copy.deepcopy(model).eval()
        for _ in range(2):
            loss = model(x).sum()
            with torch.no_grad(): target(x)
            loss.backward(); optimizer.step()
        """,
        {0: "ffbo", 1: "ffbo"},
    ),
    "generation from a loader's prompts": (
        """
        for batch in batches(2):
            with torch.no_grad(): [model.eval()(batch) for token in range(3)]
            train(model.train(), optimizer, batch)
        """,
        {0: "ddrrrfbo", 1: "drrrfbo", None: "O"},
    ),
    "generation before every step": (
        """
        for _ in range(3):
            with torch.no_grad(): [model.eval()(x) for token in range(3)]
            train(model.train(), optimizer, x)
        """,
        {0: "fbo", 1: "rrrfbo", 2: "rrrfbo", None: "eee"},
    ),
    "as many passes before every other step": (
        """
        for n in range(4):
            with torch.no_grad(): [model.eval()(x) for _ in range(3 * (n % 2))]
            train(model.train(), optimizer, x)
        """,
        {0: "fbo", 1: "fbo", 2: "fbo", 3: "fbo", None: "e" * 6},
    ),
    "sampled actions, and several updates on them": (
        """
        for _ in range(2):
            with torch.no_grad():
                for _ in range(2): torch.distributions.Normal(model.eval()(x), 1).sample()
            for _ in range(2): train(model.train(), optimizer, x)
        """,
        {0: "rfbo", 1: "fbo", 2: "rrfbo", 3: "fbo", None: "e"},
    ),
    "sampling from one loader's batch, and training on another's": (
        """
        prompts = iter(batches(9))
        for _ in range(2):
            batch = next(prompts)
            with torch.no_grad(): torch.distributions.Normal(model.eval()(batch), 1).sample()
            for batch in batches(1): train(model.train(), optimizer, batch)
        """,
        {0: "ddrddfbo", 1: "drddfbo", None: "OO"},
    ),
    "greedy generation from one loader's batch, and training on another's": (
        """
        for batch in batches(2):
            with torch.no_grad(): [model.eval()(batch) for token in range(3)]
            for batch in batches(1): train(model.train(), optimizer, batch)
        """,
        {0: "ddrrrddfbo", 1: "drrrddfbo", None: "OOO"},
    ),
    "tokens from multinomial, and several updates on them": (
        """
        def generate():
            for _ in range(2): torch.multinomial(model.eval()(x).softmax(0).T, 1)
        for _ in range(2):
            with torch.no_grad(): generate()
            for _ in range(2): train(model.train(), optimizer, x)
        """,
        {0: "rrfbo", 1: "fbo", 2: "rrfbo", 3: "fbo"},
    ),
    "greedy generation that is handed on to several updates, and an evaluation that is not": (
        """
        def passes(count):
            with torch.no_grad(): return [model.eval()(x).sign() * x for _ in range(count)]
        for _ in range(2):
            print(passes(1))
            samples = passes(2)
            for batch in samples: train(model.train(), optimizer, batch)
        """,
        {0: "fbo", 1: "fbo", 2: "rrfbo", 3: "fbo", None: "eeee"},
    ),
    "a validation whose result steers a job that could train without it": (
        """
        scale = 1
        for _ in range(2):
            for _ in range(2): train(model.train(), optimizer, x * scale)
            with torch.no_grad(): scale = sum(model.eval()(x) for _ in range(3)).mean()
        """,
        {0: "fbo", 1: "fbo", 2: "fbo", 3: "fbo", None: "e" * 6},
    ),
    "samples to look at, in a job that trains without them": (
        """
        for n, batch in enumerate(batches(4)):
            train(model.train(), optimizer, batch)
            with torch.no_grad():
                for _ in range(3 * (n % 2)): torch.distributions.Normal(model.eval()(x), 1).sample()
        """,
        {0: "ddfbo", 1: "dfbo", 2: "dfbo", 3: "dfbo", None: "eeeeeeO"},
    ),
    "an evaluation that samples": (
        """
        for batch in batches(1): train(model, optimizer, batch)
        for batch in batches(2):
            with torch.no_grad(): torch.distributions.Normal(model.eval()(batch), 1).sample()
        """,
        {0: "ddfbo", None: "OOOeOeO"},
    ),
    "two optimizers": (
        """
        other, second = make()
        for batch in batches(2):
            train(model, optimizer, batch); train(other, second, batch)
        for _ in range(2):
            train(model, optimizer, x); train(other, second, x)
        """,
        {0: "ddfbofbo", 1: "dfbofbo", 2: "dfbofbo", 3: "fbofbo"},
    ),
    "several updates on one batch": (
        """
        for batch in batches(2):
            for _ in range(2): train(model, optimizer, batch)
        """,
        {0: "ddfbo", 1: "fbo", 2: "dfbo", 3: "fbo", None: "O"},
    ),
    "a closure": (
        "for _ in range(2): optimizer.step(lambda: model(x).sum().backward())",
        {0: "fbo", 1: "fbo"},
    ),
    "an update that the scaler skips": (
        """
        scaler = torch.amp.GradScaler("cpu")
        for scale in (float("inf"), 1):
            optimizer.zero_grad(); scaler.scale(model(x).sum() * scale).backward()
            scaler.step(optimizer); scaler.update()
        """,
        {0: "fbo", 1: "fbo"},
    ),
    "no optimizer": (
        """
        del optimizer; gc.collect()
        for _ in range(2): model(x).sum().backward()
        """,
        {0: "fb", 1: "fb"},
    ),
    "no module": (
        """
        for batch in batches(2):
            (batch @ model[0].weight.T).sum().backward(); optimizer.step()
        """,
        {0: "ddfbo", 1: "dfbo", None: "O"},
    ),
    "a loader on another thread": (
        """
        with ThreadPoolExecutor(1) as pool:
            loader = pool.submit(iter, batches(2)).result()
            for _ in range(2): train(model, optimizer, pool.submit(next, loader).result())
        """,
        {0: "fbo", 1: "fbo"},
    ),
    "the script's own steps and spans": (
        """
        for batch in ticktrace.steps(batches(2)):
            with ticktrace.span("forward", "model"): loss = model(batch).sum()
            loss.backward(); optimizer.step()
        with torch.no_grad(): model(x)
        """,
        {0: "dfbo", 1: "dfbo", None: "e"},
    ),
    "inference": (
        """
        del optimizer; gc.collect()
        with torch.inference_mode(): model(x); model.eval()(x)
        """,
        {None: "ee"},
    ),
}


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    """One process runs them all, each as a job of its own."""
    source = "import gc\nfrom concurrent.futures import ThreadPoolExecutor\n"
    for number, (loop, _) in enumerate(LOOPS.values()):
        body = "model, optimizer = make(); x = torch.ones(4, 8)\n" + textwrap.dedent(loop)
        source += f"def loop():\n{textwrap.indent(body, '    ')}\n"
        source += f"gc.collect(); ticktrace.init('{number}'); loop()\n"
    with closing(Deployment(tmp_path_factory.mktemp("loops"))) as deployment:
        framework = Framework(deployment, "pytorch", TORCH)
        framework.trace(source)
        yield {name: str(number) for number, name in enumerate(LOOPS)}, framework


def test_each_kind_of_loop_has_the_right_steps(loops):
    jobs, framework = loops
    assert {name: framework.steps(job) for name, job in jobs.items()} == {
        name: steps for name, (_, steps) in LOOPS.items()
    }


def test_the_trainer_of_hugging_face_has_its_own_number_of_steps_with_every_phase(pytorch):
    assert "steps 24\n" in pytorch.trace(EXAMPLES / "huggingface_trainer.py").stdout
    steps = pytorch.steps()
    assert steps.pop(None).count("e") == 5
    assert {n: phases.replace("d", "") for n, phases in steps.items()} == dict.fromkeys(
        range(24), "fbfbo"
    )
    assert all(phases.startswith("dd") for phases in steps.values())
    saved = [span["path"] for span in pytorch.spans(where="name = 'checkpoint'")]
    assert [path.rpartition("/")[2] for path in saved] == [f"checkpoint-{n}" for n in (8, 16, 24)]


@pytest.mark.parametrize(
    "options",
    ["persistent_workers=True", "multiprocessing_context='spawn'", "in_order=False"],
)
def test_a_flow_joins_the_worker_that_made_a_batch_to_the_step_that_used_it(pytorch, options):
    pytorch.trace(f"""
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                for n in range(2 + torch.utils.data.get_worker_info().id):
                    ticktrace.mark("made", row=(row := f"{{os.getpid()}} {{time.time_ns()}}"))
                    yield row

        if __name__ == "__main__":
            model, optimizer = make()
            loader = DataLoader(Rows(), None, num_workers=2, {options})
            for last in (1, 9):
                for n, row in enumerate(loader):
                    train(model, optimizer, torch.ones(8))
                    ticktrace.mark("used", row=row)
                    if n == last: break
        """)
    query = pytorch.deployment.query
    flows = query("""
        SELECT used.args = made.args AS same FROM events flow
        JOIN events used ON used.name = 'used' AND used.step = flow.step
        JOIN events made ON made.stream = flow.peer_stream AND made.index = flow.peer_index - 1
        WHERE flow.kind = 'flow'""")
    assert flows == [{"same": True}] * 7
    depths = query("SELECT value, args FROM events WHERE name = 'prefetch queue'")
    assert len(depths) >= 7
    assert all(0 <= d["value"] <= 4 and d["args"] == '{"capacity":4}' for d in depths)
    assert [job["ranks"] for job in pytorch.deployment.jobs()] == [1]


def test_checkpoints_and_collections_show_and_the_model_carries_no_trace_of_the_hooks(pytorch):
    pytorch.trace(
        """
        import gc, pickle
        model, optimizer = make()
        for batch in batches(2):
            train(model, optimizer, batch)
            gc.collect()
        torch.save((model, optimizer), "model.pt")
        assert b"ticktrace" not in open("model.pt", "rb").read() + pickle.dumps(model)
        assert torch.equal(torch.jit.script(model)(batch), torch.fx.symbolic_trace(model)(batch))
        @torch.jit.script
        def scripted(x):
            torch.autograd.backward([x.sum()]); torch.save(x, "x.pt")
        class Group(dist.ProcessGroup):
            def allreduce(self, *args): return super().allreduce(*args)
        try: Group(0, 1).allreduce([batch])
        except RuntimeError as error: assert "No backend" in str(error)
        """,
        TICKTRACE_FIRST_STEP="1000",
    )
    assert [span["path"] for span in pytorch.spans(where="name = 'checkpoint'")] == ["model.pt"]
    collections = [span for span in pytorch.spans(where="name = 'gc'") if span["generation"] == 2]
    assert {span["step"] for span in collections} >= {1000, 1001}


def test_the_loss_of_each_backward_pass_is_recorded_and_no_stages_output_is(pytorch):
    pytorch.trace("""
        weight = torch.ones(1, requires_grad=True)
        (weight * 2).sum().backward()
        torch.autograd.backward([(weight * 3).bfloat16()], [None])
        (weight * 4).backward(torch.ones(1))
        (weight * torch.nan).sum().backward()
        """)
    losses = pytorch.deployment.query("SELECT step, value FROM events WHERE category = 'loss'")
    assert sorted((row["step"], str(row["value"])) for row in losses) == [
        (0, "2.0"),
        (1, "3.0"),
        (3, "nan"),
    ]


def test_an_error_in_the_job_is_its_own_and_a_kill_leaves_the_step_and_phase_open(pytorch):
    source = """
        class Faulty(nn.Linear):
            def forward(self, x):
                if x is None: raise KeyError("ours")
                if len(x) == 1: os._exit(3)
                return super().forward(x)
        model = Faulty(8, 1); optimizer = torch.optim.SGD(model.parameters())
        try: model(None)
        except KeyError as error: print(error, flush=True)
        for size in (2, 1): train(model, optimizer, torch.ones(size, 8))
        """
    assert pytorch.trace(source, code=3).stdout == "'ours'\n"
    unfinished = pytorch.spans(where="unfinished")
    assert [(span["name"], span["step"]) for span in unfinished] == [("step", 1), ("forward", 1)]


def test_a_hook_that_does_not_fit_warns_once_and_the_others_go_on(pytorch):
    source = """
        from multiprocessing.queues import Queue
        def qsize(self): raise NotImplementedError("no size")
        Queue.qsize = qsize
        model, optimizer = make()
        for batch in batches(3, num_workers=1): train(model, optimizer, batch)
        """
    assert "the loader hook does not fit this PyTorch" in pytorch.trace(source, warnings=1).stderr
    assert pytorch.steps() == {0: "ddfbo", 1: "dfbo", 2: "dfbo", None: "O"}


def test_hooks_can_be_switched_off_by_name(pytorch):
    source = "model, optimizer = make()\nfor batch in batches(2): train(model, optimizer, batch)"
    pytorch.trace(source, TICKTRACE_HOOKS_OFF="data, gc")
    assert pytorch.steps() == {0: "fbo", 1: "fbo"}


def test_a_probe_of_a_tensor_equals_that_of_its_array_and_leaves_its_graph_alone(pytorch):
    pytorch.trace("""
        x = torch.arange(6.0, requires_grad=True).reshape(3, 2)
        same = [x, x.bfloat16(), x.T.contiguous().T, x.detach().numpy()]
        ticktrace.probe("same", same, checksum=True)
        odd = x.to_sparse(), x > 2, x[:0], x.sum(), x * 1j, x.half() * 1e4
        ticktrace.probe("odd", odd, checksum=True)
        inside = lambda x: ticktrace.probe("no", x) or x + 1
        torch.compile(inside, fullgraph=True, backend="eager")(x)
        x.sum().backward()
        """)
    rows = pytorch.deployment.query("SELECT args FROM events WHERE kind = 'probe' ORDER BY index")
    found = [json.loads(row["args"]) for row in rows]
    assert {(p["crc32"], p["mean"], *p["shape"]) for p in found[:4]} == {("91e79017", 2.5, 3, 2)}
    assert [p["max"] for p in found[4:]] == [5, 1, 0, 15, 5, 49984]


def test_timeouts_from_a_signal_handler_all_reach_the_script_and_tracing_goes_on(pytorch):
    source = """
        import random, signal
        def time_is_up(number, frame):
            rang.append(True)
            raise TimeoutError
        signal.signal(signal.SIGALRM, time_is_up)
        (model, optimizer), batch, chance = make(), torch.randn(4, 8), random.Random(1)
        train(model, optimizer, batch)
        for trial in range(300):
            rang = []
            with contextlib.suppress(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.001, 0.003))
                while not rang: train(model, optimizer, batch)
                print("swallowed")
            torch.set_grad_enabled(True)
        for _ in range(4): train(model, optimizer, batch)
        """
    assert pytorch.trace(source).stdout == ""
    last = pytorch.spans(where="category = 'model'")[-9:]
    assert [span["name"] for span in last] == ["forward", "backward", "optimizer"] * 3
    assert len({span["step"] for span in last}) == 3
    assert pytorch.deployment.count("unfinished") == 0
