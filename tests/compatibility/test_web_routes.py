"""The routes that the release's docs give for `web`, and for a worker."""

import re
import urllib.error
import urllib.request

import pytest

from tests.compatibility import release, training
from tests.compatibility.changelog import assert_none_lost
from tests.support.deployment import TICKTRACE, eventually
from tests.support.traces import parse_trace

pytestmark = pytest.mark.slow

TOKEN = "sixteen-or-more-characters"


def documented_paths(page, *headings):
    return [path.strip("`") for path, _ in release.table(release.page(page), *headings)]


def fetch(url):
    """The body, or None for any status but success."""
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.read()
    except urllib.error.HTTPError:
        return None


def test_web_answers_on_every_route_and_selects_by_its_parameters(local, old):
    training.train(local, release.PYTHON, "llama")
    local.command("serve", "--drain")
    (local.folder / "token").write_text(TOKEN)
    server = local.start([*TICKTRACE, "web", "--port=0", "--token-file=token"])
    url = eventually(lambda: re.search(r"http://[\d.:]+", server.log.read_text()))[0]

    paths = documented_paths("commands", "Path", "Gives")
    assert_none_lost(path for path in paths if not fetch(f"{url}{path}?job=llama"))
    assert b"llama" in fetch(f"{url}/?all=1")

    def exported_steps(parameters):
        body = fetch(f"{url}/export?job=llama&attempt=first&format=json.gz&{parameters}")
        steps = parse_trace(body).phase("X", "step") if body else []
        return sorted(span["args"]["step"] for span in steps)

    assert exported_steps("ranks=1&steps=2-3") == [2, 3]
    assert exported_steps("ranks=1&last=1h&fit=1") == [0, 1, 2, 3, 4]
    assert exported_steps("ranks=1&from=2001-01-01T00:00:00Z") == [0, 1, 2, 3, 4]
    assert exported_steps("from=2200-01-01T00:00:00Z") == []
    assert exported_steps("to=1000000000000") == []


def test_a_worker_answers_on_every_route(local):
    worker = local.worker("process", "convert")
    eventually(lambda: fetch(f"{worker.url}/readyz"))
    paths = documented_paths("metrics", "Path", "Answers")
    assert_none_lost(path for path in paths if not fetch(f"{worker.url}{path}"))
