"""Draws how long each phase of a simulated job takes, with its noise and its planted fault.

A duration's unit is one usual step. Each phase has an array of them, by step and rank.
"""

import numpy as np

from tests.support.simulated.plans import HOST_RANKS

# A step also has its all-reduce and its noise, so a planted delay is scaled up to keep its share.
_DELAY_SCALE = 1.08
_CHECKPOINT_INTERVAL_STEPS = 25


def draw_durations(plan, rng):
    """Returns the durations of each phase, by its name."""
    shape = (plan.steps, plan.ranks)
    shares = {"data": rng.uniform(0.002, 0.04), "optimizer": rng.uniform(0.03, 0.12)}
    compute_share = 0.9 - sum(shares.values())
    shares |= {"forward": compute_share / 3, "backward": compute_share * 2 / 3}

    step_noise = rng.lognormal(0, rng.uniform(0.005, 0.03), (plan.steps, 1))
    rank_noise = rng.lognormal(0, rng.uniform(0.002, 0.012), plan.ranks)
    shared_noise = step_noise * rank_noise
    jitter = rng.uniform(0.005, 0.03)
    durations = {
        phase: share * shared_noise * rng.lognormal(0, jitter, shape)
        for phase, share in shares.items()
    }
    durations["data"] *= rng.lognormal(0, 0.15, shape)

    has_hiccup = _draw_rare_events(plan, rng, per_step=0.1)
    durations["forward"] += np.where(has_hiccup, rng.uniform(0.05, 0.4, shape), 0)
    durations["forward"][0] += rng.uniform(2, 4, plan.ranks)  # The first step is slow.
    durations["gc"] = np.where(_draw_rare_events(plan, rng, per_step=0.3), 0.02, 0)
    checkpoint_steps = slice(_CHECKPOINT_INTERVAL_STEPS - 1, None, _CHECKPOINT_INTERVAL_STEPS)
    durations["checkpoint"] = np.zeros(shape)
    durations["checkpoint"][checkpoint_steps, 0] = rng.uniform(0.5, 2)  # under a tenth of the time

    _plant_fault(plan, rng, durations, compute_share)
    return durations


def _draw_rare_events(plan, rng, per_step):
    """Returns a mask by step and rank, with `per_step` hits in the whole job's average step."""
    return rng.random((plan.steps, plan.ranks)) < per_step / plan.ranks


def _plant_fault(plan, rng, durations, compute_share):
    """Changes the durations in place, if the plan's fault is one of timing."""
    shape = (plan.steps, plan.ranks)
    delay = plan.delay_per_step * _DELAY_SCALE
    faulty_steps = np.arange(plan.onset, plan.steps)
    random_ranks = rng.integers(plan.ranks, size=len(faulty_steps))
    match plan.fault:
        case "straggler":
            durations[plan.phase][faulty_steps, plan.rank] += delay
        case "rotating straggler":
            durations[plan.phase][faulty_steps, random_ranks] += delay
        case "stage imbalance":  # Even stages would each have their share of the delay.
            delay = plan.cost / (1 - 1 / plan.stages - plan.cost) * _DELAY_SCALE
            for phase in ("forward", "backward"):
                durations[phase][:, plan.culprits(HOST_RANKS)] *= 1 + min(delay, 3) / compute_share
        case "sequence imbalance":
            lengths = rng.lognormal(0, 0.4, shape)
            lengths -= lengths.mean()
            usual_longest = lengths.max(axis=1).mean()
            factors = (1 + lengths * delay / compute_share / usual_longest).clip(0.05)
            durations["forward"] *= factors
            durations["backward"] *= factors
        case "garbage collection":
            interval = rng.integers(1, 6)
            durations["gc"][faulty_steps[::interval], random_ranks[::interval]] += delay * interval
        case "slowdown":
            phase = "forward" if plan.phase == "data" else plan.phase
            durations[phase][faulty_steps] += delay
        case "input starvation":
            durations["data"][faulty_steps] += delay * rng.lognormal(0, 0.05, shape)[faulty_steps]
