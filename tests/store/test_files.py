import errno
import http.client
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow.dataset
import pytest

from tests.store.test_chain import events, stored
from ticktrace_schemas.errors import BadInput, RetryLater
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles


def test_a_folder_without_hard_links_is_refused(tmp_path, monkeypatch):
    def link(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    StoreFiles(str(tmp_path)).check()
    assert list((tmp_path / "tmp").iterdir()) == []
    monkeypatch.setattr(os, "link", link)
    with pytest.raises(BadInput, match="cannot create a file only if that is absent"):
        StoreFiles(str(tmp_path)).check()


def test_a_store_that_only_imitates_it_stops_the_sink_at_its_start(local):
    store = f"simplecache::file://{local.store}"
    errors = local.command("sink", "traces", "--store", store, code=2).stderr
    assert "cannot create a file only if that is absent" in errors


def test_a_write_whose_answer_is_lost_is_stored_once(tmp_path, monkeypatch):
    link = os.link

    def unanswered(source, target):
        link(source, target)
        if target.suffix == ".parquet":
            raise TimeoutError

    monkeypatch.setattr(os, "link", unanswered)
    chain = FileChain(StoreFiles(str(tmp_path)), "job", 0)
    chain.commit([events(0, 3)], 1)
    assert (chain.newest(), stored(chain)) == (1, [0, 1, 2])


@pytest.fixture
def bucket(s3, local, monkeypatch):
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    local.environment |= s3 | {"TICKTRACE_STORE": f"s3://bucket/{uuid.uuid4().hex}"}
    return local.environment["TICKTRACE_STORE"]


@pytest.mark.slow
def test_writers_that_race_on_s3_store_each_event_once(bucket):
    def write(writer):
        chain = FileChain(StoreFiles(bucket), "job", 0)
        return sum(chain.commit([events(0, last)], last).rows for last in range(writer + 1, 40, 4))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write, range(4))) == 39
    assert stored(FileChain(StoreFiles(bucket), "job", 0)) == list(range(39))


@pytest.mark.slow
def test_a_job_is_stored_on_s3_and_read_and_expired_there(local, bucket):
    job = "a/b %41 é?"
    script = local.script("for n in ticktrace.steps(range(3)): ticktrace.mark('m')")
    local.command("run", "--job", job, "--", *script)
    local.command("doctor")
    assert local.export(job).names("i") == ["m"] * 3
    client, root = fsspec.url_to_fs(bucket, use_listings_cache=False)

    def rows():
        return pyarrow.dataset.dataset(f"{root}/events", filesystem=client).count_rows()

    assert (rows(), len(client.glob(f"{root}/**/*.gz")), local.store.exists()) == (12, 2, False)
    local.command("sink", "traces", "--drain", "--retention", "1ms")
    assert (rows(), client.glob(f"{root}/**/*.gz"), local.jobs("--all")) == (0, [], [])


@contextmanager
def forgetting_conditions(url):
    """The real server behind a proxy that drops If-None-Match, as some services do."""

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            dropped = ("if-none-match", "authorization", "expect")
            headers = {k: v for k, v in self.headers.items() if k.lower() not in dropped}
            connection = http.client.HTTPConnection(url.removeprefix("http://"))
            connection.request(self.command, self.path, body, headers)
            answer = connection.getresponse()
            content = answer.read()
            self.send_response(answer.status)
            self.send_header("Content-Length", answer.getheader("Content-Length", len(content)))
            self.end_headers()
            self.wfile.write(content)
            connection.close()

        do_GET = do_PUT = do_HEAD = do_DELETE = forward  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_an_s3_service_that_ignores_if_none_match_is_refused(local, bucket, s3):
    with forgetting_conditions(s3["AWS_ENDPOINT_URL"]) as url:
        done = local.command("sink", "traces", "--store=s3://open/x", code=2, AWS_ENDPOINT_URL=url)
    assert "honours If-None-Match" in done.stderr


@pytest.mark.slow
def test_wrong_s3_credentials_are_retried_and_not_shown(bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "ticktrace", "secret": "wr0ng"})
    with pytest.raises(RetryLater, match=f"store {bucket}") as failure:
        StoreFiles(bucket).check()
    assert "signature" in str(failure.value)
    assert "wr0ng" not in str(failure.value)


@pytest.mark.slow
def test_a_mistyped_bucket_or_url_is_no_empty_store(local, bucket):
    assert "bucket does not exist" in local.command("jobs", "--store=s3://typo/x", code=1).stderr
    assert "or a URL like" in local.command("jobs", "--store=s3:/bucket/x", code=2).stderr
