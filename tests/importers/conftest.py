import json

import pytest

from tests.support.batches import plain
from ticktrace_importers import sources
from ticktrace_importers.formats import import_file
from ticktrace_processors.convert import convert


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def load(save):
    def load(content, name="trace.json", job="job"):
        load.published, (source,) = [], sources.find(save(name, content))
        load.summary = import_file(source, job, "import", load.published.append)
        return [row for batch in load.published for row in plain(convert(batch))]

    return load
