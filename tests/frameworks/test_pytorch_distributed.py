"""Whole jobs of several ranks: DDP, FSDP, their launchers and their restarts."""

import json

import pytest

from tests.frameworks.conftest import EXAMPLES, PHASES
from tests.frameworks.matching import collectives
from tests.support.deployment import TICKTRACE
from ticktrace_settings.settings import HOOK_PATH

pytestmark = pytest.mark.frameworks


def test_the_example_has_every_phase_in_every_step_and_its_collectives_match(pytorch, perfetto):
    traced = pytorch.trace(EXAMPLES / "pytorch_ddp.py", ranks=3)
    for rank in range(3):
        steps = pytorch.steps(rank=rank)
        assert {n: set(steps[n]) for n in steps if n is not None} == {
            n: {phase[0] for phase in PHASES} for n in range(20)
        }
    gradients = [s for s in collectives(pytorch).values() if s[0]["bytes"] == 4 * 4738]
    assert [(s[0]["name"], s[0]["step"]) for s in gradients] == [
        ("all_reduce", n) for n in range(20)
    ]
    # No rank's all-reduce can end before the last has begun it.
    for spans in gradients:
        assert min(s["end_ns"] for s in spans.values()) > max(s["start_ns"] for s in spans.values())

    pytorch.deployment.command("export", "--job=train", "-o", "t.pftrace")
    (flows,) = perfetto.query(
        pytorch.deployment.folder / "t.pftrace", "select count(*) n from flow"
    )
    assert flows == [{"n": 60}]
    plain = pytorch.deployment.run(pytorch.command(EXAMPLES / "pytorch_ddp.py", ranks=3))
    assert traced.stdout == plain.stdout
    assert traced.stdout.startswith("weights ")


VARIANTS = """
    import hashlib
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
    dist.init_process_group("gloo")
    rank, calls = dist.get_rank(), []

    def own_hook(state, bucket):
        calls.append(bucket.index())
        return default_hooks.allreduce_hook(state, bucket)

    def run(name, hook_at=None, uneven=False, builtin=False, wrap=lambda model: model, **options):
        ticktrace.init(name)
        model, optimizer = make(momentum=0.9)
        ddp = DDP(model, **options)
        model = wrap(ddp)
        if builtin: ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        torch.manual_seed(rank)
        with ddp.join(divide_by_initial_world_size=False, enable=uneven):
            for step in range(4 + rank * uneven):
                if step == hook_at: ddp.register_comm_hook(None, own_hook)
                optimizer.zero_grad(set_to_none=False)
                with contextlib.nullcontext() if uneven or "static" in name else ddp.no_sync():
                    model(torch.randn(4, 8)).square().mean().backward()
                model(torch.randn(4, 8)).square().mean().backward()
                optimizer.step()
        weights = b"".join(weight.detach().numpy().tobytes() for weight in ddp.parameters())
        if rank == 0: print(name, hashlib.sha256(weights).hexdigest(), len(calls))
        # A collective's callbacks run after its wait has returned. Traced or not, a Python hook
        # that is still running aborts the exit.
        time.sleep(0.3)

    run("plain")
    run("views", gradient_as_bucket_view=True)
    run("unused", find_unused_parameters=True)
    run("static", static_graph=True)
    run("uneven", uneven=True)
    run("builtin", builtin=True)
    run("compiled", wrap=lambda ddp: torch.compile(ddp, backend="aot_eager"))
    run("hook", hook_at=0)
    run("late hook", hook_at=2)
    dist.destroy_process_group()
    """


def test_three_ranks_get_the_same_weights_bit_for_bit_and_their_own_hooks_run(pytorch):
    command = pytorch.command(VARIANTS, ranks=3)
    plain = pytorch.deployment.run(command, PYTHONPATH=f"{HOOK_PATH}/../..", TICKTRACE_DISABLE="1")
    assert pytorch.trace(VARIANTS, ranks=3).stdout == plain.stdout
    assert [line.split()[-1] for line in plain.stdout.splitlines()] == [*"0000000", "4", "6"]
    for job in ("plain", "views", "builtin", "compiled", "hook", "late hook"):
        assert pytorch.steps(job) == dict.fromkeys(range(4), "fbfbo"), job
        reduced = [s[0] for s in collectives(pytorch, job).values() if s[0]["name"] == "all_reduce"]
        assert [span["step"] for span in reduced] == [0, 1, 2, 3], job


