import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import converted, event
from ticktrace_schemas.batch import concat
from ticktrace_schemas.rows import EventFlag
from ticktrace_store.table import to_table

GROUPS = [{}, {"group": "wörld"}, {"group": "data", "ranks": list(range(0, 800, 8))}]
NUMBERS = st.sampled_from([-1, 0, 7, 2**63 - 1])
COLLECTIVES = st.tuples(
    st.sampled_from(GROUPS), NUMBERS, NUMBERS, st.sampled_from([{}, {"dtype": "é"}])
)


@given(st.lists(COLLECTIVES, min_size=1, max_size=12))
def test_a_stored_collective_has_all_its_arguments_and_each_text_is_kept_once(collectives):
    events = [event("plain", args='{"a":1}'), event("bare")]
    expected = [{"a": 1}, {}]
    for group, seq, size, rest in collectives:
        columns = {"group": json.dumps(group), "seq": seq, "bytes": size}
        args = json.dumps(rest) if rest else ""
        events.append(event("all_reduce", args=args, flags=EventFlag.SHORT_ARGS, **columns))
        known = {name: columns[name] for name in ("seq", "bytes") if columns[name] >= 0}
        expected.append(group | known | rest)
    batch = concat([converted(*events, stream=stream) for stream in (1, 2, 3)])

    rows = to_table(batch, np.arange(len(batch.events)))

    assert list(map(json.loads, rows["args"].to_pylist())) == 3 * expected
    assert len(rows["args"].chunk(0).dictionary) <= len(events)
    assert set(rows["flags"].to_pylist()) == {0}


def test_an_event_that_is_no_collective_has_no_group_in_any_of_several_batches():
    batch = concat([converted(event(name)) for name in ("first", "second")])
    rows = to_table(batch, np.arange(2)).select(["group", "seq", "bytes"]).to_pylist()
    assert rows == [dict.fromkeys(("group", "seq", "bytes"))] * 2
