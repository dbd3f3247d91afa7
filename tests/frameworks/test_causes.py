"""Mistakes in real PyTorch scripts get their causes.

Each is large, so that it stands out on a busy machine too. Other findings may come beside it there.
"""

import pytest

from ticktrace_query import Traces

pytestmark = pytest.mark.frameworks


def finding_of(pytorch, source, ranks, is_sought):
    pytorch.trace(source, ranks)
    findings = Traces(pytorch.deployment.settings).job("train").findings()
    sought = list(filter(is_sought, findings))
    assert len(sought) == 1, findings
    return sought[0]


def test_the_rank_of_a_popular_expert_has_more_work_and_a_sound_host(pytorch):
    source = """
        dist.init_process_group("gloo")
        rank, routed = dist.get_rank(), [90, 10]
        class Experts(nn.Linear):
            def forward(self, tokens):
                own, results = torch.empty(2 * routed[rank], 8), torch.empty_like(tokens)
                dist.all_to_all_single(own, tokens, [routed[rank]] * 2, routed)
                time.sleep(len(own) * 5e-4)
                dist.all_to_all_single(results, own, routed, [routed[rank]] * 2)
                return super().forward(results)
        model = DDP(Experts(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(30):
            train(model, optimizer, torch.randn(100, 8))
        """
    found = finding_of(pytorch, source, 2, lambda each: each.cause == "more_work")
    assert (found.kind, found.ranks, found.evidence["work_ratio"] > 2) == ("straggler", [0], True)
    assert "drain" not in found.advice.lower()


def test_accumulation_without_no_sync_reduces_too_often_and_a_bypassed_wrapper_never(pytorch):
    source = """
        dist.init_process_group("gloo")
        model = DDP(nn.Linear(8, 200_000))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(70):
            for _ in range(3):
                (model if step < 45 else model.module)(torch.randn(1, 8)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        """
    pytorch.trace(source, 2)
    findings = Traces(pytorch.deployment.settings).job("train").findings()
    by_cause = {finding.cause: finding for finding in findings}
    too_often, never = by_cause["redundant_sync"], by_cause["no_gradient_exchange"]
    assert (too_often.ranks, too_often.evidence["microbatches"]) == ([], 3)
    assert (never.ranks, never.steps) == ([], [45, 69])


def test_far_more_threads_than_cores_are_the_scripts_fault(pytorch):
    source = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(24)
        model = nn.Linear(1024, 1024)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(40):
            train(model, optimizer, torch.randn(1024, 1024))
        """
    found = finding_of(pytorch, source, 0, lambda each: "busy_threads" in each.evidence)
    assert (found.kind, found.ranks, found.evidence["cpus"]) == ("cpu_saturation", [], 1)
    assert "OMP_NUM_THREADS" in found.advice


def test_workers_that_start_in_each_epoch_are_to_persist(pytorch):
    source = """
        model, optimizer = make()
        loader = batches(8, num_workers=1, worker_init_fn=lambda worker: time.sleep(0.5))
        for epoch in range(6):
            for batch in loader:
                train(model, optimizer, batch)
                time.sleep(0.02)
        """
    found = finding_of(pytorch, source, 0, lambda each: each.kind == "input_starvation")
    assert (found.cause, "persistent_workers" in found.advice) == ("loader_restart", True)
    assert found.cost_seconds > 2
