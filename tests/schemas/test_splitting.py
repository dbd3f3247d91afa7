import pytest

from tests.support.batches import converted, event
from ticktrace_schemas.batch import concat
from ticktrace_schemas.status import reports


@pytest.mark.parametrize("max_bytes", range(1500, 4000, 250))
def test_a_split_keeps_each_report_with_all_its_open_spans(max_bytes):
    spans = [event("done"), *(event(name, kind="open") for name in ("step", "forward", "wait"))]
    parts = concat([converted(*spans, stream=n) for n in range(1, 40)]).split(max_bytes)
    assert [len(report.open_spans) for part in parts for report in reports(part)] == [3] * 39
