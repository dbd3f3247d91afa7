"""How each kind of collective, and the wait for it, is recorded."""

from itertools import pairwise

import pytest

from tests.frameworks.matching import collectives

pytestmark = pytest.mark.frameworks


def waits(framework, where="true"):
    """By seq: rank 0's waits, of which no collective has two."""
    spans = framework.spans(where=f"category = 'wait' AND rank = 0 AND {where}")
    by_seq = {span["seq"]: span for span in spans}
    assert len(by_seq) == len(spans)
    return by_seq


def test_every_kind_of_collective_has_its_group_number_and_bytes(pytorch):
    source = """
        dist.init_process_group("gloo")
        rank, ends = dist.get_rank(), dist.new_group([0, 2], group_desc="ends")
        one, many = torch.ones(6), lambda: [torch.ones(6) for _ in range(3)]
        dist.broadcast(one, 1); dist.reduce(one, 0); dist.all_gather(many(), one)
        dist.all_gather_into_tensor(torch.ones(18), one)
        dist.reduce_scatter_tensor(one, torch.ones(18))
        dist.all_to_all_single(one.clone(), one)
        dist.gather(one, many() if rank == 0 else None)
        dist.scatter(one, many() if rank == 0 else None)
        dist.barrier(); dist.monitored_barrier()
        work = dist.all_reduce(one, async_op=True); work.wait()
        if rank != 1: dist.all_reduce(one, group=ends)
        ring = [dist.P2POp(dist.isend, one, (rank + 1) % 3), dist.P2POp(dist.irecv, one.clone(), (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(ring): work.wait()
        with ticktrace.collective("by hand", bytes=1): dist.all_reduce(one)
        dist.destroy_process_group()
        """  # noqa: E501
    pytorch.trace(source, ranks=3)
    found = {key: spans[max(spans)] for key, spans in collectives(pytorch).items()}
    world = [(span["name"], span["bytes"]) for (g, _), span in found.items() if g == "world"]
    assert [found["world", n]["name"] for n in range(len(world))] == [name for name, _ in world]
    assert world == [
        *[("broadcast", 24), ("reduce", 24), ("all_gather", 24), ("all_gather", 24)],
        *[("reduce_scatter", 72), ("all_to_all", 24), ("gather", 24), ("scatter", 24)],
        *[("barrier", 0), ("barrier", 0), ("all_reduce", 24), ("by hand", 1)],
    ]
    others = {key for key in found if key[0] != "world"}
    groups = "new_group", "ends 1", "world 0>1", "world 1>2", "world 2>0"
    assert others == {(group, 0) for group in groups}


@pytest.mark.parametrize("writer", ["c", "python"])
def test_collectives_in_a_group_of_16384_are_all_kept_with_their_members(pytorch, writer):
    source = """
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=32768)
        group = dist.new_group(range(0, 32768, 2), group_desc="even")
        for _ in range(100):
            dist.all_reduce(torch.ones(4), group=group)
            dist.all_reduce(torch.ones(2), group=group, async_op=True).wait()
        """
    pytorch.trace(source, TICKTRACE_WRITER=writer, warnings=writer == "python")
    spans = pytorch.spans(where="name = 'all_reduce'")
    members = list(range(0, 32768, 2))
    assert all(span["ranks"] == members and span["group"] == "even 1" for span in spans)
    assert [(span["seq"], span["bytes"], "async" in span) for span in spans] == [
        (seq, 8, True) if seq % 2 else (seq, 16, False) for seq in range(200)
    ]


def test_a_functional_collective_is_recorded_once_however_it_is_dispatched(pytorch):
    source = """
        from torch.distributed import _functional_collectives as functional
        from torch.distributed.device_mesh import init_device_mesh
        from torch.utils.flop_counter import FlopCounterMode
        dist.init_process_group("gloo")
        mesh, x = init_device_mesh("cpu", (3,), mesh_dim_names=("tp",)), torch.ones(6)
        reduce = lambda x: functional.all_reduce(x, "sum", mesh)
        reduce(reduce(x)).view(2, 3) + 1
        with torch.device("cpu"): reduce(x) + 1
        with FlopCounterMode(display=False): reduce(x) + 1
        torch.compile(lambda x: reduce(x) + 1, backend="aot_eager", fullgraph=True)(x)
        [each + 1 for each in functional.all_reduce_coalesced([x, x], "sum", mesh)]
        functional.all_to_all_single(x, None, None, mesh) + 1
        dist.destroy_process_group()
        """
    pytorch.trace(source, ranks=3)
    found = [spans[0] for spans in collectives(pytorch).values()]
    expected = [*[("all_reduce", 24)] * 5, ("all_reduce", 48), ("all_to_all", 24)]
    assert [(span["name"], span["bytes"]) for span in found] == expected
    assert {(span["async"], span["mesh_dim"]) for span in found} == {(True, "tp")}
    waited = pytorch.spans(where="category = 'wait' AND rank = 0")
    assert {span["seq"] for span in waited} == set(range(7))


