"""What a communication group is for: from its name, or else from how it is used."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import numpy as np

from ticktrace_analysis.model.parts import Trait
from ticktrace_schemas.rows import Array

_MIN_SHARE = 0.25  # of a group's traffic, that shows what it is for
_MIN_SHARE_OF_MESSAGES = 0.9  # with less, it is a group for collectives


class GroupRole(StrEnum):
    """A kind of parallelism. The values are those of `groups` in `report --json`."""

    DATA = "data"
    TENSOR = "tensor"
    PIPELINE = "pipeline"
    EXPERT = "expert"
    CONTEXT = "context"


# The first role with a word in the name counts: `EXPERT_DATA_PARALLEL_GROUP` is data parallel.
_WORDS = {
    GroupRole.DATA: {"data", "dp", "ddp", "edp", "fsdp", "efsdp", "hsdp", "replicate", "shard"},
    GroupRole.TENSOR: {"tensor", "tp", "etp"},
    GroupRole.PIPELINE: {"pipeline", "pipe", "pp"},
    GroupRole.CONTEXT: {"context", "cp"},
    GroupRole.EXPERT: {"expert", "ep"},
}
_ACROSS_STAGES = re.compile(r"(?<![a-z])pp(?![a-z])|pipe|embed", re.IGNORECASE)


@lru_cache(maxsize=16_384)
def role_in_name(name: str) -> GroupRole | None:
    """The role that a group's name, or that of a device mesh's dimension, says."""
    words = set(re.findall("[a-z]+", name.lower()))
    return next((role for role, of_role in _WORDS.items() if words & of_role), None)


def is_named_across_stages(name: str) -> bool:
    """Whether a group of this name has ranks of several stages, if there is a pipeline."""
    return bool(_ACROSS_STAGES.search(name))


def traffic(traits: Array, sizes: Array) -> Iterator[Array]:
    """For each field of `GroupUse` in turn, what each of these calls adds to it."""
    weights = np.maximum(sizes, 1).astype(np.float64)
    in_forward = traits & Trait.IN_FORWARD > 0
    is_message = traits & (Trait.SENDS | Trait.RECEIVES) > 0
    is_reduction = traits & Trait.REDUCES > 0
    yield weights
    yield weights * is_message
    yield weights * (is_message & in_forward)
    yield weights * (traits & Trait.ALL_TO_ALL > 0)
    yield weights * is_reduction
    yield weights * (is_reduction & in_forward)


@dataclass
class GroupUse:
    """A group's traffic, by its kind. Each span counts as its bytes, or without a size as one."""

    total: float = 0
    messages: float = 0
    messages_in_forward: float = 0
    all_to_alls: float = 0
    reductions: float = 0
    reductions_in_forward: float = 0

    def role(self, is_in_ring: bool, is_one_group: bool) -> GroupRole | None:
        """What this traffic is for.

        `is_in_ring`: each rank that sends inside a forward pass also receives there.
        Without `is_one_group`, it is all the traffic whose groups the trace does not name.
        """
        min_share = _MIN_SHARE_OF_MESSAGES if is_one_group else _MIN_SHARE
        if self.messages and self.messages >= min_share * self.total:
            is_in_forward = self.messages_in_forward >= _MIN_SHARE * self.messages
            return GroupRole.CONTEXT if is_in_forward and is_in_ring else GroupRole.PIPELINE
        if self.all_to_alls and self.all_to_alls >= _MIN_SHARE * self.total:
            return GroupRole.EXPERT
        if not self.reductions:
            return None
        is_in_forward = self.reductions_in_forward >= _MIN_SHARE * self.reductions
        return GroupRole.TENSOR if is_in_forward else GroupRole.DATA
