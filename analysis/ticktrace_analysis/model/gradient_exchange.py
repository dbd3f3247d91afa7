"""Follows whether an attempt's ranks still reduce their gradients."""

import numpy as np

from ticktrace_analysis.model.arrays import distinct
from ticktrace_analysis.model.group_roles import GroupRole
from ticktrace_analysis.model.groups import CommunicationGroups
from ticktrace_analysis.model.matching import MatchedCalls
from ticktrace_analysis.model.parts import Trait
from ticktrace_analysis.model.step_times import StepTimes
from ticktrace_schemas.rows import Array

MAX_BYTES_OF_METRICS = 64  # A loss or a norm is reduced too, and is a few numbers.
# A table of metrics is larger. It is told from gradients by being far smaller than those were.
_MAX_BYTES_OF_TABLE = 16 << 10
_MAX_SHARE_OF_TABLE = 0.01
_LARGEST_STEPS = 3  # A size that fewer steps have had may be that of something else.


class GradientExchange:
    """It is given the steps in their order, some at a time, and counts those that train."""

    def __init__(self) -> None:
        self.steps_with_exchange = 0
        self.longest_gap = 0  # of steps without one, between two that have one
        self.steps_since = 0  # the last exchange
        self.first_step_since: StepTimes | None = None
        self._largest_bytes = np.zeros(_LARGEST_STEPS)  # of the steps that moved most, rising

    def add(self, times: StepTimes, matched: MatchedCalls, groups: CommunicationGroups) -> None:
        """Takes steps and their calls."""
        training = np.flatnonzero(times.longest("backward") > 0)
        places = self._places_with_gradients(matched, _are_of_gradients(matched, groups))
        exchanges = np.flatnonzero(np.isin(times.steps[training], places))
        if len(exchanges):
            gaps = np.diff(exchanges, prepend=-1 - self.steps_since) - 1
            gaps = gaps if self.steps_with_exchange else gaps[1:]
            self.longest_gap = int(gaps.max(initial=self.longest_gap))
            self.steps_with_exchange += len(exchanges)
            self.steps_since = 0
            self.first_step_since = None
            training = training[exchanges[-1] + 1 :]
        if len(training) and not self.steps_since:
            self.first_step_since = times.during(training[:1])
        self.steps_since += len(training)

    def _places_with_gradients(self, matched: MatchedCalls, is_chosen: Array) -> Array:
        """The steps of these calls, unless they are tables of metrics."""
        sizes = matched.calls["bytes"][is_chosen]
        places, step = distinct(matched.places[is_chosen])
        by_step = np.zeros(len(places))
        np.maximum.at(by_step, step, sizes.astype(np.float64))
        self._largest_bytes = np.sort(np.append(self._largest_bytes, by_step))[-_LARGEST_STEPS:]
        table_bytes = min(_MAX_BYTES_OF_TABLE, _MAX_SHARE_OF_TABLE * self._largest_bytes[0])
        # Gradients that DDP's hooks compress may be as small, and are asynchronous.
        is_awaited = matched.calls["traits"][is_chosen] & Trait.ASYNC == 0
        is_table = is_awaited & (sizes > 0) & (sizes <= table_bytes)
        return np.asarray(places[step[~is_table]])


def _are_of_gradients(matched: MatchedCalls, groups: CommunicationGroups) -> Array:
    """Whether each call may carry gradients between replicas. Compressed ones are gathered."""
    calls = matched.calls
    ids, index = distinct(calls["group"])
    is_of_replicas = np.array([_joins_replicas(groups, each) for each in ids.tolist()], bool)
    is_outside_forward = calls["traits"] & (Trait.SYNCHRONISES | Trait.IN_FORWARD)
    is_large = (calls["bytes"] > MAX_BYTES_OF_METRICS) | (calls["bytes"] < 0)
    is_large &= (calls["bytes"] > 0) | (calls["traits"] & Trait.REDUCES > 0)
    is_in_training = calls["paused_ns"] == 0
    return np.asarray(
        is_of_replicas[index]
        & (is_outside_forward == Trait.SYNCHRONISES)
        & is_large
        & is_in_training
    )


def _joins_replicas(groups: CommunicationGroups, group_id: int) -> bool:
    return group_id >= 0 and groups.all[group_id].named_role in (None, GroupRole.DATA)
