"""Reads a worker's `/metrics`."""

import re
import urllib.request

_FINDING = re.compile(r'^ticktrace_finding{.*kind="(\w+)".*rank="(\d*)"', re.MULTILINE)


def scrape(port):
    """Returns the page of the worker that listens on this port."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


def total(pattern, page):
    """Returns the sum of the series whose lines begin with a pattern."""
    values = re.findall(rf"^{pattern}.* (\S+)$", page, re.MULTILINE)
    return round(sum(map(float, values)))


def count_series(page):
    """Returns how many series of ticktrace's own a page has."""
    return page.count("\nticktrace_")


def findings(page):
    """Returns the kind and the rank of each finding that holds, both as text."""
    return _FINDING.findall(page)
