import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import converted, event
from ticktrace_schemas.rows import EventKind
from ticktrace_schemas.seen import SeenEvents


@given(
    st.lists(
        st.lists(st.integers(0, 30), max_size=12) | st.builds(range, *[st.integers(0, 30)] * 2)
    )
)
def test_each_identity_is_admitted_once_in_any_order(batches):
    seen, oracle = SeenEvents(), set()
    for indexes in batches:
        expected = [at for at, n in enumerate(indexes) if n not in oracle and not oracle.add(n)]
        assert seen.admit(converted(*(event(index=n) for n in indexes))).tolist() == expected
    (bounds,) = seen.bounds.values() or [[]]
    assert bounds == sorted(set(bounds))
    assert seen.count_missing(f"{1:016x}") == max(oracle, default=-1) + 1 - len(oracle)


def test_flows_have_a_numbering_of_their_own_and_open_spans_are_never_admitted():
    batch = converted(event(index=0), event(index=0), event(index=0, kind="open"))
    batch.events["kind"][1] = EventKind.FLOW
    assert SeenEvents().admit(batch).tolist() == [0, 1]


identities = st.tuples(st.integers(0, 2), st.integers(0, 8))


@given(st.sets(identities), st.lists(identities))
def test_indexes_of_several_streams_are_looked_up_at_once(added, asked):
    keys = ["a", "b", "c"]
    seen = SeenEvents()
    for number, index in added:
        seen.add(keys[number], index, index + 1)
    numbers, indexes = np.array(asked, int).reshape(-1, 2).T
    assert seen.has_each(keys, numbers, indexes).tolist() == [each in added for each in asked]