@pytest.mark.parametrize("writer", ["c", "python"])
def test_a_collective_blocks_from_its_call_or_else_only_in_the_wait_for_it(pytorch, writer):
    source = """
        dist.init_process_group("gloo")
        x, late = torch.ones(6), lambda seconds: time.sleep(seconds * (dist.get_rank() == 1))
        for _ in range(2):
            late(0.3); dist.all_reduce(x)
        late(0.6); work = dist.all_reduce(x, async_op=True)
        if dist.get_rank() != 1: time.sleep(0.3)
        work.wait()
        work = dist.all_reduce(x, async_op=True)
        while not work.is_completed(): time.sleep(0.01)
        time.sleep(0.3); work.wait()
        for _ in range(2): dist.all_reduce(x.to_sparse())
        ticktrace.init("next"); dist.all_reduce(x); dist.all_reduce(x)
        dist.destroy_process_group()
        """
    pytorch.trace(source, ranks=3, warnings=3 * (writer == "python"), TICKTRACE_WRITER=writer)
    found, waited = collectives(pytorch), waits(pytorch)
    own = [found["world", seq][0] for seq in range(6)]
    assert [span["seq"] for span in own if span.get("async")] == list(waited) == [2, 3]
    for blocked in (own[0], own[1], own[2], waited[2]):
        assert blocked["end_ns"] > found["world", blocked["seq"]][1]["start_ns"]
    assert waited[2]["start_ns"] - own[2]["start_ns"] > 0.29e9
    assert own[3]["end_ns"] < waited[3]["start_ns"]
    assert all(before["end_ns"] < after["start_ns"] for before, after in pairwise(own))
    assert list(collectives(pytorch, "next")) == [("world", 0), ("world", 1)]


@pytest.mark.parametrize("writer", ["c", "python"])
def test_a_collective_blocks_in_the_training_threads_wait_for_its_future(pytorch, writer):
    source = """
        import threading, weakref
        from torch.futures import collect_all, wait_all
        dist.init_process_group("gloo")
        def launch():
            time.sleep(0.2 * (dist.get_rank() == 1))
            work = dist.all_reduce(torch.ones(6), async_op=True)
            future, reference = work.get_future(), weakref.ref(work)
            del work
            assert reference() is None
            return future
        def in_backward():
            x, futures = torch.ones(1, requires_grad=True), []
            x.register_hook(lambda gradient: futures.append(launch()))
            x.sum().backward()
            return futures.pop()
        assert launch().wait()[0].sum() == 18
        assert launch().then(lambda future: 7).wait() == 7
        collect_all([launch(), launch()]).wait()
        wait_all([launch()])
        torch.jit.wait(launch())
        in_backward().wait()
        thread = threading.Thread(target=launch().wait); thread.start(); thread.join()
        dist.destroy_process_group()
        """
    pytorch.trace(source, ranks=3, warnings=3 * (writer == "python"), TICKTRACE_WRITER=writer)
    found, waited = collectives(pytorch), waits(pytorch)
    assert (len(found), sorted(waited)) == (8, list(range(7)))
    for seq, wait in waited.items():
        assert wait["end_ns"] > found["world", seq][1]["start_ns"]
    (backward,) = pytorch.spans(where="name = 'backward' AND rank = 0")
    assert waited[6]["start_ns"] > backward["end_ns"]


