"""The hooks on a real GPU. `make test-cuda` runs these, and prints what they measure."""

import statistics
import unittest

from tests.cuda.harness import run

UNTRACED = {"TICKTRACE_DISABLE": "1", "TICKTRACE_HOOKS_OFF": "all"}
SLOW_MODEL = """
    class Slow(nn.Linear):
        def forward(self, x):
            torch.cuda._sleep(100_000_000)
            return super().forward(x)
    """


def setUpModule():
    (probe,) = run(
        """
        found = torch.cuda.is_available() and torch.cuda.get_device_name()
        print(json.dumps([found, torch.__version__]))
        """
    )
    device, version = probe.output
    assert device, f"PyTorch {version} sees no GPU; name another Python in TICKTRACE_TEST_PYTORCH"
    print(f"PyTorch {version} on {device}")


def traced_like_untraced(source, **options):
    """The traced ranks, whose output is what it is without ticktrace."""
    traced = run(source, **options)
    untraced = run(source, **options, **UNTRACED)
    assert [rank.output for rank in traced] == [rank.output for rank in untraced]
    return traced


class DeviceTime(unittest.TestCase):
    def test_the_device_is_timed_without_waiting_for_it(self):
        source = f"""{SLOW_MODEL}
    join_nccl()
    model, batch = DDP(Slow(8, 1).cuda()), torch.ones(4, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
        train(model, optimizer, batch)
        dist.all_reduce(batch)
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    print(json.dumps(model.module.weight.tolist()))
    dist.destroy_process_group()
    """
        for connections in ("8", "1"):
            with self.subTest(connections=connections):
                (rank,) = traced_like_untraced(source, CUDA_DEVICE_MAX_CONNECTIONS=connections)
                spans = rank.in_step(4)
                assert spans["device forward"].end_ms > spans["optimizer"].end_ms, spans
                assert spans["all_reduce"].end_ms >= spans["device forward"].end_ms, spans
                assert spans["all_reduce"].thread == "CUDA 0 collectives", spans
                assert len(rank.named("all_reduce")) == 12, rank.named("all_reduce")

    def test_a_phase_lasts_as_long_as_the_host_waits_for_it_and_ends_when_that_wait_does(self):
        (rank,) = run(
            f"""{SLOW_MODEL}
    model, batch = Slow(8, 1).cuda(), torch.ones(4, 8).cuda()
    optimizer, waits = torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(40):
        began = time.monotonic()
        output = model(batch)
        torch.cuda.synchronize()
        waits.append([began * 1e3, time.monotonic() * 1e3])
        output.sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
    print(json.dumps(waits))
    """
        )
        pairs = list(zip(rank.named("device forward"), rank.output, strict=True))[3:]
        lengths = [abs(span.duration_ms / (end - start) - 1) for span, (start, end) in pairs]
        ends = [abs(span.end_ms - end) for span, (_, end) in pairs]
        length_error, end_error_ms = statistics.median(lengths), statistics.median(ends)
        print(f"a phase's length is off by {length_error:.2%}, its end by {end_error_ms:.3f} ms")
        assert length_error < 0.02
        assert end_error_ms < 1

    def test_a_phase_lasts_as_long_as_the_profiler_says_that_its_kernels_do(self):
        (rank,) = run(
            f"""{SLOW_MODEL}
    model, batch = Slow(8, 1).cuda(), torch.ones(4, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3): train(model, optimizer, batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for step in range(8): train(model, optimizer, batch)
        torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type.name == "CUDA"]
    print(json.dumps(sorted(each.time_range.elapsed_us() / 1e3 for each in kernels)[-8:]))
    """
        )
        ours_ms = statistics.median(span.duration_ms for span in rank.named("device forward")[3:])
        error = ours_ms / statistics.median(rank.output) - 1
        print(f"a phase differs from the profiler's kernel by {error:.2%}")
        assert abs(error) < 0.02

    def test_nccl_at_one_rank_has_every_kind_of_collective_and_blocks_only_where_it_waits(self):
        source = """
    from torch.distributed import _functional_collectives as functional
    join_nccl()
    model, batch = nn.Linear(8, 1).cuda(), torch.ones(4, 8).cuda()
    optimizer, side = torch.optim.SGD(model.parameters(), 0.01), torch.cuda.Stream()
    for step in range(4):
        train(model, optimizer, batch)
        dist.all_reduce(batch)
        work = dist.broadcast(batch, 0, async_op=True)
        torch.cuda._sleep(100_000_000)
        work.wait()
        functional.all_to_all_single(batch, None, None, dist.group.WORLD).wait()
        gathered = torch.empty_like(batch)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side): dist.all_gather_into_tensor(gathered, batch)
        torch.cuda.current_stream().wait_stream(side)
        messages = [dist.P2POp(dist.isend, batch, 0), dist.P2POp(dist.irecv, gathered, 0)]
        for work in dist.batch_isend_irecv(messages): work.wait()
        torch.cuda.synchronize()
    print(json.dumps(model.weight.tolist()))
    dist.destroy_process_group()
    """
        (rank,) = traced_like_untraced(source)
        spans = rank.in_step(2)
        assert "async" not in spans["all_reduce"].args, spans
        for name in ("broadcast", "all_to_all", "all_gather", "send", "recv"):
            assert spans[name].args["async"], spans
            assert spans[f"wait {name}"].thread == "CUDA 0 collectives", spans
        assert spans["wait broadcast"].duration_ms < spans["broadcast"].duration_ms / 10, spans

    def test_a_late_rank_lengthens_its_peers_collective_on_the_device(self):
        source = """
    join_nccl()
    model, batch = DDP(nn.Linear(64, 64).cuda()), torch.full((4, 64), rank + 1.0).cuda()
    model.module.register_forward_pre_hook(lambda *_: time.sleep(0.1 * rank))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(12):
        train(model, optimizer, batch)
        torch.cuda.synchronize()
    print(json.dumps(model.module.weight.tolist()))
    dist.destroy_process_group()
    """
        ranks = traced_like_untraced(source, ranks=2)
        early, late = (rank.named("wait all_reduce") for rank in ranks)
        assert [span.args["seq"] for span in early] == [span.args["seq"] for span in late]
        assert len(early) == 12, early
        waits = [a.duration_ms - b.duration_ms for a, b in zip(early, late, strict=True)]
        wait_ms = statistics.median(waits[3:])
        print(f"a rank that is 100 ms late makes its peer wait {wait_ms:.1f} ms")
        assert 85 < wait_ms < 115, waits

    def test_nccl_is_timed_when_no_back_end_is_named_and_no_other_gpu_gets_a_context(self):
        source = """
    device = torch.cuda.device_count() - 1
    dist.init_process_group(init_method=f"file://{os.getcwd()}/meet", rank=0, world_size=1)
    model, batch = DDP(nn.Linear(8, 1).to(device)), torch.ones(4, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ticktrace.profile(steps="2", output_path="capture"):
        for step in range(6):
            train(model, optimizer, batch)
            torch.cuda.synchronize(device)
    print(json.dumps([torch._C._cuda_hasPrimaryContext(n) for n in range(device + 1)]))
    dist.destroy_process_group()
    """
        (rank,) = traced_like_untraced(source)
        assert rank.in_step(4)["all_reduce"].thread.endswith("collectives"), rank.spans


