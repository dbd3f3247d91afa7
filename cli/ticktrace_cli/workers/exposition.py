"""Samples in Prometheus's text format.

prometheus-client's own writer takes ten times as long, which is seconds for a large job's series.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client.utils import floatToGoString

from ticktrace_schemas.metrics import Metric, Sample

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def text(samples: Iterable[Sample]) -> bytes:
    """The body of a scrape that has these samples."""
    by_name: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_name[sample.metric.name].append(sample)
    lines = (line for family in by_name.values() for line in _lines(family[0].metric, family))
    return "".join(lines).encode(errors="replace")


def _label_template(labels: tuple[str, ...]) -> str:
    """A format string for the labels' values. They are sorted, as in prometheus-client."""
    return ",".join(f'{label}="{{{labels.index(label)}}}"' for label in sorted(labels))


def _lines(metric: Metric, samples: list[Sample]) -> Iterator[str]:
    name = metric.name
    template = _label_template(metric.labels)
    bounds = [*map(str, metric.bounds), "+Inf"]
    yield f"# HELP {name} {metric.help}\n# TYPE {name} {metric.type}\n"
    for _, label_values, value, buckets in samples:
        joined = "".join(label_values)
        if not joined.isprintable() or '"' in joined or "\\" in joined:
            label_values = tuple(each.translate(_ESCAPES) for each in label_values)
        labels = template.format(*label_values)
        number = value if type(value) is int else floatToGoString(value)  # type: ignore[no-untyped-call]
        if metric.type != "histogram":
            yield f"{name}{{{labels}}} {number}\n" if labels else f"{name} {number}\n"
            continue
        for bound, count in zip(bounds, accumulate(buckets), strict=True):
            yield f'{name}_bucket{{{labels},le="{bound}"}} {count}\n'
        yield f"{name}_count{{{labels}}} {sum(buckets)}\n{name}_sum{{{labels}}} {number}\n"