def test_ddp_is_seen_to_wait_for_a_comm_hooks_future_though_the_hook_keeps_it(pytorch):
    source = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model, optimizer = make()
        model, kept = DDP(model), []
        def keep(state, bucket):
            kept.append(allreduce_hook(None, bucket))
            return kept[-1]
        model.register_comm_hook(None, keep)
        for batch in batches(3): train(model, optimizer, batch)
        """
    pytorch.trace(source)
    assert [span["step"] for span in pytorch.spans(where="name = 'wait all_reduce'")] == [0, 1, 2]


def test_futures_that_are_joined_without_end_keep_few_collectives(pytorch):
    source = """
        from torch.futures import collect_all
        from ticktrace.integrations._torch.operations import _awaited
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        launch = lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future()
        kept = lambda: print(max(len(claims) for claims, _ in _awaited.values()))
        join = lambda *futures: collect_all(futures).then(bool)
        tail = launch()
        for _ in range(12): tail = join(tail.then(bool), tail.then(bool))
        kept()
        for _ in range(12):
            future = launch(); tail = join(tail, future); future.wait()
        kept()
        for _ in range(600): tail = join(tail, launch())
        kept()
        tail.wait()
        """
    assert pytorch.trace(source).stdout.split() == ["1", "2", "512"]


def test_a_job_that_waits_promptly_and_then_late_has_the_true_lengths_again(pytorch):
    source = """
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        x = torch.ones(6)
        for seconds in ([0] * 12 + [0.2]) * 4:
            work = dist.all_reduce(x, async_op=True)
            while seconds and not work.is_completed(): time.sleep(0.01)
            if seconds: time.sleep(seconds)
            work.wait()
        for _ in range(600): dist.all_reduce(x, async_op=True)
        dist.barrier()
        """
    pytorch.trace(source)
    spans = pytorch.spans(where="name = 'all_reduce'")
    assert [(span["seq"], span["unfinished"]) for span in spans] == [(n, False) for n in range(652)]
    waited = waits(pytorch)
    assert list(waited) == list(range(52))
    for seq in (25, 38, 51):  # The first late wait, for 12, comes as a surprise.
        assert spans[seq]["end_ns"] < waited[seq]["start_ns"]


@pytest.mark.parametrize("writer", ["c", "python"])
def test_a_backward_pass_waits_only_for_what_is_left_of_its_buckets(pytorch, writer):
    source = """
        dist.init_process_group("gloo")
        model, optimizer = make()
        # Rank 1 launches the second layer's bucket on time, and the first layer's late.
        late = lambda gradient: time.sleep(0.2 + 0.2 * (dist.get_rank() == 1))
        model[0].register_forward_hook(lambda _, __, output: output.register_hook(late) and None)
        model = DDP(model, bucket_cap_mb=1e-4)
        for batch in batches(4): train(model, optimizer, batch)
        dist.destroy_process_group()
        """
    pytorch.trace(source, ranks=3, warnings=3 * (writer == "python"), TICKTRACE_WRITER=writer)
    first, *_, last = (spans for spans in collectives(pytorch).values() if spans[0]["step"] == 3)
    (wait,) = waits(pytorch, "step = 3").values()
    assert wait["seq"] == last[0]["seq"]
    assert first[0]["end_ns"] < last[1]["start_ns"] < min(last[0]["end_ns"], wait["end_ns"])
    assert last[0]["start_ns"] < wait["start_ns"]


@pytest.mark.parametrize("writer", ["c", "python"])
def test_functional_collectives_that_are_never_used_or_have_no_storage_still_end(pytorch, writer):
    source = """
        from torch.distributed import _functional_collectives as functional
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model, optimizer = make()
        reduce = lambda x: functional.all_reduce(x, "sum", dist.group.WORLD)
        for batch in batches(6):
            train(model, optimizer, batch)
            reduce(batch)
        torch.func.grad(lambda x: (reduce(x.detach()) * x).sum())(torch.ones(2))
        assert dist.group.WORLD.allreduce.__name__ + dist.Work.wait.__name__ == "allreducewait"
        """
    pytorch.trace(source, warnings=writer == "python", TICKTRACE_WRITER=writer)
    spans = pytorch.spans(where="category = 'collective'")
    assert [span["seq"] for span in spans] == list(range(7))
    assert {span["seq"] for span in spans if span["unfinished"]} <= {4, 5}


def test_after_a_fault_in_their_hook_no_collective_is_recorded_in_c_either(pytorch):
    source = """
        from ticktrace.integrations._torch import operations
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        x = torch.ones(6)
        for _ in range(2): dist.all_reduce(x)
        operations.launch = None
        dist.barrier()
        for _ in range(2): dist.all_reduce(x, async_op=True).get_future().wait()
        """
    pytorch.trace(source, warnings=1)
    assert [span["seq"] for span in pytorch.spans(where="category = 'collective'")] == [0, 1]