def test_fully_sharded_training_has_the_right_steps_and_collectives(pytorch):
    source = """
        import torch.distributed.checkpoint as checkpoint
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        model, _ = make()
        for part in (model[0], model[2], model): fully_shard(part)
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in batches(3): train(model, optimizer, batch)
        checkpoint.save(model.state_dict(), checkpoint_id="sharded")
        dist.destroy_process_group()
        """
    pytorch.trace(source, ranks=3)
    assert pytorch.steps(rank=2) == {0: "ddfbo", 1: "dfbo", 2: "dfbo", None: "O"}
    names = [s[0]["name"] for s in collectives(pytorch).values() if s[0]["step"] == 1]
    assert (names.count("all_gather"), names.count("reduce_scatter")) == (4, 2)
    saved = pytorch.spans(where="name = 'checkpoint'")
    assert [span["path"] for span in saved] == ["sharded"] * 3


def test_ranks_that_mp_spawn_starts_are_told_apart_with_pythonpath_alone(pytorch):
    source = """
        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=3)
            model, optimizer = make()
            model = DDP(model)
            for batch in batches(2, num_workers=1): train(model, optimizer, batch)
            ticktrace.flush(60)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=3)
        """
    deployment = pytorch.deployment
    deployment.worker("ship")
    path = deployment.run([*TICKTRACE, "hook-path"]).stdout.strip()
    assert "ticktrace: " not in deployment.run(pytorch.command(source), PYTHONPATH=path).stderr
    deployment.command("ship", "--drain")
    deployment.command("serve", "--drain")
    assert len(collectives(pytorch)) >= 2
    assert deployment.count("kind = 'flow' AND rank = peer_rank") == 6


def test_the_groups_rank_wins_over_the_rank_of_a_pod(pytorch):
    source = """
        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=2)
            model, optimizer = make()
            model = DDP(model)
            for batch in batches(2): train(model, optimizer, batch)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
        """
    pytorch.trace(source, RANK="0", WORLD_SIZE="1")
    assert [row["ranks"] for row in pytorch.deployment.jobs("--all")] == [2]
    assert pytorch.steps(rank=1) == pytorch.steps(rank=0) != {}


def test_a_crash_that_torchrun_recovers_from_is_a_restart_that_names_the_rank(pytorch):
    source = """
        life, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meet{life}", rank=rank, world_size=2)
        model, optimizer = make()
        model = DDP(model)
        for step, batch in enumerate(batches(6)):
            if (life, rank, step) == ("0", 1, 3):
                os._exit(1)
            train(model, optimizer, batch)
        """
    *launcher, script = pytorch.command(source, ranks=2)
    quiet = ["--max-restarts=1", "--redirects=2", "--log-dir=logs"]
    pytorch.deployment.run([*TICKTRACE, "run", "--", *launcher, *quiet, script])
    first, second = (row["attempt"] for row in pytorch.deployment.jobs("--all"))
    found = json.loads(pytorch.deployment.command("report", "--job=train", "--json").stdout)
    restarts = [each["ranks"] for each in found["findings"] if each["kind"] == "restart"]
    assert (second, restarts) == (f"{first}.1", [[1]])


def test_a_rank_that_waits_for_another_shows_the_collective_that_it_is_in(pytorch):
    source = """
        dist.init_process_group("gloo")
        model, optimizer = make()
        model = DDP(model)
        for step in range(4):
            if step == 3 and dist.get_rank() == 1:
                time.sleep(3); os._exit(1)
            train(model, optimizer, torch.ones(4, 8))
        """
    pytorch.trace(source, ranks=3, code=1)
    waits = pytorch.spans(where="name = 'all_reduce' AND step = 3")
    assert sorted(span["rank"] for span in waits) == [0, 2]
    assert len({span["seq"] for span in waits}) == 1
