from prometheus_client.parser import text_string_to_metric_families

from ticktrace_cli.workers import exposition
from ticktrace_schemas.metrics import BUCKETS_SECONDS, Metric, Sample

NAMES = ['a"b', "back\\slash\\n", "two\nlines", "%s {名}", ""]


def parsed(samples):
    families = text_string_to_metric_families(exposition.text(samples).decode())
    return [(s.name, s.labels, s.value) for family in families for s in family.samples]


def test_labels_stay_text_and_numbers_keep_their_values():
    gauge = Metric(name="m", type="gauge", labels=("job",), help="Help.")
    pairs = list(zip(NAMES, [1, True, 0.1, float("inf"), 1 << 52], strict=True))
    found = parsed(Sample(gauge, (job,), value) for job, value in pairs)
    assert found == [("m", {"job": job}, value) for job, value in pairs]


def test_a_histograms_buckets_are_cumulative():
    histogram = Metric(name="h", type="histogram", labels=("job",), help="Help.")
    buckets = len(BUCKETS_SECONDS) + 1
    *bounds, count, total = parsed([Sample(histogram, ("j",), 2.5, [1] * buckets)])
    assert [value for _, _, value in bounds] == list(range(1, buckets + 1))
    assert bounds[-1][1] == {"job": "j", "le": "+Inf"}
    assert (count, total) == (("h_count", {"job": "j"}, buckets), ("h_sum", {"job": "j"}, 2.5))


def test_labels_are_in_the_order_of_their_names():
    gauge = Metric(name="m", type="gauge", labels=("training_job", "rank"), help="Help.")
    text = exposition.text([Sample(gauge, ("j", "3"), 1)])
    assert text.endswith(b'm{rank="3",training_job="j"} 1\n')
