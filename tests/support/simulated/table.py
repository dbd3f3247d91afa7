"""Gathers a simulated job's events into a table like the store's."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tests.support.simulated.plans import HOST_RANKS
from ticktrace_analysis.model.history import History
from ticktrace_analysis.summaries.rebuilding import Rebuilder


class Arguments(NamedTuple):
    """An event's arguments on every rank."""

    texts: list[str]  # the distinct ones, as JSON
    codes: np.ndarray  # by rank, a position in `texts`


class EventGroup(NamedTuple):
    """The same event on several ranks."""

    numbers: dict[str, np.ndarray]  # by column, with a value for each of those ranks
    labels: dict[str, str]  # by column
    arguments: Arguments  # with a code for each of those ranks


def stream_id(rank):
    """Returns the id of a rank's stream."""
    return f"{rank:016x}"


def host_name(rank):
    """Returns the name of a rank's host."""
    return f"host-{rank // HOST_RANKS}"


def to_table(groups, rank_count):
    """Returns a row for each event of these groups, by rank and then in their order."""
    columns = {
        name: np.concatenate([group.numbers[name] for group in groups])
        for name in groups[0].numbers
    }
    ranks = columns["rank"]
    sizes = [len(group.arguments.codes) for group in groups]
    group_of_row = np.arange(len(groups)).repeat(sizes)
    for name in groups[0].labels:
        columns[name] = _dictionary_column([group.labels[name] for group in groups], group_of_row)

    texts = [text for group in groups for text in group.arguments.texts]
    first_text_of_group = np.cumsum([0, *(len(group.arguments.texts) for group in groups)])
    codes = np.concatenate([group.arguments.codes for group in groups])
    columns["args"] = _dictionary_column(texts, first_text_of_group[group_of_row] + codes)
    columns["stream"] = _dictionary_column([stream_id(rank) for rank in range(rank_count)], ranks)
    columns["host"] = _dictionary_column([host_name(rank) for rank in range(rank_count)], ranks)
    columns["step"] = pa.array(columns["step"], mask=columns["step"] < 0)

    columns["attempt"] = _dictionary_column(["1"], np.zeros_like(ranks))

    by_rank = np.argsort(ranks, kind="stable")
    columns["index"] = np.empty(len(ranks), int)
    columns["index"][by_rank] = np.arange(len(ranks)) - np.searchsorted(
        ranks[by_rank], ranks[by_rank]
    )
    columns["pid"] = np.ones_like(ranks)
    columns["tid"] = np.ones_like(ranks)
    return pa.table(columns).take(by_rank)


def _dictionary_column(values, positions):
    return pa.array(values).dictionary_encode().take(positions)


def history_of(tables, streams):
    """Sums up these tables of events as a report does. Each has all events of its streams."""
    history = History()
    rebuilder = Rebuilder(streams)
    trainers = {stream.stream for stream in streams if stream.role == "trainer"}
    for rows in filter(len, tables):
        closed, is_passed_on, _ = rebuilder.take(rows, {stream.stream for stream in streams})
        history.add_steps(closed.steps)
        history.add_evidence(rows.filter(is_passed_on), trainers)
        history.add_last_spans(rows, trainers)
    history.catch_up(stream for stream in streams if stream.stream in trainers)
    history.settle(float("inf"))
    return history