class Transformer(unittest.TestCase):
    SOURCE = """
    import hashlib, statistics
    torch.use_deterministic_algorithms(True)
    join_nccl()
    layer = nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True)
    model, batch = DDP(nn.TransformerEncoder(layer, 6).cuda()), torch.randn(32, 256, 512).cuda()
    optimizer, step_ms = torch.optim.AdamW(model.parameters()), []
    for _ in range(12):
        began = time.monotonic()
        for step in range(10): train(model, optimizer, batch)
        torch.cuda.synchronize()
        step_ms.append((time.monotonic() - began) * 100)
    weights = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
    result = [hashlib.sha256(weights).hexdigest(), torch.cuda.max_memory_allocated()]
    print(json.dumps([result, statistics.median(step_ms[2:])]))
    dist.destroy_process_group()
    """

    def test_its_weights_and_peak_memory_are_the_same_traced_and_its_steps_barely_longer(self):
        (traced,) = run(self.SOURCE, CUBLAS_WORKSPACE_CONFIG=":4096:8")
        (untraced,) = run(self.SOURCE, CUBLAS_WORKSPACE_CONFIG=":4096:8", **UNTRACED)
        traced_result, traced_ms = traced.output
        untraced_result, untraced_ms = untraced.output
        print(f"a step of {untraced_ms:.1f} ms takes {traced_ms / untraced_ms:.4f} times as long")
        assert traced_result == untraced_result
        assert len(traced.named("device backward")) == 120
        assert traced_ms < 1.02 * untraced_ms


class Graphs(unittest.TestCase):
    def test_a_step_that_is_captured_in_a_cuda_graph_replays_unchanged(self):
        (rank,) = traced_like_untraced(
            """
    model, batch = nn.Linear(8, 1).cuda(), torch.ones(4, 8).cuda()
    optimizer, side = torch.optim.SGD(model.parameters(), 0.01), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for step in range(3):
            train(model, optimizer, batch)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train(model, optimizer, batch)
    for replay in range(5):
        graph.replay()
    print(json.dumps(model.weight.tolist()))
    """
        )
        assert [span.step for span in rank.named("device forward")] == [0, 1, 2], rank.spans
        assert [span.step for span in rank.named("device graph")] == [3, 4, 5, 6, 7], rank.spans
        assert [span.step for span in rank.named("step")] == list(range(8)), rank.spans

    def test_a_model_that_is_compiled_to_cuda_graphs_trains_unchanged(self):
        (rank,) = traced_like_untraced(
            """
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).cuda()
    compiled, batch = torch.compile(model, mode="reduce-overhead"), torch.ones(4, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        train(compiled, optimizer, batch)
    print(json.dumps(model[0].weight.tolist()))
    """
        )
        assert [span.step for span in rank.named("step")] == list(range(8)), rank.spans
        assert {"device forward", "device backward"} <= rank.in_step(6).keys(), rank.spans


class Notes(unittest.TestCase):
    """What a process notes of itself is the first line of its ring's lock file."""

    READER = """
    import pathlib, subprocess
    def read_notes():
        (path,) = pathlib.Path(os.environ["TICKTRACE_RING_DIR"]).glob("*.lock")
        return json.loads(subprocess.check_output(["head", "-1", path]))
    """

    def test_a_stall_has_the_last_collective_that_the_device_has_completed(self):
        source = """
    join_nccl()
    model, batch = nn.Linear(8, 1).cuda(), torch.ones(4, 8).cuda()
    train(model, torch.optim.SGD(model.parameters(), 0.01), batch)
    for _ in range(3): dist.all_reduce(batch)
    torch.cuda.synchronize()
    time.sleep(5)
    before = read_notes()["sample"]["completed"]
    torch.cuda._sleep(30_000_000_000)
    dist.all_reduce(batch)
    time.sleep(5)
    print(json.dumps([before, read_notes()["sample"]["completed"]]))
    dist.destroy_process_group()
    """
        (rank,) = run(self.READER + source)
        assert rank.output == [{"world": 2}, {"world": 2}], rank.output

    def test_running_out_of_memory_has_its_figures(self):
        source = """
    model, batch = nn.Linear(8, 1).cuda(), torch.ones(4, 8).cuda()
    train(model, torch.optim.SGD(model.parameters(), 0.01), batch)
    try:
        torch.empty(1 << 40, device="cuda")
    except torch.OutOfMemoryError:
        sys.excepthook(*sys.exc_info())
    print(json.dumps(read_notes()["exception"]))
    """
        (rank,) = run(self.READER + source)
        assert rank.output["kind"] == "out_of_memory", rank.output
        figures = {"requested", "capacity", "free", "allocated", "peak_allocated"}
        assert figures <= rank.output["details"].keys(), rank.output


class Captures(unittest.TestCase):
    def test_a_capture_has_the_kernels_of_its_steps(self):
        (rank,) = run(
            """
    import glob
    model, batch = nn.Linear(256, 256).cuda(), torch.ones(64, 256).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ticktrace.profile(steps="2-3", output_path="capture"):
        for step in range(6):
            train(model, optimizer, batch)
            torch.cuda.synchronize()
    (path,) = glob.glob("capture/*/trace_view.json")
    with open(path) as file:
        kernels = [e for e in json.load(file)["traceEvents"] if e.get("cat") == "kernel"]
    print(json.dumps([kernel["args"]["step"] for kernel in kernels]))
    """
        )
        assert set(rank.output) == {2, 3}, rank.output
        assert rank.output.count(2) == rank.output.count(3), rank.output

    def test_a_capture_detaches_cupti_and_a_second_one_still_has_its_kernels(self):
        (rank,) = run(
            """
    ones = torch.ones(8).cuda()
    def launch_seconds():
        began = time.monotonic()
        for _ in range(50_000): ones.add_(1)
        torch.cuda.synchronize()
        return time.monotonic() - began
    before, kernels = min(launch_seconds() for _ in range(3)), []
    for _ in range(2):
        with ticktrace.profile(output_path="capture") as profile, ticktrace.step():
            ones.add_(1)
        with open(profile.files[0]) as file:
            kernels.append(sum(e.get("cat") == "kernel" for e in json.load(file)["traceEvents"]))
    ratio = min(launch_seconds() for _ in range(3)) / before
    print(json.dumps([kernels, os.environ.get("TEARDOWN_CUPTI"), ratio]))
    """
        )
        kernels, teardown, ratio = rank.output
        print(f"after a capture, a launch takes {ratio:.2f} times as long")
        assert (kernels, teardown) == ([1, 1], "1"), rank.output
